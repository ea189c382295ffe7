/*
 * A borrower's side of host_timeout (shm/deadline.h).
 *
 * The clock that counts a suspend takes longer to read than a borrow and a return together. So it
 * is read once in each tick of the kernel, and the other borrows only see that the tick is the
 * same. They tell that by the coarse wall clock, whose value changes at each tick, at a resume and
 * when it is set. Its meaning does not matter, so neither do its steps.
 *
 * A member that keeps the deadline has an `unchecked_limit` of 0 and earns no bias, which sends its
 * borrows to a fast path of their own. Its returns are as in any pool.
 */
#ifndef SB_LIB_DEADLINE_H
#define SB_LIB_DEADLINE_H

#include <time.h>

#include "client/lib/handle.h"
#include "shm/deadline.h"

#define SB_PAST_DEADLINE (-ETIME) /* no caller of the library sees it */
#define SB_PAST_DEADLINE_TEXT                                                                      \
    "this host has not reached etcd in time for host_timeout, and lends nothing until it does"

static inline int64_t sb_tick(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    return now.tv_sec << 30 | now.tv_nsec;
}

/* Acquire: pairs with the store in sb_deadline_check(), and so with the join before that. */
static inline int64_t sb_checked_tick(struct slotbag *pool)
{
    return atomic_load_explicit(&pool->watch.checked_tick, memory_order_acquire);
}

static inline bool sb_is_checked_now(struct slotbag *pool)
{
    int64_t checked = sb_checked_tick(pool);
    return checked && checked == sb_tick();
}

/* Before a claim. */
static inline bool sb_may_lend(struct slotbag *pool)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    return !sb_has_deadline(bag) || sb_is_checked_now(pool) ||
           !sb_deadline_has_passed(bag, SB_STOP_LENDING);
}

int sb_deadline_check(struct slotbag *pool);

/* After a claim: SB_PAST_DEADLINE, another failure, or 0 once the lease is sure to end in time. */
static inline int sb_deadline_allow_lease(struct slotbag *pool)
{
    bool is_due = pool->keeps_deadline || sb_has_deadline(&sb_handle_of(pool)->bag);
    return is_due && !sb_is_checked_now(pool) ? sb_deadline_check(pool) : 0;
}

/* As a process joins, before its membership is published. */
void sb_deadline_join(struct slotbag *pool);

/* Sets the message, and gives the code back. */
int sb_fail_past_deadline(struct slotbag *pool, int code);

#endif
