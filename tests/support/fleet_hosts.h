/* The hosts of the cluster's soak: their daemons and workers, and the servers that they share. */
#ifndef TEST_FLEET_HOSTS_H
#define TEST_FLEET_HOSTS_H

#include "tests/support/cluster.h"
#include "tests/support/fleet_load.h"
#include "tests/support/fleet_network.h"

/* Of each host: the first two run jobs, and the odd ones have host_timeout. */
#define FLEET_WORKERS 5

struct fleet_host {
    const char *name;
    unsigned number; /* of machines that it has replaced, and of boots */
    const char *boot_id_file;
    pid_t daemon;
    pid_t changer; /* the latest command of an operator's */
    bool is_off;
    struct fleet_worker workers[FLEET_WORKERS];
};

extern struct fleet {
    struct fleet_host *hosts;
    struct rng rng;
    struct etcd_servers *etcd;
    struct mock *servers[FLEET_POOLS];
    unsigned fault_count;
    unsigned deadline_kills;
} fleet;

void fleet_set_up(void);
/* As a new machine, which joins every pool. */
void fleet_set_up_host(size_t host);
void fleet_boot(size_t host);
void fleet_shut_down(size_t number);
void fleet_start_daemon(size_t host);
void fleet_enter_host(size_t host);

/* Pauses briefly, fails if a promise is broken, and replaces the workers that have ended. */
void fleet_look_after_hosts(void);
void fleet_check_verdict(void);
/* Only a deadline may end a process of the test's. Gives true if it did. */
bool fleet_was_killed_by_deadline(pid_t pid, bool has_timeout);
/* Kills and reaps it, and sets *pid to 0. */
void fleet_end_process(pid_t *pid);

/* Writes a line among the daemons' own. */
void fleet_note(const char *pattern, ...) __attribute__((format(printf, 1, 2)));

#endif
