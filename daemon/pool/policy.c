#include "daemon/pool/policy.h"

#include "common/clock.h"

#define FIRST_RETRY_NS (50 * SB_MS)
#define RETRY_DOUBLINGS 5 /* to 1.6 s */
#define IDLE_RETRY_STEP_NS (100 * SB_MS)
#define MOST_IDLE_RETRY_NS (10 * SB_SECOND)
#define MOST_AT_ONCE 32u
#define SHARES 1000
#define JITTER_PARTS 4 /* a lifetime is cut by up to a quarter */
#define LOOKS_PER_PERIOD 8
#define LEAST_TICK_NS (10 * SB_MS)
#define SURPLUS_TICK_NS (250 * SB_MS)
#define MOST_TICK_NS SB_SECOND

const char *policy_fate_name(enum fate fate)
{
    static const char *const names[FATE_COUNT] = {[FATE_IDLE] = "idle",
                                                  [FATE_LIFETIME] = "lifetime",
                                                  [FATE_USES] = "uses",
                                                  [FATE_DISCARDED] = "discarded",
                                                  [FATE_HOLDER_DIED] = "holder_died",
                                                  [FATE_FAILED] = "failed",
                                                  [FATE_ABANDONED] = "abandoned",
                                                  [FATE_WITHDRAWN] = "withdrawn"};
    return names[fate];
}

static bool has_lasted(int64_t since_ns, int64_t limit_ns, int64_t now)
{
    return limit_ns && now - since_ns >= limit_ns;
}

/* Each gets a random share of max_lifetime, so that those made together do not end together. */
static void set_lifetime(struct policy *policy, struct thing *thing, int64_t made_ns)
{
    policy->random = policy->random * UINT64_C(6364136223846793005) + 1;
    thing->made_ns = made_ns;
    thing->lifetime_share = (uint16_t)(SHARES - (policy->random >> 40) % (SHARES / JITTER_PARTS));
}

static bool has_expired(const struct policy *policy, const struct thing *thing, int64_t now)
{
    return !thing->just_ready &&
           has_lasted(thing->made_ns,
                      policy->rules.max_lifetime_ns / SHARES * thing->lifetime_share, now);
}

static void note_failure(struct policy *policy, struct thing *thing, int64_t now)
{
    thing->failed = true;
    /* Those that were started together fail together, and that is one failure. */
    if (now >= policy->retry_ns) {
        uint32_t doublings =
            policy->failures < RETRY_DOUBLINGS ? policy->failures : RETRY_DOUBLINGS;
        policy->retry_ns = now + (FIRST_RETRY_NS << doublings);
        policy->failures++;
    }
    policy->at_once = 1;
}

/* Each of these was taken for a success at first, which cleared the count of failures. */
static void note_stillbirth(struct policy *policy, struct thing *thing, int64_t now)
{
    if (has_lasted(policy->stillborn_ns, 2 * (FIRST_RETRY_NS << RETRY_DOUBLINGS), now))
        policy->stillbirths = 0;
    if (policy->failures < policy->stillbirths)
        policy->failures = policy->stillbirths;
    note_failure(policy, thing, now);
    policy->stillbirths = policy->failures;
    policy->stillborn_ns = now;
}

static void note_success(struct policy *policy, struct thing *thing, int64_t now)
{
    if (!thing->replace)
        thing->since_ns = now; /* a replacement is as idle as what it replaces */
    thing->newborn = thing->replace = thing->failed = false;
    policy->made++;
    policy->failures = 0;
    policy->retry_ns = 0;
    policy->at_once += policy->at_once < MOST_AT_ONCE;
}

static enum stage doom(struct thing *thing, enum fate fate)
{
    thing->fate = (uint8_t)fate;
    thing->replace = fate != FATE_IDLE && fate != FATE_WITHDRAWN && !thing->newborn;
    return STAGE_DESTROYING;
}

