#include "daemon/pool/join.h"

#include <errno.h>

#include "daemon/pool/observer.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/sweep.h"

int pool_join(struct pool *pool, const struct peer *peer, const struct sb_control_request *request,
              struct member **joined, struct sb_error *error)
{
    int rc = pool_take_guard(pool, error);
    if (rc < 0)
        return rc;
    if (pool->members.count == SB_MAX_MEMBERS)
        reclaim_pending(pool);
    if (pool->members.count == SB_MAX_MEMBERS)
        return sb_fail(error, -EUSERS, "pool '%s' has %u members, which is the limit", pool->name,
                       SB_MAX_MEMBERS);
    sweep_soon();
    int lock = member_admit(&pool->members, peer, request, joined, error);
    if (lock >= 0)
        pool_observer.member_joined(*joined);
    return lock;
}

int pool_attach_command(struct member *job, const struct peer *peer, struct sb_error *error)
{
    if (job->command.process)
        return 0;
    int rc = member_attach_command(job, peer, error);
    if (rc == 0)
        pool_observer.member_joined(job);
    return rc;
}
