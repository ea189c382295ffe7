#include "daemon/home.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "daemon/files.h"
#include "daemon/guard.h"
#include "shm/bag.h"
#include "shm/cleanup.h"
#include "shm/clock.h"
#include "shm/proc.h"

#define PUT_BACK_WAIT_MS 3000 /* for a living daemon to put back what was removed */
#define FNV_PRIME 16777619u
#define WORKING_DESCRIPTORS 12u /* opened and closed again within one request */

struct home home = {.directory = -1, .pools = -1, .lock = -1, .guard = -1};
static uint32_t descriptor_limit;

static void raise_descriptor_limit(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    getrlimit(RLIMIT_NOFILE, &limit);
    descriptor_limit = limit.rlim_cur < INT32_MAX ? (uint32_t)limit.rlim_cur : INT32_MAX;
}

uint32_t home_connection_limit(void)
{
    return sb_min(MAX_CONNECTIONS, descriptor_limit / 8);
}

static uint32_t count_open_below(uint32_t end)
{
    struct pollfd batch[256];
    uint32_t open_count = 0;
    for (uint32_t first = 0; first < end; first += SB_LENGTH(batch)) {
        uint32_t count = sb_min(end - first, SB_LENGTH(batch));
        for (uint32_t i = 0; i < count; i++)
            batch[i] = (struct pollfd){.fd = (int)(first + i)};
        poll(batch, count, 0);
        for (uint32_t i = 0; i < count; i++)
            open_count += !(batch[i].revents & POLLNVAL);
    }
    return open_count;
}

/*
 * The kernel gives out the lowest free number, so they need counting only near the limit. The
 * request's own may lie above the highest that is kept.
 */
int home_check_descriptor(int fd, struct sb_error *error)
{
    static uint32_t highest;
    uint32_t reserve = 2 * home_connection_limit() + WORKING_DESCRIPTORS;
    highest = (uint32_t)fd > highest ? (uint32_t)fd : highest;
    if (highest + WORKING_DESCRIPTORS + reserve < descriptor_limit)
        return 0;
    uint32_t kept = count_open_below(sb_min(highest + reserve, descriptor_limit)) -
                    home.silent_sockets - home.unread_sockets;
    if (kept + reserve <= descriptor_limit)
        return 0;
    return sb_fail(error, -EMFILE, "the daemon is out of descriptors; its limit (ulimit -n) is %u",
                   descriptor_limit);
}

/* Only the directory's owner can put other things in the place of the daemon's files. */
static int open_directory(const struct sb_place *place, struct sb_error *error)
{
    if (*place->path != '/')
        return sb_fail(error, -EINVAL, "%s is not an absolute path", place->path);
    if (mkdir(place->path, place->kind == SB_USER_PLACE ? 0700 : 0711) < 0 && errno != EEXIST)
        return sb_fail_errno(error, "cannot make the directory %s", place->path);
    SB_AUTO_CLOSE int found = sb_place_open(place, error);
    if (found < 0)
        return found;
    SB_AUTO_CLOSE int directory = openat(found, ".", O_DIRECTORY | O_CLOEXEC);
    struct stat status;
    if (directory < 0 || fstat(directory, &status) < 0)
        return sb_fail_errno(error, "cannot open the directory %s", place->path);
    if (status.st_uid != geteuid() && status.st_uid != 0)
        return sb_fail(error, -EACCES,
                       "%s belongs to uid %u, who could replace the daemon's files; run the daemon "
                       "as that user, or chown the directory",
                       place->path, status.st_uid);
    return sb_take_fd(&directory);
}

static void notify_of_removals(int directory)
{
    fcntl(directory, F_NOTIFY, DN_DELETE | DN_MULTISHOT); /* failing that, they are seen later */
}

static int already_running(const struct sb_place *place, struct sb_error *error)
{
    return sb_fail(error, -EALREADY, "a daemon is already running in %s", place->path);
}

/*
 * Others may look a name up in it, which is how they find a pool, but not list or read it. Its own
 * lock lasts for as long as any record does, where the lock file may be removed alone.
 */