static enum stage after_chore(struct policy *policy, struct thing *thing, bool succeeded,
                              int64_t now)
{
    if (thing->stage == STAGE_DESTROYING) {
        policy->destroyed[thing->fate] += !thing->newborn;
        thing->newborn = thing->doomed = thing->suspect = false;
        return STAGE_UNMADE;
    }
    if (!succeeded && thing->newborn)
        note_failure(policy, thing, now);
    if (!succeeded)
        return doom(thing, FATE_FAILED);
    if (thing->stage == STAGE_MAKING)
        set_lifetime(policy, thing, now);
    bool check = thing->stage != STAGE_CHECKING && (thing->newborn || thing->suspect);
    if (check && policy->rules.can_check)
        return STAGE_CHECKING;
    if (thing->newborn)
        note_success(policy, thing, now);
    else if (has_expired(policy, thing, now))
        return doom(thing, FATE_LIFETIME);
    thing->just_ready = true;
    thing->suspect = false;
    thing->checked_ns = now;
    return STAGE_RESTING;
}

/* Follows a thing through as many chores as end at once. */
static void enter(struct policy *policy, uint32_t index, enum stage stage, int64_t now)
{
    struct thing *thing = &policy->things[index];
    thing->held = false;
    for (thing->stage = (uint8_t)stage; thing->stage >= STAGE_MAKING;) {
        thing->unclean &= thing->stage == STAGE_CHECKING;
        enum chore_result result = policy->hands.start(policy->hands.context, index, thing->stage);
        if (result == CHORE_STARTED)
            return;
        thing->stage = (uint8_t)after_chore(policy, thing, result == CHORE_DONE, now);
    }
}

void policy_chore_done(struct policy *policy, uint32_t index, bool succeeded, int64_t now)
{
    enter(policy, index, after_chore(policy, &policy->things[index], succeeded, now), now);
}

static void destroy(struct policy *policy, uint32_t index, enum fate fate, int64_t now)
{
    enter(policy, index, doom(&policy->things[index], fate), now);
}

void policy_adopt(struct policy *policy, uint32_t index, int64_t age_ns, int64_t now)
{
    struct thing *thing = &policy->things[index];
    thing->stage = STAGE_LIVE;
    thing->since_ns = thing->checked_ns = now;
    set_lifetime(policy, thing, now - age_ns);
}

void policy_see(struct policy *policy, uint32_t index, bool held, uint64_t generation, int64_t now)
{
    struct thing *thing = &policy->things[index];
    if (thing->held == held && thing->generation == generation)
        return;
    thing->held = held;
    thing->generation = generation;
    thing->since_ns = thing->checked_ns = now;
    thing->reported = thing->abandoned = false;
}

static enum stage on_homecoming(struct policy *policy, struct thing *thing, enum sb_lease_end how,
                                int64_t now)
{
    const struct rules *rules = &policy->rules;
    bool died = how == SB_END_HOLDER_DIED;
    if (how == SB_END_FAILED_ON_FIRST_USE) {
        note_stillbirth(policy, thing, now);
        enum stage stage = doom(thing, FATE_FAILED);
        thing->replace = false;
        return stage;
    }
    if (how == SB_END_REVOKED)
        return doom(thing, FATE_ABANDONED);
    if (died && !rules->can_reset && !rules->survives_death)
        return doom(thing, FATE_HOLDER_DIED);
    if (thing->doomed)
        return doom(thing, FATE_FAILED);
    if (how == SB_END_DISCARDED || how == SB_END_WORN_OUT)
        return doom(thing, how == SB_END_DISCARDED ? FATE_DISCARDED : FATE_USES);
    if (has_expired(policy, thing, now))
        return doom(thing, FATE_LIFETIME);
    if (how == SB_END_UNUSED)
        return STAGE_RESTING;
    thing->suspect |= died || rules->check_on_return;
    if (rules->can_reset)
        return STAGE_RESETTING;
    return thing->suspect && rules->can_check ? STAGE_CHECKING : STAGE_RESTING;
}

