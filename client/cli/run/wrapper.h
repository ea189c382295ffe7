/* The wrapper: to whoever started `slotbag run`, it is the command. */
#ifndef SB_RUN_WRAPPER_H
#define SB_RUN_WRAPPER_H

#include "client/cli/run/job.h"

_Noreturn void wrapper_run(struct job *job);

#endif
