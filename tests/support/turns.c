#include "tests/support/turns.h"

#include "shm/cell.h"

static int step_come_straight_back(struct child_state *state, long rounds)
{
    /* The cell has no owner, since the daemon's sweep would require that to be a member. */
    _Atomic uint64_t *wait_list = sb_header(&harness.bag)->wait_list;
    sb_raise(&sb_header(&harness.bag)->cell_high_water, SB_CELLS_PER_BLOCK);
    atomic_fetch_or(wait_list, 1);
    int rc = 0;
    while (rc == 0 && rounds-- > 0 && (rc = step_borrow_many(state, 1)) == 0) {
        sb_slot_want(&harness.bag, state->leases[state->held - 1].index);
        rc = step_return(state, 0);
    }
    atomic_fetch_and(wait_list, ~UINT64_C(1));
    return rc;
}

void earn_turns_quickly(struct worker *worker)
{
    assert_false(sb_cells_any(&harness.bag));
    harness_run(worker, step_come_straight_back, TURN_EARNING_ROUNDS);
}
