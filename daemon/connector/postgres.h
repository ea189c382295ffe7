/* Logging in to PostgreSQL with libpq, and noting what the server said. */
#ifndef SB_CONNECTOR_POSTGRES_H
#define SB_CONNECTOR_POSTGRES_H

#include "daemon/connector/link.h"
#include "daemon/os/connector_message.h"

/* Before any thread is started. */
void postgres_set_defaults(const struct connector_request *request);

/*
 * libpq gives each host the whole timeout, so the daemon is told on `replies` how long all of them
 * may take. Fills in the reply's session or its failure. The link must be released either way.
 * After a failure, `unclosed` may be set to a socket that the server still counts.
 */
int postgres_log_in(const struct connector_request *request, int replies, struct link *link,
                    struct connector_reply *reply, int *unclosed);

#endif
