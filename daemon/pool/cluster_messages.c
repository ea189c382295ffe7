#include "daemon/pool/cluster_messages.h"

#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/pool/cluster_follow.h"
#include "daemon/pool/cluster_run.h"
#include "daemon/pool/deadline.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/redelivery.h"

#define RESTART_NS SB_SECOND    /* from one start of a helper to the next */
#define JOIN_NS (8 * SB_SECOND) /* less than a client waits */

/* The pool may be gone afterwards. */
static void end_joining(struct cluster *cluster, int rc, const struct sb_error *why)
{
    struct completion completion = cluster->joiner.completion;
    if (!completion.report)
        return;
    cluster->joiner = (struct cluster_joiner){0};
    timer_stop(&cluster->join_timeout);
    struct sb_error error = *why;
    completion.report(completion.context, rc, &error);
}

/* Its successor is told what is in the file, and sorts out the rest. */
static void restart_helper(struct cluster *cluster, const struct sb_error *why)
{
    cluster_stop_helper(cluster, why->text, cluster->started_ns + RESTART_NS - sb_now_ns());
    if (cluster->joiner.completion.report)
        timer_start(&cluster->join_timeout, 0);
}

static void on_end(void *context, const struct sb_error *why)
{
    struct cluster *cluster = context;
    cluster->link = NULL;
    restart_helper(cluster, why);
}

static void on_definition(struct cluster *cluster, struct cluster_message *message)
{
    struct pool *pool = cluster->pool;
    bool is_first = !pool->record.definition_revision;
    struct sb_error error;
    int rc = cluster_follow(cluster, message, &error);
    if (rc == 0 && cluster->joiner.check && cluster->is_destroyed)
        rc = sb_fail(&error, -EBUSY, "it was destroyed, and some hosts have yet to leave it");
    if (rc == 0 && cluster->joiner.check)
        rc = cluster->joiner.check(cluster->joiner.completion.context, pool, &error);
    if (rc == 0 || !is_first)
        return;
    /* The helper has not joined yet, and now never will. */
    cluster_stop_helper(cluster, error.text, 10 * RESTART_NS);
    if (cluster->joiner.check)
        cluster->leaving = CLUSTER_HAS_LEFT;
    end_joining(cluster, rc, &error);
}

static int lose(struct cluster *cluster, const struct cluster_claim *lost, struct sb_error *error)
{
    struct pool *pool = cluster->pool;
    struct claim *claim = claims_find(&cluster->claims, lost);
    if (!claim)
        return 0;
    bool has_slot = pool_is_open(pool) && claim->index != SB_NONE;
    if (has_slot)
        ticket_revoke(pool, claim->index);
    if (has_slot && sb_read_word(pool_bag(pool), claim->index).is_out) {
        char value[SB_VALUE_SIZE];
        capacity_value_at(&pool->capacity, claim->index, value);
        log_line("pool %s: WARNING: '%s' is held here, but the cluster has given it to another "
                 "host, so it may have two holders until it is returned",
                 pool->name, value);
    }
    claim->is_obsolete = true; /* so that it is not lent, even if the file cannot be changed */
    return claims_remove(&cluster->claims, claim, error);
}

static bool on_claims(struct cluster *cluster, struct cluster_message *message)
{
    struct claims *claims = &cluster->claims;
    struct cluster_claims head;
    if (!cluster_take(message, &head, sizeof(head)) ||
        message->left != head.count * sizeof(struct cluster_claim))
        return false;
    struct sb_error error;
    int rc = 0;
    if (memcmp(&claims->file.memory, &head.memory, sizeof(head.memory)) != 0) {
        claims->file.memory = head.memory;
        rc = claims_file_write_head(&claims->file, &error);
    }
    bool is_lost = message->type == CLUSTER_LOST;
    for (struct cluster_claim claim; cluster_take(message, &claim, sizeof(claim));) {
        claim.value[SB_VALUE_SIZE - 1] = '\0';
        if (is_lost && lose(cluster, &claim, &error) < 0)
            rc = -EIO;
        if (!is_lost && rc == 0)
            rc = claims_add(claims, &claim, &error);
    }
    if (rc < 0)
        restart_helper(cluster, &error);
    if (!head.count)
        return true;
    if (is_lost)
        log_line("pool %s: this host has lost %u of its slots to others", cluster->pool->name,
                 head.count);
    else
        cluster->demand.got_ns = sb_now_ns();
    /* At once, since the next message may count on it. */
    if (pool_is_open(cluster->pool))
        capacity_update(&cluster->pool->capacity);
    return true;
}

