/*
 * The `destroy` commands that went with a pool's earlier `create` commands, for the tokens that
 * those made. A pool's `create` has a version, which rises when it changes, and the slot journal
 * has the version that made each token. They are part of the pool's record, and may hold secrets.
 */
#ifndef SB_STORE_OLD_COMMANDS_H
#define SB_STORE_OLD_COMMANDS_H

#include "common/environment.h"

#define OLD_COMMANDS_SIZE (1024u * 1024u)

/* Start from zeroes. The bytes are as they are stored, and are to be freed. */
struct old_commands {
    char *bytes;
    uint32_t length;
};

struct old_command {
    uint32_t version;
    const char *text; /* NULL if there was none */
    struct sb_environment environment;
};

/* Start with *at = 0. False at the end. What it gives points into the bytes. */
bool old_commands_next(const struct old_commands *all, uint32_t *at, struct old_command *command);
int old_commands_add(struct old_commands *all, const struct old_command *command,
                     struct sb_error *error);

#endif
