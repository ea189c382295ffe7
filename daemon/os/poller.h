/* How the loop sleeps: on io_uring, or on epoll where seccomp or the kernel refuses that. */
#ifndef SB_OS_POLLER_H
#define SB_OS_POLLER_H

#include <stdbool.h>
#include <stdint.h>

#define POLLER_BATCH 256

struct poller {
    const char *name;
    int (*open)(void);
    void (*close)(void);
    int (*add)(int fd, uint64_t token, bool writable);
    void (*resume)(int fd, uint64_t token, bool writable); /* after each report, to get the next */
    void (*remove)(int fd, uint64_t token);
    /* Gives the tokens of the descriptors that are ready. A negative timeout is none. */
    int (*wait)(int64_t timeout_ns, uint64_t tokens[POLLER_BATCH]);
};

extern const struct poller uring_poller;
extern const struct poller epoll_poller;

#endif
