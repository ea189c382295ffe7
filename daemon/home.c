#include "daemon/home.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "shm/bag.h"
#include "shm/cleanup.h"
#include "shm/clock.h"
#include "shm/proc.h"

#define WORKING_DESCRIPTORS 12u /* opened and closed again within one request */

struct home home = {.directory = -1, .pools = -1, .lock = -1};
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

static int take_lock(int wait_ms, struct sb_error *error)
{
    home.lock =
        openat(home.directory, SB_LOCK_FILE, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (home.lock < 0)
        return sb_fail_errno(error, "cannot open %s/" SB_LOCK_FILE, home.place.path);
    struct flock whole = {.l_type = F_WRLCK, .l_whence = SEEK_SET};
    for (int waited_ms = 0; fcntl(home.lock, F_OFD_SETLK, &whole) < 0; waited_ms++) {
        if (errno != EAGAIN && errno != EACCES)
            return sb_fail_errno(error, "cannot lock %s/" SB_LOCK_FILE, home.place.path);
        if (waited_ms >= wait_ms)
            return sb_fail(error, -EALREADY, "a daemon is already running in %s", home.place.path);
        struct timespec pause = sb_timespec(SB_MS);
        nanosleep(&pause, NULL);
    }
    return 0;
}

/* Others may look a name up in it, which is how they find a pool, but not list or read it. */
static int open_records(struct sb_error *error)
{
    mkdirat(home.directory, SB_POOLS_DIR, 0711);
    home.pools = openat(home.directory, SB_POOLS_DIR, O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct stat status;
    if (home.pools < 0 || fstat(home.pools, &status) < 0)
        return sb_fail_errno(error, "cannot open %s/" SB_POOLS_DIR, home.place.path);
    if (status.st_uid != geteuid() || status.st_mode & 022)
        return sb_fail(error, -EACCES, "%s/" SB_POOLS_DIR " must belong to the daemon's user alone",
                       home.place.path);
    return 0;
}

static void read_boot_id(void)
{
    SB_AUTO_CLOSE int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, home.boot_id, sizeof(home.boot_id) - 1) < 0)
        home.boot_id[0] = '\0';
}

void home_keep_cleaners_away(void)
{
    flock(home.directory, LOCK_SH | LOCK_NB);
}

static int open_home(const struct sb_place *place, int wait_ms, struct sb_error *error)
{
    home.place = *place;
    raise_descriptor_limit();
    if (mkdir(place->path, place->kind == SB_USER_PLACE ? 0700 : 0711) < 0 && errno != EEXIST)
        return sb_fail_errno(error, "cannot make the directory %s", place->path);
    SB_AUTO_CLOSE int found = sb_place_open(place, error);
    if (found < 0)
        return found;
    if (sb_is_on_overlay(place->path))
        return sb_fail(error, -ENOTSUP,
                       "%s is on overlayfs, where members would lose their locks; use a directory "
                       "on tmpfs or on a volume",
                       place->path);
    home.directory = openat(found, ".", O_DIRECTORY | O_CLOEXEC);
    if (home.directory < 0)
        return sb_fail_errno(error, "cannot open the directory %s", place->path);
    int rc = take_lock(wait_ms, error);
    if (rc < 0)
        return rc;
    home_keep_cleaners_away();
    if (place->kind == SB_SYSTEM_PLACE)
        mknodat(home.directory, SB_SUPERVISED_FILE, S_IFREG | 0444, 0);
    read_boot_id();
    home.pid_namespace = sb_proc_namespace(getpid(), "pid");
    home.time_namespace = sb_proc_namespace(getpid(), "time");
    return open_records(error);
}

int home_open(const struct sb_place *place, int wait_ms, struct sb_error *error)
{
    mode_t given = umask(0);
    int rc = open_home(place, wait_ms, error);
    umask(given & 077); /* for the pools' commands; the daemon's own files are private anyway */
    return rc;
}

void home_close(void)
{
    sb_close(&home.pools);
    sb_close(&home.directory);
    sb_close(&home.lock);
}

bool home_is_gone(void)
{
    struct stat status;
    return fstat(home.lock, &status) == 0 && status.st_nlink == 0;
}
