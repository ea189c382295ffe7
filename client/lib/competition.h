/* What a job that holds a varying number of slots needs to know, to share them with others. */
#ifndef SB_LIB_COMPETITION_H
#define SB_LIB_COMPETITION_H

#include <stdbool.h>
#include <stdint.h>

#include "client/lib/slotbag.h"

struct sb_competition {
    bool exists; /* another member waits, and could use a slot that this one gave up */
    /*
     * How many more slots this member holds than the waiter that holds fewest. With fair=users, a
     * waiter of another user is compared by what the two users hold.
     */
    int lead;
    /* None exists, but a returned slot would be set aside for a request that cannot be met yet. */
    bool returns_would_idle;
};

/*
 * `fixed_slots` are those that this member keeps until it ends. The answer is a guess, since the
 * pool changes while it is read. It makes no system call.
 */
struct sb_competition sb_competition(struct slotbag *pool, uint32_t fixed_slots);

/* Whether the daemon wants this slot back: the pool is paused or smaller, or the slot drained. */
bool sb_lease_is_recalled(struct slotbag *pool, const struct slotbag_lease *lease);

/* Says whether this member holds a slot that it is not using, and would give to a waiter. */
void sb_set_has_spare(struct slotbag *pool, bool has_spare);
bool sb_pool_has_spare(struct slotbag *pool);

#endif
