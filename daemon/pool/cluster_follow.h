/* Making this host's pool what the cluster's definition says. */
#ifndef SB_POOL_CLUSTER_FOLLOW_H
#define SB_POOL_CLUSTER_FOLLOW_H

#include "daemon/pool/cluster.h"
#include "daemon/pool/make.h"

/* Takes a CLUSTER_DEFINITION. One that the pool cannot take now is kept. */
int cluster_follow(struct cluster *cluster, struct cluster_message *message,
                   struct sb_error *error);
/* Tries that one again. */
void cluster_follow_again(struct cluster *cluster);

/* As pool_change(), which never has to wait for a pool in a cluster. */
int cluster_change_here(struct pool *pool, struct pool_spec *spec, struct sb_error *error);

#endif
