/*
 * The thread that keeps a host's deadline (shm/deadline.h) when the daemon does not. It starts a
 * daemon if there is none, and as a last resort ends the leases of its own process. One serves all
 * the pools of a process, and it ends when they have not been used for a while.
 */
#ifndef SB_LIB_DEADLINE_WATCH_H
#define SB_LIB_DEADLINE_WATCH_H

#include <sys/queue.h>

#include "common/clock.h"
#include "common/run_dir.h"
#include "shm/bag.h"

#define SB_LONGEST_TICK_NS (20 * SB_MS) /* twice that of the slowest kernel */

struct sb_deadline_watch {
    /* The tick (deadline.h) in which leases are allowed, or 0. It is 0 unless this is listed. */
    _Atomic int64_t checked_tick;

    /* The rest is under the fork guard, which the thread holds during its calls. */
    struct sb_bag *bag;
    const struct sb_run_dir *run_dir;
    uint32_t member;
    uint32_t incarnation;
    void (*end_leases)(void);                      /* if the member uses any slot; or else */
    void (*end_slots)(struct sb_deadline_watch *); /* whether it does or not */
    bool is_lasting;                               /* it stays listed while it is not used */
    bool is_listed;
    int64_t used_ns;
    LIST_ENTRY(sb_deadline_watch) link;
};

/* Lists it if it is not listed, and notes that it is in use. Sets the message if it fails. */
int sb_deadline_watch(struct sb_deadline_watch *watch, const char *pool_name);
/* Not under the fork guard. Harmless for one that was never listed. */
void sb_deadline_unwatch(struct sb_deadline_watch *watch, bool only_if_idle);

#endif
