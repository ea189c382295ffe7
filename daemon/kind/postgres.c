#include "daemon/kind/postgres.h"

#include <string.h>

#define HEADER_SIZE 5 /* a message's type and length */
#define PROTOCOL_3_0 0x30000u
#define IS_READ_ONLY "SELECT pg_catalog.current_setting('transaction_read_only')::pg_catalog.bool"
#define IS_STANDBY "SELECT pg_catalog.pg_is_in_recovery()"

static const struct {
    const char *query;
    const char *answer;
} checks[ROLE_COUNT] = {
    [ROLE_ANY] = {"", ""},
    [ROLE_READ_WRITE] = {IS_READ_ONLY, "f"},
    [ROLE_READ_ONLY] = {IS_READ_ONLY, "t"},
    [ROLE_PRIMARY] = {IS_STANDBY, "f"},
    [ROLE_STANDBY] = {IS_STANDBY, "t"},
};

uint32_t postgres_number(const char *bytes)
{
    uint32_t number = 0;
    memcpy(&number, bytes, sizeof(number));
    return ntohl(number);
}

/* Gives how many bytes it wrote. */
static size_t put_message(char *out, char type, const void *body, size_t size)
{
    uint32_t length = htonl((uint32_t)(sizeof(length) + size));
    *out = type;
    memcpy(out + 1, &length, sizeof(length));
    memcpy(out + HEADER_SIZE, body, size);
    return HEADER_SIZE + size;
}

static enum reply_match wrong(struct handshake *handshake, const char *why)
{
    sb_fail(&handshake->failure, 0, "%s", why);
    return REPLY_WRONG;
}

static enum reply_match quote_error(struct handshake *handshake, const char *fields, size_t size)
{
    const char *text = memmem(fields, size, "\0M", 2);
    text = text ? text + 2 : fields + size;
    sb_fail(&handshake->failure, 0, "the server says: %.*s", (int)(fields + size - text), text);
    return REPLY_WRONG;
}

/* A changed parameter or a notification fails too, since no driver would ever hear of it. */
static enum reply_match match_ping(struct handshake *handshake)
{
    const char *at = handshake->received.data;
    const char *end = at + handshake->received.length;
    while (end - at >= HEADER_SIZE && postgres_number(at + 1) < (size_t)(end - at)) {
        char type = *at;
        const char *body = at + HEADER_SIZE;
        at += 1 + postgres_number(at + 1);
        if (at < body || !type || !strchr("TDCINEZ", type))
            return wrong(handshake, "the server had sent something else, such as a new parameter");
        if (type == 'E')
            return quote_error(handshake, body, (size_t)(at - body));
        if (type == 'D' && at[-1] != *handshake->expect.data)
            return wrong(handshake, "the server is no longer what target_session_attrs asks for");
        if (type == 'Z')
            return at == end && at[-1] == 'I'
                       ? REPLY_RIGHT
                       : wrong(handshake, "a holder left a transaction or a query open");
    }
    return handshake->received.length < sizeof(handshake->received.data)
               ? REPLY_INCOMPLETE
               : wrong(handshake, "it is too long");
}

void postgres_ping(enum server_role role, struct handshake *handshake)
{
    const char *query = checks[role].query;
    handshake->send.length = put_message(handshake->send.data, 'Q', query, strlen(query) + 1);
    *handshake->expect.data = *checks[role].answer;
    handshake->match = match_ping;
}

static void add(struct postgres_messages *messages, char type, const void *body, size_t size)
{
    if (HEADER_SIZE + size <= sizeof(messages->bytes) - messages->length)
        messages->length += put_message(messages->bytes + messages->length, type, body, size);
}

void postgres_add_protocol_version(struct postgres_messages *messages)
{
    const uint32_t version_and_unknown_options[] = {htonl(PROTOCOL_3_0), 0};
    add(messages, 'v', version_and_unknown_options, sizeof(version_and_unknown_options));
}

void postgres_add_greeting(struct postgres_messages *messages,
                           const struct postgres_session *session, uint32_t secret)
{
    add(messages, 'R', &(uint32_t){0}, sizeof(uint32_t));
    const char *end = session->parameters + session->parameters_length;
    for (const char *name = session->parameters, *next = NULL; name < end; name = next) {
        const char *value = name + strlen(name) + 1;
        next = value < end ? value + strlen(value) + 1 : end;
        add(messages, 'S', name, (size_t)(next - name));
    }
    const uint32_t key[] = {htonl(session->key.pid), htonl(secret)};
    add(messages, 'K', key, sizeof(key));
    add(messages, 'Z', "I", 1);
}

void postgres_add_error(struct postgres_messages *messages, const char *code, const char *text)
{
    char fields[sizeof(struct sb_error) + 32] = "SFATAL\0VFATAL\0C";
    char *end = stpcpy(fields + strlen("SFATAL VFATAL C"), code) + 1;
    *end++ = 'M';
    end = stpncpy(end, text, sizeof(struct sb_error)) + 2;
    add(messages, 'E', fields, (size_t)(end - fields));
}
