#include "daemon/kind/connection_close.h"

#include <poll.h>
#include <string.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/os/postgres_cancel.h"
#include "daemon/store/slot_journal.h"
#include "daemon/store/socket_store.h"
#include "shm/connection_user.h"
#include "shm/slot.h"

#define LEAST_POLL_NS SB_MS
#define MOST_POLL_NS (250 * SB_MS)
#define IDLE_CLOSE_NS (20 * SB_MS) /* an idle back end has closed by then, and needs no cancel */
#define MOST_CANCEL_GAP_NS SB_SECOND
#define DESTROY_WAIT_NS (5 * SB_SECOND)
#define EXIT_WAIT_NS (500 * SB_MS) /* for all pools; a successor waits 1 s for the lock */

_Static_assert(sizeof(struct connection_id) <= sizeof(((struct journal_entry *)0)->unused),
               "it is kept in the entry's spare bytes");

struct closing {
    struct kind_context *context;
    uint32_t index;
    struct journal_entry entry;
    struct watcher socket; /* the slot's connection, from when we may read it */
    struct timer timer;
    int64_t began_ns;
    bool explained;
    struct postgres_cancel cancel;
    int64_t next_cancel_ns;
};

int connection_record(struct kind_context *context, uint32_t index, const struct connection_id *id,
                      struct sb_error *error)
{
    const struct slot_resource *resource = &context->resources[index];
    struct stat status = {0};
    fstat(resource->connection, &status);
    struct journal_entry entry = {.made = true, .socket_inode = status.st_ino};
    entry.is_relayed = resource->is_relayed;
    if (resource->backend) {
        entry.serial = resource->backend->serial;
        entry.key = resource->backend->session.key;
    }
    memcpy(entry.unused, id, sizeof(*id));
    return journal_write(context->journal, index, &entry, error);
}

/* Leaves the connection itself as it is. */
static void let_go(struct slot_resource *resource)
{
    sb_close(&resource->connection);
    sb_close(&resource->beyond_relay);
    resource->is_relayed = false;
    free(resource->backend);
    resource->backend = NULL;
}

static void forget(struct kind_context *context, uint32_t index)
{
    struct sb_error ignored;
    shutdown(context->resources[index].connection, SHUT_RDWR);
    shutdown(context->resources[index].beyond_relay, SHUT_RDWR);
    let_go(&context->resources[index]);
    socket_store_remove(context->name, index);
    journal_write(context->journal, index, &(struct journal_entry){0}, &ignored);
}

/* Reading beside a living holder would leave holes in its reply. */
static bool may_read(const struct kind_context *context, uint32_t index, bool revoked)
{
    if (!kind_bag(context))
        return !context->is_final && !context->has_member(context, SB_NONE, 0);
    struct sb_connection_user last = sb_connection_user_of(sb_slot_at(kind_bag(context), index));
    return !revoked || !last.is_using ||
           !context->has_member(context, last.member, last.incarnation);
}

/* A relay's end, which may be its death, says nothing of the server's. */
static bool relay_has_ended(const struct slot_resource *resource)
{
    return resource->is_relayed && server_end_of(resource->connection) == SERVER_END_CLOSED;
}

/* It has been stopped, or has nothing left to do but wait as we do. */
static bool relay_is_overdue(const struct closing *closing, int64_t waited_ns)
{
    const struct kind_context *context = closing->context;
    int socket = context->resources[closing->index].beyond_relay;
    return socket >= 0 && waited_ns >= setting_ns(context, SB_SET_CONNECT_TIMEOUT) &&
           !has_unsent_bytes(socket) && may_read(context, closing->index, closing->entry.revoked);
}

static void go_beyond_relay(struct kind_context *context, uint32_t index)
{
    struct slot_resource *resource = &context->resources[index];
    shutdown(resource->connection, SHUT_RDWR);
    close(resource->connection);
    resource->connection = sb_take_fd(&resource->beyond_relay);
    resource->is_relayed = false;
    if (resource->connection >= 0)
        half_close(resource->connection, setting_ns(context, SB_SET_CONNECT_TIMEOUT));
}

static enum server_end server_end(const struct slot_resource *resource,
                                  const struct journal_entry *entry)
{
    if (resource->is_relayed)
        return SERVER_END_OPEN;
    if (resource->connection >= 0)
        return server_end_of(resource->connection);
    struct connection_id id;
    memcpy(&id, entry->unused, sizeof(id));
    /* Release 0.1.0 recorded no id, and left its entry behind when it closed a connection. */
    bool has_id = entry->socket_inode && id.ends.own.any.sa_family != AF_UNSPEC;
    return has_id ? server_end_by_id(&id) : SERVER_END_CLOSED;
}

