/* Carrying bytes between a TLS session and the plain socket that the pool lends. */
#ifndef SB_CONNECTOR_RELAY_H
#define SB_CONNECTOR_RELAY_H

#include <stdbool.h>
#include <sys/epoll.h>

#include "daemon/connector/link.h"

/*
 * Each direction ends by itself, as in TCP, and a side that does not read holds the other back.
 * The relay ends when both have, or when nobody is left to read.
 */
struct relay;

/*
 * Takes over the link and the plain socket, unless it gives NULL. `timeout_ns` is how long the
 * server may be silent after our half has ended.
 */
struct relay *relay_new(const struct link *link, int plain, int64_t timeout_ns);

/* The rest are for the one thread that waits on the epoll. This gives false if the relay ended. */
bool relay_start(struct relay *relay, int epoll);

/* Serves a batch of relays' events, and gives how many relays have ended and been freed. */
unsigned relays_serve(const struct epoll_event events[], int count);

#endif
