/*
 * What any host may do for the rest: note who is silent, forget those that have timed out, withdraw
 * offers that were not taken, and end a recovery. Each host waits a little longer than the last.
 */
#ifndef SB_CLUSTER_SHARED_TASKS_H
#define SB_CLUSTER_SHARED_TASKS_H

#include "daemon/cluster/helper.h"

/* Whether the deadline of a host with host_timeout has passed (step 7 in helper.h). */
bool has_timed_out(struct helper *helper, const struct host *host);
/* It needs a session. */
void do_shared_tasks(struct helper *helper);

#endif
