/* Turning a pool's settings into the request for a connector. */
#ifndef SB_KIND_CONNECTOR_REQUEST_H
#define SB_KIND_CONNECTOR_REQUEST_H

#include "daemon/kind/ops.h"
#include "daemon/os/connector.h"

/* Logs in to PostgreSQL if `socket` is -1, and otherwise begins TLS on it. */
int connector_start_for(const struct kind_context *context, struct connector_call *call, int socket,
                        const char *password, const char *key_password, struct sb_error *error);

#endif
