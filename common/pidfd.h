/* The system calls on process descriptors. glibc before 2.36 and musl have no wrappers for them. */
#ifndef SB_COMMON_PIDFD_H
#define SB_COMMON_PIDFD_H

#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* Where libc has it, it is an enumerator of this value, which the preprocessor cannot see. */
#define P_PIDFD ((idtype_t)3)

static inline int pidfd_open(pid_t pid, unsigned flags)
{
    return (int)syscall(SYS_pidfd_open, pid, flags);
}

static inline int pidfd_getfd(int pidfd, int fd, unsigned flags)
{
    return (int)syscall(SYS_pidfd_getfd, pidfd, fd, flags);
}

static inline int pidfd_send_signal(int pidfd, int number, siginfo_t *info, unsigned flags)
{
    return (int)syscall(SYS_pidfd_send_signal, pidfd, number, info, flags);
}

#endif
