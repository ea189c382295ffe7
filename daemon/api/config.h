/* Making the live pools what a configuration file says. Pools that it does not name are left. */
#ifndef SB_API_CONFIG_H
#define SB_API_CONFIG_H

#include "daemon/api/config_file.h"

/*
 * Reads the file and looks up its users, so it may block. Needs no daemon, and knows nothing of
 * live pools. The config is to be freed whatever the result.
 */
int config_load(const char *path, struct config *config, struct sb_error *error);

/* Logs each password that every user can read. */
void config_warn(const struct config *config);

/*
 * Checks the whole file against the live pools before it changes anything. A daemon that is
 * starting leaves a pool whose section is as it was: a crash must not put a withdrawn GPU back in
 * service.
 */
int config_apply(struct config *config, bool starting, struct sb_error *error);

/* Loads it off the loop, applies it, and logs how that went. */
void config_reload(const char *path);

#endif
