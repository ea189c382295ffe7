/*
 * The daemon's part in host_timeout: it publishes the deadline (shm/deadline.h), and ends the
 * leases of a host that has gone too long without a renewal. All that it knows is in the segment,
 * so the next daemon carries on from there. A destroyed pool has a deadline for as long as it has
 * holders.
 */
#ifndef SB_POOL_DEADLINE_H
#define SB_POOL_DEADLINE_H

#include "daemon/pool/pool.h"

/*
 * For any pool that has been made, adopted or changed, before it is used. A new segment with
 * host_timeout lends nothing until it has had its first deadline.
 */
void pool_update_deadline(struct pool *pool);

/*
 * etcd may give the host's claims to others from `expires_ns`, by this process's CLOCK_BOOTTIME.
 * With a `timeout_ns` of 0 it never does.
 */
void pool_set_deadline(struct pool *pool, int64_t expires_ns, int64_t timeout_ns);

/*
 * Whether the other hosts may be told that this one obeys host_timeout. After `set` they may not,
 * for as long as some lease belongs to a member that has not noticed, and so would not end it.
 */
bool pool_can_obey_timeout(struct pool *pool);

#endif
