/* One request of the daemon's. It has a thread, so that libpq and the resolver may block. */
#ifndef SB_CONNECTOR_CALL_H
#define SB_CONNECTOR_CALL_H

#include "daemon/connector/relay.h"
#include "daemon/os/connector_message.h"

struct call {
    struct connector_request request;
    int fds[CONNECTOR_FDS];
    int finished; /* a pipe, to which it writes a pointer: its new relay, or NULL */
};

/* Takes over the call, which must be from malloc(). False if it has failed at once. */
bool call_start(struct call *call);
/* Answers it with this failure, and frees it. */
void call_refuse(struct call *call, const struct sb_error *failure);

#endif
