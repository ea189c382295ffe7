/* What the daemon remembers of a pool for people to read: leases, reclaims and recent deaths. */
#ifndef SB_POOL_HISTORY_H
#define SB_POOL_HISTORY_H

#include "daemon/pool/member.h"

struct death {
    int64_t at_ns;
    uint32_t pid;
    uint32_t reclaimed;
    char comm[SB_COMM_SIZE];
    char story[224];
};

/*
 * A lease that sweeps saw counts from the first that did to the first that did not, and the rest
 * count as no time. A lease is seen with a chance that is in proportion to its length, so the sum
 * is right on average even if all are far shorter than the time between sweeps.
 */
void history_count_lease(struct pool *pool, int64_t seen_ns);
/* `ended` is how many leases have ever ended, as the generations tell. */
void history_count_unseen(struct pool *pool, uint64_t ended);

void history_count_reclaims(struct pool *pool, enum sb_cause cause, enum sb_detector detector,
                            uint32_t slots);

void history_note_death(const struct member *member, uint32_t reclaimed, const char *story);
/* 0 is the latest. NULL beyond those that are kept. */
const struct death *history_death(const struct pool *pool, uint32_t back);

#endif
