#include "daemon/os/tcp.h"

#include <netdb.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/endpoint.h"
#include "daemon/os/sock_diag.h"

int tcp_listen(const char *address, struct sb_error *error)
{
    char whole[300];
    snprintf(whole, sizeof(whole), "%s%s", strchr(address, ':') ? "" : "127.0.0.1:", address);
    struct sb_endpoint own;
    if (!sb_parse_host_and_port(whole, &own))
        return sb_fail(error, -EINVAL, "'%.64s' is not PORT, HOST:PORT or [IPV6]:PORT", address);

    const struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *found = NULL;
    int rc = getaddrinfo(own.host, own.port, &wanted, &found);
    if (rc != 0)
        return sb_fail(error, -EINVAL, "cannot find '%s': %s", own.host, gai_strerror(rc));
    SB_AUTO_CLOSE int fd = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
        bind(fd, found->ai_addr, found->ai_addrlen) < 0 || listen(fd, SOMAXCONN) < 0)
        rc = sb_fail_errno(error, "cannot listen on port %s of %s", own.port, own.host);
    freeaddrinfo(found);
    return rc < 0 ? rc : sb_take_fd(&fd);
}

struct tcp_name tcp_name(int socket)
{
    union ip_address own = {0};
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

/* TCP has no SO_PEERCRED, so ask the kernel for the socket whose ends are ours, reversed. */
uid_t tcp_peer_uid(int socket)
{
    struct tcp_ends ends;
    struct inet_diag_msg other;
    /* The kernel says of a socket that has been closed that it is root's. */
    if (!tcp_ends_of(socket, &ends) || sock_diag_tcp(&ends.other, &ends.own, &other) < 0 ||
        !other.idiag_inode)
        return TCP_STRANGER;
    return other.idiag_uid;
}
