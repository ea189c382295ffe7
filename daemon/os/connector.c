#include "daemon/os/connector.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/text.h"
#include "daemon/os/descriptors.h"
#include "daemon/os/helper.h"
#include "daemon/os/log.h"

#define EXIT_WAIT_NS SB_SECOND /* for the exit that explains why a call's socket was closed */

/* A child of ours, until it has been reaped. */
struct connector {
    struct watcher channel; /* its standard input and error */
    struct watcher pidfd;
    LIST_HEAD(, connector_call) calls;
    bool is_retired; /* it gets no more requests */
    char last_stderr[HELPER_WORDS_SIZE];
    LIST_ENTRY(connector) link;

    /* What all of its calls have in common. */
    char pool_name[SB_NAME_SIZE];
    char user[sizeof(((struct connector_request *)NULL)->user)];
    int64_t timeout_ns;
    uint32_t environment_length;
    char environment[];
};

static LIST_HEAD(, connector) connectors;

static void free_connector(struct connector *connector)
{
    LIST_REMOVE(connector, link);
    loop_close_watcher(&connector->channel);
    loop_close_watcher(&connector->pidfd);
    explicit_bzero(connector->environment, connector->environment_length);
    free(connector);
}

/* A connector that leaves a call unanswered may be hung. Told so, it exits with its last relay. */
static void end_call(struct connector_call *call, bool was_answered)
{
    struct connector *connector = call->connector;
    call->connector = NULL;
    LIST_REMOVE(call, link);
    timer_stop(&call->timeout);
    loop_close_watcher(&call->replies);
    connector->is_retired |= !was_answered;
    if (connector->is_retired && LIST_EMPTY(&connector->calls))
        shutdown(connector->channel.fd, SHUT_WR);
}

static void fail(struct connector_call *call, bool was_answered, const char *why)
{
    struct sb_error failure;
    sb_fail(&failure, 0, "%s", why);
    end_call(call, was_answered);
    call->on_done(call, (int[]){-1, -1}, NULL, &failure);
}

/* Whoever owns the server may have had a say in these, through a fault in a library. */
static bool is_sound(const struct postgres_session *session)
{
    return session->role < ROLE_COUNT && session->parameters_length < sizeof(session->parameters) &&
           !session->parameters[session->parameters_length] &&
           session->key.secret_length <= sizeof(session->key.secret) &&
           session->key.address_length <= sizeof(session->key.address);
}

static void hand_over(struct connector_call *call, struct connector_reply *reply, int fds[])
{
    struct sb_error *failure = &reply->failure;
    failure->text[sizeof(failure->text) - 1] = '\0';
    if (reply->outcome == CONNECTOR_CONNECTED && fds[CONNECTOR_FD_SERVER] >= 0 &&
        is_sound(&reply->session) && descriptors_check(fds[CONNECTOR_FD_SERVER], failure) == 0) {
        end_call(call, true);
        call->on_done(call, fds, &reply->session, NULL);
        return;
    }
    if (reply->outcome != CONNECTOR_FAILED)
        sb_close(&fds[CONNECTOR_FD_SERVER]);
    sb_close(&fds[CONNECTOR_FD_RELAY]);
    if (!*failure->text)
        sb_fail(failure, 0,
                "slotbag-connector sent an invalid reply; after an upgrade, restart the daemon");
    end_call(call, true);
    call->on_done(call, fds, NULL, failure);
}

/* True if that ended the call. */
static bool read_replies(struct connector_call *call)
{
    struct connector_reply reply;
    int fds[CONNECTOR_FDS];
    while (connector_receive(call->replies.fd, &reply, sizeof(reply), fds)) {
        if (reply.outcome != CONNECTOR_NEEDS_TIME || fds[CONNECTOR_FD_SERVER] >= 0) {
            hand_over(call, &reply, fds);
            return true;
        }
        call->timeout_ns = reply.needs_ns;
        timer_stop(&call->timeout);
        timer_start(&call->timeout, reply.needs_ns);
    }
    if (errno == EMFILE) {
        fail(call, true, "the daemon is out of descriptors");
        return true;
    }
    if (errno != EAGAIN) {
        loop_close_watcher(&call->replies);
        timer_start(&call->timeout, EXIT_WAIT_NS);
    }
    return false;
}

static void on_reply(struct watcher *replies)
{
    read_replies(CONTAINER_OF(replies, struct connector_call, replies));
}

static void on_timeout(struct timer *timer)
{
    struct connector_call *call = CONTAINER_OF(timer, struct connector_call, timeout);
    char why[80];
    snprintf(why, sizeof(why), "connecting timed out: the server did not answer within %s",
             sb_time_text(call->timeout_ns).text);
    fail(call, false, call->replies.fd < 0 ? "slotbag-connector gave no answer" : why);
}

/* Such as a warning of libpq's, or the name of a library that could not be loaded. */
static void on_words(struct watcher *channel)
{
    struct connector *connector = CONTAINER_OF(channel, struct connector, channel);
    if (helper_read_words(channel, connector->last_stderr))
        log_seldom("pool %s: the connector says: %s", connector->pool_name, connector->last_stderr);
}

