/* SPDX-License-Identifier: MIT */
#include "child.h"

#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* In a child: the pipe whose closing lets its parent go on. */
static int ready_fd = -1;

pid_t child_start(void (*body)(void *), void *argument)
{
    pid_t parent = getpid();
    int ready[2];
    char nothing;

    if (pipe2(ready, O_CLOEXEC) != 0)
        err(EXIT_FAILURE, "pipe");
    fflush(stdout);

    pid_t child = fork();
    if (child < 0)
        err(EXIT_FAILURE, "fork");
    if (child == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)
            _exit(EXIT_FAILURE);
        close(ready[0]);
        ready_fd = ready[1];
        body(argument);
        _exit(EXIT_SUCCESS);
    }
    close(ready[1]);
    if (read(ready[0], &nothing, sizeof(nothing)) != 0)
        err(EXIT_FAILURE, "waiting for process %d to start", child);
    close(ready[0]);
    return child;
}

void child_ready(void)
{
    close(ready_fd);
}

static int reap(pid_t child)
{
    int status;

    if (waitpid(child, &status, 0) != child)
        err(EXIT_FAILURE, "waiting for process %d", child);
    return status;
}

void child_finish(pid_t child)
{
    int status = reap(child);

    if (WIFSIGNALED(status))
        errx(EXIT_FAILURE, "process %d: %s", child, strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) != 0)
        errx(EXIT_FAILURE, "process %d exited with %d", child, WEXITSTATUS(status));
}

void child_kill(pid_t child)
{
    kill(child, SIGKILL);
    reap(child);
}

struct launch {
    const char *const *argv;
    int socket;
};

static void launch_command(void *argument)
{
    const struct launch *launch = argument;

    if (dup2(launch->socket, STDIN_FILENO) >= 0 && dup2(launch->socket, STDOUT_FILENO) >= 0)
        execvp(launch->argv[0], (char *const *)launch->argv);
    err(EXIT_FAILURE, "%s", launch->argv[0]);
}

struct command command_start(const char *const argv[])
{
    int ends[2];

    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        err(EXIT_FAILURE, "socketpair");

    struct command command = {
        .pid = child_start(launch_command, &(struct launch){argv, ends[1]}),
        .output = fdopen(ends[0], "r"),
    };
    if (!command.output)
        err(EXIT_FAILURE, "fdopen");
    close(ends[1]);
    return command;
}

void command_finish(struct command *command)
{
    child_finish(command->pid);
    fclose(command->output);
}

void command_kill(struct command *command)
{
    child_kill(command->pid);
    fclose(command->output);
}

struct cleanup {
    void (*clean)(void *);
    void *argument;
};

static void await_cleanup(void *argument)
{
    const struct cleanup *cleanup = argument;
    sigset_t termination;
    int received;

    sigemptyset(&termination);
    sigaddset(&termination, SIGTERM);
    sigprocmask(SIG_BLOCK, &termination, NULL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    setsid(); /* out of Ctrl-C's reach */
    child_ready();
    sigwait(&termination, &received);
    cleanup->clean(cleanup->argument);
}

pid_t cleanup_start(void (*clean)(void *), void *argument)
{
    return child_start(await_cleanup, &(struct cleanup){clean, argument});
}

void cleanup_finish(pid_t cleanup_pid)
{
    kill(cleanup_pid, SIGTERM);
    child_finish(cleanup_pid);
}
