/* A connection to a server. */
#ifndef SB_CONNECTOR_LINK_H
#define SB_CONNECTOR_LINK_H

#include <openssl/ssl.h>

struct link {
    int socket; /* it does not block */
    SSL *tls;   /* or NULL */
};

#endif
