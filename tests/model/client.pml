/* The members: borrow.c, acquire.c, ending.c and messages.c. */

inline end_lease()
{
    d_step {
        granted = lease[index];
        lease[index] = 0;
        holder[index] = 0
    }
}

#ifdef RESET
#define TO_DAEMON true
#else
#define TO_DAEMON false
#endif

inline sb_end_lease()
{
#if LIFECYCLE
    STEP;
#ifdef BUG_WIPE_WHILE_HELD
    ok = (words[index] & ~SB_SLOW_BITS) == granted;
#else
    seen = sb_word_moved(granted, SB_LEAVING, sb_word_owner(granted));
    sb_slot_move(granted, seen);
    granted = seen;
    seen = 0;
#endif
    if
    :: ok ->
        ok = false;
#ifdef WIPE
        STEP;
        note_cleaning();
#endif
        release(TO_DAEMON);
#if defined(RESET) && !defined(BUG_SILENT_PARK)
        STEP;
        notified = true
#endif
    :: else -> granted = 0
    fi
#else
    release(false)
#endif
}

/* The caller takes the STEP. */
inline slotbag_return()
{
    note_return();
    sb_slot_return_fast();
    if
    :: !ok -> sb_end_lease()
    :: else -> ok = false; granted = 0
    fi
}

/* Returns what the member holds, or sends it to `queue`. It may keep each as long as it likes. */
inline return_all()
{
    index = 0;
    do
    :: index < SLOTS && holder[index] == _pid ->
        resting = resting | ME;
        STEP;
        resting = resting & ~ME;
        end_lease();
        if
#if QUEUES
        :: queue -> sb_queue_send()
#endif
        :: !queue -> slotbag_return()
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
#if MULTI_WAITERS
    do
    :: !ok && index < SLOTS && holder[index] == _pid ->
        rolled_back = WAITERS > 0;
        end_lease();
        release(false)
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
    if
    :: sb_scan()
    :: queue -> ok = true /* claim_unopposed(), which may have seen no waiter long ago */
    fi;
    claim_all()
}

inline wait_on_list()
{
    do
    :: sb_wait_scan();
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
    :: need > 1 || queue -> try_now()
    :: else
    fi;
#endif
    if
    :: !ok -> sb_cell_enter(); wait_on_list(); sb_leave()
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
#define MEMBER(body) \
    LOCALS; \
    atomic { \
        resting; /* the observer has set up */ \
        body; \
        if :: true :: false -> failed: fail() fi; \
        resting = resting | ME; \
        forget_locals(); \
        false \
    }

#ifdef SEND
#define HOLDERS_QUEUE 1
#else
#define HOLDERS_QUEUE 0
#endif

/* The first holder's first lease, which each of its threads takes for its own. */
inline return_shared_lease()
{
    STEP;
    d_step {
        resting = resting & ~ME;
        granted = sb_word_granted(0, 1);
        lease[0] = (holder[0] == 1 -> 0 : lease[0]);
        holder[0] = (holder[0] == 1 -> 0 : holder[0])
    }
    slotbag_return()
}

#if EXTRA_THREADS
active [1 + EXTRA_THREADS] proctype sharing()
{
    MEMBER(return_shared_lease())
}
#elif HOLDERS
active [HOLDERS] proctype holding()
{
    MEMBER(queue = HOLDERS_QUEUE; return_all())
}
#endif

#define POSITION (_pid - HOLDERS - EXTRA_THREADS) /* among those who wait, from 1 */
#define FIRST_RECEIVER (WAITERS + MULTI_WAITERS + 1)

inline wait_and_return()
{
    need = (POSITION > WAITERS && POSITION < FIRST_RECEIVER -> 2 : 1);
    queue = (POSITION < FIRST_RECEIVER -> 0 : (POSITION == FIRST_RECEIVER -> 1 : QUEUES));
    sb_acquire();
    queue = (queue && queue < QUEUES -> queue + 1 : 0);
    return_all()
}

/* A borrow that finds nothing by the recent slot or the hints can be left to the non-waiters. */
active [CELLS] proctype waiter()
{
    MEMBER(wait_and_return())
}

#if NONWAITERS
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
        return_all();
        rounds++
    :: else -> break
    od
}

active [NONWAITERS] proctype nonwaiter()
{
    byte rounds;
    MEMBER(run_rounds())
}
#endif
