#include "daemon/tcp.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "shm/cleanup.h"
#include "shm/quantity.h"

union address {
    struct sockaddr_in6 v6;
    struct sockaddr_in v4;
    struct sockaddr any;
};

int tcp_listen(const char *address, struct sb_error *error)
{
    char host[256] = "127.0.0.1";
    const char *colon = strrchr(address, ':');
    const char *port = colon ? colon + 1 : address;
    int brackets = colon && *address == '[' && colon[-1] == ']';
    if (colon)
        snprintf(host, sizeof(host), "%.*s", (int)(colon - address) - 2 * brackets,
                 address + brackets);
    uint64_t number = 0;
    if (!*host || sb_parse_quantity(port, SB_PLAIN_NUMBER, &number) < 0 || number > UINT16_MAX)
        return sb_fail(error, -EINVAL, "'%.64s' is not PORT, HOST:PORT or [IPV6]:PORT", address);

    const struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int rc = getaddrinfo(host, port, &wanted, &found);
    if (rc != 0)
        return sb_fail(error, -EINVAL, "cannot find '%s': %s", host, gai_strerror(rc));
    SB_AUTO_CLOSE int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
        bind(fd, found->ai_addr, found->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
        rc = sb_fail_errno(error, "cannot listen on port %s of %s", port, host);
    freeaddrinfo(found);
    return rc < 0 ? rc : sb_take_fd(&fd);
}

struct tcp_name tcp_name(int socket)
{
    union address own = {0};
    socklen_t size = sizeof(own);
    char host[64] = "?";
    char port[8] = "?";
    if (getsockname(socket, &own.any, &size) == 0)
        getnameinfo(&own.any, size, host, sizeof(host), port, sizeof(port),
                    NI_NUMERICHOST | NI_NUMERICSERV);
    struct tcp_name name;
    snprintf(name.text, sizeof(name.text), strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port);
    return name;
}

static void copy_end(const union address *end, __be16 *port, __be32 host[4])
{
    bool is_v6 = end->any.sa_family == AF_INET6;
    *port = is_v6 ? end->v6.sin6_port : end->v4.sin_port;
    if (is_v6)
        memcpy(host, &end->v6.sin6_addr, sizeof(end->v6.sin6_addr));
    else
        host[0] = end->v4.sin_addr.s_addr;
}

/* TCP has no SO_PEERCRED, so ask the kernel for the socket whose ends are ours, reversed. */
static bool find_other_end(int connection, struct inet_diag_msg *found)
{
    union address own = {0};
    union address other = {0};
    if (getsockname(connection, &own.any, &(socklen_t){sizeof(own)}) < 0 ||
        getpeername(connection, &other.any, &(socklen_t){sizeof(other)}) < 0)
        return false;
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } question = {{sizeof(question), SOCK_DIAG_BY_FAMILY, .nlmsg_flags = NLM_F_REQUEST},
                  {.sdiag_family = (uint8_t)own.any.sa_family,
                   .sdiag_protocol = IPPROTO_TCP,
                   .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
    copy_end(&other, &question.body.id.idiag_sport, question.body.id.idiag_src);
    copy_end(&own, &question.body.id.idiag_dport, question.body.id.idiag_dst);
    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } answer;
    SB_AUTO_CLOSE int kernel =
        socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (kernel < 0 || send(kernel, &question, sizeof(question), 0) < 0 ||
        recv(kernel, &answer, sizeof(answer), 0) != sizeof(answer) ||
        answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
        return false;
    *found = answer.body;
    return true;
}

uid_t tcp_peer_uid(int socket)
{
    /*
     * With no exact match the kernel offers whoever listens on that port, and it says of a socket
     * that has been closed that it is root's.
     */
    struct inet_diag_msg other;
    if (!find_other_end(socket, &other) || other.idiag_state == TCP_LISTEN || !other.idiag_inode)
        return TCP_STRANGER;
    return other.idiag_uid;
}
