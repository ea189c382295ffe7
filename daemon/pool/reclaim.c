#include "daemon/pool/reclaim.h"

#include <sched.h>

#include "common/clock.h"
#include "daemon/pool/death_log.h"
#include "daemon/pool/redelivery.h"
#include "daemon/pool/supply.h"
#include "daemon/pool/tracing.h"
#include "shm/hint.h"

#define FIRST_SECOND_LOOK_NS (100 * SB_US)
#define LAST_SECOND_LOOK_NS (200 * SB_MS)

void settle_soon(struct member *member)
{
    if (!member->suspected)
        LIST_INSERT_HEAD(&member->pool->suspects, member, suspect_link);
    member->suspected = true;
    timer_start(&member->pool->settling, 0);
}

void settle_on_time(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, settling);
    settle(pool);
    pool_verify(pool);
}

static void note_slot(struct estate *estate, uint32_t index)
{
    if (estate->held < HELD_LISTED)
        estate->indexes[estate->held] = index;
    estate->held++;
}

static void reclaim(struct pool *pool, uint32_t index, uint64_t word)
{
    const struct sb_bag *bag = &pool->segment.bag;
    uint64_t granted = word & ~SB_SLOW_BITS;
    enum sb_release outcome = SB_NOT_HELD;
    tracing_reclaim(pool, index, sb_word_owner(word));
    if (pool->settings.kind == SB_BUFFER_POOL) /* the word's release publishes it */
        atomic_store(&sb_slot_at(bag, index)->pages, SB_PAGES_STALE);
    if (word & SB_MESSAGE && mail_redeliver(pool, index, granted))
        outcome = SB_RELEASED;
    else if (!pool->life)
        outcome = sb_slot_release(bag, index, granted, SB_OWNER_DIED);
    else if (sb_slot_hand_in(bag, index, granted, SB_OWNER_DIED, SB_END_RETURNED))
        outcome = SB_RECALLED;
    if (outcome != SB_NOT_HELD)
        sb_count(&sb_header(bag)->counters.reclaimed);
    pool->draining |= outcome == SB_RECALLED && !pool->life;
}

static bool is_due(const struct member *member, enum verdict verdict)
{
    return member && member->suspected && member->verdict >= verdict;
}

static void vacate_cells(struct pool *pool, const struct sb_bag *bag)
{
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++) {
        struct sb_cell_owner who;
        if (!sb_cell_read_owner(bag, cell, &who))
            continue;
        struct member *member = member_at(pool, who.member);
        if (is_due(member, VERDICT_CELLS)) {
            tracing_dead_waiter(pool, cell, who);
            sb_cell_vacate(bag, cell);
            member->estate.waiting++;
        }
    }
}

static void settle_words(struct pool *pool, const struct sb_bag *bag)
{
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index));
        struct member *holder =
            sb_word_has_holder(word) ? member_at(pool, sb_word_owner(word)) : NULL;
        if (is_due(holder, VERDICT_CELLS))
            note_slot(&holder->estate, index);
        if (is_due(holder, VERDICT_SLOTS))
            reclaim(pool, index, word);
        else if (sb_word_state(word) == SB_OFFERED)
            sb_slot_dispatch_again(bag, index, word);
        else
            sb_hint_mend(bag, index, word);
    }
}

static void serve_waiters(struct pool *pool, const struct sb_bag *bag)
{
    if (sb_cells_any(bag)) {
        sb_scan_for_waiters(bag, NULL);
        sb_cells_wake_again(bag);
    }
    supply_attend(pool);
}

static void repair(struct pool *pool)
{
    const struct sb_bag *bag = pool_bag(pool);
    vacate_cells(pool, bag); /* first, so that nothing is offered to the dead */
    settle_words(pool, bag);
    mail_mend(pool);
    serve_waiters(pool, bag);
}

/* One that closed the pool has given its slots back, but a thread that died may have left a cell.
 */
static bool needs_repair(const struct member *member)
{
    if (member->verdict == VERDICT_NONE || member->executed == VERDICT_SLOTS)
        return false;
    if (member_has_left(member))
        return sb_cells_any(&member->pool->segment.bag);
    return member->verdict > member->executed || member->unlocked_ns;
}

