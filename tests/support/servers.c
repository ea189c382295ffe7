#include "tests/support/servers.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>

#include "tests/support/expect.h"
#include "tests/support/threads.h"

static void close_socket(void *fd)
{
    close((int)(intptr_t)fd);
}

/* With SO_REUSEADDR on both, a server may bind beside a socket that does not listen. */
static int bind_to(const struct server_address *address)
{
    SB_AUTO_CLOSE int fd = socket(address->sockaddr.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    return bind(fd, (const struct sockaddr *)&address->sockaddr, address->size) < 0
               ? -1
               : sb_take_fd(&fd);
}

struct server_address reserve_address(int family)
{
    struct server_address address = {.sockaddr.ss_family = (sa_family_t)family};
    if (family == AF_UNIX) {
        char *path = ((struct sockaddr_un *)&address.sockaddr)->sun_path;
        sprintf(path, "%s/server.socket", sandbox_root());
        address.size = sizeof(struct sockaddr_un);
        address.setting = format("connect=unix:%s", path);
        return address;
    }
    struct sockaddr_in *four = (struct sockaddr_in *)&address.sockaddr;
    struct sockaddr_in6 *six = (struct sockaddr_in6 *)&address.sockaddr;
    if (family == AF_INET)
        four->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else
        six->sin6_addr = in6addr_loopback;
    address.size = sizeof(*six);
    int fd = bind_to(&address);
    if (fd < 0)
        lacking("a loopback address of this family");
    at_test_end(close_socket, (void *)(intptr_t)fd);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address.sockaddr, &address.size), 0);
    address.port = ntohs(family == AF_INET ? four->sin_port : six->sin6_port);
    address.setting =
        format("connect=tcp://%s:%u", family == AF_INET ? "127.0.0.1" : "[::1]", address.port);
    return address;
}

pid_t start_redis(const struct server_address *address, const char *more)
{
    const char *path = sandbox_path("redis.conf");
    write_file(path, format("bind 127.0.0.1\nport %u\nsave \"\"\ndir %s\n%s\n", address->port,
                            sandbox_root(), more));
    struct program redis = START("redis-server", path);
    EVENTUALLY(strstr(read_file(redis.out_path), "Ready to accept") || has_exited(redis.pid));
    if (!has_exited(redis.pid))
        return redis.pid;
    struct result result = program_finish(redis);
    if (result.status == 127)
        lacking("redis-server");
    fail_msg("redis-server did not start: %s%s", result.out, result.err);
    return -1;
}

int listen_at(const struct server_address *address)
{
    int listener = bind_to(address);
    assert_int_equal(listen(listener, SOMAXCONN), 0);
    return listener;
}

int connect_to(const struct server_address *address)
{
    SB_AUTO_CLOSE int fd = socket(address->sockaddr.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct timeval deadline = {.tv_sec = DEADLINE_MS / 1000};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &deadline, sizeof(deadline));
    return connect(fd, (const struct sockaddr *)&address->sockaddr, address->size) < 0
               ? -1
               : sb_take_fd(&fd);
}

static bool listens(const struct server_address *address)
{
    SB_AUTO_CLOSE int fd = connect_to(address);
    return fd >= 0;
}

void start_memcached(const struct server_address *address, const char *auth_file)
{
    struct program server = START("memcached", "-l", "127.0.0.1", "-p", format("%u", address->port),
                                  "-u", "root", auth_file ? "-Y" : NULL, auth_file);
    EVENTUALLY(listens(address) || has_exited(server.pid));
    if (!has_exited(server.pid))
        return;
    struct result result = program_finish(server);
    if (result.status == 127)
        lacking("memcached");
    fail_msg("memcached did not start: %s%s", result.out, result.err);
}

char *password_file(const char *text)
{
    const char *path = sandbox_path("password");
    write_file(path, text);
    return format("password_file=%s", path);
}

static struct mock *own_mock; /* in the mock's process */

static void speak(int fd, const char *words)
{
    size_t length = strlen(words);
    size_t step = own_mock->dribbles ? 1 : length;
    for (size_t at = 0; at < length; at += step) {
        usleep((useconds_t)own_mock->delay_ms * 1000);
        send(fd, words + at, step, MSG_NOSIGNAL);
    }
}

static void *serve_connection(void *connection)
{
    int fd = (int)(intptr_t)connection;
    struct mock *mock = own_mock;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    speak(fd, mock->greeting);
    while (!mock->hangs_up) {
        char heard[sizeof(mock->heard)] = "";
        if (recv(fd, heard, sizeof(heard) - 1, 0) <= 0)
            break;
        memcpy(mock->heard, heard, sizeof(heard));
        mock->requests++;
        speak(fd, mock->echoes ? heard : mock->reply);
        static char flood[1 << 20];
        for (int sent = 0; sent < mock->flood_mib; sent++)
            send(fd, flood, sizeof(flood), MSG_NOSIGNAL);
    }
    mock->lingering++;
    while (mock->lingers)
        usleep(1000);
    mock->lingering--;
    usleep((useconds_t)mock->delay_ms * 1000);
    mock->live--; /* before the other end can know */
    close(fd);
    return NULL;
}

static _Noreturn void serve(int listener)
{
    for (int fd = 0; (fd = accept(listener, NULL, NULL)) >= 0;) {
        int live = ++own_mock->live;
        if (live > own_mock->most_live)
            own_mock->most_live = live;
        own_mock->accepted++;
        pthread_detach(thread_running(serve_connection, (void *)(intptr_t)fd));
    }
    _exit(1);
}

struct mock *start_mock(const struct server_address *address, const char *greeting,
                        const char *reply)
{
    struct mock *mock = shared_memory(sizeof(*mock));
    snprintf(mock->greeting, sizeof(mock->greeting), "%s", greeting);
    snprintf(mock->reply, sizeof(mock->reply), "%s", reply);
    SB_AUTO_CLOSE int listener = listen_at(address);
    pid_t pid = fork_child();
    if (pid == 0) {
        own_mock = mock;
        serve(listener);
    }
    mock->pid = pid;
    return mock;
}
