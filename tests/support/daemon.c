#include "tests/support/daemon.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/run_dir.h"

#define READY "is ready in"

static const char *log_path(void)
{
    return format("%s/bag/" SB_LOG_FILE, sandbox_root());
}

char *launch_log(void)
{
    return read_file(log_path());
}

int open_launch_log(void)
{
    mkdir(sandbox_path("bag"), 0711);
    return open(log_path(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

pid_t launch_daemon(void (*prepare)(void))
{
    const char *chosen = getenv("SLOTBAGD");
    const char *program = chosen ? chosen : built("bin/slotbagd");
    size_t before = count_of(launch_log(), READY);
    SB_AUTO_CLOSE int log = open_launch_log();
    if (fork_child() == 0) {
        dup2(log, STDERR_FILENO);
        closefrom(STDERR_FILENO + 1);
        if (prepare)
            prepare();
        execl(program, "slotbagd", getenv(SB_DIR_VARIABLE) ? NULL : "--system", NULL);
        _exit(127);
    }
    EVENTUALLY(count_of(launch_log(), READY) > before);
    /* From the kernel, since `prepare` may have forked into another PID namespace. */
    SB_AUTO_CLOSE int socket = dial_daemon();
    struct ucred daemon = {0};
    assert_int_equal(
        getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &daemon, &(socklen_t){sizeof(daemon)}), 0);
    return daemon.pid;
}

int dial_daemon(void)
{
    const char *named = getenv(SB_DIR_VARIABLE);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "%s/" SB_SOCKET_FILE,
             named ? named : SB_SYSTEM_DIR);
    SB_AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    struct timeval deadline = {.tv_sec = DEADLINE_MS / 1000};
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &deadline, sizeof(deadline));
    return connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0 ? -1 : sb_take_fd(&fd);
}

struct sb_control_request request_for(enum sb_op op, const char *name)
{
    struct sb_control_request request = {.protocol = SB_PROTOCOL, .op = (uint16_t)op};
    snprintf(request.name, sizeof(request.name), "%s", name);
    return request;
}

void restart_daemon(void)
{
    pid_t old = daemon_pid();
    kill_process(old);
    assert_int_not_equal(daemon_pid(), old);
}

void supervise_daemon(void)
{
    write_file(bag_path(SB_SUPERVISED_FILE), "");
}
