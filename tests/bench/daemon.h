/* SPDX-License-Identifier: MIT */
/* A slotbagd of the benchmark's own, in a fresh SLOTBAG_DIR. */
#ifndef BENCH_DAEMON_H
#define BENCH_DAEMON_H

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

#include <slotbag.h>

/* The size of a buffer in the pools of daemon_create_pool(). */
#define BUFFER_BYTES 64

enum probes {
    PROBES_IF_POSSIBLE,
    PROBES_REQUIRED,
    PROBES_OFF,
};

#define PROBES_ABSENT "the probes did not load"

struct daemon {
    char *directory;
    enum probes probes;
    pid_t pid;
    pid_t cleanup_pid;
};

/* Starts a daemon and waits for its probes. NULL if they are required and did not load. */
struct daemon *daemon_start(enum probes probes);
/* Only its directory, for the first use to start it in. */
struct daemon *daemon_prepare(enum probes probes);
void daemon_stop(struct daemon *daemon);

/* `slotbag status --json` of the selected daemon, for json_decref(). The pool may be NULL. */
json_t *daemon_status(const char *pool);

/* Points this process's library calls and commands at the daemon. */
void daemon_select(const struct daemon *daemon);

void daemon_create_pool(const struct daemon *daemon, const char *name, unsigned slots);

/* For children only: the harness itself never joins, so that it passes no membership on. */
struct slotbag *daemon_open_pool(const struct daemon *daemon, const char *name);

/* Borrows every slot, and gives the leases by slot index. */
struct slotbag_lease *borrow_all(struct slotbag *pool, unsigned slots);
void return_all(struct slotbag *pool, unsigned slots, struct slotbag_lease *leases);

__attribute__((cold, noreturn)) void fail_with_errmsg(void);

/* Checks the result of a call to the library. */
static inline void must(int result)
{
    if (result < 0)
        fail_with_errmsg();
}

#endif
