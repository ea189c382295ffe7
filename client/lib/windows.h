/*
 * Buffers for a language in which a pointer can outlive its lease, as a numpy array does.
 *
 * A window is a mapping of one buffer for the views of one lease. Nothing else uses its addresses,
 * not even the buffers that share its pages. So it can be detached: private memory with the same
 * bytes takes its place, and the slot goes on without it.
 *
 *   idle --open--> attached --linger--> lingering --close--> idle, and the slot is returned
 *                     |                     |
 *                     | detach              | the slot is wanted, or 100 ms have passed
 *                     v                     v
 *                  detached  <--------  detached, and the slot is returned
 *
 * Copying at the end of each lease would be simpler. But in a busy loop the last view goes a moment
 * later, so the window lingers instead, and keeps the slot as a plain lease. That makes no copy and
 * no system call. One thread watches the lingering windows, since the program may be busy
 * elsewhere. If the process dies, its lingering slots come back as any others do.
 *
 * Any thread may make these calls, but only one at a time in a process, and not during another
 * thread's fork. The binding's lock sees to that. sb_lingering_make_room() may come at any time.
 */
#ifndef SB_LIB_WINDOWS_H
#define SB_LIB_WINDOWS_H

#include <stdbool.h>
#include <sys/queue.h>

#include "client/lib/slotbag.h"

/* The windows of one open pool. */
struct sb_windows;

enum sb_lingering_state {
    SB_NOT_LINGERING,
    SB_LINGERING,
    SB_BEING_COPIED,
    SB_CLOSED_WHILE_COPIED,
};

struct sb_window {
    char *data;
    size_t extent; /* the bytes that views can reach */
    size_t users;  /* its user's to count */

    /* The rest is for windows.c and lingering.c. */
    struct sb_windows *windows; /* not to be used once the slot has gone */
    size_t place;               /* in the table of idle windows */
    size_t offset;              /* of its first page, from the first buffer */
    size_t length;              /* of its pages */
    void *fork_copy;
    bool began_to_detach; /* so the thread that copies it may be the one to close it */
    bool is_detached;
    bool has_lingered;
    struct {
        enum sb_lingering_state state;
        struct slotbag *pool;
        struct slotbag_lease lease;
        uint64_t tick; /* when it began */
        TAILQ_ENTRY(sb_window) link;
    } lingering;
};

/* windows.c. A failure leaves its cause in slotbag_errmsg(). */

int sb_windows_new(struct slotbag *pool, int data_fd, struct sb_windows **windows);
/* After sb_lingering_leave(). Windows that are detached stay valid. */
void sb_windows_free(struct sb_windows *windows);

int sb_window_open(struct sb_windows *windows, const struct slotbag_lease *lease,
                   struct sb_window **window);
void sb_window_extend(struct sb_window *window, const struct slotbag_lease *lease, size_t extent);
/* For a window that has never lingered; sb_lingering_close() takes any. */
void sb_window_close(struct sb_window *window);

/*
 * While its lease is held. Other threads may be reading the window, and unless `no_writers` they
 * may be writing it too, which makes the copy several times slower.
 */
int sb_window_detach(struct sb_window *window, bool no_writers);
/* Brings the buffer up to date, if a lease has gone on after its window was detached. */
void sb_window_write_back(const struct sb_window *window, const struct slotbag_lease *lease);

/*
 * A forked child inherits the views but not the leases, so there each window is detached. The
 * parent makes the copy, while the bytes are still its own. These may be repeated.
 */
void sb_window_before_fork(struct sb_window *window);
void sb_window_after_fork_in_parent(struct sb_window *window);
int sb_window_after_fork_in_child(struct sb_window *window);

/* lingering.c */

/* Takes over the lease, and consumes its message. */
void sb_linger(struct slotbag *pool, const struct slotbag_lease *lease, struct sb_window *window);
/* The last view has gone. */
void sb_lingering_close(struct sb_window *window);
/* Before a wait for `wanted` slots, or 0 for a message: frees those that it would wait for. */
void sb_lingering_make_room(struct slotbag *pool, size_t wanted);
/*
 * Before the pool is closed, or with NULL before the process exits. False if a window could not be
 * detached, so that its pool must stay open.
 */
bool sb_lingering_leave(struct slotbag *pool, bool no_writers);

#endif
