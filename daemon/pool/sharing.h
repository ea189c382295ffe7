/* What the daemon publishes, and reads back, so that members can plan (shm/plan.h) without it. */
#ifndef SB_POOL_SHARING_H
#define SB_POOL_SHARING_H

#include "daemon/pool/slot_state.h"
#include "daemon/store/segment.h"

/* The keys of up to `count` of the values, to be freed; or NULL. It sets how many there are. */
uint64_t *sharing_sorted_keys(const struct sb_settings *settings, uint32_t *count);
int sharing_compare_keys(const void *first, const void *second);

/* Publishes the values and the settings about users, and these rules with them. */
void sharing_publish(const struct sb_settings *settings, const struct segment *segment,
                     uint32_t rules);

/* A slot is not usable while it is withdrawn, drained or failing. */
void sharing_mark_slot(const struct sb_bag *bag, uint32_t index, bool usable);

/*
 * How many slots the policy should have ready for the waiters. One that is passed over may wait for
 * days beside idle slots, and does not count. Where not any slot will do, this also marks those
 * that no waiter would get.
 */
uint32_t sharing_demand(const struct sb_bag *bag, struct policy *policy, bool any_will_do);

/*
 * For a plain pool that may lend fewer slots than are in service: parks idle ones that no waiter
 * would get, and lends in their place those that some waiter would.
 */
void sharing_swap_in_wanted(const struct sb_bag *bag);

#endif
