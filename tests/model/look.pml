/* The seeker is the locals `cell`, `need` and `from`. `rechecked` stands for passing suspects. */
#define is_gatherer (need > 1 && cell != SB_NONE)
#define is_available(word) \
    (sb_word_state(word) == SB_FREE -> !is_gatherer : sb_word_is(word, SB_OFFERED, cell))

#ifdef BUG_GATHERERS_KEEP_OFFERS
#define outranks(c) false
#else
#define outranks(c) (cell != SB_NONE && cells[c].gathers && cells[cell].ticket < cells[c].ticket)
#endif

inline stall_suspects()
{
    do
    :: suspects ->
#ifndef BUG_NO_STALL
        sb_cell_stall(FIRST(suspects));
#endif
        suspects = suspects & (suspects - 1)
    :: else -> break
    od;
    unanswered[_pid] = 0
}

inline suspect(c)
{
    STEP;
    if
    :: sb_cell_is_responsive(c) && !(suspects & BIT(c)) ->
        sb_cell_wake(c);
        found = 0;
        STEP;
        suspects = suspects | BIT(c);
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
    :: sb_word_state(seen) == SB_FREE && (need == 0 || is_gatherer) ->
        ok = true
    :: sb_word_state(seen) == SB_FREE && need > 0 && !is_gatherer ->
        sb_next_in_line(cell);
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
    :: needs_dispatch();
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
        :: sb_word_state(seen) != SB_HELD || seen & SB_WANTED -> break
        :: else -> sb_slot_want()
        fi
    od
}

/* `ok` if enough slots can be claimed. */
inline sb_look()
{
#if RECHECKS || EARLY_RECHECKS
    if
    :: rechecked -> stall_suspects()
    :: else
    fi;
#endif
    do
    :: index < SLOTS && (need == 0 || count < need) ->
        visit();
        if
        :: is_available(seen) && need ->
            from = (count == 0 -> index : from);
            count++
#if RECHECKS || EARLY_RECHECKS
        :: rechecked && sb_word_state(seen) == SB_OFFERED && !is_available(seen) ->
            suspect(sb_word_owner(seen))
#endif
        :: else
        fi;
        seen = 0;
        index++
    :: else -> break
    od;
    ok = need && count == need;
    d_step { from = (ok -> from : 0); count = 0; index = 0; rechecked = false }
}

inline sb_claim_next()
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
            words[index] = words[index] | SB_WANTED
        :: else
        fi
#endif
    :: else -> break
    od;
    index = 0
}

inline sb_patrol()
{
    cell = SB_NONE;
    need = 0;
    sb_look()
}

/* `ok` says whether it was served. */
inline sb_leave()
{
    note_leaving();
    suspects = 0;
    sb_cell_vacate(cell);
    cell = SB_NONE;
#ifndef BUG_NO_PATROL_ON_LEAVING
    STEP_IF(ok && need == 1);
    if
    :: !ok || need > 1 || queued -> ok = false; sb_patrol()
    :: else
    fi;
#endif
    ok = false
}
