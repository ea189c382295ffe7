#include "daemon/api/requests.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/answer.h"
#include "daemon/api/compare.h"
#include "daemon/api/metrics.h"
#include "daemon/api/status.h"
#include "daemon/os/inherited.h"
#include "daemon/os/log.h"
#include "daemon/os/probes.h"
#include "daemon/os/task.h"
#include "daemon/pool/lifecycle.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/supply.h"
#include "daemon/pool/sweep.h"
#include "daemon/pool/tracing.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"

#define ANSWERED 1 /* by the handler itself, or later */

struct exchange {
    struct peer peer;
    struct sb_control_request request;
    const char *packed; /* valid only until the handler returns */
    size_t packed_length;
    struct pool_spec spec;
    bool has_settings; /* read from the packet */
    bool has_ids;      /* of the user and the group that those name */
    struct sb_control_reply reply;
};

static int dispatch(struct exchange *exchange);

static void answer(struct exchange *exchange, int status, const int fds[SB_MAX_FDS])
{
    exchange->reply.status = status;
    answer_send(&exchange->peer, &exchange->reply, fds);
    pool_spec_free(&exchange->spec);
    free(exchange);
}

static void conclude(struct exchange *exchange, int rc)
{
    if (rc != ANSWERED)
        answer(exchange, rc, NULL);
}

#define REFUSE(exchange, code, ...) sb_fail(&(exchange)->reply.message, code, __VA_ARGS__)

/* The pool, if the peer may have it in the way that it wants; 0 wants to be the daemon's owner. */
static struct pool *find(struct exchange *exchange, unsigned wanted, int *rc)
{
    const struct sb_control_request *request = &exchange->request;
    const struct peer *peer = &exchange->peer;
    struct pool *pool = pool_find(request->name);
    bool gone = !pool || (pool->record.destroying && (wanted == MAY_USE || (wanted && pool->busy)));
    if (request->pool_id && (gone || pool->record.pool_id != request->pool_id))
        *rc = REFUSE(exchange, -ESHUTDOWN, "pool '%s' was destroyed", request->name);
    else if (gone || (wanted == MAY_SEE && !peer_may(peer, pool, MAY_SEE)))
        *rc =
            -ENOENT; /* in the client's words, which are the same for a name that it cannot find */
    else if (wanted && !peer_may(peer, pool, wanted))
        *rc = REFUSE(exchange, -EACCES, "uid %u may not use pool '%s'", peer->uid, request->name);
    else if (pool->busy && (!wanted || (wanted == MAY_USE && !pool_is_open(pool))))
        *rc = REFUSE(exchange, SB_TRY_AGAIN, "pool '%s' is still being made", request->name);
    else
        return pool;
    return NULL;
}

static int require_open(struct exchange *exchange, struct pool *pool)
{
    if (pool->record.destroying && !pool->busy)
        return REFUSE(exchange, -EADDRINUSE, "pool '%s': %s", pool->name, pool->trouble.text);
    if (!pool_is_open(pool))
        sweep(pool);
    if (pool_verify(pool))
        return 0;
    if (pool->busy || (pool->life && pool->life->clearing))
        return REFUSE(exchange, SB_TRY_AGAIN, "pool '%s' is still being made", pool->name);
    if (!pool->member_count)
        return REFUSE(exchange, pool_check_guard(pool, &pool->trouble) < 0 ? -EADDRINUSE : -EUCLEAN,
                      "pool '%s' is shut: %s", pool->name, pool->trouble.text);
    return REFUSE(exchange, -EUCLEAN,
                  "pool '%s' is shut: %s. It opens again when its %u old member%s gone", pool->name,
                  pool->trouble.text, pool->member_count,
                  pool->member_count == 1 ? " has" : "s have");
}

static void tell_variable(struct exchange *exchange, const struct pool *pool)
{
    const char *env = pool->settings.text[SB_SET_ENV];
    snprintf(exchange->reply.membership.env, SB_NAME_SIZE, "%s", env ? env : "");
}

