#include "daemon/pool/supply.h"

#include <search.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/values.h"
#include "daemon/pool/lifecycle.h"
#include "daemon/pool/redelivery.h"
#include "shm/spare.h"

#define MATCH_TRIES 4

/* What the plan says of a slot. */
#define IN_SERVICE 0x1u
#define WAS_HELD 0x2u

void supply_value(const struct pool *pool, uint32_t index, char value[SB_VALUE_SIZE])
{
    *value = '\0';
    if (pool->segment.values)
        memcpy(value, pool->segment.values[index], SB_VALUE_SIZE);
    value[SB_VALUE_SIZE - 1] = '\0';
}

void supply_write_value(struct pool *pool, uint32_t index, const char *value)
{
    if (pool->segment.values)
        strncpy(pool->segment.values[index], value, SB_VALUE_SIZE);
}

static enum sb_state state_at(const struct sb_bag *bag, uint32_t index)
{
    return sb_word_state(atomic_load(sb_word_at(bag, index)));
}

static bool is_out(const struct sb_bag *bag, uint32_t index)
{
    return sb_word_is_out(atomic_load(sb_word_at(bag, index)));
}

static uint32_t policy_of(const struct sb_settings *settings)
{
    char *const *text = settings->text;
    const uint64_t *number = settings->number;
    bool connections = settings->kind == SB_CONNECTION_POOL;
    bool replaced =
        connections || text[SB_SET_CREATE] || text[SB_SET_VALIDATE] || text[SB_SET_RESET];
    return (number[SB_SET_ORDER] ? SB_RULES_FIFO : 0) | (number[SB_SET_WIPE] ? SB_RULES_WIPE : 0) |
           (number[SB_SET_MAX_USES] ? SB_RULES_COUNT_USES : 0) |
           (text[SB_SET_RESET] || number[SB_SET_VALIDATE_ON_RETURN] ? SB_RULES_HAND_IN : 0) |
           (connections ? SB_RULES_CONNECTIONS : 0) | (replaced ? SB_RULES_REPLACE : 0) |
           (sb_settings_revoke_tokens(settings) ? SB_RULES_REVOCABLE : 0) |
           (number[SB_SET_FAIL_FAST] ? SB_RULES_FAIL_FAST : 0);
}

/* A dispatch that read the old policy may drop WANTED once more; the next sets it again. */
static void publish_policy(struct pool *pool, const struct sb_bag *bag)
{
    struct sb_header *header = sb_header(bag);
    uint32_t policy = policy_of(&pool->settings);
    atomic_store(&header->max_uses, (uint32_t)pool->settings.number[SB_SET_MAX_USES]);
    atomic_store(&header->max_waiters, (uint32_t)pool->settings.number[SB_SET_MAX_WAITERS]);
    atomic_store(&header->policy, policy);
    for (uint32_t index = 0; policy & SB_RULES_SLOW && index < sb_slot_count(bag); index++)
        sb_slot_want(bag, index);
}

static void publish_settings(struct pool *pool, const struct sb_bag *bag)
{
    struct sb_header *header = sb_header(bag);
    const uint64_t *number = pool->settings.number;
    atomic_store(&header->patience_ns, number[SB_SET_FAIR] ? 0 : number[SB_SET_PATIENCE]);
    atomic_store(&header->paused, pool->record.paused);
    publish_policy(pool, bag);
    sb_bag_grow(bag, pool->record.slot_count);
    /* Pairs with sb_scan(): a request for more than this must hear that it cannot be met. */
    if (atomic_exchange(&header->slot_limit, pool_limit(pool)) > pool_limit(pool))
        sb_cells_wake_gatherers(bag);
}

