/*
 * How the pollable requests of a member share one thread. Each has a cell of its own (cell.h), but
 * before Linux 5.16 a thread can sleep on only one futex. So a request's cell names its event loop,
 * and whoever changes that cell's signal wakes the member's futex in place of the cell's.
 *
 * The member's futex word is a count of wake-ups. Its thread reads the count, then the signals, and
 * sleeps if the count is still the same. A waker changes a signal, then the count. All four steps
 * are sequentially consistent, so the thread sees the signal or does not sleep.
 *
 * Members share 64 such words, and the futex's bitset tells them apart. The words are in the first
 * block of cells, which is reserved before anyone waits. A wake-up that was for another member only
 * makes the thread read its signals again.
 *
 * A loop that does not answer for one request will not answer for the others. So to stall one is to
 * stall them all, and only the loop arms them again: any number cost the rest of the line 100 ms.
 */
#ifndef SB_SHM_LOOP_H
#define SB_SHM_LOOP_H

#include "shm/bag.h"

/* Never 0. Two loops that get the same number are only stalled together. */
static inline uint32_t sb_loop_number(uint32_t member, uint32_t tid)
{
    return (tid * SB_MAX_MEMBERS + member) | UINT32_C(1) << 31;
}

uint32_t sb_loop_wakeups(const struct sb_bag *bag, uint32_t member);
/* Returns after a wake-up since that count, or at that time, or for no reason. */
void sb_loop_sleep(const struct sb_bag *bag, uint32_t member, uint32_t wakeups, int64_t until_ns);
/* Takes a member's index or a loop's number. Gives what the system call gave. */
long sb_loop_wake(const struct sb_bag *bag, uint32_t member_or_loop);

#endif
