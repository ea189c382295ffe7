/*
 * What must hold. Each assertion has a name, by which `check` knows what a search found.
 *
 * Most are checked whenever the pool is at rest: everyone is asleep, holding, finished or failed,
 * and the daemon has reclaimed after every death. A later return or timer cannot then hide a fault.
 */
hidden byte one_holder, recalled_slot_stays, slot_comes_back, cell_comes_back, free_slot_is_hinted;
hidden byte no_lost_wake_up, not_overtaken, lent_clean, message_is_kept, message_as_sent, in_order;
hidden byte seat_comes_back, idle_slot_is_found, read_truly, one_return, stopped_watch_ends;
#define PROMISE(name, condition) name = (condition); assert(name)

/* What the members believe, as against what the words say. */
byte holder[SLOTS];
short lease[SLOTS];
byte recalled;
byte dirty;               /* slots that have been lent since they were cleaned */
byte unfinished;                /* slots whose message no receiver has finished with */
byte sent_to[SLOTS];      /* the queue, until the slot is next borrowed */
byte unreceived;          /* slots that have been sent, and never yet received */

/* Scratch for check_rest(). `listening` has the queues at which a receiver sleeps. */
hidden byte first, offers, neglected, findable, listening;

byte recheck_due;
byte rechecks[PROCESSES]; /* since the last grant or stop */

#if OWNERS
byte idle_slots;      /* left biased and free by a return, and not used since */
byte idle[PROCESSES]; /* those that have been so throughout this borrow or read */

inline note_idle()
{
#if READERS || defined(TRY_NOW)
    idle_slots = idle_slots | BIT(index)
#else
    skip
#endif
}

inline note_use()
{
    idle_slots = idle_slots & ~BIT(index);
    for (i : 0 .. PROCESSES - 1) {
        idle[i] = idle[i] & ~BIT(index)
    }
    skip
}
#endif

#if OWNERS && EXTRA_THREADS
short shared_lease;
byte shared_slot;
bool shared_is_returned;
#endif

/* A return of `granted` gives 0. */
inline note_success()
{
#if OWNERS && EXTRA_THREADS
    if
    :: granted == shared_lease && index == shared_slot ->
        PROMISE(one_return, !shared_is_returned);
        shared_is_returned = true
    :: else
    fi
#else
    skip
#endif
}

#ifdef TURNS
byte unscanned;     /* waiters that have not begun a scan since the last quiet return */
bool stop_is_known; /* a recheck that began after the stop has looked for the watcher */
bool turn_is_over;  /* kept only for OVERTAKES */
#define MAY_BE_OVERTAKEN (!turn_is_over)
#else
#define MAY_BE_OVERTAKEN false
#endif

#ifdef OVERTAKES
/*
 * A waiter that is not given the processor can be overtaken any number of times. So the bounds
 * are on the grants to others while it sleeps unsignalled, and on the scans that it needs.
 */
#define MAX_OVERTAKES SLOTS
#define MAX_SCANS 5 /* the least that holds; ROUNDS must allow more */
byte overtakes[CELLS];
byte scans[CELLS];

inline find_oldest_waiter()
{
    j = SB_NONE;
    for (i : 0 .. CELLS - 1) {
        j = (wait_list & BIT(i) && (j == SB_NONE || cells[i].ticket < cells[j].ticket) -> i : j)
    }
}
#endif

inline restart_rechecks()
{
    for (i : 0 .. PROCESSES - 1) {
        rechecks[i] = 0
    }
}

inline note_grant(word)
{
    d_step {
        PROMISE(one_holder, !holder[index]);
        holder[index] = _pid;
        lease[index] = word;
        assert(lease[index] > 0); /* the generation has not wrapped */
        restart_rechecks();
#ifdef OVERTAKES
        find_oldest_waiter();
        if
        :: j != SB_NONE && cells[j].is_overdue && cells[j].signal == SB_ARMED &&
           asleep & BIT(cells[j].owner) && !MAY_BE_OVERTAKEN ->
            overtakes[j]++;
            PROMISE(not_overtaken, overtakes[j] <= MAX_OVERTAKES)
        :: else
        fi;
#endif
        skip
    }
}

