#include "daemon/kind/handshake.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"

#define REVEALING_LENGTH 4 /* a reply that shares this many bytes running with the password */

/*
 * memcached takes a login in the form of a `set`, which one that wants none carries out. So the
 * item has a key of our own and has expired already, and the `get` makes the server free it.
 */
#define MEMCACHED_LOGIN "set slotbag:login 0 -1 %zu\r\n%s %s\r\nget slotbag:login\r\n"
#define MEMCACHED_ACCEPTED "STORED\r\nEND\r\n"
#define REDIS_ACCEPTED "+OK\r\n"

/* A name and a password are short enough to fit, with room to spare. */
__attribute__((format(printf, 2, 3))) static void append(struct sb_bytes *bytes, const char *format,
                                                         ...)
{
    size_t room = sizeof(bytes->data) - bytes->length;
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(bytes->data + bytes->length, room, format, arguments);
    va_end(arguments);
    bytes->length += length < room ? length : room;
}

static void add_memcached_login(const char *user, struct handshake *handshake)
{
    const char *password = handshake->password;
    append(&handshake->send, MEMCACHED_LOGIN, strlen(user) + 1 + strlen(password), user, password);
    append(&handshake->expect, MEMCACHED_ACCEPTED);
}

/* `first` may be NULL. */
static void add_redis_command(struct handshake *handshake, const char *name, const char *first,
                              const char *last)
{
    const char *const words[] = {name, first, last};
    append(&handshake->send, "*%d\r\n", first ? 3 : 2);
    for (size_t i = 0; i < SB_LENGTH(words); i++)
        if (words[i])
            append(&handshake->send, "$%zu\r\n%s\r\n", strlen(words[i]), words[i]);
    append(&handshake->expect, REDIS_ACCEPTED);
}

static void add_redis_login(const char *user, unsigned database, struct handshake *handshake)
{
    if (user || *handshake->password)
        add_redis_command(handshake, "AUTH", user, handshake->password);
    char number[16];
    snprintf(number, sizeof(number), "%u", database);
    if (database)
        add_redis_command(handshake, "SELECT", NULL, number);
}

static bool starts_with(const char *text, const char *start)
{
    return !strncmp(text, start, strlen(start));
}

/*
 * A server that refuses a PING is alive, and what else it refuses is for its clients to hear. But
 * -NOAUTH says that the pool lacks a password, and some other errors precede a close.
 */
static enum reply_match match_redis_ping(struct handshake *handshake)
{
    static const char *const alive[] = {"+PONG\r",   "-MISCONF ", "-NOPERM ",
                                        "-LOADING ", "-BUSY ",    "-MASTERDOWN "};
    const struct sb_bytes *received = &handshake->received;
    const char *newline = memchr(received->data, '\n', received->length);
    if (!newline)
        return received->length < sizeof(received->data) ? REPLY_INCOMPLETE : REPLY_WRONG;
    bool is_alive = false;
    for (size_t i = 0; i < SB_LENGTH(alive); i++)
        is_alive |= starts_with(received->data, alive[i]);
    return is_alive && newline == received->data + received->length - 1 ? REPLY_RIGHT : REPLY_WRONG;
}

static int add_pair(const char *send, const char *expect, struct handshake *handshake,
                    struct sb_error *error)
{
    int rc =
        send ? sb_parse_bytes("what is sent", send, handshake->password, &handshake->send, error)
             : 0;
    return rc == 0 && expect
               ? sb_parse_bytes("what is expected", expect, "", &handshake->expect, error)
               : rc;
}

int handshake_for_login(const struct sb_settings *settings, unsigned database,
                        struct handshake *handshake, struct sb_error *error)
{
    const char *user = settings->text[SB_SET_USERNAME];
    if (settings->number[SB_SET_PROTOCOL] == SB_REDIS)
        add_redis_login(user, database, handshake);
    else if (settings->number[SB_SET_PROTOCOL] == SB_MEMCACHED && user && *handshake->password)
        add_memcached_login(user, handshake);
    return add_pair(settings->text[SB_SET_HANDSHAKE_SEND], settings->text[SB_SET_HANDSHAKE_EXPECT],
                    handshake, error);
}

