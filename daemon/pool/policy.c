#include "daemon/pool/policy.h"

#include "daemon/pool/circulate.h"

#define IDLE_RETRY_STEP_NS (100 * SB_MS)
#define MOST_IDLE_RETRY_NS (10 * SB_SECOND)
#define TICKS_PER_PERIOD 8
#define LEAST_TICK_NS (10 * SB_MS)
#define SURPLUS_TICK_NS (250 * SB_MS)
#define MOST_TICK_NS SB_SECOND

struct slot_counts {
    uint32_t circulating;
    uint32_t free; /* circulating, and not held */
    uint32_t standby;
    uint32_t coming;    /* in an operation after which it can be lent */
    uint32_t new_slots; /* of those */
    uint32_t slow;      /* likewise */
    uint32_t existing;
    uint32_t working;
};

static bool is_working(const struct slot_state *slot)
{
    return slot->stage != STAGE_UNMADE && slot->stage != STAGE_DESTROYING && !slot->is_new;
}

static struct slot_counts count_slots(const struct policy *policy)
{
    struct slot_counts counts = {0};
    for (uint32_t index = 0; index < policy->count; index++) {
        const struct slot_state *slot = &policy->slots[index];
        if (!slot->in_service)
            continue;
        bool coming = slot->stage >= STAGE_MAKING && slot->stage != STAGE_DESTROYING;
        counts.circulating += slot->stage == STAGE_CIRCULATING;
        counts.free += slot->stage == STAGE_CIRCULATING && !slot->held;
        counts.standby += slot->stage == STAGE_STANDBY;
        counts.coming += coming;
        counts.new_slots += slot->is_new;
        counts.slow += coming && slot->is_slow;
        counts.existing += slot->stage != STAGE_UNMADE;
        counts.working += is_working(slot);
    }
    return counts;
}

static bool is_idle(const struct slot_state *slot)
{
    return slot->stage == STAGE_STANDBY || (slot->stage == STAGE_CIRCULATING && !slot->held);
}

static bool park(struct policy *policy, uint32_t index, bool recall)
{
    struct slot_state *slot = &policy->slots[index];
    if (slot->stage == STAGE_CIRCULATING && policy->ops.park(policy->ops.context, index, recall)) {
        slot->stage = STAGE_STANDBY;
        slot->held = false;
    }
    return slot->stage == STAGE_STANDBY;
}

/* Parks a slot that must be destroyed or cleaned, and begins that. False if it is left as it is. */
static bool renew(struct policy *policy, uint32_t index, int64_t now)
{
    const struct policy_rules *rules = &policy->rules;
    struct slot_state *slot = &policy->slots[index];
    if ((!slot->in_service || slot->must_destroy || slot_has_expired(policy, slot, now)) &&
        park(policy, index, true)) {
        slot_destroy(policy, index,
                     !slot->in_service    ? DESTROY_WITHDRAWN
                     : slot->must_destroy ? DESTROY_FAILED
                                          : DESTROY_LIFETIME,
                     now);
        return true;
    }
    if (slot_is_outdated(policy, slot) && park(policy, index, true)) {
        slot_destroy(policy, index, DESTROY_REFRESHED, now);
        slot->replace = policy->replaces_outdated;
        return true;
    }
    if (slot->needs_cleaning && park(policy, index, true)) {
        if (rules->can_reset)
            slot_enter(policy, index, STAGE_RESETTING, now);
        else
            slot_destroy(policy, index, DESTROY_DISCARDED, now);
        return true;
    }
    return false;
}

static void enforce_limits(struct policy *policy, uint32_t index, int64_t now)
{
    const struct policy_rules *rules = &policy->rules;
    struct slot_state *slot = &policy->slots[index];
    if (slot->stage != STAGE_CIRCULATING && slot->stage != STAGE_STANDBY)
        return;
    if (slot->is_kept ? park(policy, index, true) : renew(policy, index, now))
        return;
    if (slot->held && !slot->reported &&
        has_lasted(slot->age.since_ns, rules->leak_after_ns, now)) {
        slot->reported = true;
        policy->ops.report_leak(policy->ops.context, index, now - slot->age.since_ns);
    }
    if (slot->held && !slot->abandoned &&
        has_lasted(slot->age.since_ns, rules->abandon_after_ns, now)) {
        slot->abandoned = true;
        if (policy->ops.abandon(policy->ops.context, index, now - slot->age.since_ns))
            policy_lease_ended(policy, index, SB_END_REVOKED, now);
    }
}

