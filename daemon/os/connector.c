#include "daemon/os/connector.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/wait.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/command.h"
#include "daemon/os/descriptors.h"
#include "daemon/os/log.h"

#define BESIDE_DAEMON "/slotbag-connector" /* as in the Python package */
#define PATH_FROM_DAEMON "/../libexec/slotbag" BESIDE_DAEMON

/* A child of ours. It lasts until it has been reaped, which may be long after its call. */
struct connector {
    struct connector_call *call; /* NULL once that has ended */
    struct watcher channel;
    struct watcher pidfd;
    struct timer timeout;
    int64_t timeout_ns;
    int errors; /* its standard error */
    bool has_connected;
    char pool_name[SB_NAME_SIZE];
    LIST_ENTRY(connector) link;
};

static LIST_HEAD(, connector) connectors;

static void free_connector(struct connector *connector)
{
    LIST_REMOVE(connector, link);
    timer_stop(&connector->timeout);
    loop_close_watcher(&connector->channel);
    loop_close_watcher(&connector->pidfd);
    sb_close(&connector->errors);
    free(connector);
}

static struct connector_call *end_call(struct connector *connector)
{
    struct connector_call *call = connector->call;
    connector->call = NULL;
    call->connector = NULL;
    timer_stop(&connector->timeout);
    loop_close_watcher(&connector->channel);
    if (!connector->has_connected)
        pidfd_send_signal(connector->pidfd.fd, SIGKILL, NULL, 0);
    return call;
}

/* Its standard error has libpq's warnings, or the name of a library that could not be loaded. */
static struct sb_error with_its_words(const struct connector *connector, const char *what)
{
    char said[240] = "";
    ssize_t got = pread(connector->errors, said, sizeof(said) - 1, 0);
    size_t length = got > 0 ? (size_t)got : 0;
    const char *words = sb_trim(said, &length);
    struct sb_error all;
    sb_fail(&all, 0, "%s%s%.*s", what, length ? ": " : "", (int)length, words);
    return all;
}

static void fail(struct connector *connector, const char *what)
{
    struct sb_error failure = with_its_words(connector, what);
    struct connector_call *call = end_call(connector);
    call->on_done(call, NULL, NULL, &failure);
}

/* Whoever owns the server may have had a say in these, through a fault in a library. */
static bool is_sound(const struct postgres_session *session)
{
    return session->role < ROLE_COUNT && session->parameters_length < sizeof(session->parameters) &&
           !session->parameters[session->parameters_length] &&
           session->key.secret_length <= sizeof(session->key.secret) &&
           session->key.address_length <= sizeof(session->key.address);
}

static void hand_over(struct connector *connector, struct connector_reply *reply, int fds[])
{
    struct sb_error *failure = &reply->failure;
    failure->text[sizeof(failure->text) - 1] = '\0';
    connector->has_connected = reply->outcome == CONNECTOR_CONNECTED &&
                               fds[CONNECTOR_FD_SERVER] >= 0 && is_sound(&reply->session) &&
                               descriptors_check(fds[CONNECTOR_FD_SERVER], failure) == 0;
    if (connector->has_connected) {
        struct connector_call *call = end_call(connector);
        call->on_done(call, fds, &reply->session, NULL);
        return;
    }
    for (int i = 0; i < CONNECTOR_FDS; i++)
        sb_close(&fds[i]);
    fail(connector, *failure->text ? failure->text : "the connector's reply makes no sense");
}

static void on_reply(struct watcher *channel)
{
    struct connector *connector = CONTAINER_OF(channel, struct connector, channel);
    struct connector_reply reply;
    int fds[CONNECTOR_FDS];
    while (connector_receive(channel->fd, &reply, sizeof(reply), fds)) {
        if (reply.outcome != CONNECTOR_NEEDS_TIME || fds[CONNECTOR_FD_SERVER] >= 0) {
            hand_over(connector, &reply, fds);
            return;
        }
        connector->timeout_ns = reply.needs_ns;
        timer_stop(&connector->timeout);
        timer_start(&connector->timeout, reply.needs_ns);
    }
    if (errno == EMFILE)
        fail(connector, "the daemon is out of descriptors");
    else if (errno != EAGAIN)
        loop_close_watcher(channel); /* its exit will say why */
}

