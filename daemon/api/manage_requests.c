#include "daemon/api/manage_requests.h"

#include "common/address.h"
#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/cluster_requests.h"
#include "daemon/api/compare.h"
#include "daemon/api/login_check.h"
#include "daemon/api/member_requests.h"
#include "daemon/api/temporary_requests.h"
#include "daemon/os/task.h"
#include "daemon/pool/cluster_change.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/expiry.h"
#include "daemon/pool/fit.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/refresh.h"
#include "daemon/pool/supervise.h"
#include "shm/bag_ops.h"

/* Answers after a pool was made, changed, or found to be as asked. */
static int accept_settings(struct request *request)
{
    struct pool *pool = pool_find(request->head.name);
    if (pool)
        expiry_put_off(pool);
    struct sb_reservation *reservation = &request->reply.reservation;
    if (pool && pool_is_open(pool) && peer_owns_daemon(&request->peer)) {
        *reservation = segment_unreserved(&pool->segment, pool_limit(pool));
        reservation->pool_id = pool->record.pool_id;
    }
    if (request->head.op == SB_OP_JOIN)
        return serve_join(request);
    SB_AUTO_CLOSE int hold = -1;
    int rc = temporary_keep_for_creator(request, pool, &hold);
    int data = pool && reservation->length ? pool->segment.members_data_fd : -1;
    return rc < 0 || (hold < 0 && data < 0)
               ? rc
               : request_answer_with(request, (int[]){-1, hold, data, -1});
}

static void on_pool_ready(void *context, int rc, const struct sb_error *error)
{
    struct request *request = context;
    if (rc < 0)
        request->reply.message = *error;
    request_finish(request, rc == 0 && request->has_settings ? accept_settings(request) : rc);
}

static void on_pool_made(void *context, int rc, const struct sb_error *error)
{
    struct request *request = context;
    struct pool *pool = rc == 0 ? pool_find(request->head.name) : NULL;
    if (pool && cluster_is_unproven(pool)) {
        request_finish(request, join_cluster(request, pool, on_pool_made));
    } else if (pool && pool->settings.number[SB_SET_CHECK_LOGIN]) {
        /* The pool has taken over the request's settings, and a trial needs its own. */
        rc = sb_settings_inherit(&request->spec.settings, &pool->settings, &request->reply.message);
        request_finish(request, rc < 0 ? rc : login_check(request, pool, accept_settings));
    } else {
        on_pool_ready(request, rc, error);
    }
}

static int check_address(struct request *request)
{
    const struct sb_settings *asked = &request->spec.settings;
    const struct pool *pool = pool_find(request->head.name);
    if (!asked->text[SB_SET_CONNECT] ||
        (pool && sb_settings_agree(&pool->settings, asked, SB_SET_CONNECT)))
        return 0;
    return sb_check_new_address(asked->text[SB_SET_CONNECT], &request->reply.message);
}

static int read_settings(struct request *request)
{
    if (request->has_settings)
        return 0;
    request->has_settings = request->spec.client_reserves = true;
    struct pool_spec *spec = &request->spec;
    struct sb_environment environment = {(char *)request->packed, request->head.environment_length};
    int rc =
        sb_settings_unpack(&spec->settings, request->packed + environment.length,
                           request->packed_length - environment.length, &request->reply.message);
    if (rc == 0)
        rc = check_address(request);
    if (rc == 0)
        rc = environments_set(&spec->environments, &spec->settings, &environment,
                              &request->reply.message);
    return rc < 0
               ? rc
               : environments_lend_password(&spec->settings, &environment, &request->reply.message);
}

struct look_up {
    struct blocking_task task;
    struct request *request;
    struct sb_settings settings;
    int rc;
    struct sb_error error;
};

static void look_up_ids(struct blocking_task *task)
{
    struct look_up *look_up = CONTAINER_OF(task, struct look_up, task);
    look_up->rc = access_look_up(&look_up->settings, &look_up->error);
}