void policy_came_back(struct policy *policy, uint32_t index, enum sb_lease_end how, int64_t now)
{
    struct thing *thing = &policy->things[index];
    if (how != SB_END_UNUSED)
        thing->since_ns = thing->checked_ns = now;
    enter(policy, index, on_homecoming(policy, thing, how, now), now);
}

struct tally {
    uint32_t live;
    uint32_t free; /* live, and not held */
    uint32_t resting;
    uint32_t coming;  /* in a chore after which it can be lent */
    uint32_t newborn; /* of those */
    uint32_t existing;
    uint32_t working;
};

static bool is_working(const struct thing *thing)
{
    return thing->stage != STAGE_UNMADE && thing->stage != STAGE_DESTROYING && !thing->newborn;
}

static struct tally count_things(const struct policy *policy)
{
    struct tally tally = {0};
    for (uint32_t index = 0; index < policy->count; index++) {
        const struct thing *thing = &policy->things[index];
        if (!thing->in_service)
            continue;
        bool coming = thing->stage >= STAGE_MAKING && thing->stage != STAGE_DESTROYING;
        tally.live += thing->stage == STAGE_LIVE;
        tally.free += thing->stage == STAGE_LIVE && !thing->held;
        tally.resting += thing->stage == STAGE_RESTING;
        tally.coming += coming;
        tally.newborn += thing->newborn;
        tally.existing += thing->stage != STAGE_UNMADE;
        tally.working += is_working(thing);
    }
    return tally;
}

static bool is_idle(const struct thing *thing)
{
    return thing->stage == STAGE_RESTING || (thing->stage == STAGE_LIVE && !thing->held);
}

static bool take(struct policy *policy, uint32_t index, bool insist)
{
    struct thing *thing = &policy->things[index];
    if (thing->stage == STAGE_LIVE && policy->hands.take(policy->hands.context, index, insist)) {
        thing->stage = STAGE_RESTING;
        thing->held = false;
    }
    return thing->stage == STAGE_RESTING;
}

static void end_what_must_end(struct policy *policy, uint32_t index, int64_t now)
{
    const struct rules *rules = &policy->rules;
    struct thing *thing = &policy->things[index];
    if (thing->stage != STAGE_LIVE && thing->stage != STAGE_RESTING)
        return;
    if ((!thing->in_service || thing->doomed || has_expired(policy, thing, now)) &&
        take(policy, index, true)) {
        destroy(policy, index,
                !thing->in_service ? FATE_WITHDRAWN
                : thing->doomed    ? FATE_FAILED
                                   : FATE_LIFETIME,
                now);
        return;
    }
    if (thing->unclean && take(policy, index, true)) {
        enter(policy, index, rules->can_reset ? STAGE_RESETTING : doom(thing, FATE_DISCARDED), now);
        return;
    }
    if (thing->held && !thing->reported && has_lasted(thing->since_ns, rules->leak_after_ns, now)) {
        thing->reported = true;
        policy->hands.report_leak(policy->hands.context, index, now - thing->since_ns);
    }
    if (thing->held && !thing->abandoned &&
        has_lasted(thing->since_ns, rules->abandon_after_ns, now)) {
        thing->abandoned = true;
        if (policy->hands.abandon(policy->hands.context, index, now - thing->since_ns))
            policy_came_back(policy, index, SB_END_REVOKED, now);
    }
}

/* From the top down, since borrowers prefer the bottom. */
static void evict(struct policy *policy, int64_t now)
{
    const struct rules *rules = &policy->rules;
    struct tally tally = count_things(policy);
    uint32_t idle = tally.free + tally.resting;
    for (uint32_t index = policy->count; !rules->is_fixed && index-- > 0;) {
        const struct thing *thing = &policy->things[index];
        if (!thing->in_service || !is_idle(thing) || thing->just_ready)
            continue;
        bool goes =
            has_lasted(thing->since_ns, rules->max_idle_time_ns, now) ||
            (idle > rules->min_idle && has_lasted(thing->since_ns, rules->idle_timeout_ns, now)) ||
            (idle > rules->max_idle && has_lasted(thing->since_ns, SURPLUS_TICK_NS, now));
        if (goes && take(policy, index, false)) {
            destroy(policy, index, FATE_IDLE, now);
            idle--;
        }
    }
}

