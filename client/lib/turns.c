#include "client/lib/turns.h"

#include <sys/param.h>

#include "common/clock.h"

#define LONGEST_TURN_NS SB_MS
#define SHORTEST_TURN_NS (100 * SB_US) /* a timer is not much more exact */
#define STRAIGHT_BACK_NS (30 * SB_US)  /* a hand-off would leave the slot idle about as long */
#define SHORTEST_HOLD_NS SB_US /* a quicker holder does better on the fast paths, by overtaking */

/*
 * A thread that stays away in its turn wastes as much as many hand-offs cost. So it gains a point
 * each time that it comes straight back, and loses many each time that it does not.
 */
#define POINTS_NEEDED 16
#define POINTS_LOST 16
#define MOST_POINTS 64

/* For the one pool in which the thread last met a waiter. */
static SB_THREAD_LOCAL struct {
    uint32_t serial;
    int32_t points;
    int64_t returned_ns; /* 0 once it has borrowed again */
    int64_t borrowed_ns;
    int64_t ends_ns;
} turn;

void sb_turn_note_borrow(struct slotbag *pool)
{
    if (!turn.returned_ns || turn.serial != pool->serial)
        return;
    turn.borrowed_ns = sb_now_ns();
    turn.points = turn.borrowed_ns - turn.returned_ns < STRAIGHT_BACK_NS
                      ? MIN(turn.points + 1, MOST_POINTS)
                      : MAX(turn.points - POINTS_LOST, 0);
    turn.returned_ns = 0;
}

int64_t sb_turn_length(struct slotbag *pool)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (turn.serial != pool->serial || turn.points < POINTS_NEEDED ||
        handle->flags & SLOTBAG_IN_ORDER)
        return 0;
    /* Relaxed: a setting, which orders nothing. It is 0 with fair=strict. */
    uint64_t patience_ns =
        atomic_load_explicit(&sb_header(&handle->bag)->patience_ns, memory_order_relaxed);
    return patience_ns < SHORTEST_TURN_NS ? 0 : (int64_t)MIN(patience_ns, LONGEST_TURN_NS);
}

void sb_turn_begin(struct slotbag *pool)
{
    int64_t length_ns = sb_turn_length(pool);
    if (!length_ns)
        return;
    turn.borrowed_ns = sb_now_ns();
    turn.ends_ns = turn.borrowed_ns + length_ns;
}

bool sb_turn_return(struct slotbag *pool, uint32_t index, uint64_t granted)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (!sb_turn_length(pool) || !sb_cells_any(bag))
        return false;
    int64_t now = sb_now_ns();
    if (now - turn.borrowed_ns < SHORTEST_HOLD_NS ||
        !sb_slot_release_quietly(bag, index, granted, now < turn.ends_ns))
        return false;
    turn.returned_ns = now;
    return true;
}

void sb_turn_note_hand_off(struct slotbag *pool)
{
    if (!sb_cells_any(&sb_handle_of(pool)->bag))
        return;
    if (turn.serial != pool->serial)
        turn = (typeof(turn)){.serial = pool->serial};
    turn.ends_ns = 0;
    turn.returned_ns = sb_now_ns(); /* after the wake-up, which may have preempted this thread */
}
