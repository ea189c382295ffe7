/*
 * What the daemon and a connector say to each other, over SOCK_SEQPACKET sockets. Requests go to
 * the connector's standard input. Each brings a socket of its own for the replies, of which the
 * last gives the outcome. What the connector writes to its standard error is text for the log.
 */
#ifndef SB_OS_CONNECTOR_MESSAGE_H
#define SB_OS_CONNECTOR_MESSAGE_H

#include <limits.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/un.h>

#include "common/error.h"
#include "common/limits.h"

/* A daemon may outlive an upgrade of the connector. Raise it with any change to this file. */
#define CONNECTOR_PROTOCOL 2u

/* An empty text is unset. All of one connector's requests have the same user and timeout. */
struct connector_request {
    uint32_t protocol;
    bool is_postgres;
    bool checks_issuer;
    bool checks_name;
    bool trusts_system_cas; /* even though there is a ca_file */
    int64_t timeout_ns;
    char target[8192]; /* libpq's connection string, or the host's name */
    char password[SB_MAX_POSTGRES_PASSWORD + 1];
    char key_password[SB_MAX_PASSWORD + 1];
    char user[256]; /* whom a connector that starts as root becomes */
    char ca_file[PATH_MAX];
    char cert_file[PATH_MAX];
    char key_file[PATH_MAX];
};

/* All that a cancel request needs. It is stored in the slot journal. */
struct backend_key {
    uint32_t pid;
    uint32_t secret_length; /* 0 if the server gave none */
    char secret[64];
    uint32_t has_other_hosts; /* in the connection string */
    uint32_t address_length;
    union {
        struct sockaddr any;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    } address;
};

/* What target_session_attrs asks of a server. */
enum server_role {
    ROLE_ANY,
    ROLE_READ_WRITE,
    ROLE_READ_ONLY,
    ROLE_PRIMARY,
    ROLE_STANDBY,
    ROLE_COUNT,
};

/* What a PostgreSQL server said at the login. */
struct postgres_session {
    struct backend_key key;
    uint32_t role;
    uint32_t parameters_length;
    char parameters[4096]; /* names and values in turn, each with its NUL */
};

enum connector_outcome {
    CONNECTOR_FAILED,
    CONNECTOR_CONNECTED,
    CONNECTOR_NEEDS_TIME, /* another reply follows within `needs_ns` */
};

#define CONNECTOR_FDS 2

enum {
    REQUEST_FD_REPLIES,
    REQUEST_FD_DIALLED, /* for TLS alone: the socket on which to begin it */
};

enum {
    CONNECTOR_FD_SERVER, /* with a failure too, if the server has yet to close it */
    CONNECTOR_FD_RELAY,  /* only with TLS: this is the one to lend */
};

struct connector_reply {
    uint32_t outcome;
    int64_t needs_ns;
    struct sb_error failure;
    struct postgres_session session;
};

/* Absent descriptors are -1. Neither call blocks, and both set errno. */
bool connector_send(int channel, const void *message, size_t size, const int fds[CONNECTOR_FDS]);
/* Fails with EPIPE at the end, and with EPROTO for a message of another size. */
bool connector_receive(int channel, void *message, size_t size, int fds[CONNECTOR_FDS]);

#endif
