/* Logging in to PostgreSQL with libpq, and noting what the server said. */
#ifndef SB_CONNECTOR_POSTGRES_H
#define SB_CONNECTOR_POSTGRES_H

#include "daemon/connector/link.h"
#include "daemon/os/connector_message.h"

/*
 * libpq gives each host the whole timeout, so `ask_for_time` is told how long all of them may take.
 * Fills in the reply's session or its failure.
 */
int postgres_log_in(const struct connector_request *request, void (*ask_for_time)(int64_t needs_ns),
                    struct link *link, struct connector_reply *reply);

#endif
