/* The daemon. Its successor starts from the segment and the list of the dead, and nothing else. */
byte parks_left = PARKS;
byte sweeps_left = SWEEPS;

inline reclaim_cells(members)
{
    for (cell : 0 .. CELLS - 1) {
        /* Only the daemon changes a dead member's cell, so reading the owner is no step. */
        if
        :: members & BIT(cells[cell].owner) -> sb_cell_vacate(cell)
        :: else
        fi
    }
    cell = 0
}

#if OWNERS
/* Only the daemon changes a dead member's seat, so reading its member and its word is no step. */
inline vacate_seats(members)
{
    do
    :: seat < seat_high_water && members & BIT(seats[seat].member) ->
        next = seats[seat].seat_word; /* sb_seat_vacate() */
        sb_seat_settle();
        next = 0;
        index = 0;
        sb_seat_free()
    :: seat < seat_high_water && !(members & BIT(seats[seat].member)) -> seat++
    :: else -> break
    od;
    seat = 0
}
#endif

/* Whoever made the offer may have died before it woke anyone. */
inline sb_slot_dispatch_again()
{
    STEP;
    cell = (sb_cell_is_responsive(sb_word_owner(seen)) -> sb_word_owner(seen) : SB_NONE);
    if
#ifdef BUG_ONLY_VOID_OFFERS_DISPATCHED
    :: cell != SB_NONE
    :: else ->
#else
    :: true ->
#endif
        sb_slot_dispatch(cell);
        if
        :: cell != SB_NONE -> sb_cell_wake(cell); found = 0
        :: else
        fi
    fi;
    cell = SB_NONE
}

#ifdef BUG_LEAVING_NOT_RECLAIMED
#define IS_RECLAIMABLE (sb_word_state(seen) == SB_HELD)
#else
#define IS_RECLAIMABLE sb_word_has_holder(seen)
#endif

#if LIFECYCLE && !defined(BUG_RECLAIMED_DIRTY)
#define RECLAIM_TO_DAEMON true
#else
#define RECLAIM_TO_DAEMON false
#endif

inline reclaim()
{
    if
#if QUEUES && !defined(DROP) && !defined(BUG_NO_REDELIVERY)
    :: granted & SB_MESSAGE -> sb_queue_redeliver()
#endif
    :: else ->
#ifdef DROP
        note_return(); /* counted as dropped */
#endif
        release(RECLAIM_TO_DAEMON)
    fi
}

#if LIFECYCLE
/* Whatever is parked is wiped, reset or made anew, and lent again. */
inline run_lifecycle()
{
    for (index : 0 .. SLOTS - 1) {
        STEP;
        if
        :: sb_word_state(words[index]) == SB_PARKED -> note_cleaning(); sb_slot_unpark()
        :: else
        fi;
        ok = false;
        seen = 0
    }
}
#endif

inline reclaim_slot(members)
{
    sb_load_word();
    if
    :: IS_RECLAIMABLE && members & BIT(sb_word_owner(seen)) ->
        granted = seen & ~SB_SLOW_BITS;
        seen = 0;
        reclaim()
    :: sb_word_state(seen) == SB_OFFERED -> sb_slot_dispatch_again()
    :: else -> sb_hint_repair()
    fi;
    ok = false;
    seen = 0
}

inline reclaim_members(members)
{
    reclaim_cells(members);
#if OWNERS && !defined(BUG_SEATS_NOT_VACATED)
    vacate_seats(members);
#endif
    STEP;
    count = (KILLS -> slot_high_water : SLOTS);
    do
    :: index < count -> reclaim_slot(members); index++
    :: else -> break
    od;
    index = 0;
    count = 0;
#if QUEUES
    sb_queues_repair();
#endif
    STEP;
    if
    :: wait_list ->
#ifndef BUG_NO_SCAN_AFTER_DEATH
        sb_scan_for_waiters();
#endif
#ifndef BUG_NO_WAKE_AGAIN
        sb_cells_wake_again();
#endif
        skip
    :: else
    fi;
#if LIFECYCLE
    notified = true; /* the daemon goes on to the parked slots */
#endif
    dead = dead & ~members
}

#if PARKS
inline choose_slot()
{
    do
    :: index < SLOTS - 1 -> index++
    :: break
    od
}

/* Pausing and shrinking, then undoing them. */
inline park_or_unpark()
{
    choose_slot();
    if
    :: parks_left ->
        parks_left--;
        if
        :: park(0)
        :: park(SB_RECALL)
        fi;
        recalled = recalled | (ok -> BIT(index) : 0)
    :: sb_word_state(words[index]) == SB_PARKED || words[index] & SB_RECALL ->
        recalled = recalled & ~BIT(index);
        sb_slot_unrecall();
        sb_slot_unpark()
    :: else
    fi
}
#endif

#if LIMITS
byte limits_left = LIMITS;

inline sb_bag_set_working_limit()
{
    limits_left--;
    working_limit = !working_limit;
#ifndef BUG_SILENT_LIMIT
    sb_cells_wake_multi_slot()
#endif
}
#endif

#define TASK(body) resting = resting & ~ME; body; forget_locals(); resting = resting | ME

active proctype daemon()
{
    LOCALS;
    byte reclaiming;
    bool restarted;
    atomic {
        do
        :: timeout && (dead || restarted) ->
            TASK(restarted = false; reclaiming = dead; reclaim_members(reclaiming); reclaiming = 0)
#if LIFECYCLE
        :: timeout && notified && !restarted ->
            TASK(notified = false; run_lifecycle())
#endif
#if SWEEPS
        :: timeout && sweeps_left && !restarted ->
            resting = resting & ~ME;
            sweeps_left--;
            sb_queues_repair();
            resting = resting | ME
#endif
#if LIMITS
        :: timeout && limits_left && !restarted ->
            TASK(sb_bag_set_working_limit())
#endif
#if PARKS
        :: timeout && !restarted ->
            TASK(park_or_unpark())
#endif
        :: false ->
failed:     daemon_kills_left--;
            reclaiming = 0;
#if QUEUES
            for (index : 0 .. SLOTS - 1) {
                missing[index] = 0
            }
#endif
            forget_locals();
            restarted = true
        od
    }
}
