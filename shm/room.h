/*
 * Room in a queue that has a max_depth. A sender takes room before it commits, by raising the
 * queue's `admitted`: where the tail will be once every admitted sender has pushed. So senders that
 * come together cannot all take the last place.
 *
 * A sender that dies or stops between the two leaves `admitted` ahead of the tail. The daemon moves
 * it back when a whole sweep has passed with no change. If that sender was only stopped, its
 * message is then one more than the bound.
 *
 * Orderings: a receiver moves the head and then reads the signals, as (W) in cell.h.
 */
#ifndef SB_SHM_ROOM_H
#define SB_SHM_ROOM_H

#include "shm/cell.h"

static inline uint32_t sb_max_depth(const struct sb_bag *bag, uint32_t queue)
{
    return atomic_load(&sb_queue_state_of(bag, queue)->max_depth);
}

/*
 * A ring has room for each buffer, but not for all of their references, which can meet in one queue
 * as they are sent on. So where they could overflow it, sending one on waits as for a max_depth. It
 * leaves an entry for each buffer, whose first send need not ask. 0 is for no bound.
 */
static inline uint32_t sb_room_bound(const struct sb_bag *bag, uint32_t queue)
{
    uint32_t max_depth = sb_max_depth(bag, queue);
    uint32_t slots = sb_slot_count(bag);
    uint32_t in_ring = bag->ring_size - slots;
    return slots * bag->references.per_buffer <= in_ring ? max_depth
                                                         : sb_min(max_depth ?: in_ring, in_ring);
}

static inline bool sb_needs_room(const struct sb_bag *bag, uint32_t index, uint32_t queue)
{
    return sb_is_reference(bag, index) ? sb_room_bound(bag, queue) : sb_max_depth(bag, queue);
}

/* UINT32_MAX if the queue has no bound. */
uint32_t sb_room_left(const struct sb_bag *bag, uint32_t queue);
bool sb_room_take(const struct sb_bag *bag, uint32_t queue);
/* For a sender that took room, and will not push. */
void sb_room_give_back(const struct sb_bag *bag, uint32_t queue);

static inline void sb_room_made(const struct sb_bag *bag, uint32_t queue)
{
    if (sb_cells_any(bag) && sb_room_bound(bag, queue))
        sb_cells_wake_receiver(bag, queue + SB_ROOM);
}

/* For the daemon, once in each sweep. */
void sb_room_repair(const struct sb_bag *bag, uint32_t queue);

#endif
