#include "common/job_cancel.h"

#include <sys/pidfd.h>

#include "common/cleanup.h"

#define MOST_LISTED 4096

/* Follows the signal with SIGCONT. False unless the process lives, and has had both. */
static bool send_to(const struct sb_job_processes *job, const struct sb_descendant *to, int signal)
{
    SB_AUTO_CLOSE int process = to->pid ? sb_descendant_open(to) : -1;
    struct sb_proc proc;
    uid_t uid = job->search.uid;
    if (!sb_proc_read_stat(process, &proc) || proc.zombie ||
        (uid && sb_proc_is_of_user(process, uid) <= 0) ||
        pidfd_send_signal(process, signal, NULL, 0) < 0)
        return false;
    pidfd_send_signal(process, SIGCONT, NULL, 0);
    return true;
}

/* The command and what is below it, if it lives. */
static size_t list_command(const struct sb_job_processes *job, struct sb_descendant found[])
{
    if (!job->command.pid)
        return 0;
    found[0] = job->command;
    struct sb_job_tree tree = {.root = job->command.pid, .mark = job->search.mark};
    size_t count = 1 + sb_job_tree_list(&tree, found + 1, MOST_LISTED / 2);
    SB_AUTO_CLOSE int command = sb_descendant_open(&job->command);
    return command < 0 ? 0 : count; /* else those may have been a stranger's children */
}

static bool is_among(const struct sb_descendant all[], size_t count, pid_t pid)
{
    for (size_t i = 0; i < count; i++)
        if (all[i].pid == pid)
            return true;
    return false;
}

static bool send_to_all(const struct sb_job_processes *job, int signal)
{
    SB_AUTO_FREE struct sb_descendant *found = calloc(MOST_LISTED, sizeof(*found));
    if (!found)
        return false;
    size_t below = list_command(job, found);
    int marked = job->search.mark
                     ? sb_job_search_all(&job->search, found + below, MOST_LISTED - (int)below)
                     : 0;
    bool reached = false;
    for (size_t i = 0; i < below + (size_t)(marked > 0 ? marked : 0); i++)
        if (i < below || !is_among(found, below, found[i].pid))
            reached |= send_to(job, &found[i], signal);
    return reached;
}

bool sb_job_cancel(const struct sb_job_processes *job, bool by_force)
{
    /* SIGCHLD only wakes them. The wrapper is first, since a waiting keeper stops with it. */
    bool has_wrapper = send_to(job, &job->wrapper, SIGCHLD);
    if (send_to(job, &job->keeper, by_force ? SB_KILL_JOB_SIGNAL : SIGCHLD))
        return true;
    if (has_wrapper && !by_force)
        return true;
    return send_to_all(job, by_force ? SIGKILL : SIGTERM) || has_wrapper;
}
