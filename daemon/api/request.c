#include "daemon/api/request.h"

#include <errno.h>
#include <linux/sockios.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/os/user_names.h"
#include "daemon/pool/cluster.h"
#include "daemon/pool/supervise.h"
#include "daemon/pool/sweep.h"

#define SHARE_OF_ONE_CLIENT 8 /* it may fill an eighth of the table */
#define CHECK_AGAIN_NS (50 * SB_MS)

static struct peer unread[MAX_CONNECTIONS];

static void forget_what_was_read(struct timer *timer)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < connection_counts.unread; i++) {
        int queued = 0;
        if (ioctl(unread[i].socket, SIOCOUTQ, &queued) == 0 && queued > 0)
            unread[kept++] = unread[i];
        else
            close(unread[i].socket);
    }
    connection_counts.unread = kept;
    if (kept)
        timer_start(timer, SB_SECOND);
}

static struct timer checking = {.on_time = forget_what_was_read};

/* The owner's processes count apart, since they are most of a user's daemon's clients. */
static bool is_same_client(const struct peer *a, const struct peer *b)
{
    return a->uid == b->uid && (!peer_owns_daemon(a) || a->pid == b->pid);
}

bool answers_are_unread(const struct peer *peer)
{
    forget_what_was_read(&checking);
    uint32_t own = 0;
    for (uint32_t i = 0; i < connection_counts.unread; i++)
        own += is_same_client(&unread[i], peer);
    return own > descriptors_connection_limit() / SHARE_OF_ONE_CLIENT ||
           (connection_counts.unread == descriptors_connection_limit() && !peer_owns_daemon(peer));
}

/* Takes over the peer's socket. fds may be NULL. */
static void send_reply(const struct peer *peer, struct sb_control_reply *reply,
                       const int fds[SB_MAX_FDS])
{
    reply->protocol = SB_PROTOCOL;
    int rc = sb_send_reply(peer->socket, reply, fds);
    if (rc == -ETOOMANYREFS) {
        reply->status = sb_fail(&reply->message, -EMFILE,
                                "the daemon's user has sent too many descriptors that nobody has "
                                "received; raise the daemon's `ulimit -n`");
        log_seldom("cannot answer pid %d: %s", peer->pid, reply->message.text);
        sb_send_reply(peer->socket, reply, NULL);
    }
    if (rc < 0 || !fds || connection_counts.unread == descriptors_connection_limit()) {
        close(peer->socket);
        return;
    }
    unread[connection_counts.unread++] = *peer;
    timer_start(&checking, CHECK_AGAIN_NS);
}

/* An adapter's refresh is no operator's doing, and may come often. */
bool request_is_logged(const struct request *request)
{
    return request->operation && request->operation->verb &&
           !(request->head.flags & SB_REQUEST_ON_DEMAND);
}

int request_answer_with(struct request *request, const int fds[SB_MAX_FDS])
{
    if (request->reply.status == 0 && request_is_logged(request))
        log_line("pool %s: user %s (pid %d) asked to %s it", request->head.name,
                 user_text(request->peer.uid).text, request->peer.pid, request->operation->verb);
    send_reply(&request->peer, &request->reply, fds);
    pool_spec_free(&request->spec);
    free(request->command);
    free(request);
    return ANSWERED;
}

void request_finish(struct request *request, int rc)
{
    if (rc == ANSWERED)
        return;
    request->reply.status = rc;
    request_answer_with(request, NULL);
}

void request_report(void *context, int rc, const struct sb_error *error)
{
    struct request *request = context;
    if (rc < 0 || *error->text)
        request->reply.message = *error;
    request_finish(request, rc);
}

struct pool *request_find_pool(struct request *request, unsigned wanted, int *rc)
{
    const struct sb_control_request *head = &request->head;
    const struct peer *peer = &request->peer;
    struct pool *pool = pool_find(head->name);
    bool gone = !pool || (wanted == MAY_USE && pool_is_destroyed(pool)) ||
                (wanted == MAY_SEE && pool->state == POOL_DESTROYING);
    if (head->pool_id && (gone || pool->record.pool_id != head->pool_id))
        *rc = REFUSE(request, -ESHUTDOWN, "pool '%s' was destroyed", head->name);
    else if (gone || (wanted == MAY_SEE && !peer_may(peer, pool, MAY_SEE) &&
                      !peer_lacks_only_group(peer, pool)))
        *rc = -ENOENT; /* the client words it, the same as for a name that it cannot find */
    else if (wanted != MAY_MANAGE && !peer_may(peer, pool, wanted))
        *rc = peer_refuse(peer, pool, &request->reply.message);
    else if ((wanted == MAY_MANAGE && pool_is_busy(pool)) ||
             (wanted == MAY_USE && pool->state == POOL_MAKING))
        *rc = REFUSE(request, SB_TRY_AGAIN, "pool '%s' is still being made", head->name);
    else if (wanted != MAY_SEE && cluster_is_joining(pool))
        *rc = REFUSE(request, SB_TRY_AGAIN, "pool '%s' is joining its cluster", head->name);
    else
        return pool;
    return NULL;
}

const char *request_argument(const struct request *request, unsigned position)
{
    const char *end = request->packed + request->head.environment_length;
    for (const char *at = request->packed; memchr(at, '\0', (size_t)(end - at));
         at += strlen(at) + 1)
        if (position-- == 0)
            return at;
    return "";
}

int request_serve(struct request *request)
{
    int rc = 0;
    if (request->operation->pool_access)
        request->pool = request_find_pool(request, request->operation->pool_access, &rc);
    return rc < 0 ? rc : request->operation->serve(request);
}

int request_require_open(struct request *request, struct pool *pool)
{
    if (pool->cluster && pool->cluster->leaving != CLUSTER_STAYS &&
        (pool->destroy.completion.report || pool->cluster->state.state == CLUSTER_JOINED))
        return REFUSE(request, SB_TRY_AGAIN, "pool '%s': %s", pool->name, pool->trouble.text);
    if (pool->state == POOL_AWAITING_HOLDERS || pool->state == POOL_UNDESTROYED)
        return REFUSE(request, -EADDRINUSE, "pool '%s': %s", pool->name, pool->trouble.text);
    if (!pool_is_open(pool) || !pool->members.count) /* no periodic sweep has checked it lately */
        sweep(pool);
    if (pool_advance(pool))
        return 0;
    if (pool_is_busy(pool) || pool->state == POOL_CLEARING)
        return REFUSE(request, SB_TRY_AGAIN, "pool '%s' is still being made", pool->name);
    if (!pool->members.count)
        return REFUSE(request, pool_check_guard(pool, &pool->trouble) < 0 ? -EADDRINUSE : -EUCLEAN,
                      "pool '%s' is shut: %s", pool->name, pool->trouble.text);
    return REFUSE(request, -EUCLEAN,
                  "pool '%s' is shut: %s. It opens again when the %u process%s closed it",
                  pool->name, pool->trouble.text, pool->members.count,
                  pool->members.count == 1 ? " with it open has" : "es with it open have");
}
