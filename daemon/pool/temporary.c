#include "daemon/pool/temporary.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "daemon/pool/cluster.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/make.h"
#include "daemon/pool/reclaim.h"

/* No event tells when a hold ends. */
#define FIRST_RECHECK_NS (200 * SB_US)
#define LAST_RECHECK_NS (200 * SB_MS)

#define SEARCH_INTERVAL_NS (30 * SB_MS)
#define REST_PER_SEARCH 4
#define LONGEST_DOUBT_NS (3 * SB_SECOND) /* the dying process may have nothing to do with us */

static const struct completion logged = {pool_log_failure, NULL};

static struct flock lock_of(enum hold hold, short type)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = hold, .l_len = 1};
}

int temporary_hold(struct pool *pool, enum hold hold, struct sb_error *error)
{
    struct segment_path path = segment_path(pool->name, &pool->record, SEGMENT_SUFFIX);
    SB_AUTO_CLOSE int fd = file_reopen(pool->segment.fd, store.pools, path.text, O_RDWR);
    struct flock lock = lock_of(hold, F_RDLCK);
    if (fd < 0 || fcntl(fd, F_OFD_SETLK, &lock) < 0)
        return sb_fail_errno(error, "cannot lock the shared memory of pool '%s'", pool->name);
    return sb_take_fd(&fd);
}

static bool is_held(const struct pool *pool, enum hold hold)
{
    struct flock lock = lock_of(hold, F_WRLCK);
    return fcntl(pool->segment.fd, F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}

/* The table grows with the first member, and never shrinks. */
static bool has_had_member(const struct pool *pool)
{
    struct stat table;
    return fstat(pool->members.table, &table) == 0 && table.st_size > 0;
}

int temporary_await_member(struct pool *pool, struct sb_error *error)
{
    if (pool->record.awaits_member || has_had_member(pool))
        return 0;
    struct record record = pool->record;
    record.awaits_member = true;
    return pool_save(pool, &record, error);
}

bool temporary_awaits_member(const struct pool *pool)
{
    return pool->record.awaits_member && pool_is_open(pool) && !has_had_member(pool);
}

static bool is_in_use(const struct pool *pool)
{
    const struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (pool->members.count || pool_is_busy(pool) || (lifecycle && lifecycle->trials.count) ||
        cluster_is_joining(pool))
        return true;
    /* Holders that the daemon has no record of may still be using the tokens. */
    if (!pool_is_open(pool))
        return pool_check_guard(pool, &(struct sb_error){""}) < 0;
    return is_held(pool, HOLD_OF_USER) ||
           (!has_had_member(pool) &&
            (pool->record.awaits_member || is_held(pool, HOLD_OF_CREATOR)));
}

bool temporary_end_if_unused(struct pool *pool)
{
    if (pool_is_destroyed(pool) || is_in_use(pool))
        return false;
    pool_destroy(pool, false, logged);
    return true;
}

static void recheck(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, expiry);
    if (!temporary_end_if_unused(pool))
        temporary_watch(pool);
}

void temporary_watch(struct pool *pool)
{
    int64_t *delay_ns = &pool->temporary.recheck_ns;
    if (pool->members.count)
        *delay_ns = 0;
    if (pool->members.count || pool->expiry.pending || pool_is_destroyed(pool))
        return;
    pool->expiry.on_time = recheck;
    timer_start(&pool->expiry, *delay_ns);
    *delay_ns =
        *delay_ns < LAST_RECHECK_NS / 2 ? 2 * *delay_ns + FIRST_RECHECK_NS : LAST_RECHECK_NS;
}

static bool is_ending(const struct member *member, const struct process *process)
{
    if (!process || process->state == PROCESS_EXITING || process->state == PROCESS_EXITED)
        return true;
    if (process->identity.pid <= 0 || !sb_proc_is_ours())
        return member->unlocked_ns;
    return sb_proc_is_dying(process->identity.pid);
}

/* Whether it will be removed in a moment, with no more help from anyone. */
static bool is_leaving(struct member *member)
{
    if (member_has_left(member))
        return true;
    if (member_is_job(member) && member->process.process->state == PROCESS_EXITED &&
        member_main_process(member)->state == PROCESS_EXITED)
        return false; /* what the job left behind keeps its slots */
    return is_ending(member, member->process.process) && is_ending(member, member->command.process);
}

static bool has_staying_member(struct pool *pool, bool must_be_locked)
{
    for (struct member *member = member_next(&pool->members, 0); member;
         member = member_next(member->all, member->index + 1))
        if (!(must_be_locked && member_is_unlocked(member)) && !is_leaving(member))
            return true;
    return false;
}

static bool any_process_is_dying(void)
{
    DIR *all = opendir("/proc");
    bool found = false;
    for (const struct dirent *entry = NULL; all && !found && (entry = readdir(all));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        struct sb_proc proc;
        found = pid > 0 && sb_proc_read(pid, &proc) && proc.dying && !proc.zombie &&
                sb_proc_is_dying(pid);
    }
    if (all)
        closedir(all);
    return found;
}

/*
 * The kernel does not say whose a hold is. But one that outlasts a moment at which no process is
 * dying is a living process's. The first pause is for a lock that comes free after its process.
 */
static bool hold_may_be_ending(struct pool *pool)
{
    static int64_t rested_ns;
    int64_t now = sb_now_ns();
    if (now > pool->temporary.asked_ns + SEARCH_INTERVAL_NS * 10 || !pool->temporary.doubted_ns)
        pool->temporary.doubted_ns = now;
    pool->temporary.asked_ns = now;
    int64_t doubt_ns = now - pool->temporary.doubted_ns;
    if (doubt_ns < SEARCH_INTERVAL_NS || (now < rested_ns && doubt_ns < LONGEST_DOUBT_NS))
        return true;
    if (doubt_ns < LONGEST_DOUBT_NS) {
        bool found = any_process_is_dying();
        rested_ns = sb_now_ns() + (sb_now_ns() - now) * REST_PER_SEARCH;
        if (found)
            return true;
    }
    pool->temporary.doubted_ns = 0;
    return !is_held(pool, HOLD_OF_USER);
}

static int await_destruction(struct pool *pool, struct sb_error *error)
{
    if (pool->state == POOL_AWAITING_HOLDERS)
        return 0; /* it was destroyed by force, and the request is refused as for any pool */
    sb_fail(error, 0, "pool '%s': the last temporary pool of this name is still being destroyed",
            pool->name);
    /* One more try, and then the log names the tokens that are left, so that the run can start. */
    if (pool->state == POOL_UNDESTROYED)
        pool_destroy(pool, true, logged);
    return SB_TRY_AGAIN;
}

int temporary_before_entry(struct pool *pool, const struct sb_control_request *request,
                           bool would_create, struct sb_error *error)
{
    if (pool_is_destroyed(pool))
        return would_create ? await_destruction(pool, error) : 0;
    if (pool_is_busy(pool) || has_staying_member(pool, true))
        return 0;
    if (pool->members.count)
        reclaim_all(pool);
    pool_shut_if_damaged(pool);
    if (temporary_end_if_unused(pool)) {
        pool = pool_find(request->name);
        return pool && would_create ? await_destruction(pool, error) : 0;
    }
    temporary_watch(pool);
    /* Whoever knows the pool's id is of the same run. */
    if (request->pool_id || has_staying_member(pool, false))
        return 0;
    if (pool->members.count ||
        (pool_is_open(pool) && has_had_member(pool) && hold_may_be_ending(pool)))
        return sb_fail(error, SB_TRY_AGAIN,
                       "pool '%s': the processes that last used it are still exiting", pool->name);
    return 0;
}
