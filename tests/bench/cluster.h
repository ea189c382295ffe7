/* SPDX-License-Identifier: MIT */
/* An etcd of one member on loopback, with its data on tmpfs, and daemons that are its hosts. */
#ifndef BENCH_CLUSTER_H
#define BENCH_CLUSTER_H

#include "daemon.h"
#include "port.h"

#define CLUSTER_MOST_HOSTS 50
#define ETCD_ABSENT "etcd is not installed"

struct cluster {
    pid_t etcd_pid;
    pid_t cleanup_pid;
    char *directory;
    struct port client_port;
    struct port peer_port;
    int connection;
    char *setting;   /* cluster=... */
    char *endpoints; /* --endpoints=... */
    unsigned host_count;
    struct daemon *hosts[CLUSTER_MOST_HOSTS];
};

/* NULL, after saying so, if there is no etcd. */
struct cluster *cluster_start(unsigned hosts);
void cluster_stop(struct cluster *cluster);

/* On every host. `more` may be NULL. */
void cluster_create_pool(const struct cluster *cluster, const char *name, const char *slots,
                         const char *more);

/* One comparison and one put, through the gateway that the helpers use, on an open connection. */
void cluster_transact(const struct cluster *cluster);
/* It grows by one for each transaction that writes. */
int64_t cluster_revision(const struct cluster *cluster);

#endif
