/*
 * Ctrl-C, `kill %1` and timeout(1) signal a whole process group, the command included; passing
 * those on would make it two, and a second Ctrl-C aborts a clean-up. Nothing in a signal says how
 * it was addressed, but another member of the group can say whether it had it too.
 *
 * The same goes for `pkill -f`, if the witness's command line has the command's words and none of
 * ours. That takes a fork, which would add a tenth to the cost of a short job. So the first witness
 * shares the wrapper's memory, command line and all, and is relieved if the job lasts.
 */
#include <poll.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "client/cli/run/job.h"
#include "common/cleanup.h"
#include "common/clock.h"

#define NAME "lease-witness"
#define STRAGGLER_NS (5 * SB_MS) /* for senders that go through the processes one by one */
#define ANSWER_MS 2000           /* it may have been stopped */
#define RELIEF_MS 20

struct witness {
    const struct job *job;
    bool forked;
    pid_t pid;
    int ends[2]; /* the wrapper's, and its own */
};

struct testimony {
    int signal;
    int had_it;
};

static struct witness first;
static struct witness relief = {.forked = true};
static struct witness *serving = &first;

/* It runs only while the wrapper waits, so they can share errno. */
static int testify(void *witness)
{
    const struct witness *self = witness;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_NAME, NAME);
    if (self->forked) {
        retitle(self->job, NAME, true);
        CLOSE_ALL_BUT(self->ends[1]);
    }
    struct testimony asked;
    while (getppid() == self->job->wrapper && read(self->ends[1], &asked, sizeof(asked)) > 0) {
        sigset_t one;
        sigemptyset(&one);
        sigaddset(&one, asked.signal);
        struct timespec patience = sb_timespec(STRAGGLER_NS);
        asked.had_it = sigtimedwait(&one, NULL, &patience) > 0;
        send(self->ends[1], &asked, sizeof(asked), MSG_NOSIGNAL);
    }
    return 0;
}

static void summon(struct witness *witness, const struct job *job)
{
    static alignas(16) char stack[64 * 1024];
    witness->job = job;
    witness->ends[0] = witness->ends[1] = -1;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, witness->ends) < 0)
        return;
    witness->pid = witness->forked ? fork()
                                   : clone(testify, stack + sizeof(stack),
                                           CLONE_VM | CLONE_FILES | SIGCHLD, witness);
    if (witness->pid == 0)
        _exit(testify(witness));
}

static void dismiss(struct witness *witness)
{
    if (witness->pid > 0 && kill(witness->pid, SIGKILL) == 0)
        waitpid(witness->pid, NULL, 0);
    if (witness->job) {
        sb_close(&witness->ends[0]);
        sb_close(&witness->ends[1]);
    }
    witness->pid = 0;
}

void witness_start(const struct job *job)
{
    summon(&first, job);
}

void witness_stop(void)
{
    dismiss(serving);
}

int witness_relief_ms(void)
{
    return first.pid > 0 ? RELIEF_MS : -1;
}

void witness_relieve(int signals)
{
    summon(&relief, first.job);
    /* A signal that came meanwhile may be older than the new witness, so that must wait. */
    if (relief.pid > 0 && poll(&(struct pollfd){.fd = signals, .events = POLLIN}, 1, 0) == 0)
        serving = &relief;
    dismiss(serving == &relief ? &first : &relief);
}

bool witness_had_it_too(int signal)
{
    if (serving->pid > 0 && waitpid(serving->pid, NULL, WNOHANG) != 0)
        serving->pid = 0;
    struct testimony said = {.signal = signal};
    if (serving->pid <= 0 || send(serving->ends[0], &said, sizeof(said), MSG_NOSIGNAL) < 0)
        return false;
    struct pollfd answer = {.fd = serving->ends[0], .events = POLLIN};
    while (poll(&answer, 1, ANSWER_MS) > 0 && read(answer.fd, &said, sizeof(said)) > 0)
        if (said.signal == signal)
            return said.had_it;
    return false;
}
