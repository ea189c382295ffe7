/*
 * Asking PostgreSQL to cancel what one back end is running. The request has a connection of its
 * own, which never logs in and so counts against none of the server's limits. Like PQcancel(), it
 * is sent without TLS.
 */
#ifndef SB_OS_POSTGRES_CANCEL_H
#define SB_OS_POSTGRES_CANCEL_H

#include "daemon/os/connector_message.h"
#include "daemon/os/loop.h"

#define POSTGRES_CANCEL_CODE 80877102u

/* Start from zeroes, with on_done set. It is called when the server has acted, or cannot be told.
 */
struct postgres_cancel {
    void (*on_done)(struct postgres_cancel *cancel);

    bool timed_out; /* for on_done: the server neither acted nor refused */
    struct backend_key key;
    struct watcher socket;
    struct timer timeout;
};

void postgres_cancel_start(struct postgres_cancel *cancel, const struct backend_key *key,
                           int64_t timeout_ns);
void postgres_cancel_stop(struct postgres_cancel *cancel);

static inline bool postgres_cancel_is_running(const struct postgres_cancel *cancel)
{
    return cancel->timeout.pending;
}

#endif
