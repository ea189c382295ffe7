/* The one vocabulary of settings, for the command line, the configuration file and the library. */
#ifndef SB_SETTINGS_H
#define SB_SETTINGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shm/error.h"

#define SB_NAME_SIZE 64u                /* a pool's name, a label or a variable, and its NUL */
#define SB_SETTINGS_SIZE (128u * 1024u) /* all of a pool's settings, packed */

enum sb_key {
    SB_SET_SLOTS,
    SB_SET_SIZE,
    SB_SET_VALUES,
    SB_SET_ENV,
    SB_SET_FAIR,
    SB_SET_PATIENCE,
    SB_SET_USER,
    SB_SET_GROUP,
    SB_SET_MODE,
    SB_KEY_COUNT,
};

enum sb_kind {
    SB_COUNT_POOL,
    SB_BUFFER_POOL,
    SB_TOKEN_POOL,
};

enum sb_form {
    SB_FORM_NUMBER,
    SB_FORM_SIZE,
    SB_FORM_TIME,
    SB_FORM_CHOICE, /* one of the words in `argument`; its number is its place there */
    SB_FORM_MODE,
    SB_FORM_VALUES, /* its number is how many */
    SB_FORM_VARIABLE,
    SB_FORM_TEXT,
};

struct sb_setting {
    const char *name;
    const char *argument;
    const char *fallback; /* the default, or NULL */
    const char *help;
    enum sb_form form;
    uint64_t least;
    uint64_t most;
};

extern const struct sb_setting sb_vocabulary[SB_KEY_COUNT];

/* Start from zeroes. */
struct sb_settings {
    char *text[SB_KEY_COUNT];      /* as given, or NULL */
    uint64_t number[SB_KEY_COUNT]; /* after sb_settings_finish(), the defaults too */
    enum sb_kind kind;
};

/* A key's letter case does not matter, nor '-' for '_'. Gives the key, or -EINVAL. */
int sb_settings_key(const char *name, size_t length, struct sb_error *error);

int sb_settings_put(struct sb_settings *settings, enum sb_key key, const char *value,
                    struct sb_error *error);
int sb_settings_put_pair(struct sb_settings *settings, const char *pair, struct sb_error *error);

/* Fills in from `old` what a change leaves unsaid, and finishes. */
int sb_settings_inherit(struct sb_settings *change, const struct sb_settings *old,
                        struct sb_error *error);
bool sb_settings_any(const struct sb_settings *settings);
bool sb_settings_agree(const struct sb_settings *a, const struct sb_settings *b, enum sb_key key);

/* Checks that the settings describe one pool, and fills in the defaults. */
int sb_settings_finish(struct sb_settings *settings, struct sb_error *error);
void sb_settings_free(struct sb_settings *settings);

/* As NUL-terminated pairs, for messages and records. Packing gives the length. */
int sb_settings_pack(const struct sb_settings *settings, char **packed, struct sb_error *error);
int sb_settings_unpack(struct sb_settings *settings, const char *packed, size_t length,
                       struct sb_error *error);

int sb_check_name(const char *name, struct sb_error *error);
const char *sb_kind_name(enum sb_kind kind);

#define SB_AUTO_SETTINGS __attribute__((cleanup(sb_settings_free)))

#endif
