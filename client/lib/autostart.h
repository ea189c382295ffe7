/* Starting a user's daemon. */
#ifndef SB_LIB_AUTOSTART_H
#define SB_LIB_AUTOSTART_H

#include "client/lib/internal.h"

/* Waits up to wait_ms for the daemon to be ready, or to say why it cannot start. */
int sb_start_daemon(const struct sb_run_dir *run_dir, int wait_ms, struct sb_error *error);

#endif
