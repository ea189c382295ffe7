#include "daemon/pool/adopt.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/pool/cluster_messages.h"
#include "daemon/pool/deadline.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/supervise.h"
#include "daemon/pool/sweep.h"
#include "daemon/pool/temporary.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"
#include "daemon/store/migrate.h"
#include "shm/bag_ops.h"

static int open_segment(struct pool *pool, struct sb_error *error)
{
    int rc = segment_open(&pool->segment, pool->name, &pool->record, &pool->settings, false, error);
    if (rc == 0)
        rc = segment_map(&pool->segment, pool->record.slot_count, error);
    if (rc == 0)
        pool->state = POOL_OPEN;
    if (rc != -ENOENT && rc != -EACCES && rc != -ELOOP)
        return rc;
    pool_shut(pool, "its shared memory was removed");
    return 0;
}

/*
 * Whoever has the pool open is now unknown to us, and its guard keeps a new segment from being
 * made. The old one is kept only for its messages, and only if nobody has it.
 */
static int adopt_without_members(struct pool *pool, struct sb_error *error)
{
    bool is_unused = segment_is_unused(pool->name, &pool->record);
    int rc = open_segment(pool, error);
    if (rc < 0)
        return rc;
    struct sb_usage usage =
        pool_is_open(pool) ? sb_count_usage(pool_bag(pool)) : (struct sb_usage){0};
    if (pool_is_open(pool) && (!is_unused || usage.held || usage.waiting || !usage.queued)) {
        pool_shut(pool, "its list of processes was removed");
        segment_remove(pool->name, &pool->record);
    }
    struct record record = pool->record;
    record.guard_id = guard_new_id();
    record.awaits_member = false; /* the lost list may have had one */
    return pool_save(pool, &record, error);
}

static int adopt_files(struct pool *pool, struct sb_error *error)
{
    pool->rebooted = !record_is_of_this_boot(&pool->record);
    bool lost_members = !file_exists(store.pools, file_of(pool->name, MEMBER_TABLE_SUFFIX).text);
    int rc = lost_members && !pool->rebooted ? adopt_without_members(pool, error) : 0;
    if (rc < 0)
        return rc;
    pool->members.table = record_open_beside(pool->name, MEMBER_TABLE_SUFFIX, error);
    if (pool->members.table < 0)
        return pool->members.table;
    if (!pool->rebooted && !lost_members && (rc = members_adopt(&pool->members, error)) >= 0)
        rc = open_segment(pool, error);
    if (!pool->rebooted)
        return rc;
    pool_shut(pool, "the host has restarted");
    return ftruncate(pool->members.table, 0) < 0
               ? sb_fail_errno(error, "cannot clear its list of processes")
               : 0;
}

static int adopt(char *name, struct sb_error *error)
{
    if (sb_check_name(name, error) < 0)
        return 0;
    struct pool *pool = pool_add_supervised(name);
    if (!pool)
        return sb_fail(error, -ENOMEM, "out of memory");
    if (migrate_pool(name, &pool->trouble) < 0 ||
        record_read(name, &pool->record, &pool->settings, &pool->environments, &pool->trouble) <
            0) {
        pool->state = POOL_UNREADABLE;
        sb_settings_free(&pool->settings);
        pool->record = (struct record){0};
        log_line("pool %s: %s; it is shut", name, pool->trouble.text);
        return 0;
    }
    int rc = adopt_files(pool, error);
    if (rc == 0)
        rc = pool_prepare_lifecycle(pool, &pool->record, error);
    if (rc == 0)
        rc = cluster_prepare(pool, error);
    if (rc < 0)
        return sb_fail(error, rc, "cannot take over pool '%s' from the last daemon: %s", name,
                       error->text);
    if (!pool->record.destroying)
        pool_shut_if_damaged(pool);
    /* A time that is yet to come was read from the clock of another boot or time namespace. */
    if (pool->capacity.lifecycle && pool->record.refreshed_ns <= sb_now_ns())
        policy_refresh(&pool->capacity.lifecycle->policy, pool->record.refreshed_ns, true);
    if (pool->capacity.lifecycle)
        lifecycle_update(pool->capacity.lifecycle, pool->record.slot_count);
    /* If this fails, its members still have guards of their own, and the next join asks again. */
    struct sb_error ignored;
    if (pool->members.count)
        pool_take_guard(pool, &ignored);
    pool_update_deadline(pool);
    if (pool->record.destroying) {
        pool_resume_destroying(pool);
        return 0;
    }
    reclaim_all(pool);
    pool->sweep.is_due = true; /* it may have tickets, though no member */
    if (pool_is_temporary(pool) && temporary_end_if_unused(pool))
        return 0;
    if (pool_advance(pool))
        capacity_update(&pool->capacity);
    return 0;
}

static int remove_if_forgotten(char *stem, struct sb_error *error)
{
    (void)error;
    char prefix[32];
    int length = snprintf(prefix, sizeof(prefix), "slotbag-%u-%08x-", geteuid(), store.parent_id);
    if (strncmp(stem, prefix, (size_t)length) != 0)
        return 0;
    struct record record = {.dev_shm_id = store.parent_id,
                            .pool_id = strtoull(stem + length, NULL, 16)};
    const struct pool *pool = NULL;
    /* A pool whose record cannot be read has no id, and may be the owner. */
    TAILQ_FOREACH (pool, &pools, link)
        if (pool->record.pool_id == record.pool_id || pool->state == POOL_UNREADABLE)
            return 0;
    segment_remove("", &record);
    return 0;
}

int pools_adopt(struct sb_error *error)
{
    int rc = files_each(store.pools, SB_RECORD_SUFFIX, adopt, error);
    if (rc < 0)
        return rc;
    sweep_soon();
    unlinkat(store.pools, SB_PREDECESSOR_FILE, 0);
    /* Segments outside the directory outlive their records if somebody removes those. */
    if (store.run_dir.kind == SB_USER_RUN_DIR && backup_is_open()) {
        SB_AUTO_CLOSE int shared = open(DEV_SHM, O_DIRECTORY | O_CLOEXEC);
        struct sb_error ignored;
        files_each(shared, SEGMENT_SUFFIX, remove_if_forgotten, &ignored);
        files_each(shared, DATA_SUFFIX, remove_if_forgotten, &ignored);
    }
    return 0;
}
