/*
 * The wait list. Each waiter has a cell: an entry in the segment, with a ticket that gives the
 * waiter's position and a futex word to sleep on. Borrowers and receivers share the one list.
 *
 * One CAS on `owner` takes a cell and names the thread, so the daemon can find the cells of dead
 * waiters. The futex word is `signal`. It holds a count of the times that the waiter has armed the
 * cell, which is how a waiter answers a wake-up, and one of these states:
 *
 *   IDLE           not on the list
 *   ARMED          asleep, or reading the slots' words before it sleeps
 *   SLEEPING_LONG  as ARMED, but so far back that it seldom rechecks (scan.h)
 *   WOKEN          signalled, and yet to answer. Wakers pass over it meanwhile, so a stopped or
 *                  dead waiter swallows one wake-up and no more
 *   STALLED        did not answer from one recheck to the next, so its offers are void
 *
 * The pollable requests of one event loop share a futex, and are stalled together (loop.h).
 *
 * Orderings (W): a waiter arms, then reads the words. Whoever frees or offers a slot changes its
 * word, then reads the signals. All four steps are sequentially consistent, so one side sees the
 * other. A cell's other fields are relaxed: arming publishes them, and they only decide order.
 */
#ifndef SB_SHM_CELL_H
#define SB_SHM_CELL_H

#include "shm/wait_list.h"

enum sb_signal {
    SB_IDLE,
    SB_ARMED,
    SB_SLEEPING_LONG,
    SB_WOKEN,
    SB_STALLED,
};

#define SB_SIGNAL_MASK 0x7u
#define SB_CELL_MEMBER_SHIFT 48 /* in `owner` */

/* A borrower, or a queue's receiver, sleeps long behind this many; a job, behind fewer too. */
#define SB_FRONT_WAITERS 16u
#define SB_MAX_AHEAD_LOG2 8u

struct sb_cell_owner {
    uint32_t member;
    uint32_t incarnation; /* of the member's index; its low 16 bits are kept */
    uint32_t tid;         /* as the thread's own PID namespace numbers it */
};

/* The waiter who is to be served next. */
struct sb_waiter {
    uint32_t cell; /* SB_NONE if nobody can be signalled */
    bool overdue;
    bool in_order; /* it was overdue from the start, so nobody may overtake it */
};

static inline struct sb_cell *sb_cell_at(const struct sb_bag *bag, uint32_t cell)
{
    return &bag->segment->cells[cell];
}

static inline uint32_t sb_cell_queue(const struct sb_bag *bag, uint32_t cell)
{
    return atomic_load_explicit(&sb_cell_at(bag, cell)->queue, memory_order_relaxed);
}

static inline uint32_t sb_cell_member(const struct sb_bag *bag, uint32_t cell)
{
    uint64_t owner = atomic_load_explicit(&sb_cell_at(bag, cell)->owner, memory_order_relaxed);
    return (uint32_t)(owner >> SB_CELL_MEMBER_SHIFT) % SB_MAX_MEMBERS;
}

static inline uint32_t sb_cell_need(const struct sb_bag *bag, uint32_t cell)
{
    return atomic_load_explicit(&sb_cell_at(bag, cell)->need, memory_order_relaxed);
}

static inline bool sb_cell_is_multi_slot(const struct sb_bag *bag, uint32_t cell)
{
    return sb_cell_need(bag, cell) > 1;
}

static inline uint64_t sb_cell_ticket(const struct sb_bag *bag, uint32_t cell)
{
    return atomic_load_explicit(&sb_cell_at(bag, cell)->ticket, memory_order_relaxed);
}

static inline enum sb_signal sb_signal_state(uint32_t signal)
{
    return (enum sb_signal)(signal & SB_SIGNAL_MASK);
}

/* The waiter's own steps. Entering gives a cell, -EBUSY, or -ENOSPC. */
int sb_cell_enter(const struct sb_bag *bag, struct sb_cell_owner who, uint32_t need, uint32_t queue,
                  bool overdue, bool goes_first);
