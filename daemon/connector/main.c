/*
 * A connector makes one pool's connections for the daemon, which starts it in the environment of
 * whoever set the pool's `connect`. It logs in to PostgreSQL, or begins TLS, and hands the socket
 * over. A TLS session cannot be handed over, so the connector relays it to a socket pair.
 *
 * One thread relays them all, since a wake-up costs more than a message, and several messages can
 * then share one. The connector exits as soon as it has nothing to do.
 */
#include <fcntl.h>
#include <malloc.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>

#include "common/cleanup.h"
#include "daemon/connector/call.h"
#include "daemon/connector/postgres.h"
#include "daemon/connector/privileges.h"

#define REQUESTS STDIN_FILENO
#define EXIT_USAGE 2
#define BATCH 64

static int epoll = -1;
static int finished[2];
static unsigned call_count;
static unsigned relay_count;
static bool takes_requests = true;

/* No library may say goodbye to a server, or wait for a thread that is hung. */
static _Noreturn void quit(int status, const char *words)
{
    fputs(words, stderr);
    _exit(status);
}

/* Before there is a second thread, since each has its own capabilities. */
static void take_on_pool(struct call *first)
{
    struct sb_error failure;
    if (connector_drop_privileges(first->request.user, &failure) < 0) {
        call_refuse(first, &failure);
        quit(EXIT_FAILURE, "");
    }
    postgres_set_defaults(&first->request);
}

static bool daemon_has_gone(int cause)
{
    return cause == EPIPE || cause == ECONNRESET;
}

/* Gives 0, or why there was no request. */
static int take_request(bool is_first)
{
    struct call *call = malloc(sizeof(*call));
    if (!call)
        quit(EXIT_FAILURE, "out of memory\n");
    int cause =
        connector_receive(REQUESTS, &call->request, sizeof(call->request), call->fds) ? 0 : errno;
    if (is_first && daemon_has_gone(cause))
        quit(EXIT_SUCCESS, "");
    if (is_first && (cause || call->request.protocol != CONNECTOR_PROTOCOL))
        quit(EXIT_USAGE, "only a slotbagd of the same release can use this program; after an "
                         "upgrade, restart the daemon\n");
    if (cause) {
        free(call);
        return cause;
    }
    if (is_first)
        take_on_pool(call);
    call->finished = finished[1];
    call_count += call_start(call);
    return 0;
}

/* The daemon has gone, or has given up on the calls that are left. */
static void on_request(void)
{
    if (!daemon_has_gone(take_request(false)))
        return;
    takes_requests = false;
    epoll_ctl(epoll, EPOLL_CTL_DEL, REQUESTS, NULL);
}

static void on_calls_finished(void)
{
    for (void *relay = NULL; read(finished[0], &relay, sizeof(relay)) > 0; call_count--)
        relay_count += relay && relay_start(relay, epoll);
}

/* A request that is sent from now on fails, and the daemon starts another connector for it. */
static void refuse_more_requests(void)
{
    shutdown(REQUESTS, SHUT_RD);
    while (take_request(false) == 0) {
    }
    epoll_ctl(epoll, EPOLL_CTL_DEL, REQUESTS, NULL);
}

static void serve_batch(void)
{
    struct epoll_event events[BATCH];
    int count = epoll_wait(epoll, events, BATCH, -1);
    int of_relays = 0;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == finished)
            on_calls_finished();
        else if (events[i].data.ptr)
            events[of_relays++] = events[i];
        else
            on_request();
    }
    relay_count -= relays_serve(events, of_relays);
}

static bool watch(int fd, void *data)
{
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = data};
    return epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

/* Its argument is the pool's name, which is there only for process lists. */
int main(void)
{
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGPIPE, SIG_IGN);
    mallopt(M_ARENA_MAX, 1); /* so that what a call frees can be used again */
    epoll = epoll_create1(EPOLL_CLOEXEC);
    if (epoll < 0 || pipe2(finished, O_CLOEXEC) < 0 ||
        fcntl(finished[0], F_SETFL, O_NONBLOCK) < 0 || !watch(finished[0], finished))
        quit(EXIT_FAILURE, "out of descriptors\n");
    poll(&(struct pollfd){.fd = REQUESTS, .events = POLLIN}, 1, isatty(REQUESTS) ? 0 : -1);
    take_request(true);
    watch(REQUESTS, NULL);
    while (relay_count || (call_count && takes_requests)) {
        serve_batch();
        if (!relay_count && !call_count)
            refuse_more_requests();
    }
    quit(EXIT_SUCCESS, "");
}
