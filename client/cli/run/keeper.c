#include "client/cli/run/keeper.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/run/leftovers.h"
#include "client/cli/run/slots.h"
#include "common/job_mark.h"

#define ATTACH_MS 500
#define DESCRIPTORS_FROM 100 /* clear of those that shell scripts name */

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

/* The leases' values or indexes, with commas between. */
static char *join_with_commas(const struct job *job, bool values)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = or_die(open_memstream(&text, &size));
    for (size_t i = 0; i < job->lease_count; i++) {
        fputs(i ? "," : "", out);
        if (values)
            fputs(job->leases[i].value, out);
        else
            fprintf(out, "%u", job->leases[i].index);
    }
    return or_die(fclose(out) == 0 ? text : NULL);
}

static void set_variables(const struct job *job, const char *own_variable)
{
    bool has_values = sb_kind_traits((enum sb_kind)job->membership.kind)->has_values;
    SB_AUTO_FREE char *indexes = join_with_commas(job, false);
    SB_AUTO_FREE char *values = join_with_commas(job, has_values);
    if (setenv("SLOTBAG_INDEX", indexes, true) < 0 || setenv("SLOTBAG_VALUE", values, true) < 0 ||
        (*own_variable && setenv(own_variable, values, true) < 0))
        cli_die("cannot set the command's environment: %m");
}

/* execvp() says EACCES of a mistyped name too, if a directory on the PATH is closed to us. */
static bool is_nowhere_on_path(const char *name)
{
    const char *path = getenv("PATH");
    if (!path || strchr(name, '/'))
        return false;
    do {
        int length = (int)strcspn(path, ":");
        char file[PATH_MAX];
        snprintf(file, sizeof(file), "%.*s%s%s", length, path, length ? "/" : "", name);
        if (access(file, F_OK) == 0)
            return false;
        path += length;
    } while (*path++);
    return true;
}

static void keep_across_exec(int fd)
{
    if (fd >= 0 && fcntl(fd, F_DUPFD, DESCRIPTORS_FROM) < 0)
        fcntl(fd, F_DUPFD, STDERR_FILENO + 1);
}

/* Runs in the keeper's child. */
static _Noreturn void become_command(const struct job *job)
{
    sb_job_mark_enter(job->tree.mark);
    sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
    /*
     * Tells the daemon which process to show, and learns the pool's variable as it is now. The
     * slots are safe without this, so the job does not wait long for it.
     */
    struct sb_call attach = job_call(job, SB_OP_ATTACH, ATTACH_MS);
    struct sb_answer answer;
    bool attached = sb_call(&attach, &answer, &(struct sb_error){""}) == 0;
    set_variables(job, attached ? answer.reply.membership.env : job->membership.env);
    keep_across_exec(job->lock_fd);
    if (job->leftovers != LEFTOVERS_IGNORE)
        keep_across_exec(job->guard_fd);

    char go = 0;
    if (read(job->start_pipe[0], &go, 1) != 1)
        _exit(EXIT_OWN_FAILURE); /* the wrapper has gone, so nobody wants this any more */
    sigaction(SIGCHLD, &job->on_child, NULL);
    execvp(job->command[0], job->command);
    int cause = errno;
    if (cause == EACCES && is_nowhere_on_path(job->command[0]))
        cause = ENOENT;
    cli_say("cannot run '%s': %s", job->command[0], strerror(cause));
    _exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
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
        become_command(job);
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
