/* The keeper: the pool's member, the command's parent, and the last of a job to go. */
#include <poll.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/run/job.h"
#include "common/cleanup.h"

static struct {
    struct job *job;
    int channel;
    int signals; /* -1 until the command has started */
} keeper = {.signals = -1};

void close_all_but(const int kept[], size_t count)
{
    int highest = -1;
    for (size_t i = 0; i < count; i++)
        highest = kept[i] > highest ? kept[i] : highest;
    for (int fd = 0; fd < highest; fd++) {
        bool is_kept = false;
        for (size_t i = 0; i < count; i++)
            is_kept |= kept[i] == fd;
        if (!is_kept)
            close(fd);
    }
    closefrom(highest + 1);
}

void retitle(const struct job *job, const char *name, bool with_command)
{
    prctl(PR_SET_NAME, name);
    /* The arguments lie one after another, from the program's name to the command's last word. */
    char *end = job->command[0] - 1;
    for (char **word = job->command; *word && !with_command; word++)
        end = *word + strlen(*word);
    strncpy(program_invocation_name, name, (size_t)(end - program_invocation_name));
}

void keeper_tell(const struct job_event *event)
{
    job_event_send(keeper.channel, event, NULL);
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

bool keeper_poll(int fd, int timeout_ms)
{
    struct pollfd ready[] = {{.fd = fd, .events = POLLIN},
                             {.fd = keeper.signals, .events = POLLIN}};
    if (poll(ready, SB_LENGTH(ready), timeout_ms) <= 0)
        return false;
    if (ready[1].revents)
        read_signals();
    return ready[0].revents;
}

void keeper_await_wrapper(void)
{
    keeper_tell(&(struct job_event){.kind = JOB_READY});
    while (!keeper_poll(keeper.channel, -1))
        continue;
    char answer = 0;
    if (read(keeper.channel, &answer, 1) != 1)
        _exit(EXIT_OWN_FAILURE);
}

static bool read_stat(pid_t pid, struct sb_proc *proc)
{
    SB_AUTO_CLOSE int process = sb_proc_open(pid);
    return sb_proc_read_stat(process, proc);
}

/* Not for one that is only slow: a stopped member gets a whole group hung up on, if it is orphaned.
 */
void keeper_stop_with_wrapper(void)
{
    struct sb_proc proc;
    if (read_stat(sb_proc_self(), &proc) && read_stat(proc.parent, &proc) && proc.stopped)
        raise(SIGSTOP); /* until continue_keeper() */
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
    keeper_tell(&(struct job_event){.kind = JOB_CHANGED, .number = status});
    /* What the wrapper cannot do to itself in a safe order; see mirror_stop(). */
    if (WIFSTOPPED(status) ? WSTOPSIG(status) == SIGSTOP : was_stopped)
        signal_wrapper(job, WIFSTOPPED(status) ? SIGSTOP : SIGCONT);
}

/* Each change is told before it is collected, so that a wrapper standing in misses none. */
static void follow_command(struct job *job)
{
    for (bool ended = false; !ended;) {
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WSTOPPED | WCONTINUED | WNOHANG | WNOWAIT | __WALL))
            _exit(EXIT_OWN_FAILURE);
        if (!info.si_pid) {
            keeper_poll(-1, -1);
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
    const struct sb_handle *handle = sb_handle_of(job->pool);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    job->pid = fork();
    if (job->pid == 0) {
        close(keeper.channel); /* or the wrapper would not hear of the keeper's death */
        command_start(job);
    }
    sigset_t heeded;
    sigemptyset(&heeded);
    sigaddset(&heeded, SIGCHLD);
    sigaddset(&heeded, SB_KILL_JOB_SIGNAL);
    int fds[JOB_FD_COUNT] = {-1, handle->lock_fd, handle->guard_fd};
    if (job->pid < 0 || (fds[JOB_FD_COMMAND] = pidfd_open(job->pid, 0)) < 0 ||
        (keeper.signals = signalfd(-1, &heeded, SFD_CLOEXEC | SFD_NONBLOCK)) < 0)
        fail_to_start(job);
    setsid();
    if (!job_event_send(keeper.channel,
                        &(struct job_event){.kind = JOB_STARTED, .number = job->pid}, fds) &&
        errno != EPIPE && errno != ECONNRESET)
        fail_to_start(job);
    retitle(job, SB_KEEPER_NAME, false);
    CLOSE_ALL_BUT(keeper.channel, keeper.signals, handle->lock_fd, handle->guard_fd);
    if (chdir("/") < 0) /* so that leftovers alone keep a file system busy */
        _exit(EXIT_OWN_FAILURE);
}

void keeper_run(struct job *job, int channel)
{
    keeper.job = job;
    keeper.channel = channel;
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &job->signal_mask);
    prctl(PR_SET_NAME, SB_KEEPER_NAME);
    /* Unlike the channel's end, this also reaches a keeper that is stopped, or inside a join. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (keeper_poll(channel, 0))
        _exit(EXIT_OWN_FAILURE);
    job_take_slots(job);
    prctl(PR_SET_PDEATHSIG, 0);
    start_command(job);
    follow_command(job);
    job_wind_up(job, keeper_tell);
    job_return_slots(job);
    _exit(EXIT_SUCCESS);
}
