/* Connecting to a server without holding up the loop: its name, then each address in turn. */
#ifndef SB_OS_DIAL_H
#define SB_OS_DIAL_H

#include <netdb.h>

#include "common/endpoint.h"
#include "daemon/os/loop.h"

struct lookup;

/* Start from zeroes, with on_done set. It is called once, and never from within dial_start(). */
struct dial {
    void (*on_done)(struct dial *dial, int socket /* or negative */, const struct sb_error *error);

    struct sb_endpoint endpoint;
    struct lookup *lookup;
    struct addrinfo *addresses;
    const struct addrinfo *next;
    struct watcher socket;
    struct timer timer;
    int64_t deadline_ns;
    bool begun;
    struct sb_error error;
};

void dial_start(struct dial *dial, const struct sb_endpoint *endpoint, int64_t timeout_ns);
void dial_cancel(struct dial *dial);

#endif
