/*
 * Fan-out: one buffer in several queues. Each queue gets a *reference* of it, which is a word of
 * its own that is queued, received, sent on and redelivered just as a slot's word is (queue.h). A
 * reference that is not in use is PARKED. To send a word, which is a buffer's or a reference's, to
 * n queues:
 *
 *   1. The word goes to LEAVING.
 *   2. The sender claims n references, as LEAVING. It writes each one's header, then its parent.
 *   3. It commits: the word becomes FANNED_OUT.
 *   4. It queues each reference. Anyone may do this and the next step, once the word is committed.
 *   5. If the word is a reference, it is given up.
 *
 * Whoever gives up a reference then takes the buffer back, if no other reference is in use. The
 * tempting design counts the readers, and a death between a reference's end and the count would
 * lose the buffer. Here a death leaves:
 *
 *   before 3          references whose parent is not FANNED_OUT, which the daemon gives up. No
 *                     queue has the message, and the word is reclaimed as any dead sender's is
 *   after 3           references that the daemon queues, so every queue has it
 *   after giving up   a FANNED_OUT buffer with no reference in use, which the daemon frees
 *
 * Orderings (S): a reference is given up, and then the others are read. Both are sequentially
 * consistent, so of two that finish together one sees the other. That also orders every reader
 * before the buffer's next holder.
 */
#ifndef SB_SHM_FAN_OUT_H
#define SB_SHM_FAN_OUT_H

#include "shm/queue.h"

/*
 * Steps 1 to 4; the queue in `info` is ignored. Gives 0 and the FANNED_OUT word, or -ESTALE. After
 * -ENOSPC, -EPIPE, or -EMLINK if too few references are left, the lease is as it was.
 */
int sb_fan_out(const struct sb_bag *bag, struct sb_grant *sent, const uint32_t queues[],
               uint32_t count, const struct sb_message_info *info);

/* False if the reference's word is not this one any more. */
bool sb_reference_give_up(const struct sb_bag *bag, uint32_t reference, uint64_t word);

/*
 * Takes a FANNED_OUT buffer whose references have all been given up: as a lease of this member's
 * or, with SB_NONE, as SB_TAKEN_BACK.
 */
bool sb_references_take_buffer(const struct sb_bag *bag, uint32_t buffer, uint32_t member,
                               struct sb_grant *grant);

/* The queue for which step 2 has made this reference ready, or SB_NONE. */
uint32_t sb_reference_pending_queue(const struct sb_bag *bag, uint32_t reference, uint64_t word);

/* For the daemon: step 4 for one reference, if it is due; and 4 and 5 for all that are. */
bool sb_reference_complete(const struct sb_bag *bag, uint32_t reference);
void sb_references_complete(const struct sb_bag *bag);

/*
 * A lease names its buffer's slot, so a reference's word is kept there in a form that no slot's
 * word can have, and the fast paths refuse it. The second function undoes the first for such a
 * lease, and leaves any other alone.
 */
uint64_t sb_reference_lease_word(const struct sb_bag *bag, struct sb_grant grant);
struct sb_grant sb_reference_of_lease(const struct sb_bag *bag, struct sb_grant lease,
                                      uint32_t member);

static inline bool sb_is_reference_lease(uint64_t lease_word)
{
    return (lease_word & SB_STATE_MASK) == SB_STATE_MASK;
}

#endif