/* No event tells when a lock comes free. */
static void look_again_later(struct member *member)
{
    enum process_state life = process_state(member->process.process);
    if (member->command.process && process_state(member->command.process) < PROCESS_EXITED)
        return;
    if (member->unlocked_ns || life != PROCESS_EXITED)
        return;
    int64_t delay_ns = member->second_look_ns ? 2 * member->second_look_ns : FIRST_SECOND_LOOK_NS;
    member->second_look_ns = delay_ns < LAST_SECOND_LOOK_NS ? delay_ns : LAST_SECOND_LOOK_NS;
    timer_start(&member->second_look, member->second_look_ns);
}

static void conclude(struct member *member)
{
    /* Whoever has lost its address space and holds nothing need not be seen to exit. */
    if (member->verdict == VERDICT_CELLS && member->unlocked_ns && !member->estate.held &&
        pool_is_open(member->pool))
        member->verdict = VERDICT_SLOTS;
    if (member->verdict == VERDICT_SLOTS && member->executed != VERDICT_SLOTS)
        obituary_for_member(member);
    member->executed = member->verdict;
    if (member->verdict == VERDICT_SLOTS && member->unlocked_ns)
        member_remove(member);
    else
        look_again_later(member);
}

static void settle_suspects(struct pool *pool, bool repair_anyway)
{
    bool died = repair_anyway;
    struct member *member = NULL;
    /* All first: news of one member's process would make another's verdict stale. */
    LIST_FOREACH (member, &pool->suspects, suspect_link)
        member_poll(member);
    LIST_FOREACH (member, &pool->suspects, suspect_link) {
        enum verdict verdict = member_judge(member);
        member->verdict = verdict > member->executed ? verdict : member->executed;
        died |= pool_is_open(pool) && needs_repair(member);
    }
    if (died && pool_is_open(pool)) {
        LIST_FOREACH (member, &pool->suspects, suspect_link)
            member->estate.held = 0;
        repair(pool);
        sched_yield(); /* a waiter that was woken on this processor goes before the paperwork */
    }
    while ((member = LIST_FIRST(&pool->suspects))) {
        LIST_REMOVE(member, suspect_link);
        member->suspected = false;
        conclude(member);
    }
    timer_stop(&pool->settling);
}

void settle(struct pool *pool)
{
    settle_suspects(pool, false);
}

void settle_all(struct pool *pool)
{
    for (uint32_t index = 0; index < pool->member_room; index++)
        if (pool->members[index])
            settle_soon(pool->members[index]);
    settle_suspects(pool, true);
}

void settle_lease(struct pool *pool, uint32_t index, uint64_t word)
{
    const struct sb_bag *bag = pool_bag(pool);
    reclaim(pool, index, word);
    serve_waiters(pool, bag);
}

/* Each match is read before the clock, so it cannot be a later thread's with the same number. */
void settle_thread_seen_by(enum sb_detector detector, struct member *member, uint32_t tid,
                           int64_t valid_ns)
{
    struct pool *pool = member->pool;
    if (!pool_is_open(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    struct estate estate = {0};
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++) {
        struct sb_cell_owner who;
        if (sb_cell_read_owner(bag, cell, &who) && who.member == member->index && who.tid == tid &&
            sb_now_ns() < valid_ns) {
            tracing_dead_waiter(pool, cell, who);
            sb_cell_vacate(bag, cell);
            estate.waiting++;
        }
    }
    /* After an exec the number is that of a thread of the new program. */
    bool has_locals = atomic_load(&bag->segment->marks[member->index]) & SB_MARK_LOCALS &&
                      !member_is_unlocked(member);
    for (uint32_t index = 0, high_water = has_locals ? sb_slot_high_water(bag) : 0;
         index < high_water; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index)) & ~SB_SLOW_BITS;
        if (sb_word_is(word, SB_HELD, member->index) &&
            sb_slot_bound_thread(bag, index, word) == tid && sb_now_ns() < valid_ns) {
            reclaim(pool, index, word);
            note_slot(&estate, index);
        }
    }
    if (!estate.held && !estate.waiting)
        return;
    serve_waiters(pool, bag);
    obituary_for_thread(member, tid, &estate, detector);
}

void settle_thread(struct member *member, uint32_t tid, int64_t valid_ns)
{
    settle_thread_seen_by(SB_SEEN_BY_EBPF, member, tid, valid_ns);
}
