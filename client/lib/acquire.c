#include "client/lib/acquire.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>

#include "client/lib/arguments.h"
#include "client/lib/autostart.h"
#include "client/lib/bias.h"
#include "client/lib/connections.h"
#include "client/lib/deadline.h"
#include "client/lib/ending.h"
#include "client/lib/fork_guard.h"
#include "client/lib/lines.h"
#include "client/lib/membership.h"
#include "client/lib/planned.h"
#include "client/lib/turns.h"
#include "common/clock.h"
#include "common/text.h"
#include "shm/bag_ops.h"
#include "shm/barrier.h"
#include "shm/hint.h"
#include "shm/plan.h"
#include "shm/queue.h"

#define MAX_SCANS 16 /* a pool that changes under this many scans in a row is full and busy */
#define LONG_YIELD_NS SB_MS
#define LONG_YIELD_BACKOFF 50 /* times as long as such a yield took */
#define ASK_DAEMON_MS 20      /* less than a recheck, since the caller may be in line */
#define LONG_WAIT_MS 1000
#define START_AGAIN_NS SB_SECOND
#define SPIN_NS (20 * SB_US) /* about what a sleep and a wake-up cost */
#define SHORT_WAIT_NS (200 * SB_US)
#define MAX_YIELDS 12
#define MAX_FAILED_SPINS 4 /* after this many failures in a row, only every 16th wait spins */

/*
 * A daemon that starts without this segment cannot reclaim in it, nor close it. So each new daemon,
 * which a new socket shows, is asked once whether it has the pool.
 */
static bool segment_is_lost(struct slotbag *pool)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/" SB_SOCKET_FILE, handle->run_dir.path);
    struct stat socket;
    if (stat(path, &socket) < 0)
        return false;
    int64_t made_ns = socket.st_mtim.tv_sec * SB_SECOND + socket.st_mtim.tv_nsec;
    if (made_ns == pool->asked_socket_ns)
        return false;
    struct sb_call call = sb_member_call(pool, SB_OP_NOTIFY);
    call.timeout_ms = ASK_DAEMON_MS;
    call.never_start = true;
    int rc = sb_call(&call, &(struct sb_answer){0}, &(struct sb_error){""});
    if (rc == 0)
        pool->asked_socket_ns = made_ns;
    return rc == -ESHUTDOWN;
}

/*
 * The periodic work of a borrower that finds no slot. Only a daemon reclaims, so one is started if
 * there is none. A borrower that never waits long enough to recheck sets `recheck`, and does the
 * waiters' recheck here.
 */
static void maintain_pool(struct slotbag *pool, bool recheck)
{
    struct sb_handle *handle = sb_handle_of(pool);
    int64_t now = sb_now_ns();
    if (now < atomic_load(&pool->next_maintenance_ns) || pthread_mutex_trylock(&pool->mutex) != 0)
        return;
    SB_NO_CANCEL;
    atomic_store(&pool->next_maintenance_ns, now + SB_RECHECK_NS);
    if (recheck)
        sb_scan_for_waiters(&handle->bag, &pool->unanswered);
    sb_connections_drop_ended(pool);
    if (now >= pool->next_loss_check_ns) {
        bool is_first = !pool->next_loss_check_ns; /* a short wait asks nothing */
        pool->next_loss_check_ns = now + SB_SECOND;
        if (!is_first && segment_is_lost(pool))
            sb_bag_close(&handle->bag);
    }
    if (now >= pool->next_start_ns && sb_may_start_daemon(&handle->run_dir) &&
        !sb_daemon_is_running(&handle->run_dir) && access(handle->run_dir.path, F_OK) == 0) {
        struct sb_error ignored;
        sb_start_daemon(&handle->run_dir, 0, &ignored);
        pool->next_start_ns = now + START_AGAIN_NS;
    }
    pthread_mutex_unlock(&pool->mutex);
}

