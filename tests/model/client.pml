/* The members: borrow.c and acquire.c. */

inline end_lease()
{
    d_step {
        granted = lease[index];
        lease[index] = 0;
        holder[index] = 0
    }
}

/* Returns whatever the member holds. It may keep each slot for as long as it likes. */
inline slotbag_return()
{
    index = 0;
    do
    :: index < SLOTS && holder[index] == _pid ->
        resting = resting | ME;
        STEP;
        resting = resting & ~ME;
        end_lease();
        sb_slot_return_fast();
        if
        :: !ok -> sb_slot_release()
        :: else -> ok = false; granted = 0
        fi
    :: index < SLOTS && holder[index] != _pid -> index++
    :: else -> break
    od;
    index = 0
}

inline claim_nearby()
{
    STEP;
    resting = resting & ~ME;
    do /* any slot may be the recent one */
    :: index < SLOTS - 1 -> index++
    :: break
    od;
    seen = words[index];
    if
    :: sb_word_state(seen) == SB_FREE -> sb_slot_claim()
    :: else -> seen = 0
    fi;
    index = 0
}

inline claim_hinted()
{
    do
    :: ok -> break
    :: else ->
        sb_hint_find();
        if
        :: ok -> ok = false; sb_slot_claim()
        :: else -> break
        fi
    od
}

inline claim_all()
{
    do
    :: ok && count < need -> ok = false; sb_claim_next(); count++
    :: else -> break
    od;
    count = 0;
    from = 0;
#if GATHERERS
    do
    :: !ok && index < SLOTS && holder[index] == _pid ->
        rolled_back = WAITERS > 0;
        end_lease();
        sb_slot_release()
    :: !ok && index < SLOTS && holder[index] != _pid -> index++
    :: else -> break
    od;
#endif
    index = 0
}

/* One pass: whether to make another is decided without writing anything. */
inline try_now()
{
    resting = resting & ~ME;
    cell = SB_NONE;
    sb_look();
    claim_all()
}

inline wait_in_line()
{
    do
    :: sb_wait_look();
        if
        :: ok ->
            claim_all();
            if
            :: ok -> break
            :: else
            fi
        :: !ok -> sb_wait_sleep()
#ifdef TIMEOUTS
        :: !ok -> break /* also covers being cancelled or interrupted in the sleep */
#endif
        fi
    od
}

inline sb_acquire()
{
#ifdef TRY_NOW
    if
    :: need > 1 -> try_now()
    :: else
    fi;
#endif
    if
    :: !ok -> sb_cell_enter(); wait_in_line(); sb_leave()
    :: else -> ok = false
    fi;
    need = 0
}

/* A stopped member keeps its leases. A dead one's are the daemon's to find. */
inline fail()
{
    faults_left--;
    d_step {
        asleep = asleep & ~ME;
        recheck_due = recheck_due & ~ME;
        unanswered[_pid] = 0;
#if STOPS
        stopped = stopped | ME;
        restart_rechecks();
#else
        dead = dead | ME;
        for (i : 0 .. SLOTS - 1) {
            lease[i] = (holder[i] == _pid -> 0 : lease[i]);
            holder[i] = (holder[i] == _pid -> 0 : holder[i])
        }
#endif
        skip
    }
}

/* A member rests until its first step. It ends by blocking, since exiting would cost a state. */
#define MEMBER(life) \
    LOCALS; \
    atomic { \
        resting; /* the scene is set */ \
        life; \
        if :: true :: false -> failed: fail() fi; \
        resting = resting | ME; \
        forget_locals(); \
        false \
    }

#if HOLDERS
active [HOLDERS] proctype holding()
{
    MEMBER(slotbag_return())
}
#endif

/* A borrow that finds nothing by the recent slot or the hints can be left to the runners. */
active [CELLS] proctype waiting()
{
    MEMBER(need = (_pid > HOLDERS + WAITERS -> 2 : 1); sb_acquire(); slotbag_return())
}

#if RUNNERS
inline run_rounds()
{
    do
    :: rounds < ROUNDS ->
        resting = resting | ME;
        claim_nearby();
#ifdef HINTS
        claim_hinted();
#endif
        ok = false;
        slotbag_return();
        rounds++
    :: else -> break
    od
}

active [RUNNERS] proctype running()
{
    byte rounds;
    MEMBER(run_rounds())
}
#endif
