/* The pools of a fleet, and the members and jobs that use them under the checker's eye. */
#ifndef TEST_FLEET_LOAD_H
#define TEST_FLEET_LOAD_H

#include "tests/support/random.h"
#include "tests/support/sandbox.h"

#define FLEET_TIMEOUT_MS 4000
#define FLEET_TIMEOUT_SETTING "host_timeout=4s"

enum fleet_kind {
    FLEET_TOKENS,
    FLEET_COUNT,
    FLEET_MADE_TOKENS,
    FLEET_CONNECTIONS,
    FLEET_KINDS,
};

/* One of each kind, and then the same again with host_timeout. */
#define FLEET_POOLS (2 * (size_t)FLEET_KINDS)

extern const struct fleet_pool {
    const char *name;
    const char *settings[3];
    unsigned slots; /* that one request can have */
    enum fleet_kind kind;
    bool has_timeout;
} fleet_pools[FLEET_POOLS];

/* In memory that the test shares with the worker. */
struct fleet_worker {
    pid_t pid;
    bool has_timeout; /* it uses only such pools, and so may be killed by a deadline */
    bool runs_jobs;
    _Atomic bool is_hurried; /* it begins no long hold */
    _Atomic uint64_t leases;
};

void fleet_set_limits(void);

/* These run in a child, on the current host. */
_Noreturn void fleet_work(struct fleet_worker *worker, struct rng rng);
/* It waits for the slots without limit, sets *is_held if that is given, holds them, and exits. */
_Noreturn void fleet_hold(size_t pool, unsigned count, unsigned hold_ms, _Atomic bool *is_held);
/* It borrows and returns one slot for ever. */
_Noreturn void fleet_cycle(size_t pool);

/* A job is the test's own program with arguments, whose main() must call this. */
int fleet_job_main(char *arguments[]);

#endif
