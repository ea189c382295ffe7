/*
 * Fan-out (shm/fan_out.h), for Spin: one buffer, its references, some workers and the daemon. It
 * stands apart from model.pml, which has the rings and the wake-ups; here a queued word is simply
 * found.
 *
 * Any worker may borrow the buffer and send it to queues 0 and 1, or receive from any queue. What
 * comes from queue 1 is sent on to 2 and 3, and what comes from 3 to 4 and 5. A dead worker is
 * replaced once it is reclaimed.
 *
 *   WORKERS           how many take part
 *   REFERENCES        with three, the second fan-out may find too few, and must roll back
 *   ROUNDS            how often the buffer is borrowed
 *   KILLS             of workers; and DAEMON_KILLS
 *   STOPS             for good: a stop that ends is only a slow step, which every search covers
 *   SWEEPS            at any moment, besides the one that follows each kill or stop
 *   RELAYS            how many times a reference is sent on: 0, 1 or 2
 */
#include "word.pml"

#define BIT(n) (1 << (n))
#define ME BIT(_pid)
#define BUFFER 0
#define WORDS (1 + REFERENCES)
#define FANNED_OUT 7
#define generation_of(word) ((word) / SB_GENERATION_ONE)
#define is_unused(word) (sb_word_state(word) == SB_PARKED)
#define is_fanned_out(word) sb_word_is(word, SB_QUEUED, FANNED_OUT)
#define is_waiting(word) (sb_word_state(word) == SB_QUEUED && !is_fanned_out(word))
#define is_new_reference(word) (sb_word_state(word) == SB_LEAVING && !((word) & SB_MESSAGE))
#define parent_field(own, index, word) \
    (generation_of(own) << 8 | generation_of(word) << 3 | (index))
#define parent_index(field) ((field) & 7)

short words[WORDS];
short parents[WORDS];
byte queue_of[WORDS]; /* the message header */

byte rounds_left = ROUNDS, faults_left = KILLS + STOPS;
byte daemon_kills_left = DAEMON_KILLS, sweeps_left = SWEEPS;
byte busy, dead, stopped; /* masks of processes */
bool must_sweep;

/* What really happened, which only the promises read. */
byte due;       /* the queues to which a send has committed, and which have not finished with it */
byte delivered; /* those of them that have had their reference queued */
bool lent;

hidden byte i, excused, in_use;
#define PROMISE(name, holds) name = (holds); assert(name)
hidden byte all_or_none, exactly_once, freed_when_unread, freed_once, buffer_comes_back,
    reference_comes_back;

/* As in step.pml: each process is one atomic block, which only a STEP interrupts. */
#define IS_DAEMON (_pid == WORKERS)
#define MAY_FAIL (IS_DAEMON -> daemon_kills_left : faults_left)
#define STEP if :: timeout :: timeout && MAY_FAIL -> goto failed fi

#define LOCALS short granted, seen, field, sum, mine[2]; byte index, at, count, pass; bool ok

inline forget_locals()
{
    granted = 0; seen = 0; field = 0; sum = 0; mine[0] = 0; mine[1] = 0;
    index = 0; at = 0; count = 0; pass = 0; ok = 0
}

inline compare_and_swap(where, old, new)
{
    ok = words[where] == (old);
    words[where] = (ok -> new : words[where])
}

inline note_finished(queue)
{
    PROMISE(exactly_once, due & delivered & BIT(queue));
    due = due & ~BIT(queue);
    delivered = delivered & ~BIT(queue)
}

inline note_freed()
{
    PROMISE(freed_when_unread, !due);
    PROMISE(freed_once, lent);
    lent = false
}

#ifdef BUG_ONE_PASS
#define PASSES 1
#else
#define PASSES 2
#endif

/* Generations only rise, so equal sums mean equal words. */
inline take_back_buffer()
{
    STEP;
    seen = words[BUFFER];
    ok = is_fanned_out(seen);
    at = 1;
    do
    :: ok && pass < PASSES ->
        STEP;
        d_step {
            ok = is_unused(words[at]);
            sum = sum + (pass -> -1 : 1) * generation_of(words[at]);
            pass = pass + (at == REFERENCES);
            at = at % REFERENCES + 1
        }
    :: else -> break
    od;
    ok = ok && (PASSES == 1 || sum == 0);
    at = 0; pass = 0; sum = 0;
    if
    :: ok ->
        STEP;
#ifdef BUG_FREE_BY_STORE
        words[BUFFER] = seen;
#endif
        granted = (IS_DAEMON -> sb_word_returned(seen) : sb_word_granted(seen, _pid));
        compare_and_swap(BUFFER, seen, granted);
        seen = 0; granted = 0;
        if
        :: ok && !IS_DAEMON ->
            PROMISE(freed_when_unread, !due);
            STEP;
            words[BUFFER] = sb_word_returned(words[BUFFER]);
            note_freed()
        :: ok && IS_DAEMON -> note_freed()
        :: else
        fi
    :: else
    fi;
    seen = 0; ok = false
}

