/* The steps that follow any change in a cluster pool's words, claims, orders or settings. */
#ifndef SB_POOL_CLUSTER_RUN_H
#define SB_POOL_CLUSTER_RUN_H

#include "daemon/pool/cluster.h"

/* For an open pool. It does all that the pool's lifecycle needs too. */
void cluster_run(struct cluster *cluster);

/* Takes the place of that for a destroyed pool. */
void cluster_want_nothing(struct cluster *cluster);

/* For a destroyed pool in which nothing is held or made. False if the file cannot be changed. */
bool cluster_give_up_all(struct cluster *cluster);

/* For the daemon's exit: a pool with no members gives up what it can without destroying anything.
 */
void clusters_give_up_unused(void);

#endif
