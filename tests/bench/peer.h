/* SPDX-License-Identifier: MIT */
/* A peer is one way to share slots: slotbag, or something that it is compared with. */
#ifndef BENCH_PEER_H
#define BENCH_PEER_H

#include <stdbool.h>
#include <stdint.h>

#include <slotbag.h>

struct workload {
    unsigned workers;
    unsigned slots;
    unsigned hold_us; /* slept between borrow and return */
    unsigned round_ms;

    /* Peers that are other programs have none of these. */
    unsigned warm_up_ms; /* of the same work, before the round */
    unsigned think_us;   /* slept between requests: see requests.h */
    bool threads;        /* the workers are threads of one process, which joins once */
};

/* What one worker did in one round. */
struct tally {
    int64_t cycles;
    int64_t worst_wait_ns; /* only with a hold: without, the clock would be most of a cycle */
};

/* What a worker holds. Between borrows, slot is where to look first. */
struct held_slot {
    unsigned slot;
    void *object;
    struct slotbag_lease lease;
};

struct loop_params;

struct peer {
    const char *name;
    const char *why_absent; /* why create gave NULL */

    /* In the harness. */
    void *(*create)(const struct workload *workload);
    void (*destroy)(void *pool);
    /* Runs one round, fills in a tally for each worker and gives the nanoseconds that it took. */
    int64_t (*run)(const struct peer *peer, void *pool, const struct workload *workload,
                   struct tally tallies[]);

    /* In a forked worker. A peer that is another program has none of these. */
    void (*join)(void *pool, unsigned worker); /* optional */
    void (*borrow)(void *pool, struct held_slot *held);
    void (*give_back)(void *pool, struct held_slot *held);
    struct tally (*work)(void *pool, const struct loop_params *loop); /* see timed_loop() */
};

extern const struct peer peer_slotbag; /* with probes if they load */
extern const struct peer peer_cas;
extern const struct peer peer_mutex;
extern const struct peer peer_sysv;
extern const struct peer peer_flock;
extern const struct peer peer_hikari;
extern const struct peer peer_commons_pool;
extern const struct peer peer_dpdk;

static inline void peer_join(const struct peer *peer, void *pool, unsigned worker)
{
    if (peer->join)
        peer->join(pool, worker);
}

#endif
