#include "client/cli/run/keeper.h"

#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/run/command.h"
#include "client/cli/run/leftovers.h"
#include "client/cli/run/slots.h"

static struct {
    struct job *job;
    int signals;
} keeper;

static void tell_wrapper(const struct job_event *event)
{
    job_event_send(keeper.job->channel, event, NULL);
}

static void read_signals(void)
{
    struct signalfd_siginfo infos[4];
    ssize_t length = read(keeper.signals, infos, sizeof(infos));
    for (ssize_t i = 0; i < length / (ssize_t)sizeof(infos[0]); i++) {
        if ((int)infos[i].ssi_signo == SB_KILL_JOB_SIGNAL) {
            keeper.job->abandoned = true;
            job_signal_tree(keeper.job, SIGKILL);
        }
    }
}

static void signal_wrapper(const struct job *job, int signal)
{
    SB_AUTO_CLOSE int wrapper = pidfd_open(job->wrapper, 0);
    if (getppid() == job->wrapper) /* so the pidfd is of no stranger */
        pidfd_send_signal(wrapper, signal, NULL, 0);
}

static int wait_status(const siginfo_t *info)
{
    switch (info->si_code) {
    case CLD_EXITED:
        return W_EXITCODE(info->si_status, 0);
    case CLD_STOPPED:
    case CLD_TRAPPED:
        return W_STOPCODE(info->si_status);
    case CLD_CONTINUED:
        return __W_CONTINUED;
    default:
        return info->si_status;
    }
}

static bool is_an_end(int status)
{
    return WIFEXITED(status) || WIFSIGNALED(status);
}

static void on_command_change(struct job *job, int status)
{
    bool was_stopped = WIFSTOPPED(job->status);
    job->status = status;
    tell_wrapper(&(struct job_event){.kind = JOB_CHANGED, .number = status});
    /* What the wrapper cannot do to itself in a safe order; see mirror_stop(). */
    if (WIFSTOPPED(status) ? WSTOPSIG(status) == SIGSTOP : was_stopped)
        signal_wrapper(job, WIFSTOPPED(status) ? SIGSTOP : SIGCONT);
}

/* Each change is told before it is collected, so that a wrapper that takes over misses none. */
static void follow_command(struct job *job)
{
    for (bool ended = false; !ended;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WSTOPPED | WCONTINUED | WNOHANG | WNOWAIT | __WALL))
            _exit(EXIT_OWN_FAILURE);
        if (!info.si_pid) {
            is_readable(keeper.signals, -1);
            read_signals();
            continue;
        }
        int status = wait_status(&info);
        if (info.si_pid == job->pid) {
            on_command_change(job, status);
            ended = is_an_end(status);
        }
        int change = is_an_end(status) ? WEXITED : WIFSTOPPED(status) ? WSTOPPED : WCONTINUED;
        waitid(P_PID, (id_t)info.si_pid, &info, change | WNOHANG | __WALL);
    }
    read_signals(); /* if the daemon killed the command, it told us first */
}

static _Noreturn void fail_to_start(const struct job *job)
{
    cli_say("cannot start '%s': %m", job->command[0]);
    job_return_slots(job); /* the wrapper will never let the command go */
    _exit(EXIT_OWN_FAILURE);
}

static void start_command(struct job *job)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    job->pid = fork();
    if (job->pid == 0) {
        close(job->channel); /* or the wrapper would not hear of the keeper's death */
        command_start(job);
    }
    sigset_t handled = signal_set(SIGCHLD, SB_KILL_JOB_SIGNAL);
    int fds[JOB_FD_COUNT] = {-1, job->lock_fd, job->guard_fd};
    if (job->pid < 0 || (fds[JOB_FD_COMMAND] = pidfd_open(job->pid, 0)) < 0 ||
        (keeper.signals = signalfd(-1, &handled, SFD_CLOEXEC | SFD_NONBLOCK)) < 0)
        fail_to_start(job);
    setsid();
    if (!job_event_send(job->channel, &(struct job_event){.kind = JOB_STARTED, .number = job->pid},
                        fds) &&
        errno != EPIPE && errno != ECONNRESET)
        fail_to_start(job);
    set_process_title(job, SB_KEEPER_NAME, false);
    CLOSE_ALL_BUT(job->channel, keeper.signals, job->lock_fd, job->guard_fd);
    if (chdir("/") < 0) /* so that leftovers alone keep a file system busy */
        _exit(EXIT_OWN_FAILURE);
}

void keeper_run(struct job *job)
{
    keeper.job = job;
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &job->signal_mask);
    prctl(PR_SET_NAME, SB_KEEPER_NAME);
    /* Unlike the channel's end, this also reaches a keeper that is stopped, or inside a join. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (is_readable(job->channel, 0))
        _exit(EXIT_OWN_FAILURE);
    job_take_slots(job);
    prctl(PR_SET_PDEATHSIG, 0);
    start_command(job);
    follow_command(job);
    job_await_leftovers(job, tell_wrapper);
    job_return_slots(job);
    _exit(EXIT_SUCCESS);
}
