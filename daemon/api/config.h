/* Making the live pools what a configuration file says. Pools that it does not name are left. */
#ifndef SB_API_CONFIG_H
#define SB_API_CONFIG_H

#include "daemon/api/config_file.h"
#include "daemon/pool/pool.h"

extern char *config_path; /* or NULL */

/*
 * Reads the file and looks up its users, so it may block. Needs no daemon, and knows nothing of
 * live pools. The config is to be freed whatever the result.
 */
int config_load(const char *path, struct config *config, struct sb_error *error);

/* Logs each password that every user can read, or that looks like a variable's name. */
void config_warn(const struct config *config);

/* Why the file was last refused, unless it has been applied since; or "". */
extern struct sb_error config_refusal;

/* Whether a reload would leave the pool as it is. */
bool config_is_as_wanted(const struct pool *pool, const struct sb_settings *wanted);

/* What the sections that have been checked would add. */
struct config_needs {
    uint64_t pools;
    uint64_t bytes;
};

/* Whether a section can be applied to the live pools. */
int config_check_section(const char *name, const struct sb_settings *wanted, bool starting,
                         struct config_needs *needs, struct sb_error *error);

/*
 * Checks the whole file against the live pools before it changes anything. A daemon that is
 * starting leaves a pool whose section is as it was: a crash must not put a withdrawn GPU back in
 * service. If this gives 0, `completion` hears when every pool has been made or changed.
 */
int config_apply(struct config *config, bool starting, struct completion completion,
                 struct sb_error *error);

/* Loads it off the loop, applies it, and logs how that went. The completion may be all zeroes. */
void config_reload(struct completion completion);
bool config_is_reloading(void);

#endif
