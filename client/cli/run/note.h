/* What a job tells the daemon about itself, for status and the history. */
#ifndef SB_RUN_NOTE_H
#define SB_RUN_NOTE_H

#include "client/cli/run/job.h"
#include "common/job_note.h"

/* Puts the command, and the label if there is one, into the join. Exits if that is too long. */
void job_describe(struct job *job, const char *label);

/* The keeper's steps, in order; see common/job_note.h. */
void job_note_joined(const struct job *job);
void job_note_timed_out(void);
/* Before it leaves the pool or returns its slots. */
void job_note_failure(enum sb_job_failure failure);
void job_note_started(const struct job *job);
/* Whenever the number of its slots changes after that. One thread at a time. */
void job_note_holding(size_t count);
void job_note_status(int status);
void job_note_returning(void);

#endif
