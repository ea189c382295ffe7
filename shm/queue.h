/*
 * Queues, through which a holder sends a filled slot to a receiver. Such a slot is a message.
 *
 *   HELD --begin--> LEAVING --commit--> QUEUED --claim--> HELD with SB_MESSAGE
 *                      ^                                     |
 *                      +-------------------------------------+  sent on, put back, or failed
 *
 * The word is still the only truth. A message is sent once its word is QUEUED, and is received by
 * the CAS that makes the word HELD. The ring (ring.h) gives the order. A message that comes back is
 * older than any in the ring and is too rare to need one, so its word has SB_REDELIVERED, and
 * receivers look for that. So do dead letters, which have failed too often. A death leaves:
 *
 *   before the commit    a slot that names the dead member. It is freed or, if it had been
 *                        received, delivered again from the header that the send did not touch
 *   before the push      a QUEUED word that is in no ring, which sb_queues_repair() pushes
 *   before the wake-up   a message beside a sleeping receiver, whom the daemon's scan wakes
 *
 * All of this works on references (fan_out.h) as it does on slots.
 */
#ifndef SB_SHM_QUEUE_H
#define SB_SHM_QUEUE_H

#include "shm/message.h"
#include "shm/ring.h"

#define SB_WORK_PER_WORD INT64_C(8) /* a large pool's words are not in the cache, as cells are */

/* The word that a lease, or a reference, has once it is sent. */
static inline uint64_t sb_word_queued(uint64_t word, uint32_t queue)
{
    return sb_word_moved(word, SB_QUEUED, queue) | sb_other_header(word);
}

static inline bool sb_queue_is_finished(const struct sb_bag *bag, uint32_t queue)
{
    return atomic_load(&sb_queue_state_of(bag, queue)->finished);
}

/* A queue's own message is no new one, whether it is tried again or was a dead letter. */
static inline bool sb_queue_owns(const struct sb_bag *bag, uint32_t queue, uint32_t index,
                                 uint64_t granted)
{
    return sb_word_is_message(granted) &&
           sb_message_info_of(bag, index, granted).queue % SB_MAX_QUEUES == queue;
}

/* (F) in stream.h: a sender asks this once receivers can see that its message is coming. */
static inline bool sb_queue_refuses(const struct sb_bag *bag, uint32_t queue, uint32_t index,
                                    uint64_t granted)
{
    return sb_queue_is_finished(bag, queue) && !sb_queue_owns(bag, queue, index, granted);
}

/* Pays for a walk of the words out of the daemon's work budget. False if that has run out. */
static inline bool sb_may_walk_words(const struct sb_bag *bag)
{
    if (!bag->work_budget)
        return true;
    bool may = *bag->work_budget > 0;
    struct sb_word_walk walk = sb_walk_words(bag);
    *bag->work_budget -= SB_WORK_PER_WORD * (walk.slot_end + walk.end - walk.reference_first);
    return may;
}

/* Writes the header for that word. It sets the position in `info`. */
int sb_queue_address(const struct sb_bag *bag, uint32_t index, uint64_t word,
                     struct sb_message_info *info);
/* Commits, pushes and wakes. To keep the sender's order, it pushes even if another committed. */
void sb_queue_commit(const struct sb_bag *bag, uint32_t index, uint64_t leaving, uint32_t queue);

/* All of a send: 0, -ESTALE if the lease had ended, or -ENOSPC or -EPIPE with it as it was. */
int sb_queue_send(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                  struct sb_message_info *info);

/*
 * What there is for the waiters of a line (layout.h): 0, 1, or 2 for more than one. A claim of room
 * gives a grant whose index is SB_NONE.
 */
uint32_t sb_queue_backlog(const struct sb_bag *bag, uint32_t line);
bool sb_queue_claim(const struct sb_bag *bag, uint32_t line, uint32_t member,
                    struct sb_grant *grant);

/* Takes the oldest message as a plain lease, provided that `keep` newer ones are queued. */
bool sb_queue_remove(const struct sb_bag *bag, uint32_t queue, uint32_t keep, uint32_t member,
                     struct sb_grant *grant);

/* Of messages or of dead letters. For a moment after a stall it may count a message twice. */
uint32_t sb_queue_depth(const struct sb_bag *bag, uint32_t queue);

/*
 * For a message that is LEAVING, or whose holder is dead: puts it back at the head of its queue or,
 * if it has failed too often, among the dead letters. False if it is to be dropped instead, and is
 * the caller's to free.
 */
bool sb_queue_put_back(const struct sb_bag *bag, uint32_t index, uint64_t word, bool failed);

/* Makes the rings agree with the words. The scratch is zeroed, and has walk.end entries. */
void sb_queues_repair(const struct sb_bag *bag, struct sb_word_walk walk, uint64_t scratch[]);

#endif
