#include "shm/cell.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shm/rescue.h"

#define OCCUPIED (UINT64_C(1) << 63)
#define ORDINARY_TICKET (UINT64_C(1) << 62)
#define WORK_BUDGET_PER_TURN 256 /* a wake-up costs about as much as reading this many cells */
#define WAKE_TRIES 8             /* a signal that changes under us is the waiter answering */

/* Walks the cells that are in line. */
struct line {
    const _Atomic uint64_t *queued;
    uint32_t rows;
    uint32_t row;
    uint64_t bits;
    uint32_t cell;
};

static struct line line_of(const struct sb_bag *bag)
{
    return (struct line){.queued = sb_header(bag)->queued, .rows = sb_cell_high_water(bag) / 64};
}

static bool line_next(struct line *line)
{
    while (!line->bits) {
        if (line->row == line->rows)
            return false;
        line->bits = atomic_load(&line->queued[line->row++]);
    }
    line->cell = (line->row - 1) * 64 + (uint32_t)__builtin_ctzll(line->bits);
    line->bits &= line->bits - 1;
    return true;
}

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

static void futex_wake(const struct sb_bag *bag, uint32_t cell)
{
    struct sb_cell *woken = sb_cell_at(bag, cell);
    uint32_t signal = atomic_load(&woken->signal);
    if (syscall(SYS_futex, &woken->signal, FUTEX_WAKE, 1, NULL, NULL, 0) < 0 ||
        sb_signal_state(signal) != SB_WOKEN)
        return;
    /* Unless it has answered, for the record may by now be that of a later wake-up. */
    uint32_t called = atomic_load(&woken->called);
    if (atomic_load(&woken->signal) == signal)
        atomic_compare_exchange_strong(&woken->called, &called, signal); /* (R) */
}

bool sb_cell_was_called(const struct sb_bag *bag, uint32_t cell, uint32_t signal)
{
    return atomic_load(&sb_cell_at(bag, cell)->called) == signal;
}

/* Faults a block of cells in by a call that can fail, since a touch could only raise SIGBUS. */
static int reserve_block(const struct sb_bag *bag, uint32_t first)
{
    char *block = (char *)sb_cell_at(bag, first);
    size_t into_page = (uintptr_t)block % (size_t)getpagesize();
    if (madvise(block - into_page, into_page + SB_BLOCK, MADV_POPULATE_WRITE) < 0)
        return -ENOSPC;
    sb_raise(&sb_header(bag)->cell_high_water, first + SB_CELLS_PER_BLOCK);
    return 0;
}

static int occupy(const struct sb_bag *bag, uint64_t occupant)
{
    for (uint32_t first = 0; first < SB_MAX_WAITERS; first += 64) {
        if (first >= sb_cell_high_water(bag) && reserve_block(bag, first) < 0)
            return -ENOSPC;
        uint64_t unqueued = ~atomic_load(&sb_header(bag)->queued[first / 64]);
        for (; unqueued; unqueued &= unqueued - 1) {
            uint32_t cell = first + (uint32_t)__builtin_ctzll(unqueued);
            uint64_t vacant = 0;
            /* Pairs with the last store in sb_cell_give_up(): the old waiter is done with it. */
            if (atomic_compare_exchange_strong(&sb_cell_at(bag, cell)->occupant, &vacant, occupant))
                return (int)cell;
        }
    }
    return -EBUSY;
}