/* One that is not for us to start. The answer is kept, since a caller may be polling. */
static bool lacks_daemon(struct slotbag *pool)
{
    const struct sb_run_dir *run_dir = &sb_handle_of(pool)->run_dir;
    int64_t now = sb_now_ns();
    if (now >= atomic_load(&pool->next_daemon_check_ns)) {
        SB_NO_CANCEL;
        atomic_store(&pool->next_daemon_check_ns, now + SB_RECHECK_NS);
        atomic_store(&pool->lacks_daemon,
                     !sb_may_start_daemon(run_dir) && !sb_daemon_is_running(run_dir));
    }
    return atomic_load(&pool->lacks_daemon);
}

/* Claims all that the scan found, or none: -EAGAIN if another got there first. */
static int claim_all(struct slotbag *pool, struct sb_scanner *scanner, int timeout_ms,
                     struct slotbag_lease leases[])
{
    if (scanner->is_planned)
        return sb_claim_by_plan(pool, scanner, timeout_ms, leases);
    uint32_t claimed = 0;
    int rc = 0;
    while (rc == 0 && claimed < scanner->need) {
        struct sb_grant grant;
        rc = sb_claim_next(scanner, &grant)
                 ? sb_accept_grant(pool, grant, timeout_ms, &leases[claimed])
                 : -EAGAIN;
        claimed += rc == 0;
    }
    for (uint32_t i = 0; rc < 0 && i < claimed; i++)
        sb_put_back(pool, sb_grant_of(&leases[i]));
    return rc;
}

/* (W): the daemon says that it can help and then reads the line; we have armed, and read that. */
static void ask_for_more(struct slotbag *pool)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    if (atomic_load(&sb_header(&handle->bag)->on_demand))
        sb_notify(&handle->run_dir, &handle->join);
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
static int try_now(struct slotbag *pool, struct sb_scanner *scanner, struct slotbag_lease leases[])
{
    for (int scans = 0; scans < MAX_SCANS;) {
        uint64_t last_sum = scanner->sum;
        int rc = sb_scan(scanner, NULL);
        if (rc == 0) {
            rc = claim_all(pool, scanner, 0, leases);
            if (rc != -EAGAIN)
                return rc;
        } else if (rc != -EAGAIN || (scans++ && scanner->sum == last_sum)) {
            return rc;
        }
    }
    return -EAGAIN;
}

/*
 * Looking for the daemon is a third of a recheck. A job in a long sleep need not, if a daemon has
 * swept meanwhile: it is then at most two such sleeps late, which those ahead of it allow.
 */
static bool needs_maintenance(struct sb_wait *wait)
{
    uint32_t before = wait->sweeps;
    wait->sweeps = atomic_load(&sb_header(wait->scanner.bag)->sweeps);
    return !wait->is_job || !wait->slept_long || wait->sweeps == before;
}

int sb_try_in_line(struct slotbag *pool, struct sb_wait *wait, struct slotbag_lease leases[])
{
    int rc = 0;
    /* A scan that ends early has not flagged every slot, so a lost claim must scan again. */
    while ((rc = sb_wait_scan(wait)) == 0 && leases &&
           (rc = claim_all(pool, &wait->scanner, ms_left(wait), leases)) == -EAGAIN) {
    }
    if (rc != -EAGAIN)
        return rc;
    if (wait->scanner.queue == SB_NONE && (!wait->has_asked || wait->rechecked))
        ask_for_more(pool);
    wait->has_asked = true;
    if (wait->rechecked && needs_maintenance(wait))
        maintain_pool(pool, false);
    return rc;
}

static int wait_in_line(struct slotbag *pool, struct sb_wait *wait, struct slotbag_lease leases[],
                        const struct sb_interrupt *interrupt)
{
    bool interruptible = sb_handle_of(pool)->flags & SLOTBAG_INTERRUPTIBLE;
    int rc = 0;
    while ((rc = sb_try_in_line(pool, wait, leases)) == -EAGAIN) {
        if (wait->rechecked && interrupt && interrupt->is_requested(interrupt->context))
            return -EINTR;
        if (sb_wait_sleep(wait) == -EINTR &&
            (interruptible || (interrupt && interrupt->is_requested(interrupt->context))))
            return -EINTR;
    }
    return rc;
}

static void leave_cancelled(void *wait)
{
    sb_wait_leave(wait, -ECANCELED);
}

