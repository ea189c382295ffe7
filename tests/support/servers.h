/* Servers for connection pools to dial. Each listens only at an address that the test has reserved.
 */
#ifndef TEST_SERVERS_H
#define TEST_SERVERS_H

#include <sys/socket.h>

#include "tests/support/process.h"

/* The port stays the test's, and refuses connections, for as long as no server listens on it. */
struct server_address {
    struct sockaddr_storage sockaddr;
    socklen_t size;
    unsigned port;
    const char *setting; /* connect=... */
};

/* On loopback, or in the sandbox for AF_UNIX. */
struct server_address reserve_address(int family);

/* `more` is lines for its configuration file. Returns once it listens. */
pid_t start_redis(const struct server_address *address, const char *more);

/* `auth_file` may be NULL. Returns once it listens. */
void start_memcached(const struct server_address *address, const char *auth_file);

/* For a server of the test's own. */
int listen_at(const struct server_address *address);

/* A blocking socket of the test's own; or -1. */
int connect_to(const struct server_address *address);

/* The setting for a file in the sandbox that has this text. */
char *password_file(const char *text);

/* A server that does as the test says, at any time, and counts. */
struct mock {
    char greeting[64]; /* sent unasked */
    char reply[64];    /* to whatever it reads; "" is silence */
    _Atomic bool echoes;
    _Atomic bool dribbles; /* a byte at a time */
    _Atomic bool hangs_up; /* at once */
    _Atomic int delay_ms;  /* before it speaks, and before it closes its end */
    _Atomic bool lingers;  /* it closes no connection for as long as this is set */
    _Atomic int flood_mib; /* sent after each reply */

    char heard[256]; /* last */
    _Atomic int requests;
    _Atomic int accepted;
    _Atomic int live;
    _Atomic int lingering;
    _Atomic int most_live;
    pid_t pid;
};

struct mock *start_mock(const struct server_address *address, const char *greeting,
                        const char *reply);

#endif
