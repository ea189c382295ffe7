/* Every setting: the parser, the help, the manual and the completions all read this table. */
#ifndef SB_COMMON_SETTING_TABLE_H
#define SB_COMMON_SETTING_TABLE_H

#include <stddef.h>

#include "common/kind.h"
#include "common/limits.h"

enum sb_key {
    SB_SET_SLOTS,
    SB_SET_SIZE,
    SB_SET_VALUES,
    SB_SET_ENV,
    SB_SET_CONNECT,
    SB_SET_QUEUES,
    SB_SET_REDELIVER,
    SB_SET_DEAD_LETTERS,
    SB_SET_MAX_DEPTH,
    SB_SET_KEEP_LATEST,
    SB_SET_HANDOFF_TIMEOUT,
    SB_SET_FAIR,
    SB_SET_MAX_PER_USER,
    SB_SET_PATIENCE,
    SB_SET_MAX_WAITERS,
    SB_SET_ORDER,
    SB_SET_USER,
    SB_SET_GROUP,
    SB_SET_MODE,
    SB_SET_DESCRIPTION,
    SB_SET_EXPIRE_AFTER,
    SB_SET_TEMPORARY,
    SB_SET_CLUSTER,
    SB_SET_CLUSTER_USERNAME,
    SB_SET_CLUSTER_PASSWORD,
    SB_SET_CLUSTER_PASSWORD_FILE,
    SB_SET_CLUSTER_CA_FILE,
    SB_SET_CLUSTER_CERT_FILE,
    SB_SET_CLUSTER_KEY_FILE,
    SB_SET_HOST_TIMEOUT,
    SB_SET_MIN_IDLE,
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
    SB_SET_PASSWORD,
    SB_SET_PASSWORD_FILE,
    SB_SET_CHECK_LOGIN,
    SB_SET_TLS_CA_FILE,
    SB_SET_TLS_CERT_FILE,
    SB_SET_TLS_KEY_FILE,
    SB_SET_TLS_KEY_PASSWORD,
    SB_SET_TLS_VERIFY,
    SB_SET_TLS_CHECK_HOST,
    SB_SET_HANDSHAKE_SEND,
    SB_SET_HANDSHAKE_EXPECT,
    SB_SET_PING_SEND,
    SB_SET_PING_EXPECT,
    SB_KEY_COUNT,
};

/* The positions of the words in the `argument` of each of these settings. */
enum sb_fair {
    SB_FAIR_EVENTUAL = 0,
    SB_FAIR_STRICT = 1,
    SB_FAIR_USERS = 2,
};

enum sb_dead_letters {
    SB_KEEP_DEAD_LETTERS = 0,
    SB_DROP_DEAD_LETTERS = 1,
};

enum sb_protocol {
    SB_NO_PROTOCOL = 0,
    SB_REDIS = 1,
    SB_MEMCACHED = 2,
    SB_POSTGRES = 3,
};

enum sb_form {
    SB_FORM_NUMBER,
    SB_FORM_SIZE,
    SB_FORM_TIME,
    SB_FORM_CHOICE, /* one of the words in `argument`; its number is its position there */
    SB_FORM_SWITCH,
    SB_FORM_MODE,
    SB_FORM_VALUES, /* a list; its number is how many it has */
    SB_FORM_NAMES,  /* likewise */
    SB_FORM_BOUNDS, /* a list of QUEUE:N; `least` is the N of a bare QUEUE, or 0 to refuse one */
    SB_FORM_VARIABLE,
    SB_FORM_TEXT,
    SB_FORM_ADDRESS,
    SB_FORM_CLUSTER, /* see cluster_address.h */
    SB_FORM_PATH,
    SB_FORM_COMMAND,
    SB_FORM_BYTES,
    SB_FORM_PASSWORD, /* its spaces count, and no message quotes it */
};

/* What happens when a pool exists, and a caller asks for it with another value of a setting. */
enum sb_difference {
    SB_WARN,
    SB_REFUSE,
    SB_REFUSE_IF_LOOSER, /* the pool allows what the caller would not; else a warning */
    SB_REFUSE_IF_SOONER, /* the pool's limit is reached before the caller's. 0 is never */
    SB_REFUSE_IF_LATER,
    SB_NOT_COMPARED, /* the server is the judge of it, or it is about the request itself */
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
    bool by_number;    /* two values are compared by their numbers, and not by their text */
    bool is_secret;    /* its value may hold what members must not see */
    bool is_lifecycle; /* a pool that has it needs the daemon to look after each slot */
    /*
     * In a cluster it is kept in etcd, for all hosts. Whoever can write there must not be able to
     * run a command, redirect a password or let a user in, so no setting that could is shared.
     */
    bool is_shared;
};

extern const struct sb_setting sb_setting_table[SB_KEY_COUNT];

/* Those that say how this host reaches etcd. */
static inline bool sb_is_cluster_setting(enum sb_key key)
{
    return key >= SB_SET_CLUSTER && key <= SB_SET_CLUSTER_KEY_FILE;
}

static inline bool sb_is_list(enum sb_form form)
{
    return form == SB_FORM_VALUES || form == SB_FORM_NAMES || form == SB_FORM_BOUNDS;
}

/* The setting that gives a pool each kind. A pool with none of them has SB_DEFAULT_KIND. */
struct sb_kind_setting {
    enum sb_key key;
    enum sb_kind kind;
};

extern const struct sb_kind_setting sb_kind_settings[SB_KIND_COUNT - 1];

#endif