void supply_stock(struct pool *pool)
{
    const struct sb_bag *bag = pool_bag(pool);
    publish_settings(pool, bag);
    mail_name_queues(pool);
    struct sb_values values = {.rest = pool->settings.text[SB_SET_VALUES]};
    struct sb_error ignored;
    for (uint32_t index = 0; index < pool_limit(pool); index++) {
        if (sb_values_next(&values, &ignored) == 1)
            supply_write_value(pool, index, values.value);
        if (!pool->record.paused && !pool->life)
            sb_slot_unpark(bag, index);
    }
}

/* How many slots each value should still get. */
struct share {
    uint32_t unmatched;
    char value[];
};

struct shares {
    struct hsearch_data table;
    struct share **list; /* in the order of the setting */
    uint32_t count;
};

static void shares_free(struct shares *shares)
{
    hdestroy_r(&shares->table);
    for (uint32_t i = 0; i < shares->count; i++)
        free(shares->list[i]);
    free(shares->list);
}

static struct share *find_share(struct shares *shares, char *value)
{
    ENTRY *found = NULL;
    return hsearch_r((ENTRY){.key = value}, FIND, &found, &shares->table) ? found->data : NULL;
}

static bool count_shares(const struct pool *pool, struct shares *shares)
{
    shares->list = calloc(pool_limit(pool), sizeof(struct share *));
    if (!shares->list || !hcreate_r(2 * (size_t)pool_limit(pool), &shares->table))
        return false;
    struct sb_values values = {.rest = pool->settings.text[SB_SET_VALUES]};
    struct sb_error ignored;
    while (sb_values_next(&values, &ignored) == 1) {
        struct share *share = find_share(shares, values.value);
        if (!share) {
            size_t size = strlen(values.value) + 1;
            share = calloc(1, sizeof(*share) + size);
            if (!share)
                return false;
            shares->list[shares->count++] = share;
            memcpy(share->value, values.value, size);
            ENTRY *entered = NULL;
            hsearch_r((ENTRY){share->value, share}, ENTER, &entered, &shares->table);
        }
        share->unmatched++;
    }
    return true;
}

static void match_slots(struct pool *pool, struct shares *shares, uint8_t plan[], uint8_t which)
{
    for (uint32_t index = 0; index < pool->record.slot_count; index++) {
        if (plan[index] != which)
            continue;
        char value[SB_VALUE_SIZE];
        supply_value(pool, index, value);
        struct share *share = find_share(shares, value);
        if (share && share->unmatched) {
            share->unmatched--;
            plan[index] |= IN_SERVICE;
        }
    }
}

/* False if a slot that is to go was taken meanwhile, for it should have been matched first. */
static bool withdraw(const struct sb_bag *bag, const uint8_t plan[], uint32_t count)
{
    bool as_planned = true;
    for (uint32_t index = 0; index < count; index++) {
        if (plan[index] & IN_SERVICE)
            continue;
        sb_slot_recall(bag, index);
        as_planned &= plan[index] & WAS_HELD || !is_out(bag, index);
    }
    return as_planned;
}

/* A value with no slot yet gets one as soon as a withdrawn slot is back. */
static void assign_new_values(struct pool *pool, struct shares *shares, uint8_t plan[])
{
    uint32_t next = 0;
    for (uint32_t index = 0; index < pool->record.slot_count; index++) {
        while (next < shares->count && !shares->list[next]->unmatched)
            next++;
        if (next == shares->count)
            return;
        if (plan[index] & IN_SERVICE || !lifecycle_is_vacant(pool, index) ||
            !sb_slot_refresh(&pool->segment.bag, index))
            continue;
        supply_write_value(pool, index, shares->list[next]->value);
        shares->list[next]->unmatched--;
        plan[index] = IN_SERVICE;
    }
}

/* Held slots are matched first, so that a value's holders count against its shares. */
static bool plan_tokens(struct pool *pool, const struct sb_bag *bag, uint8_t plan[])
{
    uint32_t count = pool->record.slot_count;
    for (int tries = 0; tries < MATCH_TRIES; tries++) {
        __attribute__((cleanup(shares_free))) struct shares shares = {0};
        if (!count_shares(pool, &shares))
            return false;
        for (uint32_t index = 0; index < count; index++)
            plan[index] = is_out(bag, index) ? WAS_HELD : 0;
        match_slots(pool, &shares, plan, WAS_HELD);
        match_slots(pool, &shares, plan, 0);
        if (withdraw(bag, plan, count)) {
            assign_new_values(pool, &shares, plan);
            return true;
        }
    }
    return false;
}

