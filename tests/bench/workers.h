/* SPDX-License-Identifier: MIT */
/* Workers that borrow and return for one round. java/Workers.java is its twin. */
#ifndef BENCH_WORKERS_H
#define BENCH_WORKERS_H

#include <stdatomic.h>
#include <stdbool.h>

#include "os.h"
#include "peer.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* What one worker's timed loop is given. */
struct loop_params {
    const atomic_bool *over;
    unsigned worker;
    unsigned first_slot;
    int64_t hold_ns;
};

/* Relaxed: it publishes nothing. */
ALWAYS_INLINE bool is_over(const struct loop_params *loop)
{
    return atomic_load_explicit(loop->over, memory_order_relaxed);
}

struct round_totals {
    double elapsed_ns;
    double cycles;
    double worst_wait_ns;
    double
        fairness; /* the cycles of the worker that did fewest over those of the one that did most */
};

struct round_totals run_round(const struct peer *peer, void *pool, const struct workload *workload);

/* A peer's run. */
int64_t run_workers(const struct peer *peer, void *pool, const struct workload *workload,
                    struct tally tallies[]);

/*
 * The timed loop. Each peer's work calls this with its own two functions, so that each gets a copy
 * in which they are inlined: an indirect call would be a good part of the fastest peers' cycle.
 */
ALWAYS_INLINE struct tally timed_loop(void *pool, const struct loop_params *loop,
                                      void (*borrow)(void *, struct held_slot *),
                                      void (*give_back)(void *, struct held_slot *))
{
    const atomic_bool *over = loop->over; /* read relaxed: it publishes nothing */
    struct held_slot held = {.slot = loop->first_slot};
    struct tally tally = {0};

    if (loop->hold_ns == 0) {
        for (; !atomic_load_explicit(over, memory_order_relaxed); tally.cycles++) {
            borrow(pool, &held);
            give_back(pool, &held);
        }
        return tally;
    }
    for (; !atomic_load_explicit(over, memory_order_relaxed); tally.cycles++) {
        int64_t asked_ns = sb_now_ns();
        borrow(pool, &held);
        int64_t waited_ns = sb_now_ns() - asked_ns;

        if (waited_ns > tally.worst_wait_ns)
            tally.worst_wait_ns = waited_ns;
        sleep_ns(loop->hold_ns);
        give_back(pool, &held);
    }
    return tally;
}

/*
 * The borrow of a peer with a lock for each slot. It tries them all, starting from the one that
 * it had last, and then waits for that one: nothing can wait for the first of several.
 */
ALWAYS_INLINE void lock_any(void *pool, unsigned slots, struct held_slot *held,
                            bool (*lock)(void *pool, unsigned slot, bool wait))
{
    for (unsigned tried = 0; !lock(pool, held->slot, tried == slots); tried++)
        held->slot = held->slot + 1 == slots ? 0 : held->slot + 1;
}

#endif
