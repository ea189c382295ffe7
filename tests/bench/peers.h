/* SPDX-License-Identifier: MIT */
/* A comparison between peers. */
#ifndef BENCH_PEERS_H
#define BENCH_PEERS_H

#include "comparison.h"
#include "peer.h"

/* The subject of each candidate. */
struct peer_pool {
    const struct peer *peer;
    void *pool;
};

/* Makes a pool of each peer, runs the comparison, and leaves the result for peers[i] in results[i].
 */
void compare_peers(const struct comparison *comparison, const struct workload *workload,
                   const struct peer *const peers[], struct candidate results[], size_t count);

#endif