static bool on_yield(struct cluster *cluster, struct cluster_message *message)
{
    if (!pool_is_open(cluster->pool))
        return true;
    if (!yield_read(&cluster->yield, message, pool_bag(cluster->pool)))
        return false;
    cluster->yield.stands = cluster->yield.order.gave_up == cluster->gave_up;
    return true;
}

static bool on_deadline(struct cluster *cluster, struct cluster_message *message)
{
    struct cluster_deadline deadline;
    if (!cluster_take(message, &deadline, sizeof(deadline)))
        return false;
    pool_set_deadline(cluster->pool, deadline.expires_ns, deadline.timeout_ns);
    return true;
}

static bool on_state(struct cluster *cluster, struct cluster_message *message)
{
    struct cluster_state state;
    if (!cluster_take(message, &state, sizeof(state)) || state.state > CLUSTER_REFUSED)
        return false;
    state.why.text[sizeof(state.why.text) - 1] = '\0';
    cluster_set_state(cluster, &state);
    struct completion waiting = cluster->when_joined;
    if (state.state == CLUSTER_JOINED && waiting.report) {
        cluster->when_joined = (struct completion){0};
        waiting.report(waiting.context, 0, &state.why);
    }
    if (state.state != CLUSTER_JOINING)
        end_joining(cluster,
                    state.state == CLUSTER_JOINED    ? 0
                    : state.state == CLUSTER_REFUSED ? -ECONNREFUSED
                                                     : -EHOSTUNREACH,
                    &state.why);
    return true;
}

static bool on_hosts(struct cluster *cluster, struct cluster_message *message)
{
    size_t count = message->left / sizeof(struct cluster_host);
    if (count > CLUSTER_MAX_HOSTS)
        return false;
    struct cluster_host *hosts = reallocarray(cluster->hosts, count + 1, sizeof(*hosts));
    if (!hosts)
        return true;
    cluster_take(message, hosts, count * sizeof(*hosts));
    cluster->claims.silent = 0;
    for (size_t i = 0; i < count; i++) {
        hosts[i].name[CLUSTER_HOST_NAME_SIZE - 1] = '\0';
        if (hosts[i].silent_since && hosts[i].id != cluster->pool->record.host_id)
            cluster->claims.silent += sb_min(hosts[i].claims, SB_MAX_CLUSTER_SLOTS);
    }
    cluster->hosts = hosts;
    cluster->host_count = (uint32_t)count;
    return true;
}

static bool on_answer(struct cluster *cluster, struct cluster_message *message)
{
    struct cluster_answer answer;
    if (!cluster_take(message, &answer, sizeof(answer)))
        return false;
    answer.message.text[sizeof(answer.message.text) - 1] = '\0';
    cluster_answer(cluster, &answer);
    return true;
}

static bool on_message(void *context, struct cluster_message *message)
{
    struct cluster *cluster = context;
    cluster_run_soon(cluster);
    switch (message->type) {
    case CLUSTER_DEFINITION:
        on_definition(cluster, message);
        return true;
    case CLUSTER_GOT:
    case CLUSTER_LOST:
        return on_claims(cluster, message);
    case CLUSTER_YIELD:
        return on_yield(cluster, message);
    case CLUSTER_DEADLINE:
        return on_deadline(cluster, message);
    case CLUSTER_STATE:
        return on_state(cluster, message);
    case CLUSTER_HOSTS:
        return on_hosts(cluster, message);
    case CLUSTER_ANSWER:
        return on_answer(cluster, message);
    case CLUSTER_PING:
        if (pool_is_open(cluster->pool))
            cluster_run(cluster);
        cluster_link_send(cluster->link, CLUSTER_PONG, NULL, 0);
        cluster_run_soon(cluster); /* for the rest of on_change() */
        return true;
    default:
        return false;
    }
}

/* A new instance frees the claims of the last, so it waits until those are not in use. */
static const char *obstacle(struct cluster *cluster)
{
    struct pool *pool = cluster->pool;
    bool has_claims = cluster->claims.file.fd >= 0;
    if (pool_is_destroyed(pool))
        return has_claims || cluster->leaving != CLUSTER_STAYS ? NULL : "it is being destroyed";
    if (!pool_is_open(pool))
        return "this host takes no part in the cluster while its pool is out of service";
    for (uint32_t index = 0; !has_claims && index < capacity_size(&pool->capacity); index++)
        if (!slot_is_released(pool_bag(pool), pool->capacity.lifecycle, index))
            return "this host lost its list of which slots it has, so it rejoins its cluster only "
                   "when "
                   "all slots have been returned";
    return NULL;
}

