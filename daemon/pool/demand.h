/* What the borrowers on this host want of a cluster, as the segment shows it. */
#ifndef SB_POOL_DEMAND_H
#define SB_POOL_DEMAND_H

#include "daemon/os/cluster_link.h"
#include "daemon/pool/pool.h"

/* Start from zeroes. */
struct demand {
    struct cluster_demand numbers;
    struct sb_pick oldest_picks;
    struct sb_pick all_picks;
    bool wants_any;              /* some waiter would take any of the host's slots */
    struct sb_pick wanted_picks; /* or these; not those of one that the host has too few for */

    uint32_t refused;   /* what a borrower that would not wait wanted */
    int64_t refused_ns; /* when */
    int64_t failing_ns; /* when making slots was last seen to fail */
    int64_t got_ns;     /* when the host last got a claim */
    struct age oldest;  /* since when the oldest waiter has been that */
    struct age woken;   /* of the oldest waiter's unanswered wake-up */
    struct age met;     /* since when the host has had the slots that its oldest waiter needs */
    uint16_t turns;     /* how often a waiter has had those, and is still reported */
    uint64_t sent_sum;  /* of what the helper was last told; 0 if it has been told nothing */
};

/* For an open pool. Also notes in each claim since when its slot has not been lent. */
void demand_read(struct demand *demand, struct pool *pool, int64_t now);
/* Whether a waiter on this host could use the slot. */
bool demand_wants(const struct demand *demand, const struct sb_bag *bag, uint32_t index);
/* Does nothing if the helper knows it already. */
void demand_send(struct demand *demand, struct pool *pool, struct cluster_link *link);

#endif
