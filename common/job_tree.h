/*
 * Finding a job's processes in /proc: below its keeper while that lives, and by their mark when it
 * does not. PIDs here are as /proc numbers them, even if it is that of an outer PID namespace.
 */
#ifndef SB_COMMON_JOB_TREE_H
#define SB_COMMON_JOB_TREE_H

#include <signal.h>

#include "common/proc.h"

#define SB_KEEPER_NAME "lease-keeper" /* not "slotbag", so that it outlives a pkill of that */
/* From the daemon to a keeper: the lease is overlong, so kill the job. */
#define SB_KILL_JOB_SIGNAL (SIGRTMAX - 1)

struct sb_descendant {
    pid_t pid;
    char comm[SB_COMM_SIZE];
    uint64_t start_ticks;
};

/* All that is below a process, but for daemons and what they have started. */
struct sb_job_tree {
    pid_t root; /* 0 for this process */
    uint64_t mark;
    bool marked_only; /* the root has children that are not the job's */
};

/* Lists up to `most` of its living processes. */
size_t sb_job_tree_list(const struct sb_job_tree *tree, struct sb_descendant found[], size_t most);

/* For the root, which has children. True if it is certain that none of them is the job's. */
bool sb_job_tree_is_empty(const struct sb_job_tree *tree);

/* Its directory in /proc, which like a pidfd can never come to mean another process; or -1. */
int sb_descendant_open(const struct sb_descendant *descendant);
/* Does nothing if the PID has passed to another process. */
void sb_descendant_signal(const struct sb_descendant *descendant, int signal);

struct sb_job_search {
    uint64_t mark;
    uid_t uid;            /* of the processes; any if it is root */
    uint64_t since_ticks; /* they started no earlier */
};

/* Lists up to `most`, from all of /proc. Gives 0 only if it is certain, and -EAGAIN if not. */
int sb_job_search_all(const struct sb_job_search *search, struct sb_descendant found[], int most);

/* Whether this process is a living one of the job. If so, fills in the rest of it. */
bool sb_job_search_one(const struct sb_job_search *search, struct sb_descendant *process);

#endif
