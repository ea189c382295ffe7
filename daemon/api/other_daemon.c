#include "daemon/api/other_daemon.h"

#include <poll.h>
#include <sys/socket.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/store/store.h"

#define ANSWER_MS 2000
#define RETRY_MS 20 /* a member may have started yet another daemon meanwhile */
#define STOPPING_NS (10 * SB_SECOND)
#define STARTING_NS SB_SECOND

static int connect_to_daemon(void)
{
    SB_AUTO_CLOSE int directory = sb_run_dir_open(&store.run_dir, &(struct sb_error){""});
    if (directory < 0)
        return -1;
    struct sockaddr_un address = sb_run_dir_socket(&store.run_dir, directory);
    SB_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0
               ? -1
               : sb_take_fd(&fd);
}

int other_daemon_ask(const struct iovec parts[], int count, int timeout_ms,
                     struct sb_control_reply *reply, struct sb_error *error)
{
    const char *path = store.run_dir.path;
    SB_AUTO_CLOSE int daemon = connect_to_daemon();
    if (daemon < 0)
        return sb_fail(error, -ECONNREFUSED, "no daemon is running in %s", path);
    if (writev(daemon, parts, count) < 0 ||
        poll(&(struct pollfd){.fd = daemon, .events = POLLIN}, 1, timeout_ms) <= 0)
        return sb_fail(error, -ETIMEDOUT, "the daemon in %s does not answer", path);
    int fds[SB_MAX_FDS];
    if (sb_receive_reply(daemon, reply, fds) != sizeof(*reply) || reply->protocol != SB_PROTOCOL)
        return sb_fail(error, -ECONNREFUSED,
                       "the daemon in %s has stopped, or is of another release", path);
    return 0;
}

int other_daemon_replace(const struct sb_run_dir *run_dir, int wait_ms, struct sb_error *error)
{
    struct sb_control_request head = {.protocol = SB_PROTOCOL, .op = SB_OP_STEP_DOWN};
    int64_t began_ns = sb_now_ns();
    int64_t patience_ns = STARTING_NS;
    int rc = store_open(run_dir, 0, error);
    while (rc == -EALREADY && sb_now_ns() - began_ns < patience_ns) {
        struct sb_control_reply reply;
        int asked =
            other_daemon_ask(&(struct iovec){&head, sizeof(head)}, 1, ANSWER_MS, &reply, error);
        if (asked == 0 && reply.status < 0)
            return store_open(run_dir, wait_ms, error);
        if (asked == 0)
            patience_ns = STOPPING_NS;
        rc = store_open(run_dir, RETRY_MS, error);
    }
    return rc;
}
