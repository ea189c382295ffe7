#include "daemon/os/listener.h"

#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/os/files.h"
#include "daemon/os/log.h"

#ifndef SO_PASSRIGHTS
#define SO_PASSRIGHTS 83 /* Linux 6.16 */
#endif

#define ACCEPTS_PER_TURN 16 /* then deaths get their turn */
#define ACCEPT_AGAIN_NS (10 * SB_MS)

static TAILQ_HEAD(, listener) listeners = TAILQ_HEAD_INITIALIZER(listeners);

static void accept_again(struct timer *timer)
{
    if (loop_watch(&CONTAINER_OF(timer, struct listener, resting)->socket) < 0)
        timer_start(timer, ACCEPT_AGAIN_NS);
}

static void on_connection(struct watcher *socket)
{
    struct listener *listener = CONTAINER_OF(socket, struct listener, socket);
    for (int turn = 0; turn < ACCEPTS_PER_TURN; turn++) {
        int fd = accept4(socket->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd >= 0) {
            listener->on_accepted(fd);
            continue;
        }
        if (errno != EAGAIN && errno != ECONNABORTED) {
            log_seldom("cannot accept a connection: %m");
            loop_unwatch(socket); /* it stays readable, and the loop must not spin */
            timer_start(&listener->resting, ACCEPT_AGAIN_NS);
        }
        return;
    }
}

/* Uses a bare name, and sets the mode beforehand, since a path can be made to lead elsewhere. */
static bool bind_in_directory(int fd, int directory, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", name);
    bool bound = fchmod(fd, 0666) == 0 && fchdir(directory) == 0 &&
                 bind(fd, (struct sockaddr *)&address, sizeof(address)) == 0;
    return chdir("/") == 0 && bound;
}

int listener_open(struct listener *listener, int directory, const char *path,
                  struct sb_error *error)
{
    SB_AUTO_CLOSE int fd = socket(AF_UNIX, listener->type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* Dropping a descriptor that a client sent can block, so refuse them where the kernel can. */
    setsockopt(fd, SOL_SOCKET, SO_PASSRIGHTS, &(int){0}, sizeof(int));
    unlinkat(directory, listener->name, 0);
    if (fd < 0 || !bind_in_directory(fd, directory, listener->name) || listen(fd, SOMAXCONN) < 0)
        return sb_fail_errno(error, "cannot listen on %s/%s", path, listener->name);
    if (listener->socket.fd < 0)
        TAILQ_INSERT_TAIL(&listeners, listener, link);
    loop_close_watcher(&listener->socket);
    timer_stop(&listener->resting);
    listener->socket = (struct watcher){sb_take_fd(&fd), on_connection};
    listener->resting.on_time = accept_again;
    return loop_watch(&listener->socket) < 0 ? sb_fail(error, -ENOMEM, "out of memory") : 0;
}

void listener_mend(int directory, const char *path)
{
    struct listener *listener = NULL;
    TAILQ_FOREACH (listener, &listeners, link) {
        struct sb_error error;
        if (!file_exists(directory, listener->name) &&
            listener_open(listener, directory, path, &error) < 0)
            log_seldom("%s", error.text);
    }
}

void listener_close(struct listener *listener, int directory)
{
    if (listener->socket.fd < 0)
        return;
    TAILQ_REMOVE(&listeners, listener, link);
    unlinkat(directory, listener->name, 0);
    timer_stop(&listener->resting);
    loop_close_watcher(&listener->socket);
}