static bool is_stale(const struct policy *policy, const struct thing *thing, int64_t now)
{
    return policy->rules.can_check && !thing->just_ready &&
           has_lasted(thing->checked_ns, policy->rules.validate_after_ns, now);
}

/* A few at a time, since a slot that is being checked cannot be lent. */
static void check_idle(struct policy *policy, int64_t now)
{
    struct tally tally = count_things(policy);
    uint32_t coming = tally.coming;
    for (uint32_t index = 0; policy->rules.can_check && index < policy->count; index++) {
        const struct thing *thing = &policy->things[index];
        if (!is_idle(thing) || thing->just_ready)
            continue;
        bool due = coming <= policy->count / 8 &&
                   has_lasted(thing->checked_ns, policy->rules.keepalive_ns, now);
        bool was_free = thing->stage == STAGE_LIVE;
        if ((!due && !is_stale(policy, thing, now)) || !take(policy, index, false))
            continue;
        tally.free -= was_free;
        if (due || (policy->has_pollers && was_free && !tally.free && !coming)) {
            enter(policy, index, STAGE_CHECKING, now);
            coming += thing->stage == STAGE_CHECKING;
        }
    }
}

static void circulate(struct policy *policy, uint32_t demand, int64_t now)
{
    struct tally tally = count_things(policy);
    uint32_t room = policy->rules.room;
    for (int insist = 0; insist <= 1; insist++)
        for (uint32_t index = policy->count; tally.live > room && index-- > 0;)
            if (policy->things[index].stage == STAGE_LIVE && policy->things[index].in_service)
                tally.live -= take(policy, index, insist);

    for (int stale_too = 0; stale_too <= 1; stale_too++) {
        for (uint32_t index = 0; index < policy->count && tally.live < room; index++) {
            struct thing *thing = &policy->things[index];
            if (thing->stage != STAGE_RESTING || !thing->in_service)
                continue;
            if (stale_too && tally.free + tally.coming < demand) {
                enter(policy, index, STAGE_CHECKING, now);
                tally.coming += thing->stage == STAGE_CHECKING;
            }
            if (thing->stage == STAGE_RESTING && !is_stale(policy, thing, now)) {
                thing->stage = STAGE_LIVE;
                policy->hands.lend(policy->hands.context, index);
                tally.live++;
                tally.free++;
            }
        }
    }
}

/* Nobody waits in a pool that is failing fast, so it must act as if somebody did. */
static bool is_refusing(const struct policy *policy)
{
    return policy->rules.fail_fast && policy->failures;
}

static uint32_t shortfall(const struct policy *policy, struct tally tally, uint32_t demand,
                          int64_t now)
{
    const struct rules *rules = &policy->rules;
    uint32_t wanted = demand + rules->min_idle;
    uint32_t there = tally.free + tally.resting + tally.coming;
    /* Only a success ends the failing, so one is tried for even if nobody wants it, ever more
     * seldom. */
    int64_t rest_ns = rules->fail_fast || policy->failures <= RETRY_DOUBLINGS
                          ? 0
                          : (policy->failures - RETRY_DOUBLINGS) * IDLE_RETRY_STEP_NS;
    bool probing =
        policy->failures && !tally.newborn &&
        now >= policy->retry_ns + (rest_ns < MOST_IDLE_RETRY_NS ? rest_ns : MOST_IDLE_RETRY_NS);
    return rules->is_fixed ? UINT32_MAX : wanted > there ? wanted - there : probing;
}

/*
 * One at a time at first, since by the time it is made a burst may be over; one more at a time
 * for each that is made while waiters remain. Starts after the last try, so that one slot which
 * cannot be made does not keep the others waiting.
 */
