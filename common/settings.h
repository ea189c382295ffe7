/* A pool's settings, parsed alike for the command line, the configuration file and the library. */
#ifndef SB_COMMON_SETTINGS_H
#define SB_COMMON_SETTINGS_H

#include "common/error.h"
#include "common/setting_table.h"

#define SB_NAME_SIZE 64u                /* a pool's name, a label or a variable, and its NUL */
#define SB_SETTINGS_SIZE (128u * 1024u) /* all of a pool's settings, packed */

#define SB_UNSET "unset"
#define SB_DEAD_SUFFIX ".dead" /* after a queue's name, it names the queue's dead letters */

/* Initialise it with zeroes. */
struct sb_settings {
    char *text[SB_KEY_COUNT];      /* as given, but a list in its stored form; or NULL */
    uint64_t number[SB_KEY_COUNT]; /* after sb_settings_finish(), the defaults too */
    bool is_unset[SB_KEY_COUNT];   /* in a change: it is not to be inherited */
    enum sb_kind kind;
    uint32_t origin; /* the digest of the configuration section that they came from, or 0 */
};

/* A key's letter case does not matter, nor '-' for '_'. Gives the key, or -EINVAL. */
int sb_settings_key(const char *name, size_t length, struct sb_error *error);

/* A login inside the value of `connect` goes to the settings that are meant for it. */
int sb_settings_put(struct sb_settings *settings, enum sb_key key, const char *value,
                    struct sb_error *error);
/* Takes a list of settings' names. The pair SB_UNSET=NAMES does the same. */
int sb_settings_unset(struct sb_settings *change, const char *names, struct sb_error *error);
int sb_settings_put_pair(struct sb_settings *settings, const char *pair, struct sb_error *error);

/* Fills in from `old` what a change leaves unsaid, and finishes. */
int sb_settings_inherit(struct sb_settings *change, const struct sb_settings *old,
                        struct sb_error *error);
bool sb_settings_any(const struct sb_settings *settings);
bool sb_settings_agree(const struct sb_settings *a, const struct sb_settings *b, enum sb_key key);

/* Checks that the settings describe one pool, and fills in the defaults. */
int sb_settings_finish(struct sb_settings *settings, struct sb_error *error);
/* The second half of that: the kind, the number of slots, the protocol, and the checks. */
int sb_settings_combine(struct sb_settings *settings, struct sb_error *error);
void sb_settings_free(struct sb_settings *settings);

/* As NUL-terminated pairs, for messages and records. Packing gives the length. */
int sb_settings_pack(const struct sb_settings *settings, char **packed, struct sb_error *error);
int sb_settings_unpack(struct sb_settings *settings, const char *packed, size_t length,
                       struct sb_error *error);

/* Whether the daemon must look after each slot: make, check, time or destroy it. */
bool sb_settings_have_lifecycle(const struct sb_settings *settings);
bool sb_settings_can_check(const struct sb_settings *settings);
bool sb_settings_revoke_tokens(const struct sb_settings *settings);
/* The N that `max_depth` or `keep_latest` gives a queue, or 0 if it has none. */
uint32_t sb_queue_bound(const struct sb_settings *settings, enum sb_key key, const char *queue);
/* What only a pool that is yet to be made must keep to. */
int sb_settings_check_new(const struct sb_settings *settings, struct sb_error *error);
/* 1 or 0 for a word such as "yes" or "off"; else -EINVAL. */
int sb_parse_switch(const char *text);

int sb_check_name(const char *name, struct sb_error *error);

#define SB_AUTO_SETTINGS __attribute__((cleanup(sb_settings_free)))

#endif
