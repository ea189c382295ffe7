/* SPDX-License-Identifier: MIT */
/*
 * Finding the one free slot, in a small pool and in a large one.
 *
 * A process holds every slot. One thread returns a slot, another borrows it, and so on in a
 * scattered order that comes back to a slot only after all the others. The borrower has thus
 * neither returned it nor had it lately, and no hint of its own can answer.
 *
 * Only the borrows are timed. The figure is their mean, so that a rare long search counts, less
 * the cost of reading the clock. Both threads run on one processor: moving cache lines between
 * two would add the same large cost to either pool, and flatter the ratio.
 */
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdlib.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "os.h"
#include "target.h"

enum {
    BORROWS = 8192
};

struct shape {
    const char *pool_name;
    unsigned slots; /* a power of two */
};

struct search {
    const struct daemon *daemon;
    const struct shape *shape;
    double *borrow_ns; /* shared with the harness */

    struct slotbag *pool;
    struct slotbag_lease *leases;
    sem_t returned;
    sem_t borrowed;
};

/* A congruential step, whose period is full for any power of two. */
static unsigned next_slot(unsigned slot, unsigned slots)
{
    return (slot * 1664525U + 1013904223U) & (slots - 1);
}

static void *return_slots(void *argument)
{
    struct search *search = argument;
    unsigned slot = 0;

    for (unsigned i = 0; i < BORROWS; i++) {
        slot = next_slot(slot, search->shape->slots);
        must(slotbag_return(search->pool, &search->leases[slot]));
        sem_post(&search->returned);
        sem_wait(&search->borrowed);
    }
    return NULL;
}

static double time_borrows(struct search *search)
{
    double total_ns = 0;

    for (unsigned i = 0; i < BORROWS; i++) {
        struct slotbag_lease lease;

        sem_wait(&search->returned);
        sb_now_ns(); /* The first reading after a switch of threads is slower than the rest. */

        int64_t clock_start_ns = sb_now_ns();
        int64_t borrow_start_ns = sb_now_ns();
        must(slotbag_borrow(search->pool, 0, &lease));
        int64_t end_ns = sb_now_ns();

        total_ns += (double)(end_ns - borrow_start_ns) - (double)(borrow_start_ns - clock_start_ns);
        search->leases[lease.index] = lease;
        sem_post(&search->borrowed);
    }
    return total_ns / BORROWS;
}

static void stay_on_this_processor(void)
{
    cpu_set_t processors;

    CPU_ZERO(&processors);
    CPU_SET((size_t)sched_getcpu(), &processors);
    if (sched_setaffinity(0, sizeof(processors), &processors) != 0)
        err(EXIT_FAILURE, "sched_setaffinity");
}

static void run_search(void *argument)
{
    struct search *search = argument;
    pthread_t returner;

    search->pool = daemon_open_pool(search->daemon, search->shape->pool_name);
    stay_on_this_processor();
    search->leases = borrow_all(search->pool, search->shape->slots);
    sem_init(&search->returned, 0, 0);
    sem_init(&search->borrowed, 0, 0);
    if (pthread_create(&returner, NULL, return_slots, search) != 0)
        errx(EXIT_FAILURE, "cannot start a thread");
    *search->borrow_ns = time_borrows(search);
    pthread_join(returner, NULL);
    return_all(search->pool, search->shape->slots, search->leases);
}

static void measure(void *subject, const void *conditions, double figures[])
{
    struct search search = {
        .daemon = conditions,
        .shape = subject,
        .borrow_ns = shared_alloc(sizeof(double)),
    };

    child_finish(child_start(run_search, &search));
    figures[0] = *search.borrow_ns;
    shared_free(search.borrow_ns);
}

void bench_search(void)
{
    struct shape small = {"small", 64};
    struct shape large = {"large", 65536};
    struct candidate pools[] = {
        {.name = "among 64", .subject = &small},
        {.name = "among 65,536", .subject = &large},
    };
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    const struct comparison comparison = {
        .title = "Borrowing the one free slot",
        .figures = {"ns"},
        .rounds = 15,
        .measure = measure,
        .conditions = daemon,
    };

    daemon_create_pool(daemon, small.pool_name, small.slots);
    daemon_create_pool(daemon, large.pool_name, large.slots);
    comparison_run(&comparison, pools, SB_LENGTH(pools));
    daemon_stop(daemon);
    target_at_most("time among 65,536 / among 64", pools[1].median[0] / pools[0].median[0], 3);
}
