#include "daemon/os/connector_message.h"

#include <string.h>
#include <sys/socket.h>

#include "common/cleanup.h"

union rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(CONNECTOR_FDS * sizeof(int))];
};

bool connector_send(int channel, const void *message, size_t size, const int fds[CONNECTOR_FDS])
{
    size_t count = 0;
    while (count < CONNECTOR_FDS && fds[count] >= 0)
        count++;
    union rights rights = {.bytes = {0}};
    rights.header.cmsg_len = CMSG_LEN(count * sizeof(int));
    rights.header.cmsg_level = SOL_SOCKET;
    rights.header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights.header), fds, count * sizeof(int));
    struct msghdr packet = {.msg_iov = &(struct iovec){(void *)message, size},
                            .msg_iovlen = 1,
                            .msg_control = &rights,
                            .msg_controllen = count ? CMSG_SPACE(count * sizeof(int)) : 0};
    return sendmsg(channel, &packet, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)size;
}

bool connector_receive(int channel, void *message, size_t size, int fds[CONNECTOR_FDS])
{
    union rights rights;
    struct msghdr packet = {.msg_iov = &(struct iovec){message, size},
                            .msg_iovlen = 1,
                            .msg_control = &rights,
                            .msg_controllen = sizeof(rights)};
    for (int i = 0; i < CONNECTOR_FDS; i++)
        fds[i] = -1;
    ssize_t got = recvmsg(channel, &packet, MSG_DONTWAIT | MSG_TRUNC | MSG_CMSG_CLOEXEC);
    if (got < 0)
        return false;
    if (packet.msg_controllen && rights.header.cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(&rights.header), rights.header.cmsg_len - CMSG_LEN(0));
    if (got == (ssize_t)size && !(packet.msg_flags & MSG_CTRUNC))
        return true;
    for (int i = 0; i < CONNECTOR_FDS; i++)
        sb_close(&fds[i]);
    errno = got == 0 ? EPIPE : got == (ssize_t)size ? EMFILE : EPROTO;
    return false;
}
