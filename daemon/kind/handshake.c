#include "daemon/kind/handshake.h"

#include <stdio.h>
#include <string.h>

#define TELLING_LENGTH 4 /* a reply that shares this many bytes running with the password */

/*
 * memcached takes a login in the form of a `set`, which one that wants none carries out. So the
 * item has a key of our own and has expired already, and the `get` makes the server free it.
 */
#define MEMCACHED_LOGIN "set slotbag:login 0 -1 %zu\r\n%s %s\r\nget slotbag:login\r\n"
#define MEMCACHED_WELCOME "STORED\r\nEND\r\n"

/* A name and a password are short enough to fit, with room to spare. */
static void add_login(const struct sb_settings *settings, struct script *script)
{
    const char *user = settings->text[SB_SET_USERNAME];
    const char *password = script->password;
    char *out = script->send.data;
    size_t room = sizeof(script->send.data);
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
    script->send.length = (size_t)length < room ? (size_t)length : room;
    const char *welcome =
        settings->number[SB_SET_PROTOCOL] == SB_MEMCACHED ? MEMCACHED_WELCOME : "+OK\r\n";
    script->expect.length = (size_t)(stpcpy(script->expect.data, welcome) - script->expect.data);
}

static int add_pair(const char *send, const char *expect, struct script *script,
                    struct sb_error *error)
{
    int rc =
        send ? sb_parse_bytes("what is sent", send, script->password, &script->send, error) : 0;
    return rc == 0 && expect
               ? sb_parse_bytes("what is expected", expect, "", &script->expect, error)
               : rc;
}

int script_for_handshake(const struct sb_settings *settings, struct script *script,
                         struct sb_error *error)
{
    if (settings->text[SB_SET_PASSWORD_FILE] && settings->number[SB_SET_PROTOCOL] != SB_NO_PROTOCOL)
        add_login(settings, script);
    return add_pair(settings->text[SB_SET_HANDSHAKE_SEND], settings->text[SB_SET_HANDSHAKE_EXPECT],
                    script, error);
}

int script_for_ping(const struct sb_settings *settings, struct script *script,
                    struct sb_error *error)
{
    if (settings->text[SB_SET_PING_SEND])
        return add_pair(settings->text[SB_SET_PING_SEND], settings->text[SB_SET_PING_EXPECT],
                        script, error);
    if (settings->number[SB_SET_PROTOCOL] == SB_MEMCACHED)
        return add_pair("version\r\n", "VERSION *", script, error);
    return add_pair("*1\r\n$4\r\nPING\r\n", "+PONG\r\n", script, error);
}

enum verdict_on_reply script_judge(const struct script *script)
{
    const struct sb_bytes *heard = &script->heard;
    size_t fixed = script->expect.length - script->expect.then_any_line;
    if (memcmp(heard->data, script->expect.data, heard->length < fixed ? heard->length : fixed) !=
        0)
        return REPLY_WRONG;
    if (heard->length < fixed)
        return REPLY_INCOMPLETE;
    if (!script->expect.then_any_line)
        return heard->length == fixed ? REPLY_RIGHT : REPLY_WRONG;
    const char *newline = memchr(heard->data + fixed, '\n', heard->length - fixed);
    if (!newline)
        return heard->length == sizeof(heard->data) ? REPLY_WRONG : REPLY_INCOMPLETE;
    return newline == heard->data + heard->length - 1 ? REPLY_RIGHT : REPLY_WRONG;
}

static bool resembles(const char *text, const char *password)
{
    size_t length = strlen(password);
    size_t telling = length < TELLING_LENGTH ? length : TELLING_LENGTH;
    for (size_t at = 0; length && at + telling <= length; at++)
        if (memmem(text, strlen(text), password + at, telling))
            return true;
    return false;
}

void script_quote(const struct sb_settings *settings, const struct script *script, char *quote,
                  size_t size)
{
    char raw[sizeof(script->heard.data) + 1];
    snprintf(raw, sizeof(raw), "%.*s", (int)script->heard.length, script->heard.data);
    for (size_t end = strlen(raw); end && strchr("\r\n", raw[end - 1]);)
        raw[--end] = '\0';
    bool unknown = settings->text[SB_SET_PASSWORD_FILE] && !*script->password;
    snprintf(quote, size, "%.*s", (int)size - 1,
             unknown || resembles(raw, script->password) ? "(withheld: it may show the secret)"
                                                         : raw);
}
