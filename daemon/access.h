/* Who is asking, and what they may do. */
#ifndef SB_ACCESS_H
#define SB_ACCESS_H

#include "daemon/pool.h"

/* As the kernel saw the client when it connected. */
struct peer {
    int socket;
    pid_t pid;
    uid_t uid;
    gid_t gid;
};

#define MAY_SEE 04u
#define MAY_USE 06u

int peer_identify(int socket, struct peer *peer);

/* The daemon's own user, or root: they alone create, change and destroy pools. */
bool peer_owns_daemon(const struct peer *peer);
bool peer_may(const struct peer *peer, const struct pool *pool, unsigned wanted);

/* Looks up the pool's user and group, and puts their numbers in the record. */
int access_resolve(const struct sb_settings *settings, struct record *record,
                   struct sb_error *error);

#endif
