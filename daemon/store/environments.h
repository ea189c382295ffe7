/* The environment of each of a pool's commands. They may hold secrets, and are never shown. */
#ifndef SB_STORE_ENVIRONMENTS_H
#define SB_STORE_ENVIRONMENTS_H

#include "common/environment.h"

#define COMMAND_COUNT 5

/* Start from zeroes. In the order create, validate, reset, destroy, connect. */
struct environments {
    struct sb_environment each[COMMAND_COUNT];
};

const struct sb_environment *environments_for(const struct environments *all, enum sb_key command);

/* Gives a copy to each command that the settings have. */
int environments_set(struct environments *all, const struct sb_settings *settings,
                     const struct sb_environment *environment, struct sb_error *error);

/*
 * Makes libpq's PGPASSWORD the `password` of settings that have none, so that it is compared and
 * checked like any other. No kept environment has it.
 */
int environments_lend_password(struct sb_settings *settings,
                               const struct sb_environment *environment, struct sb_error *error);

/* What `old` would be after taking `changed`. It owns nothing. */
struct environments environments_merged(const struct environments *old,
                                        const struct environments *changed);
/* Moves over those that `changed` has. */
void environments_take(struct environments *all, struct environments *changed);
void environments_free(struct environments *all);

#endif
