#include "daemon/pool/lifecycle.h"

#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/array.h"
#include "daemon/os/log.h"
#include "daemon/pool/death_log.h"
#include "daemon/pool/supply.h"
#include "daemon/store/slot_journal.h"

#define STILLBORN_NS SB_SECOND
#define LEAST_HUNG_CHECK_NS SB_SECOND    /* beyond twice what the last one took */
#define UNMET_DEMAND_NS (10 * SB_SECOND) /* for how long a refused borrower is expected back */

static const struct sb_bag *bag_of(const struct lifecycle *life)
{
    return &life->pool->segment.bag;
}

static uint64_t word_of(const struct lifecycle *life, uint32_t index)
{
    return pool_is_open(life->pool) ? atomic_load(sb_word_at(bag_of(life), index)) : 0;
}

static enum chore_result start(void *context, uint32_t index, enum stage chore)
{
    struct lifecycle *life = context;
    life->assets[index].started_ns = sb_now_ns();
    if (chore == STAGE_MAKING) {
        sb_slot_refresh(bag_of(life), index);
        atomic_store(&sb_slot_at(bag_of(life), index)->uses, 0);
        life->assets[index].born_generation = sb_word_generation(word_of(life, index));
    }
    enum chore_result result = life->maker->start(life, index, chore);
    life->cause_is_unclaimed &= result != CHORE_FAILED;
    return result;
}

static void lend(void *context, uint32_t index)
{
    struct lifecycle *life = context;
    life->assets[index].lent_generation = sb_word_generation(word_of(life, index));
    life->policy.things[index].generation = life->assets[index].lent_generation;
    sb_slot_unpark(bag_of(life), index);
}

static bool take(void *context, uint32_t index, bool insist)
{
    const struct lifecycle *life = context;
    if (!pool_is_open(life->pool))
        return true;
    return insist ? sb_slot_recall(bag_of(life), index) : sb_slot_park(bag_of(life), index);
}

/* NULL if the lease that the policy saw has ended since. */
static struct member *holder_of(const struct lifecycle *life, uint32_t index, uint64_t *word)
{
    *word = word_of(life, index) & ~SB_SLOW_BITS;
    bool same = sb_word_has_holder(*word) &&
                sb_word_generation(*word) == life->policy.things[index].generation;
    return same ? member_at(life->pool, sb_word_owner(*word)) : NULL;
}

static void log_lease(struct member *holder, uint32_t index, int64_t held_ns, const char *verdict)
{
    process_refresh(holder->process.process);
    log_line("pool %s: %s has held slot %u for %s; %s", holder->pool->name,
             obituary_name(holder).text, index, sb_time_text(held_ns).text, verdict);
}

static void report_leak(void *context, uint32_t index, int64_t held_ns)
{
    uint64_t word = 0;
    struct member *holder = holder_of(context, index, &word);
    if (holder)
        log_lease(holder, index, held_ns, "a leak?");
}

/* Nobody else may get what a living holder can still use: so destroy that, or the holder. */
static bool abandon(void *context, uint32_t index, int64_t held_ns)
{
    struct lifecycle *life = context;
    const struct sb_settings *settings = &life->pool->settings;
    uint64_t word = 0;
    struct member *holder = holder_of(life, index, &word);
    if (!holder)
        return false;
    if (settings->kind != SB_CONNECTION_POOL && !settings->text[SB_SET_DESTROY]) {
        bool killed = member_kill(holder);
        log_lease(holder, index, held_ns,
                  killed ? "abandoned, so it is killed" : "abandoned, but it cannot be killed");
        return false;
    }
    if (!sb_slot_hand_in(bag_of(life), index, word, 0, SB_END_DISCARDED))
        return false;
    log_lease(holder, index, held_ns, "abandoned, so the slot is destroyed and replaced");
    return true;
}

enum chore_result lifecycle_explain(struct lifecycle *life, const struct sb_error *cause)
{
    if (!life->cause_is_logged || strcmp(life->cause.text, cause->text) != 0)
        log_line("pool %s: %s", life->pool->name, cause->text);
    life->cause = *cause;
    life->cause_is_logged = life->cause_is_unclaimed = true;
    lifecycle_soon(life->pool);
    return CHORE_FAILED;
}

static enum sb_lease_end homecoming_of(uint64_t word)
{
    if (word & SB_OWNER_DIED)
        return SB_END_HOLDER_DIED;
    if (sb_word_owner(word) == SB_END_RETURNED)
        return SB_END_RETURNED;
    return sb_word_owner(word) == SB_END_WORN_OUT ? SB_END_WORN_OUT : SB_END_DISCARDED;
}

