/* Passing buffers on through a pool's queues. */
#include <errno.h>
#include <string.h>

#include "client/lib/acquire.h"
#include "client/lib/bias.h"
#include "shm/queue.h"

SB_EXPORT int slotbag_queue(struct slotbag *pool, const char *name)
{
    if (!pool || !name)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_queue: the pool or the name is NULL");
    const struct sb_handle *handle = sb_handle_of(pool);
    for (uint32_t queue = 0; queue < handle->bag.queue_count; queue++)
        if (!strncmp(handle->bag.queues[queue].name, name, SB_QUEUE_NAME_SIZE))
            return (int)queue;
    return sb_fail(&sb_last_error, -ENOENT, "pool '%s' has no queue '%.64s'%s", handle->join.name,
                   name, handle->bag.queue_count ? "" : ", nor any: it was made without `queues`");
}

SB_EXPORT int slotbag_send(struct slotbag *pool, struct slotbag_lease *lease, int queue,
                           size_t length)
{
    if (!pool || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_send: the pool or the lease is NULL");
    const struct sb_handle *handle = sb_handle_of(pool);
    if (sb_check_queue(pool, queue) < 0)
        return -EINVAL;
    if (!sb_lease_is_ours(pool, lease))
        return sb_stale(pool, lease);
    if (length > pool->size)
        return sb_fail(&sb_last_error, -EINVAL,
                       "pool '%s': cannot send %zu bytes in a buffer of %zu", handle->join.name,
                       length, pool->size);
    if (atomic_load(&sb_header(&handle->bag)->closed))
        return sb_fail(&sb_last_error, -ESHUTDOWN, "pool '%s' was destroyed", handle->join.name);
    if (sb_bias_of(pool, lease->index))
        sb_bias_give_up(pool);
    if (!sb_queue_send(&handle->bag, lease->index, lease->private_words[SB_LEASE_WORD],
                       (uint32_t)queue, length))
        return sb_stale(pool, lease);
    return 0;
}

/* With nobody in line there is no turn to respect, so a scan would only read the ring twice. */
static bool claim_if_no_waiters(struct slotbag *pool, uint32_t queue, struct sb_grant *grant)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    return !atomic_load(&sb_header(bag)->closed) && !sb_cells_any(bag) &&
           sb_queue_claim(bag, queue, pool->member, grant);
}

int sb_recv(struct slotbag *pool, int queue, int timeout_ms, struct slotbag_lease *lease,
            const struct sb_interrupt *interrupt)
{
    if (!pool || !lease)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_recv: the pool or the lease is NULL");
    int rc = sb_check_queue(pool, queue);
    if (rc == 0)
        rc = sb_check_borrow(pool, 1, timeout_ms);
    if (rc < 0)
        return rc;
    struct sb_grant grant;
    return claim_if_no_waiters(pool, (uint32_t)queue, &grant)
               ? sb_accept_grant(pool, grant, timeout_ms, lease)
               : sb_acquire(pool, 1, (uint32_t)queue, timeout_ms, lease, interrupt);
}

SB_EXPORT int slotbag_recv(struct slotbag *pool, int queue, int timeout_ms,
                           struct slotbag_lease *lease)
{
    return sb_recv(pool, queue, timeout_ms, lease, NULL);
}
