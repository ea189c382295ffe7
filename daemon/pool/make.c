/* Making a pool, and changing it: both may have to reserve memory first. */
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/access.h"
#include "daemon/os/log.h"
#include "daemon/os/task.h"
#include "daemon/pool/lifecycle.h"
#include "daemon/pool/supply.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"
#include "shm/queue.h"

void pool_log_failure(void *context, int rc, const struct sb_error *error)
{
    (void)context;
    if (rc < 0)
        log_line("%s", error->text);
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
    struct pool_spec spec; /* its settings and environments are a change's */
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
        job->rc = segment_reserve(&job->pool->segment, job->had, job->slots,
                                  !job->spec.client_reserves, &job->error);
}

static void finish_expansion(struct task *task)
{
    SB_AUTO_FREE struct expansion *job = CONTAINER_OF(task, struct expansion, task);
    struct pool *pool = job->pool;
    pool->busy = false;
    int rc = job->rc < 0 ? job->rc : job->finish(job);
    pool_spec_free(&job->spec);
    if (rc == 0) {
        job->outcome.report(job->outcome.context, 0, &job->error);
        return;
    }
    char name[SB_NAME_SIZE];
    memcpy(name, pool->name, sizeof(name));
    if (job->erase_on_failure) {
        pool_erase(pool);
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

static void note_reservation(const struct expansion *job)
{
    _Atomic uint32_t *reserved = &sb_header(pool_bag(job->pool))->reserved_slots;
    if (*reserved > job->slots || (!job->spec.client_reserves && *reserved >= job->had))
        *reserved = job->slots;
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
    note_reservation(job);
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
    /* A token that could not be destroyed keeps its slot, even beyond the limit. */
    record->slot_count = journal_slots_in_use(pool->name);
    if (record->slot_count < pool_limit(pool))
        record->slot_count = pool_limit(pool);
    record->has_lifecycle = sb_settings_have_lifecycle(&pool->settings);
    record->ring_size = sb_ring_size_for(record->slot_count);
    record->dev_shm_id = store.run_dir.kind == SB_USER_RUN_DIR ? store.parent_id : 0;
    memcpy(record->boot_id, store.boot_id, sizeof(record->boot_id));
    int rc = job->rc;
    if (rc == 0 && getrandom(&record->pool_id, sizeof(record->pool_id), GRND_INSECURE) < 0)
        rc = sb_fail_errno(&job->error, "cannot choose an id");
    record->pool_id |= UINT64_C(1) << 63; /* no member's key, which flips low bits, is then 0 */
    if (rc == 0)
        rc = pool_save(pool, record, &job->error);
    if (rc == 0 && pool->member_table < 0 &&
        (pool->member_table = member_table_open(pool->name, &job->error)) < 0)
        rc = pool->member_table;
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

static void log_seldom_failure(void *context, int rc, const struct sb_error *error)
{
    (void)context;
    if (rc < 0)
        log_seldom("%s", error->text);
}

/* A daemon that a client started leaves the buffers to their first holders. */
void pool_remake(struct pool *pool)
{
    struct expansion *job = new_expansion(pool->name, (struct outcome){log_seldom_failure, NULL});
    if (!job)
        return;
    job->spec.client_reserves = store.on_demand;
    segment_remove(pool->name, &pool->record);
    make(pool, job);
}

void pool_create(const char *name, struct pool_spec *spec, struct outcome outcome)
{
    struct sb_error error;
    int rc = 0;
    struct pool *pool = NULL;
    if (pools_count() >= SB_MAX_POOLS)
        rc = sb_fail(&error, -ENOSPC, "the daemon has %u pools, which is the limit", SB_MAX_POOLS);
    else if (!(pool = pool_add(name)))
        rc = sb_fail(&error, -ENOMEM, "the daemon is out of memory");
    if (!pool) {
        fail(outcome, name, rc, &error);
        return;
    }
    struct expansion *job = new_expansion(name, outcome);
    if (!job) {
        pool_forget(pool);
        return;
    }
    pool->settings = spec->settings;
    pool->environments = spec->environments;
    job->spec.client_reserves = spec->client_reserves;
    *spec = (struct pool_spec){0};
    pool->record.guard_id = guard_new_id();
    job->erase_on_failure = true;
    job->rc = access_assign(&pool->settings, &pool->record, &job->error);
    if (job->rc == 0)
        job->rc = pool_check_guard(pool, &job->error);
    make(pool, job);
}

static int commit_change(struct pool *pool, const struct record *record, struct pool_spec *spec,
                         struct sb_error *error)
{
    struct environments merged = environments_merged(&pool->environments, &spec->environments);
    int rc = record_write(pool->name, record, &spec->settings, &merged, error);
    if (rc < 0)
        return rc;
    backup_record(pool->name);
    struct sb_settings old = pool->settings;
    pool->settings = spec->settings;
    spec->settings = old;
    environments_take(&pool->environments, &spec->environments);
    pool->record = *record;
    log_line("pool %s: changed; it has %u slot%s", pool->name, pool_limit(pool),
             sb_plural(pool_limit(pool)));
    return 0;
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
    record->has_lifecycle |= sb_settings_have_lifecycle(&job->spec.settings);
    if (rc == 0 && record->has_lifecycle)
        rc = lifecycle_prepare(pool, record->slot_count, &job->error);
    if (rc == 0)
        rc = commit_change(pool, record, &job->spec, &job->error);
    if (rc < 0 && !pool->record.has_lifecycle)
        lifecycle_stop(pool);
    if (rc < 0)
        return rc;
    note_reservation(job);
    lifecycle_update(pool);
    supply_update(pool);
    return 0;
}

/* It gets its new segment from these settings when the time comes. */
static void change_while_shut(struct pool *pool, struct pool_spec *spec, struct outcome outcome)
{
    struct sb_error error;
    struct record record = pool->record;
    if (record.slot_count < spec->settings.number[SB_SET_SLOTS])
        record.slot_count = (uint32_t)spec->settings.number[SB_SET_SLOTS];
    int rc = access_assign(&spec->settings, &record, &error);
    if (rc == 0)
        rc = commit_change(pool, &record, spec, &error);
    pool_spec_free(spec);
    if (rc < 0)
        fail(outcome, pool->name, rc, &error);
    else
        outcome.report(outcome.context, 0, NULL);
}

void pool_change(struct pool *pool, struct pool_spec *spec, struct outcome outcome)
{
    if (!pool_is_open(pool)) {
        change_while_shut(pool, spec, outcome);
        return;
    }
    struct expansion *job = new_expansion(pool->name, outcome);
    if (!job)
        return;
    job->pool = pool;
    job->spec = *spec;
    *spec = (struct pool_spec){0};
    job->record = pool->record;
    job->had = pool_limit(pool);
    job->slots = (uint32_t)job->spec.settings.number[SB_SET_SLOTS];
    job->finish = finish_changing;
    job->rc = access_assign(&job->spec.settings, &job->record, &job->error);
    expand(job);
}