inline sb_reference_give_up(where, word)
{
    compare_and_swap(where, word, sb_word_moved(word, SB_PARKED, 0))
}

inline sb_queue_commit(where, word)
{
    STEP;
    compare_and_swap(where, word, sb_word_moved(word, SB_QUEUED, queue_of[where]));
    if
    :: ok ->
        PROMISE(all_or_none, due & BIT(queue_of[where]));
        PROMISE(exactly_once, !(delivered & BIT(queue_of[where])));
        delivered = delivered | BIT(queue_of[where])
    :: else
    fi;
    ok = false
}

/* The sender's own list of its references: mine[] has their words, and `field` their indexes. */
#define MINE(n) (field >> 3 * (n) & 7)
#define FIRST_TARGET (index == BUFFER -> 0 : queue_of[index] + 1)

inline claim_references()
{
    at = 1;
    do
    :: count < 2 && at < WORDS ->
        STEP;
        if
        :: is_unused(words[at]) ->
            words[at] = sb_word_moved(words[at], SB_LEAVING, _pid) + SB_GENERATION_ONE;
            mine[count] = words[at];
            field = field | at << 3 * count;
            STEP;
            queue_of[at] = FIRST_TARGET + count;
            parents[at] = parent_field(mine[count], index, granted);
            count++
        :: else
        fi;
        at++
    :: else -> at = 0; break
    od
}

/* Sends the word `granted`, at `index`. It clears that unless it rolled back. */
inline sb_fan_out()
{
    STEP;
    words[index] = sb_word_moved(granted, SB_LEAVING, _pid) | granted & SB_MESSAGE;
    claim_references();
    if
    :: count == 2 ->
        STEP;
        words[index] = sb_word_moved(granted, SB_QUEUED, FANNED_OUT);
        if
        :: index != BUFFER -> note_finished(queue_of[index])
        :: else
        fi;
        due = due | 3 << FIRST_TARGET;
        sb_queue_commit(MINE(0), mine[0]);
        sb_queue_commit(MINE(1), mine[1]);
        mine[0] = 0; mine[1] = 0; field = 0; count = 0;
        if
        :: index != BUFFER ->
            STEP;
            sb_reference_give_up(index, sb_word_moved(granted, SB_QUEUED, FANNED_OUT))
        :: else
        fi;
        granted = 0
    :: else ->
        if
        :: count -> STEP; sb_reference_give_up(MINE(0), mine[0])
        :: else
        fi;
        mine[0] = 0; field = 0; count = 0; ok = false;
        STEP;
        words[index] = granted
    fi
}

#define IS_SENT_ON (index == BUFFER || queue_of[index] % 2 && queue_of[index] < 2 * RELAYS)

inline use_lease()
{
    if
    :: IS_SENT_ON -> sb_fan_out()
    :: else
    fi;
    if
    :: granted && index == BUFFER ->
        STEP;
        words[BUFFER] = sb_word_returned(granted);
        note_freed()
    :: granted && index != BUFFER ->
        STEP;
        sb_reference_give_up(index, granted);
        note_finished(queue_of[index])
    :: else
    fi;
    granted = 0; index = 0;
#ifndef BUG_LAST_READER_KEEPS
    if
    :: ok -> take_back_buffer()
    :: else
    fi
#endif
}

#define MAY_BORROW (sb_word_state(words[BUFFER]) == SB_FREE && rounds_left)
#define RECEIVE(which) :: timeout && which < WORDS && is_waiting(words[which]) -> index = which

active [WORKERS] proctype worker()
{
    LOCALS;
    atomic {
end:    do
        :: if
            :: timeout && MAY_BORROW -> rounds_left--; lent = true
            RECEIVE(1)
            RECEIVE(2)
            RECEIVE(3)
            RECEIVE(4)
            fi;
            busy = busy | ME;
            granted = sb_word_granted(words[index], _pid) | (index == BUFFER -> 0 : SB_MESSAGE);
            words[index] = granted;
            use_lease();
            forget_locals();
            busy = busy & ~ME
        od;
failed: forget_locals();
        faults_left--;
        busy = busy & ~ME;
        if
        :: KILLS -> dead = dead | ME
        :: STOPS -> stopped = stopped | ME; must_sweep = true
        fi;
end_failed:
        timeout && !((dead | stopped) & ME);
        goto end
    }
}

