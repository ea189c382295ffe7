/*
 * Hosts and the members of an etcd, each in a network namespace of its own, on a bridge that is in
 * one more. That one is the test's until it ends, and is never cut off. All of it needs root.
 */
#ifndef TEST_FLEET_NETWORK_H
#define TEST_FLEET_NETWORK_H

#include "tests/support/etcd.h"
#include "tests/support/servers.h"

/* The nodes are the hosts, and then etcd's members. */
#define FLEET_HOSTS 5
#define FLEET_NODES (FLEET_HOSTS + ETCD_MAX_MEMBERS)
#define FLEET_BRIDGE FLEET_NODES
#define FLEET_EVERYONE SIZE_MAX

/* Returns when etcd has a leader. */
struct etcd_servers *fleet_start(void);
void fleet_start_etcd_member(struct etcd_servers *servers, size_t member);

/* The test, and what it starts from now on, is on this node or on FLEET_BRIDGE. */
void fleet_enter(size_t node);

/* For a server on the bridge. */
struct server_address fleet_address(unsigned port);

enum fleet_direction {
    FLEET_OUTGOING = 1,
    FLEET_INCOMING = 2,
    FLEET_BOTH_WAYS = 3,
};

/* Drops the node's packets to or from another node, or FLEET_EVERYONE. */
void fleet_cut(size_t node, size_t other, enum fleet_direction direction);
void fleet_reconnect(size_t node);

/* Kills each of the test's descendants that is on the node. */
void fleet_power_off(size_t node);

#endif
