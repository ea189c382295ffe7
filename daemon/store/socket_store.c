#include "daemon/store/socket_store.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/cleanup.h"
#include "common/spawn.h"
#include "daemon/os/array.h"
#include "daemon/os/connector_message.h"
#include "daemon/os/log.h"
#include "daemon/store/record.h"
#include "daemon/store/socket_store_process.h"

#define SOCKET_TYPE (SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK)

struct inherited_socket {
    uint64_t inode;
    int fd; /* -1 once it is taken */
};

static struct inherited_socket *inherited;
static uint32_t inherited_count;
static uint32_t inherited_room;

static int channel = -1;

/* The directory's own path may be too long for a socket. */
static struct sockaddr_un store_address(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "/proc/self/fd/%d/" SOCKET_STORE_FILE,
             store.directory);
    return address;
}

static void close_untaken(struct timer *timer)
{
    (void)timer;
    while (inherited_count)
        sb_close(&inherited[--inherited_count].fd);
    free(inherited);
    inherited = NULL;
    inherited_room = 0;
}

/* The earlier daemon's store exits when it has sent them, or else when its name has gone. */
static void inherit_once(void)
{
    static struct timer clean_up;
    if (clean_up.on_time)
        return;
    clean_up.on_time = close_untaken;
    timer_start(&clean_up, 0);
    struct sockaddr_un address = store_address();
    SB_AUTO_CLOSE int earlier = socket(AF_UNIX, SOCKET_TYPE, 0);
    if (earlier < 0 || connect(earlier, (struct sockaddr *)&address, sizeof(address)) < 0)
        return;
    int fds[CONNECTOR_FDS];
    while (await_event(earlier, POLLIN, SOCKET_STORE_WAIT_MS) &&
           connector_receive(earlier, &(char){0}, 1, fds)) {
        struct stat status;
        if (fstat(fds[0], &status) == 0 &&
            ARRAY_GROW(inherited, inherited_room, inherited_count + 1))
            inherited[inherited_count++] = (struct inherited_socket){status.st_ino, fds[0]};
        else
            sb_close(&fds[0]);
    }
    unlinkat(store.directory, SOCKET_STORE_FILE, 0);
}

int socket_store_take(uint64_t inode)
{
    inherit_once();
    for (uint32_t at = 0; at < inherited_count; at++)
        if (inherited[at].inode == inode)
            return sb_take_fd(&inherited[at].fd);
    return -1;
}

/* Of our environment, which may have a starter's secrets, it gets only what the loader needs. */
static int spawn(int its_end, int listener)
{
    char *environment[] = {NULL, NULL};
    for (char **variable = environ; variable && *variable; variable++)
        if (!strncmp(*variable, "LD_LIBRARY_PATH=", strlen("LD_LIBRARY_PATH=")))
            environment[0] = *variable;
    posix_spawnattr_t attributes;
    sb_init_spawn_attributes(&attributes);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    pid_t pid = 0;
    int cause = posix_spawn_file_actions_addfchdir_np(&actions, store.pools) ||
                        posix_spawn_file_actions_adddup2(&actions, its_end, STDIN_FILENO) ||
                        posix_spawn_file_actions_adddup2(&actions, listener, STDOUT_FILENO) ||
                        posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null",
                                                         O_WRONLY, 0) ||
                        posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 1)
                    ? ENOMEM
                    : posix_spawn(&pid, "/proc/self/exe", &actions, &attributes,
                                  (char *[]){SOCKET_STORE_PROGRAM, NULL}, environment);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    int status = 0;
    if (!cause && waitpid(pid, &status, 0) == pid && status != 0)
        cause = ECHILD;
    errno = cause;
    return -cause;
}

/* Only our own user may connect, since whoever does is given every connection. */
static bool start(void)
{
    inherit_once();
    sb_close(&channel);
    int ends[2];
    if (socketpair(AF_UNIX, SOCKET_TYPE, 0, ends) < 0)
        return false;
    SB_AUTO_CLOSE int our_end = ends[0];
    SB_AUTO_CLOSE int its_end = ends[1];
    SB_AUTO_CLOSE int listener = socket(AF_UNIX, SOCKET_TYPE, 0);
    struct sockaddr_un address = store_address();
    unlinkat(store.directory, SOCKET_STORE_FILE, 0);
    if (listener < 0 || fchmod(listener, 0600) < 0 ||
        bind(listener, (struct sockaddr *)&address, sizeof(address)) < 0 ||
        listen(listener, 1) < 0 || spawn(its_end, listener) < 0)
        return false;
    channel = sb_take_fd(&our_end);
    return true;
}

/* A store that has been stopped holds the daemon up only once. */
static bool tell(const char *pool_name, uint32_t index, int socket)
{
    static bool is_behind;
    struct socket_store_message message = {.index = index};
    snprintf(message.member_table.text, sizeof(message.member_table.text), "%s" MEMBER_TABLE_SUFFIX,
             pool_name);
    const int fds[CONNECTOR_FDS] = {socket, -1};
    bool sent =
        connector_send(channel, &message, sizeof(message), fds) ||
        (errno == EAGAIN && !is_behind && await_event(channel, POLLOUT, SOCKET_STORE_WAIT_MS) &&
         connector_send(channel, &message, sizeof(message), fds));
    is_behind = !sent && errno == EAGAIN;
    return sent;
}

void socket_store_add(const char *pool_name, uint32_t index, int socket)
{
    if (tell(pool_name, index, socket))
        return;
    bool has_gone = channel < 0 || errno == EPIPE || errno == ECONNRESET;
    if (!has_gone || !start() || !tell(pool_name, index, socket))
        log_seldom("pool %s: cannot give " SOCKET_STORE_PROGRAM " a connection for the next "
                   "daemon: %m",
                   pool_name);
}

void socket_store_remove(const char *pool_name, uint32_t index)
{
    if (channel >= 0)
        tell(pool_name, index, -1);
}
