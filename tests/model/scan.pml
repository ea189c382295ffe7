/* The scanner is the locals `cell`, `need`, `queue` and `from`. `rechecked` makes it a recheck. */
#define is_multi_slot (need > 1 && cell != SB_NONE)
#define is_available(word) \
    (sb_word_state(word) == SB_FREE -> !is_multi_slot : sb_word_is(word, SB_OFFERED, cell))

#ifdef BUG_MULTI_WAITERS_KEEP_OFFERS
#define outranks(c) false
#else
#define outranks(c) (cell != SB_NONE && cells[c].multi_slot && cells[cell].ticket < cells[c].ticket)
#endif

inline stall_unanswered()
{
    do
    :: listed ->
#ifndef BUG_NO_STALL
        sb_cell_stall(FIRST(listed));
#endif
        listed = listed & (listed - 1)
    :: else -> break
    od;
    unanswered[_pid] = 0
}

inline wake_and_list(c, condition)
{
    STEP;
    if
    :: condition && !(listed & BIT(c)) ->
        sb_cell_wake(c);
        found = 0;
        STEP;
        listed = listed | BIT(c);
        unanswered[_pid] = unanswered[_pid] | (cells[c].signal == SB_WOKEN -> BIT(c) : 0)
    :: else
    fi
}

inline needs_dispatch()
{
    if
    :: sb_word_state(seen) == SB_OFFERED && sb_word_owner(seen) != cell ->
        STEP; /* is_void_offer() */
        ok = !sb_cell_is_responsive(sb_word_owner(seen)) || outranks(sb_word_owner(seen))
    :: sb_word_state(seen) == SB_FREE && (need == 0 || is_multi_slot) ->
        ok = true
    :: sb_word_state(seen) == SB_FREE && need > 0 && !is_multi_slot ->
        whose_turn(0, cell);
        ok = overdue && turn != cell;
        turn = 0;
        overdue = false
    :: else
    fi
}

/* Gives `seen`. */
inline visit()
{
    STEP;
    seen = words[index];
    do
#if OWNERS
    :: revoking && is_biased(seen) -> sb_slot_unbias()
#endif
    :: else ->
        needs_dispatch();
        if
        :: ok ->
            ok = false;
            sb_slot_dispatch(cell);
            STEP_IF(ok); /* after a miss the load's value is not used */
            seen = (ok -> words[index] : SB_HELD);
            ok = false
        :: else
        fi;
        if
        :: !sb_word_has_holder(seen) || seen & SB_WANTED -> break
        :: else -> sb_slot_want()
        fi
    od
}

#if QUEUES
inline scan_queue()
{
    sb_queue_backlog();
    if
    :: count ->
        whose_turn(queue, cell);
        d_step {
            again = count == 1 && overdue && turn != cell; /* it is another's */
            from = (again -> turn : 0);
            count = 0; turn = 0; overdue = false
        }
        if
        :: !need -> sb_cells_wake_receiver()
        :: else
        fi;
        if
#if RECHECKS || EARLY_RECHECKS
        :: again && rechecked -> wake_and_list(from, true)
#endif
        :: again && !rechecked -> sb_cell_wake(from); found = 0
        :: else -> ok = need
        fi;
        again = false;
        from = 0
    :: else
    fi
}
#endif

inline scan_slots()
{
    do
    :: index < SLOTS && (need == 0 || count < need) ->
        visit();
#if OWNERS && !defined(BUG_SCAN_PASSES_BIASED) && !defined(BUG_BIASED_LOOKS_HELD)
        passed_over = passed_over || !revoking && is_biased(seen);
#endif
        if
        :: is_available(seen) && need ->
            from = (count == 0 -> index : from);
            count++
#if RECHECKS || EARLY_RECHECKS
        :: rechecked && sb_word_state(seen) == SB_OFFERED && !is_available(seen) ->
            wake_and_list(sb_word_owner(seen), sb_cell_is_responsive(sb_word_owner(seen)))
#endif
        :: else
        fi;
        seen = 0;
        index++
    :: else -> break
    od;
    ok = need && count == need;
    d_step { from = (ok -> from : 0); count = 0; index = 0 }
}

inline scan_words()
{
#if LIMITS
    STEP_IF(is_multi_slot);
    if
    :: is_multi_slot && !can_be_met(cell) ->
        own_cell = cell; cell = SB_NONE; need = 0; for_others = true
    :: else
    fi;
#endif
#if OWNERS
    do
    :: scan_slots();
        if
        :: !ok && passed_over -> passed_over = false; sb_seats_revoke_all(); revoking = true
        :: else -> break
        fi
    od;
    passed_over = false;
    revoking = false;
#else
    scan_slots();
#endif
#if LIMITS
    if
    :: for_others -> cell = own_cell; own_cell = 0; need = 2; for_others = false
    :: else
    fi
#endif
}

/* `ok` if enough slots can be claimed. */
inline sb_scan()
{
#if RECHECKS || EARLY_RECHECKS
    if
    :: rechecked ->
        stall_unanswered();
#ifdef TURNS
        if
        :: !queue -> sb_cells_wake_watcher()
        :: else
        fi
#endif
    :: else
    fi;
#endif
    if
#if QUEUES
    :: queue -> scan_queue()
#endif
    :: !queue -> scan_words()
    fi;
    rechecked = false
}

inline claim_next_word()
{
    do
    :: from < SLOTS && !ok ->
        index = from;
        from++;
        STEP;
        seen = words[index];
        if
        :: is_available(seen) -> sb_slot_claim()
        :: else -> seen = 0
        fi;
#ifndef BUG_NO_WANT_AFTER_MISS
        if
        :: !ok && cell != SB_NONE ->
            STEP; /* sb_slot_want(), whose result is not used */
            set_wanted()
        :: else
        fi
#endif
    :: else -> break
    od;
    index = 0
}

inline sb_claim_next()
{
    if
#if QUEUES
    :: queue -> sb_queue_claim()
#endif
    :: !queue -> claim_next_word()
    fi
}

inline scan_for_others()
{
    cell = SB_NONE;
    need = 0;
    sb_scan()
}

inline sb_scan_for_waiters()
{
    for (queue : 0 .. QUEUES) {
        scan_for_others()
    }
    queue = 0
}

/* `ok` says whether it was served. */
inline sb_leave()
{
    note_leaving();
    listed = 0;
    sb_cell_leave_list(cell);
    own_cell = cell;
    cell = SB_NONE;
#ifndef BUG_NO_SCAN_ON_LEAVING
    STEP_IF(ok && need == 1);
    if
    :: !ok || need > 1 || wait_list -> ok = false; scan_for_others()
    :: else
    fi;
#endif
    sb_cell_free(own_cell);
    own_cell = 0;
    ok = false
}
