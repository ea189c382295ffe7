/* The lifecycle's plan, for every kind of slot: which to make, check, lend, evict or revoke. */
#ifndef SB_POOL_POLICY_H
#define SB_POOL_POLICY_H

#include "daemon/pool/slot_state.h"

/* Acts for waiters who want `demand` slots. Gives the time at which to call it again. */
int64_t policy_run(struct policy *policy, uint32_t demand, int64_t now);

/* Outdates the slots that were begun before now. Without `replace`, only demand makes new ones. */
void policy_refresh(struct policy *policy, int64_t now, bool replace);
/* Whether a refresh would change anything. */
bool policy_has_current_slots(const struct policy *policy);

/* Whether more demand could bring another slot into circulation. */
bool policy_can_supply(const struct policy *policy);

/* Whether the last try at making a slot failed, and the pool is short for it. */
bool policy_is_failing(const struct policy *policy);
/* Whether this slot is missing because making it fails, or is likely to. */
bool policy_slot_is_failing(const struct policy *policy, uint32_t index);
uint32_t policy_working_count(const struct policy *policy);
uint32_t policy_free_count(const struct policy *policy);

#endif