/* Not inlined: the cleanup handler's setjmp would cost the callers their registers. */
__attribute__((noinline)) static int wait_cancellably(struct slotbag *pool, struct sb_wait *wait,
                                                      struct slotbag_lease leases[],
                                                      const struct sb_interrupt *interrupt)
{
    int rc = 0;
    pthread_cleanup_push(leave_cancelled, wait);
    rc = wait_in_line(pool, wait, leases, interrupt);
    pthread_cleanup_pop(false);
    return rc;
}

/* Only after a long wait, since it takes a request and the daemon knows ages only roughly. */
static void name_holders(struct slotbag *pool)
{
    struct sb_call call = sb_member_call(pool, SB_OP_DIAGNOSE);
    call.request.index = SB_TOPIC_HOLDERS;
    call.timeout_ms = ASK_DAEMON_MS;
    call.never_start = true;
    struct sb_answer answer;
    if (sb_call(&call, &answer, &(struct sb_error){""}) == 0 && *answer.reply.message.text)
        sb_fail(&sb_last_error, 0, "%s; %s", sb_last_error.text, answer.reply.message.text);
}

static int explain(struct slotbag *pool, const struct sb_scanner *scanner, int rc, int timeout_ms)
{
    const struct sb_handle *handle = sb_handle_of(pool);
    const char *name = handle->join.name;
    uint32_t n = scanner->need;
    uint32_t limit = atomic_load(&sb_header(&handle->bag)->slot_limit);
    switch (rc) {
    case -ESHUTDOWN:
        return sb_fail(&sb_last_error, rc, "pool '%s' was destroyed, or its shared memory was lost",
                       name);
    case -ERANGE:
        if (scanner->refusal.cause != SB_TOO_FEW_SLOTS)
            return sb_explain_refusal(pool, scanner);
        return sb_fail(&sb_last_error, -EINVAL,
                       "pool '%s' has only %u slot%s, so can never give %u", name, limit,
                       sb_plural(limit), n);
    case -EBUSY:
        return sb_fail(&sb_last_error, rc, "pool '%s' has %u waiters, which is the limit", name,
                       atomic_load(&sb_header(&handle->bag)->max_waiters));
    case -EAGAIN:
    case -EPIPE:
    case -ETIMEDOUT:
    case -EINTR:
    case -EHOSTDOWN:
        break;
    default:
        return rc; /* explained where it arose */
    }
    if (scanner->queue != SB_NONE)
        return sb_explain_line(pool, scanner->queue, rc, timeout_ms);
    char what[64];
    snprintf(what, sizeof(what),
             rc == -EINTR       ? "a signal ended the wait"
             : rc == -ETIMEDOUT ? "timed out after %d ms"
                                : "cannot lend now",
             timeout_ms);
    struct sb_usage usage = sb_count_usage(&handle->bag);
    char cause[SB_PROBLEM_SIZE];
    sb_bag_problem(&handle->bag, cause);
    /* What it last published may be long out of date. */
    if ((atomic_load(&sb_header(&handle->bag)->on_demand) || sb_is_in_cluster(&handle->bag)) &&
        lacks_daemon(pool))
        snprintf(cause, sizeof(cause),
                 "the daemon is not running, and only it can supply more slots");
    if (!sb_may_lend(pool))
        snprintf(cause, sizeof(cause), SB_PAST_DEADLINE_TEXT);
    struct sb_error restriction = sb_describe_restriction(scanner);
    if (!*restriction.text && !*cause && usage.waiting && usage.held + usage.queued + n <= limit)
        sb_fail(&restriction, 0, "; earlier waiters come first");
    return sb_fail(&sb_last_error, rc,
                   "pool '%s': %s (wanted %u; %u of %u slots held, %s%u waiting%s%s)%s%s", name,
                   what, n, usage.held, limit, sb_describe_queued(pool, usage.queued).text,
                   usage.waiting, restriction.text,
                   atomic_load(&sb_header(&handle->bag)->paused) ? "; the pool is paused" : "",
                   *cause ? ": " : "", cause);
}

