/* SPDX-License-Identifier: MIT */
/* The harness's child processes. None outlives it, however it ends. */
#ifndef BENCH_CHILD_H
#define BENCH_CHILD_H

#include <stdio.h>
#include <sys/types.h>

/* Runs body in a child, and returns once that has called child_ready() or ended. */
pid_t child_start(void (*body)(void *), void *argument);
void child_ready(void);

/* Waits for a child, which must succeed. */
void child_finish(pid_t child);

/* Sends a child SIGKILL, and waits for it. */
void child_kill(pid_t child);

/* A program whose standard input and output are a socket. */
struct command {
    pid_t pid;
    FILE *output; /* write to fileno(output) for its input */
};

struct command command_start(const char *const argv[]);
void command_finish(struct command *command);
void command_kill(struct command *command);

/*
 * Daemons, directories and semaphores would outlive an interrupted run. So a child
 * calls clean at cleanup_finish() or at the harness's death, whichever comes first. It sees
 * memory as it was at cleanup_start().
 */
pid_t cleanup_start(void (*clean)(void *), void *argument);
void cleanup_finish(pid_t cleanup_pid);

#endif