static void on_ids(struct blocking_task *task, bool timed_out)
{
    struct look_up *look_up = CONTAINER_OF(task, struct look_up, task);
    struct request *request = look_up->request;
    if (timed_out) {
        request_finish(request,
                       REFUSE(request, -EIO, "looking up the user or group took too long"));
        return;
    }
    request->spec.settings = look_up->settings;
    look_up->settings = (struct sb_settings){0};
    request_finish(request, look_up->rc < 0
                                ? REFUSE(request, look_up->rc, "%s", look_up->error.text)
                                : request_serve(request));
}

static void free_look_up(struct blocking_task *task)
{
    SB_AUTO_FREE struct look_up *look_up = CONTAINER_OF(task, struct look_up, task);
    sb_settings_free(&look_up->settings);
}

/* Gives ANSWERED if it has to ask. The request is then served again, from the start. */
static int require_ids(struct request *request)
{
    struct sb_settings *settings = &request->spec.settings;
    if (request->has_ids || (!settings->text[SB_SET_USER] && !settings->text[SB_SET_GROUP]))
        return 0;
    request->has_ids = true;
    if (access_has_only_numbers(settings))
        return access_look_up(settings, &request->reply.message);
    struct look_up *look_up = malloc(sizeof(*look_up));
    if (look_up)
        *look_up = (struct look_up){
            .task = {.work = look_up_ids, .on_done = on_ids, .release = free_look_up},
            .request = request,
            .settings = *settings};
    if (!look_up || !blocking_task_start(&look_up->task, LOOK_UP_NS)) {
        free(look_up);
        return REFUSE(request, SB_TRY_AGAIN, "too many look-ups of users are under way");
    }
    *settings = (struct sb_settings){0};
    return ANSWERED;
}

/* Anyone who may use a pool may ask for it as it is. */
int serve_create(struct request *request)
{
    struct sb_error *error = &request->reply.message;
    struct pool *pool = pool_find(request->head.name);
    if (pool && pool_is_destroyed(pool) && pool_finish_destroying(pool))
        pool = NULL;
    int rc = pool && peer_may(&request->peer, pool, MAY_USE)
                 ? 0
                 : peer_check_manager(&request->peer, error);
    if (rc < 0 && pool && !pool_is_destroyed(pool))
        rc = peer_refuse(&request->peer, pool, error);
    if (rc == 0)
        rc = read_settings(request);
    if (rc == 0)
        rc = sb_settings_finish(&request->spec.settings, error);
    if (rc == 0 && !pool)
        rc = sb_settings_check_new(&request->spec.settings, error);
    if (rc == 0 && !pool)
        rc = require_ids(request);
    if (rc != 0)
        return rc;
    if (!pool) {
        request->reply.made_pool = true;
        pool_create(request->head.name, &request->spec, (struct completion){on_pool_made, request});
        return ANSWERED;
    }
    rc = request_require_open(request, pool);
    if (rc == 0)
        rc = compare_with_existing(pool, &request->spec, error);
    if (rc == 0 && cluster_is_unproven(pool)) /* its creator's daemon was killed */
        return join_cluster(request, pool, on_pool_made);
    if (rc == 0)
        rc = login_check(request, pool, accept_settings);
    return rc != 0 ? rc : accept_settings(request);
}

int serve_set(struct request *request)
{
    struct pool *pool = request->pool;
    int rc = request_require_open(request, pool);
    if (rc < 0 || (rc = read_settings(request)) < 0 || (rc = require_ids(request)) != 0)
        return rc;
    struct sb_settings *settings = &request->spec.settings;
    if (settings->number[SB_SET_CHECK_LOGIN])
        return REFUSE(request, -EINVAL, "check_login: applies only to a client's create");
    struct sb_error *error = &request->reply.message;
    bool is_named[SB_KEY_COUNT];
    for (int key = 0; key < SB_KEY_COUNT; key++)
        is_named[key] = settings->text[key] || settings->is_unset[key];
    rc = pool_inherit(pool, settings, error);
    if (rc == 0)
        rc = compare_for_change(pool, settings, error);
    if (rc < 0)
        return rc;
    struct completion completion = {on_pool_ready, request};
    if (!settings->text[SB_SET_CLUSTER]) {
        pool_change(pool, &request->spec, completion);
        return ANSWERED;
    }
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (is_named[key] && !sb_setting_table[key].is_shared)
            sb_fail(error, 0, "%s%s%s", error->text,
                    *error->text ? ", " : "changed on this host only, since each has its own: ",
                    sb_setting_table[key].name);
    cluster_change_settings(pool, &request->spec, is_named, false, completion);
    return ANSWERED;
}

