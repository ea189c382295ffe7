/* etcd servers of the test's own, on loopback. They are killed when the test ends. */
#ifndef TEST_ETCD_H
#define TEST_ETCD_H

#include "tests/support/certificates.h"

#define ETCD_MAX_MEMBERS 3
#define ETCD_USER "app"
#define ETCD_PASSWORD "pässword \"1\""

struct etcd_server_options {
    size_t members; /* 0 for one */
    bool uses_tls;  /* and wants a client's certificate */
    bool wants_login;
    const char *flag; /* one more for etcd, or NULL */
};

struct etcd_servers {
    struct etcd_server_options options;
    size_t count;
    const char *endpoints[ETCD_MAX_MEMBERS]; /* HOST:PORT */
    const char *peers[ETCD_MAX_MEMBERS];
    const char *directories[ETCD_MAX_MEMBERS];
    pid_t pids[ETCD_MAX_MEMBERS];
    const char *setting; /* cluster=... */
    struct certificate ca;
    struct certificate server;
    struct certificate client;
};

/* Returns when they have a leader. */
struct etcd_servers *start_etcd(struct etcd_server_options options);
/* After a kill. It has the same address and data, and may not be serving yet. */
void restart_etcd_member(struct etcd_servers *servers, size_t member);
void await_etcd(const struct etcd_servers *servers);
size_t etcd_leader(const struct etcd_servers *servers);

/* Runs etcdctl on all the endpoints, as root if there is a login. */
#define ETCDCTL(servers, ...) run_etcdctl(servers, NULL, (const char *const[]){__VA_ARGS__, NULL})
struct result run_etcdctl(const struct etcd_servers *servers, const char *endpoint,
                          const char *const arguments[]);

#endif
