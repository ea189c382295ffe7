/* Joining a pool, and mapping it. */
#ifndef SB_LIB_MEMBERSHIP_H
#define SB_LIB_MEMBERSHIP_H

#include "client/lib/handle.h"

/* Makes this process a member if, being a forked child, it is not one yet. */
int sb_ensure_joined(struct slotbag *pool, int timeout_ms);
/* Brings a granted slot within the fast paths' limit. */
int sb_cover_slot(struct slotbag *pool, uint32_t index);
/* Releases all the memory and descriptors of a handle. */
void sb_free_handle(struct slotbag *pool);

/*
 * For each open pool, the slot that this thread tries first: the top of a stack of those that it
 * has returned, linked through sb_slot.order. Only a hint, so handles may share an entry. While the
 * top is a biased slot, the thread's biases say so instead.
 */
struct sb_recent {
    uint32_t slot;
    uint32_t generation; /* at the thread's last search */
};

extern SB_THREAD_LOCAL struct sb_recent sb_recents[SB_RECENT_POOLS];

#endif
