/* One run of a pool's slotbag-cluster, and the socket to it (cluster_message.h). */
#ifndef SB_OS_CLUSTER_LINK_H
#define SB_OS_CLUSTER_LINK_H

#include "daemon/os/cluster_message.h"

struct cluster_link;

struct cluster_listener {
    /* It may close the link, which ends the message. False if the message makes no sense. */
    bool (*on_message)(void *context, struct cluster_message *message);
    /* The link has closed by itself. */
    void (*on_end)(void *context, const struct sb_error *why);
    void *context;
};

int cluster_link_open(const char *pool_name, struct cluster_listener listener,
                      struct cluster_link **link, struct sb_error *error);
/* A failure ends the link, but never before this returns. */
void cluster_link_send(struct cluster_link *link, enum cluster_message_type type,
                       const struct iovec *parts, size_t count);
/* The listener hears no more. The helper has a moment to finish its writes. */
void cluster_link_close(struct cluster_link *link);
/* By a signal, or a debugger. */
bool cluster_link_is_stopped(const struct cluster_link *link);

/* For the daemon's exit, once all are closed. */
void cluster_links_let_go(void);

#endif
