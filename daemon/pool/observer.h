/* The one way in which pools report upward. daemon/api/events.c listens. */
#ifndef SB_POOL_OBSERVER_H
#define SB_POOL_OBSERVER_H

#include "daemon/pool/member.h"
#include "shm/cell.h"

enum overlong_action {
    OVERLONG_REPORTED,
    OVERLONG_REVOKED,
    OVERLONG_HOLDER_KILLED,
    OVERLONG_KILL_FAILED,
};

struct pool_observer {
    /* Also when a job's command has named itself. */
    void (*member_joined)(struct member *member);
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
