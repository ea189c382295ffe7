/*
 * Queues, through which a holder sends a filled slot to a receiver. Such a slot is a message.
 *
 *   HELD --begin--> LEAVING --commit--> QUEUED --claim--> HELD with SB_MESSAGE
 *                      ^                  ^                  |  |
 *                      |                  +-- redeliver -----+  |  its holder died
 *                      +----------------------------------------+  sent on
 *
 * The word is still the only truth. A message is sent once its word is QUEUED, and is received by
 * the CAS that makes the word HELD. Its length and queue are in one of the slot's two message
 * headers; a send writes the other one than the message came with.
 *
 * Each queue has a ring, which only tells receivers in which order to try the words. A sender
 * pushes after it has committed, by one CAS on the entry at the tail. Anyone may move the head or
 * the tail past an entry that is done with. So a dead or stopped sender cannot leave a reserved
 * entry empty, and nobody waits for anybody. A death leaves:
 *
 *   before the commit    a slot that names the dead member. It is freed or, if it had been
 *                        received, delivered again from the header that the send did not touch
 *   before the push      a QUEUED word that is in no ring, which sb_queues_repair() pushes
 *   before the wake-up   a message beside a sleeping receiver, whom the daemon's scan wakes
 *
 * Orderings (Q): the commit is a release and the claim an acquire, as (P) in slot.h; that carries
 * the header and the data. The push and the reading of the ring are the (W) of cell.h.
 */
#ifndef SB_SHM_QUEUE_H
#define SB_SHM_QUEUE_H

#include "shm/slot.h"

struct sb_message_info {
    uint64_t length;
    uint32_t queue;
    uint32_t redeliveries;
};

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

/* False if the lease had ended. */
bool sb_queue_send(const struct sb_bag *bag, uint32_t index, uint64_t granted, uint32_t queue,
                   uint64_t length);

/* 0, 1, or 2 for more than one. */
uint32_t sb_queue_backlog(const struct sb_bag *bag, uint32_t queue);
bool sb_queue_claim(const struct sb_bag *bag, uint32_t queue, uint32_t member,
                    struct sb_grant *grant);

/* For a word that has a holder, and SB_MESSAGE. */
struct sb_message_info sb_message_info_of(const struct sb_bag *bag, uint32_t index, uint64_t word);

/* For the daemon: puts a dead receiver's slot back at the head of its queue. */
bool sb_queue_redeliver(const struct sb_bag *bag, uint32_t index, uint64_t granted);

/* Undoes a claim. A redelivered message keeps its position and flag; any other goes last. */
void sb_queue_put_back(const struct sb_bag *bag, struct sb_grant grant);

/* Makes the rings agree with the words below `high_water`, which fit in scratch. */
void sb_queues_repair(const struct sb_bag *bag, uint64_t scratch[], uint32_t high_water);

#endif
