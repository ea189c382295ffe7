/* Starting the daemon by hand, replacing it, and talking to it without the library. */
#ifndef TEST_DAEMON_H
#define TEST_DAEMON_H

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

#endif
