/*
 * A pool of connections whose members say how many slots they want has the most that any of them
 * wants. So a redeploy with more takes effect at once, one with fewer when the last old worker has
 * gone, and workers of two sizes that respawn side by side do not change it back and forth.
 *
 * The pool is changed only when that maximum changes, so `slotbag set` holds until then.
 */
#ifndef SB_POOL_FIT_H
#define SB_POOL_FIT_H

#include "daemon/pool/pool.h"

/* Notes the wish for each member of the peer's process, and fits the pool. */
int fit_want(struct pool *pool, const struct peer *peer, uint32_t slots, struct sb_error *error);
void fit_to_members(struct pool *pool);

#endif
