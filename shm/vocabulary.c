/* Every setting: the parser, the help, the manual and the completions all read this table. */
#include "shm/clock.h"
#include "shm/layout.h"
#include "shm/settings.h"

#define YEAR_NS (INT64_C(365) * 86400 * SB_SECOND)

#define BUFFERS (1u << SB_BUFFER_POOL)
#define TOKENS (1u << SB_TOKEN_POOL | 1u << SB_COUNT_POOL)
#define CONNECTIONS (1u << SB_CONNECTION_POOL)

// clang-format off
const struct sb_setting sb_vocabulary[SB_KEY_COUNT] = {
    [SB_SET_SLOTS] = {"slots", "N", NULL,
        "how many slots", SB_FORM_NUMBER, 1, SB_MAX_SLOTS, 0},
    [SB_SET_SIZE] = {"size", "SIZE", NULL,
        "each slot is a buffer of this size, such as 64K", SB_FORM_SIZE, 1, SB_MAX_POOL_BYTES, 0},
    [SB_SET_VALUES] = {"values", "LIST", NULL,
        "each slot is one of these: 0,1,2 or 9000-9015", SB_FORM_VALUES, 0, 0, 0},
    [SB_SET_ENV] = {"env", "NAME", NULL,
        "the variable in which a job gets its values", SB_FORM_VARIABLE, 0, 0, 0},
    [SB_SET_CONNECT] = {"connect", "ADDRESS", NULL,
        "each slot is a connection to tcp://HOST:PORT or unix:PATH", SB_FORM_ADDRESS, 0, 0, 0},
    [SB_SET_FAIR] = {"fair", "eventual|strict", "eventual",
        "strict is first come, first served", SB_FORM_CHOICE, 0, 0, 0},
    [SB_SET_PATIENCE] = {"patience", "TIME", "1ms",
        "how long a waiter may be overtaken", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_MAX_WAITERS] = {"max_waiters", "N", "4096",
        "refuse a borrower who would wait behind this many", SB_FORM_NUMBER, 1, SB_MAX_WAITERS, 0},
    [SB_SET_ORDER] = {"order", "lifo|fifo", "lifo",
        "reuse the slot that was returned last, or first", SB_FORM_CHOICE, 0, 0, 0},
    [SB_SET_USER] = {"user", "USER", NULL,
        "the pool's user, if not the daemon's", SB_FORM_TEXT, 0, 0, 0},
    [SB_SET_GROUP] = {"group", "GROUP", NULL,
        "the pool's group", SB_FORM_TEXT, 0, 0, 0},
    [SB_SET_MODE] = {"mode", "OCTAL", NULL,
        "who may see (4) and use (6) it; 600, or 660 with a group", SB_FORM_MODE, 0, 0777, 0},

    [SB_SET_MIN_IDLE] = {"min_idle", "N", "0",
        "keep this many made and idle", SB_FORM_NUMBER, 0, SB_MAX_SLOTS, 0},
    [SB_SET_MAX_IDLE] = {"max_idle", "N", NULL,
        "destroy idle slots beyond this many", SB_FORM_NUMBER, 0, SB_MAX_SLOTS, 0},
    [SB_SET_IDLE_TIMEOUT] = {"idle_timeout", "TIME", NULL,
        "destroy a slot idle this long, down to min_idle", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_MAX_IDLE_TIME] = {"max_idle_time", "TIME", NULL,
        "destroy a slot idle this long, whatever min_idle", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_MAX_LIFETIME] = {"max_lifetime", "TIME", NULL,
        "replace a slot at 75 to 100% of this age, once returned", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_MAX_USES] = {"max_uses", "N", NULL,
        "replace a slot after this many leases", SB_FORM_NUMBER, 0, INT32_MAX, 0},
    [SB_SET_WIPE] = {"wipe", "yes|no", "no",
        "zero a buffer between holders", SB_FORM_SWITCH, 0, 0, BUFFERS},
    [SB_SET_LEAK_AFTER] = {"leak_after", "TIME", NULL,
        "log whoever holds a slot this long", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_ABANDON_AFTER] = {"abandon_after", "TIME", NULL,
        "then cut or destroy the slot; failing that, KILL its holder", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_FAIL_FAST] = {"fail_fast", "yes|no", "no",
        "refuse at once, and do not wait, while making slots fails", SB_FORM_SWITCH, 0, 0, 0},
    [SB_SET_KEEPALIVE] = {"keepalive", "TIME", NULL,
        "check an idle slot this often", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_VALIDATE_AFTER] = {"validate_after", "TIME", "10s",
        "check a slot idle this long before lending it; 0 is never", SB_FORM_TIME, 0, YEAR_NS, 0},
    [SB_SET_VALIDATE_ON_RETURN] = {"validate_on_return", "yes|no", "no",
        "check a slot at each return", SB_FORM_SWITCH, 0, 0, 0},

    [SB_SET_CREATE] = {"create", "COMMAND", NULL,
        "makes a token; the last line that it prints is the value", SB_FORM_COMMAND, 0, 0, 0},
    [SB_SET_VALIDATE] = {"validate", "COMMAND", NULL,
        "succeeds if $SLOTBAG_VALUE is fit to lend", SB_FORM_COMMAND, 0, 0, TOKENS},
    [SB_SET_RESET] = {"reset", "COMMAND", NULL,
        "cleans $SLOTBAG_VALUE after each holder", SB_FORM_COMMAND, 0, 0, TOKENS},
    [SB_SET_DESTROY] = {"destroy", "COMMAND", NULL,
        "undoes create", SB_FORM_COMMAND, 0, 0, TOKENS},
    [SB_SET_COMMAND_TIMEOUT] = {"command_timeout", "TIME", "30s",
        "kill one of those commands after this long", SB_FORM_TIME, SB_MS, YEAR_NS, TOKENS},

    [SB_SET_CONNECT_TIMEOUT] = {"connect_timeout", "TIME", "5s",
        "for dialling with the handshake, and for a ping", SB_FORM_TIME, SB_MS, YEAR_NS, CONNECTIONS},
    [SB_SET_PROTOCOL] = {"protocol", "none|redis|memcached", "none",
        "log in and ping as this server expects", SB_FORM_CHOICE, 0, 0, CONNECTIONS},
    [SB_SET_USERNAME] = {"username", "NAME", NULL,
        "to log in as", SB_FORM_TEXT, 0, 0, CONNECTIONS},
    [SB_SET_PASSWORD_FILE] = {"password_file", "PATH", NULL,
        "has the password on its first line", SB_FORM_PATH, 0, 0, CONNECTIONS},
    [SB_SET_HANDSHAKE_SEND] = {"handshake_send", "BYTES", NULL,
        "sent on connecting; takes \\r \\n \\t \\xNN and {password}", SB_FORM_BYTES, 0, 0, CONNECTIONS},
    [SB_SET_HANDSHAKE_EXPECT] = {"handshake_expect", "BYTES", NULL,
        "the whole reply; a last * stands for the rest of a line", SB_FORM_BYTES, 0, 0, CONNECTIONS},
    [SB_SET_PING_SEND] = {"ping_send", "BYTES", NULL,
        "sent to check a connection", SB_FORM_BYTES, 0, 0, CONNECTIONS},
    [SB_SET_PING_EXPECT] = {"ping_expect", "BYTES", NULL,
        "the whole reply to that", SB_FORM_BYTES, 0, 0, CONNECTIONS},
};
// clang-format on
