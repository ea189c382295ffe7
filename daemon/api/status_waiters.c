#include "daemon/api/status_waiters.h"

#include <stdio.h>
#include <stdlib.h>

#include "daemon/kind/value.h"
#include "daemon/pool/redelivery.h"
#include "shm/pick.h"

/* In one report, since every waiter of a pool of a million slots may have picks. */
#define MOST_PICK_CHECKS (4u * SB_MAX_SLOTS)

void status_put_unavailable(struct entry_sink *out, const struct pool *pool,
                            const struct sb_report_unavailable *slot)
{
    char value[SB_VALUE_SIZE];
    value_read(&pool->segment, slot->index, value);
    out->take(out, SB_ENTRY_UNAVAILABLE, slot, sizeof(*slot), value);
}

/* An offer of one slot is taken up in a moment, and one to a waiter that is gone is void. */
static void put_idle_slots(struct entry_sink *out, struct pool *pool, struct sb_report_pool *totals,
                           uint32_t set_aside[SB_MAX_WAITERS])
{
    const struct sb_bag *bag = &pool->segment.bag;
    uint32_t drained_out = 0;
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        struct sb_word word = sb_read_word(bag, index);
        struct sb_cell_owner who;
        if (capacity_is_drained(&pool->capacity, index)) {
            *(word.is_out ? &drained_out : &totals->drained) += 1;
            continue;
        }
        if (word.state != SB_OFFERED || word.owner >= sb_cell_high_water(bag) ||
            !sb_cell_is_multi_slot(bag, word.owner) || !sb_cell_is_responsive(bag, word.owner) ||
            !sb_cell_read_owner(bag, word.owner, &who)) {
            totals->free += word.state == SB_FREE || word.state == SB_OFFERED;
            continue;
        }
        totals->set_aside++;
        set_aside[word.owner]++;
        status_put_unavailable(out, pool,
                               &(struct sb_report_unavailable){index, SB_IS_SET_ASIDE, who.member});
    }
    /* A withdrawn slot keeps its old value, but is no longer one of the pool's. */
    uint32_t in_pool = pool->capacity.drained;
    totals->drained = sb_min(totals->drained, in_pool - sb_min(in_pool, drained_out));
}

struct queued {
    uint64_t
        turn; /* with fair=users, what its user will hold when its earlier waiters are served */
    uint64_t ticket;
    uint32_t cell;
};

static int compare_places(const void *a, const void *b)
{
    const struct queued *first = a;
    const struct queued *second = b;
    if (first->turn != second->turn)
        return first->turn > second->turn ? 1 : -1;
    return (first->ticket > second->ticket) - (first->ticket < second->ticket);
}

struct user_hold {
    uint32_t uid;
    uint32_t slots;
    uint64_t wanted; /* by those of its waiters that have been given a turn */
};

/* What is worked out once for all of a pool's waiters. */
struct survey {
    uint32_t set_aside[SB_MAX_WAITERS]; /* by cell */
    struct user_hold users[SB_MAX_MEMBERS];
    uint32_t user_count;
    uint32_t pick_checks;
};

static struct user_hold *hold_of(struct survey *survey, uint32_t uid)
{
    struct user_hold *user = survey->users;
    while (user < survey->users + survey->user_count && user->uid != uid)
        user++;
    if (user == survey->users + survey->user_count)
        survey->users[survey->user_count++] = (struct user_hold){.uid = uid};
    return user;
}

static void count_users_slots(struct survey *survey, const struct pool *pool)
{
    const struct sb_bag *bag = &pool->segment.bag;
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        const struct member *holder =
            word.has_holder ? member_at(&pool->members, word.owner) : NULL;
        if (holder)
            hold_of(survey, holder->entry.uid)->slots++;
    }
}

/* The order in which they would be served if nobody returned a slot of their own, so a guess. */
static void order_by_users(struct queued line[], uint32_t count, struct survey *survey,
                           const struct pool *pool)
{
    const struct sb_bag *bag = &pool->segment.bag;
    for (struct queued *place = line; place < line + count; place++) {
        const struct member *member = member_at(&pool->members, sb_cell_member(bag, place->cell));
        if (!member || sb_cell_queue(bag, place->cell) != SB_NONE)
            continue;
        struct user_hold *user = hold_of(survey, member->entry.uid);
        place->turn = user->slots + user->wanted;
        user->wanted += sb_cell_need(bag, place->cell);
    }
    qsort(line, count, sizeof(line[0]), compare_places);
}

/* A cell has only hashes, so these are the picks that some slot has. */
static void put_picks(struct entry_sink *out, const struct pool *pool, uint32_t cell,
                      struct survey *survey)
{
    const struct sb_bag *bag = &pool->segment.bag;
    uint32_t wanted = sb_cell_pick_count(bag, cell);
    struct sb_pick listed = {0};
    for (uint32_t index = 0, count = sb_slot_count(bag);
         listed.count < wanted && index < count && survey->pick_checks < MOST_PICK_CHECKS;
         index++, survey->pick_checks++) {
        uint32_t had = listed.count;
        char value[SB_VALUE_SIZE];
        if (sb_cell_accepts(bag, cell, index) && sb_pick_add(&listed, sb_slot_key(bag, index)) &&
            listed.count > had && capacity_value_at(&pool->capacity, index, value))
            out->take(out, SB_ENTRY_PICK, "", 0, value);
    }
}

