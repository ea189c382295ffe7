#include "daemon/api/request.h"

#include <errno.h>
#include <stdlib.h>

#include "daemon/api/answer.h"
#include "daemon/pool/supervise.h"
#include "daemon/pool/sweep.h"

static void answer(struct request *request, int status, const int fds[SB_MAX_FDS])
{
    request->reply.status = status;
    answer_send(&request->peer, &request->reply, fds);
    pool_spec_free(&request->spec);
    free(request);
}

int request_answer_with(struct request *request, const int fds[SB_MAX_FDS])
{
    answer(request, 0, fds);
    return ANSWERED;
}

void request_finish(struct request *request, int rc)
{
    if (rc != ANSWERED)
        answer(request, rc, NULL);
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
    else if (gone || (wanted == MAY_SEE && !peer_may(peer, pool, MAY_SEE)))
        *rc = -ENOENT; /* the client words it, the same as for a name that it cannot find */
    else if (wanted != MAY_MANAGE && !peer_may(peer, pool, wanted))
        *rc = REFUSE(request, -EACCES, "uid %u may not use pool '%s'", peer->uid, head->name);
    else if ((wanted == MAY_MANAGE && pool_is_busy(pool)) ||
             (wanted == MAY_USE && pool->state == POOL_MAKING))
        *rc = REFUSE(request, SB_TRY_AGAIN, "pool '%s' is still being made", head->name);
    else
        return pool;
    return NULL;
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
    if (pool->state == POOL_AWAITING_HOLDERS || pool->state == POOL_UNDESTROYED)
        return REFUSE(request, -EADDRINUSE, "pool '%s': %s", pool->name, pool->trouble.text);
    if (!pool_is_open(pool))
        sweep(pool);
    if (pool_advance(pool))
        return 0;
    if (pool_is_busy(pool) || pool->state == POOL_CLEARING)
        return REFUSE(request, SB_TRY_AGAIN, "pool '%s' is still being made", pool->name);
    if (!pool->members.count)
        return REFUSE(request, pool_check_guard(pool, &pool->trouble) < 0 ? -EADDRINUSE : -EUCLEAN,
                      "pool '%s' is shut: %s", pool->name, pool->trouble.text);
    return REFUSE(request, -EUCLEAN,
                  "pool '%s' is shut: %s. It opens again when its %u old member%s gone", pool->name,
                  pool->trouble.text, pool->members.count,
                  pool->members.count == 1 ? " has" : "s have");
}
