/* slotbag run itself, the wrapper: to whoever started it, it is the command. See job.h. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <sysexits.h>

#include "client/cli/commands.h"
#include "client/cli/find_pool.h"
#include "client/cli/run/cancel.h"
#include "client/cli/run/deadline.h"
#include "client/cli/run/job.h"
#include "client/cli/run/jobserver.h"
#include "client/cli/run/keeper.h"
#include "client/cli/run/leftovers.h"
#include "client/cli/run/note.h"
#include "client/cli/run/pick.h"
#include "client/cli/run/progress.h"
#include "client/cli/run/witness.h"
#include "common/clock.h"
#include "common/job_mark.h"
#include "common/pidfd.h"
#include "common/quantity.h"
#include "common/text.h"

#define RECLAIM_MS 500

static struct {
    struct job *job;
    _Atomic pid_t keeper; /* 0 once it has gone */
    int channel;
    int signals; /* -1 until the command has started: so far they take their usual course */
    int fds[JOB_FD_COUNT];
    bool ended;
} wrapper = {.signals = -1, .fds = {-1, -1, -1}};

static _Noreturn void exit_as_command_did(void)
{
    int status = wrapper.job->status;
    if (WIFEXITED(status))
        _exit(WEXITSTATUS(status));
    prctl(PR_SET_DUMPABLE, 0); /* any core file is the command's */
    sigset_t fatal = signal_set(WTERMSIG(status), WTERMSIG(status));
    signal(WTERMSIG(status), SIG_DFL);
    raise(WTERMSIG(status));
    sigprocmask(SIG_UNBLOCK, &fatal, NULL);
    _exit(128 + WTERMSIG(status));
}

/*
 * The stop is made pending before we check for a later event. So the keeper's SIGCONT, which
 * follows its event, either comes with an event that we see, or cancels or ends this stop.
 */
static void mirror_stop(int number)
{
    if (number == SIGSTOP) {
        if (!wrapper.keeper)
            raise(SIGSTOP);
        return;
    }
    sigset_t stop = signal_set(number, number);
    signal(number, SIG_DFL);
    raise(number);
    if (is_readable(wrapper.channel, 0)) {
        sigtimedwait(&stop, NULL, &(struct timespec){0});
        return;
    }
    sigprocmask(SIG_UNBLOCK, &stop, NULL);
    sigprocmask(SIG_BLOCK, &stop, NULL);
}

static void on_change(int status)
{
    if (WIFSTOPPED(status))
        mirror_stop(WSTOPSIG(status));
    if (WIFEXITED(status) || WIFSIGNALED(status)) {
        wrapper.job->status = status;
        wrapper.ended = true;
        witness_stop();
        deadline_explain_end(wrapper.job);
    }
}

static void announce_leftovers(const struct job_event *event)
{
    const struct job *job = wrapper.job;
    if (job->quiet)
        return;
    char which[64] = "";
    if (event->number)
        snprintf(which, sizeof(which), " (%s, pid %d%s)", event->example.comm, event->example.pid,
                 event->number > 1 ? ", and others" : "");
    cli_say("'%s' left %d process%s behind%s; its slot%s in '%s' stay%s held until %s",
            job->command[0], event->number, event->number == 1 ? "" : "es", which,
            sb_plural(job->lease_count), job->join.request.name, job->lease_count == 1 ? "s" : "",
            event->number == 1 ? "it is gone" : "they are gone");
}

/* Until the command starts, on SIGCHLD and SIGCONT: the keeper runs whenever the wrapper does. */
static void continue_keeper(int cause)
{
    (void)cause;
    int saved = errno;
    pid_t keeper = wrapper.keeper;
    if (keeper)
        kill(keeper, SIGCONT);
    errno = saved;
}

static void on_keeper_gone(void)
{
    int status = 0;
    sb_close(&wrapper.channel);
    waitpid(atomic_exchange(&wrapper.keeper, 0), &status, 0); /* then its children are ours */
    if (wrapper.ended && status == 0)
        exit_as_command_did();
    if (wrapper.job->pid) {
        jobserver_take_over(wrapper.job);
        return;
    }
    jobserver_remove(wrapper.job);
    progress_end();
    if (WIFEXITED(status))
        _exit(WEXITSTATUS(status)); /* it has said why */
    cli_die("'%s' was not started, because its " SB_KEEPER_NAME " was killed",
            wrapper.job->command[0]);
}

