/* The keeper: the pool's member, the command's parent, and the last of a job to go. */
#ifndef SB_RUN_KEEPER_H
#define SB_RUN_KEEPER_H

#include "client/cli/run/job.h"

_Noreturn void keeper_run(struct job *job);

#endif
