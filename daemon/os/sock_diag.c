#include "daemon/os/sock_diag.h"

#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <netinet/tcp.h>
#include <string.h>

#include "common/cleanup.h"

#define RECEIVE_SHUT_DOWN 1 /* the kernel's RCV_SHUTDOWN */

struct answer {
    struct nlmsghdr header;
    union {
        struct nlmsgerr failure;
        struct inet_diag_msg tcp;
        char bytes[512];
    };
};

/* The kernel answers before send() returns. */
static int ask(const void *body, size_t size, struct answer *answer)
{
    struct nlmsghdr header = {.nlmsg_len = (uint32_t)(sizeof(header) + size),
                              .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                              .nlmsg_flags = NLM_F_REQUEST};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)body, size}};
    struct msghdr question = {.msg_iov = parts, .msg_iovlen = SB_LENGTH(parts)};
    SB_AUTO_CLOSE int kernel =
        socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    if (kernel < 0 || sendmsg(kernel, &question, 0) < 0 ||
        recv(kernel, answer, sizeof(*answer), 0) < 0)
        return -errno;
    if (answer->header.nlmsg_type == NLMSG_ERROR)
        return answer->failure.error;
    return answer->header.nlmsg_len > sizeof(*answer) ? -EMSGSIZE : 0;
}

bool tcp_ends_of(int socket, struct tcp_ends *ends)
{
    *ends = (struct tcp_ends){0};
    return getsockname(socket, &ends->own.any, &(socklen_t){sizeof(ends->own)}) == 0 &&
           getpeername(socket, &ends->other.any, &(socklen_t){sizeof(ends->other)}) == 0;
}

static void copy_end(const union ip_address *end, __be16 *port, __be32 host[4])
{
    bool is_v6 = end->any.sa_family == AF_INET6;
    *port = is_v6 ? end->v6.sin6_port : end->v4.sin_port;
    if (is_v6)
        memcpy(host, &end->v6.sin6_addr, sizeof(end->v6.sin6_addr));
    else
        host[0] = end->v4.sin_addr.s_addr;
}

int sock_diag_tcp(const union ip_address *own, const union ip_address *other,
                  struct inet_diag_msg *found)
{
    struct inet_diag_req_v2 question = {
        .sdiag_family = (uint8_t)own->any.sa_family,
        .sdiag_protocol = IPPROTO_TCP,
        .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
    copy_end(own, &question.id.idiag_sport, question.id.idiag_src);
    copy_end(other, &question.id.idiag_dport, question.id.idiag_dst);
    struct answer answer = {0};
    int rc = ask(&question, sizeof(question), &answer);
    *found = answer.tcp;
    /* With no exact match the kernel offers whoever listens on that port. */
    return rc == 0 && found->idiag_state == TCP_LISTEN ? -ENOENT : rc;
}

int sock_diag_unix(uint32_t inode, struct unix_socket_info *found)
{
    struct unix_diag_req question = {.sdiag_family = AF_UNIX,
                                     .udiag_ino = inode,
                                     .udiag_show = UDIAG_SHOW_PEER,
                                     .udiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
    struct answer answer = {0};
    int rc = ask(&question, sizeof(question), &answer);
    *found = (struct unix_socket_info){0};
    if (rc < 0)
        return rc;
    size_t left = answer.header.nlmsg_len - NLMSG_LENGTH(sizeof(struct unix_diag_msg));
    for (struct rtattr *field = (void *)(answer.bytes + sizeof(struct unix_diag_msg));
         RTA_OK(field, left); field = RTA_NEXT(field, left)) {
        if (field->rta_type == UNIX_DIAG_PEER)
            memcpy(&found->peer_inode, RTA_DATA(field), sizeof(found->peer_inode));
        if (field->rta_type == UNIX_DIAG_SHUTDOWN)
            found->hung_up = *(uint8_t *)RTA_DATA(field) & RECEIVE_SHUT_DOWN;
    }
    return 0;
}
