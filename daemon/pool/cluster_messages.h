/* Keeping a cluster pool's helper running, and acting on what it says. */
#ifndef SB_POOL_CLUSTER_MESSAGES_H
#define SB_POOL_CLUSTER_MESSAGES_H

#include "daemon/pool/cluster.h"

/* Sets pool->cluster if the settings name one. For a pool that is adopted, before its first update.
 */
int cluster_prepare(struct pool *pool, struct sb_error *error);

/* Starts or stops the helper, as the pool's state requires. It does nothing for a local pool. */
void cluster_supervise(struct pool *pool);

/* For a pool that has a new helper. One that has never joined should not outlive a failure. */
void cluster_await_join(struct pool *pool, struct cluster_joiner joiner);

#endif
