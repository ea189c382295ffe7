/*
 * The end of a stream. A queue that has finished takes no new messages. It has ended once none of
 * its messages is queued or held either, since a held one comes back if its receiver fails.
 *
 * A thread that holds some of those messages would wait for itself, and two such threads for each
 * other. So each message is marked with its receiver, and for that thread the stream ends as soon
 * as nothing is queued.
 *
 * Orderings (F): a sender shows where its message is going, and then reads `finished`. A receiver
 * reads `finished`, and then the words. All four steps are sequentially consistent, so the send is
 * refused, or the receiver waits for it.
 *
 * Finishing and consuming each change something and then read the signals, as (W) in cell.h. If
 * their caller dies in between, the daemon's scan for the waiters wakes them.
 */
#ifndef SB_SHM_STREAM_H
#define SB_SHM_STREAM_H

#include "shm/queue.h"

#define SB_THREAD_NUMBERS (1u << 16)

void sb_stream_set_finished(const struct sb_bag *bag, uint32_t queue, bool finished);

/* `thread` tells a member's threads apart, and is not 0. The state's bits are left clear. */
static inline uint64_t sb_receiver_mark(uint64_t granted, uint32_t thread)
{
    return (granted & SB_GENERATION_MASK) | (uint64_t)thread << 4;
}

/* Relaxed: only that thread, or one that it has synchronised with, acts on it. */
static inline void sb_mark_receiver(const struct sb_bag *bag, uint32_t index, uint64_t granted,
                                    uint32_t thread)
{
    atomic_store_explicit(&sb_slot_at(bag, index)->receiver, sb_receiver_mark(granted, thread),
                          memory_order_relaxed);
}

/* Marks a message for all of its member's threads, since one often imports for another. */
void sb_stream_note_imported(const struct sb_bag *bag, struct sb_grant grant);

/* For a waiter of this line that has found nothing. With a `thread` of 0, it holds no message. */
bool sb_stream_has_ended(const struct sb_bag *bag, uint32_t line, uint32_t member, uint32_t thread);

void sb_stream_wake_if_ended(const struct sb_bag *bag, uint32_t queue);

/* For whoever has consumed a message of this queue, or failed to send one. SB_NONE is for none. */
static inline void sb_stream_note_consumed(const struct sb_bag *bag, uint32_t queue)
{
    if (sb_has_queue(bag, queue) && sb_queue_is_finished(bag, queue))
        sb_stream_wake_if_ended(bag, queue);
}

#endif
