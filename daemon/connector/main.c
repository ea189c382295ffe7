/*
 * The connector makes one connection for the daemon, which starts it in the environment of whoever
 * set the pool's `connect`. It logs in to PostgreSQL, or begins TLS, and hands the socket over. It
 * then exits, unless there is a TLS session, which cannot be handed over and so has to be relayed.
 *
 * With a process for each connection, libpq may block and may read its environment, the daemon can
 * end a hung attempt by a signal, and a crash costs one connection.
 */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>

#include "common/cleanup.h"
#include "daemon/connector/postgres.h"
#include "daemon/connector/privileges.h"
#include "daemon/connector/relay.h"
#include "daemon/connector/tls.h"

#define CHANNEL STDIN_FILENO
#define EXIT_USAGE 2

static const int no_fds[CONNECTOR_FDS] = {-1, -1};

static void ask_for_time(int64_t needs_ns)
{
    struct connector_reply reply = {.outcome = CONNECTOR_NEEDS_TIME, .needs_ns = needs_ns};
    connector_send(CHANNEL, &reply, sizeof(reply), no_fds);
}

static int connect_as_user(const struct connector_request *request, struct link *link,
                           struct connector_reply *reply)
{
    int rc = privileges_drop(request->user, &reply->failure);
    if (rc < 0)
        return rc;
    /* The next daemon would not know of this connection. A change of user clears the setting. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    rc = request->is_postgres ? postgres_log_in(request, ask_for_time, link, reply)
                              : tls_begin(request, link, &reply->failure);
    prctl(PR_SET_PDEATHSIG, 0);
    return rc;
}

static int serve(void)
{
    static struct connector_request request;
    static struct connector_reply reply;
    int fds[CONNECTOR_FDS];
    if (!connector_receive(CHANNEL, &request, sizeof(request), fds) ||
        request.protocol != CONNECTOR_PROTOCOL) {
        fputs("only a slotbagd of the same release can use this program; after an upgrade, restart "
              "the daemon\n",
              stderr);
        return EXIT_USAGE;
    }
    struct link link = {.socket = fds[CONNECTOR_FD_SERVER]};
    int rc = connect_as_user(&request, &link, &reply);
    int64_t timeout_ns = request.timeout_ns;
    explicit_bzero(&request, sizeof(request));

    int pair[2] = {-1, -1};
    if (rc == 0 && link.tls && (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) < 0 || chdir("/") < 0))
        rc = sb_fail_errno(&reply.failure, "cannot relay TLS");
    reply.outcome = rc == 0 ? CONNECTOR_CONNECTED : CONNECTOR_FAILED;
    const int made[CONNECTOR_FDS] = {link.socket, pair[1]};
    if (!connector_send(CHANNEL, &reply, sizeof(reply), rc == 0 ? made : no_fds) || pair[0] < 0)
        return EXIT_SUCCESS;
    close(pair[1]);
    close(CHANNEL);
    return relay(&link, pair[0], timeout_ns) ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* Its argument is the pool's name, which is there only for process lists. */
int main(void)
{
    prctl(PR_SET_DUMPABLE, 0);
    signal(SIGPIPE, SIG_IGN);
    /* No library may say goodbye to the server: the connection is the daemon's now. */
    _exit(serve());
}
