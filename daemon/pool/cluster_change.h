/*
 * Changing a pool on all hosts of its cluster. Each change goes to etcd, and this host takes it
 * from there as the others do. SB_TRY_AGAIN means that another host changed the pool meanwhile.
 */
#ifndef SB_POOL_CLUSTER_CHANGE_H
#define SB_POOL_CLUSTER_CHANGE_H

#include "daemon/pool/make.h"

/*
 * `spec` is as for pool_change(). This host's own settings change first, since they may be what
 * lets it reach etcd. Of the shared ones, only those in `is_named` change. A daemon that
 * `is_starting` has nobody to tell of a failure, so it waits for the host to join, however long.
 */
void cluster_change_settings(struct pool *pool, struct pool_spec *spec,
                             const bool is_named[SB_KEY_COUNT], bool is_starting,
                             struct completion completion);
void cluster_change_state(struct pool *pool, bool paused, const struct drains *drains,
                          struct completion completion);

/* It fails with -EBUSY, and names a host, if another has a claim on one of these drained values. */
void cluster_find_claims(struct pool *pool, const struct drains *drains,
                         struct completion completion);

void cluster_destroy(struct pool *pool, bool by_force, struct completion completion);
void cluster_forget_host(struct pool *pool, const char *host, struct completion completion);

#endif