/* Gives `ok` if the new reference at `index`, whose word is `granted`, has been sent. */
inline read_commit()
{
    STEP;
    field = parents[index];
    STEP;
    seen = words[parent_index(field)];
#if defined(BUG_NO_COMMIT_CHECK)
    ok = true;
#elif defined(BUG_COMMIT_IGNORED)
    ok = false;
#elif defined(BUG_ANY_PARENT)
    ok = is_fanned_out(seen);
#else
    ok = is_fanned_out(seen) && field == parent_field(granted, parent_index(field), seen);
#endif
    field = 0; seen = 0
}

#ifdef BUG_RECEIVED_REFERENCE_LOOKS_NEW
#define IS_NEW (index != BUFFER && sb_word_state(granted) == SB_LEAVING)
#else
#define IS_NEW (index != BUFFER && is_new_reference(granted))
#endif

inline reclaim()
{
    do
    :: index < WORDS ->
        STEP;
        granted = words[index];
        if
        :: sb_word_has_holder(granted) && count & BIT(sb_word_owner(granted)) ->
            if
            :: index == BUFFER ->
                STEP;
                words[BUFFER] = sb_word_returned(granted);
                note_freed()
            :: IS_NEW ->
                read_commit();
                if
                :: ok -> sb_queue_commit(index, granted)
                :: else -> STEP; sb_reference_give_up(index, granted); ok = false
                fi
            :: else ->
                STEP;
                words[index] = sb_word_moved(granted, SB_QUEUED, queue_of[index])
            fi
        :: else
        fi;
        granted = 0;
        index++
    :: else -> index = 0; break
    od
}

/* Finishes the send of the word `mine[0]`, at `count`, for a sender that may be alive. */
inline help_sender()
{
    index = 1;
    do
#ifndef BUG_PARENT_GOES_FIRST
    :: index < WORDS ->
        STEP;
        granted = words[index];
        if
        :: is_new_reference(granted) ->
            STEP;
            if
            :: parents[index] == parent_field(granted, count, mine[0]) ->
                sb_queue_commit(index, granted)
            :: else
            fi
        :: else
        fi;
        granted = 0;
        index++
#endif
    :: else -> index = 0; break
    od;
    if
    :: count != BUFFER -> STEP; sb_reference_give_up(count, mine[0]); ok = false
    :: else
    fi
}

inline sweep()
{
    do
    :: count < WORDS ->
        STEP;
        if
        :: is_fanned_out(words[count]) -> mine[0] = words[count]; help_sender(); mine[0] = 0
        :: else
        fi;
        count++
    :: else -> count = 0; break
    od;
#ifndef BUG_SWEEP_FREES_NOTHING
    take_back_buffer()
#endif
}

active proctype daemon()
{
    LOCALS;
    atomic {
        words[BUFFER] = SB_FREE;
end:    do
        :: timeout && dead ->
            busy = busy | ME;
            count = dead;
            reclaim();
            dead = dead & ~count;
            count = 0;
            must_sweep = true;
            busy = busy & ~ME
        :: timeout && (must_sweep || sweeps_left) ->
            busy = busy | ME;
            sweeps_left = sweeps_left - !must_sweep;
            must_sweep = false;
            sweep();
            busy = busy & ~ME
        od;
failed: forget_locals();
        daemon_kills_left--;
        must_sweep = true;
        busy = busy & ~ME;
        goto end
    }
}

/* When nobody is left to do anything, only what a stopped worker holds may be outstanding. */
inline check_at_rest()
{
    excused = 0; in_use = 0;
    for (i : 0 .. REFERENCES) {
        if
        :: sb_word_has_holder(words[i]) ->
            PROMISE(reference_comes_back, stopped & BIT(sb_word_owner(words[i])));
            excused = excused | (words[i] & SB_MESSAGE -> BIT(queue_of[i]) : 0);
            in_use = true
        :: is_waiting(words[i]) -> excused = excused | BIT(queue_of[i]); in_use = true
        :: else -> PROMISE(reference_comes_back, i == BUFFER || is_unused(words[i]))
        fi
    }
    PROMISE(all_or_none, !(due & ~excused));
    PROMISE(buffer_comes_back, in_use || !lent)
}

active proctype at_rest()
{
end:
    do
    :: atomic {
            timeout && !busy && !dead && !must_sweep;
            d_step { check_at_rest() }
        }
    od
}
