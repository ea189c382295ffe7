/* The one updating line that `run` shows on a terminal while it waits. */
#ifndef SB_RUN_PROGRESS_H
#define SB_RUN_PROGRESS_H

#include "client/cli/run/job.h"

/* Decides from the standard streams whether anybody is watching. */
void progress_init(const struct job *job);

/* The job is in line, as this member. */
void progress_begin(uint32_t member);
/* After so long, unless that is -1, call progress_refresh(). */
int progress_due_ms(void);
void progress_refresh(void);
/* Erases the line, until the next beginning. */
void progress_end(void);

#endif
