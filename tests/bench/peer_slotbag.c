/* SPDX-License-Identifier: MIT */
/* slotbag: a pool of buffers with the default settings, through the shared library. */
#include <stdlib.h>

#include "daemon.h"
#include "workers.h"

#define POOL_NAME "bench"

struct bag {
    struct daemon *daemon;
    struct slotbag *pool; /* this worker's */
};

static void *create(const struct workload *workload)
{
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);

    if (!daemon)
        return NULL;
    daemon_create_pool(daemon, POOL_NAME, workload->slots);

    struct bag *bag = allocate(1, sizeof(*bag));
    bag->daemon = daemon;
    return bag;
}

static void destroy(void *pool)
{
    struct bag *bag = pool;

    daemon_stop(bag->daemon);
    free(bag);
}

static void join(void *pool, unsigned worker)
{
    struct bag *bag = pool;

    (void)worker;
    bag->pool = daemon_open_pool(bag->daemon, POOL_NAME);
}

ALWAYS_INLINE void borrow(void *pool, struct held_slot *held)
{
    const struct bag *bag = pool;

    must(slotbag_borrow(bag->pool, -1, &held->lease));
}

ALWAYS_INLINE void give_back(void *pool, struct held_slot *held)
{
    const struct bag *bag = pool;

    must(slotbag_return(bag->pool, &held->lease));
}

static struct tally work(void *pool, const struct loop_params *loop)
{
    return timed_loop(pool, loop, borrow, give_back);
}

const struct peer peer_slotbag = {.name = "slotbag",
                                  .why_absent = "its daemon did not start",
                                  .create = create,
                                  .destroy = destroy,
                                  .run = run_workers,
                                  .join = join,
                                  .borrow = borrow,
                                  .give_back = give_back,
                                  .work = work};
