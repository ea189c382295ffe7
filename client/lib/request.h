/* Finding a pool's daemon, and sending it control requests. internal.h declares most of it. */
#ifndef SB_LIB_REQUEST_H
#define SB_LIB_REQUEST_H

#include "client/lib/internal.h"

/* Never waits, and may be lost: the daemon's sweep would find the same. */
void sb_notify(const struct sb_run_dir *run_dir, const struct sb_control_request *about);
/* Starts the daemon if it may, and the call's pool has none. Only a daemon can free a pool. */
void sb_ensure_daemon(const struct sb_call *call);

#endif
