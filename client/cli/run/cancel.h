/* The job's own part in being cancelled. common/job_cancel.h has the whole. */
#ifndef SB_RUN_CANCEL_H
#define SB_RUN_CANCEL_H

#include "client/cli/run/job.h"

/* Says where the order will be found. In the wrapper, `channel` is -1. */
void cancel_watch(int lock_fd, uint32_t member, int channel);

/* For a keeper whose command has not started. Both exit if the job is cancelled. */
void cancel_check_before_start(const struct job *job);
/* As is_readable(). */
bool cancel_or_readable(const struct job *job, int fd, int timeout_ms);

/*
 * For the keeper of a command, or for a wrapper that has taken over, after each SIGCHLD and within
 * cancel_due_ms(). If the job is cancelled it sends SIGTERM to all of it. When the time of grace is
 * over it sends SIGKILL, and sets `abandoned`. True if the job is cancelled.
 */
bool cancel_check(struct job *job);
/* -1 for no limit. */
int cancel_due_ms(void);

/* For the wrapper, when its keeper sends JOB_CANCELLED. */
void cancel_announce(const struct job *job, uid_t canceller);

#endif
