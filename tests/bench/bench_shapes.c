/* SPDX-License-Identifier: MIT */
/*
 * Borrow and return in shapes other than the ones that the fast path was made for.
 *
 * Each row is a fresh process on a fresh pool of buffers. The figure is the wall time of the whole
 * loop over the number of borrows, so with several threads it is the inverse of their throughput.
 */
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "os.h"

enum {
    BORROWS = 2000000,
    MOST_POOLS = 10,
    MOST_HELD = 100,
    MOST_THREADS = 64,
    RING = 16,
};

struct shape {
    const char *name;
    void (*run)(const struct shape *shape, struct slotbag *pools[]);
    unsigned slots;
    unsigned count; /* of pools, leases or threads, as `run` takes it */
};

static void alternate_pools(const struct shape *shape, struct slotbag *pools[])
{
    struct slotbag_lease lease;

    for (unsigned round = 0; round < BORROWS / shape->count; round++) {
        for (unsigned i = 0; i < shape->count; i++) {
            must(slotbag_borrow(pools[i], -1, &lease));
            must(slotbag_return(pools[i], &lease));
        }
    }
}

static void hold_several(const struct shape *shape, struct slotbag *pools[])
{
    struct slotbag_lease leases[MOST_HELD];

    for (unsigned round = 0; round < BORROWS / shape->count; round++) {
        for (unsigned i = 0; i < shape->count; i++)
            must(slotbag_borrow(pools[0], -1, &leases[i]));
        for (unsigned i = 0; i < shape->count; i++)
            must(slotbag_return(pools[0], &leases[i]));
    }
}

static void borrow_together(const struct shape *shape, struct slotbag *pools[])
{
    struct slotbag_lease leases[MOST_HELD];

    for (unsigned round = 0; round < BORROWS / shape->count; round++) {
        must(slotbag_borrow_many(pools[0], shape->count, -1, leases));
        for (unsigned i = 0; i < shape->count; i++)
            must(slotbag_return(pools[0], &leases[i]));
    }
}

static void use_local(const struct shape *shape, struct slotbag *pools[])
{
    const struct slotbag_lease *lease = NULL;

    (void)shape;
    for (unsigned i = 0; i < BORROWS; i++)
        must(slotbag_local(pools[0], -1, &lease));
}

struct team {
    _Atomic unsigned borrowed;
    unsigned each;
    struct slotbag *pool;
    struct slotbag_lease ring[RING]; /* which keeps the two counts off each other's line */
    _Atomic unsigned returned;
};

static void *cycle(void *argument)
{
    const struct team *team = argument;
    struct slotbag_lease lease;

    for (unsigned i = 0; i < team->each; i++) {
        must(slotbag_borrow(team->pool, -1, &lease));
        must(slotbag_return(team->pool, &lease));
    }
    return NULL;
}

static pthread_t start_thread(void *(*body)(void *), struct team *team)
{
    pthread_t thread;

    if (pthread_create(&thread, NULL, body, team) != 0)
        errx(EXIT_FAILURE, "cannot start a thread");
    return thread;
}

static void share_among_threads(const struct shape *shape, struct slotbag *pools[])
{
    struct team team = {.pool = pools[0], .each = BORROWS / shape->count};
    pthread_t threads[MOST_THREADS];
    unsigned count = shape->count;

    for (unsigned i = 0; i < count; i++)
        threads[i] = start_thread(cycle, &team);
    for (unsigned i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

static void *return_from_ring(void *argument)
{
    struct team *team = argument;

    for (unsigned i = 0; i < BORROWS; team->returned = ++i) {
        while (team->borrowed == i)
            sched_yield();
        must(slotbag_return(team->pool, &team->ring[i % RING]));
    }
    return NULL;
}

/* The figure includes passing each lease from one core to the other. */
static void return_elsewhere(const struct shape *shape, struct slotbag *pools[])
{
    struct team team = {.pool = pools[0]};
    pthread_t returner = start_thread(return_from_ring, &team);

    (void)shape;
    for (unsigned i = 0; i < BORROWS; team.borrowed = ++i) {
        while (i - team.returned == RING)
            sched_yield();
        must(slotbag_borrow(team.pool, -1, &team.ring[i % RING]));
    }
    pthread_join(returner, NULL);
}

struct trial {
    const struct shape *shape;
    struct daemon *daemon;
    double *borrow_ns; /* shared with the harness */
};

static void run_trial(void *argument)
{
    const struct trial *trial = argument;
    const struct shape *shape = trial->shape;
    struct slotbag *pools[MOST_POOLS];

    for (unsigned i = 0; i < (shape->run == alternate_pools ? shape->count : 1); i++) {
        char name[] = {'p', (char)('0' + i), '\0'};

        daemon_create_pool(trial->daemon, name, shape->slots);
        pools[i] = daemon_open_pool(trial->daemon, name);
    }

    int64_t began_ns = sb_now_ns();
    shape->run(shape, pools);
    *trial->borrow_ns = (double)(sb_now_ns() - began_ns) / BORROWS;
}

static void measure(void *subject, const void *conditions, double figures[])
{
    struct trial trial = {subject, daemon_start(PROBES_OFF), shared_alloc(sizeof(double))};

    (void)conditions;
    child_finish(child_start(run_trial, &trial));
    figures[0] = *trial.borrow_ns;
    shared_free(trial.borrow_ns);
    daemon_stop(trial.daemon);
}

void bench_shapes(void)
{
    static struct shape shapes[] = {
        {"1 slot", alternate_pools, 1, 1},
        {"1,000 slots", alternate_pools, 1000, 1},
        {"1,000,000 slots", alternate_pools, 1000000, 1},
        {"10 pools in turn", alternate_pools, 32, MOST_POOLS},
        {"holding 2", hold_several, 1000, 2},
        {"holding 100", hold_several, 1000, MOST_HELD},
        {"borrow_many of 4", borrow_together, 1000, 4},
        {"slotbag_local, once held", use_local, 32, 1},
        {"64 threads, 64 slots", share_among_threads, 64, MOST_THREADS},
        {"64 threads, 8 slots", share_among_threads, 8, MOST_THREADS},
        {"returned by another thread", return_elsewhere, 1000, 1},
    };
    static const struct comparison comparison = {
        .title = "Other shapes", .figures = {"ns a borrow"}, .rounds = 3, .measure = measure};
    struct candidate candidates[SB_LENGTH(shapes)];

    for (size_t i = 0; i < SB_LENGTH(shapes); i++)
        candidates[i] = (struct candidate){.name = shapes[i].name, .subject = &shapes[i]};
    comparison_run(&comparison, candidates, SB_LENGTH(shapes));
}
