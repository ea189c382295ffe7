/*
 * A thread's own slot. It goes back by a destructor when the thread exits in an orderly way; the
 * slot also names the thread, so that the daemon can free it when the thread just vanishes.
 */
#ifndef SB_LIB_LOCAL_H
#define SB_LIB_LOCAL_H

#include "client/lib/handle.h"

/* For a pool that is being closed: its threads' own slots no longer refer to it. */
void sb_locals_forget(struct sb_handle *handle);

#endif
