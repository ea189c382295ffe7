/*
 * Ctrl-C, `kill %1` and timeout(1) signal a whole process group, the command included; passing
 * those on would make it two, and a second Ctrl-C aborts a clean-up. Nothing in a signal says how
 * it was addressed, but another member of the group, the witness, can say whether it had it too.
 *
 * The same goes for `pkill -f`, since the witness's command line has the command's words and none
 * of ours.
 */
#ifndef SB_RUN_WITNESS_H
#define SB_RUN_WITNESS_H

#include "client/cli/run/job.h"

/* Call with every signal blocked, once the command's process exists. */
void witness_start(const struct job *job);
void witness_stop(void);
/* Whether a signal that the wrapper has just had went to its whole process group. */
bool witness_had_it_too(int signal);

#endif