static void welcome(struct lifecycle *life, uint32_t index, uint64_t word, int64_t now)
{
    const struct asset *asset = &life->assets[index];
    enum sb_lease_end how = homecoming_of(word);
    if (sb_word_generation(word) == asset->lent_generation) {
        how = SB_END_UNUSED;
    } else if (sb_word_owner(word) == SB_END_UNFIT && !life->policy.things[index].doomed &&
               sb_word_generation(word) == asset->born_generation + 1 &&
               now - life->policy.things[index].made_ns < STILLBORN_NS) {
        lifecycle_explain(life,
                          &(struct sb_error){"the server closes new connections, or writes to "
                                             "them unasked; is a handshake missing?"});
        life->cause_is_unclaimed = false;
        how = SB_END_FAILED_ON_FIRST_USE;
    }
    policy_came_back(&life->policy, index, how, now);
}

/* Gives how many are free. */
static uint32_t observe(struct lifecycle *life, int64_t now)
{
    uint32_t free_slots = 0;
    for (uint32_t index = 0; index < life->policy.count; index++) {
        struct thing *thing = &life->policy.things[index];
        if (thing->stage != STAGE_LIVE && thing->stage != STAGE_RESTING)
            continue;
        uint64_t word = word_of(life, index);
        bool idle = !sb_word_is_out(word);
        if (idle && life->maker->is_broken && now - thing->checked_ns >= STILLBORN_NS)
            thing->doomed |= life->maker->is_broken(life, index);
        if (thing->stage == STAGE_RESTING)
            continue;
        if (sb_word_state(word) == SB_PARKED) {
            welcome(life, index, word, now);
            continue;
        }
        policy_see(&life->policy, index, !idle, sb_word_generation(word), now);
        free_slots += idle;
    }
    return free_slots;
}

static uint32_t demand_of(struct lifecycle *life, uint32_t free_slots, int64_t now)
{
    const struct sb_bag *bag = bag_of(life);
    uint32_t unmet_demand = sb_min(atomic_exchange(&sb_header(bag)->unmet_demand, 0), SB_MAX_SLOTS);
    if (unmet_demand) {
        life->unmet_demand = unmet_demand;
        life->policy.has_pollers = true;
        life->unmet_until_ns = now + UNMET_DEMAND_NS;
    }
    if (now >= life->unmet_until_ns || free_slots >= life->unmet_demand)
        life->unmet_demand = 0;
    uint32_t waiting = sb_cells_demand(bag);
    return waiting > life->unmet_demand ? waiting : life->unmet_demand;
}

/* What slots in service cannot be lent for now. */
struct shortage {
    uint32_t working; /* all the others */
    uint32_t missing;
    bool any_stuck;
};

static struct shortage find_shortage(struct lifecycle *life)
{
    struct shortage shortage = {0};
    int64_t now = sb_now_ns();
    for (uint32_t index = 0; index < life->policy.count; index++) {
        const struct thing *thing = &life->policy.things[index];
        struct asset *asset = &life->assets[index];
        asset->is_stuck |= life->cause_is_unclaimed && thing->stage == STAGE_DESTROYING;
        shortage.any_stuck |= asset->is_stuck;
        bool hangs = thing->stage == STAGE_CHECKING &&
                     now - asset->started_ns > LEAST_HUNG_CHECK_NS + 2 * life->last_check_ns;
        if (thing->in_service &&
            (asset->is_stuck || hangs || policy_slot_is_failing(&life->policy, index)))
            shortage.missing++;
        else
            shortage.working += thing->in_service;
    }
    life->cause_is_unclaimed = false;
    return shortage;
}

static void publish(struct lifecycle *life, uint32_t demand, bool was_failing)
{
    const struct sb_bag *bag = bag_of(life);
    /* (W) with ask_for_more(): one who came since the line was read is found by one more run. */
    bool on_demand = policy_can_supply(&life->policy);
    if (!atomic_exchange(&sb_header(bag)->on_demand, on_demand) && on_demand)
        lifecycle_soon(life->pool);
    bool failing = policy_is_failing(&life->policy);
    struct shortage shortage = find_shortage(life);
    bool matters = failing || shortage.any_stuck || (shortage.missing && demand > shortage.working);
    sb_bag_set_cause(bag, matters ? life->cause.text : "", failing);
    /* A request for one holds up nobody, so the limit need never be 0. */
    sb_bag_set_working_limit(bag, !shortage.missing ? 0 : shortage.working ? shortage.working : 1);
    atomic_store(&sb_header(bag)->nothing_works, failing && !shortage.working);
    if (failing) {
        life->made_when_failing = life->policy.made;
    } else if (was_failing && life->policy.made != life->made_when_failing) {
        log_line("pool %s: making slots works again", life->pool->name);
        life->cause_is_logged = false;
    }
}

