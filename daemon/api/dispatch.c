#include "daemon/api/dispatch.h"

#include <string.h>

#include "common/cleanup.h"
#include "daemon/api/cancel_request.h"
#include "daemon/api/cluster_requests.h"
#include "daemon/api/config_check.h"
#include "daemon/api/drain_requests.h"
#include "daemon/api/manage_requests.h"
#include "daemon/api/member_requests.h"
#include "daemon/api/reports.h"
#include "daemon/api/show.h"
#include "daemon/api/status.h"
#include "daemon/api/temporary_requests.h"
#include "daemon/api/tracing.h"
#include "daemon/os/inherited.h"
#include "daemon/os/log.h"
#include "daemon/os/user_names.h"
#include "daemon/pool/cancel.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"

static int join_or_create(struct request *request)
{
    if (tracing_holds_back(request->head.name, request->peer.pid))
        return REFUSE(request, SB_TRY_AGAIN, "a tracer is still attaching to this process");
    return request->packed_length ? serve_create(request) : serve_join(request);
}

static int diagnose(struct request *request)
{
    struct sb_error *message = &request->reply.message;
    if (request->head.index == SB_TOPIC_INHERITED && store.on_demand)
        inherited_describe(request->peer.pid, message);
    if (request->head.index == SB_TOPIC_BACKUP && backup_trouble())
        sb_fail(message, 0, "%s", backup_trouble());
    if (request->head.index == SB_TOPIC_CONFIG && peer_owns_daemon(&request->peer))
        *message = config_refusal;
    if (request->head.index == SB_TOPIC_GUARDS && !guards_work())
        sb_fail(message, 0, "the kernel does not let the daemon list Unix sockets");
    if (request->head.index == SB_TOPIC_USER && cancel_was_asked_by(request->head.generation))
        sb_fail(message, 0, "%s", user_name(request->head.generation).text);
    int rc = 0;
    uint32_t topic = request->head.index;
    bool is_of_pool = topic == SB_TOPIC_HOLDERS || topic == SB_TOPIC_SHORTAGE;
    struct pool *pool = is_of_pool ? request_find_pool(request, MAY_SEE, &rc) : NULL;
    if (pool && topic == SB_TOPIC_HOLDERS)
        status_name_holders(pool, message);
    else if (pool && pool->capacity.claims)
        *message = pool->capacity.claims->shortage;
    return rc;
}

static int shut_down(struct request *request)
{
    log_line("stopping, as pid %d of user %s asks", request->peer.pid,
             user_text(request->peer.uid).text);
    loop_stop();
    return 0;
}

static int step_down(struct request *request)
{
    return store.on_demand ? shut_down(request) : -EALREADY;
}

static const struct operation operations[] = {
    [SB_OP_CREATE] = {serve_create, .needs_name = true},
    [SB_OP_JOIN] = {join_or_create, .needs_name = true, .gives_descriptors = true},
    [SB_OP_STATUS] = {serve_report, .gives_descriptors = true},
    [SB_OP_METRICS] = {serve_report, .gives_descriptors = true},
    [SB_OP_HISTORY] = {serve_report, .gives_descriptors = true},
    [SB_OP_DESTROY] = {serve_destroy, .pool_access = MAY_MANAGE, .managers_only = true,
                       .verb = "destroy"},
    [SB_OP_SHUTDOWN] = {shut_down, .managers_only = true},
    [SB_OP_NOTIFY] = {serve_notify, .pool_access = MAY_USE},
    [SB_OP_SET] = {serve_set, .pool_access = MAY_MANAGE, .managers_only = true, .verb = "change"},
    [SB_OP_PAUSE] = {serve_pause_or_resume, .pool_access = MAY_MANAGE, .managers_only = true,
                     .verb = "pause"},
    [SB_OP_RESUME] = {serve_pause_or_resume, .pool_access = MAY_MANAGE, .managers_only = true,
                      .verb = "resume"},
    [SB_OP_FETCH] = {serve_fetch, .pool_access = MAY_USE, .gives_descriptors = true},
    [SB_OP_ATTACH] = {serve_attach, .pool_access = MAY_USE},
    [SB_OP_RESERVED] = {serve_reserved, .pool_access = MAY_USE},
    [SB_OP_DIAGNOSE] = {.serve = diagnose},
    [SB_OP_REFRESH] = {serve_refresh, .pool_access = MAY_USE, .verb = "refresh"},
    [SB_OP_HOLD] = {serve_hold, .pool_access = MAY_USE, .gives_descriptors = true},
    [SB_OP_DRAIN] = {serve_drain, .pool_access = MAY_MANAGE, .managers_only = true},
    [SB_OP_UNDRAIN] = {serve_undrain, .pool_access = MAY_MANAGE, .managers_only = true},
    [SB_OP_CANCEL] = {serve_cancel, .pool_access = MAY_USE},
    [SB_OP_SHOW] = {serve_show, .gives_descriptors = true},
    [SB_OP_CHECK] = {serve_check, .needs_name = true, .managers_only = true},
    [SB_OP_RELOAD] = {serve_reload, .managers_only = true},
    [SB_OP_FORGET_HOST] = {serve_forget_host, .pool_access = MAY_MANAGE, .managers_only = true},
    [SB_OP_STEP_DOWN] = {step_down, .managers_only = true},
    [SB_OP_WANT] = {serve_want, .pool_access = MAY_MANAGE, .managers_only = true},
};

