/* The members: borrow.c, acquire.c, ending.c and messages.c. */

inline end_lease()
{
    d_step {
        granted = lease[index];
        lease[index] = 0;
        holder[index] = 0
    }
}

/* Whichever of its threads first begins to return `granted`, the member stops using the slot. */
inline give_up_lease()
{
    d_step {
        holder[index] = (lease[index] == granted -> 0 : holder[index]);
        lease[index] = (holder[index] -> lease[index] : 0)
    }
}

#ifdef RESET
#define TO_DAEMON true
#else
#define TO_DAEMON false
#endif

inline release_returned()
{
#if defined(TURNS) && !defined(RESET)
    if
    :: true -> /* sb_turn_return() */
        if
        :: !turn_is_over -> again = true
#ifdef OVERTAKES
        :: true -> turn_is_over = true
#endif
        fi;
        sb_slot_release_quietly()
    :: true
    fi;
    if
    :: ok -> ok = false; granted = 0
    :: else -> release(false)
    fi
#else
    release(TO_DAEMON)
#endif
}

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
        release_returned();
#if defined(RESET) && !defined(BUG_SILENT_PARK)
        STEP;
        notified = true
#endif
    :: else -> granted = 0
    fi
#else
    release_returned()
#endif
}

/* The caller takes the STEP. */
inline slotbag_return()
{
    note_return();
    sb_slot_return_fast();
    if
    :: !ok -> sb_end_lease()
    :: else -> note_success(); ok = false; granted = 0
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
#if OWNERS && defined(TRY_NOW)
    idle[_pid] = idle_slots;
#endif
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
#ifdef TURNS
        watching = watching & ~ME;
        unscanned = unscanned & ~ME;
        watcher_read[_pid] = 0;
#endif
#if OWNERS
        drain(ME);
        idle[_pid] = 0;
#endif
#if STOPS
        stopped = stopped | ME;
        restart_rechecks();
#else
        dead = dead | ME;
#if OWNERS
        if
        :: IS_OWNER -> own_bias.biased_word = 0; own_bias.slot_index = 0
        :: else
        fi;
#endif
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