static int admit(struct exchange *exchange)
{
    int rc = 0;
    struct pool *pool = find(exchange, MAY_USE, &rc);
    if (!pool || (rc = require_open(exchange, pool)) < 0 || !find(exchange, MAY_USE, &rc))
        return rc; /* found twice, since it may have been made anew in between */
    if ((rc = pool_take_guard(pool, &exchange->reply.message)) < 0)
        return rc;
    struct member *member = NULL;
    SB_AUTO_CLOSE int lock =
        member_admit(pool, &exchange->peer, &exchange->request, &member, &exchange->reply.message);
    if (lock < 0)
        return lock;
    struct sb_membership *membership = &exchange->reply.membership;
    *membership = (struct sb_membership){.pool_id = pool->record.pool_id,
                                         .size = pool->settings.number[SB_SET_SIZE],
                                         .stride = pool->segment.stride,
                                         .member = member->index,
                                         .incarnation = member->entry.incarnation,
                                         .slot_count = pool->record.slot_count,
                                         .kind = pool->settings.kind,
                                         .queue_count = pool->segment.queue_count,
                                         .ring_size = pool->segment.ring_size,
                                         .data_offset = pool->segment.data_offset};
    if (member->entry.flags & MEMBER_IS_JOB) {
        membership->held_by_enclosing_jobs = member_enclosing_slots(member);
        tell_variable(exchange, pool);
    }
    /* If it never arrives the lock comes free, and the sweep removes the member. */
    answer(exchange, 0,
           (int[]){lock, pool->segment.fd, pool->segment.members_data_fd, pool->guard});
    return ANSWERED;
}

/* After a pool was made, changed, or found to be as asked. */
static int accept_settings(struct exchange *exchange)
{
    const struct pool *pool = pool_find(exchange->request.name);
    struct sb_reservation *reservation = &exchange->reply.reservation;
    if (pool && pool_is_open(pool) && peer_owns_daemon(&exchange->peer)) {
        *reservation = segment_unreserved(&pool->segment, pool_limit(pool));
        reservation->pool_id = pool->record.pool_id;
    }
    if (exchange->request.op == SB_OP_JOIN)
        return admit(exchange);
    if (!pool || !reservation->length)
        return 0;
    answer(exchange, 0, (int[]){-1, -1, pool->segment.members_data_fd, -1});
    return ANSWERED;
}

static void on_pool_ready(void *context, int rc, const struct sb_error *error)
{
    struct exchange *exchange = context;
    if (rc < 0)
        exchange->reply.message = *error;
    conclude(exchange, rc == 0 && exchange->has_settings ? accept_settings(exchange) : rc);
}

static int read_settings(struct exchange *exchange)
{
    if (exchange->has_settings)
        return 0;
    exchange->has_settings = exchange->spec.client_reserves = true;
    struct pool_spec *spec = &exchange->spec;
    struct sb_environment environment = {(char *)exchange->packed,
                                         exchange->request.environment_length};
    int rc =
        sb_settings_unpack(&spec->settings, exchange->packed + environment.length,
                           exchange->packed_length - environment.length, &exchange->reply.message);
    return rc < 0 ? rc
                  : environments_set(&spec->environments, &spec->settings, &environment,
                                     &exchange->reply.message);
}

struct look_up {
    struct blocking_task task;
    struct exchange *exchange;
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
    struct exchange *exchange = look_up->exchange;
    if (timed_out) {
        conclude(exchange, REFUSE(exchange, -EIO, "looking up the user or group took too long"));
        return;
    }
    exchange->spec.settings = look_up->settings;
    look_up->settings = (struct sb_settings){0};
    conclude(exchange, look_up->rc < 0 ? REFUSE(exchange, look_up->rc, "%s", look_up->error.text)
                                       : dispatch(exchange));
}

static void free_look_up(struct blocking_task *task)
{
    SB_AUTO_FREE struct look_up *look_up = CONTAINER_OF(task, struct look_up, task);
    sb_settings_free(&look_up->settings);
}

/* Gives ANSWERED if it has to ask. The request is then served again, from the start. */
static int require_ids(struct exchange *exchange)
{
    struct sb_settings *settings = &exchange->spec.settings;
    if (exchange->has_ids || (!settings->text[SB_SET_USER] && !settings->text[SB_SET_GROUP]))
        return 0;
    exchange->has_ids = true;
    if (access_has_only_numbers(settings))
        return access_look_up(settings, &exchange->reply.message);
    struct look_up *look_up = malloc(sizeof(*look_up));
    if (look_up)
        *look_up = (struct look_up){
            .task = {.work = look_up_ids, .on_done = on_ids, .release = free_look_up},
            .exchange = exchange,
            .settings = *settings};
    if (!look_up || !blocking_task_start(&look_up->task, LOOK_UP_NS)) {
        free(look_up);
        return REFUSE(exchange, SB_TRY_AGAIN, "too many look-ups of users are under way");
    }
    *settings = (struct sb_settings){0};
    return ANSWERED;
}