static void run(struct lifecycle *life)
{
    timer_stop(&life->timer);
    const struct sb_bag *bag = pool_bag(life->pool);
    int64_t now = sb_now_ns();
    bool was_failing = atomic_load(&sb_header(bag)->failing);
    uint32_t demand = demand_of(life, observe(life, now), now);
    timer_start(&life->timer, policy_run(&life->policy, demand, now) - now);
    if (policy_free_count(&life->policy) >= life->unmet_demand)
        life->unmet_demand = 0;
    publish(life, demand, was_failing);
}

static void on_time(struct timer *timer)
{
    struct lifecycle *life = CONTAINER_OF(timer, struct lifecycle, timer);
    struct pool *pool = life->pool;
    if (life->clearing && lifecycle_clear(pool))
        pool_on_cleared(pool);
    else if (pool_is_open(pool) && pool->draining)
        supply_update(pool);
    else if (pool_is_open(pool))
        run(life);
}

void lifecycle_soon(struct pool *pool)
{
    if (pool->life)
        timer_start(&pool->life->timer, 0);
}

void lifecycle_chore_done(struct lifecycle *life, uint32_t index, bool succeeded)
{
    life->assets[index].chore = NULL;
    life->assets[index].is_stuck = false;
    if (succeeded && life->policy.things[index].stage == STAGE_CHECKING)
        life->last_check_ns = sb_now_ns() - life->assets[index].started_ns;
    life->cause_is_unclaimed &= succeeded;
    policy_chore_done(&life->policy, index, succeeded, sb_now_ns());
    lifecycle_soon(life->pool);
}

void lifecycle_plan(struct pool *pool, const uint8_t in_service[], uint8_t mask, uint32_t room)
{
    struct policy *policy = &pool->life->policy;
    for (uint32_t index = 0; index < policy->count; index++)
        policy->things[index].in_service = in_service[index] & mask;
    policy->rules.room = room;
    run(pool->life);
}

bool lifecycle_is_vacant(const struct pool *pool, uint32_t index)
{
    return !pool->life || index >= pool->life->policy.count ||
           pool->life->policy.things[index].stage == STAGE_UNMADE;
}

bool lifecycle_clear(struct pool *pool)
{
    struct lifecycle *life = pool->life;
    if (!life)
        return true;
    life->clearing = true;
    for (uint32_t index = 0; index < life->policy.count; index++)
        life->policy.things[index].in_service = life->policy.things[index].held = false;
    policy_run(&life->policy, 0, sb_now_ns());
    for (uint32_t index = 0; index < life->policy.count; index++)
        if (!lifecycle_is_vacant(pool, index))
            return false;
    return true;
}

void lifecycle_adopt_sound(struct lifecycle *life, uint32_t index, uint64_t word, int64_t age_ns)
{
    policy_adopt(&life->policy, index, age_ns, sb_now_ns());
    life->assets[index].lent_generation = UINT64_MAX; /* so a parked one counts as returned */
    life->policy.things[index].suspect = sb_word_state(word) == SB_PARKED; /* a check may be due */
}

static struct rules rules_of(const struct sb_settings *settings, uint32_t room)
{
    char *const *text = settings->text;
    const uint64_t *number = settings->number;
    bool is_made = text[SB_SET_CREATE] || settings->kind == SB_CONNECTION_POOL;
    return (struct rules){
        .room = room,
        .min_idle = (uint32_t)number[SB_SET_MIN_IDLE],
        .max_idle = text[SB_SET_MAX_IDLE] ? (uint32_t)number[SB_SET_MAX_IDLE] : UINT32_MAX,
        .idle_timeout_ns = (int64_t)number[SB_SET_IDLE_TIMEOUT],
        .max_idle_time_ns = (int64_t)number[SB_SET_MAX_IDLE_TIME],
        .max_lifetime_ns = (int64_t)number[SB_SET_MAX_LIFETIME],
        .keepalive_ns = (int64_t)number[SB_SET_KEEPALIVE],
        .validate_after_ns = (int64_t)number[SB_SET_VALIDATE_AFTER],
        .leak_after_ns = (int64_t)number[SB_SET_LEAK_AFTER],
        .abandon_after_ns = (int64_t)number[SB_SET_ABANDON_AFTER],
        .is_fixed = !is_made && settings->kind != SB_BUFFER_POOL,
        .can_check = sb_settings_can_check(settings),
        .can_reset = text[SB_SET_RESET],
        .check_on_return = number[SB_SET_VALIDATE_ON_RETURN],
        .survives_death = !is_made && !number[SB_SET_WIPE],
        .fail_fast = number[SB_SET_FAIL_FAST],
    };
}

