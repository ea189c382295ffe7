/* The daemon's part in cancelling a job. common/job_cancel.h has the whole. */
#ifndef SB_POOL_CANCEL_H
#define SB_POOL_CANCEL_H

#include "daemon/pool/pool.h"

/* The member that has this process, or that is shown with this PID; or NULL. */
struct member *cancel_find_member(const struct pool *pool, pid_t pid);

struct sb_job_processes cancel_processes_of(const struct member *job);

/* Records the order. Gives 1 if it could signal the job, 0 if not, or an error. */
int cancel_job(struct member *job, uid_t asker, uint32_t grace_ms, struct sb_error *error);

/* Whether this user is among the last few who have cancelled a job. */
bool cancel_was_asked_by(uid_t uid);

/* Carries on with the orders that an earlier daemon recorded. */
void cancellations_resume(void);

#endif