static void make_more(struct policy *policy, uint32_t demand, int64_t now)
{
    struct tally tally = count_things(policy);
    uint32_t missing = shortfall(policy, tally, demand, now);
    bool unmet = false;
    uint32_t first = policy->failures ? policy->last_tried + 1 : 0;
    for (uint32_t step = 0; step < policy->count && tally.existing < policy->rules.room; step++) {
        uint32_t index = (first + step) % policy->count;
        struct thing *thing = &policy->things[index];
        if (thing->stage != STAGE_UNMADE || !thing->in_service || (!missing && !thing->replace))
            continue;
        unmet = now < policy->retry_ns || tally.newborn >= policy->at_once;
        if (unmet)
            break;
        thing->newborn = true;
        policy->last_tried = index;
        enter(policy, index, STAGE_MAKING, now);
        tally.newborn += thing->newborn;
        tally.existing++;
        missing -= missing > 0;
    }
    if (!unmet && !tally.newborn)
        policy->at_once = 1;
}

/* With nothing left to make, no success will come to end them. */
static void forget_moot_failures(struct policy *policy)
{
    bool complete = count_things(policy).working >= policy->rules.room;
    for (uint32_t index = 0; index < policy->count; index++)
        policy->things[index].failed &= !complete && policy->things[index].in_service;
    if (complete) {
        policy->failures = 0;
        policy->retry_ns = 0;
    }
}

static int64_t tick_ns(const struct policy *policy)
{
    const struct rules *rules = &policy->rules;
    const int64_t periods[] = {rules->idle_timeout_ns,
                               rules->max_idle_time_ns,
                               rules->max_lifetime_ns / JITTER_PARTS,
                               rules->can_check ? rules->keepalive_ns : 0,
                               rules->can_check ? rules->validate_after_ns : 0,
                               rules->leak_after_ns,
                               rules->abandon_after_ns};
    int64_t tick = rules->max_idle < policy->count ? SURPLUS_TICK_NS : MOST_TICK_NS;
    for (unsigned i = 0; i < sizeof(periods) / sizeof(periods[0]); i++)
        if (periods[i] && periods[i] / LOOKS_PER_PERIOD < tick)
            tick = periods[i] / LOOKS_PER_PERIOD;
    return tick < LEAST_TICK_NS ? LEAST_TICK_NS : tick;
}

int64_t policy_run(struct policy *policy, uint32_t demand, int64_t now)
{
    if (!policy->at_once)
        policy->at_once = 1;
    for (uint32_t index = 0; index < policy->count; index++)
        end_what_must_end(policy, index, now);
    forget_moot_failures(policy);
    if (!demand) {
        evict(policy, now);
        check_idle(policy, now);
    }
    circulate(policy, demand ? demand : is_refusing(policy), now);
    uint64_t made = policy->made;
    make_more(policy, demand, now);
    if (policy->made != made)
        circulate(policy, demand, now);
    for (uint32_t index = 0; index < policy->count; index++)
        policy->things[index].just_ready = false;

    int64_t next_ns = now + tick_ns(policy);
    return now < policy->retry_ns && policy->retry_ns < next_ns ? policy->retry_ns : next_ns;
}

bool policy_can_supply(const struct policy *policy)
{
    struct tally tally = count_things(policy);
    return tally.live + tally.coming < policy->rules.room;
}

bool policy_is_failing(const struct policy *policy)
{
    return policy->failures && count_things(policy).live < policy->rules.room;
}

/* One that worked until it wore out is expected back, or a request could be passed over for ever.
 */
bool policy_slot_is_failing(const struct policy *policy, uint32_t index)
{
    const struct thing *thing = &policy->things[index];
    return !is_working(thing) && (thing->failed || (policy->failures && !thing->replace));
}

uint32_t policy_free_count(const struct policy *policy)
{
    return count_things(policy).free;
}
