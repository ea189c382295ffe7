/* A wait that an event loop can poll. While it is pending, the handle's sleeper waits for it. */
#include <sys/eventfd.h>
#include <sys/param.h>

#include "client/lib/fork_guard.h"
#include "client/lib/planned.h"
#include "client/lib/sleeper.h"
#include "client/lib/turns.h"
#include "common/clock.h"

/* Tasks end in the middle of their thread's turn, and the slot then idles until the next watch. */
#define WATCH_NS (50 * SB_US)

struct slotbag_request {
    struct slotbag *pool;
    /* Of the membership. A forked child has neither, though it may get its dead parent's key. */
    uint64_t key;
    uint32_t incarnation;
    struct sb_pending pending;
    struct sb_pick *pick; /* or NULL */
    bool has_ended;
    bool is_in_line;
    int ready; /* -1 if its owner is told by a call */
};

static void make_readable(void *request)
{
    eventfd_write(((struct slotbag_request *)request)->ready, 1);
}

static bool takes_turns(const struct sb_pending *pending)
{
    const struct sb_scanner *scanner = &pending->wait.scanner;
    return scanner->need == 1 && scanner->queue == SB_NONE && !pending->wait.is_job;
}

/* `wanted` has all but the scanner. Without an on_ready() in it, the request gets a descriptor. */
static int begin(struct slotbag *pool, size_t n, uint32_t queue, const struct sb_pending *wanted,
                 struct slotbag_request **request)
{
    int rc = sb_check_borrow(pool, n, 0);
    if (rc < 0)
        return rc;
    SB_NO_CANCEL;
    SB_AUTO_FREE struct sb_pick *pick = wanted->values ? malloc(sizeof(*pick)) : NULL;
    if (wanted->values && !pick)
        return sb_fail_errno(&sb_last_error, "cannot create the request's descriptor");
    if (pick && (rc = sb_pick_from(pool, wanted->values, pick)) < 0)
        return rc;
    SB_AUTO_FREE struct slotbag_request *made = malloc(sizeof(*made));
    bool has_fd = !wanted->on_ready;
    /* Readable at first, since nothing is known yet. */
    SB_AUTO_CLOSE int ready = made && has_fd ? eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
    if (!made || (has_fd && ready < 0))
        return sb_fail_errno(&sb_last_error, "cannot create the request's descriptor");
    *made = (struct slotbag_request){.pool = pool,
                                     .key = sb_key(pool),
                                     .incarnation = pool->incarnation,
                                     .pending = *wanted,
                                     .is_in_line = true};
    struct sb_wait *wait = &made->pending.wait;
    wait->scanner = sb_scanner_for(pool, (uint32_t)n, queue);
    if (pick)
        wait->scanner.pick = pick;
    if (has_fd) {
        made->pending.on_ready = make_readable;
        made->pending.context = made;
    }
    if (takes_turns(&made->pending))
        sb_turn_prepare_wait(pool, wait);
    int64_t watch_every_ns = MIN(wait->watch_every_ns, WATCH_NS);
    /* Only the sleeper is sure to scan again in time, and it does not get this one yet. */
    wait->watch_every_ns = has_fd ? 0 : watch_every_ns;
    rc = sb_sleeper_add(pool, &made->pending);
    if (rc < 0)
        return sb_fail_acquire(pool, &wait->scanner, rc, -1);
    if (has_fd) {
        sb_try_in_line(pool, wait, NULL); /* arms the cell, from when it gets its turn */
        wait->watch_every_ns = watch_every_ns;
    }
    made->ready = sb_take_fd(&ready);
    made->pick = pick;
    pick = NULL;
    *request = made;
    made = NULL;
    return 0;
}

static const struct sb_pending with_fd = {.timeout_ms = -1};

int sb_job_request(struct slotbag *pool, size_t n, int timeout_ms, void (*before_answer)(void),
                   struct slotbag_request **request)
{
    struct sb_pending job = {
        .wait.is_job = true, .timeout_ms = timeout_ms, .before_answer = before_answer};
    return begin(pool, n, SB_NONE, &job, request);
}

int sb_task_request(struct slotbag *pool, size_t n, int queue, void (*on_ready)(void *context),
                    void *context, struct slotbag_request **request)
{
    struct sb_pending task = {
        .timeout_ms = -1, .may_hold_back = true, .on_ready = on_ready, .context = context};
    return begin(pool, n, queue < 0 ? SB_NONE : (uint32_t)queue, &task, request);
}