static void on_start(pid_t command)
{
    struct job *job = wrapper.job;
    job->pid = command;
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    wrapper.signals = signalfd(-1, &all, SFD_CLOEXEC);
    witness_start(job); /* only now: whatever it gets, the command gets too */
    deadline_watch_as_wrapper(job, wrapper.keeper);
    if (wrapper.signals < 0 || wrapper.fds[JOB_FD_LOCK] < 0 || write(job->start_pipe[1], "", 1) < 0)
        cli_die("cannot start '%s': too many open files", job->command[0]);
}

static void read_keeper_event(void)
{
    struct job_event event;
    if (!job_event_receive(wrapper.channel, &event, wrapper.fds)) {
        on_keeper_gone();
        return;
    }
    switch (event.kind) {
    case JOB_WAITING:
        progress_begin((uint32_t)event.number);
        break;
    case JOB_READY:
        progress_end(); /* the keeper or the command may be about to write */
        send(wrapper.channel, "", 1, MSG_NOSIGNAL);
        break;
    case JOB_IN_CLUSTER:
        deadline_take_event(&event, sb_take_fd(&wrapper.fds[0]));
        break;
    case JOB_STARTED:
        cancel_watch(wrapper.fds[JOB_FD_LOCK], event.member, -1);
        on_start(event.number);
        break;
    case JOB_CANCELLED:
        progress_end();
        cancel_announce(wrapper.job, (uid_t)event.number);
        break;
    case JOB_CHANGED:
        on_change(event.number);
        break;
    case JOB_LEFT_BEHIND:
        announce_leftovers(&event);
        exit_as_command_did();
    }
}

/* A status request makes the daemon reclaim, so the slots are back when `run` returns. */
static void have_daemon_reclaim(void)
{
    struct sb_call call = job_call(wrapper.job, SB_OP_STATUS, RECLAIM_MS);
    job_unlock(wrapper.fds[JOB_FD_LOCK]);
    sb_call(&call, &(struct sb_answer){0}, &(struct sb_error){""});
}

/* With no keeper `run` waits for the leftovers: the daemon would miss one that lost its mark. */
static void take_over_from_keeper(void)
{
    cancel_check(wrapper.job);
    int status = 0;
    pid_t changed = 0;
    while (!wrapper.ended &&
           (changed = waitpid(wrapper.job->pid, &status, WNOHANG | WUNTRACED)) > 0)
        on_change(status);
    if (changed < 0)
        cli_die("cannot wait for '%s' to end: %m", wrapper.job->command[0]);
    if (!wrapper.ended)
        return;
    sigset_t interruptions = signal_set(SIGINT, SIGTERM);
    sigprocmask(SIG_UNBLOCK, &interruptions, NULL);
    job_await_leftovers(wrapper.job, announce_leftovers);
    jobserver_remove(wrapper.job);
    have_daemon_reclaim();
    exit_as_command_did();
}

/* A command such as timeout(1) has left our process group, which in our place it would have led. */
static void signal_commands_own_group(int number)
{
    pid_t command = wrapper.job->pid;
    if (getpgrp() != getpid() || getpgid(command) != command)
        return;
    /* The keeper's session makes that group an orphan, and the kernel spares those a Ctrl-Z. */
    bool suspends = number == SIGTSTP && getsid(0) == getsid(getppid());
    kill(-command, suspends ? SIGSTOP : number);
}

static void pass_signal_on(void)
{
    struct signalfd_siginfo info;
    if (read(wrapper.signals, &info, sizeof(info)) != sizeof(info) || wrapper.ended)
        return;
    int number = (int)info.ssi_signo;
    if (number == SIGCHLD || (wrapper.keeper && (pid_t)info.ssi_pid == wrapper.keeper))
        return;
    if (number == SIGCONT) /* it may have been stopped just as it left our group */
        continue_keeper(number);
    pid_t command = wrapper.job->pid;
    /* One sent to us and then to our group, as by timeout(1), may have arrived as one. */
    bool may_be_ours_too =
        info.ssi_code != SI_KERNEL && getpgrp() != getpid() && getpgid(command) != getpgrp();
    siginfo_t queued = {.si_signo = number, .si_code = SI_QUEUE};
    queued.si_pid = wrapper.job->wrapper;
    queued.si_uid = getuid();
    queued.si_ptr = (void *)(uintptr_t)info.ssi_ptr;
    if (witness_had_it_too(number) && !may_be_ours_too)
        signal_commands_own_group(number);
    else
        pidfd_send_signal(wrapper.fds[JOB_FD_COMMAND], number,
                          info.ssi_code == SI_QUEUE ? &queued : NULL, 0);
}