inline note_borrow()
{
    PROMISE(recalled_slot_stays, !(recalled & BIT(index)));
    note_grant(sb_word_granted(seen, _pid));
#if LIFECYCLE
    PROMISE(lent_clean, !(dirty & BIT(index)));
    dirty = dirty | BIT(index);
#endif
#if QUEUES
    PROMISE(message_is_kept, !(unfinished & BIT(index)));
    sent_to[index] = 0
#endif
}

inline note_cleaning()
{
    PROMISE(one_holder, !holder[index]);
    dirty = dirty & ~BIT(index)
}

inline note_return()
{
    unfinished = unfinished & ~BIT(index)
}

#if QUEUES
inline note_send()
{
    d_step {
        unfinished = unfinished | BIT(index);
        unreceived = unreceived | BIT(index);
        sent_to[index] = queue
    }
}

/* A sender's slots are neighbours, and it sends them from the lowest up. */
inline note_receipt()
{
    note_grant(next);
    d_step {
        PROMISE(message_as_sent, (unreceived & BIT(index) || seen & SB_REDELIVERED) &&
                sent_to[index] == queue && message_header_of(index, next) == queue);
        PROMISE(in_order, index % EACH == 0 || !(unreceived & BIT(index - 1)));
        unreceived = unreceived & ~BIT(index)
    }
}

/* One that a stopped sender has yet to push is left to the daemon's next sweep. */
inline check_message(word)
{
    findable = word & SB_REDELIVERED && has_redeliveries & BIT(sb_word_owner(word));
    for (j : 0 .. QUEUES * RING - 1) {
        findable = findable || rings[j].slot == i && rings[j].queued_as == (word & ~SB_SLOW_BITS) &&
                               j % RING >= heads[sb_word_owner(word)]
    }
    PROMISE(message_as_sent, sent_to[i] == sb_word_owner(word));
    PROMISE(message_is_kept, findable || stopped);
    neglected = neglected || findable && listening & BIT(sb_word_owner(word))
}
#endif

inline note_scan(ends_watch)
{
#ifdef OVERTAKES
    d_step {
        find_oldest_waiter();
        scans[cell] = scans[cell] + (j == cell && cells[cell].is_overdue && !MAY_BE_OVERTAKEN &&
                                     !ends_watch);
        PROMISE(not_overtaken, scans[cell] <= MAX_SCANS)
    }
#else
    skip
#endif
}

inline note_leaving()
{
    unanswered[_pid] = 0;
#ifdef TURNS
    watching = watching & ~ME;
    unscanned = unscanned & ~ME;
#endif
#ifdef OVERTAKES
    overtakes[cell] = 0;
    scans[cell] = 0;
#endif
    rechecks[_pid] = 0
}

#if OWNERS
hidden short unbiased;

/* No hint is needed, since a search reads the seats. */
inline check_biased(word)
{
    j = sb_seat_of(word).member;
    PROMISE(seat_comes_back, j && biases[j - 1].biased_word == (word & ~SB_WANTED));
    unbiased = (sb_seat_of(word).outcome == (word & ~SB_WANTED) ->
                word_seen_by(biases[j - 1]) : sb_seat_of(word).outcome);
    if
    :: sb_word_state(unbiased) == SB_FREE ->
        PROMISE(one_holder, !holder[i]);
        neglected = neglected || first != SB_NONE
    :: else -> PROMISE(slot_comes_back, lease[i] == unbiased || stopped & BIT(j))
    fi
}

inline check_seats()
{
    for (i : 0 .. SEATS - 1) {
        j = seats[i].member;
        PROMISE(seat_comes_back, !j || stopped & BIT(j) || biases[j - 1].biased_word &&
                                 sb_word_owner(biases[j - 1].biased_word) == i)
    }
#if EXTRA_THREADS
    PROMISE(one_return, !shared_lease || lease[shared_slot] == shared_lease || shared_is_returned)
#endif
}
#endif

