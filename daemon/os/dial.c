#include "daemon/os/dial.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/un.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/os/descriptors.h"
#include "daemon/os/task.h"

struct lookup {
    struct blocking_task task;
    struct dial *dial;
    struct sb_endpoint endpoint;
    struct addrinfo *addresses;
    int rc;
};

void dial_cancel(struct dial *dial)
{
    if (dial->lookup)
        blocking_task_cancel(&dial->lookup->task);
    dial->lookup = NULL;
    if (dial->addresses)
        freeaddrinfo(dial->addresses);
    dial->addresses = NULL;
    timer_stop(&dial->timer);
    loop_close_watcher(&dial->socket);
}

static void finish(struct dial *dial, int socket)
{
    dial_cancel(dial);
    dial->on_done(dial, socket, &dial->error);
}

static void blame(struct dial *dial, const char *step, const char *cause)
{
    const struct sb_endpoint *to = &dial->endpoint;
    sb_fail(&dial->error, 0, "cannot %s %.100s%s%s: %s", step, to->host,
            to->is_unix ? "" : " port ", to->is_unix ? "" : to->port, cause);
}

static bool begin_connecting(struct dial *dial, const struct sockaddr *address, socklen_t size)
{
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    dial->socket.fd = fd;
    if (fd >= 0 && descriptors_check(fd, &dial->error) < 0) {
        sb_close(&dial->socket.fd);
        return false;
    }
    if (fd >= 0 && address->sa_family != AF_UNIX) {
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    }
    if (fd >= 0 && (connect(fd, address, size) == 0 || errno == EINPROGRESS) &&
        loop_watch_writable(&dial->socket) == 0)
        return true;
    blame(dial, "connect to", strerrordesc_np(errno));
    sb_close(&dial->socket.fd);
    return false;
}

/* Each address gets its share of the time that is left, so a dead one does not use it all. */
static void try_next_address(struct dial *dial)
{
    timer_stop(&dial->timer);
    loop_close_watcher(&dial->socket);
    while (dial->next && sb_now_ns() < dial->deadline_ns) {
        const struct addrinfo *address = dial->next;
        dial->next = address->ai_next;
        if (!begin_connecting(dial, address->ai_addr, address->ai_addrlen))
            continue;
        timer_start(&dial->timer, (dial->deadline_ns - sb_now_ns()) / (dial->next ? 2 : 1));
        return;
    }
    finish(dial, -1);
}

static void on_writable(struct watcher *socket)
{
    struct dial *dial = CONTAINER_OF(socket, struct dial, socket);
    int cause = 0;
    getsockopt(socket->fd, SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof(cause)});
    if (cause) {
        blame(dial, "connect to", strerrordesc_np(cause));
        try_next_address(dial);
        return;
    }
    loop_unwatch(socket);
    finish(dial, sb_take_fd(&socket->fd));
}

static int resolve(const struct sb_endpoint *endpoint, int flags, struct addrinfo **addresses)
{
    struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV | flags};
    return getaddrinfo(endpoint->host, endpoint->port, &wanted, addresses);
}

static void look_up(struct blocking_task *task)
{
    struct lookup *lookup = CONTAINER_OF(task, struct lookup, task);
    lookup->rc = resolve(&lookup->endpoint, 0, &lookup->addresses);
}

static void on_looked_up(struct blocking_task *task, bool timed_out)
{
    struct lookup *lookup = CONTAINER_OF(task, struct lookup, task);
    struct dial *dial = lookup->dial;
    dial->lookup = NULL;
    if (timed_out || lookup->rc != 0) {
        blame(dial, "resolve", timed_out ? "timed out" : gai_strerror(lookup->rc));
    } else {
        dial->next = dial->addresses = lookup->addresses;
        lookup->addresses = NULL;
    }
    try_next_address(dial);
}

static void release_lookup(struct blocking_task *task)
{
    struct lookup *lookup = CONTAINER_OF(task, struct lookup, task);
    if (lookup->rc == 0 && lookup->addresses)
        freeaddrinfo(lookup->addresses);
    free(lookup);
}

static bool begin_lookup(struct dial *dial)
{
    struct lookup *lookup = malloc(sizeof(*lookup));
    if (lookup)
        *lookup = (struct lookup){
            .task = {.work = look_up, .on_done = on_looked_up, .release = release_lookup},
            .dial = dial,
            .endpoint = dial->endpoint};
    if (!lookup || !blocking_task_start(&lookup->task, dial->deadline_ns - sb_now_ns())) {
        free(lookup);
        blame(dial, "resolve", "too many look-ups are under way");
        return false;
    }
    dial->lookup = lookup;
    return true;
}

static void on_time(struct timer *timer)
{
    struct dial *dial = CONTAINER_OF(timer, struct dial, timer);
    bool is_first = !dial->begun;
    dial->begun = true;
    blame(dial, "connect to", "timed out");
    if (!is_first) {
        try_next_address(dial);
    } else if (dial->endpoint.is_unix) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        memcpy(address.sun_path, dial->endpoint.host, sizeof(address.sun_path) - 1);
        if (begin_connecting(dial, (struct sockaddr *)&address, sizeof(address)))
            timer_start(timer, dial->deadline_ns - sb_now_ns());
        else
            finish(dial, -1);
    } else if (resolve(&dial->endpoint, AI_NUMERICHOST, &dial->addresses) == 0) {
        dial->next = dial->addresses;
        try_next_address(dial);
    } else if (!begin_lookup(dial)) {
        finish(dial, -1);
    }
}

void dial_start(struct dial *dial, const struct sb_endpoint *endpoint, int64_t timeout_ns)
{
    dial->endpoint = *endpoint;
    dial->socket = (struct watcher){.fd = -1, .on_ready = on_writable};
    dial->timer.on_time = on_time;
    dial->deadline_ns = sb_now_ns() + timeout_ns;
    timer_start(&dial->timer, 0);
}
