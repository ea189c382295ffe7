/* How many jobs a build is running, judged from its processes and not from its tokens. */
#ifndef SB_RUN_JOB_COUNT_H
#define SB_RUN_JOB_COUNT_H

#include "common/job_tree.h"

struct job_count {
    size_t processes;
    size_t jobs;                /* the processes that have no child; a pipeline counts once */
    char busiest[SB_COMM_SIZE]; /* the name of the process that has the most children */
};

/* Pipelines are looked for only if there would otherwise be more jobs than `expected`. */
struct job_count count_jobs(const struct sb_job_tree *tree, size_t expected);

#endif
