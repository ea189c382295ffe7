#include "daemon/os/cluster_link.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/pidfd.h"
#include "daemon/os/descriptors.h"
#include "daemon/os/helper.h"
#include "daemon/os/log.h"

#define WHO "slotbag-cluster"
#define EXIT_WAIT_NS (3 * SB_SECOND)
#define MESSAGES_AT_ONCE                                                                           \
    256 /* so that a helper which never stops talking holds up no other pool                       \
         */

/* It lasts until its helper has been reaped. */
struct cluster_link {
    struct cluster_listener listener; /* zeroes once it is closed */
    struct cluster_channel channel;
    struct watcher readable;
    struct watcher writable; /* a copy of the socket, while something is unsent */
    struct watcher errors;
    struct watcher exit;
    struct timer read_on;
    struct timer kill;
    const char *fault; /* why it was hung up on, or NULL */
    char last_stderr[HELPER_WORDS_SIZE];
    char pool_name[SB_NAME_SIZE];
    LIST_ENTRY(cluster_link) link;
};

static LIST_HEAD(, cluster_link) links;

static void hang_up(struct cluster_link *link, const char *fault)
{
    if (link->channel.fd < 0)
        return;
    link->fault = fault;
    loop_unwatch(&link->readable);
    loop_close_watcher(&link->writable);
    timer_stop(&link->read_on);
    shutdown(link->channel.fd, SHUT_WR); /* the poller may keep the socket open a little longer */
    sb_close(&link->channel.fd);
    timer_start(&link->kill, fault ? 0 : EXIT_WAIT_NS);
}

static void free_link(struct cluster_link *link)
{
    hang_up(link, NULL);
    LIST_REMOVE(link, link);
    cluster_channel_close(&link->channel);
    loop_close_watcher(&link->errors);
    loop_close_watcher(&link->exit);
    timer_stop(&link->kill);
    free(link);
}

static void on_readable(struct watcher *readable)
{
    struct cluster_link *link = CONTAINER_OF(readable, struct cluster_link, readable);
    for (int count = 0; link->channel.fd >= 0; count++) {
        if (count == MESSAGES_AT_ONCE) {
            timer_start(&link->read_on, 0);
            return;
        }
        struct cluster_message message;
        int rc = cluster_receive(&link->channel, &message);
        if (rc == 0)
            return;
        if (rc == -EPIPE)
            hang_up(link, NULL);
        else if (rc < 0 || !link->listener.on_message(link->listener.context, &message))
            hang_up(link, "sent an invalid message; after an upgrade, restart the daemon");
    }
}

static void read_on(struct timer *timer)
{
    on_readable(&CONTAINER_OF(timer, struct cluster_link, read_on)->readable);
}

static void after_writing(struct cluster_link *link, int rc)
{
    if (rc == 0 && !cluster_has_unsent(&link->channel)) {
        loop_close_watcher(&link->writable);
    } else if (rc == 0 && link->writable.fd < 0) {
        link->writable.fd = fcntl(link->channel.fd, F_DUPFD_CLOEXEC, 0);
        rc = link->writable.fd < 0 ? -errno : loop_watch_writable(&link->writable);
    }
    if (rc < 0)
        hang_up(link, rc == -EPIPE || rc == -ECONNRESET ? NULL : "does not read its messages");
}

static void on_writable(struct watcher *writable)
{
    struct cluster_link *link = CONTAINER_OF(writable, struct cluster_link, writable);
    after_writing(link, cluster_flush(&link->channel));
}

void cluster_link_send(struct cluster_link *link, enum cluster_message_type type,
                       const struct iovec *parts, size_t count)
{
    if (link->channel.fd >= 0)
        after_writing(link, cluster_send(&link->channel, type, parts, count));
}

static void on_words(struct watcher *errors)
{
    struct cluster_link *link = CONTAINER_OF(errors, struct cluster_link, errors);
    if (helper_read_words(errors, link->last_stderr))
        log_seldom("pool %s: " WHO " says: %s", link->pool_name, link->last_stderr);
}

static void on_exit_seen(struct watcher *exit)
{
    struct cluster_link *link = CONTAINER_OF(exit, struct cluster_link, exit);
    on_words(&link->errors);
    struct sb_error why;
    helper_reap(exit->fd, WHO, "libcurl and OpenSSL 3 (on Debian, libcurl4)", link->last_stderr,
                &why);
    if (link->fault)
        sb_fail(&why, 0, WHO " %s", link->fault);
    struct cluster_listener listener = link->listener;
    free_link(link);
    if (listener.on_end)
        listener.on_end(listener.context, &why);
}

static void kill_helper(struct timer *timer)
{
    pidfd_send_signal(CONTAINER_OF(timer, struct cluster_link, kill)->exit.fd, SIGKILL, NULL, 0);
}

static int spawn(struct cluster_link *link, char *path, struct sb_error *error)
{
    int ends[2] = {-1, -1};
    int errors[2] = {-1, -1};
    bool has_sockets = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0 &&
                       socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, errors) == 0;
    SB_AUTO_CLOSE int its_end = ends[1];
    SB_AUTO_CLOSE int its_errors = errors[1];
    link->channel.fd = link->readable.fd = ends[0];
    link->errors.fd = errors[0];
    int rc = has_sockets ? 0 : -errno;
    if (rc == 0 && descriptors_check(errors[0], error) < 0)
        return -EMFILE;
    if (rc == 0)
        rc = loop_watch(&link->readable);
    if (rc == 0)
        rc = loop_watch(&link->errors);
    if (rc == 0)
        rc = helper_spawn(path, link->pool_name, &(struct sb_environment){0}, its_end, its_errors,
                          &link->exit);
    return rc < 0 ? sb_fail(error, rc, "cannot start " WHO ": %s", strerrordesc_np(-rc)) : 0;
}

int cluster_link_open(const char *pool_name, struct cluster_listener listener,
                      struct cluster_link **opened, struct sb_error *error)
{
    char path[PATH_MAX];
    int rc = helper_find(WHO,
                         "a cluster needs " WHO ", which is not installed; get that package, or "
                         "build slotbag with libcurl",
                         path, error);
    if (rc < 0)
        return rc;
    struct cluster_link *link = malloc(sizeof(*link));
    if (!link)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    *link = (struct cluster_link){.listener = listener,
                                  .channel.fd = -1,
                                  .readable = {-1, on_readable},
                                  .writable = {-1, on_writable},
                                  .errors = {-1, on_words},
                                  .exit = {-1, on_exit_seen},
                                  .read_on.on_time = read_on,
                                  .kill.on_time = kill_helper};
    snprintf(link->pool_name, sizeof(link->pool_name), "%s", pool_name);
    LIST_INSERT_HEAD(&links, link, link);
    rc = spawn(link, path, error);
    if (rc < 0)
        free_link(link);
    else
        *opened = link;
    return rc;
}

void cluster_link_close(struct cluster_link *link)
{
    link->listener = (struct cluster_listener){0};
    hang_up(link, NULL);
}

bool cluster_link_is_stopped(const struct cluster_link *link)
{
    siginfo_t info = {0};
    return waitid(P_PIDFD, (id_t)link->exit.fd, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
           info.si_pid;
}

void cluster_links_let_go(void)
{
    while (!LIST_EMPTY(&links))
        free_link(LIST_FIRST(&links));
}
