#include "daemon/os/poller.h"

#include <liburing.h>
#include <poll.h>
#include <sys/epoll.h>

#include "common/cleanup.h"
#include "common/clock.h"

#define NO_TOKEN 0

static struct io_uring ring;
static int epoll_fd = -1; /* while the ring is in use */

static bool open_ring(void)
{
    /* Deferred task work: completions never interrupt the daemon's other system calls. */
    if (io_uring_queue_init(POLLER_BATCH, &ring,
                            IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN) < 0)
        return false;
    if (io_uring_get_events(&ring) >= 0) /* a filter may allow the ring and refuse its use */
        return true;
    io_uring_queue_exit(&ring);
    return false;
}

const char *poller_open(void)
{
    if (open_ring())
        return "io_uring";
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    return epoll_fd < 0 ? NULL : "epoll";
}

void poller_close(void)
{
    if (epoll_fd < 0)
        io_uring_queue_exit(&ring);
    sb_close(&epoll_fd);
}

static struct io_uring_sqe *next_entry(void)
{
    struct io_uring_sqe *entry = NULL;
    while (!(entry = io_uring_get_sqe(&ring)))
        io_uring_submit(&ring);
    return entry;
}

void poller_resume(int fd, uint64_t token, bool writable)
{
    if (epoll_fd >= 0)
        return; /* epoll keeps reporting */
    struct io_uring_sqe *entry = next_entry();
    io_uring_prep_poll_add(entry, fd, writable ? POLLOUT : POLLIN);
    io_uring_sqe_set_data64(entry, token);
}

int poller_add(int fd, uint64_t token, bool writable)
{
    struct epoll_event event = {.events = writable ? EPOLLOUT : EPOLLIN, .data.u64 = token};
    if (epoll_fd >= 0)
        return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) < 0 ? -errno : 0;
    poller_resume(fd, token, writable);
    return 0;
}

void poller_remove(int fd, uint64_t token)
{
    if (epoll_fd >= 0) {
        epoll_ctl(epoll_fd, EPOLL_CTL_DEL, fd, NULL);
        return;
    }
    struct io_uring_sqe *entry = next_entry();
    io_uring_prep_poll_remove(entry, token);
    io_uring_sqe_set_data64(entry, NO_TOKEN);
    io_uring_sqe_set_flags(entry, IOSQE_CQE_SKIP_SUCCESS);
}

/* In milliseconds: filters that refuse io_uring may be too old to know epoll_pwait2. */
static int wait_on_epoll(int64_t timeout_ns, uint64_t tokens[POLLER_BATCH])
{
    struct epoll_event events[POLLER_BATCH];
    int timeout_ms = timeout_ns < 0 ? -1 : (int)((timeout_ns + SB_MS - 1) / SB_MS);
    int count = epoll_wait(epoll_fd, events, POLLER_BATCH, timeout_ms);
    for (int i = 0; i < count; i++)
        tokens[i] = events[i].data.u64;
    return count;
}

static int wait_on_ring(int64_t timeout_ns, uint64_t tokens[POLLER_BATCH])
{
    struct __kernel_timespec timeout = {timeout_ns / SB_SECOND, timeout_ns % SB_SECOND};
    struct io_uring_cqe *done[POLLER_BATCH];
    if (timeout_ns == 0)
        io_uring_submit_and_get_events(&ring);
    else
        io_uring_submit_and_wait_timeout(&ring, done, 1, timeout_ns < 0 ? NULL : &timeout, NULL);
    unsigned completed = io_uring_peek_batch_cqe(&ring, done, POLLER_BATCH);
    int count = 0;
    for (unsigned i = 0; i < completed; i++)
        if (done[i]->user_data != NO_TOKEN)
            tokens[count++] = done[i]->user_data;
    io_uring_cq_advance(&ring, completed);
    return count;
}

int poller_wait(int64_t timeout_ns, uint64_t tokens[POLLER_BATCH])
{
    return epoll_fd >= 0 ? wait_on_epoll(timeout_ns, tokens) : wait_on_ring(timeout_ns, tokens);
}