/* Also a join with settings. Anyone who may use a pool may ask for it as it is. */
static int create(struct exchange *exchange)
{
    struct sb_error *error = &exchange->reply.message;
    struct pool *pool = pool_find(exchange->request.name);
    if (pool && pool->record.destroying && pool_finish_destroying(pool))
        pool = NULL;
    int rc = pool && peer_may(&exchange->peer, pool, MAY_USE)
                 ? 0
                 : peer_check_manager(&exchange->peer, error);
    if (rc == 0)
        rc = read_settings(exchange);
    if (rc == 0)
        rc = sb_settings_finish(&exchange->spec.settings, error);
    if (rc == 0 && !pool)
        rc = require_ids(exchange);
    if (rc != 0)
        return rc;
    if (!pool) {
        exchange->reply.made_pool = true;
        pool_create(exchange->request.name, &exchange->spec,
                    (struct outcome){on_pool_ready, exchange});
        return ANSWERED;
    }
    rc = require_open(exchange, pool);
    if (rc == 0)
        rc = compare_with_existing(pool, &exchange->spec.settings, error);
    return rc < 0 ? rc : accept_settings(exchange);
}

static int join(struct exchange *exchange)
{
    if (tracing_holds_back(exchange->request.name, exchange->peer.pid))
        return REFUSE(exchange, SB_TRY_AGAIN, "a tracer is still attaching to this process");
    return exchange->packed_length ? create(exchange) : admit(exchange);
}

static int set(struct exchange *exchange)
{
    int rc = 0;
    struct pool *pool = find(exchange, 0, &rc);
    if (!pool || (rc = require_open(exchange, pool)) < 0 || (rc = read_settings(exchange)) < 0 ||
        (rc = require_ids(exchange)) != 0)
        return rc;
    struct sb_settings *settings = &exchange->spec.settings;
    uint64_t uid = settings->text[SB_SET_USER] ? settings->number[SB_SET_USER] : pool->record.uid;
    uint64_t gid = settings->text[SB_SET_GROUP] ? settings->number[SB_SET_GROUP] : pool->record.gid;
    struct sb_error *error = &exchange->reply.message;
    rc = sb_settings_inherit(settings, &pool->settings, error);
    if (rc == 0)
        rc = pool_check_change(pool, settings, error);
    if (rc < 0)
        return rc;
    settings->number[SB_SET_USER] = uid;
    settings->number[SB_SET_GROUP] = gid;
    pool_change(pool, &exchange->spec, (struct outcome){on_pool_ready, exchange});
    return ANSWERED;
}

static int note_reserved(struct exchange *exchange)
{
    int rc = 0;
    struct pool *pool = find(exchange, MAY_USE, &rc);
    if (pool && pool_is_open(pool))
        sb_raise(&sb_header(pool_bag(pool))->reserved_slots,
                 sb_min(exchange->request.index, pool_limit(pool)));
    return rc;
}

static int diagnose(struct exchange *exchange)
{
    struct sb_error *message = &exchange->reply.message;
    if (exchange->request.index == SB_TOPIC_INHERITED && store.on_demand)
        inherited_describe(exchange->peer.pid, message);
    if (exchange->request.index == SB_TOPIC_BACKUP && backup_trouble())
        sb_fail(message, 0, "%s", backup_trouble());
    if (exchange->request.index == SB_TOPIC_GUARDS && !guards_work())
        sb_fail(message, 0, "the kernel does not let the daemon list Unix sockets");
    return 0;
}

static int pause_or_resume(struct exchange *exchange)
{
    int rc = 0;
    struct pool *pool = find(exchange, 0, &rc);
    if (!pool || (rc = require_open(exchange, pool)) < 0)
        return rc;
    return pool_pause(pool, exchange->request.op == SB_OP_PAUSE, &exchange->reply.message);
}

