#include "daemon/pool/housekeeping.h"

#include <fcntl.h>

#include "common/cleanup.h"
#include "daemon/os/listener.h"
#include "daemon/os/log.h"
#include "daemon/pool/cluster_follow.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/fit.h"
#include "daemon/pool/supervise.h"
#include "daemon/pool/sweep.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"
#include "shm/bag_ops.h"

#define SWEPT_UNUSED 4096 /* slots; a larger pool with no members is checked at the next join */
#define INTERVAL_NS (2 * SB_SECOND)
#define AFTER_REMOVAL_NS (100 * SB_MS) /* for an `rm -r` to finish */

static bool has_lost_run_dir;
static int64_t last_ns;

/* Copies a removed file to its old name, and moves the descriptor to the copy. */
static int recreate_file(const struct pool *pool, int *fd, const char *suffix, const char *what,
                         struct sb_error *error)
{
    if (!file_copy(*fd, store.pools, file_of(pool->name, suffix).text))
        return sb_fail_errno(error, "cannot copy its %s", what);
    int copy = record_open_beside(pool->name, suffix, error);
    if (copy < 0)
        return copy;
    close(*fd);
    *fd = copy;
    return 0;
}

/* A member with no pidfd is known only by its lock, so then the next daemon must find no table. */
static int recreate_member_table(struct pool *pool, struct sb_error *error)
{
    if (!file_was_removed(pool->members.table))
        return 0;
    for (struct member *member = member_next(&pool->members, 0); member;
         member = member_next(member->all, member->index + 1))
        if (!member->process.process->identity.pid)
            return 0;
    for (struct member *member = member_next(&pool->members, 0); member;
         member = member_next(member->all, member->index + 1)) {
        member->entry.flags |= MEMBER_LOCK_LOST;
        int rc = member_table_write(pool->members.table, member->index, &member->entry, error);
        if (rc < 0)
            return rc;
    }
    return recreate_file(pool, &pool->members.table, MEMBER_TABLE_SUFFIX, "list of processes",
                         error);
}

/*
 * A segment is put back only for its messages, since the next daemon makes an empty one by itself.
 * The copy gets a new id, since a forked child that has yet to join still has the old one mapped.
 */
static int recreate_segment(struct pool *pool, struct sb_error *error)
{
    struct segment *old = &pool->segment;
    if (pool->members.count || !pool_is_open(pool) || !old->queue_count ||
        (!file_was_removed(old->fd) && !file_was_removed(old->data_fd)) ||
        !sb_count_usage(pool_bag(pool)).queued)
        return 0;
    struct record record = pool->record;
    record.pool_id += SB_MAX_MEMBERS; /* members' keys differ in the bits below */
    segment_remove(pool->name, &pool->record);
    struct segment copy;
    int rc = segment_open(&copy, pool->name, &record, &pool->settings, true, error);
    if (rc == 0)
        rc = segment_reserve(&copy, 0, record.slot_count, false, error);
    if (rc == 0 &&
        (!file_copy_to(old->data_fd, copy.data_fd) || !file_copy_sparse_to(old->fd, copy.fd) ||
         !file_wrote(pwrite(copy.fd, &record.pool_id, sizeof(record.pool_id),
                            offsetof(struct sb_header, pool_id)),
                     sizeof(record.pool_id))))
        rc = sb_fail_errno(error, "cannot copy its shared memory");
    if (rc == 0)
        rc = pool_save(pool, &record, error);
    if (rc < 0) {
        segment_close(&copy);
        segment_remove(pool->name, &record);
        return rc;
    }
    sb_bag_close(pool_bag(pool));
    segment_close(old);
    *old = copy;
    rc = segment_map(old, record.slot_count, error);
    if (rc < 0)
        pool_shut(pool, "its shared memory was removed");
    return rc;
}

static void recreate_pool(struct pool *pool, bool back_up_all)
{
    if (pool->state == POOL_UNREADABLE)
        return;
    struct sb_error error;
    struct lifecycle *lifecycle = pool->capacity.lifecycle;
    int rc = 0;
    if (lifecycle && file_was_removed(lifecycle->kind.journal))
        rc = recreate_file(pool, &lifecycle->kind.journal, JOURNAL_SUFFIX, "journal", &error);
    if (rc == 0 && !file_exists(store.pools, file_of(pool->name, SB_RECORD_SUFFIX).text)) {
        log_line("pool %s: its file of settings was removed, so the daemon writes it again",
                 pool->name);
        rc = pool_save(pool, &pool->record, &error);
    }
    if (rc == 0 && pool->cluster && file_was_removed(pool->cluster->claims.file.fd))
        rc = claims_rewrite(&pool->cluster->claims, pool->name, &error);
    if (rc == 0 && !pool_is_busy(pool))
        rc = recreate_member_table(pool, &error);
    if (rc == 0 && !pool_is_busy(pool))
        rc = recreate_segment(pool, &error);
    if (rc < 0)
        log_seldom("pool %s: %s", pool->name, error.text);
    if (pool_needs_backup(pool))
        backup_pool(pool->name, sb_kind_traits(pool->settings.kind)->outlasts_reboot, back_up_all);
}

