/* Finding the job's command, as exec would. */
#ifndef SB_RUN_COMMAND_H
#define SB_RUN_COMMAND_H

#include "client/cli/run/job.h"

/* 0 if execvp() would find a program of this name that we may run; else its errno. */
int command_find(const char *name);

/* Says why the command cannot be run, and gives the exit status for that errno. */
int command_explain(const char *name, int cause);

#endif
