#include "client/lib/deadline_watch.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/param.h>
#include <sys/syscall.h>

#include "client/lib/autostart.h"
#include "client/lib/errmsg.h"
#include "client/lib/fork_guard.h"
#include "client/lib/thread.h"
#include "common/clock.h"
#include "shm/deadline.h"

#define UNUSED_NS (2 * SB_SECOND)
#define UNLOAD_NS (2 * SB_SECOND)
#define START_AGAIN_NS (500 * SB_MS)

/* Under the fork guard. A child finds it zeroed, as it has neither the thread nor the leases. */
static struct {
    LIST_HEAD(, sb_deadline_watch) watches;
    pthread_t thread;
    bool is_joinable;
    _Atomic uint32_t generation; /* a thread runs until this changes, and sleeps on it */
} * _Atomic watcher;

static void unlist(struct sb_deadline_watch *watch)
{
    atomic_store(&watch->checked_tick, 0);
    watch->is_listed = false;
    LIST_REMOVE(watch, link);
}

/* Of all the members that notice, one at a time tries. */
static bool should_start_daemon(const struct sb_deadline_watch *watch, int64_t now)
{
    _Atomic int64_t *started_ns = &sb_deadline(watch->bag)->daemon_started_ns;
    int64_t last_ns = atomic_load(started_ns);
    return now >= sb_deadline_due_ns(watch->bag, SB_START_DAEMON) &&
           last_ns <= now - START_AGAIN_NS && !atomic_load(&sb_header(watch->bag)->closed) &&
           sb_may_start_daemon(watch->run_dir) && !sb_daemon_is_running(watch->run_dir) &&
           access(watch->run_dir->path, F_OK) == 0 &&
           atomic_compare_exchange_strong(started_ns, &last_ns, now);
}

static bool uses_slots(const struct sb_deadline_watch *watch)
{
    return sb_member_uses_slots(watch->bag, watch->member, watch->incarnation);
}

static void check(struct sb_deadline_watch *watch, int64_t now)
{
    /* So the next borrow reads the clock before it claims, and tells us that it came. */
    atomic_store(&watch->checked_tick, 0);
    if (now >= sb_deadline_due_ns(watch->bag, SB_MEMBERS_END_LEASES)) {
        if (watch->end_slots)
            watch->end_slots(watch);
        else if (uses_slots(watch))
            watch->end_leases();
    }
    /* A borrower claims before it is allowed its lease, so we see the lease or it lists us again.
     */
    if (watch->is_lasting || now - watch->used_ns < UNUSED_NS)
        return;
    if (uses_slots(watch))
        watch->used_ns = now;
    else
        unlist(watch);
}

/* Gives for how long to sleep, or -1 if the thread is to end. */
static int64_t check_all(uint32_t own_generation, struct sb_run_dir *lacks_daemon)
{
    int64_t sleep_ns = INT64_MAX;
    sb_fork_guard_lock();
    struct sb_deadline_watch *next =
        watcher->generation == own_generation ? LIST_FIRST(&watcher->watches) : NULL;
    for (struct sb_deadline_watch *watch = next; watch; watch = next) {
        next = LIST_NEXT(watch, link);
        int64_t now = sb_deadline_now_ns(watch->bag);
        sleep_ns = MIN(sleep_ns, sb_deadline_sleep_ns(watch->bag, now));
        check(watch, now);
        if (!*lacks_daemon->path && should_start_daemon(watch, now))
            *lacks_daemon = *watch->run_dir;
    }
    bool goes_on = watcher->generation == own_generation && !LIST_EMPTY(&watcher->watches);
    sb_fork_guard_unlock();
    return goes_on ? sleep_ns : -1;
}

static void *run(void *argument)
{
    uint32_t own_generation = (uint32_t)(uintptr_t)argument;
    pthread_setname_np(pthread_self(), "slotbag-timeout");
    for (;;) {
        struct sb_run_dir lacks_daemon = {.path = ""};
        int64_t sleep_ns = check_all(own_generation, &lacks_daemon);
        if (sleep_ns < 0)
            return NULL;
        struct timespec timeout = sb_timespec(sleep_ns);
        if (*lacks_daemon.path)
            sb_start_daemon(&lacks_daemon, 0, &(struct sb_error){""});
        else
            syscall(SYS_futex, &watcher->generation, FUTEX_WAIT_PRIVATE, own_generation, &timeout);
    }
}

