/* A connection to a server. */
#ifndef SB_CONNECTOR_LINK_H
#define SB_CONNECTOR_LINK_H

#include <openssl/ssl.h>

struct link {
    int socket;  /* it does not block */
    SSL *tls;    /* or NULL */
    void *owner; /* of those two, if it is not the link */
    /* Frees all three. If the socket is open for writing and has TLS, the session may be ended. */
    void (*release)(struct link *link);
};

#endif
