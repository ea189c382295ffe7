/* SPDX-License-Identifier: MIT */
/* A contest between peers. */
#ifndef BENCH_LINEUP_H
#define BENCH_LINEUP_H

#include "contest.h"
#include "peer.h"

/* The subject of each contender. */
struct entrant {
    const struct peer *peer;
    void *pool;
};

/* Makes a pool of each peer, runs the contest, and leaves the result for peers[i] in results[i]. */
void lineup_run(const struct contest *contest, const struct workload *workload,
                const struct peer *const peers[], struct contender results[], size_t count);

#endif
