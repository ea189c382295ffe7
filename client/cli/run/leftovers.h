/* The processes that outlive a job's command: waiting for them, or ending them. */
#ifndef SB_RUN_LEFTOVERS_H
#define SB_RUN_LEFTOVERS_H

#include "client/cli/run/job.h"

/* From the command's end until the slots may go back. `announce` hears of any that stay. */
void job_await_leftovers(struct job *job, void (*announce)(const struct job_event *event));

#endif