/* As after `server & exec slotbag run ...`, or as a container's init. */
static bool may_have_other_children(const struct job *job)
{
    return job->wrapper == 1 ||
           waitid(P_ALL, 0, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

static void start_keeper(struct job *job)
{
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL}, &job->on_child);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    job->wrapper = getpid();
    bool has_others = may_have_other_children(job);
    int ends[2];
    pid_t keeper = 0;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0 ||
        pipe2(job->start_pipe, O_CLOEXEC) < 0 || (keeper = fork()) < 0)
        cli_die("cannot start '%s': %m", job->command[0]);
    if (keeper == 0) {
        close(ends[0]);
        close(job->start_pipe[1]);
        job->channel = ends[1];
        keeper_run(job);
    }
    job->tree.marked_only = has_others;
    wrapper.keeper = keeper;
    wrapper.channel = ends[0];
    struct sigaction action = {.sa_handler = continue_keeper, .sa_flags = SA_RESTART};
    sigaction(SIGCHLD, &action, NULL);
    sigaction(SIGCONT, &action, NULL);
    sigset_t handled = signal_set(SIGCHLD, SIGCONT);
    sigprocmask(SIG_UNBLOCK, &handled, NULL);
    /* If this process was stopped just after the fork, both signals came before their handler. */
    siginfo_t stopped = {0};
    if (waitid(P_PID, (id_t)keeper, &stopped, WSTOPPED | WNOHANG) == 0 && stopped.si_pid)
        continue_keeper(SIGCHLD);
}

static _Noreturn void run_wrapper(struct job *job)
{
    wrapper.job = job;
    start_keeper(job);
    progress_init(job);
    /* The pipe's reading end too, so that writing to a command that has died raises no SIGPIPE. */
    CLOSE_ALL_BUT(STDERR_FILENO, wrapper.channel, job->start_pipe[0], job->start_pipe[1]);

    for (;;) {
        struct pollfd ready[] = {{.fd = wrapper.channel, .events = POLLIN},
                                 {.fd = wrapper.signals, .events = POLLIN}};
        int due_ms = !job->pid ? progress_due_ms() : wrapper.keeper ? -1 : cancel_due_ms();
        if (poll(ready, SB_LENGTH(ready), due_ms) == 0 && !job->pid)
            progress_refresh();
        else if (ready[0].revents)
            read_keeper_event();
        else if (ready[1].revents)
            pass_signal_on();
        if (!wrapper.keeper)
            take_over_from_keeper();
    }
}

static uint64_t read_number(const char *option, const char *text, uint64_t least, uint64_t most)
{
    uint64_t number = 0;
    if (sb_parse_quantity(text, SB_PLAIN_NUMBER, &number) < 0 || number < least || number > most)
        cli_die_of_usage("%s: '%s' is not a whole number from %u to %u", option, text,
                         (unsigned)least, (unsigned)most);
    return number;
}

static int read_timeout_ms(bool nonblock, const char *text)
{
    if (nonblock && text)
        cli_die_of_usage("-n does not wait, and -w does: give one of them");
    if (!text)
        return nonblock ? 0 : -1;
    uint64_t ns = 0;
    int rc = sb_parse_quantity(text, SB_SECONDS, &ns);
    if (rc == -EINVAL)
        cli_die_of_usage("-w: '%s' is not a number of seconds, or a time such as 10m", text);
    if (rc < 0 || ns > (uint64_t)INT_MAX * SB_MS)
        cli_die_of_usage("-w: %s is over the limit of 24 days; without -w there is none", text);
    return (int)((ns + SB_MS - 1) / SB_MS);
}

static enum leftovers read_leftovers(const char *text)
{
    static const char *const words[] = {
        [LEFTOVERS_WAIT] = "wait", [LEFTOVERS_KILL] = "kill", [LEFTOVERS_IGNORE] = "ignore"};
    for (size_t i = 0; i < SB_LENGTH(words); i++)
        if (!strcmp(text, words[i]))
            return (enum leftovers)i;
    cli_die_of_usage("--leftovers: '%s' is not one of wait, kill and ignore", text);
}

