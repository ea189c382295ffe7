/* SPDX-License-Identifier: MIT */
/* A loopback port, bound without listening, so that only the server that we start can get it. */
#ifndef BENCH_PORT_H
#define BENCH_PORT_H

struct port {
    int fd;
    int number;
};

struct port reserve_port(void);

#endif
