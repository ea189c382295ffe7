/*
 * A job's part in host_timeout. In a pool that is in a cluster, a thread of the keeper and one of
 * the wrapper each kill the whole job if it still has its slots when the daemon should have ended
 * it. So that happens while any one of the three runs. In other pools these functions do nothing.
 */
#ifndef SB_RUN_DEADLINE_H
#define SB_RUN_DEADLINE_H

#include "client/cli/run/job.h"

/* For the keeper: before JOB_STARTED, and after it. The first gives false, with errno, if it fails.
 */
bool deadline_tell_wrapper(const struct job *job);
void deadline_watch_as_keeper(struct job *job);

/* For the wrapper: at JOB_IN_CLUSTER, before it lets the command go, and when that has ended. */
void deadline_take_event(const struct job_event *event, int segment_fd);
void deadline_watch_as_wrapper(const struct job *job, pid_t keeper);
void deadline_explain_end(const struct job *job);

#endif