static bool allocate_watcher(void)
{
    void *page =
        mmap(NULL, sizeof(*watcher), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return false;
    if (madvise(page, sizeof(*watcher), MADV_WIPEONFORK) == 0)
        watcher = page;
    else
        munmap(page, sizeof(*watcher));
    return watcher;
}

/* It runs for as long as any watch is listed. */
static bool ensure_thread(void)
{
    if (!watcher && !allocate_watcher())
        return false;
    if (!LIST_EMPTY(&watcher->watches))
        return true;
    if (watcher->is_joinable)
        pthread_join(watcher->thread, NULL); /* it has ended itself, and needs the guard no more */
    void *generation = (void *)(uintptr_t)++watcher->generation;
    watcher->is_joinable = sb_start_thread(&watcher->thread, run, generation) == 0;
    return watcher->is_joinable;
}

static int list(struct sb_deadline_watch *watch, const char *pool_name)
{
    SB_NO_CANCEL;
    /* Each time: a process can change its time namespace whenever it has only one thread. */
    if (!sb_deadline_find_clock(watch->bag))
        return sb_fail(
            &sb_last_error, -ENOTSUP,
            "pool '%s' needs this process's clock for host_timeout, and cannot learn its "
            "offset: /proc is missing, or the process has unshared its time namespace",
            pool_name);
    if (!ensure_thread())
        return sb_fail(&sb_last_error, -ENOMEM,
                       "pool '%s': cannot start the thread that host_timeout needs", pool_name);
    LIST_INSERT_HEAD(&watcher->watches, watch, link);
    watch->is_listed = true;
    return 0;
}

int sb_deadline_watch(struct sb_deadline_watch *watch, const char *pool_name)
{
    sb_fork_guard_lock();
    int rc = watch->is_listed ? 0 : list(watch, pool_name);
    watch->used_ns = sb_deadline_now_ns(watch->bag);
    sb_fork_guard_unlock();
    return rc;
}

/* Under the fork guard. True if the caller is to join the thread, once it has let that go. */
static bool stop_if_unneeded(pthread_t *stopped)
{
    if (!watcher || !watcher->is_joinable || !LIST_EMPTY(&watcher->watches))
        return false;
    *stopped = watcher->thread;
    watcher->is_joinable = false;
    watcher->generation++;
    syscall(SYS_futex, &watcher->generation, FUTEX_WAKE_PRIVATE, INT_MAX);
    return true;
}

/* A borrower may go by the last check until its tick is over, and we have to see what it claims. */
static bool is_idle(struct sb_deadline_watch *watch)
{
    if (watch->is_lasting || uses_slots(watch))
        return false;
    atomic_store(&watch->checked_tick, 0);
    for (int64_t left_ns = 0;
         (left_ns = watch->used_ns + SB_LONGEST_TICK_NS - sb_deadline_now_ns(watch->bag)) > 0;)
        nanosleep(&(struct timespec){.tv_nsec = left_ns}, NULL);
    return !uses_slots(watch);
}

void sb_deadline_unwatch(struct sb_deadline_watch *watch, bool only_if_idle)
{
    if (!watch->bag)
        return;
    SB_NO_CANCEL;
    pthread_t stopped = 0;
    sb_fork_guard_lock();
    if (watch->is_listed && (!only_if_idle || is_idle(watch)))
        unlist(watch);
    bool stops = stop_if_unneeded(&stopped);
    sb_fork_guard_unlock();
    if (stops)
        pthread_join(stopped, NULL);
}

/*
 * A plugin that has the library in it may be unloaded with a pool still open. The wait is limited,
 * since a signal handler may have called exit() under the fork guard, which the thread needs.
 */
__attribute__((destructor(101))) static void stop_at_unload(void)
{
    if (!watcher)
        return;
    SB_NO_CANCEL;
    pthread_t stopped = 0;
    sb_fork_guard_lock();
    while (!LIST_EMPTY(&watcher->watches))
        unlist(LIST_FIRST(&watcher->watches));
    bool stops = stop_if_unneeded(&stopped);
    sb_fork_guard_unlock();
    struct timespec until = sb_timespec(sb_wall_ns() + UNLOAD_NS);
    if (stops)
        pthread_timedjoin_np(stopped, NULL, &until);
}
