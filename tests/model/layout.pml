/* The segment. Its bitmaps have one row each. */
#define SB_IDLE 0
#define SB_ARMED 1
#define SB_WOKEN 3
#define SB_STALLED 4

typedef sb_cell {
    byte owner;
    byte ticket;
    byte signal;
    byte queue; /* they count from 1, and a borrower has 0 */
    bool multi_slot; /* need > 1 */
    bool is_overdue
};

short words[SLOTS];
#if CELLS
sb_cell cells[CELLS];
#else
sb_cell cells[1];
#endif
byte wait_list;
byte next_ticket;
byte slot_high_water;
byte hints;
bool hint_summary;
bool working_limit; /* it is 1, so that no multi-slot waiter can be served; or there is none */
bool notified; /* a datagram waits for the daemon */

#define exceeds_working(c) (working_limit && cells[c].multi_slot)

#if OWNERS
typedef sb_seat {
    short seat_word;
    short outcome;
    short latest; /* sb_seat.biased */
    byte seat_slot;
    byte member
};

sb_seat seats[SEATS];
byte seat_high_water;

#define sb_seat_of(biased) seats[sb_word_owner(biased)]
#endif

#ifdef TURNS
/*
 * The watcher's cell, as a mask. The signal's count is left out here too: arming a cell clears it
 * from this, and from each copy that a process has read and has yet to compare with the signal.
 */
byte watcher;
byte watcher_read[PROCESSES];
byte watching; /* the processes whose wait->watch_ns is set */
#endif

#if QUEUES
#define RING (2 * SLOTS + 1) /* so that the last entry stays empty */

typedef ring_entry {
    short queued_as; /* 0 until pushed */
    byte slot
};

ring_entry rings[QUEUES * RING];
byte heads[QUEUES + 1];
byte tails[QUEUES + 1];
byte has_redeliveries;
byte message_headers[2 * SLOTS]; /* of an address, only the queue */
short missing[SLOTS];      /* the daemon's scratch */

#define message_header_of(index, word) \
    message_headers[2 * (index) + (((word) & SB_SECOND_HEADER) != 0)]
#endif

/*
 * A signal's count would make every recheck a new state. All that it tells is whether a cell has
 * armed since a recheck listed it, so each process has a mask of the listed cells that have not.
 */
byte unanswered[PROCESSES];

/* It only rises, so a raise that finds it high enough is no step. Only a reclaim needs it. */
inline sb_raise_slot_high_water()
{
#if KILLS
    STEP_IF(slot_high_water <= index);
    slot_high_water = (slot_high_water <= index -> index + 1 : slot_high_water)
#else
    skip
#endif
}
