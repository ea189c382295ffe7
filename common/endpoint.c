#include "common/endpoint.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/un.h>

#include "common/address.h"
#include "common/quantity.h"
#include "common/text.h"

static int parse_unix(const char *path, struct sb_endpoint *endpoint, struct sb_error *error)
{
    path += strncmp(path, "///", 3) ? 0 : 2;
    if (*path != '/')
        return sb_fail(error, -EINVAL, "connect: the socket's path must be absolute, not '%s'",
                       sb_quote(path).text);
    if (strlen(path) >= sizeof(((struct sockaddr_un *)NULL)->sun_path))
        return sb_fail(error, -EINVAL, "connect: a socket's path has at most 107 bytes");
    endpoint->is_unix = true;
    snprintf(endpoint->host, sizeof(endpoint->host), "%s", path);
    return 0;
}

bool sb_parse_host_and_port(const char *text, struct sb_endpoint *endpoint)
{
    bool bracketed = *text == '[';
    const char *host = text + bracketed;
    size_t length = strcspn(host, bracketed ? "]" : ":/ ");
    const char *colon = host + length + (bracketed && host[length]);
    uint64_t port = 0;
    if (!length || length >= sizeof(endpoint->host) || *colon != ':' ||
        sb_parse_quantity(colon + 1, SB_PLAIN_NUMBER, &port) < 0 || port > UINT16_MAX)
        return false;
    endpoint->is_unix = false;
    snprintf(endpoint->host, sizeof(endpoint->host), "%.*s", (int)length, host);
    snprintf(endpoint->port, sizeof(endpoint->port), "%u", (unsigned short)port);
    return true;
}

/* HOST[:PORT], and the database as /N or ?db=N. */
static int parse_redis(const char *text, struct sb_endpoint *endpoint, struct sb_error *error)
{
    size_t length = strcspn(text, "/?");
    size_t host_length = strcspn(text, *text == '[' ? "]" : ":/?") + (*text == '[');
    char server[sizeof(endpoint->host) + 32];
    snprintf(server, sizeof(server), "%s%.*s%s", host_length ? "" : "localhost", (int)length, text,
             host_length < length ? "" : ":6379");
    if (!sb_parse_host_and_port(server, endpoint) || !strcmp(endpoint->port, "0"))
        return sb_fail(error, -EINVAL,
                       "connect: the URI needs a host, and any port must be from 1 to 65535");
    const char *database = text + length + (text[length] == '/');
    database += strncmp(database, "?db=", 4) ? 0 : 4;
    if (strlen(database) > 9 || database[strspn(database, SB_DIGITS)])
        return sb_fail(error, -EINVAL,
                       "connect: only a database's number may follow the host, as in "
                       "redis://cache:6379/2; other options are settings of their own");
    endpoint->database = (unsigned)strtoul(database, NULL, 10);
    return 0;
}

int sb_parse_endpoint(const char *text, struct sb_endpoint *endpoint, struct sb_error *error)
{
    *endpoint = (struct sb_endpoint){.protocol = sb_address_protocol(text),
                                     .is_tls = !strncasecmp(text, "tls://", 6) ||
                                               !strncasecmp(text, "rediss://", 9)};
    if (endpoint->protocol == SB_POSTGRES)
        return 0;
    if (endpoint->protocol == SB_REDIS)
        return parse_redis(strchr(text, ':') + 3, endpoint, error);
    if (!strncasecmp(text, "unix:", 5))
        return parse_unix(text + 5, endpoint, error);
    if (!strncasecmp(text, "postgresql+", strlen("postgresql+")))
        return sb_fail(error, -EINVAL, "connect: begin with postgresql://, and name no driver");
    if (!endpoint->is_tls && strncasecmp(text, "tcp://", 6) != 0)
        return sb_fail(error, -EINVAL,
                       "connect: '%s' is not tcp://HOST:PORT or unix:PATH, nor does it begin with "
                       "tls://, redis://, rediss:// or postgresql://",
                       sb_quote(text).text);
    if (strchr(text, '@'))
        return sb_fail(error, -EINVAL, "connect: " SB_MISPLACED_PASSWORD);
    if (!sb_parse_host_and_port(text + 6, endpoint) || !strcmp(endpoint->port, "0"))
        return sb_fail(error, -EINVAL,
                       "connect: '%s' needs a host and a port from 1 to 65535, as in "
                       "tcp://db:6379 or tcp://[::1]:6379",
                       sb_quote(text).text);
    return 0;
}

/* Gives the length of the escape, or 0 if it is none. */
static size_t read_escape(const char *text, char *byte)
{
    static const char names[] = "rnt\\*";
    static const char meanings[] = "\r\n\t\\*";
    const char *name = text[1] ? strchr(names, text[1]) : NULL;
    if (name) {
        *byte = meanings[name - names];
        return 2;
    }
    if (text[1] != 'x' || strspn(text + 2, SB_HEX_DIGITS) < 2)
        return 0;
    *byte = (char)strtol((char[]){text[2], text[3], '\0'}, NULL, 16);
    return 4;
}

int sb_parse_bytes(const char *setting, const char *text, const char *password,
                   struct sb_bytes *bytes, struct sb_error *error)
{
    while (*text) {
        char byte = *text;
        bool is_password = !strncmp(text, SB_PASSWORD_PLACEHOLDER, strlen(SB_PASSWORD_PLACEHOLDER));
        size_t read = is_password    ? strlen(SB_PASSWORD_PLACEHOLDER)
                      : byte == '\\' ? read_escape(text, &byte)
                                     : 1;
        size_t length = is_password ? strlen(password) : 1;
        if (!read)
            return sb_fail(error, -EINVAL, "%s: '%.2s' is not one of \\r \\n \\t \\\\ \\* \\xNN",
                           setting, text);
        if (length > sizeof(bytes->data) - bytes->length)
            return sb_fail(error, -EINVAL, "%s: is longer than %zu bytes", setting,
                           sizeof(bytes->data));
        memcpy(bytes->data + bytes->length, is_password ? password : &byte, length);
        bytes->length += length;
        bytes->then_any_line = *text == '*';
        text += read;
    }
    return 0;
}
