/*
 * Ctrl-C, `kill %1` and timeout(1) signal a whole process group, the command included; passing
 * those on would make it two, and a second Ctrl-C aborts a clean-up. Nothing in a signal says how
 * it was addressed, but another member of the group can say whether it had it too.
 */
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "client/cli/job.h"
#include "shm/cleanup.h"
#include "shm/clock.h"

#define STRAGGLER_NS (5 * SB_MS) /* for senders that go through the processes one by one */
#define ANSWER_MS 2000           /* it may have been stopped */

static pid_t witness = -1;
static int ends[2];

struct testimony {
    int signal;
    int had_it;
};

/* Shares the wrapper's memory, which is cheaper than a fork, and runs only while that waits. */
static int testify(void *wrapper)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, "lease-witness");
    struct testimony asked;
    while (getppid() == *(pid_t *)wrapper && read(ends[1], &asked, sizeof(asked)) > 0) {
        sigset_t one;
        sigemptyset(&one);
        sigaddset(&one, asked.signal);
        struct timespec patience = sb_timespec(STRAGGLER_NS);
        asked.had_it = sigtimedwait(&one, NULL, &patience) > 0;
        send(ends[1], &asked, sizeof(asked), MSG_NOSIGNAL);
    }
    return 0;
}

void witness_start(void)
{
    static alignas(16) char stack[64 * 1024];
    static pid_t wrapper;
    wrapper = getpid();
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0)
        witness = clone(testify, stack + sizeof(stack), CLONE_VM | CLONE_FILES | SIGCHLD, &wrapper);
}

void witness_stop(void)
{
    if (witness > 0 && kill(witness, SIGKILL) == 0)
        waitpid(witness, NULL, 0);
    witness = -1;
}

bool witness_had_it_too(int signal)
{
    if (witness > 0 && waitpid(witness, NULL, WNOHANG) != 0)
        witness = -1;
    struct testimony said = {.signal = signal};
    if (witness < 0 || send(ends[0], &said, sizeof(said), MSG_NOSIGNAL) < 0)
        return false;
    struct pollfd answer = {.fd = ends[0], .events = POLLIN};
    while (poll(&answer, 1, ANSWER_MS) > 0 && read(ends[0], &said, sizeof(said)) > 0)
        if (said.signal == signal)
            return said.had_it;
    return false;
}
