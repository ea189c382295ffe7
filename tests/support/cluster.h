/* Several hosts on one etcd. Each is a SLOTBAG_DIR and a SLOTBAG_HOST_NAME of its own. */
#ifndef TEST_CLUSTER_H
#define TEST_CLUSTER_H

#include "tests/support/etcd.h"
#include "tests/support/expect.h"

/*
 * From now on the test, and whatever it starts, is on the host with this name. Handles, children
 * and programs stay on the host where they were opened or started.
 */
void on_host(const char *name);

/* Makes the pool "p" on that host, with the servers' address and these settings, and stays there.
 */
#define JOIN_CLUSTER(host, servers, ...)                                                           \
    succeeded(create_on_host(host, servers, (const char *const[]){__VA_ARGS__, NULL}))
#define TRY_TO_JOIN(host, servers, ...)                                                            \
    create_on_host(host, servers, (const char *const[]){__VA_ARGS__, NULL})
struct result create_on_host(const char *host, const struct etcd_servers *servers,
                             const char *const settings[]);

/* The slotbag-cluster of the current host's daemon, which must have only one. It waits for it. */
pid_t cluster_helper_pid(void);

#endif
