/* Asking the kernel about a socket of which we have no descriptor. */
#ifndef SB_OS_SOCK_DIAG_H
#define SB_OS_SOCK_DIAG_H

#include <netinet/in.h>

#include <linux/inet_diag.h>
#include <stdbool.h>

union ip_address {
    struct sockaddr_in6 v6;
    struct sockaddr_in v4;
    struct sockaddr any;
};

struct tcp_ends {
    union ip_address own;
    union ip_address other;
};

struct unix_socket_info {
    uint32_t peer_inode; /* 0 before the peer has accepted, and after it has closed */
    bool hung_up;        /* nothing more can arrive */
    uint32_t uid;        /* this and the abstract name come only with a search */
    char name[108];
};

bool tcp_ends_of(int socket, struct tcp_ends *ends);

/* Both give -ENOENT if our network namespace has no such socket, or the kernel lacks the module. */
int sock_diag_tcp(const union ip_address *own, const union ip_address *other,
                  struct inet_diag_msg *found);
int sock_diag_unix(uint32_t inode, struct unix_socket_info *found);
/* Searches those that are unconnected. 1 if one matches, 0 if none does, or a negative errno. */
int sock_diag_find_unix(bool (*matches)(const struct unix_socket_info *socket, const void *wanted),
                        const void *wanted);

#endif