/*
 * `first` is the oldest sleeping borrower for whom enough slots work. A slot idles beside it only
 * as one of the several that it needs.
 */
inline check_slot(word)
{
    PROMISE(message_is_kept, !(unfinished & BIT(i)) || sb_word_is_out(word));
    if
#if QUEUES
    :: sb_word_state(word) == SB_QUEUED -> check_message(word)
#endif
#if OWNERS
    :: sb_word_state(word) == SB_BIASED -> check_biased(word)
#endif
    :: sb_word_has_holder(word) ->
        PROMISE(slot_comes_back, (holder[i] && holder[i] == sb_word_owner(word)) ||
                                 stopped & BIT(sb_word_owner(word)))
    :: sb_word_state(word) == SB_FREE ->
#if defined(HINTS) && !STOPS
        PROMISE(free_slot_is_hinted, hints & BIT(i) && hint_summary);
#endif
        neglected = neglected || first != SB_NONE
    :: sb_word_state(word) == SB_OFFERED ->
        offers++;
        neglected = neglected || (first != SB_NONE && (sb_word_owner(word) != first ||
                                                       offers > cells[first].multi_slot))
    :: sb_word_state(word) == SB_PARKED ->
        PROMISE(slot_comes_back, PARKS)
    fi
}

inline check_rest()
{
    first = SB_NONE;
    listening = 0;
    for (i : 0 .. CELLS - 1) {
        j = cells[i].owner;
        PROMISE(cell_comes_back, j && (asleep | stopped) & BIT(j) || !j && !(wait_list & BIT(i)));
        listening = listening | (asleep & BIT(j) -> BIT(cells[i].queue) : 0);
        first = (asleep & BIT(j) && !cells[i].queue && !exceeds_working(i) &&
                 (first == SB_NONE || cells[i].ticket < cells[first].ticket) -> i : first)
    }
    offers = 0;
    neglected = false;
    for (i : 0 .. SLOTS - 1) {
        check_slot(words[i])
    }
#if OWNERS
    check_seats();
#endif
#ifdef TURNS
    /* A slot may idle until a watcher's timer, but not past the scan that follows. */
    neglected = neglected && !(asleep & watching & unscanned);
#endif
    may_recheck = 0;
    for (i : 0 .. PROCESSES - 1) {
        may_recheck = may_recheck | (neglected && rechecks[i] < RECHECKS -> asleep & BIT(i) : 0)
    }
    PROMISE(no_lost_wake_up, !neglected || may_recheck)
}

/* Process 0 sets the first state, checks each rest, and lets the time pass until a recheck. */
active proctype observer()
{
    byte may_recheck, sleeper;
    atomic {
        d_step {
            for (i : 0 .. SLOTS - 1) {
                holder[i] = (i < HOLDERS * EACH -> i / EACH + 1 : 0);
                lease[i] = (holder[i] -> sb_word_granted(0, holder[i]) : 0);
                words[i] = (holder[i] -> lease[i] : SB_FREE) | (LIFECYCLE -> SB_WANTED : 0)
            }
            slot_high_water = HOLDERS * EACH;
            dirty = (LIFECYCLE -> BIT(slot_high_water) - 1 : 0);
            hints = BIT(SLOTS) - 1;
            hint_summary = true;
            resting = BIT(PROCESSES) - 1
        }
        do
        :: timeout && (asleep | resting) == BIT(PROCESSES) - 1 && !dead && !notified ->
            d_step { check_rest() }
            do
            :: !may_recheck -> break
            :: may_recheck > BIT(sleeper + 1) - 1 -> sleeper++
            :: may_recheck & BIT(sleeper) ->
                rechecks[sleeper]++;
                recheck_due = recheck_due | BIT(sleeper);
                asleep = asleep & ~BIT(sleeper);
                may_recheck = 0;
                sleeper = 0
            od
        od
    }
}
