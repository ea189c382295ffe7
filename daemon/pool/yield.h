/* Choosing the claims that the helper has ordered this host to give up. */
#ifndef SB_POOL_YIELD_H
#define SB_POOL_YIELD_H

#include "daemon/pool/demand.h"

/* Start from zeroes. */
struct yield {
    bool stands; /* it has not been ended by giving a claim up */
    struct cluster_yield order;
    struct {
        struct cluster_yield_part head;
        uint64_t *keys; /* of its values, sorted */
    } parts[CLUSTER_MAX_YIELD_PARTS];
};

/* Replaces the order with the one in a message. False if that makes no sense. */
bool yield_read(struct yield *yield, struct cluster_message *message, const struct sb_bag *bag);
void yield_free(struct yield *yield);

/*
 * Decides afresh which claims are leaving, and parks those that are idle. If a part is still short,
 * it may mark held ones as recalled. True if any claim's marks have changed.
 */
bool yield_choose(const struct yield *yield, struct pool *pool, const struct demand *demand,
                  int64_t now);

#endif
