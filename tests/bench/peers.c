/* SPDX-License-Identifier: MIT */
#include "peers.h"

#include <stdlib.h>

#include "baseline.h"
#include "os.h"

void compare_peers(const struct comparison *comparison, const struct workload *workload,
                   const struct peer *const peers[], struct candidate results[], size_t count)
{
    struct peer_pool *pools = allocate(count, sizeof(*pools));

    for (size_t i = 0; i < count; i++) {
        bool is_slotbag = peers[i] == &peer_slotbag;
        bool is_needed = is_slotbag || !baseline_is_this_process();

        pools[i] = (struct peer_pool){peers[i], is_needed ? peers[i]->create(workload) : NULL};
        results[i] = (struct candidate){
            .name = peers[i]->name,
            .why_absent = pools[i].pool ? NULL : peers[i]->why_absent,
            .subject = &pools[i],
            .is_slotbag = is_slotbag,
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
