#include <sys/epoll.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/os/poller.h"

static int epoll_fd = -1;

static int open_epoll(void)
{
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    return epoll_fd < 0 ? -errno : 0;
}

static void close_epoll(void)
{
    sb_close(&epoll_fd);
}

static int add(int fd, uint64_t token, bool writable)
{
    struct epoll_event event = {.events = writable ? EPOLLOUT : EPOLLIN, .data.u64 = token};
    return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0 ? -errno : 0;
}

static void keep_reporting(int fd, uint64_t token, bool writable)
{
    (void)writable;
    (void)fd;
    (void)token;
}

static void cancel(int fd, uint64_t token)
{
    (void)token;
    epoll_ctl(epoll_fd, EPOLL_CTL_DEL, fd, NULL);
}

/* In milliseconds: filters that refuse io_uring may be too old to know epoll_pwait2. */
static int wait_for_events(int64_t timeout_ns, uint64_t tokens[POLLER_BATCH])
{
    struct epoll_event events[POLLER_BATCH];
    int timeout_ms = timeout_ns < 0 ? -1 : (int)((timeout_ns + SB_MS - 1) / SB_MS);
    int count = epoll_wait(epoll_fd, events, POLLER_BATCH, timeout_ms);
    for (int i = 0; i < count; i++)
        tokens[i] = events[i].data.u64;
    return count;
}

const struct poller epoll_poller = {.name = "epoll",
                                    .open = open_epoll,
                                    .close = close_epoll,
                                    .add = add,
                                    .resume = keep_reporting,
                                    .remove = cancel,
                                    .wait = wait_for_events};