int sb_cell_enter(const struct sb_bag *bag, struct sb_cell_owner who, uint32_t need, uint32_t queue,
                  bool overdue, bool goes_first)
{
    int taken = occupy(bag, OCCUPIED | (uint64_t)who.member << 48 |
                                (uint64_t)(uint16_t)who.incarnation << 32 | who.tid);
    if (taken < 0)
        return taken;
    struct sb_header *header = sb_header(bag);
    struct sb_cell *cell = sb_cell_at(bag, (uint32_t)taken);
    uint64_t ticket = atomic_fetch_add_explicit(&header->next_ticket, 1, memory_order_relaxed);
    atomic_store_explicit(&cell->ticket, ticket | (goes_first ? 0 : ORDINARY_TICKET),
                          memory_order_relaxed);
    atomic_store_explicit(&cell->need, need, memory_order_relaxed);
    atomic_store_explicit(&cell->queue, queue, memory_order_relaxed);
    atomic_store_explicit(&cell->overdue, overdue, memory_order_relaxed);
    sb_set_flag(&cell->calling, false); /* a waker may have died with it set */
    atomic_fetch_or(&header->queued[taken / 64], UINT64_C(1) << (taken % 64));
    return taken;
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

/* Release: pairs with the load below, so that whoever sees this sees what the look did. */
void sb_cell_set_asleep(const struct sb_bag *bag, uint32_t cell, uint32_t armed)
{
    atomic_store_explicit(&sb_cell_at(bag, cell)->slept_on, armed, memory_order_release);
}

bool sb_cell_sleeps_on(const struct sb_bag *bag, uint32_t cell, uint32_t signal)
{
    return is_asleep(sb_signal_state(signal)) &&
           atomic_load(&sb_cell_at(bag, cell)->slept_on) == with_state(signal, SB_ARMED);
}

bool sb_cell_has_ahead(const struct sb_bag *bag, uint32_t cell, uint32_t how_many)
{
    uint64_t ticket = sb_cell_ticket(bag, cell);
    uint32_t ahead = 0;
    for (struct line line = line_of(bag); ahead < how_many && line_next(&line);)
        ahead += sb_cell_ticket(bag, line.cell) < ticket &&
                 sb_cell_queue(bag, line.cell) == sb_cell_queue(bag, cell);
    return ahead == how_many;
}

static bool is_far_back(const struct sb_bag *bag, uint32_t cell)
{
    return sb_cell_has_ahead(bag, cell, SB_FRONT_WAITERS);
}

uint32_t sb_cell_sleep_long(const struct sb_bag *bag, uint32_t cell, uint32_t armed)
{
    if (!is_far_back(bag, cell) || !change_signal(bag, cell, armed, SB_SLEEPING_LONG))
        return armed;
    /* Count again: one who left before the change did not see a dozer to post in its place. */
    uint32_t dozing = with_state(armed, SB_SLEEPING_LONG);
    if (is_far_back(bag, cell))
        return dozing;
    change_signal(bag, cell, dozing, SB_ARMED);
    return armed;
}

void sb_cells_refill_front(const struct sb_bag *bag, uint32_t queue)
{
    for (uint32_t posted = 0; posted < SB_FRONT_WAITERS; posted++) {
        uint32_t sentinels = 0;
        uint32_t oldest = SB_NONE;
        for (struct line line = line_of(bag); sentinels < SB_FRONT_WAITERS && line_next(&line);) {
            if (sb_cell_queue(bag, line.cell) != queue)
                continue;
            if (state_of(bag, line.cell) != SB_SLEEPING_LONG)
                sentinels++;
            else if (oldest == SB_NONE ||
                     sb_cell_ticket(bag, line.cell) < sb_cell_ticket(bag, oldest))
                oldest = line.cell;
        }
        if (oldest == SB_NONE || sentinels == SB_FRONT_WAITERS)
            return;
        uint32_t signal = atomic_load(&sb_cell_at(bag, oldest)->signal);
        if (sb_signal_state(signal) == SB_SLEEPING_LONG &&
            change_signal(bag, oldest, signal, SB_ARMED))
            futex_wake(bag, oldest);
    }
}

void sb_cell_set_overdue(const struct sb_bag *bag, uint32_t cell)
{
    atomic_store_explicit(&sb_cell_at(bag, cell)->overdue, true, memory_order_relaxed);
}

void sb_cell_leave_line(const struct sb_bag *bag, uint32_t cell)
{
    /* (W), mirrored: an offerer sees IDLE, or the patrol that follows sees its offer. */
    atomic_fetch_and(&sb_cell_at(bag, cell)->signal, ~SB_SIGNAL_MASK);
    atomic_fetch_and(&sb_header(bag)->queued[cell / 64], ~(UINT64_C(1) << (cell % 64)));
}

void sb_cell_give_up(const struct sb_bag *bag, uint32_t cell)
{
    /* Release: pairs with the CAS in occupy(). */
    atomic_store_explicit(&sb_cell_at(bag, cell)->occupant, 0, memory_order_release);
}

void sb_cell_vacate(const struct sb_bag *bag, uint32_t cell)
{
    sb_cell_leave_line(bag, cell);
    sb_cell_give_up(bag, cell);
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
    sb_set_flag(&sb_cell_at(bag, cell)->calling, true);
    found = wake(bag, cell);
    sb_set_flag(&sb_cell_at(bag, cell)->calling, false);
    sb_take_back_rescues(bag, serial);
    return found;
}

bool sb_cell_stall(const struct sb_bag *bag, uint32_t cell, uint32_t unanswered)
{
    if (atomic_load(&sb_cell_at(bag, cell)->signal) != unanswered)
        return false;
    sb_count_missing_call(bag, cell);
    if (!change_signal(bag, cell, unanswered, SB_STALLED))
        return false;
    futex_wake(bag, cell); /* in case it was its waker that stopped, short of the system call */
    return true;
}

void sb_cells_wake_all(const struct sb_bag *bag)
{
    for (struct line line = line_of(bag); line_next(&line);)
        if (sb_cell_wake(bag, line.cell) != SB_ARMED)
            futex_wake(bag, line.cell);
}

void sb_cells_wake_again(const struct sb_bag *bag)
{
    for (struct line line = line_of(bag); line_next(&line);)
        if (!is_asleep(state_of(bag, line.cell)))
            futex_wake(bag, line.cell);
}

void sb_cells_wake_gatherers(const struct sb_bag *bag)
{
    for (struct line line = line_of(bag); line_next(&line);)
        if (sb_cell_gathers(bag, line.cell))
            sb_cell_wake(bag, line.cell);
}

/* A gatherer keeps its turn while it is waking, or slots returned together would pass it by. */
static bool takes_turns(const struct sb_bag *bag, uint32_t cell, bool woken_too)
{
    enum sb_signal state = state_of(bag, cell); /* (W) */
    return is_asleep(state) || (state == SB_WOKEN && (woken_too || sb_cell_gathers(bag, cell)));
}

static bool can_be_met(const struct sb_bag *bag, uint32_t cell)
{
    return !sb_exceeds_working(bag, sb_cell_need(bag, cell));
}

static struct sb_turn next_for(const struct sb_bag *bag, uint32_t queue, uint32_t self,
                               bool woken_too)
{
    struct sb_turn turn = {.cell = SB_NONE};
    if (bag->work_budget && *bag->work_budget <= 0)
        return turn;
    uint64_t oldest = UINT64_MAX;
    int64_t cells_read = 0;
    for (struct line line = line_of(bag); line_next(&line); cells_read++) {
        if ((line.cell == self || takes_turns(bag, line.cell, woken_too)) &&
            sb_cell_queue(bag, line.cell) == queue && sb_cell_ticket(bag, line.cell) < oldest &&
            can_be_met(bag, line.cell)) {
            oldest = sb_cell_ticket(bag, line.cell);
            turn.cell = line.cell;
        }
    }
    if (turn.cell != SB_NONE)
        turn.overdue =
            atomic_load_explicit(&sb_cell_at(bag, turn.cell)->overdue, memory_order_relaxed);
    if (bag->work_budget && cells_read)
        *bag->work_budget -= WORK_BUDGET_PER_TURN + cells_read;
    return turn;
}

struct sb_turn sb_next_in_line(const struct sb_bag *bag, uint32_t self)
{
    return next_for(bag, SB_NONE, self, false);
}

struct sb_turn sb_next_receiver(const struct sb_bag *bag, uint32_t queue, uint32_t self)
{
    return next_for(bag, queue, self, true);
}

/* One that was not asleep after all is leaving or looking, and either way sees the message. */
void sb_cells_wake_receiver(const struct sb_bag *bag, uint32_t queue)
{
    struct sb_turn turn = next_for(bag, queue, SB_NONE, false);
    if (turn.cell != SB_NONE)
        sb_cell_wake(bag, turn.cell);
    sb_set_flag(sb_waker_flag(bag, queue), false);
}

static bool wants_slots(const struct sb_bag *bag, uint32_t cell)
{
    return takes_turns(bag, cell, true) && sb_cell_queue(bag, cell) == SB_NONE;
}

bool sb_cell_is_responsive(const struct sb_bag *bag, uint32_t cell)
{
    return cell < sb_cell_high_water(bag) && wants_slots(bag, cell) && can_be_met(bag, cell);
}

uint32_t sb_cell_queue(const struct sb_bag *bag, uint32_t cell)
{
    return atomic_load_explicit(&sb_cell_at(bag, cell)->queue, memory_order_relaxed);
}

uint32_t sb_cell_need(const struct sb_bag *bag, uint32_t cell)
{
    return atomic_load_explicit(&sb_cell_at(bag, cell)->need, memory_order_relaxed);
}

bool sb_cell_gathers(const struct sb_bag *bag, uint32_t cell)
{
    return sb_cell_need(bag, cell) > 1;
}

uint64_t sb_cell_ticket(const struct sb_bag *bag, uint32_t cell)
{
    return atomic_load_explicit(&sb_cell_at(bag, cell)->ticket, memory_order_relaxed);
}

bool sb_cell_read_owner(const struct sb_bag *bag, uint32_t cell, struct sb_cell_owner *who)
{
    uint64_t occupant = atomic_load(&sb_cell_at(bag, cell)->occupant);
    *who = (struct sb_cell_owner){.member = (uint32_t)(occupant >> 48) % SB_MAX_MEMBERS,
                                  .incarnation = (uint16_t)(occupant >> 32),
                                  .tid = (uint32_t)occupant};
    return occupant != 0;
}

uint32_t sb_cells_demand(const struct sb_bag *bag)
{
    uint32_t demand = 0;
    for (struct line line = line_of(bag); line_next(&line) && demand < SB_MAX_SLOTS;)
        if (wants_slots(bag, line.cell))
            demand += sb_min(sb_cell_need(bag, line.cell), SB_MAX_SLOTS);
    return demand;
}
