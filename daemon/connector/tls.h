/* The TLS handshake, for the servers that libpq does not dial. */
#ifndef SB_CONNECTOR_TLS_H
#define SB_CONNECTOR_TLS_H

#include "daemon/connector/link.h"
#include "daemon/os/connector_message.h"

/* The link's socket is connected already. The link must be released even after a failure. */
int tls_begin(const struct connector_request *request, struct link *link, struct sb_error *error);

/* Why the last call of OpenSSL failed. */
const char *tls_failure(void);

/* What a call that gave `rc` waits for: POLLIN, POLLOUT, or 0 if it has failed or met the end. */
short tls_awaits(const SSL *tls, int rc);

/* Whether the file has certificates or revocation lists. If not, tls_failure() says why. */
bool tls_can_load(const char *path);

#endif
