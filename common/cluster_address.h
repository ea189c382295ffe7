/* The value of `cluster`: etcd://HOST[:PORT][,HOST[:PORT]]...[/PREFIX], or etcds:// for TLS. */
#ifndef SB_COMMON_CLUSTER_ADDRESS_H
#define SB_COMMON_CLUSTER_ADDRESS_H

#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

#define SB_MAX_CLUSTER_ENDPOINTS 16u

struct sb_cluster_address {
    bool is_tls; /* by its scheme. Any of the TLS files asks for TLS too */
    size_t endpoint_count;
    char endpoints[SB_MAX_CLUSTER_ENDPOINTS][264]; /* each HOST:PORT, or [IPV6]:PORT */
    char prefix[128];                              /* a slash comes first, and none last */
};

/* Start from zeroes. No error quotes a password that was put in the address. */
int sb_parse_cluster_address(const char *text, struct sb_cluster_address *address,
                             struct sb_error *error);

/* Whether two valid addresses have one scheme, one prefix and the same endpoints, in any order. */
bool sb_cluster_addresses_are_same(const char *first, const char *second);

#endif
