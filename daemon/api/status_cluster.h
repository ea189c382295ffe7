/* The part of a report that is about a pool's cluster. */
#ifndef SB_API_STATUS_CLUSTER_H
#define SB_API_STATUS_CLUSTER_H

#include "daemon/api/entry_sink.h"
#include "daemon/pool/pool.h"

/* Comes after the pool's own slots have been counted. It does nothing for a pool of one host. */
void status_put_cluster(struct entry_sink *out, struct pool *pool, struct sb_report_pool *totals);

#endif