static void recreate_pools(void)
{
    bool back_up_all = backup_mend();
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link)
        recreate_pool(pool, back_up_all);
}

/* Clients refuse to join such a pool. This stops those who have joined it already. */
static void pause_pools_that_hide_the_systems(void)
{
    struct sb_run_dir system;
    sb_run_dir_system(&system);
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        struct sb_error ignored;
        if (!pool->members.count || pool->record.paused || pool->state != POOL_OPEN ||
            pool->cluster || !sb_kind_traits(pool->settings.kind)->needs_guard ||
            sb_run_dir_has_pool(&system, pool->name, &ignored) < 0)
            continue;
        log_line("pool %s: the system's daemon now has a pool of this name", pool->name);
        pool_pause(pool, true, &ignored);
    }
}

static bool is_any_pool_in_use(void)
{
    const struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link)
        if (pool->members.count || pool_is_busy(pool) ||
            (pool->cluster && pool->cluster->leaving != CLUSTER_STAYS &&
             pool->record.destroying == DESTROYING_BY_FORCE))
            return true;
    return false;
}

/* With a backup the next daemon takes the pools on. Without one, nobody else could destroy them. */
static void stop_daemon(void)
{
    for (struct pool *pool = TAILQ_FIRST(&pools), *next = NULL; pool; pool = next) {
        next = TAILQ_NEXT(pool, link);
        if (!backup_is_open())
            pool_destroy(pool, true, (struct completion){pool_log_failure, NULL});
    }
    if (is_any_pool_in_use()) {
        housekeeping_soon();
        return;
    }
    log_line("stopping, since %s was removed", store.run_dir.path);
    loop_stop();
}

/* A directory that was named, and then removed whole while nobody used it, was meant to go. */
static bool was_removed_on_purpose(void)
{
    return file_was_removed(store.directory) && !is_any_pool_in_use() &&
           ((store.run_dir.kind == SB_NAMED_RUN_DIR && !backup_is_open()) || TAILQ_EMPTY(&pools));
}

static void run_housekeeping(struct timer *timer)
{
    timer_start(timer, INTERVAL_NS);
    last_ns = sb_now_ns();
    struct sb_error error = {""};
    if (!has_lost_run_dir && (was_removed_on_purpose() || store_recreate(&error) < 0)) {
        if (*error.text)
            log_seldom("cannot restore the daemon's files, which were removed: %s", error.text);
        has_lost_run_dir = file_was_removed(store.pools) && !is_any_pool_in_use();
        if (!has_lost_run_dir)
            return;
        sb_close(&store.guard); /* a successor need not wait */
    }
    if (has_lost_run_dir) {
        if (!is_any_pool_in_use())
            stop_daemon();
        else
            housekeeping_soon();
        return;
    }
    log_recreate(store.directory);
    recreate_pools();
    listener_mend(store.directory, store.run_dir.path);
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        if (!pool->members.count && pool_is_open(pool) && pool->record.slot_count <= SWEPT_UNUSED)
            sweep(pool);
        if (!pool->members.count && !(pool_is_open(pool) && pool_advance(pool)))
            sweep_soon();
        fit_to_members(pool);
        if (pool->cluster)
            cluster_follow_again(pool->cluster);
    }
    guards_prune();
    if (store.run_dir.kind == SB_USER_RUN_DIR)
        pause_pools_that_hide_the_systems();
}

static struct timer housekeeping = {.on_time = run_housekeeping};

void housekeeping_start(void)
{
    recreate_pools();
    last_ns = sb_now_ns();
    timer_start(&housekeeping, INTERVAL_NS);
}

/* Each removal delays the next run again, for a while, so that `rm -r` meets no new files. */
void housekeeping_soon(void)
{
    if (sb_now_ns() < last_ns + 2 * INTERVAL_NS)
        timer_stop(&housekeeping);
    timer_start(&housekeeping, AFTER_REMOVAL_NS);
}

void housekeeping_stop(void)
{
    if (!file_was_removed(store.pools))
        recreate_pools();
}
