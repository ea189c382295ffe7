/* A cell's other fields change only as it is entered, so they are read along with its signal. */
#define takes_turns(c, woken_too) (cells[c].signal == SB_ARMED || \
    cells[c].signal == SB_WOKEN && (woken_too || cells[c].multi_slot))
#ifdef BUG_UNMEETABLE_KEEPS_TURN
#define can_be_met(c) true
#else
#define can_be_met(c) (!exceeds_working(c))
#endif
#define sb_cell_is_responsive(c) (takes_turns(c, true) && !cells[c].queue && can_be_met(c))

#ifdef STRICT
#define STARTS_OVERDUE true
#else
#define STARTS_OVERDUE (need > 1)
#endif

inline futex_wake(c)
{
    STEP;
    asleep = asleep & ~BIT(cells[c].owner)
}

inline sb_cell_enter()
{
    STEP;
    d_step {
        resting = resting & ~ME;
        cell = 0;
        do
        :: cells[cell].owner -> cell++
        :: else -> break
        od;
        cells[cell].owner = _pid
    }
    STEP;
    d_step {
        cells[cell].ticket = next_ticket;
        next_ticket++;
        cells[cell].queue = queue;
        cells[cell].multi_slot = need > 1;
        cells[cell].is_overdue = STARTS_OVERDUE
    }
    STEP;
    wait_list = wait_list | BIT(cell)
}

/* The caller takes the STEP. */
inline sb_cell_arm()
{
    d_step {
        cells[cell].signal = SB_ARMED;
        for (i : 0 .. PROCESSES - 1) {
#if defined(TURNS) && !defined(BUG_WATCH_NEVER_LAPSES)
            watcher = watcher & ~BIT(cell);
            watcher_read[i] = watcher_read[i] & ~BIT(cell);
#endif
            unanswered[i] = unanswered[i] & ~BIT(cell)
        }
        skip
    }
}

#ifdef TURNS
inline sb_cell_watch()
{
    STEP;
    watcher = BIT(cell);
    watching = watching | ME;
    unscanned = unscanned & ~ME
}

#ifdef BUG_WATCH_NEVER_LAPSES
#define still_watches(c) true
#else
#define still_watches(c) (cells[c].signal == SB_ARMED)
#endif

/* Gives `ok`, and with it `turn`. */
inline find_watcher()
{
    STEP;
    watcher_read[_pid] = watcher;
#if STOPS
    PROMISE(stopped_watch_ends, !(stop_is_known && watcher && still_watches(FIRST(watcher)) &&
                                  stopped & BIT(cells[FIRST(watcher)].owner)));
#endif
    STEP_IF(watcher);
    d_step {
        ok = watcher_read[_pid] && still_watches(FIRST(watcher_read[_pid]));
        turn = (ok -> FIRST(watcher_read[_pid]) : 0);
        watcher_read[_pid] = 0
    }
}

inline sb_cells_are_watched()
{
    find_watcher();
    turn = 0
}

inline sb_cells_wake_watcher()
{
    again = stopped != 0;
    find_watcher();
    if
#ifndef BUG_RECHECK_KEEPS_WATCH
    :: ok && turn != cell -> sb_cell_wake(turn)
#endif
    :: else
    fi;
    stop_is_known = stop_is_known || again;
    again = false; ok = false; turn = 0; found = 0
}
#endif

inline sb_cell_leave_list(c)
{
    STEP;
    cells[c].signal = SB_IDLE;
    STEP;
    wait_list = wait_list & ~BIT(c)
}

inline sb_cell_free(c)
{
    STEP;
    cells[c].owner = 0
}

inline sb_cell_vacate(c)
{
    sb_cell_leave_list(c);
    sb_cell_free(c)
}

/* The load and the CAS are retried until they agree, so they act as one step. Gives `found`. */
inline sb_cell_wake(c)
{
    STEP;
    found = cells[c].signal;
    if
    :: found == SB_ARMED ->
        cells[c].signal = SB_WOKEN;
#ifndef BUG_DROPPED_WAKE_UP
        futex_wake(c)
#endif
    :: else
    fi
}

inline sb_cell_stall(c)
{
    STEP;
    if
    :: cells[c].signal == SB_WOKEN && unanswered[_pid] & BIT(c) ->
        cells[c].signal = SB_STALLED;
        futex_wake(c)
    :: else
    fi
}

/* Walks the wait list. The condition and the action name each cell as FIRST(bits). */
#define FOR_WAITERS(condition, action) \
    STEP; \
    bits = wait_list; \
    do \
    :: bits -> STEP; if :: condition -> action :: else fi; bits = bits & (bits - 1) \
    :: else -> break \
    od

/* Repeats the system call for each cell whose waker may have died short of it. */
inline sb_cells_wake_again()
{
    FOR_WAITERS(cells[FIRST(bits)].signal != SB_ARMED, futex_wake(FIRST(bits)))
}

inline sb_cells_wake_multi_slot()
{
    FOR_WAITERS(cells[FIRST(bits)].multi_slot, sb_cell_wake(FIRST(bits)); found = 0)
}

/* Gives `turn`. */
inline next_for(which, self, woken_too)
{
    turn = SB_NONE;
    STEP;
    bits = wait_list;
    do
    :: bits ->
        STEP_IF(FIRST(bits) != self || LIMITS);
        d_step {
            i = FIRST(bits);
            bits = bits & (bits - 1);
            if
            :: (i == self || takes_turns(i, woken_too)) && cells[i].queue == which &&
               can_be_met(i) &&
               (turn == SB_NONE || cells[i].ticket < oldest) ->
                oldest = cells[i].ticket;
                turn = i
            :: else
            fi
        }
    :: else -> break
    od;
    oldest = 0
}

/* sb_next_borrower() and sb_next_receiver(). Gives `turn` and `overdue`. */
inline whose_turn(which, self)
{
    overdue = false;
    next_for(which, self, which != 0);
#if (WAITERS || RECEIVERS) && !defined(STRICT)
    STEP_IF(turn != SB_NONE && turn != self);
#endif
#ifndef BUG_NO_OFFERS
    overdue = turn != SB_NONE && cells[turn].is_overdue
#endif
}
