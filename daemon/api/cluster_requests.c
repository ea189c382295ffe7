#include "daemon/api/cluster_requests.h"

#include <string.h>

#include "common/cleanup.h"
#include "daemon/api/compare.h"
#include "daemon/os/log.h"
#include "daemon/os/user_names.h"
#include "daemon/pool/cluster_change.h"
#include "daemon/pool/cluster_messages.h"
#include "daemon/pool/destroy.h"

struct join {
    struct request *request;
    struct pool *pool;
    struct sb_settings asked;
    void (*then)(void *request, int rc, const struct sb_error *error);
    bool names_pool; /* the error does */
};

bool cluster_is_unproven(const struct pool *pool)
{
    return pool->settings.text[SB_SET_CLUSTER] && !pool->settings.origin && pool_is_open(pool) &&
           (!pool->record.definition_revision || cluster_is_joining(pool));
}

static int check_definition(void *context, const struct pool *pool, struct sb_error *error)
{
    struct join *join = context;
    int rc = compare_with_cluster(pool, &join->asked, error);
    if (rc == 0)
        join->request->reply.message = *error;
    join->names_pool = rc < 0;
    return rc;
}

static void on_joined(void *context, int rc, const struct sb_error *why)
{
    SB_AUTO_FREE struct join *join = context;
    struct sb_error error = *why;
    if (rc < 0 && !join->names_pool)
        sb_fail(&error, rc, "pool '%s': cannot join its cluster: %s", join->pool->name, why->text);
    if (rc < 0 && rc != SB_TRY_AGAIN && !pool_is_destroyed(join->pool))
        pool_destroy(join->pool, true, (struct completion){pool_log_failure, NULL});
    sb_settings_free(&join->asked);
    join->then(join->request, rc, &error);
}

int join_cluster(struct request *request, struct pool *pool,
                 void (*then)(void *request, int rc, const struct sb_error *error))
{
    if (cluster_is_joining(pool))
        return REFUSE(request, SB_TRY_AGAIN, "pool '%s' is joining its cluster", pool->name);
    if (peer_check_manager(&request->peer, &request->reply.message) < 0)
        return REFUSE(request, -EACCES, "pool '%s' has yet to join its cluster", pool->name);
    struct join *join = malloc(sizeof(*join));
    if (!join)
        return REFUSE(request, -ENOMEM, "the daemon is out of memory");
    *join = (struct join){.request = request, .pool = pool, .then = then};
    int rc = sb_settings_inherit(&join->asked, &pool->settings, &request->reply.message);
    if (rc < 0) {
        sb_settings_free(&join->asked);
        free(join);
        return rc;
    }
    cluster_await_join(pool, (struct cluster_joiner){check_definition, {on_joined, join}});
    return ANSWERED;
}

int serve_forget_host(struct request *request)
{
    struct pool *pool = request->pool;
    const char *host = request_argument(request, 0);
    if (!pool->settings.text[SB_SET_CLUSTER])
        return REFUSE(request, -EINVAL, "pool '%s' is not in a cluster, so it has no other hosts",
                      pool->name);
    if (!*host || strlen(host) >= CLUSTER_HOST_NAME_SIZE)
        return REFUSE(request, -EINVAL, "a host's name has 1 to %u bytes",
                      CLUSTER_HOST_NAME_SIZE - 1);
    log_line("pool %s: user %s asks to forget the host %s", pool->name,
             user_text(request->peer.uid).text, host);
    cluster_forget_host(pool, host, (struct completion){request_report, request});
    return ANSWERED;
}
