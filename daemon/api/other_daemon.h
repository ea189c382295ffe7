/* What a slotbagd asks of the daemon that is running in its directory. */
#ifndef SB_API_OTHER_DAEMON_H
#define SB_API_OTHER_DAEMON_H

#include <sys/uio.h>

#include "common/control.h"
#include "common/run_dir.h"

/* 0 if there is a reply; -ETIMEDOUT; or -ECONNREFUSED if no daemon of this release is there. */
int other_daemon_ask(const struct iovec parts[], int count, int timeout_ms,
                     struct sb_control_reply *reply, struct sb_error *error);

/*
 * As store_open(), but first stops a daemon that started by itself. Waiting members start one as
 * soon as there is none, so an operator could not otherwise restart a daemon with its options.
 */
int other_daemon_replace(const struct sb_run_dir *run_dir, int wait_ms, struct sb_error *error);

#endif
