#include "common/setting_table.h"

#include "common/clock.h"

#define YEAR_NS (INT64_C(365) * 86400 * SB_SECOND)

#define BUFFERS (1u << SB_BUFFER_POOL)
#define TOKENS (1u << SB_GIVEN_TOKEN_POOL | 1u << SB_MADE_TOKEN_POOL | 1u << SB_COUNT_POOL)
#define CONNECTIONS (1u << SB_CONNECTION_POOL)

/* The columns that all the settings of one form share. */
#define NUMBER .form = SB_FORM_NUMBER, .by_number = true
#define TIME .form = SB_FORM_TIME, .by_number = true, .most = YEAR_NS
#define CHOICE .form = SB_FORM_CHOICE, .by_number = true
#define SWITCH .form = SB_FORM_SWITCH, .by_number = true
#define COMMAND .form = SB_FORM_COMMAND, .difference = SB_REFUSE, .is_secret = true
#define BYTES .form = SB_FORM_BYTES, .difference = SB_REFUSE, .is_secret = true
#define PASSWORD .form = SB_FORM_PASSWORD, .difference = SB_NOT_COMPARED, .is_secret = true
#define LOGIN_FILE .form = SB_FORM_PATH, .kinds = CONNECTIONS, .difference = SB_REFUSE

#define LIFECYCLE .is_lifecycle = true

