/* Checks a control request, and passes it to its handler by the table of operations. */
#ifndef SB_API_DISPATCH_H
#define SB_API_DISPATCH_H

#include "common/control.h"

/* Answers a packet that may hold anything, now or later, and closes the socket. */
void dispatch_request(int socket, const char *packet, size_t length);

#endif
