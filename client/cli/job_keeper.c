/* The keeper: the command's parent, and the last of a job to go. */
#include <fcntl.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/job.h"
#include "shm/cleanup.h"
#include "shm/clock.h"

#define LINGER_NS (50 * SB_MS) /* those that the same Ctrl-C is ending are not left behind */
#define TERM_NS (2 * SB_SECOND)
#define KILL_NS (5 * SB_SECOND)
#define KILL_AGAIN_NS (10 * SB_MS)
#define LOOK_AGAIN_NS SB_SECOND /* one that execs slotbagd raises no event */
#define LISTED 4096

static int wrapper_channel = -1;

void close_all_but(int first, int second, int third)
{
    int highest = first > second ? first : second;
    highest = third > highest ? third : highest;
    for (int fd = 0; fd < highest; fd++)
        if (fd != first && fd != second && fd != third)
            close(fd);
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

/* A daemon that the job happened to start is none of its leftovers. */
static bool all_gone(void)
{
    pid_t reaped = 0;
    while ((reaped = waitpid(-1, NULL, WNOHANG | __WALL)) > 0) {
    }
    return reaped < 0 || sb_proc_has_only_daemons(getpid());
}

static bool all_gone_within(int64_t allowed_ns)
{
    sigset_t child_ended;
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    for (int64_t deadline_ns = sb_now_ns() + allowed_ns; !all_gone();) {
        int64_t left_ns = deadline_ns - sb_now_ns();
        if (left_ns <= 0)
            return false;
        struct timespec left = sb_timespec(left_ns);
        sigtimedwait(&child_ended, NULL, &left);
    }
    return true;
}

static struct sb_descendant leftovers[LISTED];

static void signal_leftovers(int signal)
{
    size_t count = sb_proc_job(getpid(), leftovers, LISTED);
    for (size_t i = 0; i < count; i++)
        kill(leftovers[i].pid, signal);
}

/* False if some are beyond our power, as those of another user are. */
static bool end_leftovers(void)
{
    signal_leftovers(SIGTERM);
    signal_leftovers(SIGCONT);
    if (all_gone_within(TERM_NS))
        return true;
    for (int64_t spent_ns = 0; spent_ns < KILL_NS; spent_ns += KILL_AGAIN_NS) {
        signal_leftovers(SIGKILL); /* again and again, since they may be forking */
        if (all_gone_within(KILL_AGAIN_NS))
            return true;
    }
    return false;
}

static void return_slots(const struct job *job)
{
    struct sb_handle *handle = sb_handle_of(job->pool);
    bool died = WIFSIGNALED(job->status);
    for (size_t i = 0; i < job->lease_count; i++) {
        const struct slotbag_lease *lease = &job->leases[i];
        int rc = sb_end_lease(job->pool, lease->index, lease->private_words[SB_LEASE_WORD],
                              died ? SB_HOLDER_DIED : SB_RETURNED);
        if (rc == 0 && died)
            sb_count(&sb_header(&handle->bag)->counters.reclaimed);
    }
    atomic_fetch_or(&handle->bag.segment->marks[job->member], SB_MARK_LEFT);
    /* For everyone who shares the descriptor, ignored leftovers too. */
    fcntl(handle->lock_fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
}

void job_wind_up(const struct job *job, void (*tell)(const struct job_event *event))
{
    bool done = job->leftovers == LEFTOVERS_IGNORE || all_gone() ||
                (job->leftovers == LEFTOVERS_KILL ? end_leftovers() : all_gone_within(LINGER_NS));
    if (!done) {
        size_t count = sb_proc_job(getpid(), leftovers, LISTED);
        tell(&(struct job_event){JOB_LEFT_BEHIND, (int)count, leftovers[0]});
        while (!all_gone_within(LOOK_AGAIN_NS)) {
        }
    }
    return_slots(job);
}

static void tell_wrapper(const struct job_event *event)
{
    send(wrapper_channel, event, sizeof(*event), MSG_NOSIGNAL);
}

static void signal_wrapper(const struct job *job, int signal)
{
    if (getppid() == job->wrapper)
        kill(job->wrapper, signal);
}

/* Each change is told before it is collected, so that a wrapper standing in misses none. */
static void follow_command(struct job *job)
{
    for (bool stopped = false;;) {
        siginfo_t info = {0};
        int flags = WEXITED | WSTOPPED | WCONTINUED | __WALL;
        if (waitid(P_ALL, 0, &info, flags | WNOWAIT) < 0)
            _exit(EXIT_OWN_FAILURE);
        bool ended = info.si_code != CLD_STOPPED && info.si_code != CLD_CONTINUED;
        if (info.si_pid == job->pid && ended) {
            job->status =
                info.si_code == CLD_EXITED ? W_EXITCODE(info.si_status, 0) : info.si_status;
            tell_wrapper(&(struct job_event){.kind = JOB_CHANGED, .number = job->status});
        }
        int status = 0;
        pid_t changed = waitpid(info.si_pid, &status, WNOHANG | WUNTRACED | WCONTINUED | __WALL);
        if (changed != job->pid)
            continue;
        if (!ended)
            tell_wrapper(&(struct job_event){.kind = JOB_CHANGED, .number = status});
        /* What the wrapper cannot do to itself in a safe order; see mirror_stop(). */
        if (WIFSTOPPED(status) ? WSTOPSIG(status) == SIGSTOP : stopped)
            signal_wrapper(job, WIFSTOPPED(status) ? SIGSTOP : SIGCONT);
        stopped = WIFSTOPPED(status);
        job->status = status;
        if (WIFEXITED(status) || WIFSIGNALED(status))
            return;
    }
}

void keeper_run(struct job *job, int channel)
{
    wrapper_channel = channel;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    job->pid = fork();
    if (job->pid == 0)
        command_start(job, channel);
    if (job->pid < 0) {
        cli_say("cannot start '%s': %m", job->command[0]);
        _exit(EXIT_OWN_FAILURE);
    }
    setsid();
    retitle(job, SB_KEEPER_NAME, false);
    tell_wrapper(&(struct job_event){.kind = JOB_STARTED, .number = job->pid});
    close_all_but(channel, sb_handle_of(job->pool)->lock_fd, -1);
    if (chdir("/") < 0) /* so that leftovers alone keep a file system busy */
        _exit(EXIT_OWN_FAILURE);
    follow_command(job);
    job_wind_up(job, tell_wrapper);
    _exit(EXIT_SUCCESS);
}
