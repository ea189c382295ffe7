/* SPDX-License-Identifier: MIT */
#include "peers.h"

#include <stdlib.h>

#include "os.h"

void compare_peers(const struct comparison *comparison, const struct workload *workload,
                   const struct peer *const peers[], struct candidate results[], size_t count)
{
    struct peer_pool *pools = allocate(count, sizeof(*pools));

    for (size_t i = 0; i < count; i++) {
        pools[i] = (struct peer_pool){peers[i], peers[i]->create(workload)};
        results[i] = (struct candidate){
            .name = peers[i]->name,
            .why_absent = pools[i].pool ? NULL : peers[i]->why_absent,
            .subject = &pools[i],
        };
    }
    comparison_run(comparison, results, count);
    for (size_t i = 0; i < count; i++) {
        if (pools[i].pool)
            peers[i]->destroy(pools[i].pool);
        results[i].subject = NULL;
    }
    free(pools);
}
