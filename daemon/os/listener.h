/* A Unix socket in one of the daemon's directories, at which anyone may connect. */
#ifndef SB_OS_LISTENER_H
#define SB_OS_LISTENER_H

#include "daemon/os/loop.h"

/* Start from zeroes, with the first three fields set and the socket's descriptor at -1. */
struct listener {
    const char *name;
    int type;                    /* such as SOCK_STREAM */
    void (*on_accepted)(int fd); /* it does not block */

    struct watcher socket;
    struct timer resting;
    TAILQ_ENTRY(listener) link; /* while it has a socket */
};

/* Replaces whatever has the name, and the listener's earlier socket. `path` is for errors. */
int listener_open(struct listener *listener, int directory, const char *path,
                  struct sb_error *error);
/* Opens again, in their first order, the listeners whose names were removed. Logs a failure. */
void listener_mend(int directory, const char *path);
void listener_close(struct listener *listener, int directory);

#endif
