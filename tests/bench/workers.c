/* SPDX-License-Identifier: MIT */
#include "workers.h"

#include <err.h>
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "child.h"

#define PAGE_BYTES 4096
#define SHIFT_STEP 2512 /* 157 times 16, which comes to every multiple of 16 in a page */

/* What the harness and its workers share. */
struct shared_state {
    atomic_bool warm UNSHARED;
    atomic_bool over;
    pthread_barrier_t start UNSHARED;
    struct tally tallies[];
};

struct worker {
    const struct peer *peer;
    void *pool;
    const struct workload *workload;
    struct shared_state *shared_state;
    unsigned number;
    size_t stack_shift;
    size_t heap_shift;
    pthread_t thread;
};

/*
 * Forked workers would all have their leases and handles at the same places in a page, and so the
 * same luck with the cache. Each round has other places, so that the median is over those too.
 */
static size_t next_shift(void)
{
    static size_t shift;

    shift = (shift + SHIFT_STEP) % PAGE_BYTES;
    return shift + 1;
}

static void *work(void *argument)
{
    const struct worker *worker = argument;
    volatile char padding[worker->stack_shift];
    struct loop_params loop = {
        .over = &worker->shared_state->warm,
        .worker = worker->number,
        .first_slot = worker->number % worker->workload->slots,
        .hold_ns = worker->workload->hold_us * SB_US,
    };

    padding[0] = 0;
    (void)padding[0];
    pthread_barrier_wait(&worker->shared_state->start);
    if (worker->workload->warm_up_ms)
        worker->peer->work(worker->pool, &loop);
    loop.over = &worker->shared_state->over;
    worker->shared_state->tallies[worker->number] = worker->peer->work(worker->pool, &loop);
    return NULL;
}

static void run_process(void *argument)
{
    struct worker *first = argument;
    unsigned threads = first->workload->threads ? first->workload->workers : 1;
    SB_AUTO_FREE void *padding = allocate(1, first->heap_shift);

    peer_join(first->peer, first->pool, first->number);
    for (unsigned i = 1; i < threads; i++)
        if (pthread_create(&first[i].thread, NULL, work, &first[i]) != 0)
            errx(EXIT_FAILURE, "cannot start a thread");
    child_ready();
    work(first);
    for (unsigned i = 1; i < threads; i++)
        pthread_join(first[i].thread, NULL);
}

static struct shared_state *create_shared_state(unsigned workers)
{
    struct shared_state *shared_state =
        shared_alloc(sizeof(*shared_state) + workers * sizeof(struct tally));
    pthread_barrierattr_t shared;

    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&shared_state->start, &shared, workers + 1);
    pthread_barrierattr_destroy(&shared);
    return shared_state;
}

int64_t run_workers(const struct peer *peer, void *pool, const struct workload *workload,
                    struct tally tallies[])
{
    struct shared_state *shared_state = create_shared_state(workload->workers);
    unsigned processes = workload->threads ? 1 : workload->workers;
    SB_AUTO_FREE struct worker *workers = allocate(workload->workers, sizeof(*workers));
    SB_AUTO_FREE pid_t *pids = allocate(processes, sizeof(*pids));

    for (unsigned i = 0; i < workload->workers; i++)
        workers[i] = (struct worker){.peer = peer,
                                     .pool = pool,
                                     .workload = workload,
                                     .shared_state = shared_state,
                                     .number = i,
                                     .stack_shift = next_shift(),
                                     .heap_shift = next_shift()};
    for (unsigned i = 0; i < processes; i++)
        pids[i] = child_start(run_process, &workers[i]);

    /* Before the barrier, since the workers may take this processor as soon as it opens. */
    int64_t start_ns = sb_now_ns();
    pthread_barrier_wait(&shared_state->start);
    if (workload->warm_up_ms) {
        sleep_ns(workload->warm_up_ms * SB_MS);
        start_ns = sb_now_ns();
        shared_state->warm = true;
    }
    sleep_ns(workload->round_ms * SB_MS);
    shared_state->over = true;
    int64_t elapsed_ns = sb_now_ns() - start_ns;

    for (unsigned i = 0; i < processes; i++)
        child_finish(pids[i]);
    memcpy(tallies, shared_state->tallies, workload->workers * sizeof(*tallies));
    shared_free(shared_state);
    return elapsed_ns;
}

struct round_totals run_round(const struct peer *peer, void *pool, const struct workload *workload)
{
    SB_AUTO_FREE struct tally *tallies = allocate(workload->workers, sizeof(*tallies));
    struct round_totals totals = {.elapsed_ns = (double)peer->run(peer, pool, workload, tallies)};
    double fewest = INFINITY;
    double most = 0;

    for (unsigned i = 0; i < workload->workers; i++) {
        double cycles = (double)tallies[i].cycles;

        totals.cycles += cycles;
        totals.worst_wait_ns = fmax(totals.worst_wait_ns, (double)tallies[i].worst_wait_ns);
        fewest = fmin(fewest, cycles);
        most = fmax(most, cycles);
    }
    totals.fairness = fewest / most;
    return totals;
}
