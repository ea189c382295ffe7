#include "client/cli/run/keeper.h"

#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/run/cancel.h"
#include "client/cli/run/command.h"
#include "client/cli/run/deadline.h"
#include "client/cli/run/jobserver.h"
#include "client/cli/run/leftovers.h"
#include "client/cli/run/note.h"
#include "client/cli/run/pick.h"
#include "common/clock.h"
#include "common/job_mark.h"
#include "common/pidfd.h"
#include "common/text.h"

#define LEAST_JOIN_MS 1500 /* for a daemon that is there or can start, however short -w is */
#define QUIET_JOIN_MS 2000
#define SLOW_JOIN_MS 20
#define CHECK_MS 45
#define CHECKS_PER_CALL 10
#define ATTACH_MS 500
#define SPARE_MS 250  /* for a build to notice a waiter, and give up a slot that it is not using */
#define CLAIM_MS 1000 /* for a slot that nobody holds to come from the cluster */

static struct {
    struct job *job;
    bool owes_shortage; /* to be announced if no slot comes from the cluster soon */
} keeper;

static void tell_wrapper(const struct job_event *event)
{
    job_event_send(keeper.job->channel, event, NULL);
}

/* Not by a signalfd, whose reader would also be woken by each of the jobserver's signals. */
static void await_signal(sigset_t wakers, int timeout_ms)
{
    struct timespec timeout = sb_timespec(timeout_ms * SB_MS);
    if (sigtimedwait(&wakers, NULL, timeout_ms < 0 ? NULL : &timeout) == SB_KILL_JOB_SIGNAL) {
        keeper.job->abandoned = true;
        job_signal_tree(keeper.job, SIGKILL);
    }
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
    if (is_an_end(status))
        job_note_status(status);
    tell_wrapper(&(struct job_event){.kind = JOB_CHANGED, .number = status});
    /* What the wrapper cannot do to itself in a safe order; see mirror_stop(). */
    if (WIFSTOPPED(status) ? WSTOPSIG(status) == SIGSTOP : was_stopped)
        job_signal_wrapper(job, WIFSTOPPED(status) ? SIGSTOP : SIGCONT);
}

