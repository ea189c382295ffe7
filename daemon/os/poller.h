/* How the loop sleeps: on io_uring, or on epoll where seccomp or the kernel refuses that. */
#ifndef SB_OS_POLLER_H
#define SB_OS_POLLER_H

#include <stdbool.h>
#include <stdint.h>

#define POLLER_BATCH 256

/* Gives the name of the one that works, or NULL with errno set. */
const char *poller_open(void);
void poller_close(void);
int poller_add(int fd, uint64_t token, bool writable);
void poller_resume(int fd, uint64_t token, bool writable); /* after each report, to get the next */
void poller_remove(int fd, uint64_t token);
/* Gives the tokens of the descriptors that are ready. A negative timeout is none. */
int poller_wait(int64_t timeout_ns, uint64_t tokens[POLLER_BATCH]);

#endif
