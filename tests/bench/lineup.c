/* SPDX-License-Identifier: MIT */
#include "lineup.h"

#include <stdlib.h>

#include "os.h"

void lineup_run(const struct contest *contest, const struct workload *workload,
                const struct peer *const peers[], struct contender results[], size_t count)
{
    struct entrant *entrants = allocate(count, sizeof(*entrants));

    for (size_t i = 0; i < count; i++) {
        entrants[i] = (struct entrant){peers[i], peers[i]->create(workload)};
        results[i] = (struct contender){
            .name = peers[i]->name,
            .absence = entrants[i].pool ? NULL : peers[i]->absence,
            .subject = &entrants[i],
        };
    }
    contest_run(contest, results, count);
    for (size_t i = 0; i < count; i++) {
        if (entrants[i].pool)
            peers[i]->destroy(entrants[i].pool);
        results[i].subject = NULL;
    }
    free(entrants);
}