/* Evicts from the top down, since borrowers prefer the bottom. */
static void evict(struct policy *policy, int64_t now)
{
    const struct policy_rules *rules = &policy->rules;
    struct slot_counts counts = count_slots(policy);
    uint32_t idle = counts.free + counts.standby;
    for (uint32_t index = policy->count; !rules->is_fixed && index-- > 0;) {
        const struct slot_state *slot = &policy->slots[index];
        if (!slot->in_service || !is_idle(slot) || slot->just_ready)
            continue;
        bool is_due =
            policy->is_dormant || has_lasted(slot->age.since_ns, rules->max_idle_time_ns, now) ||
            (idle > rules->min_idle &&
             has_lasted(slot->age.since_ns, rules->idle_timeout_ns, now)) ||
            (idle > rules->max_idle && has_lasted(slot->age.since_ns, SURPLUS_TICK_NS, now));
        if (is_due && park(policy, index, false)) {
            slot_destroy(policy, index, DESTROY_IDLE, now);
            idle--;
        }
    }
}

static bool is_stale(const struct policy *policy, const struct slot_state *slot, int64_t now)
{
    return policy->rules.can_check && !slot->just_ready &&
           has_lasted(slot->checked_ns, policy->rules.validate_after_ns, now);
}

/* Checks a few at a time, since a slot that is being checked cannot be lent. */
static void check_idle(struct policy *policy, uint32_t demand, int64_t now)
{
    struct slot_counts counts = count_slots(policy);
    uint32_t coming = counts.coming;
    for (uint32_t index = 0; policy->rules.can_check && index < policy->count; index++) {
        const struct slot_state *slot = &policy->slots[index];
        if (!is_idle(slot) || slot->just_ready || slot->is_kept || (demand && !slot->is_unwanted))
            continue;
        bool due = coming <= policy->count / 8 &&
                   has_lasted(slot->checked_ns, policy->rules.keepalive_ns, now);
        bool was_free = slot->stage == STAGE_CIRCULATING;
        if ((!due && !is_stale(policy, slot, now)) || !park(policy, index, false))
            continue;
        counts.free -= was_free;
        if (due || (policy->has_pollers && was_free && !counts.free && !coming)) {
            slot_enter(policy, index, STAGE_CHECKING, now);
            coming += slot->stage == STAGE_CHECKING;
        }
    }
}

struct lending {
    struct policy *policy;
    int64_t now;
    uint32_t unmet_demand; /* a stale slot is checked only to meet this */
};

static bool is_circulating(void *context, uint32_t index)
{
    const struct slot_state *slot = &((struct lending *)context)->policy->slots[index];
    return slot->in_service && slot->stage == STAGE_CIRCULATING;
}

static bool park_surplus(void *context, uint32_t index, bool recall)
{
    return park(((struct lending *)context)->policy, index, recall);
}

static bool unpark_if_fresh(void *context, uint32_t index)
{
    struct lending *lending = context;
    struct policy *policy = lending->policy;
    struct slot_state *slot = &policy->slots[index];
    if (slot->stage != STAGE_STANDBY || !slot->in_service)
        return false;
    if (lending->unmet_demand && !slot->is_unwanted)
        slot_enter(policy, index, STAGE_CHECKING, lending->now);
    bool fresh = slot->stage == STAGE_STANDBY && !is_stale(policy, slot, lending->now);
    lending->unmet_demand -= lending->unmet_demand && (fresh || slot->stage == STAGE_CHECKING);
    if (fresh) {
        slot->stage = STAGE_CIRCULATING;
        policy->ops.unpark(policy->ops.context, index);
    }
    return fresh;
}

/* For when no more may circulate: a slot that no waiter would get gives way to one that would. */
static void swap_in_wanted(struct policy *policy, int64_t now)
{
    uint32_t spare = 0;
    for (uint32_t index = 0; index < policy->count; index++) {
        const struct slot_state *slot = &policy->slots[index];
        bool is_wanted = slot->in_service && slot->stage == STAGE_STANDBY && !slot->is_unwanted;
        struct lending lending = {policy, now, is_stale(policy, slot, now)};
        bool has_room = false;
        for (; is_wanted && !has_room && spare < policy->count; spare++)
            has_room = policy->slots[spare].is_unwanted && is_circulating(&lending, spare) &&
                       park(policy, spare, false);
        if (has_room)
            unpark_if_fresh(&lending, index);
    }
}

