/*
 * Settling a pool after a death: free the dead member's cells and slots, mend the hints, and wake
 * whoever can now be served. That also mends a death between a CAS and its wake-up. Each step may
 * be done twice, so a daemon that is killed on the way leaves nothing that its successor misses.
 */
#ifndef SB_POOL_RECLAIM_H
#define SB_POOL_RECLAIM_H

#include "daemon/pool/member.h"

/* Puts a member up for judgement. Deaths that come together share one pass over the words. */
void settle_soon(struct member *member);
void settle_on_time(struct timer *timer);

void settle(struct pool *pool);
/* Judges every member, and looks at the pool even if all are alive. */
void settle_all(struct pool *pool);

/* Takes one lease back as if its holder had died. */
void settle_lease(struct pool *pool, uint32_t index, uint64_t word);

/* For one thread of a living member. Stops, leaving the rest to the sweep, at valid_ns. */
void settle_thread(struct member *member, uint32_t tid, int64_t valid_ns);
void settle_thread_seen_by(enum sb_detector detector, struct member *member, uint32_t tid,
                           int64_t valid_ns);

#endif
