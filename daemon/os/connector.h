/*
 * Having a connector make a connection; daemon/connector/main.c says what that program is. A pool's
 * calls share one for as long as it runs, and as the pool's user and environment stay the same.
 */
#ifndef SB_OS_CONNECTOR_H
#define SB_OS_CONNECTOR_H

#include "common/environment.h"
#include "daemon/os/connector_message.h"
#include "daemon/os/loop.h"

/* Start from zeroes, with the first two fields set. on_done is called once, if it was started. */
struct connector_call {
    /* It owns the descriptors. Without a session, `failure` says why, and they may be absent. */
    void (*on_done)(struct connector_call *call, const int fds[CONNECTOR_FDS],
                    const struct postgres_session *session, const struct sb_error *failure);
    const char *pool_name;

    struct connector *connector; /* NULL unless it is under way */
    struct watcher replies;
    struct timer timeout;
    int64_t timeout_ns;
    LIST_ENTRY(connector_call) link;
};

/* `socket` is the one on which to begin TLS, or -1. It stays the caller's. */
int connector_start(struct connector_call *call, struct connector_request *request, int socket,
                    const struct sb_environment *environment, struct sb_error *error);
void connector_cancel(struct connector_call *call);

/* For the daemon's exit. Those that relay TLS go on for as long as their connections do. */
void connectors_let_go(void);

#endif
