#include "tests/support/mock_command.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common/job_tree.h"

#define NAME "mock-command"
#define SOCKET_VARIABLE "MOCK_COMMAND_SOCKET"
/* Pending signals are taken lowest first, so this one overtakes none of the others. */
#define LAST_SIGNAL (SIGRTMIN + 1)

static int listener = -1;

static int open_socket(bool listening)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof(address.sun_path), "%s", getenv(SOCKET_VARIABLE));
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    int rc = listening ? bind(fd, (struct sockaddr *)&address, sizeof(address))
                       : connect(fd, (struct sockaddr *)&address, sizeof(address));
    return rc < 0 || (listening && listen(fd, SOMAXCONN) < 0) ? -1 : fd;
}

__attribute__((constructor)) static void be_a_mock_command_if_named_so(void)
{
    if (strncmp(program_invocation_short_name, NAME, strlen(NAME)) != 0)
        return;
    const int reported[] = {SIGHUP,  SIGINT,  SIGQUIT,  SIGUSR1,  SIGUSR2,    SIGPIPE,
                            SIGALRM, SIGTERM, SIGWINCH, SIGRTMIN, LAST_SIGNAL};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < SB_LENGTH(reported); i++)
        sigaddset(&set, reported[i]);
    sigprocmask(SIG_BLOCK, &set, NULL);
    closefrom(0);

    struct pollfd ready[] = {{.fd = open_socket(false), .events = POLLIN},
                             {.fd = signalfd(-1, &set, 0), .events = POLLIN}};
    struct mock_command self = {.pid = getpid(), .parent = getppid()};
    const char *value = getenv("SLOTBAG_VALUE");
    snprintf(self.value, sizeof(self.value), "%s", value ? value : "");
    ssize_t sent = write(ready[0].fd, &self, sizeof(self));
    struct signalfd_siginfo info;
    while (sent > 0 && poll(ready, SB_LENGTH(ready), -1) > 0 && !ready[0].revents)
        if (read(ready[1].fd, &info, sizeof(info)) > 0)
            sent = write(ready[0].fd, &info, sizeof(info));
    int status = 0;
    _exit(read(ready[0].fd, &status, sizeof(status)) > 0 ? status : EXIT_FAILURE);
}

static void close_descriptor(void *fd)
{
    close((int)(intptr_t)fd);
}

static void restore_path(void *path)
{
    setenv("PATH", path, true);
}

int mock_command_enter(void **state)
{
    if (sandbox_enter(state) < 0)
        return -1;
    char *path = format("%s", getenv("PATH"));
    at_test_end(restore_path, path);
    setenv("PATH", format("%s:%s:%s", sandbox_root(), built("bin"), path), true);
    setenv(SOCKET_VARIABLE, sandbox_path("mock-commands"), true);
    listener = open_socket(true);
    at_test_end(close_descriptor, (void *)(intptr_t)listener);
    SB_AUTO_FREE char *self = realpath("/proc/self/exe", NULL);
    return listener < 0 || !self ? -1 : symlink(self, format("%s/" NAME, sandbox_root()));
}

static void await_input(int fd, const char *what)
{
    if (!becomes_readable(fd))
        fail_msg("no %s came", what);
}

bool mock_command_has_started(void)
{
    return poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, 0) > 0;
}

struct mock_command mock_command_await(void)
{
    await_input(listener, NAME);
    int channel = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    at_test_end(close_descriptor, (void *)(intptr_t)channel);
    struct mock_command command;
    await_input(channel, "greeting");
    assert_int_equal(read(channel, &command, sizeof(command)), sizeof(command));
    command.channel = channel;
    return command;
}

void mock_command_exit(struct mock_command command, int status)
{
    assert_int_equal(write(command.channel, &status, sizeof(status)), sizeof(status));
    EVENTUALLY(has_exited(command.pid));
}

int mock_command_expect(struct mock_command command, int signal)
{
    struct signalfd_siginfo info;
    await_input(command.channel, strsignal(signal));
    assert_int_equal(read(command.channel, &info, sizeof(info)), sizeof(info));
    assert_int_equal(info.ssi_signo, signal);
    return info.ssi_int;
}

void mock_command_expect_no_more(struct mock_command command, pid_t run)
{
    assert_int_equal(kill(run, LAST_SIGNAL), 0);
    mock_command_expect(command, LAST_SIGNAL);
}

static bool command_line_has(pid_t pid, const char *words)
{
    char line[1024] = "";
    SB_AUTO_CLOSE int fd = open(format("/proc/%d/cmdline", pid), O_RDONLY | O_CLOEXEC);
    for (ssize_t at = fd < 0 ? 0 : read(fd, line, sizeof(line) - 1); at-- > 0;)
        if (!line[at])
            line[at] = ' ';
    return strstr(line, words);
}

size_t signal_descendants_matching(const char *words, int signal)
{
    struct sb_descendant found[64];
    size_t matches = 0;
    for (size_t i = 0, count = sb_job_tree_list(&(struct sb_job_tree){0}, found, SB_LENGTH(found));
         i < count; i++)
        if (command_line_has(found[i].pid, words))
            found[matches++] = found[i];
    /* Parents last: how long `run` waits for a slow sender is a matter of timing. */
    for (size_t i = matches; i-- > 0;)
        kill(found[i].pid, signal);
    return matches;
}
