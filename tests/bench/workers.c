/* SPDX-License-Identifier: MIT */
#include "workers.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "child.h"

/* What the harness and its workers share. */
struct shared_state {
    atomic_bool over UNSHARED;
    pthread_barrier_t start UNSHARED;
    struct tally tallies[];
};

struct worker {
    const struct peer *peer;
    void *pool;
    const struct workload *workload;
    struct shared_state *shared_state;
    unsigned number;
};

static void run_worker(void *argument)
{
    const struct worker *worker = argument;
    const struct loop_params loop = {
        .over = &worker->shared_state->over,
        .first_slot = worker->number % worker->workload->slots,
        .hold_ns = worker->workload->hold_us * SB_US,
    };

    peer_join(worker->peer, worker->pool, worker->number);
    child_ready();
    pthread_barrier_wait(&worker->shared_state->start);
    worker->shared_state->tallies[worker->number] = worker->peer->work(worker->pool, &loop);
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
    pid_t *pids = allocate(workload->workers, sizeof(*pids));

    for (unsigned i = 0; i < workload->workers; i++)
        pids[i] = child_start(run_worker, &(struct worker){peer, pool, workload, shared_state, i});

    /* Before the barrier, since the workers may take this processor as soon as it opens. */
    int64_t start_ns = sb_now_ns();
    pthread_barrier_wait(&shared_state->start);
    sleep_ns(workload->round_ms * SB_MS);
    shared_state->over = true;
    int64_t elapsed_ns = sb_now_ns() - start_ns;

    for (unsigned i = 0; i < workload->workers; i++)
        child_finish(pids[i]);
    memcpy(tallies, shared_state->tallies, workload->workers * sizeof(*tallies));
    free(pids);
    shared_free(shared_state);
    return elapsed_ns;
}
