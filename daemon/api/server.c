#include "daemon/api/server.h"

#include <sys/socket.h>

#include "common/cleanup.h"
#include "daemon/api/access.h"
#include "daemon/api/dispatch.h"
#include "daemon/os/listener.h"
#include "daemon/os/log.h"

#define SILENCE_NS (5 * SB_SECOND)

/*
 * Reading changes nothing, yet a report must not show a holder that had died, or closed the pool,
 * before it was asked for. So its request waits while the loop finishes its turn, polls for such
 * events, and fires their timers, of which one may start another.
 */
#define TURNS_BEFORE_REPORT 4
#define NEXT_TURN_NS 1

/* A connection whose request has not come yet, or is for a report and waits its turn. */
struct connection {
    struct watcher socket;
    struct timer timer;
    unsigned turns_left; /* 0 until the request for a report has come */
    struct sb_control_request report;
    TAILQ_ENTRY(connection) link;
};

static TAILQ_HEAD(, connection) silent = TAILQ_HEAD_INITIALIZER(silent); /* oldest first */

/* True if the socket has been dealt with, and is no longer ours. */
static bool read_request(struct connection *connection)
{
    static union {
        struct sb_control_request head;
        char bytes[sizeof(struct sb_control_request) + SB_MAX_COMMAND + SB_ENVIRONMENT_SIZE +
                   SB_SETTINGS_SIZE];
    } packet;
    struct watcher *socket = &connection->socket;
    if (connection->turns_left) {
        dispatch_request(sb_take_fd(&socket->fd), (char *)&connection->report, sizeof(packet.head));
        return true;
    }
    ssize_t length = recv(socket->fd, &packet, sizeof(packet), MSG_DONTWAIT | MSG_TRUNC);
    if (length < 0 && errno == EAGAIN)
        return false;
    loop_unwatch(socket);
    if (length == sizeof(packet.head) &&
        (packet.head.op == SB_OP_STATUS || packet.head.op == SB_OP_METRICS ||
         packet.head.op == SB_OP_HISTORY)) {
        connection->report = packet.head;
        connection->turns_left = TURNS_BEFORE_REPORT;
        return false;
    }
    if (length > 0)
        dispatch_request(sb_take_fd(&socket->fd), packet.bytes,
                         (size_t)length > sizeof(packet) ? 0 : (size_t)length);
    sb_close(&socket->fd);
    return true;
}

static void drop(struct connection *connection)
{
    TAILQ_REMOVE(&silent, connection, link);
    connection_counts.silent--;
    timer_stop(&connection->timer);
    loop_close_watcher(&connection->socket);
    free(connection);
}

/* While it is served it is not counted as silent, just as one that spoke at once is not. */
static bool try_to_serve(struct connection *connection)
{
    connection_counts.silent--;
    bool served = read_request(connection);
    connection_counts.silent++;
    return served;
}

static void on_request(struct watcher *socket)
{
    struct connection *connection = CONTAINER_OF(socket, struct connection, socket);
    if (try_to_serve(connection))
        drop(connection);
    else if (connection->turns_left)
        timer_start(&connection->timer, NEXT_TURN_NS);
}

/* A real client that is dropped connects again. */
static void serve_or_drop(struct connection *connection)
{
    struct peer peer;
    bool served = try_to_serve(connection) || (connection->turns_left && try_to_serve(connection));
    if (!served && peer_identify(connection->socket.fd, &peer) == 0)
        log_seldom("dropped a connection from pid %d (uid %u), which sent nothing", peer.pid,
                   peer.uid);
    drop(connection);
}

static void on_time(struct timer *timer)
{
    struct connection *connection = CONTAINER_OF(timer, struct connection, timer);
    if (connection->turns_left > 1) {
        connection->turns_left--;
        timer_start(timer, NEXT_TURN_NS);
    } else {
        serve_or_drop(connection);
    }
}

static void keep(const struct connection *accepted)
{
    if (connection_counts.silent >= descriptors_connection_limit())
        serve_or_drop(TAILQ_FIRST(&silent));
    struct connection *connection = malloc(sizeof(*connection));
    if (!connection) {
        close(accepted->socket.fd);
        return;
    }
    *connection = *accepted;
    TAILQ_INSERT_TAIL(&silent, connection, link);
    connection_counts.silent++;
    timer_start(&connection->timer, connection->turns_left ? NEXT_TURN_NS : SILENCE_NS);
    if (!connection->turns_left && loop_watch(&connection->socket) < 0)
        drop(connection);
}

static void on_accepted(int fd)
{
    struct connection accepted = {.socket = {fd, on_request}, .timer.on_time = on_time};
    if (!read_request(&accepted))
        keep(&accepted);
}

static struct listener listener = {
    .name = SB_SOCKET_FILE, .type = SOCK_SEQPACKET, .on_accepted = on_accepted, .socket.fd = -1};

int server_open(struct sb_error *error)
{
    return listener_open(&listener, store.directory, store.run_dir.path, error);
}

void server_close(void)
{
    listener_close(&listener, store.directory);
    while (!TAILQ_EMPTY(&silent))
        drop(TAILQ_FIRST(&silent));
}
