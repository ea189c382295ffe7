/* Refusing a system call, as a container runtime does. All here, since the fuzzers use it too. */
#ifndef TEST_SECCOMP_H
#define TEST_SECCOMP_H

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "common/cleanup.h"

/* For good, in this thread and all that it starts. */
static inline bool filter_system_call(uint32_t number, uint32_t action, uint32_t otherwise)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, action),
        BPF_STMT(BPF_RET | BPF_K, otherwise),
    };
    struct sock_fprog filter = {SB_LENGTH(steps), steps};
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
           prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

static inline bool refuse_system_call(uint32_t number, uint32_t error)
{
    return filter_system_call(number, SECCOMP_RET_ERRNO | error, SECCOMP_RET_ALLOW);
}

/* From here on any system call but exit_group kills the process, and on x86 so does the clock. */
static inline bool forbid_system_calls(void)
{
    prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    return filter_system_call(SYS_exit_group, SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
}

#endif
