/* What the daemon does for each control message. */
#ifndef SB_API_REQUESTS_H
#define SB_API_REQUESTS_H

#include "common/control.h"
#include "daemon/api/access.h"

/* Answers a packet that may hold anything, now or later, and closes the socket. */
void request_serve(int socket, const char *packet, size_t length);

#endif