int handshake_for_ping(const struct sb_settings *settings, struct handshake *handshake,
                       struct sb_error *error)
{
    if (settings->text[SB_SET_PING_SEND])
        return add_pair(settings->text[SB_SET_PING_SEND], settings->text[SB_SET_PING_EXPECT],
                        handshake, error);
    if (settings->number[SB_SET_PROTOCOL] == SB_MEMCACHED)
        return add_pair("version\r\n", "VERSION *", handshake, error);
    handshake->match = match_redis_ping;
    return add_pair("*1\r\n$4\r\nPING\r\n", NULL, handshake, error);
}

enum reply_match handshake_match(struct handshake *handshake)
{
    if (handshake->match)
        return handshake->match(handshake);
    const struct sb_bytes *received = &handshake->received;
    size_t fixed = handshake->expect.length - handshake->expect.then_any_line;
    if (memcmp(received->data, handshake->expect.data,
               received->length < fixed ? received->length : fixed) != 0)
        return REPLY_WRONG;
    if (received->length < fixed)
        return REPLY_INCOMPLETE;
    if (!handshake->expect.then_any_line)
        return received->length == fixed ? REPLY_RIGHT : REPLY_WRONG;
    const char *newline = memchr(received->data + fixed, '\n', received->length - fixed);
    if (!newline)
        return received->length == sizeof(received->data) ? REPLY_WRONG : REPLY_INCOMPLETE;
    return newline == received->data + received->length - 1 ? REPLY_RIGHT : REPLY_WRONG;
}

static bool resembles(const char *text, const char *password)
{
    size_t length = strlen(password);
    size_t revealing = length < REVEALING_LENGTH ? length : REVEALING_LENGTH;
    for (size_t at = 0; length && at + revealing <= length; at++)
        if (memmem(text, strlen(text), password + at, revealing))
            return true;
    return false;
}

/* These never vary, so withholding one would only show that the password has a word of it. */
static const char *fixed_refusal(const char *reply)
{
    static const char *const refusals[] = {
        "-WRONGPASS invalid username-password pair or user is disabled.",
        "-WRONGPASS invalid username-password pair",
        "-NOAUTH Authentication required.",
        "-ERR invalid password",
        "-ERR Client sent AUTH, but no password is set",
        ("-ERR AUTH <password> called without any password configured for the default user"),
        "-ERR DB index is out of range",
        "-ERR max number of clients reached",
    };
    for (size_t i = 0; i < SB_LENGTH(refusals); i++)
        if (starts_with(reply, refusals[i]))
            return refusals[i];
    return NULL;
}

/* The first word of an error, with its space, if that is one of the protocols' own. Else "". */
static const char *error_code(const char *reply)
{
    static const char *const codes[] = {"-WRONGPASS ", "-NOAUTH ",      "-NOPERM ",     "-DENIED ",
                                        "-ERR ",       "CLIENT_ERROR ", "SERVER_ERROR "};
    for (size_t i = 0; i < SB_LENGTH(codes); i++)
        if (starts_with(reply, codes[i]))
            return codes[i];
    return "";
}

void handshake_quote(const struct sb_settings *settings, const struct handshake *handshake,
                     char *quote, size_t size)
{
    char whole[sizeof(handshake->received.data) + 1];
    snprintf(whole, sizeof(whole), "%.*s", (int)handshake->received.length,
             handshake->received.data);
    for (size_t end = strlen(whole); end && strchr("\r\n", whole[end - 1]);)
        whole[--end] = '\0';
    bool is_redis = settings->number[SB_SET_PROTOCOL] == SB_REDIS;
    const char *reply =
        whole + (is_redis && starts_with(whole, REDIS_ACCEPTED) ? strlen(REDIS_ACCEPTED) : 0);
    bool unknown = settings->text[SB_SET_PASSWORD_FILE] && !*handshake->password;
    const char *fixed = fixed_refusal(reply);
    const char *code = error_code(reply);
    if (!fixed && (unknown || resembles(reply, handshake->password)))
        snprintf(quote, size, "%s(%swithheld: it may show the secret)", code,
                 *code ? "the rest is " : "");
    else
        snprintf(quote, size, "%.*s", (int)size - 1, fixed ?: reply);
}
