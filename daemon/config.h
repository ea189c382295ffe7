/* Making the live pools what a configuration file says. Pools that it does not name are left. */
#ifndef SB_CONFIG_H
#define SB_CONFIG_H

#include <stdbool.h>

#include "shm/error.h"

/* Gives the number of pools in the file. Needs no daemon, and so knows nothing of live pools. */
int config_check(const char *path, struct sb_error *error);

/* Checks the whole file, against the live pools too, before it changes anything. A daemon that is
 * starting leaves a pool whose section is as it was: a crash must not put a withdrawn GPU back in
 * service. */
int config_apply(const char *path, bool starting, struct sb_error *error);

#endif
