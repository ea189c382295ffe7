/*
 * `expire_after`. A pool's member table is written whenever a member joins or leaves, so its time
 * of modification says since when the pool has been unused, to a later daemon too. Long before
 * it expires, a pool of connections becomes dormant, and closes them.
 */
#ifndef SB_POOL_EXPIRY_H
#define SB_POOL_EXPIRY_H

#include "daemon/pool/pool.h"

/* If the pool has no members, starts the countdown, or a temporary pool's end. */
void expiry_watch(struct pool *pool);
/* Starts it anew: somebody has asked for the pool or changed it, and may be about to join. */
void expiry_put_off(struct pool *pool);

#endif
