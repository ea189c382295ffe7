/* The ways in which a lease ends off the fast path, and what the pool's rules add to each. */
#ifndef SB_LIB_ENDING_H
#define SB_LIB_ENDING_H

#include "client/lib/handle.h"

/* 0 or -ESTALE. */
int sb_end_lease(struct slotbag *pool, uint32_t index, uint64_t granted, enum sb_lease_end ending);
/* Ends a slotbag_local lease whose thread is ending, perhaps in the middle of using it. */
void sb_end_with_thread(struct slotbag *pool, const struct slotbag_lease *lease);
/* Undoes a claim that its caller never saw. */
void sb_put_back(struct slotbag *pool, struct sb_grant grant);

#endif