static void plan_by_index(struct pool *pool, const struct sb_bag *bag, uint8_t plan[])
{
    memset(plan, IN_SERVICE, pool_limit(pool));
    withdraw(bag, plan, pool->record.slot_count);
    if (pool->settings.kind != SB_BUFFER_POOL || pool->busy || pool->life)
        return;
    uint32_t run = pool_limit(pool);
    for (uint32_t index = run; index < pool->record.slot_count; index++) {
        if (sb_slot_refresh(bag, index)) {
            sb_pages_mark_unreserved(bag, index);
            continue;
        }
        segment_punch(&pool->segment, run, index - run);
        run = index + 1;
    }
    segment_punch(&pool->segment, run, pool->record.slot_count - run);
}

static uint32_t count_circulating(const struct sb_bag *bag, const uint8_t plan[], uint32_t count)
{
    uint32_t circulating = 0;

    for (uint32_t index = 0; index < count; index++)
        circulating += plan[index] & IN_SERVICE && state_at(bag, index) != SB_PARKED;
    return circulating;
}

/* Lets `room` of the slots in service circulate, or as few more as are held. */
static void circulate(const struct sb_bag *bag, const uint8_t plan[], uint32_t count, uint32_t room)
{
    uint32_t circulating = count_circulating(bag, plan, count);
    for (uint32_t index = count; circulating > room && index-- > 0;)
        if (plan[index] & IN_SERVICE && state_at(bag, index) != SB_PARKED)
            circulating -= sb_slot_park(bag, index);

    bool over = circulating > room;
    for (uint32_t index = 0; index < count; index++) {
        if (!(plan[index] & IN_SERVICE))
            continue;
        uint64_t word = atomic_load(sb_word_at(bag, index));
        if (over) {
            sb_slot_recall(bag, index);
        } else if (word & SB_RECALL) {
            sb_slot_unrecall(bag, index);
        } else if (sb_word_state(word) == SB_PARKED && circulating < room) {
            sb_slot_unpark(bag, index);
            circulating++;
        }
    }
}

void supply_update(struct pool *pool)
{
    if (!pool_is_open(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    uint32_t count = pool->record.slot_count;
    publish_settings(pool, bag);
    pool->draining = true; /* until it is done: the sweep then tries again */
    SB_AUTO_FREE uint8_t *plan = calloc(count, 1);
    if (!plan)
        return;
    if (!pool->settings.text[SB_SET_VALUES])
        plan_by_index(pool, bag, plan);
    else if (!plan_tokens(pool, bag, plan))
        return;

    uint32_t withdrawn_held = 0;
    for (uint32_t index = 0; index < count; index++)
        withdrawn_held += !(plan[index] & IN_SERVICE) && is_out(bag, index);
    uint32_t limit = pool->record.paused ? 0 : pool_limit(pool);
    uint32_t room = limit - sb_min(limit, withdrawn_held);
    if (pool->life) {
        lifecycle_plan(pool, plan, IN_SERVICE, room);
        uint32_t in_service = 0;
        for (uint32_t index = 0; index < count; index++)
            in_service += plan[index] & IN_SERVICE;
        pool->draining = withdrawn_held || in_service != pool_limit(pool);
        return;
    }
    circulate(bag, plan, count, room);

    /* A recalled slot may have come back since it was looked at. */
    pool->draining = withdrawn_held || count_circulating(bag, plan, count) != limit;
}

void supply_attend(struct pool *pool)
{
    if (pool->life)
        lifecycle_soon(pool);
    else if (pool->draining)
        supply_update(pool);
}
