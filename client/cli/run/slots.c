#include "client/cli/run/slots.h"

#include "client/cli/cli.h"
#include "common/clock.h"
#include "common/text.h"

#define LEAST_JOIN_MS 1500 /* for a daemon that is there or can start, however short -w is */
#define QUIET_JOIN_MS 2000
#define SLOW_JOIN_MS 20
#define CHECK_MS 45
#define CHECKS_PER_CALL 10
#define LONG_CHECK_MS 500

static int first_join_ms(const struct job *job)
{
    const struct sb_run_dir *run_dir = &job->join.run_dir;
    if (job->timeout_ms < 0)
        return QUIET_JOIN_MS;
    if (job->timeout_ms >= LEAST_JOIN_MS)
        return job->timeout_ms;
    if (sb_daemon_is_running(run_dir) || sb_may_start_daemon(run_dir))
        return LEAST_JOIN_MS;
    return job->timeout_ms ? job->timeout_ms : 1;
}

static void join(struct job *job)
{
    struct sb_call call = job->join;
    struct sb_control_reply reply;
    call.timeout_ms = first_join_ms(job);
    int rc = sb_open(&call, SLOTBAG_IN_ORDER, &job->pool, &reply);
    if (rc == -ETIMEDOUT && job->timeout_ms < 0)
        cli_say("%s; waiting for the daemon", slotbag_errmsg());
    while (rc == -ETIMEDOUT && job->timeout_ms < 0)
        rc = sb_open(&job->join, SLOTBAG_IN_ORDER, &job->pool, &reply);
    if (rc == -ETIMEDOUT)
        cli_fail_with(job->timeout_status);
    if (rc < 0)
        cli_die("%s", slotbag_errmsg());
    if (*reply.message.text)
        cli_say("%s", reply.message.text);
    job->membership = reply.membership;
    sb_job_fds(job->pool, &job->lock_fd, &job->guard_fd);
}

static void check_enclosing_jobs(const struct job *job)
{
    uint32_t limit = sb_pool_slot_limit(job->pool);
    uint32_t enclosing = job->membership.held_by_enclosing_jobs;
    if (job->lease_count > limit || job->lease_count + enclosing <= limit)
        return;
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
 * must not do while `run` is stopped. So the keeper then stops too, with the thread that waits. It
 * does not for a wrapper that is only slow: the kernel hangs up on an orphaned process group that
 * has a stopped process.
 */
static void stop_with_wrapper(void)
{
    struct sb_proc proc;
    if (read_stat(sb_proc_self(), &proc) && read_stat(proc.parent, &proc) && proc.stopped)
        raise(SIGSTOP); /* until continue_keeper() */
}

/* False if the job does not wait for holders, and would now have to. */
static bool await_turn(const struct job *job, struct slotbag_request *request)
{
    struct job_event waiting = {.kind = JOB_WAITING, .number = (int)job->membership.member};
    job_event_send(job->channel, &waiting, NULL);
    bool gathers = job->lease_count > 1;
    int check_ms = !job->timeout_ms || gathers ? CHECK_MS : -1;
    for (int checks = 1; !is_readable(slotbag_request_fd(request), check_ms); checks++) {
        if (!job->timeout_ms && (sb_pool_is_full(job->pool, job->lease_count, false) ||
                                 (checks % CHECKS_PER_CALL == 0 && !daemon_answers(job))))
            return false;
        if (gathers && sb_pollable_is_first(request))
            stop_with_wrapper();
        check_ms = gathers && sb_pollable_sleeps_long(request) ? LONG_CHECK_MS : CHECK_MS;
    }
    return true;
}

static int borrow_in_line(struct job *job, int timeout_ms)
{
    struct slotbag_request *request = NULL;
    int rc = sb_pollable_borrow(job->pool, job->lease_count, timeout_ms, &request);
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
    if (job->timeout_ms > 0)
        return borrow_in_line(job, job->timeout_ms > spent_ms ? job->timeout_ms - spent_ms : 1);
    /* -n does not wait for holders, but does for a slot to be made, checked or reset. */
    if (job->timeout_ms == 0 && sb_pool_is_full(job->pool, job->lease_count, true))
        return rc;
    return borrow_in_line(job, -1);
}

void job_take_slots(struct job *job)
{
    job->leases = or_die(calloc(job->lease_count, sizeof(*job->leases)));
    int64_t began_ns = sb_now_ns();
    join(job);
    check_enclosing_jobs(job);
    int64_t join_ms = (sb_now_ns() - began_ns) / SB_MS;
    bool was_slow = join_ms >= SLOW_JOIN_MS;
    if (was_slow) /* long enough for someone to have stopped `run` */
        await_wrapper(job);
    int rc = borrow(job, was_slow && job->timeout_ms > 0 ? (int)join_ms : 0);
    if (rc == 0)
        return;
    cli_say("%s", slotbag_errmsg());
    slotbag_close(job->pool);
    _exit(rc == -EAGAIN || rc == -ETIMEDOUT || rc == -EHOSTDOWN ? job->timeout_status
                                                                : EXIT_OWN_FAILURE);
}

void job_return_slots(const struct job *job)
{
    sb_job_return(job->pool, job->leases, job->lease_count, WIFSIGNALED(job->status));
    job_unlock(job->lock_fd);
}
