#include "shm/cell.h"

#include <errno.h>
#include <linux/futex.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shm/loop.h"
#include "shm/waker.h"

#define HAS_OWNER (UINT64_C(1) << 63)
#define WAKE_TRIES 8 /* a signal that changes under us is the waiter answering */

/* sb_cell.overdue */
#define BECAME_OVERDUE 1u
#define BEGAN_OVERDUE 2u

static uint32_t with_state(uint32_t signal, enum sb_signal state)
{
    return (signal & ~SB_SIGNAL_MASK) | state;
}

static enum sb_signal state_of(const struct sb_bag *bag, uint32_t cell)
{
    return sb_signal_state(atomic_load(&sb_cell_at(bag, cell)->signal));
}

static bool is_asleep(enum sb_signal state)
{
    return state == SB_ARMED || state == SB_SLEEPING_LONG;
}

static bool change_signal(const struct sb_bag *bag, uint32_t cell, uint32_t from, enum sb_signal to)
{
    return atomic_compare_exchange_strong(&sb_cell_at(bag, cell)->signal, &from,
                                          with_state(from, to));
}

static uint32_t loop_of(const struct sb_bag *bag, uint32_t cell)
{
    return atomic_load_explicit(&sb_cell_at(bag, cell)->loop, memory_order_relaxed);
}

static void futex_wake(const struct sb_bag *bag, uint32_t cell)
{
    struct sb_cell *woken = sb_cell_at(bag, cell);
    uint32_t signal = atomic_load(&woken->signal);
    uint32_t loop = loop_of(bag, cell);
    long rc = loop ? sb_loop_wake(bag, loop)
                   : syscall(SYS_futex, &woken->signal, FUTEX_WAKE, 1, NULL, NULL, 0);
    if (rc < 0 || sb_signal_state(signal) != SB_WOKEN)
        return;
    /* Not if the waiter has answered, since the field may by now record a later wake-up. */
    uint32_t futex_woken_on = atomic_load(&woken->futex_woken_on);
    if (atomic_load(&woken->signal) == signal)
        atomic_compare_exchange_strong(&woken->futex_woken_on, &futex_woken_on, signal); /* (R) */
}

static int reserve_block(const struct sb_bag *bag, uint32_t first)
{
    if (sb_reserve_pages(sb_cell_at(bag, first), SB_BLOCK) < 0)
        return -ENOSPC;
    sb_raise(&sb_header(bag)->cell_high_water, first + SB_CELLS_PER_BLOCK);
    return 0;
}

static int take_cell(const struct sb_bag *bag, uint64_t owner)
{
    for (uint32_t first = 0; first < SB_MAX_WAITERS; first += 64) {
        if (first >= sb_cell_high_water(bag) && reserve_block(bag, first) < 0)
            return -ENOSPC;
        uint64_t unlisted = ~atomic_load(&sb_header(bag)->wait_list[first / 64]);
        for (; unlisted; unlisted &= unlisted - 1) {
            uint32_t cell = first + (uint32_t)__builtin_ctzll(unlisted);
            uint64_t vacant = 0;
            /* Pairs with the last store in sb_cell_free(): the old waiter is done with it. */
            if (atomic_compare_exchange_strong(&sb_cell_at(bag, cell)->owner, &vacant, owner))
                return (int)cell;
        }
    }
    return -EBUSY;
}

int sb_cell_enter(const struct sb_bag *bag, struct sb_cell_owner who, uint32_t need, uint32_t queue,
                  bool overdue, bool goes_first)
{
    int taken = take_cell(bag, HAS_OWNER | (uint64_t)who.member << SB_CELL_MEMBER_SHIFT |
                                   (uint64_t)(uint16_t)who.incarnation << 32 | who.tid);
    if (taken < 0)
        return taken;
    struct sb_header *header = sb_header(bag);
    struct sb_cell *cell = sb_cell_at(bag, (uint32_t)taken);
    uint64_t ticket = atomic_fetch_add_explicit(&header->next_ticket, 1, memory_order_relaxed);
    atomic_store_explicit(&cell->ticket, ticket | (goes_first ? 0 : SB_ORDINARY_TICKET),
                          memory_order_relaxed);
    atomic_store_explicit(&cell->need, need, memory_order_relaxed);
    atomic_store_explicit(&cell->queue, queue, memory_order_relaxed);
    atomic_store_explicit(&cell->overdue, overdue ? BEGAN_OVERDUE : 0, memory_order_relaxed);
    atomic_store_explicit(&cell->pick_count, 0, memory_order_relaxed);
    atomic_store_explicit(&cell->is_claiming, false, memory_order_relaxed);
    atomic_store_explicit(&cell->was_capped, false, memory_order_relaxed);
    sb_set_flag(&cell->has_waker, false); /* a waker may have died with it set */
    atomic_fetch_or(&header->wait_list[taken / 64], UINT64_C(1) << (taken % 64));
    return taken;
}

