/*
 * A member's copies of a pool's connections. Each is fetched from the daemon once, checked at
 * every borrow, and dropped when the daemon has ended it.
 */
#ifndef SB_LIB_CONNECTIONS_H
#define SB_LIB_CONNECTIONS_H

#include "client/lib/handle.h"

struct sb_connection {
    int fd;
    uint32_t serial;
    bool same_holder;
};

/* What a member knows of the server's state on a connection. Only the holder uses it. */
struct sb_session {
    bool is_ours;        /* no other member has had it since it was new, or since we reset it */
    bool is_out_of_step; /* a reply of ours is still to come, so nobody else may have it */
    struct sb_postgres_reset *reset; /* on the heap, or NULL */
};

/* The connection of a slot just claimed; -EAGAIN if it is unfit to lend. */
int sb_connection_take(struct slotbag *pool, struct sb_grant grant, int timeout_ms,
                       struct sb_connection *connection);

/* The lease is the calling thread's own, so its copy may go if that thread vanishes. */
void sb_connection_bind(struct sb_handle *handle, uint32_t index, uint64_t granted);

/* Its lease has ended, so the number may be used again. `cut` says that the connection will be. */
void sb_connection_put(struct slotbag *pool, uint32_t index, uint64_t granted, bool cut);

/* The same for a grant that the program never saw. */
void sb_connection_put_back(struct slotbag *pool, struct sb_grant grant);

/* Fails unless the lease is held, and is of a connection. The session lasts until it is put. */
int sb_connection_session(struct slotbag *pool, const struct slotbag_lease *lease,
                          struct sb_session **session);

/*
 * For a borrower that finds no slot. A slot may be out of use because
 * an earlier daemon's connection lives on in this member's copy.
 */
void sb_connections_drop_ended(struct slotbag *pool);

/* Ends every connection of which this member has a copy, whoever holds it. */
void sb_connections_cut(struct sb_handle *handle);

/* Closes every copy. In a forked child, only those that it has not closed itself. */
void sb_connections_drop(struct sb_handle *handle);

#endif
