/* A server for the connection pool "p", and talking to it through a lease. */
#ifndef TEST_CONNECTIONS_H
#define TEST_CONNECTIONS_H

#include "tests/support/child.h"
#include "tests/support/servers.h"

#define PATIENT "connect_timeout=1m" /* so that a starved server is not taken for a dead one */

/* Where the latest server listens. */
extern struct server_address pool_server;

struct mock *mock_server(const char *greeting, const char *reply);
struct mock *echo_server(void);
bool await_poll_event(int fd, short event);
bool send_text(int fd, const char *words);
bool echoes(int fd);
int newest_fd(const struct child_state *state);
int step_echo(struct child_state *state, long unused);

/* A new child that has a copy of each connection, and holds none. */
struct child member_with_copies(size_t slots);

#endif
