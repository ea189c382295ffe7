#include "daemon/pool/cluster.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/store/host.h"

#define ANSWER_NS (8 * SB_SECOND) /* less than a client waits */

/* They are told from the loop, since any of them may destroy the pool. */
static void fail_calls(struct cluster *cluster)
{
    struct cluster_call *call = NULL;
    LIST_FOREACH (call, &cluster->calls, link) {
        call->id = 0;
        timer_start(&call->timeout, 0);
    }
}

static void end_call(struct cluster_call *call, int rc, const struct sb_error *error)
{
    struct completion completion = call->completion;
    LIST_REMOVE(call, link);
    timer_stop(&call->timeout);
    free(call);
    completion.report(completion.context, rc, error);
}

static void release(struct pool *pool)
{
    struct cluster *cluster = pool->cluster;
    const struct sb_error gone = {"the daemon stopped, or the pool was destroyed"};
    if (cluster->link)
        cluster_link_close(cluster->link);
    while (!LIST_EMPTY(&cluster->calls))
        end_call(LIST_FIRST(&cluster->calls), SB_TRY_AGAIN, &gone);
    if (cluster->joiner.completion.report)
        cluster->joiner.completion.report(cluster->joiner.completion.context, SB_TRY_AGAIN, &gone);
    if (cluster->when_joined.report)
        cluster->when_joined.report(cluster->when_joined.context, SB_TRY_AGAIN, &gone);
    timer_stop(&cluster->join_timeout);
    claims_close(&cluster->claims);
    yield_free(&cluster->yield);
    definition_free(&cluster->unapplied);
    free(cluster->hosts);
    free(cluster);
    pool->cluster = NULL;
    pool->capacity.claims = NULL;
    pool->release_cluster = NULL;
}

int cluster_open(struct pool *pool, void (*on_change)(struct timer *), struct sb_error *error)
{
    struct cluster *cluster = calloc(1, sizeof(*cluster));
    if (!cluster)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    cluster->pool = pool;
    cluster->claims.timer.on_time = on_change;
    cluster->needs_update = true;
    sb_fail(&cluster->state.why, 0, "this host has yet to join the cluster");
    pool->cluster = cluster;
    pool->capacity.claims = &cluster->claims;
    pool->release_cluster = release;
    int rc = claims_open(&cluster->claims, pool->name, error);
    if (rc == 0)
        rc = claims_take_settings(&cluster->claims, &pool->settings, error);
    if (rc < 0)
        release(pool);
    return rc;
}

struct cluster_state cluster_state_of(const struct cluster *cluster)
{
    if (cluster->link && cluster_link_is_stopped(cluster->link))
        return (struct cluster_state){CLUSTER_UNREACHABLE,
                                      {"this host's slotbag-cluster has been stopped by a signal"}};
    if ((cluster->state.state == CLUSTER_JOINED || !cluster->link) && *cluster->unapplied_why.text)
        return (struct cluster_state){CLUSTER_REFUSED, cluster->unapplied_why};
    return cluster->state;
}

void cluster_set_state(struct cluster *cluster, const struct cluster_state *state)
{
    if (state->state == cluster->state.state && !strcmp(state->why.text, cluster->state.why.text))
        return;
    const char *name = cluster->pool->name;
    if (state->state != cluster->state.state && state->state == CLUSTER_JOINED)
        log_line("pool %s: is in its cluster as host %s", name, host_name());
    if (*state->why.text && state->state != cluster->state.state)
        log_line("pool %s: %s", name, state->why.text);
    else if (*state->why.text)
        log_seldom("pool %s: %s", name, state->why.text);
    cluster->state = *state;
    cluster_run_soon(cluster);
}

void cluster_set_trouble(struct cluster *cluster, const char *why)
{
    struct cluster_state state = {.state = CLUSTER_UNREACHABLE};
    sb_fail(&state.why, 0, "%s", why);
    cluster_set_state(cluster, &state);
}

struct definition cluster_definition_of(const struct pool *pool)
{
    return (struct definition){.revision = pool->record.definition_revision,
                               .identity = pool->record.cluster_identity,
                               .is_paused = pool->record.paused,
                               .drains = pool->record.drains,
                               .settings = pool->settings};
}

/* A host that cannot show that it is the one which had the id must not free that one's claims. */
static int identify(struct cluster *cluster, struct sb_error *error)
{
    struct pool *pool = cluster->pool;
    struct claims *claims = &cluster->claims;
    struct record record = pool->record;
    record.host_fingerprint = host_fingerprint();
    bool is_same = record.host_fingerprint == pool->record.host_fingerprint;
    if (!record.host_id || (!is_same && claims->file.fd < 0)) {
        if (record.host_id)
            log_line("pool %s: the pool was created on another machine, or under another name or "
                     "path, so it joins its cluster as a new host",
                     pool->name);
        record.host_id = host_new_id();
    }
    int rc =
        is_same && record.host_id == pool->record.host_id ? 0 : pool_save(pool, &record, error);
    if (rc < 0 || claims->file.fd >= 0)
        return rc;
    claims->file.instance = host_new_id();
    return claims_rewrite(claims, pool->name, error);
}

/* To be freed. NULL without memory. */
static struct cluster_claim *list_claims(const struct claims *claims)
{
    struct cluster_claim *list = calloc(claims->count + 1, sizeof(*list));
    for (uint32_t i = 0; list && i < claims->count; i++)
        list[i] = claims->list[i].stored;
    return list;
}

