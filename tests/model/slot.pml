/* Each of these works on slot `index`, whose word the caller last saw as `seen`. */

/* The caller takes the STEP. The load and the CAS are retried until they agree, so act as one. */
inline sb_slot_move(before, after)
{
    d_step {
        ok = (words[index] & ~SB_SLOW_BITS) == (before);
        words[index] = (ok -> (after) | words[index] & SB_SLOW_BITS : words[index])
    }
}

inline change_word()
{
    STEP;
    compare_exchange(seen, next);
    if
    :: !ok && words[index] == (seen | SB_WANTED) ->
        STEP;
        compare_exchange(seen | SB_WANTED, next)
    :: else
    fi
}

#define WANTED_AFTER_CLAIM (sb_word_state(seen) == SB_OFFERED -> SB_WANTED : seen & SB_WANTED)

/* sb_slot_claim_fast() is the case of a free word with no flags, below slot_high_water. */
inline sb_slot_claim()
{
    sb_raise_slot_high_water();
    STEP;
#if defined(BUG_OWNER_AFTER_CAS)
    compare_exchange(seen, sb_word_granted(seen, 0) | WANTED_AFTER_CLAIM);
    STEP_IF(ok);
    words[index] = words[index] | (ok -> _pid << SB_OWNER_SHIFT : 0);
#elif defined(BUG_CLAIM_BY_STORE)
    compare_exchange(words[index], sb_word_granted(seen, _pid) | WANTED_AFTER_CLAIM);
#else
    compare_exchange(seen, sb_word_granted(seen, _pid) | WANTED_AFTER_CLAIM);
#endif
    if
    :: ok -> note_borrow()
    :: else
    fi;
    seen = 0
}

/* The caller takes the STEP. */
inline sb_slot_return_fast()
{
    compare_exchange(granted, sb_word_returned(granted))
}

/* Whether the wait list must be read again once the word has changed. */
#if defined(BUG_NO_SECOND_READ)
#define READS_AGAIN false
#elif defined(BUG_NO_READ_AFTER_OFFER)
#define READS_AGAIN (!overdue)
#else
#define READS_AGAIN (!overdue || cells[turn].multi_slot)
#endif

#if LIFECYCLE && !defined(BUG_RULES_UNWANTED)
#define WANTED_BY_RULES SB_WANTED
#else
#define WANTED_BY_RULES 0
#endif

inline sb_slot_dispatch(self)
{
    do
    :: whose_turn(0, self);
        next = (overdue -> sb_word_moved(seen, SB_OFFERED, turn) : sb_word_moved(seen, SB_FREE, 0));
        if
        :: next != (seen & ~SB_WANTED) ->
            if
            :: overdue -> sb_raise_slot_high_water()
            :: else
            fi;
            next = next | WANTED_BY_RULES;
            change_word();
            if
            :: !ok && !retried -> break
            :: !ok && retried ->
#ifdef BUG_NO_WAKE_AFTER_LOST_CAS
                turn = SB_NONE;
#endif
                seen = 0 /* another has the slot, but WANTED is gone: someone must scan */
            :: ok ->
                seen = next;
                again = READS_AGAIN;
                if
                :: !overdue -> next = 0; sb_hint_set()
                :: else
                fi
            fi
        :: else
        fi;
        next = 0;
        ok = false;
        retried = true;
        if
        :: again -> again = false
        :: !again && (turn == SB_NONE || (turn == self && seen)) -> break
        :: else ->
            sb_cell_wake(turn);
            STEP_IF(RECEIVERS && seen); /* the cell may have gone to a receiver */
            if
            :: !seen ||
               (found == SB_ARMED || (found == SB_WOKEN && overdue)) && !cells[turn].queue -> break
            :: else -> found = 0
            fi
        fi
    od;
    ok = retried;
    d_step { retried = false; seen = 0; next = 0; turn = 0; overdue = false; found = 0 }
}

#if PARKS && !defined(BUG_RECALL_IGNORED)
#define IS_RECALLED (seen & SB_RECALL)
#else
#define IS_RECALLED false
#endif

/* sb_slot_release() and sb_slot_release_to_daemon(). */
inline release(to_daemon)
{
    do
    :: load_for_lease();
        if
        :: (seen & ~SB_SLOW_BITS) != granted -> break
#if PARKS || LIFECYCLE
        :: (seen & ~SB_SLOW_BITS) == granted && (to_daemon || IS_RECALLED) ->
            next = sb_word_moved(seen, SB_PARKED, 0);
            change_word();
            seen = 0;
            next = 0
#endif
        :: else -> sb_slot_dispatch(SB_NONE)
        fi;
        if
        :: ok -> note_success(); break
        :: else
        fi
    od;
    ok = false;
    seen = 0;
    granted = 0
}

#ifdef BUG_ENDLESS_TURN
#define HAS_TURN true
#else
#define HAS_TURN again
#endif

#ifdef TURNS
/* `again` says that the caller has a turn. `ok` if the lease has ended. */
inline sb_slot_release_quietly()
{
    STEP;
    if
    :: words[index] == (granted | SB_WANTED) -> sb_cells_are_watched()
    :: else
    fi;
    if
    :: ok ->
        ok = false;
        whose_turn(0, SB_NONE);
        ok = turn != SB_NONE && !cells[turn].multi_slot && (!overdue || HAS_TURN)
    :: else
    fi;
    d_step { turn = 0; overdue = false; again = false }
    if
    :: ok -> STEP; compare_exchange(granted | SB_WANTED, sb_word_returned(granted) | SB_WANTED)
    :: else
    fi;
    if
    :: ok ->
        note_success();
        unscanned = watching;
        sb_hint_set();
#ifndef BUG_NO_SECOND_LOOK
        ok = false;
        sb_cells_are_watched();
#endif
        if
        :: !ok -> seen = sb_word_returned(granted) | SB_WANTED; sb_slot_dispatch(SB_NONE); ok = true
        :: else
        fi
    :: else
    fi
}
#endif

/* sb_slot_park() and sb_slot_recall(). `ok` if the slot will not be lent again. */
inline park(if_held)
{
    do
    :: do
        :: sb_slot_unbias();
            if
            :: !is_biased(seen) -> break
            :: else
            fi
        od;
        next = (sb_word_is_out(seen) -> seen | if_held : sb_word_moved(seen, SB_PARKED, 0));
        if
        :: sb_word_state(seen) == SB_PARKED || next == seen -> break
        :: else
        fi;
        STEP;
        compare_exchange(seen, next);
        if
        :: ok -> break
        :: else -> next = 0; sb_slot_want(); seen = 0
        fi
    od;
    ok = sb_word_state(next) == SB_PARKED || next & SB_RECALL;
    seen = 0;
    next = 0
}

inline sb_slot_unrecall()
{
    STEP;
    words[index] = words[index] & ~SB_RECALL
}

inline sb_slot_unpark()
{
    STEP;
    seen = words[index];
    if
    :: sb_word_state(seen) == SB_PARKED -> sb_slot_dispatch(SB_NONE)
    :: else
    fi
}
