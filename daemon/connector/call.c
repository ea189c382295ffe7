#include "daemon/connector/call.h"

#include <pthread.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/connector/postgres.h"
#include "daemon/connector/tls.h"

static void free_call(struct call *call)
{
    for (int i = 0; i < CONNECTOR_FDS; i++)
        sb_close(&call->fds[i]);
    explicit_bzero(call, sizeof(*call));
    free(call);
}

static void refuse(struct call *call, const struct sb_error *failure, int unclosed)
{
    struct connector_reply reply = {.outcome = CONNECTOR_FAILED, .failure = *failure};
    connector_send(call->fds[REQUEST_FD_REPLIES], &reply, sizeof(reply), (int[]){unclosed, -1});
    free_call(call);
}

void call_refuse(struct call *call, const struct sb_error *failure)
{
    refuse(call, failure, -1);
}

/* Gives the end to lend. */
static int add_relay(const struct call *call, const struct link *link, struct relay **relay,
                     struct sb_error *error)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
        return sb_fail_errno(error, "the connector cannot relay TLS");
    if ((*relay = relay_new(link, pair[0], call->request.timeout_ns)))
        return pair[1];
    close(pair[0]);
    close(pair[1]);
    return sb_fail(error, -ENOMEM, "the connector is out of memory");
}

/* If the daemon no longer waits, the socket that it would have lent is closed here. */
static struct relay *answer(struct call *call)
{
    int replies = call->fds[REQUEST_FD_REPLIES];
    struct connector_reply reply = {.outcome = CONNECTOR_CONNECTED};
    struct link link = {.socket = sb_take_fd(&call->fds[REQUEST_FD_DIALLED])};
    SB_AUTO_CLOSE int unclosed = -1;
    int rc = call->request.is_postgres
                 ? postgres_log_in(&call->request, replies, &link, &reply, &unclosed)
                 : tls_begin(&call->request, &link, &reply.failure);
    struct relay *relay = NULL;
    SB_AUTO_CLOSE int lent = -1;
    if (rc == 0 && link.tls)
        rc = lent = add_relay(call, &link, &relay, &reply.failure);
    if (rc < 0) {
        link.release(&link);
        refuse(call, &reply.failure, unclosed);
        return NULL;
    }
    connector_send(replies, &reply, sizeof(reply), (int[]){link.socket, lent});
    if (!relay)
        link.release(&link);
    free_call(call);
    return relay;
}

static void *run(void *call)
{
    int finished = ((struct call *)call)->finished;
    void *relay = answer(call);
    if (write(finished, &relay, sizeof(relay)) != sizeof(relay))
        abort();
    return NULL;
}

bool call_start(struct call *call)
{
    pthread_t thread;
    int cause = pthread_create(&thread, NULL, run, call);
    if (!cause)
        return pthread_detach(thread) == 0;
    struct sb_error failure;
    sb_fail(&failure, 0, "the connector cannot start a thread: %s", strerrordesc_np(cause));
    call_refuse(call, &failure);
    return false;
}
