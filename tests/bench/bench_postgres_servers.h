/* SPDX-License-Identifier: MIT */
/* A PostgreSQL of the benchmark's own on a loopback port, and a PgBouncer in front of it. */
#ifndef BENCH_POSTGRES_SERVERS_H
#define BENCH_POSTGRES_SERVERS_H

#include <stdbool.h>
#include <sys/types.h>

#include "port.h"

struct postgres_servers {
    const char *why_no_server; /* or NULL */
    const char *why_no_proxy;  /* likewise */
    char *direct;              /* a connection string */
    char *through_proxy;       /* likewise */

    char *directory;
    struct port port;
    pid_t server_pid;
    pid_t proxy_pid;
    pid_t cleanup_pid;
};

/* PgBouncer is in transaction mode, on a Unix socket, with so many connections to the server. */
struct postgres_servers postgres_servers_start(unsigned connections, bool tls);
void postgres_servers_stop(struct postgres_servers *servers);

#endif
