/* SPDX-License-Identifier: MIT */
#include "named_pool.h"

#include "workers.h"

static void join(void *pool, unsigned worker)
{
    struct named_pool *subject = pool;
    struct slotbag_lease lease;

    (void)worker;
    subject->pool = daemon_open_pool(subject->daemon, subject->name);
    must(slotbag_borrow(subject->pool, -1, &lease)); /* remaking an evicted slot is not timed */
    must(slotbag_return(subject->pool, &lease));
}

ALWAYS_INLINE void borrow(void *pool, struct held_slot *held)
{
    must(slotbag_borrow(pool, -1, &held->lease));
}

ALWAYS_INLINE void give_back(void *pool, struct held_slot *held)
{
    must(slotbag_return(pool, &held->lease));
}

static struct tally work(void *pool, const struct loop_params *loop)
{
    return timed_loop(((struct named_pool *)pool)->pool, loop, borrow, give_back);
}

void measure_cycle(void *subject, const void *workload, double figures[])
{
    static const struct peer peer = {.join = join, .work = work};
    struct tally tally;
    double elapsed_ns = (double)run_workers(&peer, subject, workload, &tally);

    figures[0] = elapsed_ns / (double)tally.cycles;
}
