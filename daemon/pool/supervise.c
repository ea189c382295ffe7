#include "daemon/pool/supervise.h"

#include <errno.h>
#include <string.h>

#include "daemon/pool/cluster_messages.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/expiry.h"
#include "daemon/pool/fit.h"
#include "daemon/pool/reclaim.h"

bool pool_advance(struct pool *pool)
{
    pool_release_guard_soon(pool);
    pool_shut_if_damaged(pool);
    expiry_watch(pool);
    cluster_supervise(pool);
    if ((pool->state != POOL_SHUT && pool->state != POOL_CLEARING) || pool->members.count)
        return pool_is_open(pool);
    if (pool_is_temporary(pool))
        return false; /* it is destroyed instead */
    /* Holders that the daemon has no record of may still be using the tokens. */
    if (pool_check_guard(pool, &pool->trouble) < 0)
        return false;
    pool->state = POOL_CLEARING;
    if (pool->capacity.lifecycle && !lifecycle_clear(pool->capacity.lifecycle))
        return false;
    pool_drop_lifecycle(pool);
    pool->state = POOL_SHUT;
    pool_remake(pool);
    cluster_supervise(pool);
    return pool_is_open(pool);
}

static void on_pending_members(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, members.on_pending);
    reclaim_pending(pool);
    pool_advance(pool);
    fit_to_members(pool);
}

static void on_thread_end(struct process_watch *process, uint32_t tid, int64_t valid_ns)
{
    reclaim_thread(CONTAINER_OF(process, struct member, process), tid, valid_ns, SB_SEEN_BY_EBPF);
}

static void on_lifecycle_timer(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, capacity.timer);
    if (pool->state == POOL_DESTROYING)
        pool_continue_destroying(pool);
    else if (pool->state == POOL_CLEARING && lifecycle_clear(pool->capacity.lifecycle))
        pool_advance(pool);
    else if (pool_is_open(pool) && pool->cluster)
        cluster_run_soon(pool->cluster);
    else if (pool_is_open(pool) && pool->capacity.is_adjusting)
        capacity_update(&pool->capacity);
    else if (pool_is_open(pool))
        lifecycle_run(pool->capacity.lifecycle);
}

struct pool *pool_add_supervised(const char *name)
{
    struct pool *pool = pool_add(name);
    if (pool) {
        pool->members.on_pending.on_time = on_pending_members;
        pool->members.on_thread_end = on_thread_end;
        pool->capacity.timer.on_time = on_lifecycle_timer;
    }
    return pool;
}

void pool_create(const char *name, struct pool_spec *spec, struct completion completion)
{
    bool is_full = pool_count >= SB_MAX_POOLS;
    struct pool *pool = is_full ? NULL : pool_add_supervised(name);
    if (pool) {
        char own_name[SB_NAME_SIZE]; /* the completion may free `name`, or the pool */
        memcpy(own_name, pool->name, sizeof(own_name));
        pool_make(pool, spec, completion);
        if ((pool = pool_find(own_name)))
            cluster_supervise(pool);
        return;
    }
    struct sb_error error;
    int rc =
        is_full ? sb_fail(&error, -ENOSPC, "pool '%s': the daemon has %u pools, which is the limit",
                          name, SB_MAX_POOLS)
                : sb_fail(&error, -ENOMEM, "pool '%s': the daemon is out of memory", name);
    completion.report(completion.context, rc, &error);
}