int sb_fail_acquire(struct slotbag *pool, const struct sb_scanner *scanner, int rc, int timeout_ms)
{
    struct sb_header *header = sb_header(scanner->bag);
    bool found_none = rc == -EAGAIN || rc == -ETIMEDOUT;
    /* A borrower that does not wait may try again, so it too asks the daemon to make a slot. */
    uint32_t demand = scanner->pick ? atomic_load(&header->slot_limit) : scanner->need;
    if (found_none && timeout_ms == 0 && scanner->queue == SB_NONE &&
        atomic_load(&header->on_demand) && atomic_exchange(&header->unmet_demand, demand) == 0)
        ask_for_more(pool);
    if (found_none || rc == -EHOSTDOWN)
        maintain_pool(pool, true);
    int code = explain(pool, scanner, rc, timeout_ms);
    if (rc == -ETIMEDOUT && timeout_ms >= LONG_WAIT_MS && scanner->queue == SB_NONE)
        name_holders(pool);
    return code;
}

static bool may_claim(const struct sb_bag *bag, uint32_t queue)
{
    uint64_t word = 0;
    return queue == SB_NONE ? sb_hint_find(bag, &word) != SB_NONE : sb_queue_backlog(bag, queue);
}

/* A yield lets a peer on this processor fill or drain the pool, but a busy stranger may keep it. */
static bool yield_for(struct slotbag *pool, uint32_t queue)
{
    int64_t began_ns = sb_now_ns();
    if (began_ns < atomic_load_explicit(&pool->next_yield_ns, memory_order_relaxed))
        return false;
    sched_yield();
    int64_t took_ns = sb_now_ns() - began_ns;
    if (took_ns > LONG_YIELD_NS)
        atomic_store_explicit(&pool->next_yield_ns, began_ns + took_ns * LONG_YIELD_BACKOFF,
                              memory_order_relaxed);
    return may_claim(&sb_handle_of(pool)->bag, queue);
}

/* Where waits are short, the holders are often only waiting for a processor. */
static bool yield_to_holders(struct slotbag *pool)
{
    if (!atomic_load_explicit(&pool->waits_are_short, memory_order_relaxed) || sb_turn_length(pool))
        return false;
    for (int yields = 0; yields < MAX_YIELDS; yields++)
        if (yield_for(pool, SB_NONE))
            return true;
    return false;
}

/* It yields as it goes, since the stage that it waits for may be waiting for this processor. */
static bool spin(struct slotbag *pool, uint32_t queue)
{
    int64_t began_ns = sb_now_ns();
    for (int turns = 0; sb_now_ns() - began_ns < (turns < MAX_YIELDS ? SHORT_WAIT_NS : SPIN_NS);
         turns++, sb_pause())
        if (may_claim(&sb_handle_of(pool)->bag, queue) || yield_for(pool, queue))
            return true;
    return false;
}

/* Relaxed, here and above: guesses about the next wait, which threads may spoil for each other. */
bool sb_spin_for(struct slotbag *pool, uint32_t queue)
{
    const struct sb_bag *bag = &sb_handle_of(pool)->bag;
    if (!atomic_load(&sb_header(bag)->patience_ns) || sb_handle_of(pool)->flags & SLOTBAG_IN_ORDER)
        return false;
    if (!bag->queue_count)
        return yield_to_holders(pool);
    uint32_t failed = atomic_load_explicit(&pool->failed_spins, memory_order_relaxed);
    bool found =
        failed < MAX_FAILED_SPINS || failed % 16 == 0 ? spin(pool, queue) : yield_for(pool, queue);
    atomic_store_explicit(&pool->failed_spins, found ? 0 : failed + 1, memory_order_relaxed);
    return found;
}

int sb_check_borrow(struct slotbag *pool, size_t n, int timeout_ms)
{
    if (sb_check_timeout(timeout_ms) < 0)
        return -EINVAL;
    if (n == 0 || n > SB_MAX_SLOTS)
        return sb_fail(&sb_last_error, -EINVAL, "no pool can give %zu slots", n);
    return sb_ensure_joined(pool, timeout_ms);
}