static int serve(struct request *request, const char *packet, size_t length)
{
    struct sb_control_request *head = &request->head;
    memcpy(head, packet, length < sizeof(*head) ? length : sizeof(*head));
    bool is_other_release =
        head->protocol != SB_PROTOCOL && head->protocol >> 16 == SB_PROTOCOL >> 16;
    struct sb_error *error = &request->reply.message;
    if (is_other_release && head->op == SB_OP_SHUTDOWN &&
        peer_check_manager(&request->peer, error) == 0)
        return shut_down(request); /* which is how an upgrade goes on */
    if (is_other_release)
        return REFUSE(request, -EPROTO, "the client has layout version %u, and this daemon %u",
                      head->protocol & 0xffff, SB_LAYOUT_VERSION);
    if (length < sizeof(*head) || head->protocol != SB_PROTOCOL ||
        head->op >= SB_LENGTH(operations) || !operations[head->op].serve ||
        head->command_length > SB_MAX_COMMAND || head->environment_length > SB_ENVIRONMENT_SIZE ||
        head->command_length + head->environment_length > length - sizeof(*head) ||
        head->name[SB_NAME_SIZE - 1] || head->label[SB_NAME_SIZE - 1])
        return REFUSE(request, -EPROTO, "not a slotbag request");
    const struct operation *operation = request->operation = &operations[head->op];
    if (operation->managers_only && peer_check_manager(&request->peer, error) < 0)
        return -EACCES;
    if ((operation->needs_name || operation->pool_access) && sb_check_name(head->name, error) < 0)
        return -EINVAL;
    if (request_is_logged(request) && peer_await_name(&request->peer, error) < 0)
        return SB_TRY_AGAIN;
    if (operation->gives_descriptors && answers_are_unread(&request->peer))
        return REFUSE(request, SB_TRY_AGAIN, "the daemon's earlier answers have not been read");
    if (head->command_length && !(request->command = malloc(head->command_length)))
        return REFUSE(request, -ENOMEM, "the daemon is out of memory");
    if (request->command)
        memcpy(request->command, packet + sizeof(*head), head->command_length);
    request->packed = packet + sizeof(*head) + head->command_length;
    request->packed_length = length - sizeof(*head) - head->command_length;
    int rc =
        head->op == SB_OP_CREATE || head->op == SB_OP_JOIN ? temporary_check_request(request) : 0;
    return rc < 0 ? rc : request_serve(request);
}

void dispatch_request(int socket, const char *packet, size_t length)
{
    struct request *request = calloc(1, sizeof(*request));
    if (!request || peer_identify(socket, &request->peer) < 0) {
        free(request);
        close(socket);
        return;
    }
    int rc = serve(request, packet, length);
    if (rc == -EPROTO)
        log_seldom("refused pid %d (uid %u): %s", request->peer.pid, request->peer.uid,
                   request->reply.message.text);
    request_finish(request, rc);
}
