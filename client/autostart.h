/* Starting a user's daemon. */
#ifndef SB_AUTOSTART_H
#define SB_AUTOSTART_H

#include "shm/place.h"

/* False for the system's daemon, a supervised one, and another user's. */
bool sb_may_start_daemon(const struct sb_place *place);

/* Waits up to wait_ms for the daemon to be ready, or to say why it cannot start. */
int sb_start_daemon(const struct sb_place *place, int wait_ms, struct sb_error *error);

#endif
