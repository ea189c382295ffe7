/* The little of PostgreSQL's protocol that the daemon speaks: a ping, and the end of a login. */
#ifndef SB_KIND_POSTGRES_H
#define SB_KIND_POSTGRES_H

#include "daemon/kind/handshake.h"
#include "daemon/os/connector_message.h"

/* A query whose answer also says whether the server still has this role. */
void postgres_ping(enum server_role role, struct handshake *handshake);

/* Messages for a client. There is room for every parameter that a session can have. */
struct postgres_messages {
    size_t length;
    char bytes[4 * sizeof(((struct postgres_session *)NULL)->parameters)];
};

/* For a client that asks for a later protocol than 3.0. */
void postgres_add_protocol_version(struct postgres_messages *messages);
/* All from AuthenticationOk to ReadyForQuery, with this secret in place of the server's. */
void postgres_add_greeting(struct postgres_messages *messages,
                           const struct postgres_session *session, uint32_t secret);
void postgres_add_error(struct postgres_messages *messages, const char *code, const char *text);

/* The four bytes here, which need not be aligned. */
uint32_t postgres_number(const char *bytes);

#endif
