/* What requests do for a pool in a cluster that they do not for a local one. */
#ifndef SB_API_CLUSTER_REQUESTS_H
#define SB_API_CLUSTER_REQUESTS_H

#include "daemon/api/request.h"

/* Whether a client has made the pool, and it has yet to join its cluster. */
bool cluster_is_unproven(const struct pool *pool);

/*
 * For a create that has made such a pool: waits for it to join, and destroys it if it cannot, or if
 * the cluster has other slots. `then` hears of the outcome, with the request as its context.
 */
int join_cluster(struct request *request, struct pool *pool,
                 void (*then)(void *request, int rc, const struct sb_error *error));

int serve_forget_host(struct request *request);

#endif