/* Before the first arming: moves the cell to a ticket that was taken from `next_ticket` earlier. */
void sb_cell_backdate(const struct sb_bag *bag, uint32_t cell, uint64_t ticket);
uint32_t sb_cell_arm(const struct sb_bag *bag, uint32_t cell);
/* Gives the signal to sleep on: `armed` unless `ahead`, a power of two, are still ahead. */
uint32_t sb_cell_sleep_long(const struct sb_bag *bag, uint32_t cell, uint32_t armed,
                            uint32_t ahead);
void sb_cell_set_asleep(const struct sb_bag *bag, uint32_t cell, uint32_t armed);
void sb_cell_set_overdue(const struct sb_bag *bag, uint32_t cell);
/* A scan for the others must follow, to pass on any wake-up that this waiter had. */
void sb_cell_leave_list(const struct sb_bag *bag, uint32_t cell);
void sb_cell_free(const struct sb_bag *bag, uint32_t cell);
/* Leaves the list and frees the cell: the daemon's step for a dead waiter. */
void sb_cell_vacate(const struct sb_bag *bag, uint32_t cell);

/*
 * One sleeper at a time is the watcher: it will scan again within one turn (slot.h), so a return
 * may rely on it and wake nobody. The watch lapses by itself when that cell's signal changes.
 */
void sb_cell_watch(const struct sb_bag *bag, uint32_t cell, uint32_t armed);
void sb_cell_unwatch(const struct sb_bag *bag, uint32_t cell, uint32_t armed);
bool sb_cells_are_watched(const struct sb_bag *bag);
/* At each recheck, since it may be stopped: then it loses its watch, and gets no offer either. */
void sb_cells_wake_watcher(const struct sb_bag *bag, uint32_t self);

/* The steps that others take. sb_cell_wake() gives the state that it found. */
enum sb_signal sb_cell_wake(const struct sb_bag *bag, uint32_t cell);
bool sb_cell_stall(const struct sb_bag *bag, uint32_t cell, uint32_t unanswered);
void sb_cells_wake_all(const struct sb_bag *bag);
/* Repeats FUTEX_WAKE for the cells whose waker may have died between its CAS and that call. */
void sb_cells_wake_again(const struct sb_bag *bag);
void sb_cells_wake_multi_slot(const struct sb_bag *bag);
/* Ends the long sleep of those that have fewer ahead than they count on. */
void sb_cells_refill_front(const struct sb_bag *bag, uint32_t queue);

/* `self` counts as responsive whatever its signal. Passes over one that needs more than work. */
struct sb_waiter sb_next_borrower(const struct sb_bag *bag, uint32_t self);
/* Among a queue's receivers. One that has been woken keeps its place, until it is stalled. */
struct sb_waiter sb_next_receiver(const struct sb_bag *bag, uint32_t queue, uint32_t self);
void sb_cells_wake_receiver(const struct sb_bag *bag, uint32_t queue);
/* True for a borrower that would claim an offer. */
bool sb_cell_is_responsive(const struct sb_bag *bag, uint32_t cell);
bool sb_cell_read_owner(const struct sb_bag *bag, uint32_t cell, struct sb_cell_owner *who);
uint32_t sb_cell_count_ahead(const struct sb_bag *bag, uint32_t cell, uint32_t at_most);
bool sb_cell_has_ahead(const struct sb_bag *bag, uint32_t cell, uint32_t how_many);
/* How many slots the borrowers that answer want, whether or not that many work. */
uint32_t sb_cells_demand(const struct sb_bag *bag);
/* Whether a cell with this signal has finished its scan and has not been woken since. */
bool sb_cell_sleeps_on(const struct sb_bag *bag, uint32_t cell, uint32_t signal);

/* Inline, since each send and receive asks. */
static inline bool sb_cells_any(const struct sb_bag *bag)
{
    for (uint32_t row = 0, rows = sb_cell_high_water(bag) / 64; row < rows; row++)
        if (atomic_load(&sb_header(bag)->wait_list[row]))
            return true;
    return false;
}

#endif
