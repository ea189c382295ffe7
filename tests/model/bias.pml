/* The members of a pool that has biased slots: slotbag-inline.h, bias.c, borrow.c and find.c. */
#define slotbag_private_word word_seen_by(own_bias)
#define slotbag_private_stands (words[own_bias.slot_index] == own_bias.biased_word)

/* `next` is the proposal, and then the outcome. */
inline sb_bias_settle()
{
    seat = sb_word_owner(own_bias.biased_word);
    sb_seat_settle();
    sb_seat_free();
    d_step {
        drain(ME);
        own_bias.biased_word = 0;
        own_bias.slot_index = 0;
        seat = 0
    }
}

inline give_up(condition)
{
    if
    :: own_bias.biased_word && (condition) ->
        from = index;
        next = slotbag_private_word;
        sb_bias_settle();
        d_step { index = from; from = 0; next = 0 }
    :: else
    fi
}

#define sb_bias_give_up() give_up(true)

/* The caller takes the STEP. Gives `ok`. */
inline slotbag_private_borrow_biased()
{
    d_step {
        index = own_bias.slot_index;
        next = sb_word_granted(slotbag_private_word, _pid);
        note_use()
    }
    store_in_seat(next);
    STEP;
    if
    :: slotbag_private_stands ->
        ok = true;
        PROMISE(recalled_slot_stays, !(recalled & BIT(index)))
    :: else -> /* borrow_revoked() */
        granted = next;
        sb_bias_settle();
        ok = next == granted;
        granted = 0
    fi;
    if
    :: ok -> note_grant(next)
    :: else
    fi;
    next = 0;
    index = 0
}

/* The caller takes the STEP. `ok` if the lease has ended. */
inline slotbag_private_return_biased()
{
    store_in_seat(sb_word_returned(granted));
    STEP;
    if
    :: slotbag_private_stands -> ok = true; note_idle()
    :: else -> /* return_revoked() */
        next = granted;
        sb_bias_settle();
        ok = next == sb_word_returned(granted);
        next = 0
    fi
}

/* As with SLOTBAG_BIAS=always. The caller takes the STEP. `ok` if the lease has ended. */
inline sb_bias_try_earn()
{
    again = own_bias.biased_word != 0;
    give_up(!slotbag_private_stands);
    STEP_IF(again);
    again = false;
    if
    :: !own_bias.biased_word -> sb_seat_take()
    :: else
    fi;
    if
    :: biased -> /* remember() */
        d_step { own_bias.biased_word = biased; own_bias.slot_index = index; biased = 0; ok = true }
        note_idle()
    :: else -> STEP; sb_slot_return_fast()
    fi
}

#define slotbag_private_is_seated \
    (own_bias.biased_word && own_bias.slot_index == index && slotbag_private_word == granted)

/* The caller takes the STEP. */
inline slotbag_private_try_return()
{
    if
    :: slotbag_private_is_seated -> slotbag_private_return_biased()
#ifdef DISCARDS
    :: slotbag_private_is_seated -> sb_bias_give_up()
#endif
    :: else -> sb_bias_try_earn()
    fi;
    if
    :: ok -> note_success(); ok = false; granted = 0
    :: else -> sb_end_lease()
    fi
}

inline claim_biased()
{
    sb_seats_find_free();
    if
    :: ok -> ok = false; sb_slot_unbias()
    :: else
    fi;
    if
    :: sb_word_state(seen) == SB_FREE -> sb_slot_claim()
    :: else -> seen = 0
    fi;
    index = 0
}

inline claim_free()
{
    claim_nearby();
#ifdef HINTS
    claim_hinted();
#endif
#ifndef BUG_BIASED_LOOKS_HELD
    if
    :: !ok -> claim_biased()
    :: else
    fi
#endif
}

/* The rest of a borrow with no timeout. Of try_now()'s two passes, one must be enough. */
inline scan_unless_claimed()
{
#ifdef TRY_NOW
    cell = SB_NONE;
    need = 1;
    do
    :: !ok ->
        sb_scan();
        if
        :: ok -> claim_all()
        :: else -> PROMISE(idle_slot_is_found, !idle[_pid]); break
        fi
    :: else -> break
    od;
    cell = 0; need = 0; idle[_pid] = 0
#else
    skip
#endif
}

/* The lease is kept in `granted` meanwhile, since another thread may end it. */
inline hold_and_return()
{
    do
    :: index < SLOTS && holder[index] != _pid -> index++
    :: else -> break
    od;
    granted = (index < SLOTS -> lease[index] : 0);
#if EXTRA_THREADS
    if
    :: granted && !shared_lease && _pid == 1 ->
        /* Stores reach memory in order, so whoever gets the lease sees the seat too. */
        d_step { drain(ME); shared_lease = granted; shared_slot = index }
        if
        :: granted = 0
        :: true /* by mistake it returns the lease as well */
        fi
    :: true
    fi;
#endif
    if
    :: granted ->
        resting = resting | ME;
        STEP;
        resting = resting & ~ME;
        give_up_lease();
        slotbag_private_try_return()
    :: else
    fi;
    index = 0
}

inline own_slots()
{
    do
    :: hold_and_return();
        resting = resting | ME;
        if
        :: rounds == ROUNDS -> break
        :: else -> rounds++
        fi;
        if
        :: own_bias.biased_word && sb_word_state(slotbag_private_word) == SB_FREE ->
            STEP;
            resting = resting & ~ME;
            slotbag_private_borrow_biased()
        :: else
        fi;
        if
        :: !ok -> claim_free()
        :: else
        fi;
#if defined(TRY_NOW) && OWNERS > 1 /* in other searches the non-waiters scan */
        give_up(!ok);
        scan_unless_claimed();
#else
        idle[_pid] = 0;
#endif
        ok = false
    od;
    if
#ifdef ENDS
    :: own_bias.biased_word -> /* end_thread() */
        STEP;
        resting = resting & ~ME;
        sb_bias_give_up()
#endif
    :: else -> STEP_IF(MAY_FAIL) /* it may yet die beside its idle slot */
    fi
}

active [OWNERS] proctype owning()
{
    byte rounds;
    MEMBER(own_slots())
}

#if EXTRA_THREADS
inline return_owners_lease()
{
    STEP_WHEN(shared_lease);
    d_step { resting = resting & ~ME; granted = shared_lease; index = shared_slot }
    give_up_lease();
    slotbag_return()
}

active [EXTRA_THREADS] proctype sharing()
{
    MEMBER(return_owners_lease())
}
#endif

#if NONWAITERS
active [NONWAITERS] proctype nonwaiter()
{
    MEMBER(claim_free(); scan_unless_claimed(); ok = false; return_all())
}
#endif

#if READERS
/* Whoever told the reader how the slot stands has made its own stores visible. */
inline read_first_slot()
{
    STEP;
    d_step { drain(EVERYONE); granted = lease[0]; idle[_pid] = idle_slots }
    sb_load_word();
    PROMISE(read_truly, (!(idle[_pid] & 1) || sb_word_state(seen) == SB_FREE) &&
                        (!granted || lease[0] != granted || (seen & ~SB_SLOW_BITS) == granted));
    idle[_pid] = 0
}

active [READERS] proctype reader()
{
    MEMBER(read_first_slot())
}
#endif
