#include "daemon/pool/pool.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"
#include "shm/bag_ops.h"

#define UNGUARD_NS (100 * SB_MS) /* so that jobs which follow each other share one guard */

struct pool_list pools = TAILQ_HEAD_INITIALIZER(pools);
uint32_t pool_count;

struct pool *pool_find(const char *name)
{
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link)
        if (!strcmp(pool->name, name))
            break;
    return pool;
}

static void drop_guard(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, guard.release);
    if (!pool->members.count)
        sb_close(&pool->guard.socket);
}

struct pool *pool_add(const char *name)
{
    struct pool *pool = malloc(sizeof(*pool));
    if (!pool)
        return NULL;
    *pool =
        (struct pool){.segment = SEGMENT_CLOSED,
                      .members = {.pool_name = pool->name, .segment = &pool->segment, .table = -1},
                      .ages.pool_name = pool->name,
                      .capacity = {.record = &pool->record,
                                   .settings = &pool->settings,
                                   .segment = &pool->segment},
                      .guard = {.socket = -1, .release.on_time = drop_guard}};
    snprintf(pool->name, sizeof(pool->name), "%s", name);
    struct pool *before = TAILQ_LAST(&pools, pool_list);
    while (before && strcmp(before->name, name) > 0)
        before = TAILQ_PREV(before, pool_list, link);
    if (before)
        TAILQ_INSERT_AFTER(&pools, before, pool, link);
    else
        TAILQ_INSERT_HEAD(&pools, pool, link);
    pool_count++;
    return pool;
}

void pool_forget(struct pool *pool)
{
    TAILQ_REMOVE(&pools, pool, link);
    pool_count--;
    if (pool->destroy.completion.report)
        pool->destroy.completion.report(pool->destroy.completion.context, SB_TRY_AGAIN,
                                        &(struct sb_error){"the daemon stopped"});
    if (pool->cluster)
        pool->release_cluster(pool);
    pool_drop_lifecycle(pool);
    members_forget(&pool->members);
    timer_stop(&pool->members.on_pending);
    timer_stop(&pool->guard.release);
    timer_stop(&pool->destroy.check_holders);
    timer_stop(&pool->expiry);
    timer_stop(&pool->refresh.timer);
    sb_close(&pool->guard.socket);
    segment_close(&pool->segment);
    sb_close(&pool->members.table);
    sb_settings_free(&pool->settings);
    environments_free(&pool->environments);
    record_replace(&pool->record, &(struct record){0});
    ages_free(&pool->ages);
    free(pool->sweep.signals);
    free(pool->sweep.references);
    free(pool->observer_data);
    free(pool);
}

/* The record goes last, so that a daemon killed on the way leaves no file that none will remove. */
void pool_erase(struct pool *pool)
{
    if (pool_is_open(pool))
        sb_bag_close(pool_bag(pool));
    members_forget(&pool->members);
    sb_close(&pool->guard.socket);
    if (sb_kind_traits(pool->settings.kind)->needs_guard)
        guard_retire(pool->name, pool->record.guard_id);
    backup_remove(pool->name);
    segment_remove(pool->name, &pool->record);
    record_remove(pool->name);
    pool_forget(pool);
}

int pool_prepare_lifecycle(struct pool *pool, const struct record *record, struct sb_error *error)
{
    if (!record->has_lifecycle)
        return 0;
    struct kind_context kind = {.name = pool->name,
                                .record = &pool->record,
                                .settings = &pool->settings,
                                .environments = &pool->environments,
                                .segment = &pool->segment};
    struct lifecycle **lifecycle = &pool->capacity.lifecycle;
    int rc = *lifecycle
                 ? 0
                 : lifecycle_new(kind, &pool->members, &pool->capacity.timer, lifecycle, error);
    return rc < 0 ? rc : lifecycle_reserve(*lifecycle, record->slot_count, error);
}

void pool_drop_lifecycle(struct pool *pool)
{
    if (pool->capacity.lifecycle)
        lifecycle_free(pool->capacity.lifecycle);
    pool->capacity.lifecycle = NULL;
}

int pool_save(struct pool *pool, const struct record *record, struct sb_error *error)
{
    int rc = record_write(pool->name, record, &pool->settings, &pool->environments, error);
    if (rc < 0)
        return rc;
    record_replace(&pool->record, record);
    if (pool_needs_backup(pool))
        backup_record(pool->name);
    return 0;
}

int pool_check_guard(const struct pool *pool, struct sb_error *error)
{
    return sb_kind_traits(pool->settings.kind)->needs_guard
               ? guard_check(pool->name, pool->record.guard_id, error)
               : 0;
}

void pool_release_guard_soon(struct pool *pool)
{
    if (pool->guard.socket >= 0 && !pool->members.count)
        timer_start(&pool->guard.release, UNGUARD_NS);
}

/* It binds before it checks, so that of two daemons which do this together, one sees the other. */
int pool_take_guard(struct pool *pool, struct sb_error *error)
{
    if (pool->guard.socket >= 0 || !sb_kind_traits(pool->settings.kind)->needs_guard)
        return 0;
    SB_AUTO_CLOSE int guard = guard_bind(pool->name, pool->record.guard_id, error);
    int rc = guard < 0 ? guard : descriptors_check(guard, error);
    if (rc == 0)
        rc = pool_check_guard(pool, error);
    if (rc < 0)
        return sb_fail(error, rc, "pool '%s': %s", pool->name, error->text);
    pool->guard.socket = sb_take_fd(&guard);
    pool_release_guard_soon(pool); /* in case the member is not admitted after all */
    return 0;
}

int pool_pause(struct pool *pool, bool paused, struct sb_error *error)
{
    struct record record = pool->record;
    record.paused = paused;
    int rc = pool_save(pool, &record, error);
    if (rc < 0)
        return rc;
    capacity_update(&pool->capacity);
    log_line("pool %s: %s", pool->name, paused ? "paused" : "resumed");
    return 0;
}

void pool_shut(struct pool *pool, const char *why)
{
    if (pool_is_busy(pool))
        return; /* its descriptors are in use; the next sweep finds the same damage */
    if (pool->segment.bag.segment)
        sb_bag_close(pool_bag(pool));
    segment_close(&pool->segment);
    pool->state = POOL_SHUT;
    sb_fail(&pool->trouble, 0, "%s", why);
    if (pool->members.count)
        log_line("pool %s: %s; it is shut until every process has closed it", pool->name, why);
    else
        log_line("pool %s: %s; it is %s", pool->name, why,
                 pool_is_temporary(pool) ? "temporary, and ends" : "created again");
}

void pool_shut_if_damaged(struct pool *pool)
{
    const char *damage =
        pool_is_open(pool) ? segment_damage(&pool->segment, pool->record.pool_id) : NULL;
    if (damage)
        pool_shut(pool, damage);
}

void pools_release(void)
{
    while (!TAILQ_EMPTY(&pools))
        pool_forget(TAILQ_FIRST(&pools));
}
