/* From a pool's settings to a client of etcd. */
#ifndef SB_CLUSTER_LOGIN_H
#define SB_CLUSTER_LOGIN_H

#include "common/cluster_address.h"
#include "common/settings.h"
#include "daemon/cluster/etcd.h"
#include "daemon/os/password.h"

/* Start from zeroes, with `settings` filled in. It must outlast the client. */
struct login {
    struct sb_settings settings;
    struct sb_cluster_address address;
    const char *endpoints[SB_MAX_CLUSTER_ENDPOINTS];
    char password[PASSWORD_SIZE];
};

int login_open(struct login *login, struct etcd **etcd, struct sb_error *error);
/* Before each attempt to reach etcd, so that a file that is mended or rotated takes effect. */
int login_read_files(struct login *login, struct sb_error *error);

#endif
