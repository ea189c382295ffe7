#include "daemon/pool.h"

#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "daemon/access.h"
#include "daemon/lifecycle.h"
#include "daemon/log.h"
#include "daemon/member.h"
#include "daemon/orphans.h"
#include "daemon/settle.h"
#include "daemon/supply.h"
#include "daemon/task.h"
#include "shm/cleanup.h"
#include "shm/queue.h"
#include "shm/text.h"
#include "shm/values.h"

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

static struct pool *add_pool(const char *name)
{
    struct pool *pool = malloc(sizeof(*pool));
    if (!pool)
        return NULL;
    *pool =
        (struct pool){.segment = SEGMENT_CLOSED, .roll = -1, .settling.on_time = settle_on_time};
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

static void forget(struct pool *pool)
{
    TAILQ_REMOVE(&pools, pool, link);
    pool_count--;
    if (pool->destroyed.report)
        pool->destroyed.report(pool->destroyed.context, SB_TRY_AGAIN,
                               &(struct sb_error){"the daemon stopped"});
    lifecycle_stop(pool);
    members_forget(pool);
    timer_stop(&pool->settling);
    segment_close(&pool->segment);
    sb_close(&pool->roll);
    sb_settings_free(&pool->settings);
    free(pool->slot_sightings);
    free(pool->cell_sightings);
    free(pool->deaths);
    free(pool);
}

/* The record goes last, so that a daemon killed on the way leaves no file that none will remove. */
static void erase(struct pool *pool)
{
    if (pool_is_open(pool))
        sb_bag_close(pool_bag(pool));
    segment_remove(pool->name, &pool->record);
    record_remove(pool->name);
    forget(pool);
}

void pool_on_cleared(struct pool *pool)
{
    if (!pool->record.destroying) {
        pool_verify(pool);
        return;
    }
    struct outcome outcome = pool->destroyed;
    pool->destroyed = (struct outcome){0};
    log_line("pool %s: destroyed", pool->name);
    erase(pool);
    if (outcome.report)
        outcome.report(outcome.context, 0, NULL);
}

/* The record stays until what was made is destroyed, so that a later daemon can finish the job. */
static void begin_destroying(struct pool *pool)
{
    pool->busy = true;
    if (pool_is_open(pool))
        sb_bag_close(pool_bag(pool));
    segment_close(&pool->segment);
    members_forget(pool);
    orphans_tell(pool);
    sb_fail(&pool->trouble, 0, "it is being destroyed");
    if (lifecycle_clear(pool))
        pool_on_cleared(pool);
}

void pool_destroy(struct pool *pool, struct outcome outcome)
{
    pool->record.destroying = true;
    struct sb_error ignored; /* on a full disk it is still destroyed, unless we are killed */
    if (pool->life)
        record_write(pool->name, &pool->record, &pool->settings, &ignored);
    pool->destroyed = outcome;
    begin_destroying(pool);
}

static void fail(struct outcome outcome, const char *name, int rc, struct sb_error *error)
{
    sb_fail(error, rc, "pool '%s': %s", name, error->text);
    outcome.report(outcome.context, rc, error);
}

/* Reserving memory for new slots, and what follows from it. */
struct expansion {
    struct task task;
    struct pool *pool;
    struct sb_settings settings; /* a change's */
    struct record record;
    uint32_t had;
    uint32_t slots;
    int (*finish)(struct expansion *expansion);
    bool erase_on_failure;
    struct outcome outcome;
    int rc;
    struct sb_error error;
};

static void reserve(struct task *task)
{
    struct expansion *job = CONTAINER_OF(task, struct expansion, task);
    if (job->rc == 0 && job->slots > job->had)
        job->rc = segment_reserve(&job->pool->segment, job->had, job->slots, &job->error);
}

static void finish_expansion(struct task *task)
{
    SB_AUTO_FREE struct expansion *job = CONTAINER_OF(task, struct expansion, task);
    struct pool *pool = job->pool;
    pool->busy = false;
    int rc = job->rc < 0 ? job->rc : job->finish(job);
    sb_settings_free(&job->settings);
    if (rc == 0) {
        job->outcome.report(job->outcome.context, 0, &job->error);
        return;
    }
    char name[SB_NAME_SIZE];
    memcpy(name, pool->name, sizeof(name));
    if (job->erase_on_failure) {
        erase(pool);
    } else if (pool_is_open(pool)) {
        segment_shrink(&pool->segment, pool->record.slot_count);
        supply_update(pool); /* gives back the buffers of withdrawn slots */
    } else {
        segment_close(&pool->segment);
        segment_remove(pool->name, &pool->record);
        pool->trouble = job->error;
    }
    fail(job->outcome, name, rc, &job->error);
}

static void expand(struct expansion *job)
{
    job->pool->busy = true;
    job->task = (struct task){.work = reserve, .on_done = finish_expansion};
    if (job->rc == 0 && job->slots > job->had &&
        segment_bytes(&job->pool->settings, job->slots - job->had) > RESERVE_IN_LOOP)
        task_start(&job->task);
    else
        task_run_here(&job->task);
}

static int finish_making(struct expansion *job)
{
    struct pool *pool = job->pool;
    int rc = segment_map(&pool->segment, pool->record.slot_count, &job->error);
    if (rc == 0 && pool->record.has_lifecycle)
        rc = lifecycle_prepare(pool, pool->record.slot_count, &job->error);
    if (rc < 0) {
        segment_close(&pool->segment);
        return rc;
    }
    supply_stock(pool);
    atomic_store(&sb_header(pool_bag(pool))->reserved_slots, pool->record.slot_count);
    sb_bag_format(pool_bag(pool), pool->record.pool_id);
    lifecycle_update(pool);
    if (pool->life)
        supply_update(pool);
    log_line("pool %s: made, with %u slot%s (%s)", pool->name, pool_limit(pool),
             sb_plural(pool_limit(pool)), sb_kind_name(pool->settings.kind));
    return 0;
}

/* Gives the pool a new segment. The record comes first, so that no file is ever without one. */
static void make(struct pool *pool, struct expansion *job)
{
    struct record *record = &pool->record;
    record->slot_count = pool_limit(pool);
    record->has_lifecycle = sb_settings_have_lifecycle(&pool->settings);
    record->ring_size = sb_ring_size_for(record->slot_count);
    record->in_dev_shm = home.place.kind == SB_USER_PLACE;
    memcpy(record->boot_id, home.boot_id, sizeof(record->boot_id));
    int rc = job->rc;
    if (rc == 0 && getrandom(&record->pool_id, sizeof(record->pool_id), GRND_INSECURE) < 0)
        rc = sb_fail_errno(&job->error, "cannot choose an id");
    record->pool_id |= UINT64_C(1) << 63; /* no member's key, which flips low bits, is then 0 */
    if (rc == 0)
        rc = record_write(pool->name, record, &pool->settings, &job->error);
    if (rc == 0 && pool->roll < 0 && (pool->roll = roll_open(pool->name, &job->error)) < 0)
        rc = pool->roll;
    if (rc == 0)
        rc = segment_open(&pool->segment, pool->name, record, &pool->settings, true, &job->error);
    job->rc = rc;
    job->pool = pool;
    job->slots = record->slot_count;
    job->finish = finish_making;
    expand(job);
}

static struct expansion *new_expansion(const char *name, struct outcome outcome)
{
    struct expansion *job = calloc(1, sizeof(*job));
    struct sb_error error = {"the daemon is out of memory"};
    if (job)
        job->outcome = outcome;
    else
        fail(outcome, name, -ENOMEM, &error);
    return job;
}

void pool_create(const char *name, struct sb_settings *settings, struct outcome outcome)
{
    struct sb_error error;
    int rc = 0;
    struct pool *pool = NULL;
    if (pool_count >= SB_MAX_POOLS)
        rc = sb_fail(&error, -ENOSPC, "the daemon has %u pools, which is the limit", SB_MAX_POOLS);
    else if (!(pool = add_pool(name)))
        rc = sb_fail(&error, -ENOMEM, "the daemon is out of memory");
    if (!pool) {
        fail(outcome, name, rc, &error);
        return;
    }
    struct expansion *job = new_expansion(name, outcome);
    if (!job) {
        forget(pool);
        return;
    }
    pool->settings = *settings;
    *settings = (struct sb_settings){0};
    job->erase_on_failure = true;
    job->rc = access_resolve(&pool->settings, &pool->record, &job->error);
    make(pool, job);
}

static int finish_changing(struct expansion *job)
{
    struct pool *pool = job->pool;
    if (!pool_is_open(pool))
        return sb_fail(&job->error, -EUCLEAN, "%s", pool->trouble.text);
    struct record *record = &job->record;
    record->paused = pool->record.paused;
    int rc = 0;
    if (job->slots > record->slot_count) {
        record->slot_count = job->slots;
        rc = segment_map(&pool->segment, job->slots, &job->error);
    }
    record->has_lifecycle |= sb_settings_have_lifecycle(&job->settings);
    if (rc == 0 && record->has_lifecycle)
        rc = lifecycle_prepare(pool, record->slot_count, &job->error);
    if (rc == 0)
        rc = record_write(pool->name, record, &job->settings, &job->error);
    if (rc < 0 && !pool->record.has_lifecycle)
        lifecycle_stop(pool);
    if (rc < 0)
        return rc;
    struct sb_settings old = pool->settings;
    pool->settings = job->settings;
    job->settings = old;
    pool->record = *record;
    lifecycle_update(pool);
    supply_update(pool);
    log_line("pool %s: changed; it has %u slot%s", pool->name, pool_limit(pool),
             sb_plural(pool_limit(pool)));
    return 0;
}

void pool_change(struct pool *pool, struct sb_settings *settings, struct outcome outcome)
{
    struct expansion *job = new_expansion(pool->name, outcome);
    if (!job)
        return;
    job->pool = pool;
    job->settings = *settings;
    *settings = (struct sb_settings){0};
    job->record = pool->record;
    job->had = pool_limit(pool);
    job->slots = (uint32_t)job->settings.number[SB_SET_SLOTS];
    job->finish = finish_changing;
    job->rc = access_resolve(&job->settings, &job->record, &job->error);
    expand(job);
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
    int rc = record_write(pool->name, &record, &pool->settings, error);
    if (rc < 0)
        return rc;
    pool->record = record;
    supply_update(pool);
    log_line("pool %s: %s", pool->name, paused ? "paused" : "resumed");
    return 0;
}

static void log_failure(void *context, int rc, const struct sb_error *error)
{
    (void)context;
    if (rc < 0)
        log_seldom("%s", error->text);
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
    const char *damage =
        pool_is_open(pool) ? segment_damage(&pool->segment, pool->record.pool_id) : NULL;
    if (damage)
        pool_shut(pool, damage);
    if (!pool_is_open(pool) && !pool->busy)
        orphans_tell(pool);
    if (pool_is_open(pool) || pool->busy || pool->member_count || !has_settings(pool))
        return pool_is_open(pool);
    if (!lifecycle_clear(pool))
        return false;
    lifecycle_stop(pool);
    struct expansion *job = new_expansion(pool->name, (struct outcome){log_failure, NULL});
    if (job) {
        segment_remove(pool->name, &pool->record);
        make(pool, job);
    }
    return pool_is_open(pool);
}

static int adopt_segment(struct pool *pool, struct sb_error *error)
{
    if (memcmp(pool->record.boot_id, home.boot_id, sizeof(home.boot_id)) != 0) {
        pool_shut(pool, "the host has restarted");
        return ftruncate(pool->roll, 0) < 0 ? sb_fail_errno(error, "cannot clear its members") : 0;
    }
    int rc = members_adopt(pool, error);
    if (rc == 0)
        rc = segment_open(&pool->segment, pool->name, &pool->record, &pool->settings, false, error);
    if (rc == 0)
        rc = segment_map(&pool->segment, pool->record.slot_count, error);
    if (rc != -ENOENT && rc != -EACCES && rc != -ELOOP)
        return rc;
    pool_shut(pool, "its segment was removed");
    return 0;
}

static int adopt(const char *name, struct sb_error *error)
{
    struct pool *pool = add_pool(name);
    if (!pool)
        return sb_fail(error, -ENOMEM, "out of memory");
    if (record_read(name, &pool->record, &pool->settings, &pool->trouble) < 0) {
        /* Left as it is, for a daemon that can read it or for `destroy`. */
        sb_settings_free(&pool->settings);
        pool->record = (struct record){0};
        log_line("pool %s: %s; it is shut", name, pool->trouble.text);
        return 0;
    }
    pool->roll = roll_open(name, error);
    int rc = pool->roll < 0 ? pool->roll : adopt_segment(pool, error);
    if (rc == 0 && pool->record.has_lifecycle)
        rc = lifecycle_prepare(pool, pool->record.slot_count, error);
    if (rc < 0)
        return sb_fail(error, rc, "cannot adopt pool '%s': %s", name, error->text);
    const char *damage =
        pool_is_open(pool) ? segment_damage(&pool->segment, pool->record.pool_id) : NULL;
    if (damage && !pool->record.destroying)
        pool_shut(pool, damage);
    lifecycle_update(pool);
    if (pool->record.destroying) {
        begin_destroying(pool);
        return 0;
    }
    settle_all(pool);
    if (pool_verify(pool))
        supply_update(pool);
    return 0;
}

int pools_adopt(struct sb_error *error)
{
    return records_each(adopt, error);
}

void pools_release(void)
{
    while (!TAILQ_EMPTY(&pools))
        forget(TAILQ_FIRST(&pools));
}
