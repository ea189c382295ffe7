/* There is no clock: a timer that is set may end a sleep at any moment, or never. */
byte early_rechecks_left = EARLY_RECHECKS;

/*
 * One exception. A multi-slot waiter and an older one that is not overdue can, in lockstep, take
 * slots from each other until the older one's patience ends. Here it ends at the first rollback.
 */
bool rolled_back;

#ifdef TIMEOUTS
#define HAS_TIMER true
#else
#define HAS_TIMER (!cells[cell].is_overdue || early_rechecks_left)
#endif

inline sb_wait_scan()
{
    STEP_WHEN(!(asleep & ME) || HAS_TIMER);
    asleep = asleep & ~ME;
    if
    :: !cells[cell].is_overdue ->
        cells[cell].is_overdue = true; /* sb_cell_set_overdue() */
        STEP
    :: cells[cell].is_overdue || !rolled_back
    fi;
    if
    :: early_rechecks_left -> early_rechecks_left--; rechecked = true
    :: true -> rechecked = (recheck_due & ME) != 0
    fi;
    recheck_due = recheck_due & ~ME;
    note_scan();
    sb_cell_arm();
    sb_scan()
}

inline sb_wait_sleep()
{
    STEP;
    asleep = asleep | (cells[cell].signal == SB_ARMED -> ME : 0)
}
