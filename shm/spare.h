/*
 * The state of a buffer's pages, and the spares that keep part of it while it gets new ones.
 *
 * A spare's use names a slot, not a member, and says which chunk of the buffer it has. So whoever
 * holds that slot owns the spare, and a death passes it on with the slot. Only the slot's holder,
 * or the daemon while the slot is parked, calls any of this; the slot's word orders them (P).
 */
#ifndef SB_SHM_SPARE_H
#define SB_SHM_SPARE_H

#include "shm/bag.h"

/* A lease flag that no lease shows. The bit means this only outside a queue, where it is unused. */
#define SB_CHECK_PAGES SB_REDELIVERED

static inline enum sb_pages sb_pages_of(const struct sb_bag *bag, uint32_t index)
{
    return (enum sb_pages)atomic_load(&sb_slot_at(bag, index)->pages);
}

static inline void sb_pages_mark_stale(const struct sb_bag *bag, uint32_t index)
{
    atomic_store(&sb_slot_at(bag, index)->pages, SB_PAGES_STALE);
}

/* Also frees the slot's spare. SB_PAGES_UNRESERVED must be set before a buffer is punched. */
void sb_pages_set(const struct sb_bag *bag, uint32_t index, enum sb_pages pages);

/* Both give a spare's number, or SB_NONE. */
uint32_t sb_spare_find(const struct sb_bag *bag, uint32_t index);
uint32_t sb_spare_claim(const struct sb_bag *bag, uint32_t index);
void sb_spare_free(const struct sb_bag *bag, uint32_t spare);

/* The chunk whose only whole copy may be in the spare, or SB_NONE. */
uint32_t sb_spare_chunk(const struct sb_bag *bag, uint32_t spare);
void sb_spare_set_chunk(const struct sb_bag *bag, uint32_t spare, uint32_t index, uint32_t chunk);

#endif