/* Lends the fresh slots first, and then checks as many stale ones as are still wanted. */
static void lend(struct policy *policy, uint32_t demand, int64_t now)
{
    static const struct circulate_ops stages = {is_circulating, park_surplus, unpark_if_fresh};
    struct lending lending = {.policy = policy, .now = now};
    circulate(&stages, &lending, policy->count, policy->lendable);
    struct slot_counts counts = count_slots(policy);
    uint32_t expected = counts.free + counts.coming - counts.slow;
    if (expected >= demand)
        return;
    if (counts.circulating >= policy->lendable) {
        swap_in_wanted(policy, now);
        return;
    }
    lending.unmet_demand = demand - expected;
    circulate(&stages, &lending, policy->count, policy->lendable);
}

/* Nobody waits in a pool that is failing fast, so it must act as if somebody did. */
static bool is_refusing(const struct policy *policy)
{
    return policy->rules.fail_fast && policy->failures;
}

static uint32_t shortfall(const struct policy *policy, struct slot_counts counts, uint32_t demand,
                          int64_t now)
{
    const struct policy_rules *rules = &policy->rules;
    uint32_t wanted = demand + rules->min_idle;
    uint32_t available = counts.free + counts.standby + counts.coming;
    /* Only a success ends the failing, so keep trying without demand, ever more seldom. */
    int64_t rest_ns = rules->fail_fast || policy->failures <= RETRY_DOUBLINGS
                          ? 0
                          : (policy->failures - RETRY_DOUBLINGS) * IDLE_RETRY_STEP_NS;
    bool probing =
        policy->failures && !counts.new_slots &&
        now >= policy->retry_ns + (rest_ns < MOST_IDLE_RETRY_NS ? rest_ns : MOST_IDLE_RETRY_NS);
    return rules->is_fixed ? UINT32_MAX : wanted > available ? wanted - available : probing;
}

/*
 * Makes one slot at a time at first, since a burst may be over by the time it is made. Each success
 * while waiters remain allows one more at a time. It starts after the last try, so that one slot
 * which cannot be made does not keep the others waiting.
 */
static void make_more(struct policy *policy, uint32_t demand, int64_t now)
{
    struct slot_counts counts = count_slots(policy);
    uint32_t missing = shortfall(policy, counts, demand, now);
    bool unmet = false;
    uint32_t first = policy->failures ? policy->last_tried + 1 : 0;
    for (uint32_t step = 0; step < policy->count && counts.existing < policy->lendable; step++) {
        uint32_t index = (first + step) % policy->count;
        struct slot_state *slot = &policy->slots[index];
        if (slot->stage != STAGE_UNMADE || !slot->in_service || (!missing && !slot->replace))
            continue;
        unmet = now < policy->retry_ns || counts.new_slots >= policy->at_once;
        if (unmet)
            break;
        slot->is_new = true;
        policy->last_tried = index;
        slot_enter(policy, index, STAGE_MAKING, now);
        counts.new_slots += slot->is_new;
        counts.existing++;
        missing -= missing > 0;
    }
    if (!unmet && !counts.new_slots)
        policy->at_once = 1;
}

/* A vacant slot if there is room for one, else the first that is idle or comes back. */
static void find_trial_slot(struct policy *policy, int64_t now)
{
    bool has_room = count_slots(policy).existing < policy->lendable;
    for (uint32_t index = 0; index < policy->count; index++) {
        const struct slot_state *slot = &policy->slots[index];
        if (!slot->in_service || !(has_room ? slot->stage == STAGE_UNMADE
                                            : !slot->just_ready && park(policy, index, true)))
            continue;
        policy->trial = TRIAL_HAS_SLOT;
        policy->trial_slot = index;
        if (!has_room)
            slot_destroy(policy, index, DESTROY_DISCARDED, now);
        return;
    }
}

