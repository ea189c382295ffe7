#include "daemon/os/sock_diag.h"

#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <netinet/tcp.h>
#include <stdalign.h>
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

/* Gives the socket to read the answer from. The kernel answers before send() returns. */
static int send_question(const void *body, size_t size, uint16_t flags)
{
    struct nlmsghdr header = {.nlmsg_len = (uint32_t)(sizeof(header) + size),
                              .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                              .nlmsg_flags = NLM_F_REQUEST | flags};
    struct iovec parts[] = {{&header, sizeof(header)}, {(void *)body, size}};
    struct msghdr question = {.msg_iov = parts, .msg_iovlen = SB_LENGTH(parts)};
    SB_AUTO_CLOSE int kernel =
        socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
    return kernel < 0 || sendmsg(kernel, &question, 0) < 0 ? -errno : sb_take_fd(&kernel);
}

static int ask(const void *body, size_t size, struct answer *answer)
{
    SB_AUTO_CLOSE int kernel = send_question(body, size, 0);
    if (kernel < 0 || recv(kernel, answer, sizeof(*answer), 0) < 0)
        return kernel < 0 ? kernel : -errno;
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

static struct unix_socket_info read_unix_info(struct nlmsghdr *message)
{
    struct unix_socket_info info = {.uid = UINT32_MAX};
    size_t header = NLMSG_LENGTH(sizeof(struct unix_diag_msg));
    long left = (long)message->nlmsg_len - (long)header;
    for (struct rtattr *field = (void *)((char *)message + header); RTA_OK(field, left);
         field = RTA_NEXT(field, left)) {
        const char *bytes = RTA_DATA(field);
        size_t length = RTA_PAYLOAD(field);
        if (field->rta_type == UNIX_DIAG_PEER)
            memcpy(&info.peer_inode, bytes, sizeof(info.peer_inode));
        if (field->rta_type == UNIX_DIAG_SHUTDOWN)
            info.hung_up = *bytes & RECEIVE_SHUT_DOWN;
        if (field->rta_type == UNIX_DIAG_UID)
            memcpy(&info.uid, bytes, sizeof(info.uid));
        if (field->rta_type == UNIX_DIAG_NAME && length && length <= sizeof(info.name) && !*bytes)
            memcpy(info.name, bytes + 1, length - 1);
    }
    return info;
}

int sock_diag_unix(uint32_t inode, struct unix_socket_info *found)
{
    struct unix_diag_req question = {.sdiag_family = AF_UNIX,
                                     .udiag_ino = inode,
                                     .udiag_show = UDIAG_SHOW_PEER,
                                     .udiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
    struct answer answer = {0};
    int rc = ask(&question, sizeof(question), &answer);
    *found = rc < 0 ? (struct unix_socket_info){0} : read_unix_info(&answer.header);
    return rc;
}

int sock_diag_find_unix(bool (*matches)(const struct unix_socket_info *socket, const void *wanted),
                        const void *wanted)
{
    struct unix_diag_req question = {.sdiag_family = AF_UNIX,
                                     .udiag_states = 1u << TCP_CLOSE,
                                     .udiag_show = UDIAG_SHOW_NAME | UDIAG_SHOW_UID};
    SB_AUTO_CLOSE int kernel = send_question(&question, sizeof(question), NLM_F_DUMP);
    if (kernel < 0)
        return kernel;

    alignas(struct nlmsghdr) char answer[8192];
    for (ssize_t left = 0; (left = recv(kernel, answer, sizeof(answer), 0)) > 0;) {
        for (struct nlmsghdr *message = (void *)answer; NLMSG_OK(message, left);
             message = NLMSG_NEXT(message, left)) {
            if (message->nlmsg_type != SOCK_DIAG_BY_FAMILY) /* the end, or an error: 0 or why */
                return *(const int *)NLMSG_DATA(message);
            struct unix_socket_info info = read_unix_info(message);
            if (matches(&info, wanted))
                return 1;
        }
    }
    return -EIO;
}
