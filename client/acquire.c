/* Borrowing when the hints found nothing, or several at once: look, claim, wait, or say why not. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "client/autostart.h"
#include "client/lease.h"
#include "shm/clock.h"
#include "shm/text.h"
#include "shm/wait.h"

#define MAX_LOOKS 16 /* a pool that changes under this many looks running is full and busy */
#define START_AGAIN_NS SB_SECOND

/*
 * For a borrower that goes without. Only a daemon reclaims, so one is started if there is none.
 * One that never waits long enough to recheck does it here, on the pool's behalf.
 */
static void check_up(struct slotbag *pool, bool recheck)
{
    struct sb_handle *handle = sb_handle_of(pool);
    int64_t now = sb_now_ns();
    if (now < atomic_load(&pool->next_checkup_ns) || pthread_mutex_trylock(&pool->mutex) != 0)
        return;
    int cancel_state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    atomic_store(&pool->next_checkup_ns, now + SB_RECHECK_NS);
    if (recheck)
        sb_patrol(&handle->bag, &pool->suspects);
    if (now >= pool->next_start_ns && !sb_daemon_is_running(&handle->place) &&
        sb_may_start_daemon(&handle->place) && access(handle->place.path, F_OK) == 0) {
        struct sb_error ignored;
        sb_start_daemon(&handle->place, 0, &ignored);
        pool->next_start_ns = now + START_AGAIN_NS;
    }
    pthread_mutex_unlock(&pool->mutex);
    pthread_setcancelstate(cancel_state, NULL);
}

/* All that the look found, or none: -EAGAIN if another got there first. */
static int claim_all(struct slotbag *pool, struct sb_seeker *seeker, int timeout_ms,
                     struct slotbag_lease leases[])
{
    uint32_t claimed = 0;
    int rc = 0;
    while (rc == 0 && claimed < seeker->need) {
        struct sb_grant grant;
        rc = sb_claim_next(seeker, &grant)
                 ? sb_accept_grant(pool, grant, timeout_ms, &leases[claimed])
                 : -EAGAIN;
        claimed += rc == 0;
    }
    for (uint32_t i = 0; rc < 0 && i < claimed; i++)
        sb_put_back(pool, (struct sb_grant){.word = leases[i].private_words[SB_LEASE_WORD],
                                            .news = (uint64_t)leases[i].flags << SB_NEWS_SHIFT,
                                            .index = leases[i].index});
    return rc;
}

/* (W): the daemon says that it can help and then reads the line; we have armed, and read that. */
static void ask_for_more(struct slotbag *pool)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (atomic_load(&sb_header(&handle->bag)->on_demand))
        sb_notify(&handle->place, &handle->join);
}

static int ms_left(const struct sb_wait *wait)
{
    if (wait->deadline_ns == SB_NEVER)
        return -1;
    int64_t left_ms = (wait->deadline_ns - sb_now_ns()) / SB_MS;
    return left_ms > 0 ? (int)left_ms : 1;
}

/*
 * One pass can miss a slot that was free all along, if never the same one. Two passes that read
 * the same words saw the pool as it really was at one moment.
 */
static int try_now(struct slotbag *pool, struct sb_seeker *seeker, struct slotbag_lease leases[])
{
    for (int looks = 0; looks < MAX_LOOKS;) {
        uint64_t last_sum = seeker->sum;
        int rc = sb_look(seeker, NULL);
        if (rc == 0) {
            rc = claim_all(pool, seeker, 0, leases);
            if (rc != -EAGAIN)
                return rc;
        } else if (rc != -EAGAIN || (looks++ && seeker->sum == last_sum)) {
            return rc;
        }
    }
    return -EAGAIN;
}

static int wait_in_line(struct slotbag *pool, struct sb_wait *wait, struct slotbag_lease leases[],
                        const struct sb_observer *observer)
{
    bool interruptible = sb_handle_of(pool)->flags & SLOTBAG_INTERRUPTIBLE;
    for (bool asked = false;;) {
        int rc = sb_wait_look(wait);
        if (rc == 0) {
            rc = claim_all(pool, &wait->seeker, ms_left(wait), leases);
            if (rc == -EAGAIN)
                continue; /* the look ended early, so sleeping now could miss a return */
        }
        if (rc != -EAGAIN)
            return rc;
        if (!asked || wait->rechecked)
            ask_for_more(pool);
        asked = true;
        if (wait->rechecked)
            check_up(pool, false);
        if (wait->rechecked && observer)
            observer->on_recheck(observer->context, sb_now_ns() - wait->began_ns);
        if (sb_wait_sleep(wait) == -EINTR && interruptible)
            return -EINTR;
    }
}

