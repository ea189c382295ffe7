#include "daemon/pool/pool.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/values.h"
#include "daemon/os/log.h"
#include "daemon/pool/lifecycle.h"
#include "daemon/pool/member.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/supply.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"
#include "shm/queue.h"

#define UNGUARD_NS (100 * SB_MS) /* so that jobs which follow each other share one guard */

struct pool_list pools = TAILQ_HEAD_INITIALIZER(pools);
static uint32_t pool_count;

struct pool *pool_find(const char *name)
{
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link)
        if (!strcmp(pool->name, name))
            break;
    return pool;
}

uint32_t pools_count(void)
{
    return pool_count;
}

void pool_spec_free(struct pool_spec *spec)
{
    sb_settings_free(&spec->settings);
    environments_free(&spec->environments);
}

static void drop_guard(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, unguarding);
    if (!pool->member_count)
        sb_close(&pool->guard);
}

struct pool *pool_add(const char *name)
{
    struct pool *pool = malloc(sizeof(*pool));
    if (!pool)
        return NULL;
    *pool = (struct pool){.segment = SEGMENT_CLOSED,
                          .guard = -1,
                          .unguarding.on_time = drop_guard,
                          .member_table = -1,
                          .settling.on_time = settle_on_time};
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
    if (pool->destroyed.report)
        pool->destroyed.report(pool->destroyed.context, SB_TRY_AGAIN,
                               &(struct sb_error){"the daemon stopped"});
    lifecycle_stop(pool);
    members_forget(pool);
    timer_stop(&pool->settling);
    timer_stop(&pool->unguarding);
    timer_stop(&pool->awaiting_holders);
    sb_close(&pool->guard);
    segment_close(&pool->segment);
    sb_close(&pool->member_table);
    sb_settings_free(&pool->settings);
    environments_free(&pool->environments);
    free(pool->slot_sightings);
    free(pool->cell_sightings);
    free(pool->deaths);
    free(pool);
}

int pool_save(struct pool *pool, const struct record *record, struct sb_error *error)
{
    int rc = record_write(pool->name, record, &pool->settings, &pool->environments, error);
    if (rc < 0)
        return rc;
    pool->record = *record;
    backup_record(pool->name);
    return 0;
}

int pool_check_guard(const struct pool *pool, struct sb_error *error)
{
    return sb_kind_traits(pool->settings.kind)->needs_guard
               ? guard_check(pool->name, pool->record.guard_id, error)
               : 0;
}

/* Bound before the check, so that of two daemons which do this together, one sees the other. */
int pool_take_guard(struct pool *pool, struct sb_error *error)
{
    if (pool->guard >= 0 || !sb_kind_traits(pool->settings.kind)->needs_guard)
        return 0;
    SB_AUTO_CLOSE int guard = guard_bind(pool->name, pool->record.guard_id, error);
    int rc = guard < 0 ? guard : descriptors_check(guard, error);
    if (rc == 0)
        rc = pool_check_guard(pool, error);
    if (rc < 0)
        return sb_fail(error, rc, "pool '%s': %s", pool->name, error->text);
    pool->guard = sb_take_fd(&guard);
    timer_start(&pool->unguarding, UNGUARD_NS); /* in case the member is not admitted after all */
    return 0;
}

int pool_check_alike(const struct pool *pool, const struct sb_settings *settings,
                     struct sb_error *error)
{
    const struct sb_settings *own = &pool->settings;
    if (own->kind != settings->kind && sb_kind_traits(own->kind)->has_values &&
        sb_kind_traits(settings->kind)->has_values)
        return sb_fail(error, -EEXIST, "pool '%s' exists with %s", pool->name,
                       own->text[SB_SET_CREATE] ? "create, not values" : "values, not create");
    if (own->kind != settings->kind)
        return sb_fail(error, -EEXIST, "pool '%s' exists as %s%s, not as %s%s", pool->name,
                       own->kind == SB_COUNT_POOL ? "a " : "", sb_kind_name(own->kind),
                       settings->kind == SB_COUNT_POOL ? "a " : "", sb_kind_name(settings->kind));
    if (own->number[SB_SET_SIZE] != settings->number[SB_SET_SIZE])
        return sb_fail(error, -EEXIST, "pool '%s' exists with size=%s, not %s", pool->name,
                       own->text[SB_SET_SIZE], settings->text[SB_SET_SIZE]);
    if (!sb_settings_agree(own, settings, SB_SET_CONNECT))
        return sb_fail(error, -EEXIST, "pool '%s' exists with connect=%s, not %s", pool->name,
                       own->text[SB_SET_CONNECT], settings->text[SB_SET_CONNECT]);
    return 0;
}

int pool_check_change(const struct pool *pool, const struct sb_settings *settings,
                      struct sb_error *error)
{
    if (pool_check_alike(pool, settings, error) < 0)
        return sb_fail(error, -EINVAL, "%s; that cannot change on a live pool", error->text);
    const char *own = pool->settings.text[SB_SET_QUEUES];
    if (!sb_values_are_in_same_order(own, settings->text[SB_SET_QUEUES]))
        return sb_fail(error, -EINVAL, "queues: they cannot change on a live pool");
    if (sb_settings_revoke_tokens(settings) && !sb_settings_revoke_tokens(&pool->settings) &&
        pool->member_count)
        return sb_fail(
            error, -EBUSY,
            "abandon_after: made tokens can become revocable only while the pool has no members");
    uint32_t capacity = sb_ring_capacity(pool->record.ring_size);
    if (own && settings->number[SB_SET_SLOTS] > capacity)
        return sb_fail(error, -EINVAL, "slots: this pool's queues were made for at most %u",
                       capacity);
    return 0;
}

int pool_pause(struct pool *pool, bool paused, struct sb_error *error)
{
    struct record record = pool->record;
    record.paused = paused;
    int rc = pool_save(pool, &record, error);
    if (rc < 0)
        return rc;
    supply_update(pool);
    log_line("pool %s: %s", pool->name, paused ? "paused" : "resumed");
    return 0;
}

void pool_shut(struct pool *pool, const char *why)
{
    if (pool->busy)
        return; /* its descriptors are in use; the next sweep finds the same damage */
    if (pool_is_open(pool))
        sb_bag_close(pool_bag(pool));
    segment_close(&pool->segment);
    sb_fail(&pool->trouble, 0, "%s", why);
    if (pool->member_count)
        log_line("pool %s: %s; it is shut until its members have gone", pool->name, why);
    else
        log_line("pool %s: %s; it is made anew", pool->name, why);
}

static bool has_settings(const struct pool *pool)
{
    return pool_limit(pool) > 0;
}

bool pool_verify(struct pool *pool)
{
    if (pool->guard >= 0 && !pool->member_count)
        timer_start(&pool->unguarding, UNGUARD_NS);
    if (pool->record.destroying)
        return false;
    const char *damage =
        pool_is_open(pool) ? segment_damage(&pool->segment, pool->record.pool_id) : NULL;
    if (damage)
        pool_shut(pool, damage);
    if (pool_is_open(pool) || pool->busy || pool->member_count || !has_settings(pool))
        return pool_is_open(pool);
    /* Holders that it has no record of may still be using the tokens. */
    if (pool_check_guard(pool, &pool->trouble) < 0 || !lifecycle_clear(pool))
        return false;
    lifecycle_stop(pool);
    pool_remake(pool);
    return pool_is_open(pool);
}

void pools_release(void)
{
    while (!TAILQ_EMPTY(&pools))
        pool_forget(TAILQ_FIRST(&pools));
}
