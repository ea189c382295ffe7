#include "client/cli/run/deadline.h"

#include <sys/wait.h>

#include "client/cli/cli.h"

#define KILL_ROUNDS 20 /* since they may be forking; the thread's next call goes on */

static struct {
    const struct job *job;
    bool is_in_cluster;
    struct job_event event;
    int segment_fd;
    pid_t keeper; /* as /proc numbers it; 0 in the keeper, or if that is not known */
} watch;

bool deadline_tell_wrapper(const struct job *job)
{
    struct job_event event = {.kind = JOB_IN_CLUSTER,
                              .member = job->membership.member,
                              .incarnation = job->membership.incarnation};
    return job->segment_fd < 0 ||
           job_event_send(job->channel, &event, (int[JOB_FD_COUNT]){job->segment_fd, -1, -1}) ||
           errno == EPIPE || errno == ECONNRESET;
}

/* As the daemon does it. The keeper's first thread then kills until none is left. */
static void end_as_keeper(void)
{
    kill(getpid(), SB_KILL_JOB_SIGNAL);
}

void deadline_watch_as_keeper(struct job *job)
{
    struct sb_call member = job_call(job, SB_OP_STATUS, 0);
    /* The wrapper may exit before the job has, so its watch is not enough. */
    if (job->segment_fd >= 0 && sb_job_watch_deadline(job->segment_fd, &member, end_as_keeper) < 0)
        end_as_keeper();
}

void deadline_take_event(const struct job_event *event, int segment_fd)
{
    watch.is_in_cluster = true;
    watch.event = *event;
    watch.segment_fd = segment_fd;
}

/* A stopped keeper is continued, to collect the dead and return the slots. */
static void end_as_wrapper(void)
{
    static struct sb_descendant listed[JOB_LISTED];
    bool found_any = true;
    for (int round = 0; found_any && round < KILL_ROUNDS; round++) {
        size_t count = sb_job_tree_list(&watch.job->tree, listed, JOB_LISTED);
        found_any = false;
        for (size_t i = 0; i < count; i++) {
            bool is_keeper = listed[i].pid == watch.keeper;
            if (is_keeper)
                sb_descendant_signal(&listed[i], SB_KILL_JOB_SIGNAL);
            sb_descendant_signal(&listed[i], is_keeper ? SIGCONT : SIGKILL);
            found_any |= !is_keeper;
        }
    }
}

void deadline_watch_as_wrapper(const struct job *job, pid_t keeper)
{
    if (!watch.is_in_cluster)
        return;
    watch.job = job;
    watch.keeper = sb_proc_is_ours() ? keeper : 0;
    struct sb_call member = job_call(job, SB_OP_STATUS, 0);
    member.request.member = watch.event.member;
    member.request.incarnation = watch.event.incarnation;
    if (sb_job_watch_deadline(watch.segment_fd, &member, end_as_wrapper) < 0)
        cli_die("cannot start '%s': %s", job->command[0], slotbag_errmsg());
    sb_close(&watch.segment_fd);
}

void deadline_explain_end(const struct job *job)
{
    if (watch.job && WIFSIGNALED(job->status) && WTERMSIG(job->status) == SIGKILL &&
        sb_job_is_past_deadline())
        cli_say("'%s' was killed, because this host has not reached etcd in time for host_timeout",
                job->command[0]);
}
