/*
 * A thread's side of turns (shm/slot.h): whether it comes straight back for a slot that it returns,
 * and whether its turn is over. These read the clock, so they are called only if somebody waits.
 */
#ifndef SB_LIB_TURNS_H
#define SB_LIB_TURNS_H

#include "client/lib/handle.h"
#include "shm/wait.h"

/* As a borrow leaves the fast paths. */
void sb_turn_note_borrow(struct slotbag *pool);

/* 0 unless this thread would be given a turn in this pool. */
int64_t sb_turn_length(struct slotbag *pool);

/* Before a wait for one slot, and after it if the thread was served. */
void sb_turn_prepare_wait(struct slotbag *pool, struct sb_wait *wait);
void sb_turn_begin(struct slotbag *pool, int64_t waited_ns);

/* Returns the slot without a wake-up, if it may. Otherwise the caller does, and then tells us. */
bool sb_turn_return(struct slotbag *pool, uint32_t index, uint64_t granted);
void sb_turn_note_hand_off(struct slotbag *pool);

#endif
