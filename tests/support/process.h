/* Starting, stopping and killing the test's own processes. Every wait has a deadline. */
#ifndef TEST_PROCESS_H
#define TEST_PROCESS_H

#include "tests/support/sandbox.h"

/* As fork(), but a crash or a failed assertion ends the child. It must leave by _exit(). */
pid_t fork_child(void);

/* Reaps it, and gives its status as from wait(2). */
int await_exit(pid_t pid);
bool has_exited(pid_t pid);

/* Each returns when it has happened. A killed process is left unreaped. */
void kill_process(pid_t pid);
void stop_process(pid_t pid);
void continue_process(pid_t pid);

bool is_stopped(pid_t pid);

/* The Nth oldest child of a process, or 0. The first of `run` is its keeper. */
pid_t child_of(pid_t parent, int nth);

/* Zeroed memory that the test shares with the children that it starts afterwards. */
void *shared_memory(size_t size);

/* For a signal that only has to interrupt a system call. */
void empty_handler(int number);

/* Daemons get SIGTERM, so that they run their leak check; the rest, SIGKILL. */
void end_descendants(void);

/* A program whose output goes to files in the sandbox. */
struct program {
    pid_t pid;
    const char *out_path;
    const char *err_path;
};

struct result {
    int status; /* as a shell gives it: 128 + the signal */
    char *out;
    char *err;
};

/* `prepare`, which may be NULL, runs in the child before the exec. */
struct program program_start(void (*prepare)(void), const char *const arguments[]);
struct result program_finish(struct program program);

#define START(...) program_start(NULL, (const char *const[]){__VA_ARGS__, NULL})
#define RUN(...) program_finish(START(__VA_ARGS__))
#define SLOTBAG(...) RUN(built("bin/slotbag"), __VA_ARGS__)

/* Fails, showing its standard error, unless it exited with 0. */
struct result succeeded(struct result result);

#endif
