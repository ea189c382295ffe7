/* The one way in which pools report upward. daemon/api/events.c listens. */
#ifndef SB_POOL_OBSERVER_H
#define SB_POOL_OBSERVER_H

#include "shm/cell.h"

struct member;
struct held_slots;

enum overlong_action {
    OVERLONG_REPORTED,
    OVERLONG_REVOKED,
    OVERLONG_HOLDER_KILLED,
    OVERLONG_KILL_FAILED,
};

struct pool_observer {
    /* Also when a job's command has named itself. */
    void (*member_joined)(struct member *member);
    /* From an earlier daemon. Its pool's segment is not open yet. */
    void (*member_adopted)(struct member *member);
    /* It is about to be freed: it has ended, its pool is being destroyed, or the daemon stops. */
    void (*member_forgotten)(struct member *member);
    /* It has closed the pool or died, and what it held has been reclaimed. */
    void (*member_ended)(struct member *member);
    void (*thread_died)(struct member *member, uint32_t tid, const struct held_slots *held,
                        enum sb_detector detector);
    /* These two come before the cell is vacated, or the slot is reclaimed. */
    void (*waiter_died)(struct member *member, uint32_t cell, struct sb_cell_owner who);
    void (*reclaiming_slot)(struct member *holder, uint32_t index);
    void (*lease_is_overlong)(struct member *holder, uint32_t index, int64_t held_ns,
                              enum overlong_action action);
};

/* Every function must be set before the first pool is adopted or created. */
extern struct pool_observer pool_observer;

#endif