void sb_cell_backdate(const struct sb_bag *bag, uint32_t cell, uint64_t ticket)
{
    uint64_t rank = sb_cell_ticket(bag, cell) & SB_ORDINARY_TICKET;
    atomic_store_explicit(&sb_cell_at(bag, cell)->ticket, ticket | rank, memory_order_relaxed);
}

uint32_t sb_cell_arm(const struct sb_bag *bag, uint32_t cell)
{
    _Atomic uint32_t *signal = &sb_cell_at(bag, cell)->signal;
    /* Relaxed: only this thread changes the count. */
    uint32_t last = atomic_load_explicit(signal, memory_order_relaxed);
    uint32_t armed = with_state(last + SB_SIGNAL_MASK + 1, SB_ARMED);
    atomic_store(signal, armed); /* (W) */
    return armed;
}

/* Release: pairs with the load below, so that whoever sees this sees what the scan did. */
void sb_cell_set_asleep(const struct sb_bag *bag, uint32_t cell, uint32_t armed)
{
    atomic_store_explicit(&sb_cell_at(bag, cell)->slept_on, armed, memory_order_release);
}

bool sb_cell_sleeps_on(const struct sb_bag *bag, uint32_t cell, uint32_t signal)
{
    return is_asleep(sb_signal_state(signal)) &&
           atomic_load(&sb_cell_at(bag, cell)->slept_on) == with_state(signal, SB_ARMED);
}

uint32_t sb_cell_count_ahead(const struct sb_bag *bag, uint32_t cell, uint32_t at_most)
{
    uint64_t ticket = sb_cell_ticket(bag, cell);
    uint32_t ahead = 0;
    for (struct list_walk walk = walk_list(bag); ahead < at_most && walk_next(&walk);)
        ahead += sb_cell_ticket(bag, walk.cell) < ticket &&
                 sb_cell_queue(bag, walk.cell) == sb_cell_queue(bag, cell);
    return ahead;
}

bool sb_cell_has_ahead(const struct sb_bag *bag, uint32_t cell, uint32_t how_many)
{
    return sb_cell_count_ahead(bag, cell, how_many) == how_many;
}

uint32_t sb_cell_sleep_long(const struct sb_bag *bag, uint32_t cell, uint32_t armed, uint32_t ahead)
{
    /* Relaxed: the change of the signal publishes it to sb_cells_refill_front(). */
    atomic_store_explicit(&sb_cell_at(bag, cell)->ahead_log2, (uint8_t)__builtin_ctz(ahead),
                          memory_order_relaxed);
    if (!change_signal(bag, cell, armed, SB_SLEEPING_LONG))
        return armed;
    /* Count again: a waiter that left before the change saw no long sleeper to move up. */
    uint32_t sleeping_long = with_state(armed, SB_SLEEPING_LONG);
    if (sb_cell_has_ahead(bag, cell, ahead))
        return sleeping_long;
    change_signal(bag, cell, sleeping_long, SB_ARMED);
    return armed;
}

/* Of the long sleepers that count on the same number ahead, the oldest is the first to lack it. */
static bool move_up_oldest(const struct sb_bag *bag, uint32_t queue)
{
    uint32_t oldest[SB_MAX_AHEAD_LOG2 + 1];
    memset(oldest, 0xff, sizeof(oldest)); /* SB_NONE */
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);) {
        if (state_of(bag, walk.cell) != SB_SLEEPING_LONG || sb_cell_queue(bag, walk.cell) != queue)
            continue;
        uint32_t *known =
            &oldest[sb_min(sb_cell_at(bag, walk.cell)->ahead_log2, SB_MAX_AHEAD_LOG2)];
        if (*known == SB_NONE || sb_cell_ticket(bag, walk.cell) < sb_cell_ticket(bag, *known))
            *known = walk.cell;
    }
    bool found = false;
    for (uint32_t log2 = 0; log2 <= SB_MAX_AHEAD_LOG2; log2++) {
        uint32_t cell = oldest[log2];
        if (cell == SB_NONE || sb_cell_has_ahead(bag, cell, 1u << log2))
            continue;
        found = true;
        uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal);
        if (sb_signal_state(signal) == SB_SLEEPING_LONG &&
            change_signal(bag, cell, signal, SB_ARMED))
            futex_wake(bag, cell);
    }
    return found;
}

void sb_cells_refill_front(const struct sb_bag *bag, uint32_t queue)
{
    for (uint32_t moved = 0; moved < SB_FRONT_WAITERS && move_up_oldest(bag, queue); moved++) {
    }
}

