#include "tests/support/connections.h"

#include <poll.h>

#include "tests/support/expect.h"
#include "tests/support/servers.h"

struct server_address pool_server;

struct mock *mock_server(const char *greeting, const char *reply)
{
    pool_server = reserve_address(AF_INET);
    return start_mock(&pool_server, greeting, reply);
}

struct mock *echo_server(void)
{
    struct mock *mock = mock_server("", "");
    mock->echoes = true;
    return mock;
}

bool await_poll_event(int fd, short event)
{
    struct pollfd watched = {.fd = fd, .events = event};
    return poll(&watched, 1, DEADLINE_MS) == 1;
}

bool send_text(int fd, const char *words)
{
    return send(fd, words, strlen(words), MSG_NOSIGNAL) == (ssize_t)strlen(words);
}

bool echoes(int fd)
{
    char reply[8];
    return send_text(fd, "echo") && await_poll_event(fd, POLLIN) &&
           recv(fd, reply, sizeof(reply), 0) == 4 && !memcmp(reply, "echo", 4);
}

int newest_fd(const struct child_state *state)
{
    return state->leases[state->held - 1].fd;
}

int step_echo(struct child_state *state, long unused)
{
    (void)unused;
    return echoes(newest_fd(state)) ? 0 : -EPIPE;
}

struct child member_with_copies(size_t slots)
{
    struct child child = holder("p", slots);
    EXPECT_STEP(child, step_return_all, 0);
    return child;
}
