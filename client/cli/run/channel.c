/* The keeper's messages to the wrapper. */
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "client/cli/run/job.h"

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(JOB_FD_COUNT * sizeof(int))];
};

bool job_event_send(int channel, const struct job_event *event, const int fds[JOB_FD_COUNT])
{
    struct iovec body = {(void *)event, sizeof(*event)};
    struct msghdr message = {.msg_iov = &body, .msg_iovlen = 1};
    union rights rights = {.space = {0}};
    size_t size = 0;
    for (size_t i = 0; fds && i < JOB_FD_COUNT && fds[i] >= 0; i++)
        size += sizeof(int);
    if (size) {
        rights.header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(rights.space + CMSG_LEN(0), fds, size);
        message.msg_control = &rights;
        message.msg_controllen = CMSG_SPACE(size);
    }
    return sendmsg(channel, &message, MSG_NOSIGNAL) >= 0;
}

bool job_event_receive(int channel, struct job_event *event, int fds[JOB_FD_COUNT])
{
    struct iovec body = {event, sizeof(*event)};
    union rights rights = {.space = {0}};
    struct msghdr message = {.msg_iov = &body,
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = CMSG_LEN(JOB_FD_COUNT * sizeof(int))};
    ssize_t length = 0;
    /* A keeper that dies with a byte unread causes one ECONNRESET, ahead of what it had sent. */
    do
        length = recvmsg(channel, &message, MSG_CMSG_CLOEXEC);
    while (length < 0 && (errno == EINTR || errno == ECONNRESET));
    if (length > 0 && CMSG_FIRSTHDR(&message))
        memcpy(fds, rights.space + CMSG_LEN(0), rights.header.cmsg_len - CMSG_LEN(0));
    return length == sizeof(*event);
}