static void keep_helper_running(struct cluster *cluster)
{
    const char *why = obstacle(cluster);
    if (why && (cluster->link || strcmp(why, cluster->state.why.text) != 0))
        cluster_stop_helper(cluster, why, 0);
    if (why || cluster->link || cluster->leaving == CLUSTER_HAS_LEFT)
        return;
    struct sb_error error;
    if (sb_now_ns() < cluster->restart_ns)
        return;
    if (cluster_start_helper(cluster, (struct cluster_listener){on_message, on_end, cluster},
                             &error) < 0)
        restart_helper(cluster, &error);
    else
        cluster_run_soon(cluster);
}

static void on_left(void *context, int rc, const struct sb_error *why)
{
    struct cluster *cluster = context;
    struct pool *pool = cluster->pool;
    if (rc == SB_TRY_AGAIN)
        return;
    struct completion completion = pool->destroy.completion;
    pool->destroy.completion = (struct completion){0};
    bool gives_up = rc < 0 && pool->record.destroying == DESTROYING_BY_FORCE;
    struct sb_error error = {""};
    if (rc < 0)
        sb_fail(&error, rc, "pool '%s': this host cannot leave its cluster: %.200s; %s", pool->name,
                why->text,
                gives_up ? "run `slotbag forget-host` for this host on another host"
                         : "the daemon keeps trying, unless you destroy the pool with --force");
    if (gives_up)
        log_line("%s", error.text);
    cluster->leaving = rc == 0 || gives_up ? CLUSTER_HAS_LEFT : CLUSTER_MAY_LEAVE;
    if (cluster->leaving == CLUSTER_HAS_LEFT) {
        pool_finish_destroying(pool);
    } else {
        cluster->restart_ns = sb_now_ns() + RESTART_NS;
        timer_start(&cluster->claims.timer, RESTART_NS);
    }
    if (completion.report)
        completion.report(completion.context, gives_up ? 0 : rc, &error);
}

static void leave(struct cluster *cluster)
{
    cluster->leaving = CLUSTER_IS_LEAVING;
    cluster_give_up_all(cluster);
    cluster_ask(cluster, (struct cluster_request){.what = CLUSTER_LEAVE}, NULL,
                (struct completion){on_left, cluster});
}

static void on_change(struct timer *timer)
{
    struct cluster *cluster = CONTAINER_OF(timer, struct cluster, claims.timer);
    struct pool *pool = cluster->pool;
    keep_helper_running(cluster);
    if (pool_is_open(pool))
        cluster_run(cluster);
    else
        cluster_want_nothing(cluster);
    int64_t wait_ns = cluster->restart_ns - sb_now_ns();
    if (wait_ns > 0)
        timer_start(timer, wait_ns);
    else if (cluster->leaving == CLUSTER_MAY_LEAVE)
        leave(cluster);
    /* A request to destroy it does that itself, when it is answered. */
    else if (cluster->is_destroyed && !pool_is_destroyed(pool) && !pool_is_busy(pool) &&
             LIST_EMPTY(&cluster->calls))
        pool_destroy(pool, false, (struct completion){pool_log_failure, NULL});
}

int cluster_prepare(struct pool *pool, struct sb_error *error)
{
    if (pool->cluster || !pool->settings.text[SB_SET_CLUSTER])
        return 0;
    int rc = cluster_open(pool, on_change, error);
    if (rc == 0)
        cluster_run_soon(pool->cluster);
    return rc;
}

void cluster_supervise(struct pool *pool)
{
    struct sb_error error;
    if (cluster_prepare(pool, &error) < 0)
        log_seldom("pool %s: %s", pool->name, error.text);
    if (pool->cluster)
        keep_helper_running(pool->cluster);
}

static void on_join_timeout(struct timer *timer)
{
    struct cluster *cluster = CONTAINER_OF(timer, struct cluster, join_timeout);
    struct cluster_state state = cluster_state_of(cluster);
    end_joining(cluster, -EHOSTUNREACH, &state.why);
}

void cluster_await_join(struct pool *pool, struct cluster_joiner joiner)
{
    struct sb_error error;
    int rc = cluster_prepare(pool, &error);
    if (rc < 0) {
        joiner.completion.report(joiner.completion.context, rc, &error);
        return;
    }
    struct cluster *cluster = pool->cluster;
    end_joining(cluster, SB_TRY_AGAIN, &(struct sb_error){"its settings have changed again"});
    cluster->joiner = joiner;
    cluster->join_timeout.on_time = on_join_timeout;
    timer_start(&cluster->join_timeout, JOIN_NS);
    keep_helper_running(cluster);
}
