#include "daemon/pool/slot_state.h"

#define MOST_AT_ONCE 32u
#define SHARES 1000

/* Each slot gets a random share of max_lifetime, so that those made together do not end together.
 */
static void set_lifetime(struct policy *policy, struct slot_state *slot, int64_t made_ns)
{
    policy->random = policy->random * UINT64_C(6364136223846793005) + 1;
    slot->made_ns = made_ns;
    slot->lifetime_share = (uint16_t)(SHARES - (policy->random >> 40) % (SHARES / JITTER_PARTS));
}

bool slot_has_expired(const struct policy *policy, const struct slot_state *slot, int64_t now)
{
    return !slot->just_ready &&
           has_lasted(slot->made_ns, policy->rules.max_lifetime_ns / SHARES * slot->lifetime_share,
                      now);
}

static void note_failure(struct policy *policy, struct slot_state *slot, int64_t now)
{
    slot->failed = true;
    /* Slots that were started together fail together, and that counts as one failure. */
    if (now >= policy->retry_ns) {
        uint32_t doublings =
            policy->failures < RETRY_DOUBLINGS ? policy->failures : RETRY_DOUBLINGS;
        policy->retry_ns = now + (FIRST_RETRY_NS << doublings);
        policy->failures++;
    }
    policy->at_once = 1;
}

/* Making the slot had seemed to work, which cleared the count of failures, so restore it. */
static void note_first_use_failure(struct policy *policy, struct slot_state *slot, int64_t now)
{
    if (has_lasted(policy->first_use_failed_ns, 2 * (FIRST_RETRY_NS << RETRY_DOUBLINGS), now))
        policy->first_use_failures = 0;
    if (policy->failures < policy->first_use_failures)
        policy->failures = policy->first_use_failures;
    note_failure(policy, slot, now);
    policy->first_use_failures = policy->failures;
    policy->first_use_failed_ns = now;
}

static void note_success(struct policy *policy, struct slot_state *slot, int64_t now)
{
    if (!slot->replace)
        slot->age.since_ns = now; /* a replacement is as idle as what it replaces */
    slot->is_new = slot->replace = slot->failed = false;
    policy->made++;
    policy->failures = 0;
    policy->retry_ns = 0;
    policy->at_once += policy->at_once < MOST_AT_ONCE;
}

static enum stage mark_for_destroy(struct slot_state *slot, enum destroy_reason reason)
{
    slot->destroy_reason = (uint8_t)reason;
    slot->replace = reason != DESTROY_IDLE && reason != DESTROY_WITHDRAWN && !slot->is_new;
    return STAGE_DESTROYING;
}

static enum stage stage_after_op(struct policy *policy, struct slot_state *slot, bool succeeded,
                                 int64_t now)
{
    if (slot->stage == STAGE_DESTROYING) {
        policy->destroyed[slot->destroy_reason] += !slot->is_new;
        slot->is_new = slot->must_destroy = slot->needs_check = false;
        return STAGE_UNMADE;
    }
    bool on_trial = slot_is_on_trial(policy, (uint32_t)(slot - policy->slots));
    if (!succeeded && on_trial)
        policy->trial = TRIAL_FAILED;
    else if (!succeeded && slot->is_new)
        note_failure(policy, slot, now);
    if (!succeeded)
        return mark_for_destroy(slot, DESTROY_FAILED);
    if (slot->stage == STAGE_MAKING)
        set_lifetime(policy, slot, now);
    bool check = slot->stage != STAGE_CHECKING && (slot->is_new || slot->needs_check);
    if (check && policy->rules.can_check)
        return STAGE_CHECKING;
    if (on_trial)
        policy->trial = TRIAL_PASSED;
    else if (slot->is_new)
        policy_note_login(policy, now);
    if (slot->is_new)
        note_success(policy, slot, now);
    else if (slot_has_expired(policy, slot, now))
        return mark_for_destroy(slot, DESTROY_LIFETIME);
    slot->just_ready = true;
    slot->needs_check = false;
    slot->checked_ns = now;
    return STAGE_STANDBY;
}

