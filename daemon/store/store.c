#include "daemon/store/store.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/text.h"
#include "daemon/os/files.h"
#include "daemon/store/guard.h"

#define RECREATE_WAIT_MS 3000 /* for a living daemon to put back what was removed */

struct store store = {.directory = -1, .pools = -1, .lock = -1, .guard = -1};

/* Only the directory's owner can put other things in the place of the daemon's files. */
static int open_directory(const struct sb_run_dir *run_dir, struct sb_error *error)
{
    if (*run_dir->path != '/')
        return sb_fail(error, -EINVAL, "%s is not an absolute path", run_dir->path);
    if (mkdir(run_dir->path, run_dir->kind == SB_USER_RUN_DIR ? 0700 : 0711) < 0 && errno != EEXIST)
        return sb_fail_errno(error, "cannot make the directory %s", run_dir->path);
    SB_AUTO_CLOSE int found = sb_run_dir_open(run_dir, error);
    if (found < 0)
        return found;
    SB_AUTO_CLOSE int directory = openat(found, ".", O_DIRECTORY | O_CLOEXEC);
    struct stat status;
    if (directory < 0 || fstat(directory, &status) < 0)
        return sb_fail_errno(error, "cannot open the directory %s", run_dir->path);
    if (status.st_uid != geteuid() && status.st_uid != 0)
        return sb_fail(error, -EACCES,
                       "%s belongs to uid %u, who could replace the daemon's files; run the daemon "
                       "as that user, or chown the directory",
                       run_dir->path, status.st_uid);
    return sb_take_fd(&directory);
}

static void notify_of_removals(int directory)
{
    fcntl(directory, F_NOTIFY, DN_DELETE | DN_MULTISHOT); /* failing that, they are seen later */
}

static int already_running(const struct sb_run_dir *run_dir, struct sb_error *error)
{
    return sb_fail(error, -EALREADY, "a daemon is already running in %s", run_dir->path);
}

/*
 * Others may look a name up in it, which is how they find a pool, but not list or read it. Its own
 * lock lasts for as long as any record does, where the lock file may be removed alone.
 */