/* Each change is told before it is collected, so that a wrapper that takes over misses none. */
static void follow_command(struct job *job)
{
    for (bool ended = false; !ended;) {
        cancel_check(job);
        siginfo_t info = {0};
        if (waitid(P_ALL, 0, &info, WEXITED | WSTOPPED | WCONTINUED | WNOHANG | WNOWAIT | __WALL))
            _exit(EXIT_OWN_FAILURE);
        if (!info.si_pid) {
            await_signal(signal_set(SIGCHLD, SB_KILL_JOB_SIGNAL), cancel_due_ms());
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
    /* If the daemon killed the command, it told us first. */
    await_signal(signal_set(SB_KILL_JOB_SIGNAL, SB_KILL_JOB_SIGNAL), 0);
}

static int first_join_ms(const struct job *job)
{
    const struct sb_run_dir *run_dir = &job->join.run_dir;
    if (job->timeout_ms < 0)
        return QUIET_JOIN_MS;
    if (job->timeout_ms >= LEAST_JOIN_MS)
        return job->timeout_ms;
    if (sb_may_start_daemon(run_dir) || sb_daemon_is_running(run_dir))
        return LEAST_JOIN_MS;
    return job->timeout_ms ? job->timeout_ms : 1;
}

/* Exits if the command is mistyped. A job that need not wait leaves that to exec. */
static void check_command(const struct job *job)
{
    bool slot_sets_path = !strcmp(job->membership.env, "PATH") && !strchr(job->command[0], '/');
    int cause = slot_sets_path ? 0 : command_find(job->command[0]);
    if (!cause)
        return;
    job_note_failure(cause == ENOENT ? SB_JOB_COMMAND_NOT_FOUND : SB_JOB_COMMAND_NOT_RUNNABLE);
    slotbag_close(job->pool);
    _exit(command_explain(job->command[0], cause));
}

static _Noreturn void fail_to_get_slots(const struct job *job, bool gave_up)
{
    if (gave_up)
        job_note_timed_out();
    if (!gave_up || !job->quiet)
        cli_say("%s", slotbag_errmsg());
    slotbag_close(job->pool);
    _exit(gave_up ? job->timeout_status : EXIT_OWN_FAILURE);
}

static void join(struct job *job)
{
    struct sb_call call = job->join;
    struct sb_control_reply reply;
    call.timeout_ms = first_join_ms(job);
    int rc = sb_open(&call, SLOTBAG_IN_ORDER, &job->pool, &reply);
    if (rc == -ETIMEDOUT)
        check_command(job);
    if (rc == -ETIMEDOUT && job->timeout_ms < 0 && !job->quiet)
        cli_say("%s; waiting for the daemon", slotbag_errmsg());
    while (rc == -ETIMEDOUT && job->timeout_ms < 0)
        rc = sb_open(&job->join, SLOTBAG_IN_ORDER, &job->pool, &reply);
    if (rc < 0)
        fail_to_get_slots(job, rc == -ETIMEDOUT);
    if (*reply.message.text && !job->quiet)
        cli_say("%s", reply.message.text);
    /* Where users share pools, a private one may lend the same devices a second time. */
    if (reply.made_pool && !job->quiet && call.run_dir.kind == SB_USER_RUN_DIR &&
        access(SB_SYSTEM_DIR "/" SB_SUPERVISED_FILE, F_OK) == 0)
        cli_say("made the pool '%s', which is yours alone; `slotbag status` lists the shared pools",
                call.request.name);
    job->membership = reply.membership;
    sb_job_fds(job->pool, &job->lock_fd, &job->guard_fd, &job->segment_fd);
    cancel_watch(job->lock_fd, job->membership.member, job->channel);
}

static void check_enclosing_jobs(const struct job *job)
{
    uint32_t limit = sb_pool_slot_limit(job->pool);
    uint32_t enclosing = job->membership.held_by_enclosing_jobs;
    if (job->lease_count > limit || job->lease_count + enclosing <= limit)
        return;
    job_note_failure(SB_JOB_BLOCKED_BY_OUTER_JOB);
    slotbag_close(job->pool);
    cli_die("this runs inside a job that holds %u of the %u slot%s of '%s', so waiting for %zu "
            "more would never end",
            enclosing, limit, sb_plural(limit), job->join.request.name, job->lease_count);
}

/* Only the daemon makes, checks and resets slots. */
static bool daemon_answers(const struct job *job)
{
    struct sb_call call = job_call(job, SB_OP_DIAGNOSE, LEAST_JOIN_MS);
    call.request.index = SB_TOPIC_BACKUP;
    call.never_start = false;
    return sb_call(&call, &(struct sb_answer){0}, &(struct sb_error){""}) == 0;
}

static int borrow_now(struct job *job)
{
    return slotbag_borrow_many(job->pool, job->lease_count, 0, job->leases);
}

/* Returns once the wrapper has shown that it is running. */
static void await_wrapper(const struct job *job)
{
    job_event_send(job->channel, &(struct job_event){.kind = JOB_READY}, NULL);
    cancel_or_readable(job, job->channel, -1);
    char answer = 0;
    if (TEMP_FAILURE_RETRY(read(job->channel, &answer, 1)) != 1)
        _exit(EXIT_OWN_FAILURE);
}

static bool read_stat(pid_t pid, struct sb_proc *proc)
{
    SB_AUTO_CLOSE int process = sb_proc_open(pid);
    return sb_proc_read_stat(process, proc);
}

/*
 * The first in line keeps the slots that it has gathered for as long as its cell answers, which it
 * must not do while `run` is stopped. So the thread that waits then stops the keeper. It
 * does not for a wrapper that is only slow: the kernel hangs up on an orphaned process group that
 * has a stopped process.
 */
static void stop_with_wrapper(void)
{
    struct sb_proc proc;
    if (read_stat(sb_proc_self(), &proc) && read_stat(proc.parent, &proc) && proc.stopped)
        raise(SIGSTOP); /* until continue_keeper() */
}

static void announce_shortage(const struct job *job)
{
    struct sb_error cause;
    if (sb_pool_is_drained_for(job->pool, job->lease_count, &cause))
        cli_say("waiting for '%s', which cannot lend enough slots for this job now: %s",
                job->join.request.name, cause.text);
}

/* False if the job does not wait for holders, and would now have to. */
static bool await_turn(const struct job *job, struct slotbag_request *request)
{
    if (keeper.owes_shortage) {
        if (cancel_or_readable(job, slotbag_request_fd(request), CLAIM_MS))
            return true;
        keeper.owes_shortage = false;
        announce_shortage(job);
    }
    struct job_event waiting = {.kind = JOB_WAITING, .number = (int)job->membership.member};
    job_event_send(job->channel, &waiting, NULL);
    int check_ms = job->timeout_ms ? -1 : CHECK_MS;
    for (int checks = 1; !cancel_or_readable(job, slotbag_request_fd(request), check_ms); checks++)
        if (sb_pool_is_full(job->pool, job->lease_count, false) ||
            (checks % CHECKS_PER_CALL == 0 && !daemon_answers(job)))
            return false;
    return true;
}

static int borrow_in_line(struct job *job, int timeout_ms)
{
    struct slotbag_request *request = NULL;
    int rc = sb_job_request(job->pool, job->lease_count, timeout_ms, stop_with_wrapper, &request);
    if (rc < 0)
        return rc;
    for (bool waits = true;
         waits && (rc = slotbag_request_finish(request, job->leases)) == -EAGAIN;) {
        waits = await_turn(job, request);
        /* Meanwhile the cell does not answer, so a stopped `run` is passed over. */
        await_wrapper(job);
    }
    slotbag_request_close(request);
    return rc == -EAGAIN ? borrow_now(job) : rc;
}

static int borrow(struct job *job, int spent_ms)
{
    /* A failed try would tell the daemon to keep slots ready for borrowers that never wait. */
    int rc = job->timeout_ms && sb_borrow_would_ask_daemon(job->pool) ? -EAGAIN : borrow_now(job);
    if (rc != -EAGAIN)
        return rc;
    /* Making a slot may also make the command. */
    if (!sb_kind_traits((enum sb_kind)job->membership.kind)->is_made ||
        sb_pool_is_full(job->pool, job->lease_count, true))
        check_command(job);
    bool may_get_claims = sb_pool_may_get_claims(job->pool, job->lease_count);
    if (job->timeout_ms && !job->quiet && may_get_claims)
        keeper.owes_shortage =
            sb_pool_is_drained_for(job->pool, job->lease_count, &(struct sb_error){""});
    else if (job->timeout_ms && !job->quiet)
        announce_shortage(job);
    if (job->timeout_ms > 0)
        return borrow_in_line(job, job->timeout_ms > spent_ms ? job->timeout_ms - spent_ms : 1);
    /* -n does not wait for holders, but does for a slot to be made, checked or reset. */
    if (job->timeout_ms == 0 && sb_pool_is_full(job->pool, job->lease_count, true)) {
        if (!may_get_claims && !sb_pool_has_spare(job->pool))
            return rc;
        job->timeout_ms = may_get_claims ? CLAIM_MS : SPARE_MS;
        return borrow_in_line(job, job->timeout_ms);
    }
    return borrow_in_line(job, -1);
}

/* Exits if it fails. */
static void take_slots(struct job *job)
{
    job->leases = or_die(calloc(job->lease_count, sizeof(*job->leases)));
    int64_t began_ns = sb_now_ns();
    join(job);
    job_note_joined(job);
    jobserver_check_pool(job);
    check_enclosing_jobs(job);
    pick_apply(job);
    int64_t join_ms = (sb_now_ns() - began_ns) / SB_MS;
    bool was_slow = join_ms >= SLOW_JOIN_MS;
    if (was_slow) /* long enough for someone to have stopped `run` */
        await_wrapper(job);
    int rc = borrow(job, was_slow && job->timeout_ms > 0 ? (int)join_ms : 0);
    if (rc < 0) {
        job_note_failure(rc == -EINVAL  ? SB_JOB_REQUEST_IMPOSSIBLE
                         : rc == -EBUSY ? SB_JOB_TOO_MANY_WAITERS
                                        : SB_JOB_SYSTEM_ERROR);
        fail_to_get_slots(job, rc == -EAGAIN || rc == -ETIMEDOUT || rc == -EHOSTDOWN);
    }
    job_note_started(job);
}

static void return_slots(const struct job *job)
{
    jobserver_close();
    job_note_returning();
    sb_job_return(job->pool, job->leases, job->lease_count, WIFSIGNALED(job->status));
    job_unlock(job->lock_fd);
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
        (*own_variable && setenv(own_variable, values, true) < 0) ||
        ((has_values || *own_variable || sb_pool_has_fixed_values(job->pool)) &&
         !pick_export(job, values)))
        cli_die("cannot set the command's environment: %m");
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
    jobserver_export(job);
    keep_across_exec(job->lock_fd);
    if (job->leftovers != LEFTOVERS_IGNORE)
        keep_across_exec(job->guard_fd);

    char go = 0;
    if (read(job->start_pipe[0], &go, 1) != 1)
        _exit(EXIT_OWN_FAILURE); /* the wrapper has gone, so nobody wants this any more */
    sigaction(SIGCHLD, &job->on_child, NULL);
    execvp(job->command[0], job->command);
    _exit(command_explain(job->command[0], errno));
}

static _Noreturn void fail_to_start(const struct job *job)
{
    cli_say("cannot start '%s': %m", job->command[0]);
    job_note_failure(SB_JOB_SYSTEM_ERROR);
    return_slots(job); /* the wrapper will never let the command go */
    _exit(EXIT_OWN_FAILURE);
}

static void start_command(struct job *job)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (!jobserver_open(job)) {
        job_note_failure(SB_JOB_NO_JOBSERVER);
        return_slots(job);
        _exit(EXIT_OWN_FAILURE);
    }
    job->pid = fork();
    if (job->pid == 0) {
        close(job->channel); /* or the wrapper would not hear of the keeper's death */
        become_command(job);
    }
    int fds[JOB_FD_COUNT] = {-1, job->lock_fd, job->guard_fd};
    if (job->pid < 0 || (fds[JOB_FD_COMMAND] = pidfd_open(job->pid, 0)) < 0)
        fail_to_start(job);
    setsid();
    if (!deadline_tell_wrapper(job))
        fail_to_start(job);
    if (!job_event_send(job->channel,
                        &(struct job_event){.kind = JOB_STARTED,
                                            .number = job->pid,
                                            .member = job->membership.member},
                        fds) &&
        errno != EPIPE && errno != ECONNRESET)
        fail_to_start(job);
    set_process_title(job, SB_KEEPER_NAME, false);
    CLOSE_ALL_BUT(job->channel, job->lock_fd, job->guard_fd, job->segment_fd, job->pipes.offered,
                  job->pipes.returned, job->has_jobserver ? STDERR_FILENO : -1);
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
    take_slots(job);
    cancel_check_before_start(job);
    prctl(PR_SET_PDEATHSIG, 0);
    start_command(job);
    deadline_watch_as_keeper(job);
    jobserver_start();
    follow_command(job);
    jobserver_note_command_ended();
    job_await_leftovers(job, tell_wrapper);
    return_slots(job);
    _exit(EXIT_SUCCESS);
}