int serve_pause_or_resume(struct request *request)
{
    struct pool *pool = request->pool;
    bool paused = request->head.op == SB_OP_PAUSE;
    int rc = request_require_open(request, pool);
    if (rc < 0 || !pool->settings.text[SB_SET_CLUSTER])
        return rc < 0 ? rc : pool_pause(pool, paused, &request->reply.message);
    cluster_change_state(pool, paused, &pool->record.drains,
                         (struct completion){request_report, request});
    return ANSWERED;
}

int serve_refresh(struct request *request)
{
    struct pool *pool = request->pool;
    const struct sb_kind_traits *kind = sb_kind_traits(pool->settings.kind);
    bool on_demand = request->head.flags & SB_REQUEST_ON_DEMAND;
    struct sb_error *error = &request->reply.message;
    /* A member can discard connections one by one, so it may as well ask for all at once. */
    int rc = on_demand && kind->has_connections ? 0 : peer_check_manager(&request->peer, error);
    if (rc < 0 || (rc = request_require_open(request, pool)) < 0)
        return rc;
    if (!kind->is_made)
        return REFUSE(request, -EINVAL,
                      "pool '%s' has nothing to refresh: only connections, and tokens that "
                      "`create` makes, can be replaced",
                      pool->name);
    if (pool_is_busy(pool))
        return REFUSE(request, SB_TRY_AGAIN, "pool '%s' is being changed", pool->name);
    if (pool->cluster && !on_demand)
        sb_fail(error, 0, "refreshed on this host only, since each makes its own slots");
    return on_demand && kind->has_connections ? refresh_on_demand(pool, request->peer.pid, error)
                                              : refresh_now(pool, error);
}

int serve_want(struct request *request)
{
    struct pool *pool = request->pool;
    int rc = request_require_open(request, pool);
    if (rc < 0 || (rc = read_settings(request)) < 0)
        return rc;
    uint64_t slots = request->spec.settings.number[SB_SET_SLOTS];
    if (!sb_kind_traits(pool->settings.kind)->has_connections || !slots ||
        slots > SB_MAX_CONNECTIONS)
        return REFUSE(request, -EINVAL, "slots: a pool has 1 to %u connections",
                      SB_MAX_CONNECTIONS);
    reclaim_all(pool);
    return fit_want(pool, &request->peer, (uint32_t)slots, &request->reply.message);
}

int serve_destroy(struct request *request)
{
    struct pool *pool = request->pool;
    reclaim_all(pool);
    struct sb_usage usage =
        pool_is_open(pool) ? sb_count_usage(pool_bag(pool)) : (struct sb_usage){0};
    bool forced = request->head.flags & SB_REQUEST_FORCE;
    /* A member that asks is not in its own way. */
    bool is_member = member_find(&pool->members, request->head.member, request->head.incarnation);
    if (pool->members.count > is_member && !forced && !pool_is_destroyed(pool))
        return REFUSE(request, -EBUSY,
                      "pool '%s' is in use (%u member%s, %u held, %u waiting); --force "
                      "destroys it anyway",
                      pool->name, pool->members.count, sb_plural(pool->members.count), usage.held,
                      usage.waiting);
    if (!forced && !pool_is_open(pool) && pool_check_guard(pool, &request->reply.message) < 0)
        return REFUSE(request, -EBUSY, "pool '%s': %s", pool->name, request->reply.message.text);
    if (usage.queued && !forced)
        return REFUSE(request, -EBUSY,
                      "pool '%s' is in use (%u message%s queued); --force destroys it anyway",
                      pool->name, usage.queued, sb_plural(usage.queued));
    struct completion completion = {request_report, request};
    if (pool->cluster && !pool_is_destroyed(pool) && !(request->head.flags & SB_REQUEST_LOCAL))
        cluster_destroy(pool, forced, completion);
    else
        pool_destroy(pool, forced, completion);
    return ANSWERED;
}
