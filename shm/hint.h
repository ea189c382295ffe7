/*
 * The "may be free" bitmap: a bit a slot, and a summary bit for each 64 of them.
 *
 * Invariant: a slot whose bit is clear is not free, and cannot become so by the fast path,
 * because it is WANTED or not held. Whoever frees it by the slow path sets the bit. So a return
 * that nobody wants touches only its word. A biased slot does not count as free here: it is found
 * through its seat, and gets its bit when the bias ends.
 *
 * A process that stops or dies between two steps here hides a free slot from the bitmap. That
 * costs time, never a slot: nobody sleeps or gives up without reading the words themselves, and
 * the daemon repairs the bitmap after each death.
 */
#ifndef SB_SHM_HINT_H
#define SB_SHM_HINT_H

#include "shm/bag.h"

void sb_hint_set(const struct sb_bag *bag, uint32_t index);

/* Cheaper than the word in a large pool, where the bitmap is in the cache and the word is not. */
static inline bool sb_hint_is_set(const struct sb_bag *bag, uint32_t index)
{
    return index < sb_slot_count(bag) &&
           atomic_load(&bag->segment->hints[index / 64]) >> index % 64 & 1;
}

/* The lowest slot seen free, with its word, or SB_NONE. Clears the bits of held slots it passes. */
uint32_t sb_hint_find(const struct sb_bag *bag, uint64_t *word);

/* For order=fifo: of the next few free slots, the one that was returned first; or SB_NONE. */
uint32_t sb_hint_find_oldest(const struct sb_bag *bag, uint32_t from, uint64_t *word);

/* Restores the invariant for one slot, given its word. */
void sb_hint_repair(const struct sb_bag *bag, uint32_t index, uint64_t word);

#endif
