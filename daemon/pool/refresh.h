/*
 * Replacing every slot that has been made. A refresh only notes the time, in the record; the policy
 * destroys what is older, as each slot is idle or comes back.
 */
#ifndef SB_POOL_REFRESH_H
#define SB_POOL_REFRESH_H

#include "daemon/pool/pool.h"

/* These are for an open pool of a kind that is made. */

int refresh_now(struct pool *pool, struct sb_error *error);

/*
 * For a client that has lost faith in its connections, as all of them do after a failover. Nothing
 * is made again until it is wanted. When many processes ask together, the first few are served at
 * once, and the rest share one refresh a second.
 */
int refresh_on_demand(struct pool *pool, pid_t asker, struct sb_error *error);

/*
 * For a record that is to have another `create`: gives it the next version, and new old_commands,
 * with the pool's `destroy` and those that tokens still need. They are the caller's even on
 * failure.
 */
int refresh_keep_old_destroy(const struct pool *pool, struct record *record,
                             struct sb_error *error);

#endif