static void on_timeout(struct timer *timer)
{
    struct connector *connector = CONTAINER_OF(timer, struct connector, timeout);
    char what[80];
    snprintf(what, sizeof(what), "connecting timed out: the server did not answer within %s",
             sb_time_text(connector->timeout_ns).text);
    fail(connector, what);
}

static void on_exit_seen(struct watcher *pidfd)
{
    struct connector *connector = CONTAINER_OF(pidfd, struct connector, pidfd);
    if (connector->channel.fd >= 0)
        on_reply(&connector->channel);
    siginfo_t info = {.si_code = CLD_EXITED};
    waitid(P_PIDFD, (id_t)pidfd->fd, &info, WEXITED);
    char what[64];
    snprintf(what, sizeof(what), "the connector %s %d",
             info.si_code == CLD_EXITED ? "exited with status" : "was killed by signal",
             info.si_status);
    if (connector->call)
        fail(connector, what);
    else if (connector->has_connected && info.si_status != 0)
        log_seldom("pool %s: %s", connector->pool_name, with_its_words(connector, what).text);
    free_connector(connector);
}

/* readlink() still gives the directory after an upgrade has replaced the daemon's file. */
static int find_program(char path[PATH_MAX], struct sb_error *error)
{
    char self[PATH_MAX - sizeof(PATH_FROM_DAEMON)] = "";
    if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0)
        return sb_fail_errno(error, "cannot find where slotbagd is installed");
    char *end = stpcpy(path, dirname(self));
    stpcpy(end, BESIDE_DAEMON);
    if (access(path, X_OK) < 0)
        stpcpy(end, PATH_FROM_DAEMON);
    if (access(path, X_OK) == 0)
        return 0;
    return sb_fail_errno(error,
                         "PostgreSQL and TLS need slotbag-connector, which is not installed; get "
                         "that package, or build slotbag with libpq and OpenSSL: %.200s",
                         path);
}

static int spawn(struct connector *connector, char *path, int its_channel,
                 const struct sb_environment *environment)
{
    pid_t pid = 0;
    const int streams[] = {its_channel, connector->errors, connector->errors};
    int rc = command_spawn("connect", (char *[]){path, connector->pool_name, NULL}, environment,
                           streams, &pid);
    if (rc < 0)
        return rc;
    connector->pidfd.fd = pidfd_open(pid, 0);
    rc = connector->pidfd.fd < 0 ? -errno : loop_watch(&connector->pidfd);
    rc = rc < 0 ? rc : loop_watch(&connector->channel);
    if (rc < 0 && kill(pid, SIGKILL) == 0)
        waitpid(pid, NULL, 0);
    return rc;
}

int connector_start(struct connector_call *call, struct connector_request *request, int socket,
                    const struct sb_environment *environment, struct sb_error *error)
{
    char path[PATH_MAX];
    int rc = find_program(path, error);
    if (rc < 0)
        return rc;
    struct connector *connector = malloc(sizeof(*connector));
    if (!connector)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    int ends[2] = {-1, -1};
    socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends);
    SB_AUTO_CLOSE int its_channel = ends[1];
    *connector = (struct connector){.call = call,
                                    .channel = {ends[0], on_reply},
                                    .pidfd = {-1, on_exit_seen},
                                    .timeout.on_time = on_timeout,
                                    .timeout_ns = request->timeout_ns,
                                    .errors = memfd_create("slotbag-connector", MFD_CLOEXEC)};
    snprintf(connector->pool_name, sizeof(connector->pool_name), "%s", call->pool_name);
    LIST_INSERT_HEAD(&connectors, connector, link);
    request->protocol = CONNECTOR_PROTOCOL;
    if (its_channel < 0 || connector->errors < 0 ||
        !connector_send(ends[0], request, sizeof(*request), (int[]){socket, -1}))
        rc = sb_fail_errno(error, "cannot start the connector");
    else if ((rc = descriptors_check(connector->errors, error)) == 0 &&
             (rc = spawn(connector, path, its_channel, environment)) < 0)
        sb_fail(error, rc, "cannot start the connector: %s", strerrordesc_np(-rc));
    if (rc < 0) {
        free_connector(connector);
        return rc;
    }
    timer_start(&connector->timeout, request->timeout_ns);
    call->connector = connector;
    return 0;
}

void connector_cancel(struct connector_call *call)
{
    if (call->connector)
        end_call(call->connector);
}

void connectors_let_go(void)
{
    while (!LIST_EMPTY(&connectors))
        free_connector(LIST_FIRST(&connectors));
}
