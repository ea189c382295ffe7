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
#define HAS_TIMER (!cells[cell].is_overdue || early_rechecks_left || IS_WATCHING)
#endif

#ifdef TURNS
#define IS_WATCHING (watching & ME)
#else
#define IS_WATCHING false
#endif

inline sb_wait_scan()
{
    STEP_WHEN(!(asleep & ME) || HAS_TIMER);
#if defined(TURNS) && defined(OVERTAKES)
    again = asleep & ME && IS_WATCHING;
#endif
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
    note_scan(again);
    again = false;
    sb_cell_arm();
#ifdef TURNS
    watching = watching & ~ME;
    unscanned = unscanned & ~ME;
    if
    :: need == 1 && !queue ->
        sb_cells_are_watched();
        if
        :: !ok -> sb_cell_watch()
        :: else -> ok = false
        fi
    :: true /* its watch_every_ns is 0 */
    fi;
#endif
    sb_scan()
}

inline sb_wait_sleep()
{
    STEP;
    asleep = asleep | (cells[cell].signal == SB_ARMED -> ME : 0)
}
