#include "daemon/kind/connection.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/kind/connection_close.h"
#include "daemon/kind/connector_request.h"
#include "daemon/kind/postgres.h"
#include "daemon/os/dial.h"
#include "daemon/store/slot_journal.h"
#include "daemon/store/socket_store.h"

#define ACCEPT_POLLS 100 /* a millisecond apart */

struct connection_op {
    struct kind_context *context;
    uint32_t index;
    const char *name; /* "handshake" or "ping", for errors */
    struct password_request password;
    struct dial dial;
    struct connector_call connector;
    bool needs_tls;
    struct handshake handshake;
    struct watcher socket; /* the slot's connection */
    struct timer timeout;
    int64_t deadline_ns;
    unsigned accept_polls;
};

static struct slot_resource *resource_of(const struct connection_op *op)
{
    return &op->context->resources[op->index];
}

static const char *secret_of(const struct connection_op *op, enum sb_key key)
{
    const struct sb_settings *on_trial = resource_of(op)->login;
    return (on_trial ? on_trial : op->context->settings)->text[key];
}

static bool is_postgres(const struct kind_context *context)
{
    return context->settings->number[SB_SET_PROTOCOL] == SB_POSTGRES;
}

static void free_op(struct connection_op *op)
{
    resource_of(op)->op_data = NULL;
    loop_unwatch(&op->socket);
    timer_stop(&op->timeout);
    password_cancel(&op->password);
    dial_cancel(&op->dial);
    connector_cancel(&op->connector);
    explicit_bzero(&op->handshake, sizeof(op->handshake));
    free(op);
}

static void end(struct connection_op *op, const struct sb_error *failure)
{
    struct kind_context *context = op->context;
    uint32_t index = op->index;
    if (failure)
        context->explain(context, failure);
    free_op(op);
    context->op_ended(context, index, !failure);
}

/* The file is read afresh each time, so that it can be changed. */
static int read_password(struct connection_op *op, struct sb_error *error)
{
    return password_read(&op->password, op->context->settings->text[SB_SET_PASSWORD_FILE],
                         is_postgres(op->context) ? SB_MAX_POSTGRES_PASSWORD : SB_MAX_PASSWORD,
                         setting_ns(op->context, SB_SET_CONNECT_TIMEOUT), error);
}

static void keep_password(struct connection_op *op, const char *password)
{
    snprintf(op->handshake.password, PASSWORD_SIZE, "%s", password ? password : "");
}

static struct connection_op *take_password(struct password_request *request, const char *password)
{
    struct connection_op *op = CONTAINER_OF(request, struct connection_op, password);
    keep_password(op, password);
    return op;
}

static void end_with_quote(struct connection_op *op)
{
    char quote[128];
    handshake_quote(op->context->settings, &op->handshake, quote, sizeof(quote));
    const char *explanation = op->handshake.failure.text;
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s got the wrong reply: %.300s", op->name,
            *explanation ? explanation : quote);
    end(op, &failure);
}

static void on_password_for_quote(struct password_request *request, const char *password,
                                  const struct sb_error *failure)
{
    (void)failure;
    end_with_quote(take_password(request, password));
}

/* A ping sends no password, but may receive a late echo of the handshake's. */
static void on_wrong_reply(struct connection_op *op)
{
    loop_unwatch(&op->socket);
    timer_stop(&op->timeout);
    op->password.on_done = on_password_for_quote;
    struct sb_error ignored;
    if (*op->handshake.password || !op->context->settings->text[SB_SET_PASSWORD_FILE] ||
        read_password(op, &ignored) < 0)
        end_with_quote(op);
}

static void on_reply(struct watcher *socket)
{
    struct connection_op *op = CONTAINER_OF(socket, struct connection_op, socket);
    struct sb_bytes *received = &op->handshake.received;
    ssize_t got = recv(socket->fd, received->data + received->length,
                       sizeof(received->data) - received->length, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN)
        return;
    const char *reason = got < 0 ? strerrordesc_np(errno) : "the server closed the connection";
    received->length += got > 0 ? (size_t)got : 0;
    enum reply_match match = handshake_match(&op->handshake);
    if (got > 0 && match == REPLY_INCOMPLETE)
        return;
    if (match == REPLY_WRONG) {
        on_wrong_reply(op);
        return;
    }
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s failed: %s", op->name, reason);
    end(op, match == REPLY_RIGHT ? NULL : &failure);
}

static void on_no_reply(struct timer *timer)
{
    struct connection_op *op = CONTAINER_OF(timer, struct connection_op, timeout);
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s timed out: the server did not answer within %s", op->name,
            sb_time_text(setting_ns(op->context, SB_SET_CONNECT_TIMEOUT)).text);
    end(op, &failure);
}