int sb_task_request_values(struct slotbag *pool, const char *const values[], size_t n,
                           void (*on_ready)(void *context), void *context,
                           struct slotbag_request **request)
{
    struct sb_pending task = {.timeout_ms = -1,
                              .values = values,
                              .may_hold_back = true,
                              .on_ready = on_ready,
                              .context = context};
    return begin(pool, n, SB_NONE, &task, request);
}

SB_EXPORT int slotbag_request_borrow(struct slotbag *pool, size_t n,
                                     struct slotbag_request **request)
{
    if (!pool || !request)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_borrow: an argument is NULL");
    return begin(pool, n, SB_NONE, &with_fd, request);
}

SB_EXPORT int slotbag_request_values(struct slotbag *pool, const char *const values[], size_t n,
                                     struct slotbag_request **request)
{
    if (!pool || !values || !request)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_values: an argument is NULL");
    return begin(pool, n, SB_NONE, &(struct sb_pending){.timeout_ms = -1, .values = values},
                 request);
}

SB_EXPORT int slotbag_request_recv(struct slotbag *pool, int queue,
                                   struct slotbag_request **request)
{
    if (!pool || !request)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_recv: an argument is NULL");
    return sb_check_queue(pool, queue) < 0 ? -EINVAL
                                           : begin(pool, 1, (uint32_t)queue, &with_fd, request);
}

SB_EXPORT int slotbag_request_send(struct slotbag *pool, const int queues[], size_t count,
                                   struct slotbag_request **request)
{
    if (!pool || !queues || !request)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_send: an argument is NULL");
    int line = sb_line_for_room(pool, queues, count);
    return line < 0 ? line : begin(pool, 1, (uint32_t)line, &with_fd, request);
}

SB_EXPORT int slotbag_request_fd(const struct slotbag_request *request)
{
    return request ? request->ready : sb_fail(&sb_last_error, -EINVAL, "the request is NULL");
}

static bool is_for_room(const struct slotbag_request *request)
{
    uint32_t line = request->pending.wait.scanner.queue;
    return line != SB_NONE && line >= SB_ROOM;
}

static bool is_ours(const struct slotbag_request *request)
{
    struct slotbag *pool = request->pool;
    /* Acquire (J): pairs with the release in become_member(), which publishes the incarnation. */
    return request->key == atomic_load_explicit(&pool->key, memory_order_acquire) &&
           request->incarnation == pool->incarnation;
}

static int try_to_finish(struct slotbag_request *request, struct slotbag_lease leases[])
{
    struct sb_pending *pending = &request->pending;
    if (sb_sleeper_has(request->pool, pending))
        return -EAGAIN;
    if (request->ready >= 0)
        eventfd_read(request->ready, &(eventfd_t){0});
    int rc = pending->error ?: sb_try_in_line(request->pool, &pending->wait, leases);
    return rc == -EAGAIN ? sb_sleeper_hand_over(request->pool, pending) ?: rc : rc;
}

SB_EXPORT int slotbag_request_finish(struct slotbag_request *request, struct slotbag_lease leases[])
{
    if (!request || (!leases && !is_for_room(request)))
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_request_finish: an argument is NULL");
    if (!is_ours(request) || request->has_ended)
        return sb_fail(&sb_last_error, -ESTALE,
                       "this request has finished, or is from before a fork");
    SB_NO_CANCEL;
    int rc = try_to_finish(request, is_for_room(request) ? NULL : leases);
    if (rc == -EAGAIN)
        return sb_fail(&sb_last_error, rc, "the request is still waiting");
    request->has_ended = true;
    if (rc == 0 && is_for_room(request)) {
        sb_send_has_waited(request->pool);
        return 0; /* it stays in line, or the next sender would be woken to take its room */
    }
    struct sb_pending *pending = &request->pending;
    sb_sleeper_remove(request->pool, pending, rc);
    request->is_in_line = false;
    if (rc == 0 && takes_turns(pending))
        sb_turn_begin(request->pool, sb_now_ns() - pending->wait.began_ns);
    return rc < 0 ? sb_fail_acquire(request->pool, &pending->wait.scanner, rc, pending->timeout_ms)
                  : 0;
}

SB_EXPORT void slotbag_request_close(struct slotbag_request *request)
{
    if (!request)
        return;
    SB_NO_CANCEL;
    if (request->is_in_line && is_ours(request))
        sb_sleeper_remove(request->pool, &request->pending, request->has_ended ? 0 : -ECANCELED);
    sb_close(&request->ready);
    free(request->pick);
    free(request);
}