/*
 * A back end notices our close only between queries. A cancel that comes just before a query is
 * ignored, and one ends only one query of a pipeline, so they are repeated.
 */
static void cancel_when_due(struct closing *closing)
{
    struct kind_context *context = closing->context;
    const struct backend *backend = context->resources[closing->index].backend;
    int64_t now = sb_now_ns();
    if (!backend || !backend->session.key.secret_length || now < closing->next_cancel_ns ||
        postgres_cancel_is_running(&closing->cancel))
        return;
    int64_t gap_ns = IDLE_CLOSE_NS + (now - closing->began_ns) / 2;
    closing->next_cancel_ns = now + (gap_ns < MOST_CANCEL_GAP_NS ? gap_ns : MOST_CANCEL_GAP_NS);
    postgres_cancel_start(&closing->cancel, &backend->session.key,
                          setting_ns(context, SB_SET_CONNECT_TIMEOUT));
}

static bool is_time_to_give_up(const struct kind_context *context, enum server_end end,
                               int64_t waited_ns)
{
    int64_t close_timeout_ns = setting_ns(context, SB_SET_CLOSE_TIMEOUT);
    bool overdue = waited_ns >= setting_ns(context, SB_SET_CONNECT_TIMEOUT);
    return (close_timeout_ns && waited_ns >= close_timeout_ns) ||
           (end == SERVER_END_UNKNOWN && overdue) ||
           (context->is_final && (overdue || waited_ns >= DESTROY_WAIT_NS));
}

static void explain(struct closing *closing)
{
    struct kind_context *context = closing->context;
    closing->explained = true;
    struct sb_error cause;
    sb_fail(&cause, 0, "a slot is out of use until %s; close_timeout would limit the wait",
            context->resources[closing->index].connection >= 0
                ? "the server closes its old connection"
                : "an earlier daemon's connection is closed, which happens when each process that "
                  "has it next uses the pool or exits");
    context->explain(context, &cause);
}

/* Whether the slot may have a new connection. If not, a timer asks again. */
static bool is_closed(struct closing *closing)
{
    struct kind_context *context = closing->context;
    const struct slot_resource *resource = &context->resources[closing->index];
    int64_t waited_ns = sb_now_ns() - closing->began_ns;
    if (relay_has_ended(resource) || relay_is_overdue(closing, waited_ns)) {
        loop_unwatch(&closing->socket);
        closing->socket.fd = -1;
        go_beyond_relay(context, closing->index);
    }
    enum server_end end = server_end(resource, &closing->entry);
    if (end == SERVER_END_CLOSED && !postgres_cancel_is_running(&closing->cancel))
        return true;
    /* A hung server must not keep the pool from the host that has taken over. */
    bool may_fail_over = closing->cancel.timed_out && closing->cancel.key.has_other_hosts;
    if (may_fail_over || is_time_to_give_up(context, end, waited_ns)) {
        log_seldom("pool %s: gave up after %s on a connection that the server may still count",
                   context->name, sb_time_text(waited_ns).text);
        return true;
    }
    if (end != SERVER_END_CLOSED)
        cancel_when_due(closing);
    if (!closing->explained && waited_ns >= setting_ns(context, SB_SET_CONNECT_TIMEOUT))
        explain(closing);
    /* A server that is blocked in writing to us would never get to read our close. */
    int socket = resource->connection;
    if (closing->socket.fd < 0 && socket >= 0 &&
        may_read(context, closing->index, closing->entry.revoked)) {
        closing->socket.fd = socket;
        if (loop_watch(&closing->socket) < 0)
            closing->socket.fd = -1;
    }
    int64_t poll_ns = LEAST_POLL_NS + waited_ns / 4;
    timer_start(&closing->timer, poll_ns < MOST_POLL_NS ? poll_ns : MOST_POLL_NS);
    return false;
}

void connection_close_cancel(struct kind_context *context, uint32_t index)
{
    struct closing *closing = context->resources[index].op_data;
    context->resources[index].op_data = NULL;
    loop_unwatch(&closing->socket);
    timer_stop(&closing->timer);
    postgres_cancel_stop(&closing->cancel);
    free(closing);
}

