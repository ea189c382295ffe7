#include "daemon/os/half_close.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/clock.h"

#define PROBES 6
#define LONGEST_PROBE_INTERVAL_S 60

static uint64_t namespace_of(int socket)
{
    uint64_t cookie = 0;
    getsockopt(socket, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &(socklen_t){sizeof(cookie)});
    return cookie;
}

static uint64_t own_namespace(void)
{
    static uint64_t cookie;
    SB_AUTO_CLOSE int any = cookie ? -1 : socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (any >= 0)
        cookie = namespace_of(any);
    return cookie;
}

/* It is looked up now, so that not finding it later means that it has gone. */
struct connection_id connection_id_of(int socket)
{
    struct connection_id id = {0};
    struct stat status;
    if (!tcp_ends_of(socket, &id.ends) || fstat(socket, &status) < 0)
        return id;
    struct unix_socket_info local;
    struct inet_diag_msg tcp;
    if (id.ends.own.any.sa_family == AF_UNIX) {
        if (sock_diag_unix((uint32_t)status.st_ino, &local) < 0)
            return id;
        id.inode = (uint32_t)status.st_ino;
        id.peer_inode = local.peer_inode;
    } else {
        if (sock_diag_tcp(&id.ends.own, &id.ends.other, &tcp) < 0)
            return id;
        memcpy(id.cookie, tcp.id.idiag_cookie, sizeof(id.cookie));
    }
    id.namespace_cookie = namespace_of(socket);
    return id;
}

static enum server_end open_if(bool is_open)
{
    return is_open ? SERVER_END_OPEN : SERVER_END_CLOSED;
}

static enum server_end after_failed_lookup(int rc)
{
    if (rc == -EMFILE || rc == -ENFILE || rc == -ENOMEM || rc == -ENOBUFS)
        return SERVER_END_OPEN; /* the next try may tell */
    return rc == -ENOENT ? SERVER_END_CLOSED : SERVER_END_UNKNOWN;
}

static bool awaits_fin(uint8_t state)
{
    return state == TCP_ESTABLISHED || state == TCP_FIN_WAIT1 || state == TCP_FIN_WAIT2;
}

/* The kernel forgets our end a while after its last close. A server on this host has its own. */
static enum server_end tcp_server_end(const struct connection_id *id)
{
    struct inet_diag_msg found;
    int rc = sock_diag_tcp(&id->ends.own, &id->ends.other, &found);
    if (rc == 0)
        return open_if(!memcmp(found.id.idiag_cookie, id->cookie, sizeof(id->cookie)) &&
                       awaits_fin(found.idiag_state));
    if (rc == -ENOENT)
        rc = sock_diag_tcp(&id->ends.other, &id->ends.own, &found);
    return rc < 0 ? after_failed_lookup(rc) : open_if(found.idiag_state == TCP_CLOSE_WAIT);
}

static enum server_end unix_server_end(const struct connection_id *id)
{
    struct unix_socket_info found;
    int rc = sock_diag_unix(id->inode, &found);
    if (rc == 0)
        return open_if(found.peer_inode || !found.hung_up);
    if (rc == -ENOENT && id->peer_inode)
        rc = sock_diag_unix(id->peer_inode, &found);
    return rc < 0 ? after_failed_lookup(rc) : SERVER_END_OPEN;
}

enum server_end server_end_by_id(const struct connection_id *id)
{
    if (!id->namespace_cookie || id->namespace_cookie != own_namespace())
        return SERVER_END_UNKNOWN;
    return id->inode ? unix_server_end(id) : tcp_server_end(id);
}

/* An end of file is not enough: a holder that shuts its copy down for reading gives one too. */
enum server_end server_end_of(int socket)
{
    struct pollfd hung_up = {.fd = socket, .events = POLLRDHUP};
    if (poll(&hung_up, 1, 0) <= 0)
        return SERVER_END_OPEN;
    struct tcp_info tcp;
    if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &tcp, &(socklen_t){sizeof(tcp)}) == 0)
        return open_if(awaits_fin(tcp.tcpi_state));
    return open_if(connection_id_of(socket).peer_inode);
}

static void set_tcp_option(int socket, int option, int64_t value)
{
    setsockopt(socket, IPPROTO_TCP, option, &(int){(int)value}, sizeof(int));
}

bool has_unsent_bytes(int socket)
{
    int unsent = 0;
    ioctl(socket, SIOCOUTQNSD, &unsent);
    return unsent;
}

void half_close(int socket, int64_t probe_interval_ns)
{
    int64_t seconds = (probe_interval_ns + SB_SECOND - 1) / SB_SECOND;
    seconds = seconds < LONGEST_PROBE_INTERVAL_S ? seconds : LONGEST_PROBE_INTERVAL_S;
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    set_tcp_option(socket, TCP_KEEPIDLE, seconds);
    set_tcp_option(socket, TCP_KEEPINTVL, seconds);
    set_tcp_option(socket, TCP_KEEPCNT, PROBES);
    /* With bytes still to send, the timeout would also end it for a server that is slow to read. */
    set_tcp_option(socket, TCP_USER_TIMEOUT,
                   has_unsent_bytes(socket) ? 0 : PROBES * seconds * (SB_SECOND / SB_MS));
    shutdown(socket, SHUT_WR);
}

bool drain(int socket)
{
    static char discarded[64 * 1024];
    ssize_t got = recv(socket, discarded, sizeof(discarded), MSG_DONTWAIT);
    return got > 0 || (got < 0 && errno == EAGAIN);
}
