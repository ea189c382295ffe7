/*
 * Keeps a record of each job that is a member, and adds it to the history when the job has waited
 * for a moment, when it has run for one, and when it ends. All of these ignore a member that is no
 * job.
 *
 * Who and what come from the join. The times and the status come from the keeper's note
 * (common/job_note.h), or failing that from what the daemon sees of the job's processes.
 */
#ifndef SB_API_JOB_HISTORY_H
#define SB_API_JOB_HISTORY_H

#include "common/job_record.h"
#include "daemon/pool/pool.h"

/* `command` may be NULL. */
void job_history_begin(struct member *member, const char *command, uint32_t length);
void job_history_adopt(struct member *member);
void job_history_start(struct member *member);
/* Gives its last record, or NULL. It comes before the member is removed, so a daemon that is killed
 * in between records the end twice, rather than never. */
const struct sb_job_record *job_history_end(struct member *member);
void job_history_forget(struct member *member);

/* Brings its record up to date, and gives that; or NULL. */
const struct sb_job_record *job_history_current(struct member *member);

/* How many slots its keeper has returned, or is about to, as after a death. */
uint32_t job_slots_returned_dead(const struct member *member);

#endif
