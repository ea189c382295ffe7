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

/* Each of these takes the word that is held, which may be a reference's: 0, or -ESTALE. */
int sb_put_back_message(struct slotbag *pool, struct sb_grant held, bool failed);
/* The last one also returns the buffer. */
int sb_end_reference(struct slotbag *pool, struct sb_grant reference);

/* Throws a queue's oldest message away, provided that `keep` newer ones are queued. 1 if it did. */
int sb_remove_oldest(struct slotbag *pool, uint32_t queue, uint32_t keep);

/* For a member that is leaving. Its messages and tickets fare as they would at its death. */
void sb_end_all_leases(struct slotbag *pool);

#endif
