/* The keeper as a member: joining the pool, borrowing, and returning. */
#include <fcntl.h>

#include "client/cli/cli.h"
#include "client/cli/run/job.h"
#include "client/lib/autostart.h"
#include "common/cleanup.h"
#include "common/clock.h"
#include "common/text.h"
#include "shm/hint.h"

#define LEAST_JOIN_MS                                                                              \
    1500 /* however short -w is, a daemon that is there or can start gets this                     \
          */
#define QUIET_JOIN_MS 2000
#define SLOW_JOIN_MS 20
#define CHECK_MS 45
#define CHECKS_PER_CALL 10
#define DOZING_CHECK_MS 500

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
        cli_fail_with(job->gave_up);
    if (rc < 0)
        cli_die("%s", slotbag_errmsg());
    if (*reply.message.text)
        cli_say("%s", reply.message.text);
    job->membership = reply.membership;
}

static void check_enclosing_jobs(const struct job *job)
{
    uint32_t limit = atomic_load(&sb_header(&sb_handle_of(job->pool)->bag)->slot_limit);
    uint32_t enclosing = job->membership.held_by_enclosing_jobs;
    sb_handle_of(job->pool)->goes_first = enclosing;
    if (job->lease_count > limit || job->lease_count + enclosing <= limit)
        return;
    slotbag_close(job->pool);
    cli_die("this runs inside a job that holds %u of the %u slot%s of '%s', so waiting for %zu "
            "more would never end",
            enclosing, limit, sb_plural(limit), job->join.request.name, job->lease_count);
}

static bool is_full(const struct job *job, uint32_t ahead)
{
    const struct sb_bag *bag = &sb_handle_of(job->pool)->bag;
    const struct sb_header *header = sb_header(bag);
    struct sb_usage usage = sb_count_usage(bag);
    uint32_t working = header->working_limit;
    return header->paused || header->nothing_works ||
           usage.held + usage.queued + ahead + job->lease_count >
               (working ? working : header->slot_limit);
}

/* Only the daemon makes, checks and resets slots. */
static bool daemon_answers(const struct job *job)
{
    struct sb_call call = sb_member_call(job->pool, SB_OP_DIAGNOSE);
    call.request.index = SB_TOPIC_BACKUP;
    call.timeout_ms = LEAST_JOIN_MS;
    return sb_call(&call, &(struct sb_answer){0}, &(struct sb_error){""}) == 0;
}

static int borrow_now(struct job *job)
{
    return sb_borrow_many(job->pool, job->lease_count, 0, job->leases, NULL);
}

static uint32_t own_cell(const struct sb_bag *bag, uint32_t member)
{
    struct sb_cell_owner who;
    for (uint32_t cell = 0, high_water = sb_cell_high_water(bag); cell < high_water; cell++)
        if (sb_cell_read_owner(bag, cell, &who) && who.member == member)
            return cell;
    return SB_NONE;
}

/*
 * The first in line keeps the slots that it has gathered for as long as its cell answers, which it
 * must not do while `run` is stopped. Gives how soon to check again.
 */
static int check_while_gathering(const struct sb_bag *bag, uint32_t cell)
{
    if (sb_next_in_line(bag, cell).cell == cell)
        keeper_stop_with_wrapper();
    bool dozes = sb_signal_state(atomic_load(&sb_cell_at(bag, cell)->signal)) == SB_SLEEPING_LONG;
    return dozes ? DOZING_CHECK_MS : CHECK_MS;
}

/* False if the job does not wait for holders, and would now have to. */
static bool await_turn(const struct job *job, struct slotbag_request *request)
{
    const struct sb_bag *bag = &sb_handle_of(job->pool)->bag;
    uint32_t member = job->membership.member;
    keeper_tell(&(struct job_event){.kind = JOB_WAITING, .number = (int)member});
    uint32_t gathering = job->lease_count > 1 ? own_cell(bag, member) : SB_NONE;
    int check_ms = !job->timeout_ms || gathering != SB_NONE ? CHECK_MS : -1;
    for (int checks = 1; !keeper_poll(slotbag_request_fd(request), check_ms); checks++) {
        if (!job->timeout_ms &&
            (is_full(job, 0) || (checks % CHECKS_PER_CALL == 0 && !daemon_answers(job))))
            return false;
        if (gathering != SB_NONE)
            check_ms = check_while_gathering(bag, gathering);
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
        /* Meanwhile the cell does not answer, so a stopped `run` is passed over as any waiter is.
         */
        keeper_await_wrapper();
    }
    slotbag_request_close(request);
    return rc == -EAGAIN ? borrow_now(job) : rc;
}

/* A vain try would tell the daemon to keep slots ready for borrowers that never wait. */
static bool is_worth_trying(const struct job *job)
{
    const struct sb_bag *bag = &sb_handle_of(job->pool)->bag;
    uint64_t word = 0;
    return !job->timeout_ms || !sb_header(bag)->on_demand || sb_hint_find(bag, &word) != SB_NONE;
}

static int borrow(struct job *job, int spent_ms)
{
    int rc = is_worth_trying(job) ? borrow_now(job) : -EAGAIN;
    if (rc != -EAGAIN)
        return rc;
    if (job->timeout_ms > 0)
        return borrow_in_line(job, job->timeout_ms > spent_ms ? job->timeout_ms - spent_ms : 1);
    /* -n does not wait for holders. It does for a slot that has only to be made, checked or reset.
     */
    if (job->timeout_ms == 0 && is_full(job, sb_cells_demand(&sb_handle_of(job->pool)->bag)))
        return rc;
    return borrow_in_line(job, -1);
}

void job_take_slots(struct job *job)
{
    job->leases = calloc(job->lease_count, sizeof(*job->leases));
    if (!job->leases)
        cli_die("out of memory");
    int64_t began_ns = sb_now_ns();
    join(job);
    check_enclosing_jobs(job);
    int64_t join_ms = (sb_now_ns() - began_ns) / SB_MS;
    bool was_slow = join_ms >= SLOW_JOIN_MS;
    if (was_slow) /* long enough for someone to have stopped `run` */
        keeper_await_wrapper();
    int rc = borrow(job, was_slow && job->timeout_ms > 0 ? (int)join_ms : 0);
    if (rc == 0)
        return;
    cli_say("%s", slotbag_errmsg());
    slotbag_close(job->pool);
    _exit(rc == -EAGAIN || rc == -ETIMEDOUT || rc == -EHOSTDOWN ? job->gave_up : EXIT_OWN_FAILURE);
}

void job_unlock(int lock_fd)
{
    fcntl(lock_fd, F_OFD_SETLK, &(struct flock){.l_type = F_UNLCK});
}

void job_return_slots(const struct job *job)
{
    struct sb_handle *handle = sb_handle_of(job->pool);
    bool died = WIFSIGNALED(job->status);
    for (size_t i = 0; i < job->lease_count; i++) {
        const struct slotbag_lease *lease = &job->leases[i];
        int rc = sb_end_lease(job->pool, lease->index, lease->private_words[SB_LEASE_WORD],
                              died ? SB_END_HOLDER_DIED : SB_END_RETURNED);
        if (rc == 0 && died)
            sb_count(&sb_header(&handle->bag)->counters.reclaimed);
    }
    atomic_fetch_or(&handle->bag.segment->marks[job->membership.member], SB_MARK_LEFT);
    job_unlock(handle->lock_fd);
}