void sb_cell_set_overdue(const struct sb_bag *bag, uint32_t cell)
{
    atomic_store_explicit(&sb_cell_at(bag, cell)->overdue, BECAME_OVERDUE, memory_order_relaxed);
}

void sb_cell_leave_list(const struct sb_bag *bag, uint32_t cell)
{
    /* (W), mirrored: an offerer sees IDLE, or the scan that follows sees its offer. */
    atomic_fetch_and(&sb_cell_at(bag, cell)->signal, ~SB_SIGNAL_MASK);
    atomic_fetch_and(&sb_header(bag)->wait_list[cell / 64], ~(UINT64_C(1) << (cell % 64)));
    if (atomic_load_explicit(&sb_cell_at(bag, cell)->pick_count, memory_order_relaxed))
        atomic_fetch_and(&bag->segment->sharing.pickers[cell / 64], ~(UINT64_C(1) << (cell % 64)));
}

void sb_cell_free(const struct sb_bag *bag, uint32_t cell)
{
    /* Release: pairs with the CAS in take_cell(). */
    atomic_store_explicit(&sb_cell_at(bag, cell)->owner, 0, memory_order_release);
}

void sb_cell_vacate(const struct sb_bag *bag, uint32_t cell)
{
    sb_cell_leave_list(bag, cell);
    sb_cell_free(bag, cell);
}

void sb_cell_watch(const struct sb_bag *bag, uint32_t cell, uint32_t armed)
{
    atomic_store(&sb_header(bag)->watcher, (uint64_t)cell << 32 | armed);
}

/* (W) with the second look in sb_slot_release_quietly(): the caller scans after this. */
void sb_cell_unwatch(const struct sb_bag *bag, uint32_t cell, uint32_t armed)
{
    uint64_t own = (uint64_t)cell << 32 | armed;
    atomic_compare_exchange_strong(&sb_header(bag)->watcher, &own, 0);
}

/* (W): the watcher's signal is read after the word was changed, so its next scan is later too. */
static uint32_t find_watcher(const struct sb_bag *bag)
{
    uint64_t watcher = atomic_load(&sb_header(bag)->watcher);
    uint32_t cell = (uint32_t)(watcher >> 32);
    return watcher && cell < sb_cell_high_water(bag) &&
                   atomic_load(&sb_cell_at(bag, cell)->signal) == (uint32_t)watcher
               ? cell
               : SB_NONE;
}

bool sb_cells_are_watched(const struct sb_bag *bag)
{
    return find_watcher(bag) != SB_NONE;
}

void sb_cells_wake_watcher(const struct sb_bag *bag, uint32_t self)
{
    uint32_t cell = find_watcher(bag);
    if (cell != SB_NONE && cell != self)
        sb_cell_wake(bag, cell);
}

static enum sb_signal wake(const struct sb_bag *bag, uint32_t cell)
{
    for (int tries = 0; tries < WAKE_TRIES; tries++) {
        uint32_t signal = atomic_load(&sb_cell_at(bag, cell)->signal); /* (W) */
        if (!is_asleep(sb_signal_state(signal)))
            return sb_signal_state(signal);
        if (change_signal(bag, cell, signal, SB_WOKEN)) {
            futex_wake(bag, cell);
            return SB_ARMED;
        }
    }
    return SB_WOKEN;
}

enum sb_signal sb_cell_wake(const struct sb_bag *bag, uint32_t cell)
{
    enum sb_signal found = state_of(bag, cell); /* (W) */
    if (!is_asleep(found))
        return found;
    uint32_t serial = sb_rescue_serial(bag);
    sb_set_flag(&sb_cell_at(bag, cell)->has_waker, true);
    found = wake(bag, cell);
    sb_set_flag(&sb_cell_at(bag, cell)->has_waker, false);
    sb_take_back_rescues(bag, serial);
    return found;
}

/* The signal is read first, so the CAS fails if the cell has changed hands. */
static void stall_loop(const struct sb_bag *bag, uint32_t loop)
{
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);) {
        uint32_t signal = atomic_load(&sb_cell_at(bag, walk.cell)->signal);
        if (sb_signal_state(signal) != SB_IDLE && loop_of(bag, walk.cell) == loop)
            change_signal(bag, walk.cell, signal, SB_STALLED);
    }
    sb_loop_wake(bag, loop);
}

bool sb_cell_stall(const struct sb_bag *bag, uint32_t cell, uint32_t unanswered)
{
    uint32_t loop = loop_of(bag, cell);
    if (!change_signal(bag, cell, unanswered, SB_STALLED))
        return false;
    if (loop)
        stall_loop(bag, loop);
    futex_wake(bag, cell); /* in case it was its waker that stopped, short of the system call */
    return true;
}