/* A message is far smaller than a socket's buffer, so it is sent at once or not at all. */
static int send_and_await_reply(struct connection_op *op, struct sb_error *error)
{
    const struct sb_bytes *message = &op->handshake.send;
    op->socket = (struct watcher){.fd = resource_of(op)->connection, .on_ready = on_reply};
    op->timeout.on_time = on_no_reply;
    errno = EAGAIN;
    if (message->length && send(op->socket.fd, message->data, message->length,
                                MSG_DONTWAIT | MSG_NOSIGNAL) != (ssize_t)message->length)
        return sb_fail_errno(error, "the %s could not be sent", op->name);
    timer_start(&op->timeout, op->deadline_ns - sb_now_ns());
    return loop_watch(&op->socket) < 0 ? sb_fail(error, -ENOMEM, "the daemon is out of memory") : 0;
}

/* The server's end of a Unix socket has no inode to record until the server has accepted it. */
static void record_and_log_in(struct timer *timer)
{
    struct connection_op *op = CONTAINER_OF(timer, struct connection_op, timeout);
    const struct slot_resource *resource = resource_of(op);
    struct connection_id id =
        connection_id_of(resource->is_relayed ? resource->beyond_relay : resource->connection);
    struct sb_error error;
    int rc = connection_record(op->context, op->index, &id, &error);
    if (rc == 0 && id.inode && !id.peer_inode && op->accept_polls++ < ACCEPT_POLLS &&
        op->deadline_ns - sb_now_ns() > setting_ns(op->context, SB_SET_CONNECT_TIMEOUT) / 2) {
        timer_start(timer, SB_MS);
        return;
    }
    if (rc == 0 && op->handshake.expect.length && (rc = send_and_await_reply(op, &error)) == 0)
        return;
    end(op, rc < 0 ? &error : NULL);
}

static void take_connection(struct connection_op *op, int socket)
{
    struct kind_context *context = op->context;
    struct slot_resource *resource = resource_of(op);
    uint32_t serial = sb_next_serial();
    resource->connection = socket;
    socket_store_add(context->name, op->index, socket);
    if (resource->backend)
        resource->backend->serial = serial;
    if (kind_bag(context))
        atomic_store(&sb_slot_at(kind_bag(context), op->index)->serial, serial);
    op->timeout.on_time = record_and_log_in;
    record_and_log_in(&op->timeout);
}

/* The server counts it from now on, whatever becomes of the handshake or the login. */
static int count_connection(struct connection_op *op, int socket, struct sb_error *error)
{
    sb_close(&resource_of(op)->connection);
    resource_of(op)->connection = socket;
    struct connection_id id = connection_id_of(socket);
    return connection_record(op->context, op->index, &id, error);
}

static void on_connector_done(struct connector_call *call, const int fds[CONNECTOR_FDS],
                              const struct postgres_session *session,
                              const struct sb_error *failure)
{
    struct connection_op *op = CONTAINER_OF(call, struct connection_op, connector);
    struct slot_resource *resource = resource_of(op);
    if (!session) {
        struct sb_error ignored;
        if (fds[CONNECTOR_FD_SERVER] >= 0)
            count_connection(op, fds[CONNECTOR_FD_SERVER], &ignored);
        end(op, failure);
        return;
    }
    sb_close(&resource->connection); /* the one that was dialled, of which this is a copy */
    resource->is_relayed = fds[CONNECTOR_FD_RELAY] >= 0;
    resource->beyond_relay = resource->is_relayed ? fds[CONNECTOR_FD_SERVER] : -1;
    if (resource->backend)
        resource->backend->session = *session;
    take_connection(op, fds[resource->is_relayed ? CONNECTOR_FD_RELAY : CONNECTOR_FD_SERVER]);
}

static int start_connector(struct connection_op *op, int socket, struct sb_error *error)
{
    return connector_start_for(op->context, &op->connector, socket, op->handshake.password,
                               secret_of(op, SB_SET_TLS_KEY_PASSWORD), error);
}

static void on_dialled(struct dial *dial, int socket, const struct sb_error *failure)
{
    struct connection_op *op = CONTAINER_OF(dial, struct connection_op, dial);
    if (socket < 0) {
        end(op, failure);
        return;
    }
    if (!op->needs_tls) {
        take_connection(op, socket);
        return;
    }
    struct sb_error error;
    if (count_connection(op, socket, &error) < 0 || start_connector(op, socket, &error) < 0)
        end(op, &error);
}

static bool is_broken(const struct kind_context *context, uint32_t index)
{
    struct pollfd closed = {.fd = context->resources[index].connection, .events = POLLRDHUP};
    return poll(&closed, 1, 0) > 0;
}

