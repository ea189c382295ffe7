#include <liburing.h>
#include <poll.h>

#include "common/clock.h"
#include "daemon/os/poller.h"

#define NO_TOKEN 0

static struct io_uring ring;

static int open_ring(void)
{
    /* Deferred task work: completions never interrupt the daemon's other system calls. */
    int rc = io_uring_queue_init(POLLER_BATCH, &ring,
                                 IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN);
    if (rc < 0)
        return rc;
    rc = io_uring_get_events(&ring); /* a filter may allow the ring and refuse its use */
    if (rc < 0)
        io_uring_queue_exit(&ring);
    return rc < 0 ? rc : 0;
}

static void close_ring(void)
{
    io_uring_queue_exit(&ring);
}

static struct io_uring_sqe *next_entry(void)
{
    struct io_uring_sqe *entry = NULL;
    while (!(entry = io_uring_get_sqe(&ring)))
        io_uring_submit(&ring);
    return entry;
}

static void poll_once(int fd, uint64_t token, bool writable)
{
    struct io_uring_sqe *entry = next_entry();
    io_uring_prep_poll_add(entry, fd, writable ? POLLOUT : POLLIN);
    io_uring_sqe_set_data64(entry, token);
}

static int add(int fd, uint64_t token, bool writable)
{
    poll_once(fd, token, writable);
    return 0;
}

static void cancel(int fd, uint64_t token)
{
    (void)fd;
    struct io_uring_sqe *entry = next_entry();
    io_uring_prep_poll_remove(entry, token);
    io_uring_sqe_set_data64(entry, NO_TOKEN);
    io_uring_sqe_set_flags(entry, IOSQE_CQE_SKIP_SUCCESS);
}

static int wait_for_events(int64_t timeout_ns, uint64_t tokens[POLLER_BATCH])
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

const struct poller uring_poller = {.name = "io_uring",
                                    .open = open_ring,
                                    .close = close_ring,
                                    .add = add,
                                    .resume = poll_once,
                                    .remove = cancel,
                                    .wait = wait_for_events};
