#include "daemon/pool/reclaim.h"

#include <sched.h>

#include "common/clock.h"
#include "daemon/pool/job.h"
#include "daemon/pool/observer.h"
#include "daemon/pool/redelivery.h"
#include "shm/export.h"
#include "shm/hint.h"
#include "shm/seat.h"

#define FIRST_RECHECK_NS (100 * SB_US)
#define LAST_RECHECK_NS (200 * SB_MS)
/* With no pidfd, this long after the address space has gone stands in for the exit. */
#define UNSEEN_EXIT_NS SB_SECOND

static bool has_had_time_to_exit(const struct member *member)
{
    return sb_now_ns() - member->unlocked_ns >= UNSEEN_EXIT_NS;
}

static bool has_exited(const struct member *member, struct process *process)
{
    if (!process)
        return true;
    if (process->state == PROCESS_UNSEEN)
        return has_had_time_to_exit(member);
    return process->state == PROCESS_EXITED;
}

/* Asks the kernel about its processes, without waiting for the loop to hear. */
static void poll_processes(struct member *member)
{
    if (member->process.process->quiet && !member_is_job(member))
        return; /* the probe's event is enough for now, and a waiter is waiting */
    process_poll(member->process.process);
    if (member->command.process)
        process_poll(member->command.process);
}

static bool may_hold_slots(const struct member *member)
{
    if (!pool_is_open(pool_of(member)))
        return true;
    const struct sb_bag *bag = pool_bag(pool_of(member));
    for (uint32_t index = 0, high_water = sb_slot_high_water(bag); index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        if (word.has_holder && word.owner == member->index)
            return true;
    }
    return false;
}

static bool all_have_exited(struct member *member)
{
    if (!has_exited(member, member->process.process) ||
        !has_exited(member, member->command.process))
        return false;
    if (!member->entry.job_mark || !may_hold_slots(member))
        return true;
    /* If we could not see the keeper, we may not see its leftovers either. */
    if (!member->process.process->identity.pid && !has_had_time_to_exit(member))
        return false;
    return !job_has_leftovers(member);
}

static enum reclaim_level reclaim_level_of(struct member *member)
{
    enum process_state state = member->process.process->state;
    bool until_stopped =
        !member_is_job(member) &&
        sb_kind_traits(pool_of(member)->settings.kind)->held_until == SB_UNTIL_STOPPED;
    if (until_stopped && segment_can_reclaim_early(&pool_of(member)->segment) &&
        member->process.process->quiet) {
        if (state == PROCESS_EXITED)
            member_is_unlocked(member); /* only so that it can be removed */
        return RECLAIM_SLOTS;
    }
    if (!member_is_unlocked(member))
        return state == PROCESS_RUNNING || state == PROCESS_UNSEEN ? RECLAIM_NOTHING
                                                                   : RECLAIM_CELLS;
    return until_stopped || member_has_left(member) || all_have_exited(member) ? RECLAIM_SLOTS
                                                                               : RECLAIM_CELLS;
}

static void note_slot(struct held_slots *held, uint32_t index)
{
    if (held->count < HELD_LISTED)
        held->indexes[held->count] = index;
    held->count++;
}

static void reclaim_slot(struct member *holder, uint32_t index, struct sb_word word)
{
    struct pool *pool = pool_of(holder);
    const struct sb_bag *bag = &pool->segment.bag;
    if (word.is_exported) {
        sb_export_orphan(bag, index, word.lease);
        return;
    }
    pool_observer.reclaiming_slot(holder, sb_buffer_index(bag, index));
    if (redeliver_or_free(pool, index, word))
        sb_count(&sb_header(bag)->counters.reclaimed);
}

static bool is_due(const struct member *member, enum reclaim_level level)
{
    return member && member->is_pending && member->reclaim.allowed >= level;
}

static void vacate_cells(struct pool *pool, const struct sb_bag *bag)
{
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++) {
        struct sb_cell_owner who;
        if (!sb_cell_read_owner(bag, cell, &who))
            continue;
        struct member *member = member_at(&pool->members, who.member);
        if (is_due(member, RECLAIM_CELLS)) {
            pool_observer.waiter_died(member, cell, who);
            sb_cell_vacate(bag, cell);
            member->reclaim.held.waiting++;
        }
    }
}

/* It needs no barrier, since none of the member's threads will run again. */
static void vacate_seats(struct pool *pool, const struct sb_bag *bag)
{
    for (uint32_t seat = 0, high_water = sb_seat_high_water(bag); seat < high_water; seat++) {
        struct member *member = member_at(&pool->members, sb_seat_member(bag, seat));
        if (is_due(member, RECLAIM_SLOTS) || (is_due(member, RECLAIM_CELLS) && member->unlocked_ns))
            sb_seat_vacate(bag, seat);
    }
}

static void scan_words(struct pool *pool, const struct sb_bag *bag)
{
    for (struct sb_word_walk walk = sb_walk_words(bag); sb_walk_next(&walk);) {
        uint32_t index = walk.index;
        uint64_t bits = sb_load_word(bag, index);
        struct sb_word word = sb_word_decode(bits);
        struct member *holder = word.has_holder ? member_at(&pool->members, word.owner) : NULL;
        if (is_due(holder, RECLAIM_CELLS) && !(word.is_exported && is_due(holder, RECLAIM_SLOTS)))
            note_slot(&holder->reclaim.held, sb_buffer_index(bag, index));
        if (is_due(holder, RECLAIM_SLOTS))
            reclaim_slot(holder, index, word);
        else if (sb_is_reference(bag, index))
            continue;
        else if (word.state == SB_OFFERED)
            sb_slot_dispatch_again(bag, index, bits);
        else
            sb_hint_repair(bag, index, bits);
    }
}

