/* The daemon's one event loop: readable descriptors and timers. */
#ifndef SB_OS_LOOP_H
#define SB_OS_LOOP_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

#include "common/error.h"

#define CONTAINER_OF(pointer, type, field)                                                         \
    ((type *)(void *)((char *)(pointer)-offsetof(type, field)))

/* Called for as long as the descriptor is readable. It may unwatch, and free, any watcher. */
struct watcher {
    int fd;
    void (*on_ready)(struct watcher *watcher);
};

/* Fires once. One that is due now fires after the descriptors that are ready have been served. */
struct timer {
    void (*on_time)(struct timer *timer);
    int64_t due_ns;
    bool pending;
    TAILQ_ENTRY(timer) link;
};

int loop_open(struct sb_error *error);
void loop_run(void);
void loop_stop(void);
void loop_close(void);
const char *loop_name(void);

int loop_watch(struct watcher *watcher);
int loop_watch_writable(struct watcher *watcher);
/* Unwatches, closes the descriptor and sets it to -1. Harmless if it is -1 already. */
void loop_close_watcher(struct watcher *watcher);
void loop_unwatch(struct watcher *watcher);

/* A timer that is pending keeps the earlier of its two times. */
void timer_start(struct timer *timer, int64_t delay_ns);
void timer_stop(struct timer *timer);

#endif
