#include "client/cli/run/job.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/prctl.h>

#include "common/pidfd.h"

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

struct sb_call job_call(const struct job *job, enum sb_op op, int timeout_ms)
{
    struct sb_call call = {.run_dir = job->join.run_dir,
                           .request = job->join.request,
                           .timeout_ms = timeout_ms,
                           .never_start = true};
    call.request.op = (uint16_t)op;
    call.request.pool_id = job->membership.pool_id;
    call.request.member = job->membership.member;
    call.request.incarnation = job->membership.incarnation;
    return call;
}

void job_signal_wrapper(const struct job *job, int signal)
{
    SB_AUTO_CLOSE int wrapper = pidfd_open(job->wrapper, 0);
    if (getppid() == job->wrapper) /* so the pidfd is of no stranger */
        pidfd_send_signal(wrapper, signal, NULL, 0);
}

void job_signal_tree(const struct job *job, int signal)
{
    static struct sb_descendant listed[JOB_LISTED];
    size_t count = sb_job_tree_list(&job->tree, listed, JOB_LISTED);
    for (size_t i = 0; i < count; i++)
        sb_descendant_signal(&listed[i], signal);
    /* From the same list: a new one would miss those whose parents are exiting. */
    for (size_t i = 0; signal == SIGTERM && i < count; i++)
        sb_descendant_signal(&listed[i], SIGCONT);
}

void job_unlock(int lock_fd)
{
    fcntl(lock_fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
}

void set_process_title(const struct job *job, const char *name, bool with_command)
{
    prctl(PR_SET_NAME, name);
    /* The arguments lie one after another, from the program's name to the command's last word. */
    char *end = job->command[0] - 1;
    for (char **word = job->command; *word && !with_command; word++)
        end = *word + strlen(*word);
    strncpy(program_invocation_name, name, (size_t)(end - program_invocation_name));
}

sigset_t signal_set(int first, int second)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, first);
    sigaddset(&set, second);
    return set;
}

bool is_readable(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, timeout_ms) > 0;
}
