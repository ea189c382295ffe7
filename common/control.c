#include "common/control.h"

#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>

#include "common/cleanup.h"

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(SB_MAX_FDS * sizeof(int))];
};

int sb_send_reply(int socket, struct sb_control_reply *reply, const int fds[SB_MAX_FDS])
{
    struct iovec part = {.iov_base = reply, .iov_len = sizeof(*reply)};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    union rights rights = {.bytes = {0}};
    size_t count = 0;
    reply->fd_mask = 0;
    for (int i = 0; fds && i < SB_MAX_FDS; i++) {
        if (fds[i] < 0)
            continue;
        reply->fd_mask |= 1u << i;
        memcpy(rights.bytes + CMSG_LEN(count++ * sizeof(int)), &fds[i], sizeof(int));
    }
    if (count) {
        rights.header.cmsg_len = (socklen_t)CMSG_LEN(count * sizeof(int));
        rights.header.cmsg_level = SOL_SOCKET;
        rights.header.cmsg_type = SCM_RIGHTS;
        message.msg_control = &rights;
        message.msg_controllen = (socklen_t)CMSG_SPACE(count * sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? -errno : 0;
}

/* In a program that has closed them, a stray printf must not land in a connection or a segment. */
static int clear_of_standard_streams(int fd)
{
    int moved = fd < 0 || fd > STDERR_FILENO ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    if (moved < 0)
        return fd;
    close(fd);
    return moved;
}

ssize_t sb_receive_reply(int socket, struct sb_control_reply *reply, int fds[SB_MAX_FDS])
{
    union rights rights;
    struct iovec part = {.iov_base = reply, .iov_len = sizeof(*reply)};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = CMSG_LEN(SB_MAX_FDS * sizeof(int))};
    for (int i = 0; i < SB_MAX_FDS; i++)
        fds[i] = -1;
    ssize_t length = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length < 0)
        return -errno;
    int came[SB_MAX_FDS] = {SB_NO_FDS};
    if (CMSG_FIRSTHDR(&message) && rights.header.cmsg_type == SCM_RIGHTS)
        memcpy(came, rights.bytes + CMSG_LEN(0), rights.header.cmsg_len - CMSG_LEN(0));
    for (int i = 0, next = 0; length == sizeof(*reply) && i < SB_MAX_FDS; i++)
        if (reply->fd_mask >> i & 1)
            fds[i] = sb_take_fd(&came[next++]);
    sb_close_fds(came);
    if (message.msg_flags & MSG_CTRUNC) { /* how the kernel says that it could not install one */
        sb_close_fds(fds);
        return -EMFILE;
    }
    for (int i = 0; i < SB_MAX_FDS; i++)
        fds[i] = clear_of_standard_streams(fds[i]);
    return length;
}

void sb_close_fds(int fds[SB_MAX_FDS])
{
    for (int i = 0; i < SB_MAX_FDS; i++)
        sb_close(&fds[i]);
}
