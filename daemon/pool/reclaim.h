/*
 * What follows a death. A member that something has happened to is pending (member.h). Then:
 *
 *   1. reclaim_level_of() decides what may be taken from it: nothing yet, its cells, or its slots.
 *   2. Its cells are vacated, so that nothing is offered to the dead.
 *   3. One scan frees its slots, or hands them to the lifecycle, or redelivers their messages.
 *   4. The daemon scans for the waiters, and wakes those who can now be served.
 *   5. The observer is told, and the member is removed once its lock is free.
 *
 * The scan also mends the hints, and a death between a CAS and its wake-up. Each step may be done
 * twice, so a daemon that is killed on the way leaves nothing that its successor misses.
 */
#ifndef SB_POOL_RECLAIM_H
#define SB_POOL_RECLAIM_H

#include "daemon/pool/pool.h"

void reclaim_pending(struct pool *pool);
/* Checks every member, and scans the pool even if all are alive. */
void reclaim_all(struct pool *pool);

/* For one thread of a living member. Stops at valid_ns, and leaves the rest to the sweep. */
void reclaim_thread(struct member *member, uint32_t tid, int64_t valid_ns,
                    enum sb_detector detector);

#endif
