/* These work on slot `index`, on `seat`, or on the bias whose word is `biased`. */
#define is_biased(word) (sb_word_state(word) == SB_BIASED)

#if !OWNERS
#define sb_load_word() STEP; seen = words[index]
#define sb_slot_unbias() sb_load_word()
#define load_for_lease() sb_load_word()
#else

/* Gives `seen`. */
inline sb_load_word()
{
    STEP;
    seen = words[index];
    do
    :: is_biased(seen) ->
        biased = seen & ~SB_WANTED;
        seen = 0;
        STEP;
        load_seat_word(sb_word_owner(biased));
        STEP;
        next = (sb_seat_of(biased).outcome == biased -> next : sb_seat_of(biased).outcome);
        STEP;
#ifdef BUG_SEAT_READ_ONCE
        seen = next;
#else
        seen = ((words[index] & ~SB_WANTED) == biased -> next : words[index]);
#endif
        next = 0;
        biased = 0
    :: else -> break
    od;
    skip /* a break may not lead into a d_step */
}

/* Gives `ok`, and with it `slot`. */
inline slot_biased_by(slot)
{
    STEP_IF(SLOTS > 1 && biased);
    slot = sb_seat_of(biased).seat_slot;
    STEP_IF(biased);
    ok = biased && (words[slot] & ~SB_WANTED) == biased
}

/* The load and the CAS act as one: a CAS that fails is as a load that finds the seat taken. */
inline claim_seat()
{
    do
    :: seat < SEATS && !ok ->
        STEP_IF(seat_high_water <= seat);
        seat_high_water = (seat_high_water <= seat -> seat + 1 : seat_high_water);
        STEP;
        d_step {
            ok = !seats[seat].member;
            seats[seat].member = (ok -> _pid : seats[seat].member);
            seat = seat + !ok
        }
    :: else -> break
    od
}

inline sb_seat_free()
{
    STEP;
    seats[seat].member = 0
}

#ifdef BUG_NO_SERIAL
#define NEXT_SERIAL 0
#else
#define NEXT_SERIAL (seats[seat].latest + SB_GENERATION_ONE)
#endif

/* Ends the lease `granted`. Gives `biased`, or 0. */
inline sb_seat_take()
{
    if /* the caller takes the STEP */
    :: words[index] == granted -> claim_seat()
    :: else
    fi;
    if
    :: ok ->
        STEP;
        biased = sb_word_moved(NEXT_SERIAL, SB_BIASED, seat);
        seats[seat].latest = biased;
        STEP_IF(seats[seat].seat_slot != index);
        seats[seat].seat_slot = index;
        STEP;
        seats[seat].seat_word = sb_word_returned(granted);
        STEP;
        seats[seat].outcome = biased;
        STEP;
        compare_exchange(granted, biased);
        if
        :: !ok -> biased = 0; sb_seat_free()
        :: else -> ok = false
        fi
    :: else
    fi;
    seat = 0
}

#ifdef BUG_NO_CAS_ON_OUTCOME
#define IS_UNSETTLED true
#else
#define IS_UNSETTLED (sb_seat_of(biased).outcome == biased)
#endif

/* `next` is the proposal, and then the outcome. */
inline settle()
{
    STEP;
    d_step {
        next = (IS_UNSETTLED -> next : sb_seat_of(biased).outcome);
        sb_seat_of(biased).outcome = next
    }
    STEP;
    compare_exchange(biased | SB_WANTED, next | SB_WANTED);
#ifdef HINTS
    if
    :: ok && sb_word_state(next) == SB_FREE -> sb_hint_set()
    :: else
    fi
#endif
}

/* As settle(). Only its owner changes a seat's `latest` and slot, so reading them is no step. */
inline sb_seat_settle()
{
    STEP;
    biased = seats[seat].latest;
    index = seats[seat].seat_slot;
    if
    :: biased && (words[index] & ~SB_WANTED) == biased ->
        STEP;
        set_wanted(); /* sb_slot_want(), whose result is not used */
        settle()
    :: else -> STEP; next = seats[seat].outcome
    fi;
    ok = false;
    biased = 0
}

/* Gives `ok`, and with it `index`. Its second look only decides which of two it prefers. */
inline sb_seats_find_free()
{
    STEP;
    count = seat_high_water;
    do
    :: seat < count && !ok ->
        STEP;
        biased = seats[seat].latest;
        slot_biased_by(index);
        biased = 0;
        if
        :: ok -> sb_load_word()
        :: else
        fi;
        d_step {
            ok = sb_word_state(seen) == SB_FREE;
            index = (ok -> index : 0);
            seen = 0;
            seat++
        }
    :: seat < count - 1 && ok -> ok = false; index = 0
    :: seat == count || ok -> break
    od;
    seat = 0;
    count = 0
}

/* The caller takes the STEP. */
inline barrier()
{
#ifdef BUG_NO_BARRIER
    skip
#else
    d_step { drain(EVERYONE) }
#endif
}

inline settle_after_barrier()
{
    STEP;
    load_seat_word(sb_word_owner(biased));
    settle();
#ifdef BUG_REVOKER_FREES_SEAT
    STEP_IF(ok);
    sb_seat_of(biased).member = (ok -> 0 : sb_seat_of(biased).member);
#endif
    d_step { ok = false; next = 0; biased = 0 }
}

inline sb_seats_revoke_all()
{
    STEP;
    count = seat_high_water;
    do
    :: seat < count ->
        STEP;
        biased = seats[seat].latest;
        slot_biased_by(index);
        if
        :: ok -> ok = false; sb_slot_want()
        :: else
        fi;
        d_step {
            wanted[seat] = (seen == (biased | SB_WANTED) -> biased : 0);
            again = again || wanted[seat];
            seen = 0; biased = 0; index = 0;
            seat++
        }
    :: else -> break
    od;
    seat = 0;
    count = 0;
    if
    :: again -> again = false; STEP; barrier()
    :: else
    fi;
    do
    :: seat < SEATS ->
        biased = wanted[seat];
        wanted[seat] = 0;
        slot_biased_by(index);
        if
        :: ok -> ok = false; settle_after_barrier()
        :: else -> biased = 0
        fi;
        index = 0;
        seat++
    :: else -> break
    od;
    seat = 0
}

/* Gives `seen`. */
inline sb_slot_unbias()
{
    seen = 0;
    STEP;
    seen = words[index];
    if
    :: is_biased(seen) ->
        biased = seen & ~SB_WANTED;
        seen = 0;
        slot_biased_by(found);
        d_step { ok = ok && found == index; found = 0; biased = 0 }
        if
        :: ok -> ok = false; sb_slot_want()
        :: else
        fi;
        if
        :: is_biased(seen) && seen & SB_WANTED ->
            STEP;
            if
            :: words[index] != seen -> seen = 0 /* the owner settled during the pauses */
            :: true -> biased = seen & ~SB_WANTED; seen = 0; barrier(); settle_after_barrier()
            fi
        :: else
        fi;
        STEP_IF(!seen);
        seen = (seen -> seen : words[index])
    :: else
    fi
}

/* Gives `seen`. */
inline load_for_lease()
{
    STEP;
    seen = words[index];
    if
    :: is_biased(seen) ->
        seen = 0;
        sb_load_word();
        if
        :: (seen & ~SB_SLOW_BITS) == granted -> sb_slot_unbias()
        :: else -> seen = SB_BIASED
        fi
    :: else
    fi
}
#endif