/* It does not wait out the back-off, since this login may be what cures the failures. */
static void advance_trial(struct policy *policy, int64_t now)
{
    if (policy->trial == TRIAL_WANTED && policy->lendable)
        find_trial_slot(policy, now);
    if (policy->trial != TRIAL_HAS_SLOT || policy->slots[policy->trial_slot].stage != STAGE_UNMADE)
        return;
    struct slot_state *slot = &policy->slots[policy->trial_slot];
    if (!slot->in_service || count_slots(policy).existing >= policy->lendable) {
        policy->trial = TRIAL_WANTED; /* the pool has shrunk meanwhile */
        return;
    }
    policy->trial = TRIAL_UNDER_WAY;
    slot->is_new = true;
    slot_enter(policy, policy->trial_slot, STAGE_MAKING, now);
}

/* With nothing left to make, no success will come to clear the failures. */
static void clear_obsolete_failures(struct policy *policy)
{
    bool complete = policy->is_dormant || count_slots(policy).working >= policy->lendable;
    for (uint32_t index = 0; index < policy->count; index++)
        policy->slots[index].failed &= !complete && policy->slots[index].in_service;
    if (complete) {
        policy->failures = 0;
        policy->retry_ns = 0;
    }
}

static int64_t tick_ns(const struct policy *policy)
{
    const struct policy_rules *rules = &policy->rules;
    const int64_t periods[] = {rules->idle_timeout_ns,
                               rules->max_idle_time_ns,
                               rules->max_lifetime_ns / JITTER_PARTS,
                               rules->can_check ? rules->keepalive_ns : 0,
                               rules->can_check ? rules->validate_after_ns : 0,
                               rules->leak_after_ns,
                               rules->abandon_after_ns};
    int64_t tick = rules->max_idle < policy->count ? SURPLUS_TICK_NS : MOST_TICK_NS;
    for (unsigned i = 0; i < sizeof(periods) / sizeof(periods[0]); i++)
        if (periods[i] && periods[i] / TICKS_PER_PERIOD < tick)
            tick = periods[i] / TICKS_PER_PERIOD;
    return tick < LEAST_TICK_NS ? LEAST_TICK_NS : tick;
}

int64_t policy_run(struct policy *policy, uint32_t demand, int64_t now)
{
    if (!policy->at_once)
        policy->at_once = 1;
    for (uint32_t index = 0; index < policy->count; index++)
        enforce_limits(policy, index, now);
    clear_obsolete_failures(policy);
    advance_trial(policy, now);
    if (!demand)
        evict(policy, now);
    check_idle(policy, demand, now);
    lend(policy, demand ? demand : is_refusing(policy), now);
    uint64_t made = policy->made;
    if (!policy->is_dormant)
        make_more(policy, demand, now);
    if (policy->made != made)
        lend(policy, demand, now);
    for (uint32_t index = 0; index < policy->count; index++)
        policy->slots[index].just_ready = false;

    int64_t next_ns = now + (policy->trial == TRIAL_WANTED ? LEAST_TICK_NS : tick_ns(policy));
    return now < policy->retry_ns && policy->retry_ns < next_ns ? policy->retry_ns : next_ns;
}

void policy_refresh(struct policy *policy, int64_t now, bool replace)
{
    policy->refreshed_ns = now;
    policy->replaces_outdated = replace;
    policy->retry_ns = 0; /* whoever asks may have mended the failures */
}

bool policy_has_current_slots(const struct policy *policy)
{
    for (uint32_t index = 0; index < policy->count; index++) {
        const struct slot_state *slot = &policy->slots[index];
        if (slot->stage != STAGE_UNMADE && slot->stage != STAGE_DESTROYING &&
            !slot_is_outdated(policy, slot))
            return true;
    }
    return false;
}

bool policy_can_supply(const struct policy *policy)
{
    struct slot_counts counts = count_slots(policy);
    return counts.circulating + counts.coming < policy->lendable;
}

bool policy_is_failing(const struct policy *policy)
{
    return policy->failures && count_slots(policy).circulating < policy->lendable;
}

/* A slot that wore out is expected back, or a borrow of several could be passed over for ever. */
bool policy_slot_is_failing(const struct policy *policy, uint32_t index)
{
    const struct slot_state *slot = &policy->slots[index];
    return !is_working(slot) && (slot->failed || (policy->failures && !slot->replace));
}

uint32_t policy_working_count(const struct policy *policy)
{
    return count_slots(policy).working;
}

uint32_t policy_free_count(const struct policy *policy)
{
    return count_slots(policy).free;
}
