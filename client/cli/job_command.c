/* The process that becomes the command. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/cli.h"
#include "client/cli/job.h"
#include "shm/cleanup.h"

#define LOCK_DESCRIPTOR_FROM 100 /* clear of those that shell scripts name */

/* The leases' values or indexes, with commas between. */
static char *listed(const struct job *job, bool values)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    for (size_t i = 0; out && i < job->lease_count; i++) {
        fputs(i ? "," : "", out);
        if (values)
            fputs(job->leases[i].value, out);
        else
            fprintf(out, "%u", job->leases[i].index);
    }
    if (!out || fclose(out) != 0)
        cli_die("out of memory");
    return text;
}

static void set_variables(const struct job *job, const char *own_variable)
{
    bool has_values = job->leases[0].value;
    SB_AUTO_FREE char *indexes = listed(job, false);
    SB_AUTO_FREE char *values = listed(job, has_values);
    if (setenv("SLOTBAG_INDEX", indexes, true) < 0 || setenv("SLOTBAG_VALUE", values, true) < 0 ||
        (*own_variable && setenv(own_variable, values, true) < 0))
        cli_die("cannot set the command's environment: %m");
}

/* execvp() says EACCES of a mistyped name too, if a directory on the PATH is closed to us. */
static bool is_nowhere_on_path(const char *name)
{
    const char *path = getenv("PATH");
    if (!path || strchr(name, '/'))
        return false;
    do {
        int length = (int)strcspn(path, ":");
        char file[PATH_MAX];
        snprintf(file, sizeof(file), "%.*s%s%s", length, path, length ? "/" : "", name);
        if (access(file, F_OK) == 0)
            return false;
        path += length;
    } while (*path++);
    return true;
}

/* A job that has waited its turn waits for an absent daemon too, unless its time is limited. */
static void attach(const struct job *job, int channel, struct sb_answer *answer)
{
    const struct sb_handle *handle = sb_handle_of(job->pool);
    struct sb_call call = {.place = handle->place, .request = handle->join};
    call.request.op = SB_OP_ATTACH;
    call.request.member = job->member;
    call.request.incarnation = job->incarnation;
    struct sb_error error;
    struct pollfd wrapper_gone = {.fd = channel, .events = POLLRDHUP};
    int rc = 0;
    do
        rc = sb_call(&call, answer, &error);
    while (rc == -ETIMEDOUT && job->timeout_ms < 0 && poll(&wrapper_gone, 1, 0) == 0);
    if (rc == -ETIMEDOUT)
        cli_fail_with(job->gave_up);
    if (rc < 0)
        cli_die("%s", error.text);
}

void command_start(const struct job *job, int channel)
{
    const struct sb_handle *handle = sb_handle_of(job->pool);
    struct sb_answer answer;
    sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
    attach(job, channel, &answer);
    set_variables(job, answer.reply.admission.env);
    if (fcntl(handle->lock_fd, F_DUPFD, LOCK_DESCRIPTOR_FROM) < 0)
        fcntl(handle->lock_fd, F_DUPFD, STDERR_FILENO + 1);

    char go = 0;
    if (read(channel, &go, 1) != 1)
        _exit(EXIT_OWN_FAILURE); /* the wrapper was killed, so nobody wants this any more */
    sigaction(SIGCHLD, &job->on_child, NULL);
    execvp(job->command[0], job->command);
    int cause = errno;
    if (cause == EACCES && is_nowhere_on_path(job->command[0]))
        cause = ENOENT;
    cli_say("cannot run '%s': %s", job->command[0], strerror(cause));
    _exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}
