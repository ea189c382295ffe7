#include "daemon/os/loop.h"

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/os/array.h"
#include "daemon/os/poller.h"

#define LONGEST_SLEEP_NS (3600 * SB_SECOND)

/* A token is a descriptor and a serial number, so a late report for a closed one is ignored. */
struct entry {
    struct watcher *watcher;
    uint64_t token;
    bool writable;
};

static const char *poller_name;
static struct entry *entries; /* by descriptor */
static uint32_t entry_count;
static uint64_t serial;
static TAILQ_HEAD(timer_list, timer) timers = TAILQ_HEAD_INITIALIZER(timers); /* soonest first */
static bool stopping;

int loop_open(struct sb_error *error)
{
    poller_name = poller_open();
    return poller_name ? 0 : sb_fail_errno(error, "neither io_uring nor epoll works");
}

void loop_close(void)
{
    poller_close();
    free(entries);
}

const char *loop_name(void)
{
    return poller_name;
}

static int watch(struct watcher *watcher, bool writable)
{
    if (!ARRAY_GROW(entries, entry_count, (uint32_t)watcher->fd + 1))
        return -ENOMEM;
    uint64_t token = ++serial << 32 | (uint32_t)watcher->fd;
    int rc = poller_add(watcher->fd, token, writable);
    if (rc == 0)
        entries[watcher->fd] = (struct entry){watcher, token, writable};
    return rc;
}

int loop_watch(struct watcher *watcher)
{
    return watch(watcher, false);
}

int loop_watch_writable(struct watcher *watcher)
{
    return watch(watcher, true);
}

void loop_unwatch(struct watcher *watcher)
{
    if (watcher->fd < 0 || (uint32_t)watcher->fd >= entry_count ||
        entries[watcher->fd].watcher != watcher)
        return;
    poller_remove(watcher->fd, entries[watcher->fd].token);
    entries[watcher->fd] = (struct entry){0};
}

void loop_close_watcher(struct watcher *watcher)
{
    loop_unwatch(watcher);
    sb_close(&watcher->fd);
}

void timer_start(struct timer *timer, int64_t delay_ns)
{
    int64_t due_ns = sb_now_ns() + delay_ns;
    if (timer->pending && timer->due_ns <= due_ns)
        return;
    timer_stop(timer);
    timer->due_ns = due_ns;
    timer->pending = true;
    struct timer *before = NULL;
    TAILQ_FOREACH_REVERSE (before, &timers, timer_list, link)
        if (before->due_ns <= due_ns)
            break;
    if (before)
        TAILQ_INSERT_AFTER(&timers, before, timer, link);
    else
        TAILQ_INSERT_HEAD(&timers, timer, link);
}

void timer_stop(struct timer *timer)
{
    if (timer->pending)
        TAILQ_REMOVE(&timers, timer, link);
    timer->pending = false;
}

/* Gives the time until the next one, or -1. */
static int64_t fire_timers(void)
{
    int64_t now = sb_now_ns();
    struct timer *timer = NULL;
    while ((timer = TAILQ_FIRST(&timers)) && timer->due_ns <= now) {
        timer_stop(timer);
        timer->on_time(timer);
    }
    if (!timer)
        return -1;
    int64_t left_ns = timer->due_ns - sb_now_ns();
    return left_ns < 0 ? 0 : left_ns < LONGEST_SLEEP_NS ? left_ns : LONGEST_SLEEP_NS;
}

static void serve(uint64_t token)
{
    int fd = (int)(uint32_t)token;
    if (entries[fd].token != token)
        return;
    entries[fd].watcher->on_ready(entries[fd].watcher);
    if (entries[fd].token == token)
        poller_resume(fd, token, entries[fd].writable);
}

void loop_run(void)
{
    for (int64_t timeout_ns = fire_timers(); !stopping; timeout_ns = fire_timers()) {
        uint64_t tokens[POLLER_BATCH];
        int count = poller_wait(timeout_ns, tokens);
        for (int i = 0; i < count; i++)
            serve(tokens[i]);
    }
    stopping = false;
}

void loop_stop(void)
{
    stopping = true;
}