static int status(struct exchange *exchange)
{
    if (probes_are_loading())
        return REFUSE(exchange, SB_TRY_AGAIN, "the daemon is still loading its probes");
    int rc = 0;
    struct pool *only = *exchange->request.name ? find(exchange, MAY_SEE, &rc) : NULL;
    if (rc < 0)
        return rc;
    SB_AUTO_CLOSE int report = status_file(
        exchange->request.op == SB_OP_METRICS ? metrics_write : status_write,
        &(struct audience){.peer = &exchange->peer, .only = only}, &exchange->reply.message);
    if (report < 0)
        return report;
    answer(exchange, 0, (int[]){report, -1, -1, -1});
    return ANSWERED;
}

static int destroy(struct exchange *exchange)
{
    int rc = 0;
    struct pool *pool = find(exchange, 0, &rc);
    if (!pool)
        return rc;
    settle_all(pool);
    struct sb_usage usage =
        pool_is_open(pool) ? sb_count_usage(pool_bag(pool)) : (struct sb_usage){0};
    bool forced = exchange->request.flags & SB_REQUEST_FORCE;
    if (pool->member_count && !forced && !pool->record.destroying)
        return REFUSE(exchange, -EBUSY,
                      "pool '%s' is in use (%u member%s, %u held, %u waiting); --force destroys "
                      "it anyway",
                      pool->name, pool->member_count, sb_plural(pool->member_count), usage.held,
                      usage.waiting);
    if (!forced && !pool_is_open(pool) && pool_check_guard(pool, &exchange->reply.message) < 0)
        return REFUSE(exchange, -EBUSY, "pool '%s': %s", pool->name, exchange->reply.message.text);
    if (usage.queued && !forced)
        return REFUSE(exchange, -EBUSY,
                      "pool '%s' is in use (%u message%s queued); --force destroys it anyway",
                      pool->name, usage.queued, sb_plural(usage.queued));
    pool_destroy(pool, forced, (struct outcome){on_pool_ready, exchange});
    return ANSWERED;
}

static int shut_down(struct exchange *exchange)
{
    log_line("stopping, as pid %d asks", exchange->peer.pid);
    loop_stop();
    return 0;
}

static int notify(struct exchange *exchange)
{
    const struct sb_control_request *request = &exchange->request;
    int rc = 0;
    struct pool *pool = find(exchange, MAY_USE, &rc);
    if (!pool)
        return rc;
    struct member *member = member_find(pool, request->member, request->incarnation);
    if (member && request->flags & SB_REQUEST_LEAVING) {
        member->said_goodbye = true;
        settle_soon(member);
    } else if (!pool_is_open(pool)) {
        return REFUSE(exchange, -ESHUTDOWN, "pool '%s' is shut: %s", pool->name,
                      pool->trouble.text);
    } else {
        supply_attend(pool);
    }
    return 0;
}

static int attach(struct exchange *exchange)
{
    const struct sb_control_request *request = &exchange->request;
    int rc = 0;
    struct pool *pool = find(exchange, MAY_USE, &rc);
    if (!pool)
        return rc;
    struct member *member = member_find(pool, request->member, request->incarnation);
    if (!member || !(member->entry.flags & MEMBER_IS_JOB) ||
        member->entry.uid != exchange->peer.uid)
        return REFUSE(exchange, -ESTALE, "pool '%s' has no such job", pool->name);
    tell_variable(exchange, pool);
    return member_attach_job(member, &exchange->peer, &exchange->reply.message);
}

/* The word of the slot that the request names, if its member holds that; else 0. */
static uint64_t held_word(struct pool *pool, const struct sb_control_request *request)
{
    if (!pool_is_open(pool) || request->index >= pool->record.slot_count ||
        !member_find(pool, request->member, request->incarnation))
        return 0;
    uint64_t word = atomic_load(sb_word_at(pool_bag(pool), request->index));
    return sb_word_is(word, SB_HELD, request->member) ? word : 0;
}

static int fetch(struct exchange *exchange)
{
    int rc = 0;
    struct pool *pool = find(exchange, MAY_USE, &rc);
    if (!pool)
        return rc;
    uint32_t index = exchange->request.index;
    const struct lifecycle *life = pool->life;
    if (!life || !held_word(pool, &exchange->request) || life->assets[index].connection < 0 ||
        life->policy.things[index].stage != STAGE_LIVE || life->policy.things[index].doomed)
        return REFUSE(exchange, -ESTALE, "that slot of '%s' has no connection for you", pool->name);
    answer(exchange, 0, (int[]){life->assets[index].connection, -1, -1, -1});
    return ANSWERED;
}

