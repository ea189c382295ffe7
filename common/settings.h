/* The one vocabulary of settings, for the command line, the configuration file and the library. */
#ifndef SB_COMMON_SETTINGS_H
#define SB_COMMON_SETTINGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"
#include "common/kind.h"

#define SB_NAME_SIZE 64u                /* a pool's name, a label or a variable, and its NUL */
#define SB_SETTINGS_SIZE (128u * 1024u) /* all of a pool's settings, packed */
#define SB_MAX_POOL_BYTES (UINT64_C(1) << 44)

enum sb_key {
    SB_SET_SLOTS,
    SB_SET_SIZE,
    SB_SET_VALUES,
    SB_SET_ENV,
    SB_SET_CONNECT,
    SB_SET_QUEUES,
    SB_SET_REDELIVER,
    SB_SET_FAIR,
    SB_SET_PATIENCE,
    SB_SET_MAX_WAITERS,
    SB_SET_ORDER,
    SB_SET_USER,
    SB_SET_GROUP,
    SB_SET_MODE,
    SB_SET_MIN_IDLE, /* from here on, the lifecycle */
    SB_SET_MAX_IDLE,
    SB_SET_IDLE_TIMEOUT,
    SB_SET_MAX_IDLE_TIME,
    SB_SET_MAX_LIFETIME,
    SB_SET_MAX_USES,
    SB_SET_WIPE,
    SB_SET_LEAK_AFTER,
    SB_SET_ABANDON_AFTER,
    SB_SET_FAIL_FAST,
    SB_SET_KEEPALIVE,
    SB_SET_VALIDATE_AFTER,
    SB_SET_VALIDATE_ON_RETURN,
    SB_SET_CREATE,
    SB_SET_VALIDATE,
    SB_SET_RESET,
    SB_SET_DESTROY,
    SB_SET_COMMAND_TIMEOUT,
    SB_SET_CONNECT_TIMEOUT,
    SB_SET_CLOSE_TIMEOUT,
    SB_SET_PROTOCOL,
    SB_SET_USERNAME,
    SB_SET_PASSWORD_FILE,
    SB_SET_HANDSHAKE_SEND,
    SB_SET_HANDSHAKE_EXPECT,
    SB_SET_PING_SEND,
    SB_SET_PING_EXPECT,
    SB_KEY_COUNT,
};

enum sb_protocol {
    SB_NO_PROTOCOL,
    SB_REDIS,
    SB_MEMCACHED,
};

#define SB_MAX_CONNECTIONS 4096u /* in one pool */

enum sb_form {
    SB_FORM_NUMBER,
    SB_FORM_SIZE,
    SB_FORM_TIME,
    SB_FORM_CHOICE, /* one of the words in `argument`; its number is its place there */
    SB_FORM_SWITCH,
    SB_FORM_MODE,
    SB_FORM_VALUES, /* its number is how many. From here on, the text is what counts */
    SB_FORM_NAMES,  /* likewise */
    SB_FORM_VARIABLE,
    SB_FORM_TEXT,
    SB_FORM_ADDRESS,
    SB_FORM_PATH,
    SB_FORM_COMMAND,
    SB_FORM_BYTES,
};

/* What follows when a pool exists, and a caller asks for it with another value of a setting. */
enum sb_difference {
    SB_WARN,
    SB_REFUSE,
    SB_REFUSE_IF_LOOSER, /* the pool allows what the caller would not; else a warning */
    SB_REFUSE_IF_SOONER, /* the pool's limit is reached before the caller's. 0 is never */
    SB_REFUSE_IF_LATER,
};

struct sb_setting {
    const char *name;
    const char *argument;
    const char *fallback; /* the default, or NULL */
    const char *help;
    enum sb_form form;
    unsigned kinds; /* a bit for each kind of pool that it suits; 0 for all */
    uint64_t least;
    uint64_t most;
    enum sb_difference difference;
};

extern const struct sb_setting sb_setting_table[SB_KEY_COUNT];

/* Start from zeroes. */
struct sb_settings {
    char *text[SB_KEY_COUNT];      /* as given, but a list in its stored form; or NULL */
    uint64_t number[SB_KEY_COUNT]; /* after sb_settings_finish(), the defaults too */
    enum sb_kind kind;
    uint32_t origin; /* the daemon's digest of the file's section that they grew from, or 0 */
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

/* Whether the daemon must look after each slot: make, check, time or destroy it. */
bool sb_settings_have_lifecycle(const struct sb_settings *settings);
bool sb_settings_can_check(const struct sb_settings *settings);
bool sb_settings_revoke_tokens(const struct sb_settings *settings);
/* 1 or 0 for a word such as "yes" or "off"; else -EINVAL. */
int sb_parse_switch(const char *text);

int sb_check_name(const char *name, struct sb_error *error);

#define SB_AUTO_SETTINGS __attribute__((cleanup(sb_settings_free)))

#endif
