/*
 * Counting lost wake-ups. Every sleep is bounded, so a bug that lost one would otherwise show only
 * as a delay. A rescue is a scan that makes up for such a loss. Nothing depends on the count.
 *
 * Whoever is about to scan without having been woken checks first, and counts a rescue if
 *
 *   a sleeper could be served, though all who wait with it sleep and no waker is under way; or
 *   a cell is WOKEN, though its waker has finished without calling FUTEX_WAKE.
 *
 * The tempting test is "my timer fired and I found a slot". But the slot may be waiting for a waker
 * that was preempted, for a waiter that is slow to claim it, or for one that is leaving and has yet
 * to scan for the others. Those wake-ups are late, not lost, so each leaves a sign:
 *
 *   a waiter   counts as asleep only from the end of a scan that found too little, and keeps its
 *              cell until it has scanned for the others
 *   a waker    sets a flag (waker.h) from before it changes the word or the signal until it has
 *              woken someone
 *   a watcher  (cell.h) excuses every free slot, since a return in a turn wakes nobody
 *
 * The flags are plain stores, made only when there is somebody to wake, and wakers share them. So
 * a flag can be missing, and a waker that ends takes back the rescues counted since it began.
 *
 * A loss is not seen while a sign excuses it, nor if a real wake-up makes up for it first.
 *
 * Orderings (R): a rescuer counts, then reads the cells again. A waker changes a cell, then reads
 * the count. All four steps are sequentially consistent, so one of the two takes the count back.
 */
#ifndef SB_SHM_RESCUE_H
#define SB_SHM_RESCUE_H

#include "shm/cell.h"

/* `newcomer` is the caller's cell if this is its first scan, or SB_NONE. */
void sb_count_missing_signal(const struct sb_bag *bag, uint32_t queue, uint32_t newcomer);
void sb_count_missing_futex_wake(const struct sb_bag *bag, uint32_t cell);

#endif