static void on_time(struct timer *timer)
{
    struct closing *closing = CONTAINER_OF(timer, struct closing, timer);
    struct kind_context *context = closing->context;
    uint32_t index = closing->index;
    if (!is_closed(closing))
        return;
    connection_close_cancel(context, index);
    forget(context, index);
    context->op_ended(context, index, true);
}

static void on_readable(struct watcher *socket)
{
    if (drain(socket->fd))
        return;
    loop_unwatch(socket);
    on_time(&CONTAINER_OF(socket, struct closing, socket)->timer);
}

static void on_cancelled(struct postgres_cancel *cancel)
{
    on_time(&CONTAINER_OF(cancel, struct closing, cancel)->timer);
}

static bool was_in_use(const struct kind_context *context, uint32_t index)
{
    return !kind_bag(context) ||
           sb_connection_user_of(sb_slot_at(kind_bag(context), index)).is_using;
}

static void end_our_half(struct kind_context *context, uint32_t index)
{
    const struct sb_bag *bag = kind_bag(context);
    /* Tells the members that it has ended. Pairs with the load in drop_ended(). */
    if (bag && atomic_exchange(&sb_slot_at(bag, index)->serial, 0))
        atomic_fetch_add(&sb_header(bag)->closures, 1);
    if (context->resources[index].connection >= 0)
        half_close(context->resources[index].connection,
                   setting_ns(context, SB_SET_CONNECT_TIMEOUT));
}

enum slot_op_result connection_close(struct kind_context *context, uint32_t index, bool revoked)
{
    struct journal_entry entry = journal_read(context->journal, index);
    if (revoked) {
        struct sb_error ignored;
        entry.revoked = true;
        journal_write(context->journal, index, &entry, &ignored);
    }
    end_our_half(context, index);
    struct closing *closing = malloc(sizeof(*closing));
    if (closing) {
        *closing = (struct closing){.context = context,
                                    .index = index,
                                    .entry = entry,
                                    .socket = {.fd = -1, .on_ready = on_readable},
                                    .timer.on_time = on_time,
                                    .began_ns = sb_now_ns(),
                                    .cancel.on_done = on_cancelled};
        context->resources[index].op_data = closing;
        /* Even if it looks closed: a holder's death may have reset it, unknown to the back end. */
        if (was_in_use(context, index))
            cancel_when_due(closing);
        else
            closing->next_cancel_ns = closing->began_ns + IDLE_CLOSE_NS;
        if (!is_closed(closing))
            return SLOT_OP_STARTED;
        connection_close_cancel(context, index);
    }
    forget(context, index);
    return SLOT_OP_DONE;
}

/* Gives how many connections the server still has open. */
static uint32_t forget_closed(struct kind_context *context)
{
    uint32_t open = 0;
    for (uint32_t index = 0; index < context->count; index++) {
        const struct slot_resource *resource = &context->resources[index];
        if (resource->connection < 0)
            continue;
        struct journal_entry entry = journal_read(context->journal, index);
        if (may_read(context, index, entry.revoked))
            drain(resource->connection);
        if (relay_has_ended(resource))
            go_beyond_relay(context, index);
        if (server_end(resource, &entry) == SERVER_END_CLOSED)
            forget(context, index);
        else
            open++;
    }
    return open;
}

/* Holders keep their connections. What is still open stays in the journal, for the next daemon to
 * wait for. */
void connections_close_idle(struct kind_context *context)
{
    static int64_t deadline_ns;
    const struct sb_bag *bag = kind_bag(context);
    for (uint32_t index = 0; index < context->count; index++) {
        bool is_idle = bag && context->resources[index].connection >= 0;
        if (is_idle) {
            sb_slot_recall(bag, index);
            atomic_store(&sb_slot_at(bag, index)->uses, SB_LAST_USE);
            is_idle = !sb_read_word(bag, index).is_out;
        }
        if (is_idle)
            end_our_half(context, index);
        else
            let_go(&context->resources[index]);
    }
    while (forget_closed(context)) {
        deadline_ns = deadline_ns ? deadline_ns : sb_now_ns() + EXIT_WAIT_NS;
        if (sb_now_ns() >= deadline_ns)
            break;
        poll(NULL, 0, LEAST_POLL_NS / SB_MS);
    }
    for (uint32_t index = 0; index < context->count; index++)
        let_go(&context->resources[index]);
}
