/* SPDX-License-Identifier: MIT */
#include "crew.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "child.h"

/* What the harness and its workers share. */
struct board {
    atomic_bool over UNSHARED;
    pthread_barrier_t start UNSHARED;
    struct tally tallies[];
};

struct worker {
    const struct peer *peer;
    void *pool;
    const struct workload *workload;
    struct board *board;
    unsigned number;
};

static void run_worker(void *argument)
{
    const struct worker *worker = argument;
    const struct shift shift = {
        .over = &worker->board->over,
        .first_slot = worker->number % worker->workload->slots,
        .hold_ns = worker->workload->hold_us * SB_US,
    };

    peer_join(worker->peer, worker->pool, worker->number);
    child_ready();
    pthread_barrier_wait(&worker->board->start);
    worker->board->tallies[worker->number] = worker->peer->work(worker->pool, &shift);
}

static struct board *create_board(unsigned workers)
{
    struct board *board = shared_alloc(sizeof(*board) + workers * sizeof(struct tally));
    pthread_barrierattr_t shared;

    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->start, &shared, workers + 1);
    pthread_barrierattr_destroy(&shared);
    return board;
}

int64_t crew_run(const struct peer *peer, void *pool, const struct workload *workload,
                 struct tally tallies[])
{
    struct board *board = create_board(workload->workers);
    pid_t *pids = allocate(workload->workers, sizeof(*pids));

    for (unsigned i = 0; i < workload->workers; i++)
        pids[i] = child_start(run_worker, &(struct worker){peer, pool, workload, board, i});

    /* Before the barrier, since the workers may take this processor as soon as it opens. */
    int64_t start_ns = sb_now_ns();
    pthread_barrier_wait(&board->start);
    sleep_ns(workload->round_ms * SB_MS);
    board->over = true;
    int64_t elapsed_ns = sb_now_ns() - start_ns;

    for (unsigned i = 0; i < workload->workers; i++)
        child_finish(pids[i]);
    memcpy(tallies, board->tallies, workload->workers * sizeof(*tallies));
    free(pids);
    shared_free(board);
    return elapsed_ns;
}
