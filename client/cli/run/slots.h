/* The keeper as a member: joining the pool, borrowing, and returning. */
#ifndef SB_RUN_SLOTS_H
#define SB_RUN_SLOTS_H

#include "client/cli/run/job.h"

/* Exits if it fails. */
void job_take_slots(struct job *job);
void job_return_slots(const struct job *job);

#endif