void sb_cells_wake_all(const struct sb_bag *bag)
{
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);)
        if (sb_cell_wake(bag, walk.cell) != SB_ARMED)
            futex_wake(bag, walk.cell);
}

void sb_cells_wake_again(const struct sb_bag *bag)
{
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);)
        if (!is_asleep(state_of(bag, walk.cell)))
            futex_wake(bag, walk.cell);
}

void sb_cells_wake_multi_slot(const struct sb_bag *bag)
{
    for (struct list_walk walk = walk_list(bag); walk_next(&walk);)
        if (sb_cell_is_multi_slot(bag, walk.cell))
            sb_cell_wake(bag, walk.cell);
}

/* A multi-slot waiter keeps its place while it wakes, or slots returned together would skip it. */
static bool is_candidate(const struct sb_bag *bag, uint32_t cell, bool woken_too)
{
    enum sb_signal state = state_of(bag, cell); /* (W) */
    return is_asleep(state) ||
           (state == SB_WOKEN && (woken_too || sb_cell_is_multi_slot(bag, cell)));
}

static bool can_be_met(const struct sb_bag *bag, uint32_t cell)
{
    return !sb_exceeds_working(bag, sb_cell_need(bag, cell));
}

static struct sb_waiter next_for(const struct sb_bag *bag, uint32_t queue, uint32_t self,
                                 bool woken_too)
{
    struct sb_waiter first = {.cell = SB_NONE};
    if (bag->work_budget && *bag->work_budget <= 0)
        return first;
    uint64_t oldest = UINT64_MAX;
    int64_t cells_read = 0;
    for (struct list_walk walk = walk_list(bag); walk_next(&walk); cells_read++) {
        if ((walk.cell == self || is_candidate(bag, walk.cell, woken_too)) &&
            sb_cell_queue(bag, walk.cell) == queue && sb_cell_ticket(bag, walk.cell) < oldest &&
            can_be_met(bag, walk.cell)) {
            oldest = sb_cell_ticket(bag, walk.cell);
            first.cell = walk.cell;
        }
    }
    if (first.cell != SB_NONE) {
        uint32_t overdue =
            atomic_load_explicit(&sb_cell_at(bag, first.cell)->overdue, memory_order_relaxed);
        first.overdue = overdue;
        first.in_order = overdue == BEGAN_OVERDUE;
    }
    if (bag->work_budget && cells_read)
        *bag->work_budget -= SB_WORK_PER_WAKE + cells_read;
    return first;
}

struct sb_waiter sb_next_borrower(const struct sb_bag *bag, uint32_t self)
{
    return next_for(bag, SB_NONE, self, false);
}

struct sb_waiter sb_next_receiver(const struct sb_bag *bag, uint32_t queue, uint32_t self)
{
    return next_for(bag, queue, self, true);
}

/* A receiver that was not asleep after all is leaving or scanning, and so sees the message. */
void sb_cells_wake_receiver(const struct sb_bag *bag, uint32_t queue)
{
    struct sb_waiter first = next_for(bag, queue, SB_NONE, false);
    if (first.cell != SB_NONE)
        sb_cell_wake(bag, first.cell);
    sb_set_flag(sb_waker_flag(bag, queue), false);
}

static bool wants_slots(const struct sb_bag *bag, uint32_t cell)
{
    return is_candidate(bag, cell, true) && sb_cell_queue(bag, cell) == SB_NONE;
}

bool sb_cell_is_responsive(const struct sb_bag *bag, uint32_t cell)
{
    return cell < sb_cell_high_water(bag) && wants_slots(bag, cell) && can_be_met(bag, cell);
}

bool sb_cell_read_owner(const struct sb_bag *bag, uint32_t cell, struct sb_cell_owner *who)
{
    uint64_t owner = atomic_load(&sb_cell_at(bag, cell)->owner);
    *who =
        (struct sb_cell_owner){.member = (uint32_t)(owner >> SB_CELL_MEMBER_SHIFT) % SB_MAX_MEMBERS,
                               .incarnation = (uint16_t)(owner >> 32),
                               .tid = (uint32_t)owner};
    return owner != 0;
}

uint32_t sb_cells_demand(const struct sb_bag *bag)
{
    uint32_t demand = 0;
    for (struct list_walk walk = walk_list(bag); walk_next(&walk) && demand < SB_MAX_SLOTS;)
        if (wants_slots(bag, walk.cell))
            demand += sb_min(sb_cell_need(bag, walk.cell), SB_MAX_SLOTS);
    return demand;
}
