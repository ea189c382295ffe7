/*
 * A job's mark is a number that its processes inherit, to find them if their keeper is killed.
 *
 * It is the soft RLIMIT_LOCKS, which the kernel has not enforced since 2.4. Unlike a descriptor, a
 * variable or a parent, that passes through fork, exec, setsid and a change of user, stays until
 * the process is reaped, and can be read by any user. Anyone can also copy it, so it counts only
 * in a process of the job's user that started after the keeper. 0 is no mark.
 *
 *   bit 62     set in every mark
 *   bit 61     a daemon, or something that a daemon started
 *   27 bits    the outermost job; 0 for no job
 *   17 bits    a job inside that, or 0
 *   17 bits    a job inside that, or 0. Deeper jobs each draw this field again
 */
#ifndef SB_COMMON_JOB_MARK_H
#define SB_COMMON_JOB_MARK_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/resource.h>

/* For a new job, inside this process's job if there is one. 0 if the hard limit leaves no room. */
uint64_t sb_job_mark_new(void);

/* For a job's command. */
void sb_job_mark_enter(uint64_t mark);

/* For a daemon: it, and all that it starts, is no part of the job in which it was started. */
void sb_job_mark_leave(void);

uint64_t sb_job_mark_from_limit(struct rlimit limit);

/* Whether `mark` is that of the job, or of a job inside it. */
bool sb_job_mark_covers(uint64_t job, uint64_t mark);

/* Whether a descendant of the job with this mark has left it, by way of a daemon. */
bool sb_job_mark_has_left(uint64_t job, uint64_t mark);

#endif
