#include "daemon/api/server.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "daemon/api/requests.h"
#include "daemon/os/log.h"

#ifndef SO_PASSRIGHTS
#define SO_PASSRIGHTS 83 /* Linux 6.16 */
#endif

#define SILENCE_NS (5 * SB_SECOND)
#define ACCEPTS_PER_TURN 16 /* then deaths get their turn */
#define ACCEPT_AGAIN_NS (10 * SB_MS)

/* One whose request has not come yet. */
struct connection {
    struct watcher socket;
    struct timer silence;
    TAILQ_ENTRY(connection) link;
};

static TAILQ_HEAD(, connection) silent = TAILQ_HEAD_INITIALIZER(silent); /* oldest first */
static struct watcher listener = {.fd = -1};

/* True if the socket has been dealt with, and is no longer ours. */
static bool read_request(struct watcher *socket)
{
    static alignas(struct sb_control_request) char
        packet[sizeof(struct sb_control_request) + SB_ENVIRONMENT_SIZE + SB_SETTINGS_SIZE];
    ssize_t length = recv(socket->fd, packet, sizeof(packet), MSG_DONTWAIT | MSG_TRUNC);
    if (length < 0 && errno == EAGAIN)
        return false;
    loop_unwatch(socket);
    if (length > 0)
        request_serve(sb_take_fd(&socket->fd), packet,
                      (size_t)length > sizeof(packet) ? 0 : (size_t)length);
    sb_close(&socket->fd);
    return true;
}

static void drop(struct connection *connection)
{
    TAILQ_REMOVE(&silent, connection, link);
    connection_counts.silent--;
    timer_stop(&connection->silence);
    loop_close_watcher(&connection->socket);
    free(connection);
}

/* While it is served it is not counted as silent, just as one that spoke at once is not. */
static bool hear(struct connection *connection)
{
    connection_counts.silent--;
    bool heard = read_request(&connection->socket);
    connection_counts.silent++;
    return heard;
}

static void on_request(struct watcher *socket)
{
    struct connection *connection = CONTAINER_OF(socket, struct connection, socket);
    if (hear(connection))
        drop(connection);
}

/* A real client that is dropped connects again. */
static void give_up_on(struct connection *connection)
{
    struct peer peer;
    if (!hear(connection) && peer_identify(connection->socket.fd, &peer) == 0)
        log_seldom("dropped a connection from pid %d (uid %u), which sent nothing", peer.pid,
                   peer.uid);
    drop(connection);
}

static void on_silence(struct timer *timer)
{
    give_up_on(CONTAINER_OF(timer, struct connection, silence));
}

static void await_request(int fd)
{
    if (connection_counts.silent >= descriptors_connection_limit())
        give_up_on(TAILQ_FIRST(&silent));
    struct connection *connection = malloc(sizeof(*connection));
    if (!connection) {
        close(fd);
        return;
    }
    *connection = (struct connection){.socket = {fd, on_request}, .silence.on_time = on_silence};
    TAILQ_INSERT_TAIL(&silent, connection, link);
    connection_counts.silent++;
    timer_start(&connection->silence, SILENCE_NS);
    if (loop_watch(&connection->socket) < 0)
        drop(connection);
}

static void accept_again(struct timer *timer)
{
    if (loop_watch(&listener) < 0)
        timer_start(timer, ACCEPT_AGAIN_NS);
}

static struct timer resting = {.on_time = accept_again};

static void on_connection(struct watcher *watcher)
{
    for (int turn = 0; turn < ACCEPTS_PER_TURN; turn++) {
        struct watcher socket = {accept4(watcher->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK),
                                 NULL};
        if (socket.fd >= 0) {
            if (!read_request(&socket))
                await_request(socket.fd);
            continue;
        }
        if (errno != EAGAIN && errno != ECONNABORTED) {
            log_seldom("cannot accept a connection: %m");
            loop_unwatch(watcher); /* it stays readable, and the loop must not spin */
            timer_start(&resting, ACCEPT_AGAIN_NS);
        }
        return;
    }
}

/* By no path but the name, and with its mode set beforehand: a path can be made to lead elsewhere.
 */
static bool bind_in_directory(int fd)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX, .sun_path = SB_SOCKET_FILE};
    bool bound = fchmod(fd, 0666) == 0 && fchdir(store.directory) == 0 &&
                 bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0;
    return chdir("/") == 0 && bound;
}

int server_open(struct sb_error *error)
{
    SB_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* Dropping a descriptor that a client sent can block, so refuse them where the kernel can. */
    setsockopt(fd, SOL_SOCKET, SO_PASSRIGHTS, &(int){0}, sizeof(int));
    unlinkat(store.directory, SB_SOCKET_FILE, 0);
    if (fd < 0 || !bind_in_directory(fd) || listen(fd, SOMAXCONN) < 0)
        return sb_fail_errno(error, "cannot listen on %s/" SB_SOCKET_FILE, store.run_dir.path);
    loop_close_watcher(&listener);
    timer_stop(&resting);
    listener = (struct watcher){sb_take_fd(&fd), on_connection};
    return loop_watch(&listener) < 0 ? sb_fail(error, -ENOMEM, "out of memory") : 0;
}

void server_mend(void)
{
    struct sb_error error;
    if (!file_exists(store.directory, SB_SOCKET_FILE) && server_open(&error) < 0)
        log_seldom("%s", error.text);
}

void server_close(void)
{
    if (listener.fd >= 0)
        unlinkat(store.directory, SB_SOCKET_FILE, 0);
    loop_close_watcher(&listener);
    while (!TAILQ_EMPTY(&silent))
        drop(TAILQ_FIRST(&silent));
}