static int open_records_in(int directory, const struct sb_place *place, struct sb_error *error)
{
    mkdirat(directory, SB_POOLS_DIR, 0711);
    SB_AUTO_CLOSE int pools = openat(directory, SB_POOLS_DIR, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat status;
    if (pools < 0 || fstat(pools, &status) < 0)
        return sb_fail_errno(error, "cannot open %s/" SB_POOLS_DIR, place->path);
    if (status.st_uid != geteuid() || status.st_mode & 022)
        return sb_fail(error, -EACCES, "%s/" SB_POOLS_DIR " must belong to the daemon's user alone",
                       place->path);
    if (flock(pools, LOCK_EX | LOCK_NB) < 0 && errno == EWOULDBLOCK)
        return already_running(place, error);
    notify_of_removals(pools);
    return sb_take_fd(&pools);
}

int home_open_records(const struct sb_place *place, struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = open_directory(place, error);
    return directory < 0 ? directory : open_records_in(directory, place, error);
}

static int take_lock(int directory, struct sb_error *error)
{
    SB_AUTO_CLOSE int lock = file_open_own(directory, SB_LOCK_FILE, O_RDWR | O_CREAT, error);
    if (lock < 0)
        return sb_fail(error, lock, "%s: %s", home.place.path, error->text);
    if (fcntl(lock, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET}) == 0)
        return sb_take_fd(&lock);
    if (errno == EAGAIN || errno == EACCES)
        return already_running(&home.place, error);
    return sb_fail_errno(error, "cannot lock %s/" SB_LOCK_FILE, home.place.path);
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

/* All or nothing, so that a daemon which has lost the place never works in its rival's. */
int home_put_back(struct sb_error *error)
{
    SB_AUTO_CLOSE int directory = -1;
    SB_AUTO_CLOSE int pools = -1;
    SB_AUTO_CLOSE int lock = -1;
    if (is_missing(home.directory) && (directory = open_directory(&home.place, error)) < 0)
        return directory;
    if (directory >= 0 && sb_is_on_overlay(home.place.path))
        return sb_fail(error, -ENOTSUP,
                       "%s is on overlayfs, where members would lose their locks; use a directory "
                       "on tmpfs or on a volume",
                       home.place.path);
    int within = directory >= 0 ? directory : home.directory;
    if (is_missing(home.pools) && (pools = open_records_in(within, &home.place, error)) < 0)
        return pools;
    if (is_missing(home.lock) && (lock = take_lock(within, error)) < 0)
        return lock;
    if (directory >= 0)
        notify_of_removals(directory);
    replace(&home.directory, &directory);
    replace(&home.pools, &pools);
    replace(&home.lock, &lock);
    /* systemd-tmpfiles leaves a locked directory alone. Each time: it may have had the lock. */
    flock(home.directory, LOCK_SH | LOCK_NB);
    if (home.place.kind == SB_SYSTEM_PLACE)
        mknodat(home.directory, SB_SUPERVISED_FILE, S_IFREG | 0444, 0);
    return 0;
}

static uint32_t hash(uint32_t sum, const char *text)
{
    for (; *text; text++)
        sum = (sum ^ (unsigned char)*text) * FNV_PRIME;
    return sum * FNV_PRIME;
}

/* Through the parent, since the directory itself may not be there. */
static void identify_place(void)
{
    struct sb_place first = home.place;
    struct sb_place second = home.place;
    const char *parent = dirname(first.path);
    const char *name = basename(second.path);
    char real[PATH_MAX];
    if (realpath(parent, real))
        parent = real;
    /* A user's own directory is one and the same, whether it is in /tmp or in /dev/shm. */
    home.path_hash = hash(hash(1, home.place.kind == SB_USER_PLACE ? "" : parent), name);
    struct stat status = {0};
    stat(parent, &status);
    char identity[40];
    snprintf(identity, sizeof(identity), "%jx:%jx", (uintmax_t)status.st_dev,
             (uintmax_t)status.st_ino);
    home.parent_id = hash(1, identity) | 1;
}

static void read_boot_id(void)
{
    SB_AUTO_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, home.boot_id, sizeof(home.boot_id) - 1) < 0)
        home.boot_id[0] = '\0';
}

/* Another daemon without its lock file is about to put that back, or to exit. */
static int take_place(int wait_ms, struct sb_error *error)
{
    int64_t began_ns = sb_now_ns();
    for (struct timespec pause = sb_timespec(SB_MS);; nanosleep(&pause, NULL)) {
        int64_t waited_ms = (sb_now_ns() - began_ns) / SB_MS;
        bool may_put_back = waited_ms < PUT_BACK_WAIT_MS && !sb_daemon_is_running(&home.place);
        if (may_put_back && guard_exists(GUARD_OF_DAEMON, home.parent_id))
            continue;
        int rc = home_put_back(error);
        if (rc != -EALREADY || (!may_put_back && waited_ms >= wait_ms))
            return rc;
    }
}

int home_open(const struct sb_place *place, int wait_ms, struct sb_error *error)
{
    umask(0);               /* each file is given its whole mode, and each command its own umask */
    signal(SIGIO, SIG_IGN); /* until it is blocked, and read */
    home.place = *place;
    raise_descriptor_limit();
    identify_place();
    int rc = take_place(wait_ms, error);
    if (rc < 0)
        return rc;
    read_boot_id();
    home.pid_namespace = sb_proc_namespace(getpid(), "pid");
    home.time_namespace = sb_proc_namespace(getpid(), "time");
    home.guard = guard_bind(GUARD_OF_DAEMON, home.parent_id, error);
    return home.guard < 0 ? home.guard : 0;
}

void home_close(void)
{
    sb_close(&home.guard);
    sb_close(&home.pools);
    sb_close(&home.directory);
    sb_close(&home.lock);
}

bool home_is_gone(void)
{
    return file_was_removed(home.directory);
}
