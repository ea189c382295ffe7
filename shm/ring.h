/*
 * Each queue has a ring, which only tells receivers in which order to try the words. A sender
 * pushes after it has committed, by one CAS on the entry at the tail. Anyone may move the head or
 * the tail past an entry that is done with. So a dead or stopped sender cannot leave a reserved
 * entry empty, and nobody waits for anybody.
 *
 * An entry names a word and its generation. It is stale, and is passed over, once that word is no
 * longer queued here. So a message may be pushed twice.
 *
 * Orderings: the push and the reading of the ring are the (W) of cell.h.
 */
#ifndef SB_SHM_RING_H
#define SB_SHM_RING_H

#include "shm/bag.h"

/* Where the queues end and the buffers may begin, before rounding to a page. */
static inline size_t sb_queues_size(uint32_t count, uint32_t ring_size)
{
    return count * (sizeof(struct sb_queue) + ring_size * sizeof(uint64_t));
}

/* Room for two entries a slot, since the daemon may push one that its sender does too. */
uint32_t sb_ring_size_for(uint32_t slots);
static inline uint32_t sb_ring_capacity(uint32_t ring_size)
{
    return ring_size / 2 - 1;
}

/* A message in a queue, by its index and word. */
struct sb_queued {
    uint32_t index;
    uint64_t word;
    uint64_t position; /* in the ring, if it was found there */
};

void sb_ring_push(const struct sb_bag *bag, uint32_t queue, uint32_t index, uint64_t word);

/* Moves the head to the first message. If there is none, only the position is set. */
bool sb_ring_find_head(const struct sb_bag *bag, uint32_t queue, struct sb_queued *found);
/* For whoever has claimed that message. */
void sb_ring_pop(const struct sb_bag *bag, uint32_t queue, uint64_t position);

/* Whether anything has been pushed at this position. */
bool sb_ring_has_entry(const struct sb_bag *bag, uint32_t queue, uint64_t position);
/* The entries from the first message on, some of which may be stale. */
uint32_t sb_ring_length(const struct sb_bag *bag, uint32_t queue);
/* Whether there are this many messages from the head on, other than the one with this index. */
bool sb_ring_has_others(const struct sb_bag *bag, uint32_t queue, uint32_t index, uint32_t count);

/* Zeroes each of the words, which are by index, that the ring has an entry for. */
void sb_ring_strike_out(const struct sb_bag *bag, uint32_t queue, uint64_t words[], uint32_t count);

#endif
