/* A member's copy of its pool's guard (daemon/store/guard.h). Handles share their copies. */
#ifndef SB_LIB_GUARD_H
#define SB_LIB_GUARD_H

#include "client/lib/handle.h"

/* Takes the descriptor, which may be -1, in place of any that the handle had. */
void sb_guard_keep(struct sb_handle *handle, int *fd);
void sb_guard_drop(struct sb_handle *handle);

#endif
