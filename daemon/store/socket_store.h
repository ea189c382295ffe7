/*
 * A process that has a copy of each connection, outlives the daemon, and gives them to the next.
 * Only through a copy can that daemon end a connection which idle members have open, and it may
 * seldom take one from a member. All of this is a best effort: without it, a slot waits for them.
 */
#ifndef SB_STORE_SOCKET_STORE_H
#define SB_STORE_SOCKET_STORE_H

#include <stdint.h>

/* The process is started when it is first needed. The socket stays the caller's. */
void socket_store_add(const char *pool_name, uint32_t index, int socket);
void socket_store_remove(const char *pool_name, uint32_t index);

/* Gives an earlier daemon's socket, or -1. Those not taken before the loop next runs are closed. */
int socket_store_take(uint64_t inode);

#endif
