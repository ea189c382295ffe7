/* The one updating line that `run` shows on a terminal while it waits. */
#ifndef SB_CLI_PROGRESS_H
#define SB_CLI_PROGRESS_H

#include "client/handle.h"

/* NULL if nobody is watching. */
const struct sb_observer *progress_observer(struct slotbag *pool);
void progress_end(void);

#endif
