#include "client/cli/run/leftovers.h"

#include <sys/wait.h>

#include "client/cli/run/cancel.h"
#include "common/clock.h"

#define LINGER_NS (50 * SB_MS) /* those that the same Ctrl-C is ending are not left behind */
#define TERM_NS (2 * SB_SECOND)
#define KILL_NS (5 * SB_SECOND)
#define KILL_AGAIN_NS (10 * SB_MS)
#define RECHECK_NS SB_SECOND /* one that becomes a daemon raises no event */

static bool all_gone(const struct job *job)
{
    pid_t reaped = 0;
    while ((reaped = waitpid(-1, NULL, WNOHANG | __WALL)) > 0) {
    }
    return reaped < 0 || sb_job_tree_is_empty(&job->tree);
}

/* Gives up early if the job is abandoned meanwhile. */
static bool all_gone_within(struct job *job, int64_t allowed_ns)
{
    sigset_t wakers = signal_set(SIGCHLD, SB_KILL_JOB_SIGNAL);
    for (int64_t deadline_ns = sb_now_ns() + allowed_ns; !all_gone(job);) {
        cancel_check(job);
        int64_t left_ns = deadline_ns - sb_now_ns();
        if (left_ns <= 0)
            return false;
        int64_t due_ns = cancel_due_ms() * SB_MS;
        struct timespec left = sb_timespec(due_ns >= 0 && due_ns < left_ns ? due_ns : left_ns);
        if (sigtimedwait(&wakers, NULL, &left) == SB_KILL_JOB_SIGNAL) {
            job->abandoned = true;
            return false;
        }
    }
    return true;
}

/* False if some are not ours to kill, such as those of another user. */
static bool kill_leftovers(struct job *job)
{
    for (int64_t spent_ns = 0; spent_ns < KILL_NS; spent_ns += KILL_AGAIN_NS) {
        job_signal_tree(job, SIGKILL); /* again and again, since they may be forking */
        if (all_gone_within(job, KILL_AGAIN_NS))
            return true;
    }
    return false;
}

static bool end_leftovers(struct job *job)
{
    job_signal_tree(job, SIGTERM);
    return all_gone_within(job, TERM_NS) || kill_leftovers(job);
}

static bool apply_leftovers_option(struct job *job)
{
    while (cancel_check(job) && !job->abandoned)
        if (all_gone_within(job, LINGER_NS))
            return true;
    if (job->abandoned)
        return kill_leftovers(job);
    if (job->leftovers == LEFTOVERS_IGNORE || all_gone(job))
        return true;
    return job->leftovers == LEFTOVERS_KILL ? end_leftovers(job) : all_gone_within(job, LINGER_NS);
}

void job_await_leftovers(struct job *job, void (*announce)(const struct job_event *event))
{
    if (apply_leftovers_option(job))
        return;
    static struct sb_descendant listed[JOB_LISTED];
    size_t count = sb_job_tree_list(&job->tree, listed, JOB_LISTED);
    announce(
        &(struct job_event){.kind = JOB_LEFT_BEHIND, .number = (int)count, .example = listed[0]});
    while (!(job->abandoned && kill_leftovers(job)) && !all_gone_within(job, RECHECK_NS))
        continue;
}