static int open_records_in(int directory, const struct sb_run_dir *run_dir, struct sb_error *error)
{
    mkdirat(directory, SB_POOLS_DIR, 0711);
    SB_AUTO_CLOSE int pools = openat(directory, SB_POOLS_DIR, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat status;
    if (pools < 0 || fstat(pools, &status) < 0)
        return sb_fail_errno(error, "cannot open %s/" SB_POOLS_DIR, run_dir->path);
    if (status.st_uid != geteuid() || status.st_mode & 022)
        return sb_fail(error, -EACCES, "%s/" SB_POOLS_DIR " must belong to the daemon's user alone",
                       run_dir->path);
    if (flock(pools, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return already_running(run_dir, error);
    notify_of_removals(pools);
    return sb_take_fd(&pools);
}

int store_open_records(const struct sb_run_dir *run_dir, struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = open_directory(run_dir, error);
    return directory < 0 ? directory : open_records_in(directory, run_dir, error);
}

static int take_lock(int directory, struct sb_error *error)
{
    SB_AUTO_CLOSE int lock = file_open_own(directory, SB_LOCK_FILE, O_RDWR | O_CREAT, error);
    if (lock < 0)
        return sb_fail(error, lock, "%s: %s", store.run_dir.path, error->text);
    if (fcntl(lock, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET}) == 0)
        return sb_take_fd(&lock);
    if (errno == EAGAIN || errno == EACCES)
        return already_running(&store.run_dir, error);
    return sb_fail_errno(error, "cannot lock %s/" SB_LOCK_FILE, store.run_dir.path);
}

static bool is_missing(int fd)
{
    return fd < 0 || file_was_removed(fd);
}

static void replace(int *kept, int *opened)
{
    if (*opened < 0)
        return;
    sb_close(kept);
    *kept = sb_take_fd(opened);
}

/* All or nothing, so that a daemon which has lost its directory never works in another's. */
int store_recreate(struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = -1;
    SB_AUTO_CLOSE int pools = -1;
    SB_AUTO_CLOSE int lock = -1;
    if (is_missing(store.directory) && (directory = open_directory(&store.run_dir, error)) < 0)
        return directory;
    if (directory >= 0 && sb_is_on_overlay(store.run_dir.path))
        return sb_fail(
            error, -ENOTSUP,
            "%s is on overlayfs, where slotbag's file locks are not reliable; use a directory "
            "on tmpfs or on a volume",
            store.run_dir.path);
    int within = directory >= 0 ? directory : store.directory;
    if (is_missing(store.pools) && (pools = open_records_in(within, &store.run_dir, error)) < 0)
        return pools;
    if (is_missing(store.lock) && (lock = take_lock(within, error)) < 0)
        return lock;
    if (directory >= 0)
        notify_of_removals(directory);
    replace(&store.directory, &directory);
    replace(&store.pools, &pools);
    replace(&store.lock, &lock);
    /* systemd-tmpfiles leaves a locked directory alone. Each time: it may have had the lock. */
    flock(store.directory, LOCK_SH | LOCK_NB);
    if (store.run_dir.kind == SB_SYSTEM_RUN_DIR)
        mknodat(store.directory, SB_SUPERVISED_FILE, S_IFREG | 0444, 0);
    return 0;
}

static uint32_t hash(uint32_t sum, const char *text)
{
    return sb_hash(sum, text) * SB_FNV_PRIME;
}

/* Through the parent, since the directory itself may not be there. */
static void identify_run_dir(void)
{
    struct sb_run_dir first = store.run_dir;
    struct sb_run_dir second = store.run_dir;
    const char *parent = dirname(first.path);
    const char *name = basename(second.path);
    char real[PATH_MAX];
    if (realpath(parent, real))
        parent = real;
    /* A user's own directory is one and the same, whether it is in /tmp or in /dev/shm. */
    guards_init(hash(hash(1, store.run_dir.kind == SB_USER_RUN_DIR ? "" : parent), name),
                &store.directory);
    struct stat status = {0};
    stat(parent, &status);
    char identity[40];
    snprintf(identity, sizeof(identity), "%jx:%jx", (uintmax_t)status.st_dev,
             (uintmax_t)status.st_ino);
    store.parent_id = hash(1, identity) | 1;
}

static void read_boot_id(void)
{
    SB_AUTO_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, store.boot_id, sizeof(store.boot_id) - 1) < 0)
        store.boot_id[0] = '\0';
}

/* Another daemon without its lock file is about to put that back, or to exit. */
static int lock_run_dir(int wait_ms, struct sb_error *error)
{
    int64_t began_ns = sb_now_ns();
    for (struct timespec pause = sb_timespec(SB_MS);; nanosleep(&pause, NULL)) {
        int64_t waited_ms = (sb_now_ns() - began_ns) / SB_MS;
        bool may_recreate = waited_ms < RECREATE_WAIT_MS && !sb_daemon_is_running(&store.run_dir);
        if (may_recreate && guard_exists(GUARD_OF_DAEMON, store.parent_id))
            continue;
        int rc = store_recreate(error);
        if (rc != -EALREADY || (!may_recreate && waited_ms >= wait_ms))
            return rc;
    }
}

int store_open(const struct sb_run_dir *run_dir, int wait_ms, struct sb_error *error)
{
    umask(0);               /* each file is given its whole mode, and each command its own umask */
    signal(SIGIO, SIG_IGN); /* until it is blocked, and read */
    store.run_dir = *run_dir;
    descriptors_raise_limit();
    identify_run_dir();
    int rc = lock_run_dir(wait_ms, error);
    if (rc < 0)
        return rc;
    read_boot_id();
    store.guard = guard_bind(GUARD_OF_DAEMON, store.parent_id, error);
    return store.guard < 0 ? store.guard : 0;
}

void store_close(void)
{
    sb_close(&store.guard);
    sb_close(&store.pools);
    sb_close(&store.directory);
    sb_close(&store.lock);
}
