#include "client/lib/turns.h"

#include <sys/param.h>

#include "common/clock.h"

/*
 * A turn is a count of leases (see the pace, below), chosen to take about the turn's length: the
 * pool's patience, within these bounds. It may take up to twice that time.
 */
#define LONGEST_TURN_NS (10 * SB_MS)
#define SHORTEST_TURN_NS (100 * SB_US) /* a timer is not much more exact */
#define STRAIGHT_BACK_NS (30 * SB_US)  /* a hand-off would leave the slot idle about as long */
#define STRAIGHT_BACK_PER_TURN 50      /* a long patience says that hand-offs cost more than that */
#define LONGEST_WATCH_NS SB_MS         /* so a slot idles no longer, however long the turn */
#define SHORTEST_HOLD_NS SB_US /* a quicker holder does better on the fast paths, by overtaking */

/*
 * A thread that stays away in its turn wastes as much as many hand-offs cost. So it gains a point
 * each time that it comes straight back, and loses many each time that it does not.
 */
#define POINTS_NEEDED 16
#define POINTS_LOST 16
#define MOST_POINTS 64

/*
 * Turns of equal time would be unequal by luck, since a request's time depends on the scheduler. So
 * a turn is a number of leases: the pool's pace, which is how many its recent turns fitted into a
 * turn's length.
 */
#define PACE_UNIT 16 /* fractions of a lease */
#define PACE_MEMORY 8

/* For the one pool in which the thread last met a waiter. */
static SB_THREAD_LOCAL struct {
    uint32_t serial;
    int32_t points;
    bool came_back;      /* after its last return */
    bool waited_long;    /* for its last turn: longer than the pool's patience */
    bool was_used;       /* that turn had a quiet return */
    int64_t returned_ns; /* 0 once it has borrowed again */
    int64_t borrowed_ns;
    int64_t began_ns; /* 0 outside a turn */
    int64_t leases;   /* returned in the turn */
} turn;

/* Relaxed: a setting, which orders nothing. It is 0 with fair=strict. */
static int64_t patience_of(struct slotbag *pool)
{
    const struct sb_header *header = sb_header(&sb_handle_of(pool)->bag);
    return (int64_t)atomic_load_explicit(&header->patience_ns, memory_order_relaxed);
}

static int64_t length_in(struct slotbag *pool)
{
    return MIN(patience_of(pool), LONGEST_TURN_NS);
}

void sb_turn_note_borrow(struct slotbag *pool)
{
    if (!turn.returned_ns || turn.serial != pool->serial)
        return;
    int64_t returned_ns = turn.returned_ns;
    turn.returned_ns = 0;
    turn.borrowed_ns = sb_now_ns();
    turn.came_back = turn.borrowed_ns - returned_ns <
                     MAX(STRAIGHT_BACK_NS, length_in(pool) / STRAIGHT_BACK_PER_TURN);
    turn.points =
        turn.came_back ? MIN(turn.points + 1, MOST_POINTS) : MAX(turn.points - POINTS_LOST, 0);
}

int64_t sb_turn_length(struct slotbag *pool)
{
    if (turn.serial != pool->serial || !turn.came_back || turn.points < POINTS_NEEDED ||
        sb_handle_of(pool)->flags & SLOTBAG_IN_ORDER || patience_of(pool) < SHORTEST_TURN_NS)
        return 0;
    return length_in(pool);
}

void sb_turn_prepare_wait(struct slotbag *pool, struct sb_wait *wait)
{
    wait->watch_every_ns = MIN(sb_turn_length(pool), LONGEST_WATCH_NS);
    /* It would be overdue again, so it is spared the context switch that it takes to say so. */
    wait->expects_long = wait->watch_every_ns && turn.was_used && turn.waited_long;
}

void sb_turn_begin(struct slotbag *pool, int64_t waited_ns)
{
    if (!sb_turn_length(pool))
        return;
    turn.borrowed_ns = sb_now_ns();
    turn.began_ns = turn.borrowed_ns;
    turn.leases = 0;
    turn.waited_long = waited_ns > patience_of(pool);
    turn.was_used = false;
}

/* Counts a return. Relaxed: the pace is a guess, which threads may spoil for each other. */
static bool goes_on(struct slotbag *pool, int64_t now)
{
    if (!turn.began_ns)
        return false;
    _Atomic uint32_t *shared = &sb_header(&sb_handle_of(pool)->bag)->turn_pace;
    int64_t pace = atomic_load_explicit(shared, memory_order_relaxed);
    int64_t used_ns = MAX(now - turn.began_ns, 1);
    int64_t done = ++turn.leases * PACE_UNIT;
    if (used_ns < 2 * length_in(pool) && (pace ? done < pace : used_ns < length_in(pool)))
        return true;
    int64_t own_pace = MIN(done * length_in(pool) / used_ns, INT32_MAX);
    pace = pace ? pace + (own_pace - pace) / PACE_MEMORY : own_pace;
    atomic_store_explicit(shared, (uint32_t)pace, memory_order_relaxed);
    turn.began_ns = 0;
    return false;
}

bool sb_turn_return(struct slotbag *pool, uint32_t index, uint64_t granted)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (!sb_turn_length(pool))
        return false;
    int64_t now = sb_now_ns();
    if (now - turn.borrowed_ns < SHORTEST_HOLD_NS ||
        !sb_slot_release_quietly(bag, index, granted, goes_on(pool, now)))
        return false;
    turn.returned_ns = now;
    turn.was_used = true;
    return true;
}

void sb_turn_note_hand_off(struct slotbag *pool)
{
    if (turn.serial != pool->serial)
        turn = (typeof(turn)){.serial = pool->serial, .points = MOST_POINTS};
    turn.began_ns = 0;
    turn.returned_ns = sb_now_ns(); /* after the wake-up, which may have preempted this thread */
}