static void serve_waiters(struct pool *pool, const struct sb_bag *bag)
{
    if (sb_cells_any(bag)) {
        sb_scan_for_waiters(bag, NULL);
        sb_cells_wake_again(bag);
    }
    capacity_notify(&pool->capacity);
}

/* A member that closed the pool has returned its slots, but a dead thread may have left a cell. */
static bool needs_repair(const struct member *member)
{
    if (member->reclaim.allowed == RECLAIM_NOTHING || member->reclaim.done == RECLAIM_SLOTS)
        return false;
    if (member_has_left(member))
        return sb_cells_any(&pool_of(member)->segment.bag);
    return member->reclaim.allowed > member->reclaim.done || member->unlocked_ns;
}

/* No event tells when a lock comes free. */
static void recheck_later(struct member *member)
{
    enum process_state state = member->process.process->state;
    if (member->command.process && member->command.process->state < PROCESS_EXITED)
        return;
    if (member->unlocked_ns || state != PROCESS_EXITED)
        return;
    int64_t delay_ns =
        member->reclaim.recheck_ns ? 2 * member->reclaim.recheck_ns : FIRST_RECHECK_NS;
    member->reclaim.recheck_ns = delay_ns < LAST_RECHECK_NS ? delay_ns : LAST_RECHECK_NS;
    timer_start(&member->recheck, member->reclaim.recheck_ns);
}

static void finish(struct member *member)
{
    /* Whoever has lost its address space and holds nothing need not be seen to exit. */
    if (member->reclaim.allowed == RECLAIM_CELLS && member->unlocked_ns &&
        !member->reclaim.held.count && pool_is_open(pool_of(member)))
        member->reclaim.allowed = RECLAIM_SLOTS;
    if (member->reclaim.allowed == RECLAIM_SLOTS && member->reclaim.done != RECLAIM_SLOTS)
        pool_observer.member_ended(member);
    member->reclaim.done = member->reclaim.allowed;
    if (member->reclaim.allowed == RECLAIM_SLOTS && member->unlocked_ns)
        member_remove(member);
    else
        recheck_later(member);
}

static void reclaim_members(struct pool *pool, bool repair_anyway)
{
    bool died = repair_anyway;
    struct member *member = NULL;
    /* Polls all first, since members may share a process, and a change would outdate a level. */
    LIST_FOREACH (member, &pool->members.pending, pending_link)
        poll_processes(member);
    LIST_FOREACH (member, &pool->members.pending, pending_link) {
        enum reclaim_level level = reclaim_level_of(member);
        member->reclaim.allowed = level > member->reclaim.done ? level : member->reclaim.done;
        died |= pool_is_open(pool) && needs_repair(member);
    }
    if (died && pool_is_open(pool)) {
        LIST_FOREACH (member, &pool->members.pending, pending_link)
            member->reclaim.held.count = 0;
        const struct sb_bag *bag = pool_bag(pool);
        vacate_cells(pool, bag); /* first, so that nothing is offered to the dead */
        vacate_seats(pool, bag);
        scan_words(pool, bag);
        queues_mend(pool);
        serve_waiters(pool, bag);
        sched_yield(); /* a waiter that was woken on this processor runs before the logging */
    }
    while ((member = LIST_FIRST(&pool->members.pending))) {
        LIST_REMOVE(member, pending_link);
        member->is_pending = false;
        pool->sweep.is_due = true; /* for its tickets and its failed messages */
        finish(member);
    }
    timer_stop(&pool->members.on_pending);
}

void reclaim_pending(struct pool *pool)
{
    reclaim_members(pool, false);
}

void reclaim_all(struct pool *pool)
{
    for (struct member *member = member_next(&pool->members, 0); member;
         member = member_next(member->all, member->index + 1))
        member_make_pending(member);
    reclaim_members(pool, true);
}

/* It reads each match before the clock, so no match is a later thread's with the same number. */
void reclaim_thread(struct member *member, uint32_t tid, int64_t valid_ns,
                    enum sb_detector detector)
{
    struct pool *pool = pool_of(member);
    if (!pool_is_open(pool))
        return;
    const struct sb_bag *bag = pool_bag(pool);
    struct held_slots held = {0};
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++) {
        struct sb_cell_owner who;
        if (sb_cell_read_owner(bag, cell, &who) && who.member == member->index && who.tid == tid &&
            sb_now_ns() < valid_ns) {
            pool_observer.waiter_died(member, cell, who);
            sb_cell_vacate(bag, cell);
            held.waiting++;
        }
    }
    /* After an exec the number is that of a thread of the new program. */
    bool has_locals =
        atomic_load(&bag->segment->member_flags[member->index]) & SB_MEMBER_HAS_LOCALS &&
        !member_is_unlocked(member);
    for (uint32_t index = 0, high_water = has_locals ? sb_slot_high_water(bag) : 0;
         index < high_water; index++) {
        struct sb_word word = sb_read_word(bag, index);
        if (word.state == SB_HELD && word.owner == member->index &&
            sb_slot_bound_thread(bag, index, word.lease) == tid && sb_now_ns() < valid_ns) {
            reclaim_slot(member, index, word);
            note_slot(&held, index);
        }
    }
    if (!held.count && !held.waiting)
        return;
    serve_waiters(pool, bag);
    pool_observer.thread_died(member, tid, &held, detector);
}