static void on_exit_seen(struct watcher *pidfd)
{
    struct connector *connector = CONTAINER_OF(pidfd, struct connector, pidfd);
    connector->is_retired = true;
    on_words(&connector->channel);
    struct sb_error why;
    if (!helper_reap(pidfd->fd, "the connector", "libpq and OpenSSL 3 (on Debian, libpq5)",
                     connector->last_stderr, &why) &&
        LIST_EMPTY(&connector->calls))
        log_line("pool %s: %s", connector->pool_name, why.text);
    for (struct connector_call *call = NULL; (call = LIST_FIRST(&connector->calls));)
        if (!read_replies(call))
            fail(call, false, why.text);
    free_connector(connector);
}

static int spawn(struct connector *connector, char *path, const struct sb_environment *environment)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
        return -errno;
    connector->channel.fd = ends[0];
    SB_AUTO_CLOSE int its_end = ends[1];
    int rc = loop_watch(&connector->channel);
    return rc < 0 ? rc
                  : helper_spawn(path, connector->pool_name, environment, its_end, its_end,
                                 &connector->pidfd);
}

static struct connector *new_connector(const char *pool_name,
                                       const struct connector_request *request,
                                       const struct sb_environment *environment,
                                       struct sb_error *error)
{
    char path[PATH_MAX];
    if (helper_find("slotbag-connector",
                    "PostgreSQL and TLS need slotbag-connector, which is not installed; get that "
                    "package, or build slotbag with libpq and OpenSSL",
                    path, error) < 0)
        return NULL;
    struct connector *connector = malloc(sizeof(*connector) + environment->length);
    if (!connector) {
        sb_fail(error, 0, "the daemon is out of memory");
        return NULL;
    }
    *connector = (struct connector){.channel = {-1, on_words},
                                    .pidfd = {-1, on_exit_seen},
                                    .timeout_ns = request->timeout_ns,
                                    .environment_length = environment->length};
    snprintf(connector->pool_name, sizeof(connector->pool_name), "%s", pool_name);
    memcpy(connector->user, request->user, sizeof(connector->user));
    if (environment->length)
        memcpy(connector->environment, environment->bytes, environment->length);
    LIST_INSERT_HEAD(&connectors, connector, link);
    int rc = spawn(connector, path, environment);
    if (rc == 0)
        return connector;
    sb_fail(error, rc, "cannot start slotbag-connector: %s", strerrordesc_np(-rc));
    free_connector(connector);
    return NULL;
}

static struct connector *find_connector(const char *pool_name,
                                        const struct connector_request *request,
                                        const struct sb_environment *environment)
{
    struct connector *found = NULL;
    LIST_FOREACH (found, &connectors, link)
        if (!found->is_retired && !strcmp(found->pool_name, pool_name) &&
            !strcmp(found->user, request->user) && found->timeout_ns == request->timeout_ns &&
            found->environment_length == environment->length &&
            (!environment->length ||
             !memcmp(found->environment, environment->bytes, environment->length)))
            break;
    return found;
}

/* One that cannot take the request is on its way out, or far behind. */
static struct connector *send_request(const char *pool_name,
                                      const struct connector_request *request,
                                      const int fds[CONNECTOR_FDS],
                                      const struct sb_environment *environment,
                                      struct sb_error *error)
{
    struct connector *connector = find_connector(pool_name, request, environment);
    if (connector && connector_send(connector->channel.fd, request, sizeof(*request), fds))
        return connector;
    if (connector)
        connector->is_retired = true;
    /* If this one has failed already, its exit will say why. */
    if ((connector = new_connector(pool_name, request, environment, error)))
        connector_send(connector->channel.fd, request, sizeof(*request), fds);
    return connector;
}

int connector_start(struct connector_call *call, struct connector_request *request, int socket,
                    const struct sb_environment *environment, struct sb_error *error)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return sb_fail_errno(error, "cannot send a request to slotbag-connector");
    SB_AUTO_CLOSE int its_end = ends[1];
    call->replies = (struct watcher){ends[0], on_reply};
    request->protocol = CONNECTOR_PROTOCOL;
    int rc = descriptors_check(ends[0], error);
    if (rc == 0 && loop_watch(&call->replies) < 0)
        rc = sb_fail(error, -ENOMEM, "the daemon is out of memory");
    if (rc == 0)
        call->connector =
            send_request(call->pool_name, request, (int[]){its_end, socket}, environment, error);
    if (!call->connector) {
        loop_close_watcher(&call->replies);
        return rc < 0 ? rc : -ECHILD;
    }
    LIST_INSERT_HEAD(&call->connector->calls, call, link);
    call->timeout.on_time = on_timeout;
    call->timeout_ns = request->timeout_ns;
    timer_start(&call->timeout, call->timeout_ns);
    return 0;
}

void connector_cancel(struct connector_call *call)
{
    if (call->connector)
        end_call(call, false);
}

void connectors_let_go(void)
{
    while (!LIST_EMPTY(&connectors))
        free_connector(LIST_FIRST(&connectors));
}
