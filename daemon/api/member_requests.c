#include "daemon/api/member_requests.h"

#include <stdio.h>

#include "common/cleanup.h"
#include "daemon/api/job_history.h"
#include "daemon/pool/expiry.h"
#include "daemon/pool/job.h"
#include "daemon/pool/member_user.h"
#include "daemon/pool/observer.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/sweep.h"
#include "daemon/pool/temporary.h"

static void tell_variable(struct request *request, const struct pool *pool)
{
    const char *env = pool->settings.text[SB_SET_ENV];
    snprintf(request->reply.membership.env, SB_NAME_SIZE, "%s", env ? env : "");
}

/* For an open pool. Gives the descriptor of the new member's lock. */
static int admit(struct pool *pool, struct request *request, struct member **joined)
{
    struct sb_error *error = &request->reply.message;
    int rc = pool_take_guard(pool, error);
    if (rc < 0)
        return rc;
    if (pool->members.count == SB_MAX_MEMBERS)
        reclaim_pending(pool);
    if (pool->members.count == SB_MAX_MEMBERS)
        return sb_fail(error, -EUSERS, "pool '%s' is open %u times, which is the limit", pool->name,
                       SB_MAX_MEMBERS);
    sweep_soon();
    int lock = member_admit(&pool->members, &request->peer, &request->head, request->command,
                            joined, error);
    expiry_put_off(pool);
    if (lock < 0)
        return lock;
    job_history_begin(*joined, request->command, request->head.command_length);
    pool_observer.member_joined(*joined);
    rc = member_publish_user(*joined, error);
    if (rc < 0)
        close(lock); /* so the sweep removes the member */
    return rc < 0 ? rc : lock;
}

int serve_join(struct request *request)
{
    int rc = 0;
    struct pool *pool = request_find_pool(request, MAY_USE, &rc);
    if (!pool || (rc = request_require_open(request, pool)) < 0 ||
        !request_find_pool(request, MAY_USE, &rc))
        return rc; /* found twice, since it may have been made anew in between */

    SB_AUTO_CLOSE int hold = -1;
    if (pool_is_temporary(pool) &&
        (hold = temporary_hold(pool, HOLD_OF_USER, &request->reply.message)) < 0)
        return hold;
    struct member *member = NULL;
    SB_AUTO_CLOSE int lock = admit(pool, request, &member);
    if (lock < 0)
        return lock;
    struct sb_membership *membership = &request->reply.membership;
    *membership = (struct sb_membership){.pool_id = pool->record.pool_id,
                                         .size = pool->settings.number[SB_SET_SIZE],
                                         .stride = pool->segment.stride,
                                         .member = member->index,
                                         .incarnation = member->entry.incarnation,
                                         .slot_count = pool->record.slot_count,
                                         .kind = pool->settings.kind,
                                         .queue_count = pool->segment.queue_count,
                                         .ring_size = pool->segment.ring_size,
                                         .is_temporary = hold >= 0,
                                         .data_offset = pool->segment.data_offset};
    if (member_is_job(member)) {
        membership->held_by_enclosing_jobs = job_enclosing_slots(member);
        tell_variable(request, pool);
    }
    /* If it never arrives the lock comes free, and the sweep removes the member. */
    return request_answer_with(request, (int[]){lock, hold >= 0 ? hold : pool->segment.fd,
                                                pool->segment.members_data_fd, pool->guard.socket});
}

int serve_reserved(struct request *request)
{
    struct pool *pool = request->pool;
    if (!pool_is_open(pool))
        return 0;
    sb_raise(&sb_header(pool_bag(pool))->reserved_slots,
             sb_min(request->head.index, pool_limit(pool)));
    if (!pool->capacity.is_reserving)
        capacity_free_evicted(&pool->capacity);
    return 0;
}

int serve_notify(struct request *request)
{
    const struct sb_control_request *head = &request->head;
    struct pool *pool = request->pool;
    struct member *member = member_find(&pool->members, head->member, head->incarnation);
    if (member && head->flags & SB_REQUEST_LEAVING) {
        member->has_closed = true;
        member_make_pending(member);
    } else if (!pool_is_open(pool)) {
        return REFUSE(request, -ESHUTDOWN, "pool '%s' is shut: %s", pool->name, pool->trouble.text);
    } else {
        capacity_notify(&pool->capacity);
    }
    return 0;
}

int serve_attach(struct request *request)
{
    const struct sb_control_request *head = &request->head;
    struct pool *pool = request->pool;
    struct member *member = member_find(&pool->members, head->member, head->incarnation);
    if (!member || !member_is_job(member) || member->entry.uid != request->peer.uid)
        return REFUSE(request, -ESTALE, "pool '%s' has no such job", pool->name);
    tell_variable(request, pool);
    if (member->command.process)
        return 0;
    int rc = member_attach_command(member, &request->peer, &request->reply.message);
    if (rc == 0)
        pool_observer.member_joined(member);
    return rc;
}

/* Whether the member that sent the request holds the slot that it names. */
static bool holds_slot(struct pool *pool, const struct sb_control_request *head)
{
    if (!pool_is_open(pool) || head->index >= pool->record.slot_count)
        return false;
    struct sb_word word = sb_read_word(pool_bag(pool), head->index);
    return word.state == SB_HELD && word.owner == head->member &&
           member_find(&pool->members, head->member, head->incarnation);
}

int serve_fetch(struct request *request)
{
    struct pool *pool = request->pool;
    int connection = pool->capacity.lifecycle && holds_slot(pool, &request->head)
                         ? lifecycle_connection(pool->capacity.lifecycle, request->head.index)
                         : -1;
    if (connection < 0)
        return REFUSE(request, -ESTALE, "pool '%s' no longer has a connection in that slot",
                      pool->name);
    return request_answer_with(request, (int[]){connection, -1, -1, -1});
}