// clang-format off
const struct sb_setting sb_setting_table[SB_KEY_COUNT] = {
    [SB_SET_SLOTS] = {"slots", "N", NULL, "how many slots",
        NUMBER, .least = 1, .most = SB_MAX_SLOTS},
    [SB_SET_SIZE] = {"size", "SIZE", NULL, "each slot is a buffer of this size, such as 64K",
        .form = SB_FORM_SIZE, .least = 1, .most = SB_MAX_POOL_BYTES, .difference = SB_REFUSE,
        .by_number = true},
    [SB_SET_VALUES] = {"values", "LIST", NULL, "each slot is one of these: 0,1,2 or 9000-9015",
        .form = SB_FORM_VALUES, .difference = SB_REFUSE},
    [SB_SET_ENV] = {"env", "NAME", NULL, "the variable in which a job gets its values",
        .form = SB_FORM_VARIABLE, .difference = SB_REFUSE},
    [SB_SET_CONNECT] = {"connect", "ADDRESS", NULL,
        "each slot is a connection: tcp://, unix:, tls://, redis:// or postgresql://",
        .form = SB_FORM_ADDRESS, .difference = SB_REFUSE},
    [SB_SET_QUEUES] = {"queues", "LIST", NULL, "names of queues through which to pass buffers on",
        .form = SB_FORM_NAMES, .kinds = BUFFERS, .least = 1, .most = SB_MAX_QUEUES,
        .difference = SB_REFUSE},
    [SB_SET_REDELIVER] = {"redeliver", "N", "3",
        "how many times a message is delivered again after its receiver fails", NUMBER,
        .kinds = BUFFERS, .most = 255, .difference = SB_REFUSE},
    [SB_SET_FAIR] = {"fair", "eventual|strict", "eventual", "strict is first come, first served",
        CHOICE},
    [SB_SET_PATIENCE] = {"patience", "TIME", "1ms",
        "how long a waiter may be overtaken; 10ms for PostgreSQL", TIME},
    [SB_SET_MAX_WAITERS] = {"max_waiters", "N", "4096",
        "refuse a borrower who would wait behind this many", NUMBER, .least = 1,
        .most = SB_MAX_WAITERS},
    [SB_SET_ORDER] = {"order", "lifo|fifo", "lifo",
        "reuse the slot that was returned last, or first", CHOICE},
    [SB_SET_USER] = {"user", "USER", NULL, "the pool's user, if not the daemon's",
        .form = SB_FORM_TEXT, .difference = SB_REFUSE},
    [SB_SET_GROUP] = {"group", "GROUP", NULL, "the pool's group",
        .form = SB_FORM_TEXT, .difference = SB_REFUSE},
    [SB_SET_MODE] = {"mode", "OCTAL", NULL,
        "who may see (4) and use (6) it; 600, or 660 with a group", .form = SB_FORM_MODE,
        .most = 0777, .difference = SB_REFUSE_IF_LOOSER, .by_number = true},
    [SB_SET_DESCRIPTION] = {"description", "TEXT", NULL, "what the pool is for, shown in status",
        .form = SB_FORM_TEXT, .most = SB_DESCRIPTION_SIZE - 1},
    [SB_SET_EXPIRE_AFTER] = {"expire_after", "TIME", NULL,
        "destroy the pool when it has had no member for this long", TIME},

    [SB_SET_MIN_IDLE] = {"min_idle", "N", "0", "keep this many made and idle",
        NUMBER, .most = SB_MAX_SLOTS, LIFECYCLE},
    [SB_SET_MAX_IDLE] = {"max_idle", "N", NULL, "destroy idle slots beyond this many",
        NUMBER, .most = SB_MAX_SLOTS, LIFECYCLE},
    [SB_SET_IDLE_TIMEOUT] = {"idle_timeout", "TIME", NULL,
        "destroy a slot idle this long, down to min_idle", TIME, LIFECYCLE},
    [SB_SET_MAX_IDLE_TIME] = {"max_idle_time", "TIME", NULL,
        "destroy a slot idle this long, whatever min_idle", TIME, LIFECYCLE},
    [SB_SET_MAX_LIFETIME] = {"max_lifetime", "TIME", NULL,
        "replace a slot at 75 to 100% of this age, once returned", TIME, LIFECYCLE},
    [SB_SET_MAX_USES] = {"max_uses", "N", NULL, "replace a slot after this many leases",
        NUMBER, .most = INT32_MAX, .difference = SB_REFUSE_IF_LATER, LIFECYCLE},
    [SB_SET_WIPE] = {"wipe", "yes|no", "no", "zero a buffer between holders",
        SWITCH, .kinds = BUFFERS, .difference = SB_REFUSE, LIFECYCLE},
    [SB_SET_LEAK_AFTER] = {"leak_after", "TIME", NULL, "log whoever holds a slot this long",
        TIME, LIFECYCLE},
    [SB_SET_ABANDON_AFTER] = {"abandon_after", "TIME", NULL,
        "then cut or destroy the slot; failing that, KILL its holder", TIME,
        .difference = SB_REFUSE_IF_SOONER, LIFECYCLE},
    [SB_SET_FAIL_FAST] = {"fail_fast", "yes|no", "no",
        "refuse at once, and do not wait, while making slots fails", SWITCH, LIFECYCLE},
    [SB_SET_KEEPALIVE] = {"keepalive", "TIME", NULL, "check an idle slot this often",
        TIME, LIFECYCLE},
    [SB_SET_VALIDATE_AFTER] = {"validate_after", "TIME", "10s",
        "check a slot idle this long before lending it; 0 is never", TIME, LIFECYCLE},
    [SB_SET_VALIDATE_ON_RETURN] = {"validate_on_return", "yes|no", "no",
        "check a slot at each return", SWITCH, .difference = SB_REFUSE, LIFECYCLE},

    [SB_SET_CREATE] = {"create", "COMMAND", NULL,
        "makes a token; the last line that it prints is the value", COMMAND, LIFECYCLE},
    [SB_SET_VALIDATE] = {"validate", "COMMAND", NULL, "succeeds if $SLOTBAG_VALUE is fit to lend",
        COMMAND, .kinds = TOKENS, LIFECYCLE},
    [SB_SET_RESET] = {"reset", "COMMAND", NULL, "cleans $SLOTBAG_VALUE after each holder",
        COMMAND, .kinds = TOKENS, LIFECYCLE},
    [SB_SET_DESTROY] = {"destroy", "COMMAND", NULL, "undoes create",
        COMMAND, .kinds = TOKENS, LIFECYCLE},
    [SB_SET_COMMAND_TIMEOUT] = {"command_timeout", "TIME", "30s",
        "kill one of those commands after this long", TIME, .kinds = TOKENS, .least = SB_MS,
        LIFECYCLE},

    [SB_SET_CONNECT_TIMEOUT] = {"connect_timeout", "TIME", "5s",
        "for a dial with its handshake, or a ping", TIME, .kinds = CONNECTIONS, .least = SB_MS,
        LIFECYCLE},
    [SB_SET_CLOSE_TIMEOUT] = {"close_timeout", "TIME", NULL,
        "replace a connection that the server has not closed by then", TIME, .kinds = CONNECTIONS,
        .difference = SB_REFUSE_IF_SOONER, LIFECYCLE},
    [SB_SET_PROTOCOL] = {"protocol", "none|redis|memcached|postgresql", "none",
        "log in and ping as this server expects", CHOICE, .kinds = CONNECTIONS,
        .difference = SB_REFUSE, LIFECYCLE},
    [SB_SET_USERNAME] = {"username", "NAME", NULL, "to log in as",
        .form = SB_FORM_TEXT, .kinds = CONNECTIONS, .difference = SB_REFUSE, LIFECYCLE},
    [SB_SET_PASSWORD] = {"password", "SECRET", NULL, "to log in with; it is never shown",
        PASSWORD, .kinds = CONNECTIONS, .most = SB_MAX_POSTGRES_PASSWORD, LIFECYCLE},
    [SB_SET_PASSWORD_FILE] = {"password_file", "PATH", NULL, "has the password on its first line",
        LOGIN_FILE, LIFECYCLE},
    [SB_SET_CHECK_LOGIN] = {"check_login", "yes|no", "no",
        "creating fails unless the server accepts the login", SWITCH, .kinds = CONNECTIONS,
        .difference = SB_NOT_COMPARED, LIFECYCLE},
    [SB_SET_TLS_CA_FILE] = {"tls_ca_file", "PATH", NULL,
        "the authorities to trust for the server's certificate", LOGIN_FILE, LIFECYCLE},
    [SB_SET_TLS_CERT_FILE] = {"tls_cert_file", "PATH", NULL, "the client's certificate",
        LOGIN_FILE, LIFECYCLE},
    [SB_SET_TLS_KEY_FILE] = {"tls_key_file", "PATH", NULL, "that certificate's private key",
        LOGIN_FILE, LIFECYCLE},
    [SB_SET_TLS_KEY_PASSWORD] = {"tls_key_password", "SECRET", NULL,
        "decrypts that key; it is never shown", PASSWORD, .kinds = CONNECTIONS,
        .most = SB_MAX_PASSWORD, LIFECYCLE},
    [SB_SET_TLS_VERIFY] = {"tls_verify", "yes|no", "yes",
        "no accepts any certificate from the server", SWITCH, .kinds = CONNECTIONS,
        .difference = SB_REFUSE, LIFECYCLE},
    [SB_SET_TLS_CHECK_HOST] = {"tls_check_host", "yes|no", "yes",
        "no accepts a trusted certificate for another host", SWITCH, .kinds = CONNECTIONS,
        .difference = SB_REFUSE, LIFECYCLE},
    [SB_SET_HANDSHAKE_SEND] = {"handshake_send", "BYTES", NULL,
        "sent on connecting; takes \\r \\n \\t \\xNN and {password}", BYTES, .kinds = CONNECTIONS,
        LIFECYCLE},
    [SB_SET_HANDSHAKE_EXPECT] = {"handshake_expect", "BYTES", NULL,
        "the whole reply; a last * stands for the rest of a line", BYTES, .kinds = CONNECTIONS,
        LIFECYCLE},
    [SB_SET_PING_SEND] = {"ping_send", "BYTES", NULL, "sent to check a connection",
        BYTES, .kinds = CONNECTIONS, LIFECYCLE},
    [SB_SET_PING_EXPECT] = {"ping_expect", "BYTES", NULL, "the whole reply to that",
        BYTES, .kinds = CONNECTIONS, LIFECYCLE},
};
// clang-format on

const struct sb_kind_setting sb_kind_settings[SB_KIND_COUNT - 1] = {
    {SB_SET_VALUES, SB_GIVEN_TOKEN_POOL},
    {SB_SET_SIZE, SB_BUFFER_POOL},
    {SB_SET_CREATE, SB_MADE_TOKEN_POOL},
    {SB_SET_CONNECT, SB_CONNECTION_POOL},
};
