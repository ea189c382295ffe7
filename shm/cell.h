/*
 * The line of waiters: a cell each, ordered by ticket, with a futex word of its own.
 *
 * One CAS on `occupant` takes a cell and names the thread, so the daemon can find the cells of
 * the dead. `signal` is a state and a count of the waiter's answers:
 *
 *   IDLE     not in line
 *   ARMED    asleep, or reading the words before it sleeps
 *   DOZING   as ARMED, but so far back that it rechecks seldom
 *   WOKEN    signalled, and yet to answer by arming again. Passed over meanwhile, so a
 *            stopped or dead waiter swallows one wake-up and no more
 *   STALLED  did not answer for a whole recheck: its offers are void
 *
 * Orderings (W): a waiter arms, then reads the words. Whoever frees or offers a slot changes its
 * word, then reads the signals. All four steps are sequentially consistent, so one side sees the
 * other. A cell's other fields are relaxed: arming publishes them, and they only decide order.
 */
#ifndef SB_CELL_H
#define SB_CELL_H

#include "shm/bag.h"

enum sb_signal {
    SB_IDLE,
    SB_ARMED,
    SB_SLEEPING_LONG,
    SB_WOKEN,
    SB_STALLED,
};

#define SB_SIGNAL_MASK 0x7u

/* This many waiters at the head of the borrowers, and of each queue's receivers, recheck often; the
 * rest doze. */
#define SB_FRONT_WAITERS 16u

struct sb_cell_owner {
    uint32_t member;
    uint32_t incarnation; /* of the member's index; its low 16 bits are kept */
    uint32_t tid;         /* as the thread's own PID namespace numbers it */
};

/* Whose turn it is. */
struct sb_turn {
    uint32_t cell; /* SB_NONE if nobody can be signalled */
    bool overdue;
};

static inline struct sb_cell *sb_cell_at(const struct sb_bag *bag, uint32_t cell)
{
    return &bag->segment->cells[cell];
}

static inline enum sb_signal sb_signal_state(uint32_t signal)
{
    return (enum sb_signal)(signal & SB_SIGNAL_MASK);
}

/* The waiter's own steps. Entering gives a cell, -EBUSY, or -ENOSPC. */
int sb_cell_enter(const struct sb_bag *bag, struct sb_cell_owner who, uint32_t need, uint32_t queue,
                  bool overdue, bool goes_first);
uint32_t sb_cell_arm(const struct sb_bag *bag, uint32_t cell);
uint32_t sb_cell_sleep_long(const struct sb_bag *bag, uint32_t cell, uint32_t armed);
void sb_cell_set_asleep(const struct sb_bag *bag, uint32_t cell, uint32_t armed);
void sb_cell_set_overdue(const struct sb_bag *bag, uint32_t cell);
/* A patrol must follow, to pass on its wake-up. */
void sb_cell_leave_line(const struct sb_bag *bag, uint32_t cell);
void sb_cell_give_up(const struct sb_bag *bag, uint32_t cell);
/* Both of those: the daemon's step for a dead waiter. */
void sb_cell_vacate(const struct sb_bag *bag, uint32_t cell);

/* Others' steps. Waking gives the state that it found. */
enum sb_signal sb_cell_wake(const struct sb_bag *bag, uint32_t cell);
bool sb_cell_stall(const struct sb_bag *bag, uint32_t cell, uint32_t unanswered);
void sb_cells_wake_all(const struct sb_bag *bag);
/* For those whose waker died between its CAS and its system call. */
void sb_cells_wake_again(const struct sb_bag *bag);
void sb_cells_wake_gatherers(const struct sb_bag *bag);
void sb_cells_refill_front(const struct sb_bag *bag, uint32_t queue);

/* The caller's own cell, or SB_NONE, counts as responsive whatever its signal. A request for
 * more slots than work is passed over. */
struct sb_turn sb_next_in_line(const struct sb_bag *bag, uint32_t self);
/* Among a queue's receivers. One that has been woken keeps its turn, until it is stalled. */
struct sb_turn sb_next_receiver(const struct sb_bag *bag, uint32_t queue, uint32_t self);
void sb_cells_wake_receiver(const struct sb_bag *bag, uint32_t queue);
/* True for a borrower that would claim an offer. */
bool sb_cell_is_responsive(const struct sb_bag *bag, uint32_t cell);
uint32_t sb_cell_queue(const struct sb_bag *bag, uint32_t cell);
uint32_t sb_cell_need(const struct sb_bag *bag, uint32_t cell);
bool sb_cell_gathers(const struct sb_bag *bag, uint32_t cell);
uint64_t sb_cell_ticket(const struct sb_bag *bag, uint32_t cell);
bool sb_cell_read_owner(const struct sb_bag *bag, uint32_t cell, struct sb_cell_owner *who);
bool sb_cell_has_ahead(const struct sb_bag *bag, uint32_t cell, uint32_t how_many);
/* How many slots the borrowers that answer want, whether or not that many work. */
uint32_t sb_cells_demand(const struct sb_bag *bag);
/* Given its signal: whether it has finished looking and not been woken since. */
bool sb_cell_sleeps_on(const struct sb_bag *bag, uint32_t cell, uint32_t signal);
/* Given its signal: whether the system call has been made to wake it since it armed. */
bool sb_cell_was_called(const struct sb_bag *bag, uint32_t cell, uint32_t signal);

static inline uint32_t sb_cell_high_water(const struct sb_bag *bag)
{
    return sb_min(atomic_load(&sb_header(bag)->cell_high_water), SB_MAX_WAITERS);
}

/* Inline, since each send and receive asks. */
static inline bool sb_cells_any(const struct sb_bag *bag)
{
    for (uint32_t row = 0, rows = sb_cell_high_water(bag) / 64; row < rows; row++)
        if (atomic_load(&sb_header(bag)->queued[row]))
            return true;
    return false;
}

#endif