void slot_enter(struct policy *policy, uint32_t index, enum stage stage, int64_t now)
{
    struct slot_state *slot = &policy->slots[index];
    slot->held = false;
    if (stage == STAGE_MAKING)
        slot->begun_ns = now;
    for (slot->stage = (uint8_t)stage; slot->stage >= STAGE_MAKING;) {
        slot->needs_cleaning &= slot->stage == STAGE_CHECKING;
        enum slot_op_result result = policy->ops.start(policy->ops.context, index, slot->stage);
        if (result == SLOT_OP_STARTED)
            return;
        slot->stage = (uint8_t)stage_after_op(policy, slot, result == SLOT_OP_DONE, now);
    }
}

void policy_op_ended(struct policy *policy, uint32_t index, bool succeeded, int64_t now)
{
    slot_enter(policy, index, stage_after_op(policy, &policy->slots[index], succeeded, now), now);
}

void slot_destroy(struct policy *policy, uint32_t index, enum destroy_reason reason, int64_t now)
{
    slot_enter(policy, index, mark_for_destroy(&policy->slots[index], reason), now);
}

void policy_adopt(struct policy *policy, uint32_t index, int64_t age_ns, int64_t now)
{
    struct slot_state *slot = &policy->slots[index];
    slot->stage = STAGE_CIRCULATING;
    slot->age.since_ns = slot->checked_ns = now;
    slot->begun_ns = now - age_ns;
    set_lifetime(policy, slot, now - age_ns);
}

void policy_observe(struct policy *policy, uint32_t index, bool held, uint64_t generation,
                    int64_t now)
{
    struct slot_state *slot = &policy->slots[index];
    if (age_observe(&slot->age, generation, now) && slot->held == held)
        return;
    slot->held = held;
    slot->age.since_ns = slot->checked_ns = now;
    slot->reported = slot->abandoned = false;
}

static enum stage stage_after_lease(struct policy *policy, struct slot_state *slot,
                                    enum sb_lease_end how, int64_t now)
{
    const struct policy_rules *rules = &policy->rules;
    bool died = how == SB_END_HOLDER_DIED;
    if (how == SB_END_FAILED_ON_FIRST_USE) {
        note_first_use_failure(policy, slot, now);
        enum stage stage = mark_for_destroy(slot, DESTROY_FAILED);
        slot->replace = false;
        return stage;
    }
    if (how == SB_END_REVOKED)
        return mark_for_destroy(slot, DESTROY_ABANDONED);
    if (died && !rules->can_reset && !rules->survives_death)
        return mark_for_destroy(slot, DESTROY_HOLDER_DIED);
    if (slot->must_destroy)
        return mark_for_destroy(slot, DESTROY_FAILED);
    if (how == SB_END_DISCARDED || how == SB_END_WORN_OUT)
        return mark_for_destroy(slot, how == SB_END_DISCARDED ? DESTROY_DISCARDED : DESTROY_USES);
    if (slot_has_expired(policy, slot, now))
        return mark_for_destroy(slot, DESTROY_LIFETIME);
    if (how == SB_END_UNUSED || slot_is_outdated(policy, slot))
        return STAGE_STANDBY; /* the policy destroys an outdated one before it lends any */
    slot->needs_check |= died || rules->check_on_return;
    if (rules->can_reset)
        return STAGE_RESETTING;
    return slot->needs_check && rules->can_check ? STAGE_CHECKING : STAGE_STANDBY;
}

void policy_lease_ended(struct policy *policy, uint32_t index, enum sb_lease_end how, int64_t now)
{
    struct slot_state *slot = &policy->slots[index];
    if (how != SB_END_UNUSED)
        slot->age.since_ns = slot->checked_ns = now;
    slot_enter(policy, index, stage_after_lease(policy, slot, how, now), now);
}
