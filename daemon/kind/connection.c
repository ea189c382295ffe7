#include "daemon/kind/connection.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/kind/connection_close.h"
#include "daemon/kind/handshake.h"
#include "daemon/os/dial.h"
#include "daemon/store/slot_journal.h"

#define ACCEPT_POLLS 100 /* a millisecond apart */

struct connection_op {
    struct kind_context *context;
    uint32_t index;
    const char *name; /* "handshake" or "ping", for errors */
    struct password_request password;
    struct dial dial;
    struct handshake handshake;
    struct watcher socket; /* the slot's connection */
    struct timer timeout;
    int64_t deadline_ns;
    unsigned accept_polls;
};

static void free_op(struct connection_op *op)
{
    op->context->resources[op->index].op_data = NULL;
    loop_unwatch(&op->socket);
    timer_stop(&op->timeout);
    password_cancel(&op->password);
    dial_cancel(&op->dial);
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
                         setting_ns(op->context, SB_SET_CONNECT_TIMEOUT), error);
}

static struct connection_op *take_password(struct password_request *request, const char *password)
{
    struct connection_op *op = CONTAINER_OF(request, struct connection_op, password);
    snprintf(op->handshake.password, PASSWORD_SIZE, "%s", password ? password : "");
    return op;
}

static void end_with_quote(struct connection_op *op)
{
    char quote[128];
    handshake_quote(op->context->settings, &op->handshake, quote, sizeof(quote));
    struct sb_error failure;
    sb_fail(&failure, 0, "the %s got the wrong reply: %s", op->name, quote);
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
    op->socket =
        (struct watcher){.fd = op->context->resources[op->index].connection, .on_ready = on_reply};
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
    struct connection_id id = connection_id_of(op->context->resources[op->index].connection);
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

static void on_dialled(struct dial *dial, int socket, const struct sb_error *failure)
{
    struct connection_op *op = CONTAINER_OF(dial, struct connection_op, dial);
    struct kind_context *context = op->context;
    if (socket < 0) {
        end(op, failure);
        return;
    }
    context->resources[op->index].connection = socket;
    if (kind_bag(context))
        atomic_store(&sb_slot_at(kind_bag(context), op->index)->serial, sb_next_serial());
    op->timeout.on_time = record_and_log_in;
    record_and_log_in(&op->timeout);
}

static bool is_broken(const struct kind_context *context, uint32_t index)
{
    struct pollfd closed = {.fd = context->resources[index].connection, .events = POLLRDHUP};
    return poll(&closed, 1, 0) > 0;
}

static int begin_dialling(struct connection_op *op, struct sb_error *error)
{
    const struct sb_settings *settings = op->context->settings;
    struct sb_endpoint endpoint;
    int rc = handshake_for_login(settings, &op->handshake, error);
    if (rc == 0)
        rc = sb_parse_endpoint(settings->text[SB_SET_CONNECT], &endpoint, error);
    if (rc == 0)
        dial_start(&op->dial, &endpoint, op->deadline_ns - sb_now_ns());
    return rc;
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
                                 .socket.fd = -1,
                                 .deadline_ns =
                                     sb_now_ns() + setting_ns(context, SB_SET_CONNECT_TIMEOUT)};
    context->resources[index].op_data = op;
    op->name = type == SLOT_OP_CHECK ? "ping" : "handshake";
    int rc = 0;
    if (type != SLOT_OP_CHECK)
        rc = context->settings->text[SB_SET_PASSWORD_FILE] ? read_password(op, &error)
                                                           : begin_dialling(op, &error);
    else if ((rc = handshake_for_ping(context->settings, &op->handshake, &error)) >= 0)
        rc = send_and_await_reply(op, &error);
    if (rc == 0)
        return SLOT_OP_STARTED;
    free_op(op);
    return context->explain(context, &error);
}

/*
 * An earlier daemon's connection lives on in the members' copies. We take one of those where we
 * may, so as to end it; where we may not, each member does when it next uses the pool.
 * Either way its slot stays out of use until the server has closed it.
 */
static enum adoption adopt(struct kind_context *context, uint32_t index, struct sb_word word,
                           int64_t *age_ns)
{
    (void)age_ns;
    struct journal_entry entry = journal_read(context->journal, index);
    if (!entry.made && word.state == SB_PARKED)
        return ADOPTED_NOTHING;
    if (entry.socket_inode)
        context->resources[index].connection = context->copy_socket(context, entry.socket_inode);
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
