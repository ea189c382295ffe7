/* Each of these works on `queue`. A send or redelivery also takes `index` and `granted`. */
#define entry_at(position) rings[(queue - 1) * RING + (position)]
#define entry_matches(entry, word) (((word) & ~SB_SLOW_BITS) == entry.queued_as)
#define queued_word(word, flags) (sb_word_moved(word, SB_QUEUED, queue) | (flags))

inline step_past(counter)
{
    STEP;
    counter = counter + (counter == position);
    position = 0
}

/* Pushes slot `index`, whose word is `next`. */
inline push()
{
    do
    :: STEP;
        position = tails[queue];
        STEP;
        d_step {
#ifdef BUG_PUSH_BY_STORE
            ok = true;
#else
            ok = !entry_at(position).queued_as;
#endif
            entry_at(position).queued_as = (ok -> next : entry_at(position).queued_as);
            entry_at(position).slot = (ok -> index : entry_at(position).slot)
        }
        step_past(tails[queue]);
        if
        :: ok -> break
        :: else
        fi
    od;
    ok = false
}

inline sb_cells_wake_receiver()
{
    next_for(queue, SB_NONE, false);
    if
    :: turn != SB_NONE -> sb_cell_wake(turn); found = 0
    :: else
    fi;
    turn = 0
}

#ifdef BUG_ONE_MESSAGE_HEADER
#define OTHER_HEADER(word) ((word) & SB_SECOND_HEADER)
#else
#define OTHER_HEADER(word) (~(word) & SB_SECOND_HEADER)
#endif

/* The caller takes the first STEP. Only a second thread or a revocation could fail these moves. */
inline sb_queue_send()
{
    seen = sb_word_moved(granted, SB_LEAVING, _pid) | granted & (SB_MESSAGE | SB_SECOND_HEADER);
    sb_slot_move(granted, seen);
    next = queued_word(granted, OTHER_HEADER(granted));
    granted = 0;
    message_header_of(index, next) = queue; /* no step: nobody reads it while its sender lives */
#ifdef BUG_PUSH_BEFORE_COMMIT
    push();
#endif
    STEP;
    sb_slot_move(seen, next);
    note_send();
    seen = 0;
#ifndef BUG_PUSH_BEFORE_COMMIT
    push();
#endif
    next = 0;
    ok = false;
#ifndef BUG_SILENT_SEND
    sb_cells_wake_receiver()
#endif
}

inline sb_queue_redeliver()
{
    queue = message_header_of(index, granted);
    STEP;
    sb_slot_move(granted, queued_word(granted, SB_REDELIVERED | granted & SB_SECOND_HEADER));
    granted = 0;
    ok = false;
    STEP;
    has_redeliveries = has_redeliveries | BIT(queue);
    sb_cells_wake_receiver();
    queue = 0
}

#ifdef BUG_WORDS_WITHOUT_RING
#define MAY_HAVE_REDELIVERIES true
#define is_redelivery(word) sb_word_is(word, SB_QUEUED, queue)
#else
#define MAY_HAVE_REDELIVERIES (has_redeliveries & BIT(queue))
#define is_redelivery(word) (sb_word_is(word, SB_QUEUED, queue) && (word) & SB_REDELIVERED)
#endif

/* This and the next give `ok`, and with it `index` and `seen`. */
inline find_oldest_redelivery()
{
    STEP_IF(KILLS);
    index = (MAY_HAVE_REDELIVERIES -> 0 : SLOTS);
    do
    :: index < SLOTS ->
        STEP;
        if
        :: is_redelivery(words[index]) -> seen = words[index]; ok = true; break
        :: else -> index++
        fi
    :: else -> index = 0; break
    od
}

inline find_head()
{
    do
    :: STEP;
        position = heads[queue];
        STEP;
        if
        :: !entry_at(position).queued_as -> break
        :: else
        fi;
        STEP;
        if
        :: entry_matches(entry_at(position), words[entry_at(position).slot]) ->
            index = entry_at(position).slot;
            seen = entry_at(position).queued_as;
            ok = true;
            break
        :: else -> step_past(heads[queue])
        fi
    od
}

/* Gives `count`. */
inline sb_queue_backlog()
{
    find_oldest_redelivery();
    count = ok; ok = false; index = 0; seen = 0;
    find_head();
    index = 0; seen = 0;
    STEP_IF(ok && !count);
    d_step {
        count = (ok -> 1 + (count || entry_at(position + 1).queued_as) : count);
        ok = false;
        position = 0
    }
}

inline want_if_needed()
{
#ifndef BUG_RECEIVED_UNWANTED
    STEP_IF(!(words[index] & SB_WANTED));
    if
    :: !(words[index] & SB_WANTED) && wait_list -> sb_slot_want()
#ifdef HINTS
    :: !(words[index] & SB_WANTED) && !(hints & BIT(index)) -> sb_slot_want()
#endif
    :: else
    fi
#else
    skip
#endif
}

inline sb_queue_claim()
{
    do
    :: find_oldest_redelivery();
        again = !ok; /* from the ring */
        if
        :: again -> find_head()
        :: else
        fi;
        if
        :: !ok -> break
        :: else
        fi;
        STEP;
        next = sb_word_granted(seen, _pid) | SB_MESSAGE | seen & SB_SECOND_HEADER;
        sb_slot_move(seen & ~SB_SLOW_BITS, next);
        if
        :: ok -> note_receipt(); want_if_needed(); break
        :: else -> index = 0; seen = 0; next = 0; position = 0;
        fi
    od;
    index = 0; seen = 0; next = 0;
    if
    :: ok && again -> step_past(heads[queue])
    :: else -> position = 0
    fi;
    again = false
}

inline exclude_ring_entries()
{
    find_head();
    ok = false; index = 0; seen = 0;
    do
    :: STEP;
        if
        :: !entry_at(position).queued_as -> break
        :: else ->
            d_step {
                i = entry_at(position).slot;
                missing[i] = (entry_matches(entry_at(position), missing[i]) -> 0 : missing[i]);
                position++
            }
        fi
    od;
    position = 0
}

inline sb_queues_repair()
{
    for (index : 0 .. SLOTS - 1) {
        STEP;
        if
        :: sb_word_state(words[index]) != SB_QUEUED
        :: sb_word_state(words[index]) == SB_QUEUED && words[index] & SB_REDELIVERED ->
            count = count | BIT(sb_word_owner(words[index]))
        :: else -> missing[index] = words[index] & ~SB_SLOW_BITS
        fi
    }
    index = 0;
    for (queue : 1 .. QUEUES) {
#ifndef BUG_REDELIVERIES_NOT_REPAIRED
        STEP_IF((has_redeliveries ^ count) & BIT(queue));
        has_redeliveries = has_redeliveries & ~BIT(queue) | count & BIT(queue);
#endif
        exclude_ring_entries()
    }
    count = 0;
    for (index : 0 .. SLOTS - 1) {
        next = missing[index];
        missing[index] = 0;
        STEP_IF(next);
        if
#ifndef BUG_RINGS_NOT_REPAIRED
        :: next && (words[index] & ~SB_SLOW_BITS) == next ->
            queue = sb_word_owner(next);
            push();
            sb_cells_wake_receiver()
#endif
        :: else -> skip
        fi
    }
    index = 0; next = 0; queue = 0;
}
