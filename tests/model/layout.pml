/* The segment. Its bitmaps have one row each. */
#define SB_IDLE 0
#define SB_ARMED 1
#define SB_WOKEN 3
#define SB_STALLED 4

typedef sb_cell {
    byte occupant;
    byte ticket;
    byte signal;
    bool gathers; /* need > 1 */
    bool is_overdue
};

short words[SLOTS];
sb_cell cells[CELLS];
byte queued;
byte next_ticket;
byte slot_reach;
byte hints;
bool hint_summary;

/*
 * A signal's count would make every recheck a new state. All that it tells is whether a cell has
 * armed since it was suspected, so each process has a mask of the suspects that have not.
 */
byte unanswered[PROCESSES];

/* The mark only rises, so a raise that finds it high enough is no step. Only reclaim needs it. */
inline sb_raise_slot_reach()
{
#if KILLS
    STEP_IF(slot_reach <= index);
    slot_reach = (slot_reach <= index -> index + 1 : slot_reach)
#else
    skip
#endif
}
