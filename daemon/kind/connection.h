/*
 * Connections. The daemon keeps a descriptor of each, because only shutdown() ends a connection
 * of which members have copies.
 */
#ifndef SB_KIND_CONNECTION_H
#define SB_KIND_CONNECTION_H

#include "daemon/kind/ops.h"

extern const struct kind_ops connection_ops;

#endif