static int reject(struct exchange *exchange)
{
    const struct sb_control_request *request = &exchange->request;
    int rc = 0;
    struct pool *pool = find(exchange, MAY_USE, &rc);
    if (!pool)
        return rc;
    uint64_t word = held_word(pool, request);
    if (!(word & SB_MESSAGE) || (uint32_t)sb_word_generation(word) != request->generation)
        return REFUSE(exchange, -ESTALE, "pool '%s': this lease has ended already", pool->name);
    settle_lease(pool, request->index, word);
    return 0;
}

static const struct {
    int (*serve)(struct exchange *exchange);
    bool needs_name;
    bool managers_only;
    bool gives_descriptors;
} operations[] = {
    [SB_OP_CREATE] = {create, .needs_name = true},
    [SB_OP_JOIN] = {join, .needs_name = true, .gives_descriptors = true},
    [SB_OP_STATUS] = {status, .gives_descriptors = true},
    [SB_OP_METRICS] = {status, .gives_descriptors = true},
    [SB_OP_DESTROY] = {destroy, .needs_name = true, .managers_only = true},
    [SB_OP_SHUTDOWN] = {shut_down, .managers_only = true},
    [SB_OP_NOTIFY] = {notify, .needs_name = true},
    [SB_OP_SET] = {set, .needs_name = true, .managers_only = true},
    [SB_OP_PAUSE] = {pause_or_resume, .needs_name = true, .managers_only = true},
    [SB_OP_RESUME] = {pause_or_resume, .needs_name = true, .managers_only = true},
    [SB_OP_FETCH] = {fetch, .needs_name = true, .gives_descriptors = true},
    [SB_OP_REJECT] = {reject, .needs_name = true},
    [SB_OP_ATTACH] = {attach, .needs_name = true},
    [SB_OP_RESERVED] = {note_reserved, .needs_name = true},
    [SB_OP_DIAGNOSE] = {.serve = diagnose},
};

static int dispatch(struct exchange *exchange)
{
    return operations[exchange->request.op].serve(exchange);
}

static int serve(struct exchange *exchange, const char *packet, size_t length)
{
    struct sb_control_request *request = &exchange->request;
    memcpy(request, packet, length < sizeof(*request) ? length : sizeof(*request));
    bool is_other_release =
        request->protocol != SB_PROTOCOL && request->protocol >> 16 == SB_PROTOCOL >> 16;
    struct sb_error *error = &exchange->reply.message;
    if (is_other_release && request->op == SB_OP_SHUTDOWN &&
        peer_check_manager(&exchange->peer, error) == 0)
        return shut_down(exchange); /* which is how an upgrade goes on */
    if (is_other_release)
        return REFUSE(exchange, -EPROTO, "the client has layout version %u, and this daemon %u",
                      request->protocol & 0xffff, SB_LAYOUT_VERSION);
    if (length < sizeof(*request) || request->protocol != SB_PROTOCOL ||
        request->op >= SB_LENGTH(operations) || !operations[request->op].serve ||
        request->environment_length >
            sb_min(SB_ENVIRONMENT_SIZE, (uint32_t)(length - sizeof(*request))) ||
        request->name[SB_NAME_SIZE - 1] || request->label[SB_NAME_SIZE - 1])
        return REFUSE(exchange, -EPROTO, "not a slotbag request");
    if (operations[request->op].managers_only && peer_check_manager(&exchange->peer, error) < 0)
        return -EACCES;
    if (operations[request->op].needs_name &&
        sb_check_name(request->name, &exchange->reply.message) < 0)
        return -EINVAL;
    if (operations[request->op].gives_descriptors && answers_are_unread(&exchange->peer))
        return REFUSE(exchange, SB_TRY_AGAIN, "the daemon's earlier answers have not been read");
    exchange->packed = packet + sizeof(*request);
    exchange->packed_length = length - sizeof(*request);
    return dispatch(exchange);
}

void request_serve(int socket, const char *packet, size_t length)
{
    struct exchange *exchange = calloc(1, sizeof(*exchange));
    if (!exchange || peer_identify(socket, &exchange->peer) < 0) {
        free(exchange);
        close(socket);
        return;
    }
    int rc = serve(exchange, packet, length);
    if (rc == -EPROTO)
        log_seldom("refused pid %d (uid %u): %s", exchange->peer.pid, exchange->peer.uid,
                   exchange->reply.message.text);
    conclude(exchange, rc);
}