static void prepare_join(struct job *job, const char *name, struct sb_settings *settings)
{
    struct sb_call *call = &job->join;
    struct sb_error error;
    bool creating = sb_settings_any(settings);
    if (creating && sb_settings_finish(settings, &error) < 0)
        cli_die_of_usage("%s%s", error.text,
                         settings->text[SB_SET_SLOTS] || settings->text[SB_SET_VALUES]
                             ? ""
                             : "; to use a pool that exists, give run no settings");
    int rc = creating ? sb_call_creating(call, SB_OP_JOIN, name, settings, &error)
                      : sb_call_existing(call, SB_OP_JOIN, name, &error);
    if (rc == -ENOENT) {
        struct sb_guess guess = cli_guess_pool(name);
        cli_die("%s%s", error.text,
                *guess.text ? guess.text
                            : "; `slotbag status` lists the pools, and `slotbag create` makes one");
    }
    if (rc < 0)
        cli_die("%s", error.text);
    call->request.flags = SB_REQUEST_JOB;
    call->request.job_mark = job->leftovers == LEFTOVERS_IGNORE ? 0 : job->tree.mark;
}

/*
 * Otherwise our own descriptors would take the numbers of closed streams, and get what is meant for
 * those. The command finds them closed again.
 */
static void reserve_standard_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/", O_PATH | O_CLOEXEC) != fd)
            cli_die("cannot reserve descriptor %d: %m", fd);
}

static int command_run(char **argv)
{
    cli_fail_with(EXIT_OWN_FAILURE);
    reserve_standard_streams();
    static struct sb_settings settings;
    static struct job job;
    bool nonblock = false;
    const char *take = "1";
    const char *pick = NULL;
    const char *wait = NULL;
    const char *conflict = NULL;
    const char *label = "";
    const char *leftovers = "wait";
    const struct cli_option options[] = {{"take", 0, NULL, &take},
                                         {"pick", 0, NULL, &pick},
                                         {"nonblock", 'n', &nonblock, NULL},
                                         {"wait", 'w', NULL, &wait},
                                         {"conflict-exit-code", 'E', NULL, &conflict},
                                         {"leftovers", 0, NULL, &leftovers},
                                         {"label", 0, NULL, &label},
                                         {"quiet", 'q', &job.quiet, NULL},
                                         {"jobserver", 0, &job.has_jobserver, NULL},
                                         {0}};
    const char *name = cli_parse(
        &run_command, argv,
        &(struct cli_syntax){.options = options, .settings = &settings, .command = &job.command});
    if (!job.command[0])
        cli_die_of_usage("the command is missing: slotbag run %s -- COMMAND...", name);
    if (job.command[1] && !strcmp(job.command[1], "--") &&
        !job.command[0][strspn(job.command[0], SB_DIGITS ",")])
        cli_die_of_usage("unexpected '%s' before --; see slotbag run --help", job.command[0]);
    job.lease_count = read_number("--take", take, 1, SB_MAX_SLOTS);
    job.picks = pick ? pick_parse(pick) : NULL;
    job.leftovers = read_leftovers(leftovers);
    job.timeout_ms = read_timeout_ms(nonblock, wait);
    job.timeout_status = conflict ? (int)read_number("-E", conflict, 0, 255) : EX_TEMPFAIL;
    job.tree.mark = sb_job_mark_new();
    prepare_join(&job, name, &settings);
    job_describe(&job, label);
    jobserver_prepare(&job);
    run_wrapper(&job);
}

const struct cli_command run_command = {
    "run",
    command_run,
    "POOL [OPTION]... -- COMMAND...",
    "wait for a slot, and run a command while holding it",
    "  --take N                   wait for N slots, and hold them all\n"
    "  --jobserver                lend make, ninja or cargo one slot per recipe\n"
    "  --pick VALUES              accept only these values, such as 2,3\n"
    "  -n, --nonblock             give up instead of waiting for another holder\n"
    "  -w, --wait SECONDS         give up after waiting this long\n"
    "  -E, --conflict-exit-code N exit with N on giving up (default 75)\n"
    "  --label TEXT               the job's name in status, history and the log\n"
    "  -q, --quiet                print only errors, and give up silently\n"
    "  --leftovers wait|kill|ignore\n"
    "                             if processes outlive the command, keep the slot for\n"
    "                             them (default), kill them, or return the slot\n"
    "\n"
    "The command finds its slots' values in SLOTBAG_VALUE, and their numbers in\n"
    "SLOTBAG_INDEX. If you give settings, run creates the pool unless it exists.\n"
    "run exits with the command's status. It exits with 125 if it fails itself,\n"
    "126 if the command cannot be run, and 127 if the command is not found.\n",
    true};
