#include "daemon/kind/handshake.h"

#include <stdio.h>
#include <string.h>

#define REVEALING_LENGTH 4 /* a reply that shares this many bytes running with the password */

/*
 * memcached takes a login in the form of a `set`, which one that wants none carries out. So the
 * item has a key of our own and has expired already, and the `get` makes the server free it.
 */
#define MEMCACHED_LOGIN "set slotbag:login 0 -1 %zu\r\n%s %s\r\nget slotbag:login\r\n"
#define MEMCACHED_ACCEPTED "STORED\r\nEND\r\n"

/* A name and a password are short enough to fit, with room to spare. */
static void add_login(const struct sb_settings *settings, struct handshake *handshake)
{
    const char *user = settings->text[SB_SET_USERNAME];
    const char *password = handshake->password;
    char *out = handshake->send.data;
    size_t room = sizeof(handshake->send.data);
    int length = 0;
    if (settings->number[SB_SET_PROTOCOL] == SB_MEMCACHED)
        length = snprintf(out, room, MEMCACHED_LOGIN, strlen(user) + 1 + strlen(password), user,
                          password);
    else if (user)
        length = snprintf(out, room, "*3\r\n$4\r\nAUTH\r\n$%zu\r\n%s\r\n$%zu\r\n%s\r\n",
                          strlen(user), user, strlen(password), password);
    else
        length =
            snprintf(out, room, "*2\r\n$4\r\nAUTH\r\n$%zu\r\n%s\r\n", strlen(password), password);
    handshake->send.length = (size_t)length < room ? (size_t)length : room;
    const char *accepted =
        settings->number[SB_SET_PROTOCOL] == SB_MEMCACHED ? MEMCACHED_ACCEPTED : "+OK\r\n";
    handshake->expect.length =
        (size_t)(stpcpy(handshake->expect.data, accepted) - handshake->expect.data);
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

int handshake_for_login(const struct sb_settings *settings, struct handshake *handshake,
                        struct sb_error *error)
{
    if (settings->text[SB_SET_PASSWORD_FILE] && settings->number[SB_SET_PROTOCOL] != SB_NO_PROTOCOL)
        add_login(settings, handshake);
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
    return add_pair("*1\r\n$4\r\nPING\r\n", "+PONG\r\n", handshake, error);
}

enum reply_match handshake_match(const struct handshake *handshake)
{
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

void handshake_quote(const struct sb_settings *settings, const struct handshake *handshake,
                     char *quote, size_t size)
{
    char raw[sizeof(handshake->received.data) + 1];
    snprintf(raw, sizeof(raw), "%.*s", (int)handshake->received.length, handshake->received.data);
    for (size_t end = strlen(raw); end && strchr("\r\n", raw[end - 1]);)
        raw[--end] = '\0';
    bool unknown = settings->text[SB_SET_PASSWORD_FILE] && !*handshake->password;
    snprintf(quote, size, "%.*s", (int)size - 1,
             unknown || resembles(raw, handshake->password) ? "(withheld: it may show the secret)"
                                                            : raw);
}
