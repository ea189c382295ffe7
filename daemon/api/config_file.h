/* Reading a configuration file: one section a pool, with the settings of common/settings.h. */
#ifndef SB_API_CONFIG_FILE_H
#define SB_API_CONFIG_FILE_H

#include "common/settings.h"

struct config_pool {
    char name[SB_NAME_SIZE];
    struct sb_settings settings; /* finished */
    char *as_typed[SB_KEY_COUNT];
    int line;
    int lines[SB_KEY_COUNT]; /* 0 for a setting that is not given */
};

struct config {
    const char *path;
    bool is_public; /* every user may read the file */
    struct config_pool *pools;
    uint32_t count;
    uint32_t room;
};

/* Sets nothing but `config`, which is to be freed whatever the result. */
int config_read(const char *path, struct config *config, struct sb_error *error);
void config_free(struct config *config);

/* Whether this line, in a section, would give the setting just this text. */
bool config_line_gives(const char *line, enum sb_key key, const char *text);

/* Puts the file and the line before an error about a pool. One that starts "KEY:" gets that line.
 */
int config_blame(const struct config *config, const struct config_pool *pool, int rc,
                 struct sb_error *error);

#endif
