#include "common/job_cancel.h"

#include "common/cleanup.h"
#include "common/pidfd.h"

#define MOST_LISTED 4096

/* As that user could. Follows it with SIGCONT. False unless the process lives, and has had both. */
static bool send_to(uid_t uid, const struct sb_descendant *to, int signal)
{
    SB_AUTO_CLOSE int process = to->pid ? sb_descendant_open(to) : -1;
    struct sb_proc proc;
    if (!sb_proc_read_stat(process, &proc) || proc.zombie ||
        (uid && sb_proc_is_of_user(process, uid) <= 0) ||
        pidfd_send_signal(process, signal, NULL, 0) < 0)
        return false;
    pidfd_send_signal(process, SIGCONT, NULL, 0);
    return true;
}

/* What is below a process, if that lives. */
static size_t list_below(const struct sb_job_processes *job, const struct sb_descendant *top,
                         struct sb_descendant found[])
{
    struct sb_job_tree tree = {.root = top->pid, .mark = job->search.mark};
    size_t count = top->pid ? sb_job_tree_list(&tree, found, MOST_LISTED / 2) : 0;
    SB_AUTO_CLOSE int process = count ? sb_descendant_open(top) : -1;
    return process < 0 ? 0 : count; /* else those may have been a stranger's children */
}

static bool is_among(const struct sb_descendant all[], size_t count, pid_t pid)
{
    for (size_t i = 0; i < count; i++)
        if (all[i].pid == pid)
            return true;
    return false;
}

static bool send_to_all(const struct sb_job_processes *job, uid_t uid, int signal)
{
    SB_AUTO_FREE struct sb_descendant *found = calloc(MOST_LISTED, sizeof(*found));
    if (!found)
        return false;
    size_t below = list_below(job, &job->keeper, found);
    if (!below) {
        found[0] = job->command;
        below = 1 + list_below(job, &job->command, found + 1);
    }
    int marked = job->search.mark
                     ? sb_job_search_all(&job->search, found + below, MOST_LISTED - (int)below)
                     : 0;
    bool reached = false;
    for (size_t i = 0; i < below + (size_t)(marked > 0 ? marked : 0); i++)
        if (i < below || !is_among(found, below, found[i].pid))
            reached |= send_to(uid, &found[i], signal);
    return reached;
}

bool sb_job_cancel(const struct sb_job_processes *job, bool by_force, bool as_root)
{
    /* SIGCHLD only wakes them. The wrapper is first, since a waiting keeper stops with it. */
    bool reached = send_to(job->search.uid, &job->wrapper, SIGCHLD);
    reached |= send_to(job->search.uid, &job->keeper, by_force ? SB_KILL_JOB_SIGNAL : SIGCHLD);
    if (by_force || !reached)
        reached |= send_to_all(job, as_root ? 0 : job->search.uid, by_force ? SIGKILL : SIGTERM);
    return reached;
}
