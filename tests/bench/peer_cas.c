/* SPDX-License-Identifier: MIT */
/*
 * Two bare compare-and-swaps, inline, on a word of the worker's own. This is no pool, but the
 * limit for any that checks both its borrows and its returns. It needs a slot for each worker.
 */
#include <err.h>
#include <stdlib.h>

#include "workers.h"

enum {
    FREE,
    HELD
};

struct word {
    _Atomic int64_t state;
} UNSHARED;

static void *create(const struct workload *workload)
{
    return shared_alloc(workload->slots * sizeof(struct word));
}

ALWAYS_INLINE void swap(struct word *words, unsigned slot, int64_t from, int64_t to)
{
    if (!atomic_compare_exchange_strong(&words[slot].state, &from, to))
        errx(EXIT_FAILURE, "two workers share a bare word");
}

ALWAYS_INLINE void borrow(void *pool, struct held_slot *held)
{
    swap(pool, held->slot, FREE, HELD);
}

ALWAYS_INLINE void give_back(void *pool, struct held_slot *held)
{
    swap(pool, held->slot, HELD, FREE);
}

static struct tally work(void *pool, const struct loop_params *loop)
{
    return timed_loop(pool, loop, borrow, give_back);
}

const struct peer peer_cas = {
    .name = "two bare CAS",
    .create = create,
    .destroy = shared_free,
    .run = run_workers,
    .borrow = borrow,
    .give_back = give_back,
    .work = work,
};
