/*
 * A member's copies of a pool's connections. Each is fetched from the daemon once, checked at
 * every borrow, and dropped when the daemon has ended it.
 */
#ifndef SB_LIB_CONNECTIONS_H
#define SB_LIB_CONNECTIONS_H

#include "client/lib/handle.h"

/* The descriptor of a slot just claimed; -EAGAIN if the connection is unfit to lend. */
int sb_connection_take(struct slotbag *pool, struct sb_grant grant, int timeout_ms);

/* The lease is the calling thread's own, so its copy may go if that thread vanishes. */
void sb_connection_bind(struct sb_handle *handle, uint32_t index, uint64_t granted);

/* Its lease has ended, so the number may be used again. `cut` says that the connection will be. */
void sb_connection_put(struct slotbag *pool, uint32_t index, uint64_t granted, bool cut);

/*
 * For a borrower that finds no slot, with cancellation disabled. A slot may be out of use because
 * an earlier daemon's connection lives on in this member's copy.
 */
void sb_connections_drop_ended(struct slotbag *pool);

/* Closes every copy. In a forked child, only those that it has not closed itself. */
void sb_connections_drop(struct sb_handle *handle);

#endif
