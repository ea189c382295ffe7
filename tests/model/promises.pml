/*
 * What must hold. Each assertion has a name, by which `check` knows what a search found.
 *
 * Most are checked whenever the pool is at rest: everyone is asleep, holding, finished or failed,
 * and the daemon has settled every death. A later return or timer cannot then hide a fault.
 */
hidden byte one_holder, recalled_slot_stays, slot_comes_back, cell_comes_back, free_slot_is_hinted;
hidden byte no_lost_wake_up, not_overtaken;
#define PROMISE(name, condition) name = (condition); assert(name)

/* What the members believe, as against what the words say. */
byte holder[SLOTS];
short lease[SLOTS];
byte recalled;

byte recheck_due;
byte rechecks[PROCESSES]; /* since the last grant or stop */

#ifdef OVERTAKES
/*
 * A waiter that is not given the processor can be overtaken any number of times. So the bounds
 * are on the grants to others while it sleeps unsignalled, and on the looks that it needs.
 */
#define MAX_OVERTAKES SLOTS
#define MAX_LOOKS 5 /* the least that holds; ROUNDS must allow more */
byte overtakes[CELLS];
byte looks[CELLS];

inline find_oldest_in_line()
{
    j = SB_NONE;
    for (i : 0 .. CELLS - 1) {
        j = (queued & BIT(i) && (j == SB_NONE || cells[i].ticket < cells[j].ticket) -> i : j)
    }
}
#endif

inline restart_rechecks()
{
    for (i : 0 .. PROCESSES - 1) {
        rechecks[i] = 0
    }
}

inline note_grant()
{
    d_step {
        PROMISE(one_holder, !holder[index]);
        PROMISE(recalled_slot_stays, !(recalled & BIT(index)));
        holder[index] = _pid;
        lease[index] = sb_word_granted(seen, _pid);
        assert(lease[index] > 0); /* the generation has not wrapped */
        restart_rechecks();
#ifdef OVERTAKES
        find_oldest_in_line();
        if
        :: j != SB_NONE && cells[j].is_overdue && cells[j].signal == SB_ARMED &&
           asleep & BIT(cells[j].occupant) ->
            overtakes[j]++;
            PROMISE(not_overtaken, overtakes[j] <= MAX_OVERTAKES)
        :: else
        fi;
#endif
        skip
    }
}

inline note_look()
{
#ifdef OVERTAKES
    d_step {
        find_oldest_in_line();
        looks[cell] = looks[cell] + (j == cell && cells[cell].is_overdue);
        PROMISE(not_overtaken, looks[cell] <= MAX_LOOKS)
    }
#else
    skip
#endif
}

inline note_leaving()
{
    unanswered[_pid] = 0;
#ifdef OVERTAKES
    overtakes[cell] = 0;
    looks[cell] = 0;
#endif
    rechecks[_pid] = 0
}

/* `first` is the oldest sleeper's cell. A slot may idle beside it only as part of its request. */
inline check_slot(word)
{
    if
    :: sb_word_state(word) == SB_HELD ->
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
                                                       offers > cells[first].gathers))
    :: sb_word_state(word) == SB_PARKED ->
        PROMISE(slot_comes_back, PARKS)
    fi
}

hidden byte first, offers, neglected;

inline check_rest()
{
    first = SB_NONE;
    for (i : 0 .. CELLS - 1) {
        j = cells[i].occupant;
        PROMISE(cell_comes_back, j && (asleep | stopped) & BIT(j) || !j && !(queued & BIT(i)));
        first = (asleep & BIT(j) && (first == SB_NONE || cells[i].ticket < cells[first].ticket)
                 -> i : first)
    }
    offers = 0;
    neglected = false;
    for (i : 0 .. SLOTS - 1) {
        check_slot(words[i])
    }
    may_recheck = 0;
    for (i : 0 .. PROCESSES - 1) {
        may_recheck = may_recheck | (neglected && rechecks[i] < RECHECKS -> asleep & BIT(i) : 0)
    }
    PROMISE(no_lost_wake_up, !neglected || may_recheck)
}

/* Process 0 sets the scene, judges each rest, and lets the time pass until a recheck. */
active proctype observer()
{
    byte may_recheck, sleeper;
    atomic {
        d_step {
            for (i : 0 .. SLOTS - 1) {
                holder[i] = (i < HOLDERS -> i + 1 : 0);
                lease[i] = (i < HOLDERS -> sb_word_granted(0, i + 1) : 0);
                words[i] = (i < HOLDERS -> lease[i] : SB_FREE)
            }
            slot_reach = HOLDERS;
            hints = BIT(SLOTS) - 1;
            hint_summary = true;
            resting = BIT(PROCESSES) - 1
        }
        do
        :: timeout && (asleep | resting) == BIT(PROCESSES) - 1 && !dead ->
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