static int begin(struct pool *pool, struct sb_error *error)
{
    struct lifecycle *life = malloc(sizeof(*life));
    if (!life)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    enum sb_kind kind = pool->settings.kind;
    *life = (struct lifecycle){.policy = {.hands = {start, lend, take, report_leak, abandon, life},
                                          .random = pool->record.pool_id ^ (uint64_t)sb_now_ns()},
                               .pool = pool,
                               .maker = kind == SB_BUFFER_POOL       ? &buffer_maker
                                        : kind == SB_CONNECTION_POOL ? &connection_maker
                                                                     : &token_maker,
                               .timer.on_time = on_time,
                               .journal = -1};
    pool->life = life;
    if (life->maker->keeps_journal)
        life->journal = journal_open(pool->name, error);
    if (!life->maker->keeps_journal || life->journal >= 0)
        return 0;
    int rc = life->journal;
    lifecycle_stop(pool);
    return rc;
}

int lifecycle_prepare(struct pool *pool, uint32_t slot_count, struct sb_error *error)
{
    int rc = pool->life ? 0 : begin(pool, error);
    struct lifecycle *life = pool->life;
    if (rc == 0 && (!ARRAY_GROW(life->policy.things, life->thing_room, slot_count) ||
                    !ARRAY_GROW(life->assets, life->asset_room, slot_count)))
        rc = sb_fail(error, -ENOMEM, "the daemon is out of memory");
    return rc;
}

/* By the segment too, since a daemon may have been killed as it made the change. */
static bool begins_cleaning(const struct lifecycle *life, const struct rules *rules)
{
    uint32_t published = sb_rules(bag_of(life));
    bool lacked_reset = life->policy.count && !life->policy.rules.can_reset;
    return (life->pool->settings.number[SB_SET_WIPE] && !(published & SB_RULES_WIPE)) ||
           (rules->can_reset && (lacked_reset || !(published & SB_RULES_HAND_IN)));
}

/* Held slots too, since a holder may have read the old settings on its way to returning. */
static void recall_for_cleaning(struct lifecycle *life)
{
    const struct rules *rules = &life->policy.rules;
    for (uint32_t index = 0; index < life->policy.count; index++) {
        struct thing *thing = &life->policy.things[index];
        if (thing->stage == STAGE_UNMADE)
            continue;
        struct asset *asset = &life->assets[index];
        bool was_idle = sb_slot_recall(bag_of(life), index);
        uint64_t generation = sb_word_generation(word_of(life, index));
        thing->unclean = generation != (rules->is_fixed ? 0 : asset->born_generation);
        if (was_idle)
            asset->lent_generation = generation; /* so that parking it is not taken for a return */
        /* A later daemon resets a token that it finds parked, and makes such a buffer anew. */
        if (thing->unclean && !rules->can_reset)
            sb_slot_refresh(bag_of(life), index);
    }
}

void lifecycle_update(struct pool *pool)
{
    struct lifecycle *life = pool->life;
    if (!life)
        return;
    struct rules rules = rules_of(&pool->settings, life->policy.rules.room);
    bool must_clean = pool_is_open(pool) && begins_cleaning(life, &rules);
    life->policy.rules = rules;
    life->policy.retry_ns = 0; /* the change may be the cure */
    while (life->policy.count < pool->record.slot_count) {
        uint32_t index = life->policy.count++;
        life->assets[index].connection = -1;
        life->maker->adopt(life, index, word_of(life, index));
    }
    if (must_clean)
        recall_for_cleaning(life);
}

void lifecycle_stop(struct pool *pool)
{
    struct lifecycle *life = pool->life;
    if (!life)
        return;
    for (uint32_t index = 0; life->maker->let_go && index < life->policy.count; index++)
        life->maker->let_go(life, index);
    timer_stop(&life->timer);
    sb_close(&life->journal);
    free(life->policy.things);
    free(life->assets);
    free(life);
    pool->life = NULL;
}
