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

#endif
