#include "daemon/os/postgres_cancel.h"

#include <string.h>
#include <sys/socket.h>

#include "common/cleanup.h"
#include "daemon/os/half_close.h"

void postgres_cancel_stop(struct postgres_cancel *cancel)
{
    if (postgres_cancel_is_running(cancel))
        loop_close_watcher(&cancel->socket);
    timer_stop(&cancel->timeout);
}

static void finish(struct postgres_cancel *cancel, bool timed_out)
{
    timer_stop(&cancel->timeout);
    loop_close_watcher(&cancel->socket);
    cancel->timed_out = timed_out;
    cancel->on_done(cancel);
}

static void on_time(struct timer *timer)
{
    struct postgres_cancel *cancel = CONTAINER_OF(timer, struct postgres_cancel, timeout);
    finish(cancel, cancel->socket.fd >= 0);
}

/* The server sends nothing, and closes once it has signalled the back end. */
static void on_readable(struct watcher *socket)
{
    if (!drain(socket->fd))
        finish(CONTAINER_OF(socket, struct postgres_cancel, socket), false);
}

static void on_connected(struct watcher *socket)
{
    struct postgres_cancel *cancel = CONTAINER_OF(socket, struct postgres_cancel, socket);
    struct {
        uint32_t length;
        uint32_t code;
        uint32_t pid;
        char secret[sizeof(cancel->key.secret)];
    } request;
    uint32_t length = 3 * sizeof(uint32_t) + cancel->key.secret_length;
    request.length = htonl(length);
    request.code = htonl(POSTGRES_CANCEL_CODE);
    request.pid = htonl(cancel->key.pid);
    memcpy(request.secret, cancel->key.secret, sizeof(request.secret));
    loop_unwatch(socket);
    socket->on_ready = on_readable;
    if (send(socket->fd, &request, length, MSG_NOSIGNAL) != length || loop_watch(socket) < 0)
        finish(cancel, false);
}

void postgres_cancel_start(struct postgres_cancel *cancel, const struct backend_key *key,
                           int64_t timeout_ns)
{
    int fd = socket(key->address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    cancel->key = *key;
    cancel->socket = (struct watcher){fd, on_connected};
    cancel->timeout.on_time = on_time;
    bool is_begun =
        fd >= 0 && key->secret_length <= sizeof(key->secret) &&
        (connect(fd, &key->address.any, key->address_length) == 0 || errno == EINPROGRESS) &&
        loop_watch_writable(&cancel->socket) == 0;
    if (!is_begun)
        sb_close(&cancel->socket.fd);
    timer_start(&cancel->timeout, is_begun ? timeout_ns : 0);
}