void cluster_send_kept_claims(struct cluster *cluster)
{
    SB_AUTO_FREE struct cluster_claim *list = list_claims(&cluster->claims);
    struct iovec part = {list, cluster->claims.count * sizeof(*list)};
    if (list)
        cluster_link_send(cluster->link, CLUSTER_KEEPS, &part, 1);
}

static int send_start(struct cluster *cluster, struct sb_error *error)
{
    const struct pool *pool = cluster->pool;
    const struct claims *claims = &cluster->claims;
    struct sb_settings own = {0}; /* owns nothing */
    for (enum sb_key key = 0; key < SB_KEY_COUNT; key++)
        own.text[key] = sb_is_cluster_setting(key) ? pool->settings.text[key] : NULL;
    SB_AUTO_FREE struct cluster_claim *list = list_claims(claims);
    if (!list)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    SB_AUTO_FREE char *settings = NULL;
    int length = sb_settings_pack(&own, &settings, error);
    struct definition definition = cluster_definition_of(pool);
    struct iovec packed = {0};
    int rc = length < 0 ? length : definition_pack(&definition, &packed, error);
    if (rc < 0)
        return rc;
    struct cluster_start start = {.protocol = CLUSTER_PROTOCOL,
                                  .claim_count = claims->count,
                                  .host_count = cluster->host_count,
                                  .settings_length = (uint32_t)length,
                                  .host_id = pool->record.host_id,
                                  .instance = claims->file.instance,
                                  .memory = claims->file.memory};
    memcpy(start.pool, pool->name, sizeof(start.pool));
    snprintf(start.host_name, sizeof(start.host_name), "%s", host_name());
    snprintf(start.user, sizeof(start.user), "%s", pool->settings.text[SB_SET_USER] ?: "");
    struct iovec parts[] = {{&start, sizeof(start)},
                            {list, claims->count * sizeof(*list)},
                            {cluster->hosts, cluster->host_count * sizeof(*cluster->hosts)},
                            {settings, (size_t)length},
                            packed};
    cluster_link_send(cluster->link, CLUSTER_START, parts, SB_LENGTH(parts));
    explicit_bzero(settings, (size_t)length);
    free(packed.iov_base);
    return 0;
}

int cluster_start_helper(struct cluster *cluster, struct cluster_listener listener,
                         struct sb_error *error)
{
    cluster->started_ns = sb_now_ns();
    cluster->gave_up = 0;
    cluster->demand.sent_sum = 0;
    int rc = identify(cluster, error);
    if (rc == 0)
        rc = cluster_link_open(cluster->pool->name, listener, &cluster->link, error);
    return rc < 0 ? rc : send_start(cluster, error);
}

void cluster_stop_helper(struct cluster *cluster, const char *why, int64_t delay_ns)
{
    if (cluster->link)
        cluster_link_close(cluster->link);
    cluster->link = NULL;
    cluster->restart_ns = sb_now_ns() + delay_ns;
    yield_free(&cluster->yield);
    cluster->yield.stands = true; /* with no parts, so that nothing goes on leaving */
    cluster_set_trouble(cluster, why);
    fail_calls(cluster);
    cluster_run_soon(cluster);
}

static void on_unanswered(struct timer *timer)
{
    struct cluster_call *call = CONTAINER_OF(timer, struct cluster_call, timeout);
    struct cluster_state state = cluster_state_of(call->cluster);
    struct sb_error error;
    sb_fail(&error, 0, "%s; the request may or may not have taken effect",
            *state.why.text ? state.why.text : "slotbag-cluster did not answer");
    cluster_run_soon(call->cluster);
    end_call(call, -EHOSTUNREACH, &error);
}

void cluster_ask(struct cluster *cluster, struct cluster_request request,
                 const struct definition *definition, struct completion completion)
{
    struct sb_error error = cluster->state.why;
    struct iovec parts[] = {{&request, sizeof(request)}, {NULL, 0}};
    int rc = !cluster->link ? -EHOSTUNREACH
             : definition   ? definition_pack(definition, &parts[1], &error)
                            : 0;
    SB_AUTO_FREE void *packed = parts[1].iov_base;
    struct cluster_call *call = rc == 0 ? malloc(sizeof(*call)) : NULL;
    if (!call) {
        rc = rc < 0 ? rc : sb_fail(&error, -ENOMEM, "the daemon is out of memory");
        completion.report(completion.context, rc, &error);
        return;
    }
    request.id = ++cluster->last_call;
    *call = (struct cluster_call){.id = request.id,
                                  .completion = completion,
                                  .cluster = cluster,
                                  .timeout.on_time = on_unanswered};
    LIST_INSERT_HEAD(&cluster->calls, call, link);
    timer_start(&call->timeout, ANSWER_NS);
    cluster_link_send(cluster->link, CLUSTER_REQUEST, parts, SB_LENGTH(parts));
}

void cluster_answer(struct cluster *cluster, const struct cluster_answer *answer)
{
    struct cluster_call *call = NULL;
    LIST_FOREACH (call, &cluster->calls, link)
        if (call->id && call->id == answer->id)
            break;
    bool is_errno = answer->status <= 0 && answer->status > -4096 && answer->status != SB_TRY_AGAIN;
    if (call)
        end_call(call, is_errno ? answer->status : -EIO, &answer->message);
}

bool cluster_has_left(struct cluster *cluster)
{
    /* The helper joins only once the pool has taken the cluster's definition. */
    if (!cluster->pool->record.definition_revision || cluster->leaving == CLUSTER_HAS_LEFT)
        return true;
    if (cluster->leaving == CLUSTER_STAYS) {
        cluster->leaving = CLUSTER_MAY_LEAVE;
        cluster_run_soon(cluster);
    }
    return false;
}
