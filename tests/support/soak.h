/* What the soaks of one host share: rounds of random faults, and the faults of the daemon. */
#ifndef TEST_SOAK_H
#define TEST_SOAK_H

#include "tests/support/process.h"
#include "tests/support/random.h"

struct fault {
    void (*strike)(void);
    unsigned weight;
};

/*
 * Gives how many faults to inject, which SOAK_FAULTS in the environment overrides.
 * `start_daemon` gives the PID of the running daemon, and starts one if there is none.
 */
long soak_begin(long faults, pid_t (*start_daemon)(void));
/* A long soak would outlast the limit on a test's time, so each round has a limit of its own. */
void soak_begin_round(void);

/* Unlike stop_process() it does not poll, which in a soak would take most of the time. */
void halt(pid_t child);

/* For a worker: the test and the daemon should not have to queue behind it for a processor. */
void yield_to_the_test(void);

/* Until a worker's count goes up. Fails if any child of the test has ended with an error. */
void await_increase(const _Atomic uint64_t *count);

/* The running daemon, which may be stopped. */
pid_t find_daemon(void);
void stop_daemon(void);
void continue_daemon(void);
/* Continues it, or starts one. */
void resume_daemon(void);
/* These two leave the next daemon to a member, or to find_daemon(). */
void kill_daemon(void);
void shut_daemon_down(void);

#endif
