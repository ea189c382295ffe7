/* The host's lease in etcd, and the deadline that follows from it. */
#ifndef SB_CLUSTER_LEASE_H
#define SB_CLUSTER_LEASE_H

#include "daemon/cluster/helper.h"

/* True once the helper has a lease for that timeout. It renews any other no more. */
bool lease_obtain(struct helper *helper, int64_t timeout_ns);
/* Renews it when that is due, and tells the daemon of each new deadline. */
void lease_keep(struct helper *helper);
/* The timeout that the host's record should have, which now has `obeyed_ns`. */
int64_t lease_next_timeout(const struct helper *helper, int64_t obeyed_ns);
/* Whether the record has the timeout that it will keep. */
bool lease_is_settled(const struct helper *helper);
/* Ends it early. The daemon must have nothing that it could lend. */
void lease_revoke(struct helper *helper);

#endif