static int begin_dialling(struct connection_op *op, struct sb_error *error)
{
    const struct sb_settings *settings = op->context->settings;
    struct slot_resource *resource = resource_of(op);
    if (is_postgres(op->context)) {
        free(resource->backend);
        resource->backend = calloc(1, sizeof(*resource->backend));
        return resource->backend ? start_connector(op, -1, error)
                                 : sb_fail(error, -ENOMEM, "the daemon is out of memory");
    }
    struct sb_endpoint endpoint;
    int rc = sb_parse_endpoint(settings->text[SB_SET_CONNECT], &endpoint, error);
    if (rc == 0)
        rc = handshake_for_login(settings, endpoint.database, &op->handshake, error);
    if (rc < 0)
        return rc;
    op->needs_tls = endpoint.is_tls;
    dial_start(&op->dial, &endpoint, op->deadline_ns - sb_now_ns());
    return 0;
}

static int begin_pinging(struct connection_op *op, struct sb_error *error)
{
    const struct sb_settings *settings = op->context->settings;
    const struct slot_resource *resource = resource_of(op);
    int rc = 0;
    if (resource->backend)
        postgres_ping(resource->backend->session.role, &op->handshake);
    else
        rc = handshake_for_ping(settings, &op->handshake, error);
    return rc < 0 ? rc : send_and_await_reply(op, error);
}

static void on_password_for_login(struct password_request *request, const char *password,
                                  const struct sb_error *failure)
{
    struct connection_op *op = take_password(request, password);
    struct sb_error error;
    if (!password || begin_dialling(op, &error) < 0)
        end(op, password ? &error : failure);
}

static enum slot_op_result start(struct kind_context *context, uint32_t index, enum slot_op type,
                                 bool revoked)
{
    if (type == SLOT_OP_DESTROY)
        return connection_close(context, index, revoked);
    struct sb_error error = {"the daemon is out of memory"};
    struct connection_op *op = malloc(sizeof(*op));
    if (!op)
        return context->explain(context, &error);
    *op = (struct connection_op){.context = context,
                                 .index = index,
                                 .password.on_done = on_password_for_login,
                                 .dial = {.on_done = on_dialled, .socket.fd = -1},
                                 .connector.on_done = on_connector_done,
                                 .socket.fd = -1,
                                 .deadline_ns =
                                     sb_now_ns() + setting_ns(context, SB_SET_CONNECT_TIMEOUT)};
    context->resources[index].op_data = op;
    op->name = type == SLOT_OP_CHECK ? "ping" : "handshake";
    const char *password = secret_of(op, SB_SET_PASSWORD);
    keep_password(op, password);
    int rc = 0;
    if (type == SLOT_OP_CHECK)
        rc = begin_pinging(op, &error);
    else if (!password && context->settings->text[SB_SET_PASSWORD_FILE])
        rc = read_password(op, &error);
    else
        rc = begin_dialling(op, &error);
    if (rc == 0)
        return SLOT_OP_STARTED;
    free_op(op);
    return context->explain(context, &error);
}

static int recover_socket(struct kind_context *context, uint32_t index, uint64_t inode)
{
    int socket = socket_store_take(inode);
    if (socket < 0)
        socket = context->copy_socket(context, inode);
    if (socket >= 0)
        socket_store_add(context->name, index, socket);
    return socket;
}

/*
 * An earlier daemon's connection lives on in the members' copies. We get one where we can, so as
 * to end it; where we cannot, each member does when it next uses the pool.
 * Either way its slot stays out of use until the server has closed it.
 */
static enum adoption adopt(struct kind_context *context, uint32_t index, struct sb_word word,
                           int64_t *age_ns)
{
    (void)age_ns;
    struct slot_resource *resource = &context->resources[index];
    resource->beyond_relay = -1;
    struct journal_entry entry = journal_read(context->journal, index);
    if (!entry.made && word.state == SB_PARKED)
        return ADOPTED_NOTHING;
    if (entry.socket_inode)
        resource->connection = recover_socket(context, index, entry.socket_inode);
    resource->is_relayed = resource->connection >= 0 && entry.is_relayed;
    if (entry.socket_inode && entry.key.secret_length &&
        (resource->backend = malloc(sizeof(*resource->backend))))
        *resource->backend = (struct backend){.serial = entry.serial, .session.key = entry.key};
    if (kind_bag(context))
        atomic_store(&sb_slot_at(kind_bag(context), index)->uses, SB_LAST_USE);
    return ADOPTED_BROKEN;
}

static void release(struct kind_context *context)
{
    for (uint32_t index = 0; index < context->count; index++) {
        const struct slot_resource *resource = &context->resources[index];
        if (resource->op_data && resource->op == SLOT_OP_DESTROY)
            connection_close_cancel(context, index);
        else if (resource->op_data)
            free_op(resource->op_data);
    }
    connections_close_idle(context);
}

const struct kind_ops connection_ops = {.keeps_journal = true,
                                        .start = start,
                                        .adopt = adopt,
                                        .release = release,
                                        .is_broken = is_broken};
