/* The process that becomes the command. */
#ifndef SB_RUN_COMMAND_H
#define SB_RUN_COMMAND_H

#include "client/cli/run/job.h"

_Noreturn void command_start(const struct job *job);

#endif
