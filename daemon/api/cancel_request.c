#include "daemon/api/cancel_request.h"

#include "daemon/os/user_names.h"
#include "daemon/pool/cancel.h"

static int check_job(struct request *request, const struct member *job, pid_t pid)
{
    const struct pool *pool = request->pool;
    uid_t asker = request->peer.uid;
    if (!job)
        return REFUSE(request, -ESRCH,
                      "pool '%s' has no job with pid %d; `slotbag status %s` lists its jobs",
                      pool->name, pid, pool->name);
    if (!member_is_job(job))
        return REFUSE(request, -EINVAL,
                      "%s is not a job of `slotbag run`, but has pool '%s' open itself; what it "
                      "holds comes back when you kill it",
                      member_name(job).text, pool->name);
    if (asker != job->entry.uid && asker != pool->record.uid && !peer_owns_daemon(&request->peer))
        return REFUSE(request, -EACCES,
                      "the job with pid %d is user %s's; only that user, root and the owner of "
                      "pool '%s' (%s) may cancel it",
                      pid, user_text(job->entry.uid).text, pool->name,
                      user_text(pool->record.uid).text);
    return 0;
}

int serve_cancel(struct request *request)
{
    const struct sb_control_request *head = &request->head;
    struct sb_control_reply *reply = &request->reply;
    struct pool *pool = request->pool;
    if (head->flags & SB_REQUEST_ONLY_ASK) {
        const struct member *job = member_find(&pool->members, head->member, head->incarnation);
        reply->still_held = job && job->reclaim.done != RECLAIM_SLOTS;
        return 0;
    }
    if (!peer_shares_pid_namespace(&request->peer))
        return REFUSE(request, -EACCES,
                      "a job can be cancelled only from the daemon's own PID namespace; in a "
                      "container, send SIGTERM to its `slotbag run`");
    if (peer_await_name(&request->peer, &reply->message) < 0)
        return SB_TRY_AGAIN;
    pid_t pid = (pid_t)head->index;
    struct member *job = pid > 0 ? cancel_find_member(pool, pid) : NULL;
    int rc = check_job(request, job, pid);
    if (rc == 0)
        rc = cancel_job(job, request->peer.uid, head->generation, &reply->message);
    if (rc < 0)
        return rc;
    reply->was_signalled = (uint32_t)rc;
    reply->still_held = true;
    reply->cancelled = cancel_processes_of(job);
    reply->membership.member = job->index;
    reply->membership.incarnation = job->entry.incarnation;
    return 0;
}