/* Slots that are with other hosts are out of service here, but waiting brings them. */
static bool cluster_lacks_slots(const struct pool *pool, uint32_t cell, struct survey *survey)
{
    const struct sb_bag *bag = &pool->segment.bag;
    const struct capacity *capacity = &pool->capacity;
    const struct lifecycle *lifecycle = capacity->lifecycle;
    uint32_t need = sb_cell_need(bag, cell);
    if (need + capacity->drained > capacity_limit(capacity))
        return true;
    if (!capacity->drained && !lifecycle)
        return false;
    for (uint32_t index = 0, count = sb_slot_count(bag); need && index < count; index++) {
        if (survey->pick_checks++ >= MOST_PICK_CHECKS)
            return false;
        bool has_failed =
            lifecycle && index < lifecycle->policy.count && lifecycle->policy.slots[index].failed;
        need -= !has_failed && !capacity_is_drained(capacity, index) &&
                sb_cell_accepts(bag, cell, index);
    }
    return need > 0;
}

static bool lacks_slots(const struct pool *pool, uint32_t cell, struct survey *survey)
{
    if (pool->cluster)
        return cluster_lacks_slots(pool, cell, survey);
    const struct sb_bag *bag = &pool->segment.bag;
    uint32_t need = sb_cell_need(bag, cell);
    if (sb_exceeds_working(bag, need))
        return true;
    if (!sb_header(bag)->working_limit || !sb_cell_pick_count(bag, cell))
        return false;
    for (uint32_t index = 0, count = sb_slot_count(bag); need && index < count; index++) {
        if (survey->pick_checks++ >= MOST_PICK_CHECKS)
            return false;
        need -= sb_slot_is_usable(bag, index) && sb_cell_accepts(bag, cell, index);
    }
    return need > 0;
}

static bool put_waiter(struct entry_sink *out, const struct pool *pool, struct queued place,
                       struct survey *survey)
{
    const struct sb_bag *bag = &pool->segment.bag;
    struct sb_cell_owner who;
    if (!sb_cell_read_owner(bag, place.cell, &who))
        return false;
    const struct member *member = member_at(&pool->members, who.member);
    uint32_t line = sb_cell_queue(bag, place.cell);
    uint32_t need = sb_cell_need(bag, place.cell);
    uint64_t cap = pool->settings.number[SB_SET_MAX_PER_USER];
    struct sb_report_waiter waiter = {
        .waited_ns = ages_waited_ns(&pool->ages, place.cell, place.ticket, sb_now_ns()),
        .member = who.member,
        .tid = who.tid,
        .need = need,
        .stalled = sb_signal_state(atomic_load(&sb_cell_at(bag, place.cell)->signal)) == SB_STALLED,
        .set_aside = survey->set_aside[place.cell],
        .wants_more = member && member->command.process,
        .is_capped = cap && member && line == SB_NONE &&
                     (uint64_t)hold_of(survey, member->entry.uid)->slots + need > cap,
        .lacks_slots = line == SB_NONE && lacks_slots(pool, place.cell, survey),
        .is_sender = line >= SB_ROOM && line < SB_LINES};
    char queue[SB_QUEUE_NAME_SIZE + sizeof(SB_DEAD_SUFFIX)] = "";
    if (line < SB_LINES)
        snprintf(queue, sizeof(queue), "%s%s", queue_name_of(pool, line % SB_MAX_QUEUES).text,
                 line >= SB_DEAD_LETTERS && line < SB_ROOM ? SB_DEAD_SUFFIX : "");
    out->take(out, SB_ENTRY_WAITER, &waiter, sizeof(waiter), queue);
    if (out->wants_members)
        put_picks(out, pool, place.cell, survey);
    return true;
}

void status_put_waiters(struct entry_sink *out, struct pool *pool, struct sb_report_pool *totals)
{
    static struct queued line[SB_MAX_WAITERS];
    static struct survey survey;
    const struct sb_bag *bag = &pool->segment.bag;
    uint32_t count = 0;
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++) {
        survey.set_aside[cell] = 0;
        if (sb_signal_state(atomic_load(&sb_cell_at(bag, cell)->signal)) != SB_IDLE)
            line[count++] = (struct queued){.ticket = sb_cell_ticket(bag, cell), .cell = cell};
    }
    qsort(line, count, sizeof(line[0]), compare_places);
    survey.user_count = survey.pick_checks = 0;
    put_idle_slots(out, pool, totals, survey.set_aside);
    if (count && (totals->max_per_user || totals->fair == SB_FAIR_USERS))
        count_users_slots(&survey, pool);
    if (totals->fair == SB_FAIR_USERS)
        order_by_users(line, count, &survey, pool);
    for (uint32_t i = 0; i < count; i++)
        totals->waiting += put_waiter(out, pool, line[i], &survey);
}
