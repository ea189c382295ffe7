/*
 * Closing a connection, and knowing when the server has closed it too. Until then the server
 * counts it against its limit. A daemon that has no descriptor of it asks the kernel by its id.
 */
#ifndef SB_OS_HALF_CLOSE_H
#define SB_OS_HALF_CLOSE_H

#include "daemon/os/sock_diag.h"

/* Stored in the slot journal. Good until the host restarts. */
struct connection_id {
    uint64_t namespace_cookie; /* 0 if the kernel cannot be asked about this connection */
    uint32_t inode;            /* of a Unix socket; 0 for TCP */
    uint32_t peer_inode;
    uint32_t cookie[2]; /* tells a TCP socket from a later one with the same ends */
    struct tcp_ends ends;
};

struct connection_id connection_id_of(int socket);

enum server_end {
    SERVER_END_OPEN,
    SERVER_END_CLOSED,
    SERVER_END_UNKNOWN,
};

enum server_end server_end_by_id(const struct connection_id *id);
enum server_end server_end_of(int socket);

/* Whether a TCP socket is waiting for the server to read. */
bool has_unsent_bytes(int socket);

/* Ends our half, and has the kernel notice a host that is silent for several such intervals. */
void half_close(int socket, int64_t probe_interval_ns);

/* Discards some of what has arrived. False once no more can arrive. */
bool drain(int socket);

#endif