int sb_check_queue(struct slotbag *pool, int queue)
{
    return sb_has_queue(&sb_handle_of(pool)->bag, (uint32_t)(queue & ~SB_AWAIT_ALL))
               ? 0
               : sb_no_such_queue(pool, queue);
}

struct sb_scanner sb_scanner_for(struct slotbag *pool, uint32_t n, uint32_t queue)
{
    if (queue == SB_NONE)
        sb_bias_give_up(pool);
    return (struct sb_scanner){.bag = &sb_handle_of(pool)->bag,
                               .member = pool->member,
                               .cell = SB_NONE,
                               .need = n,
                               .queue = queue == SB_NONE ? queue : queue & ~(uint32_t)SB_AWAIT_ALL,
                               .thread = queue & SB_AWAIT_ALL ? 0 : sb_thread_number(),
                               .pick = queue == SB_NONE ? sb_handle_of(pool)->pick : NULL};
}

int sb_join_line(struct slotbag *pool, struct sb_wait *wait, int timeout_ms, pid_t thread)
{
    struct sb_cell_owner self = {pool->member, pool->incarnation, (uint32_t)thread};
    wait->pool_name = sb_handle_of(pool)->join.name;
    /* Those ahead of a nested job may be waiting for the job that encloses it. */
    wait->goes_first = sb_handle_of(pool)->first_join.held_by_enclosing_jobs;
    int rc = sb_wait_enter(wait, self, timeout_ms, sb_handle_of(pool)->flags & SLOTBAG_IN_ORDER);
    struct sb_scanner *scanner = &wait->scanner;
    if (rc == 0 && scanner->pick && !sb_cell_set_pick(scanner->bag, scanner->cell, scanner->pick))
        sb_wait_leave(wait, rc = -ENOSPC);
    if (rc != -ENOSPC)
        return rc;
    return sb_fail(&sb_last_error, rc, "pool '%s': its file system has no room for a waiter",
                   wait->pool_name);
}

static int wait_for(struct slotbag *pool, struct sb_scanner *scanner, int timeout_ms,
                    struct slotbag_lease leases[], const struct sb_interrupt *interrupt)
{
    bool is_single = scanner->need == 1 && scanner->queue == SB_NONE;
    struct sb_wait wait = {.scanner = *scanner};
    if (is_single)
        sb_turn_prepare_wait(pool, &wait);
    int rc = sb_join_line(pool, &wait, timeout_ms, gettid());
    if (rc < 0)
        return rc;
    rc = wait_cancellably(pool, &wait, leases, interrupt);
    sb_wait_leave(&wait, rc);
    scanner->refusal = wait.scanner.refusal;
    if (!is_single)
        return rc;
    int64_t waited_ns = sb_now_ns() - wait.began_ns;
    atomic_store_explicit(&pool->waits_are_short, waited_ns < SHORT_WAIT_NS, memory_order_relaxed);
    if (rc == 0)
        sb_turn_begin(pool, waited_ns);
    return rc;
}

int sb_acquire(struct slotbag *pool, uint32_t n, uint32_t queue, int timeout_ms,
               struct slotbag_lease leases[], const struct sb_interrupt *interrupt)
{
    return sb_acquire_as(pool, sb_scanner_for(pool, n, queue), timeout_ms, leases, interrupt);
}

int sb_acquire_as(struct slotbag *pool, struct sb_scanner scanner, int timeout_ms,
                  struct slotbag_lease leases[], const struct sb_interrupt *interrupt)
{
    uint32_t queue = scanner.queue;
    bool receiving = queue != SB_NONE;
    bool has_searched =
        scanner.need == 1 && !receiving && !scanner.pick && !sb_has_planned_rules(scanner.bag);
    int rc = timeout_ms == 0 || !has_searched ? try_now(pool, &scanner, leases) : -EAGAIN;
    if (rc == -EAGAIN && timeout_ms != 0 && receiving && sb_spin_for(pool, queue))
        rc = try_now(pool, &scanner, leases);
    if (rc == -EAGAIN && timeout_ms != 0)
        rc = wait_for(pool, &scanner, timeout_ms, leases, interrupt);
    return rc == 0 ? 0 : sb_fail_acquire(pool, &scanner, rc, timeout_ms);
}