static void leave_cancelled(void *seeker)
{
    sb_leave(seeker, false);
}

/* Not inlined: the cleanup handler's setjmp would cost the callers their registers. */
__attribute__((noinline)) static int wait_cancellably(struct slotbag *pool, struct sb_wait *wait,
                                                      struct slotbag_lease leases[],
                                                      const struct sb_observer *observer)
{
    int rc = 0;
    pthread_cleanup_push(leave_cancelled, &wait->seeker);
    rc = wait_in_line(pool, wait, leases, observer);
    pthread_cleanup_pop(false);
    return rc;
}

static int explain(struct slotbag *pool, int rc, uint32_t n, int timeout_ms)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    const char *name = handle->join.name;
    uint32_t limit = atomic_load(&sb_header(&handle->bag)->slot_limit);
    switch (rc) {
    case -ESHUTDOWN:
        return sb_fail(&sb_last_error, rc, "pool '%s' was destroyed", name);
    case -ERANGE:
        return sb_fail(&sb_last_error, -EINVAL,
                       "pool '%s' has only %u slot%s, so can never give %u", name, limit,
                       sb_plural(limit), n);
    case -EBUSY:
        return sb_fail(&sb_last_error, rc, "pool '%s' has %u waiters, which is the limit", name,
                       atomic_load(&sb_header(&handle->bag)->max_waiters));
    case -ENOSPC:
        return sb_fail(&sb_last_error, rc, "pool '%s': its file system has no room for a waiter",
                       name);
    case -EAGAIN:
    case -ETIMEDOUT:
    case -EINTR:
    case -EHOSTDOWN:
        break;
    default:
        return rc; /* explained where it arose */
    }
    struct sb_census census = sb_take_census(&handle->bag);
    char what[64];
    snprintf(what, sizeof(what),
             rc == -EINTR       ? "a signal ended the wait"
             : rc == -ETIMEDOUT ? "timed out after %d ms"
                                : "cannot lend now",
             timeout_ms);
    char cause[SB_CAUSE_SIZE] = "";
    bool failing = sb_bag_cause(&handle->bag, cause);
    return sb_fail(&sb_last_error, rc,
                   "pool '%s': %s (wanted %u; %u of %u slots held, %u waiting%s)%s%s", name, what,
                   n, census.held, limit, census.waiting,
                   atomic_load(&sb_header(&handle->bag)->paused) ? "; the pool is paused" : "",
                   failing ? ": " : "", cause);
}

int sb_acquire(struct slotbag *pool, uint32_t n, int timeout_ms, struct slotbag_lease leases[],
               const struct sb_observer *observer)
{
    struct sb_handle *handle = sb_handle_of(pool);
    struct sb_wait wait = {
        .seeker = {.bag = &handle->bag, .member = pool->member, .cell = SB_NONE, .need = n}};
    int rc = timeout_ms == 0 || n > 1 ? try_now(pool, &wait.seeker, leases) : -EAGAIN;
    if (rc == -EAGAIN && timeout_ms != 0) {
        struct sb_occupant self = {pool->member, pool->incarnation, (uint32_t)gettid()};
        rc = sb_wait_enter(&wait, self, timeout_ms, handle->flags & SLOTBAG_IN_ORDER);
        if (rc == 0) {
            rc = wait_cancellably(pool, &wait, leases, observer);
            sb_leave(&wait.seeker, rc == 0);
        }
    }
    /* One that would not wait may be back, so it too starts a slot being made. */
    if (rc == -EAGAIN && atomic_load(&sb_header(&handle->bag)->on_demand) &&
        atomic_exchange(&sb_header(&handle->bag)->hunger, n) == 0)
        ask_for_more(pool);
    if (rc == -EAGAIN || rc == -ETIMEDOUT || rc == -EHOSTDOWN)
        check_up(pool, true);
    return rc < 0 ? explain(pool, rc, n, timeout_ms) : 0;
}
