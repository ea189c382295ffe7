/* The fixed limits and sizes that both the messages and the shared memory depend on. */
#ifndef SB_COMMON_LIMITS_H
#define SB_COMMON_LIMITS_H

#include <stdint.h>

#define SB_LAYOUT_VERSION 2u /* of the segment, and of what goes over the socket */

#define SB_MAX_SLOTS (1u << 20)
#define SB_MAX_CONNECTIONS 4096u    /* in one pool */
#define SB_MAX_CLUSTER_SLOTS 16384u /* each is a key in etcd, which every host watches */
#define SB_MAX_POOL_BYTES (UINT64_C(1) << 44)
#define SB_MAX_MEMBERS 4096u
#define SB_MAX_WAITERS 4096u
#define SB_MAX_POOLS 1024u
#define SB_MAX_QUEUES 32u
#define SB_QUEUE_NAME_SIZE 64u
#define SB_VALUE_SIZE 256u /* a token's value and its NUL */
#define SB_DESCRIPTION_SIZE 256u
#define SB_USER_NAME_SIZE 64u
#define SB_MAX_COMMAND 32768u /* how much of a job's command the daemon keeps */
#define SB_MAX_PASSWORD 510u
#define SB_MAX_POSTGRES_PASSWORD 8191u /* a cloud's login tokens are long */

#define SB_NONE UINT32_MAX /* no slot, cell or member */

/* Bucket N counts the waits of under 2^N microseconds; the last, all the rest. */
#define SB_WAIT_BUCKETS 39u

/* Bucket N counts the leases of up to 2^N times this; the last, all the rest. */
#define SB_SHORT_HOLD_NS INT64_C(250000000)
#define SB_HOLD_BUCKETS 21u

static inline uint32_t sb_min(uint32_t a, uint32_t b)
{
    return a < b ? a : b;
}

#endif
