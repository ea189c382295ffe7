/* What the daemon does for each control message. */
#ifndef SB_REQUESTS_H
#define SB_REQUESTS_H

#include "daemon/access.h"
#include "shm/control.h"

/* Answers a packet that may hold anything, now or later, and closes the socket. */
void request_serve(int socket, const char *packet, size_t length);

#endif
