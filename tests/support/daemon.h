/* Starting the daemon by hand, confining it, and talking to it without the library. */
#ifndef TEST_DAEMON_H
#define TEST_DAEMON_H

#include <sys/resource.h>

#include "common/control.h"
#include "tests/support/child.h"

/*
 * Starts a daemon in SLOTBAG_DIR, or with that unset the system's, and gives its PID once it is
 * ready. `prepare`, which may be NULL, runs before the exec.
 */
pid_t launch_daemon(void (*prepare)(void));

/* Kills the daemon, and returns once another has adopted the pools. */
void restart_daemon(void);

/* From now on clients leave it to the test to start a daemon. */
void supervise_daemon(void);

/* Wherever they serve, such daemons log to the file that the sandbox checks for sanitizers. */
char *launch_log(void);
int open_launch_log(void);

/* A blocking socket, connected to the daemon that launch_daemon() would start; or -1. */
int dial_daemon(void);
struct sb_control_request request_for(enum sb_op op, const char *name);

/* Sets a soft limit, or both. A PID of 0 is the caller. */
void set_soft_limit(pid_t pid, int resource, rlim_t value);

/* To prepare a daemon with. */
#define FEW_DESCRIPTORS 64
void allow_few_descriptors(void);

/* How many paths match a pattern, such as a process's descriptors under /proc. */
size_t count_paths(const char *pattern);

#endif
