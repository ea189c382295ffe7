#include "daemon/pool/expiry.h"

#include <sys/stat.h>

#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/pool/cluster.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/make.h"
#include "daemon/pool/temporary.h"
#include "shm/bag_ops.h"

/* For whoever has just created the pool, or started this daemon, to join. */
#define LEAST_NOTICE_NS SB_SECOND
#define DORMANT_AFTER_NS (3 * SB_SECOND) /* longer than a program takes to restart */

static int64_t unused_ns(const struct pool *pool)
{
    struct stat table;
    struct timespec now;
    if (fstat(pool->members.table, &table) < 0 || clock_gettime(CLOCK_REALTIME, &now) < 0 ||
        now.tv_sec < table.st_mtim.tv_sec)
        return 0;
    return (now.tv_sec - table.st_mtim.tv_sec) * SB_SECOND + now.tv_nsec - table.st_mtim.tv_nsec;
}

/* Destroying it would lose its messages, pause or drains, or fail a client that is logging in. */
static bool is_needed(struct pool *pool)
{
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    return pool->members.count || pool->state != POOL_OPEN || pool->record.paused ||
           pool->record.drains.count || (lifecycle && lifecycle->trials.count) ||
           cluster_is_joining(pool) ||
           (pool->segment.queue_count && sb_count_usage(pool_bag(pool)).queued);
}

/* Housekeeping watches again a pool that is spared here. */
static void expire(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, expiry);
    int64_t limit_ns = (int64_t)pool->settings.number[SB_SET_EXPIRE_AFTER];
    if (!limit_ns || is_needed(pool))
        return;
    /* It could not leave its cluster, and so could be neither used nor made again. */
    if (pool->cluster && pool->cluster->claims.count &&
        cluster_state_of(pool->cluster).state != CLUSTER_JOINED) {
        log_seldom("pool %s: it expires only once this host can leave its cluster", pool->name);
        return;
    }
    log_line("pool %s: expired, after %s with no member", pool->name, sb_time_text(limit_ns).text);
    pool_destroy(pool, false, (struct completion){pool_log_failure, NULL});
}

static bool may_become_dormant(const struct pool *pool)
{
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    return pool_is_open(pool) && sb_kind_traits(pool->settings.kind)->has_connections &&
           lifecycle && !lifecycle->policy.is_dormant;
}

/* Its connections would count against the server's limit, and its failed logins fill the log. */
static void become_dormant(struct pool *pool)
{
    log_line("pool %s: nobody uses it, so it keeps no connection", pool->name);
    pool->capacity.lifecycle->policy.is_dormant = true;
    timer_start(&pool->capacity.timer, 0);
}

static void on_dormancy_due(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, expiry);
    if (pool->members.count || !may_become_dormant(pool))
        return;
    become_dormant(pool);
    expiry_watch(pool);
}

void expiry_watch(struct pool *pool)
{
    if (pool_is_temporary(pool) && !temporary_awaits_member(pool)) {
        temporary_watch(pool);
        return;
    }
    int64_t limit_ns = (int64_t)pool->settings.number[SB_SET_EXPIRE_AFTER];
    if (!limit_ns || pool->members.count || pool->expiry.pending)
        return;
    bool dormancy_is_next = limit_ns > DORMANT_AFTER_NS && may_become_dormant(pool);
    if (dormancy_is_next && unused_ns(pool) >= DORMANT_AFTER_NS) {
        become_dormant(pool); /* before a new daemon has dialled for it */
        dormancy_is_next = false;
    }
    int64_t left_ns = (dormancy_is_next ? DORMANT_AFTER_NS : limit_ns) - unused_ns(pool);
    pool->expiry.on_time = dormancy_is_next ? on_dormancy_due : expire;
    timer_start(&pool->expiry, left_ns > LEAST_NOTICE_NS ? left_ns : LEAST_NOTICE_NS);
}

void expiry_put_off(struct pool *pool)
{
    timer_stop(&pool->expiry);
    struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (lifecycle && lifecycle->policy.is_dormant) {
        lifecycle->policy.is_dormant = false;
        timer_start(&pool->capacity.timer, 0);
    }
    if (pool->settings.number[SB_SET_EXPIRE_AFTER])
        futimens(pool->members.table, NULL);
    expiry_watch(pool);
}
