#include "client/lib/deadline.h"

#include <signal.h>

#include "client/lib/connections.h"
#include "client/lib/fork_guard.h"

/* `slotbag run` watches for itself, since it has a whole tree to end. */
static bool is_job(struct slotbag *pool)
{
    return sb_handle_of(pool)->lock_fd >= 0;
}

/* A namespace's init is spared its own signals. */
static void end_process(void)
{
    kill(getpid(), SIGKILL);
    _exit(128 + SIGKILL);
}

/* Idle ones too: the server counts them, and another member that has one may be stopped. */
static void cut_connections(struct sb_deadline_watch *watch)
{
    sb_connections_cut(
        sb_handle_of((struct slotbag *)((char *)watch - offsetof(struct slotbag, watch))));
}

static void keep_deadline(struct slotbag *pool)
{
    pool->keeps_deadline = true;
    atomic_store(&pool->unchecked_limit, 0);
    /* Last: the daemon may then let the words take the fast paths again. */
    atomic_fetch_or(&sb_handle_of(pool)->bag.segment->member_flags[pool->member],
                    SB_MEMBER_KEEPS_DEADLINE);
}

void sb_deadline_join(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    if (!sb_is_in_cluster(&handle->bag))
        return;
    sb_deadline_find_clock(
        &handle->bag); /* if this fails, so does the first borrow that needs it */
    if (is_job(pool) || sb_has_deadline(&handle->bag))
        keep_deadline(pool);
}

static int watch(struct slotbag *pool)
{
    struct sb_handle *handle = sb_handle_of(pool);
    struct sb_deadline_watch *own = &pool->watch;
    own->bag = &handle->bag;
    own->run_dir = &handle->run_dir;
    own->member = pool->member;
    own->incarnation = pool->incarnation;
    own->end_leases = end_process;
    own->end_slots = handle->traits->has_connections ? cut_connections : NULL;
    /* Another of its threads may still be on its way through a fast path that checks nothing. */
    own->is_lasting |= !pool->keeps_deadline;
    return sb_deadline_watch(own, handle->join.name);
}

int sb_deadline_check(struct slotbag *pool)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (is_job(pool))
        return sb_deadline_has_passed(bag, SB_STOP_LENDING) ? SB_PAST_DEADLINE : 0;
    sb_fork_guard_lock();
    int rc = watch(pool);
    if (rc == 0 && !pool->keeps_deadline)
        keep_deadline(pool);
    int64_t tick = sb_tick(); /* first, so that the time is no earlier than the tick's start */
    int64_t now = sb_deadline_now_ns(bag);
    int64_t until_ns = sb_deadline_due_ns(bag, SB_STOP_LENDING);
    atomic_store(&pool->watch.checked_tick,
                 rc == 0 && now + SB_LONGEST_TICK_NS < until_ns ? tick : 0);
    sb_fork_guard_unlock();
    return rc == 0 && now >= until_ns ? SB_PAST_DEADLINE : rc;
}

int sb_fail_past_deadline(struct slotbag *pool, int code)
{
    return sb_fail(&sb_last_error, code, "pool '%s': " SB_PAST_DEADLINE_TEXT,
                   sb_handle_of(pool)->join.name);
}
