/*
 * The mark by which a job's processes are found after their keeper has been killed.
 *
 * It is the soft RLIMIT_LOCKS, which the kernel has not enforced since 2.4. Unlike a descriptor, a
 * variable or a parent, that passes through fork, exec, setsid and a change of user, stays until
 * the process is reaped, and can be read by any user.
 */
#ifndef SB_JOB_MARK_H
#define SB_JOB_MARK_H

/* For a daemon: it, and all that it starts, is no part of the job in which it was started. */
void sb_job_mark_leave(void);

#endif
