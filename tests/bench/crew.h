/* SPDX-License-Identifier: MIT */
/* A crew of worker processes that borrow and return for one round. java/Crew.java is its twin. */
#ifndef BENCH_CREW_H
#define BENCH_CREW_H

#include <stdatomic.h>
#include <stdbool.h>

#include "os.h"
#include "peer.h"

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* One worker's orders. */
struct shift {
    const atomic_bool *over;
    unsigned first_slot;
    int64_t hold_ns;
};

/* A peer's run. */
int64_t crew_run(const struct peer *peer, void *pool, const struct workload *workload,
                 struct tally tallies[]);

/*
 * The timed loop. Each peer's work calls this with its own two functions, so that each gets a copy
 * in which they are inlined: an indirect call would be a good part of the fastest peers' cycle.
 */
ALWAYS_INLINE struct tally work_shift(void *pool, const struct shift *shift,
                                      void (*borrow)(void *, struct loan *),
                                      void (*give_back)(void *, struct loan *))
{
    const atomic_bool *over = shift->over; /* read relaxed: it publishes nothing */
    struct loan loan = {.slot = shift->first_slot};
    struct tally tally = {0};

    if (shift->hold_ns == 0) {
        for (; !atomic_load_explicit(over, memory_order_relaxed); tally.cycles++) {
            borrow(pool, &loan);
            give_back(pool, &loan);
        }
        return tally;
    }
    for (; !atomic_load_explicit(over, memory_order_relaxed); tally.cycles++) {
        int64_t asked_ns = sb_now_ns();
        borrow(pool, &loan);
        int64_t waited_ns = sb_now_ns() - asked_ns;

        if (waited_ns > tally.worst_wait_ns)
            tally.worst_wait_ns = waited_ns;
        sleep_ns(shift->hold_ns);
        give_back(pool, &loan);
    }
    return tally;
}

/*
 * The borrow of a peer with a lock for each slot. It tries them all, starting from the one that
 * it had last, and then waits for that one: nothing can wait for the first of several.
 */
ALWAYS_INLINE void lock_any(void *pool, unsigned slots, struct loan *loan,
                            bool (*lock)(void *pool, unsigned slot, bool wait))
{
    for (unsigned tried = 0; !lock(pool, loan->slot, tried == slots); tried++)
        loan->slot = loan->slot + 1 == slots ? 0 : loan->slot + 1;
}

#endif
