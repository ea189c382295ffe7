/* What a pool's command gets from whoever set it: a directory, a umask and variables. */
#ifndef SB_COMMON_ENVIRONMENT_H
#define SB_COMMON_ENVIRONMENT_H

#include "common/settings.h"

#define SB_ENVIRONMENT_SIZE (64u * 1024u)

/* Strings, each with its NUL: the directory, the umask in octal, and then the variables. */
struct sb_environment {
    char *bytes;
    uint32_t length;
};

/* The caller's own. A NULL directory is its working directory. Free the bytes afterwards. */
int sb_environment_capture(struct sb_environment *environment, const char *directory,
                           struct sb_error *error);

/* As much of the caller's own as these settings need, which may be nothing. */
int sb_environment_capture_for(const struct sb_settings *settings,
                               struct sb_environment *environment, struct sb_error *error);

/* Whether it runs a program with the environment of whoever set it: a command, or the connector. */
bool sb_setting_has_command(const struct sb_settings *settings, enum sb_key key);
bool sb_settings_have_commands(const struct sb_settings *settings);

/* The value of a variable, or NULL. The last string must have its NUL. */
char *sb_environment_get(const struct sb_environment *environment, const char *name);

/*
 * The name of a variable that would lead libpq to another server, identity or level of security in
 * one than in the other, or NULL. An empty variable is like none.
 */
const char *sb_environment_libpq_difference(const struct sb_environment *a,
                                            const struct sb_environment *b);

#endif
