/* Carrying bytes between a TLS session and the plain socket that the pool lends. */
#ifndef SB_CONNECTOR_RELAY_H
#define SB_CONNECTOR_RELAY_H

#include <stdbool.h>

#include "daemon/connector/link.h"

/*
 * Each direction ends by itself, as in TCP, and a side that does not read holds the other back.
 * Returns when both have ended, or nobody is left to read. False if TLS failed, which it has then
 * said on standard error. `timeout_ns` is how long a server may be silent after our half has ended.
 */
bool relay(const struct link *link, int plain, int64_t timeout_ns);

#endif
