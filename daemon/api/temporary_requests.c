#include "daemon/api/temporary_requests.h"

#include "common/cleanup.h"
#include "daemon/pool/temporary.h"

int temporary_check_request(struct request *request)
{
    struct pool *pool = pool_find(request->head.name);
    if (!pool || !pool_is_temporary(pool) || !peer_may(&request->peer, pool, MAY_USE))
        return 0;
    bool would_create =
        request->packed_length && peer_check_manager(&request->peer, &(struct sb_error){""}) == 0;
    int rc = temporary_before_entry(pool, &request->head, would_create, &request->reply.message);
    request->reply.membership.is_temporary = rc == SB_TRY_AGAIN;
    if (rc == 0)
        request->reply.message = (struct sb_error){""};
    return rc;
}

int temporary_keep_for_creator(struct request *request, struct pool *pool, int *hold)
{
    if (request->head.op != SB_OP_CREATE || !pool || !pool_is_temporary(pool) ||
        !pool_is_open(pool) || !peer_owns_daemon(&request->peer))
        return 0;
    if (request->head.flags & SB_REQUEST_FOR_OTHERS)
        return temporary_await_member(pool, &request->reply.message);
    int fd = temporary_hold(pool, HOLD_OF_CREATOR, &request->reply.message);
    if (fd >= 0)
        *hold = fd;
    return fd < 0 ? fd : 0;
}

int serve_hold(struct request *request)
{
    struct pool *pool = request->pool;
    int rc = request_require_open(request, pool);
    if (rc < 0)
        return rc;
    SB_AUTO_CLOSE int hold = temporary_hold(pool, HOLD_OF_USER, &request->reply.message);
    return hold < 0 ? hold : request_answer_with(request, (int[]){-1, hold, -1, -1});
}
