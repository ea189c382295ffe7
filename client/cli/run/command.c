#include "client/cli/run/command.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/cli.h"
#include "common/cleanup.h"
#include "common/job_mark.h"

#define ATTACH_MS 500
#define DESCRIPTORS_FROM 100 /* clear of those that shell scripts name */

/* The leases' values or indexes, with commas between. */
static char *join_with_commas(const struct job *job, bool values)
{
    char *text = NULL;
    size_t size = 0;
    FILE *out = or_die(open_memstream(&text, &size));
    for (size_t i = 0; i < job->lease_count; i++) {
        fputs(i ? "," : "", out);
        if (values)
            fputs(job->leases[i].value, out);
        else
            fprintf(out, "%u", job->leases[i].index);
    }
    return or_die(fclose(out) == 0 ? text : NULL);
}

static void set_variables(const struct job *job, const char *own_variable)
{
    bool has_values = sb_kind_traits((enum sb_kind)job->membership.kind)->has_values;
    SB_AUTO_FREE char *indexes = join_with_commas(job, false);
    SB_AUTO_FREE char *values = join_with_commas(job, has_values);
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

static void keep_across_exec(int fd)
{
    if (fd >= 0 && fcntl(fd, F_DUPFD, DESCRIPTORS_FROM) < 0)
        fcntl(fd, F_DUPFD, STDERR_FILENO + 1);
}

void command_start(const struct job *job)
{
    sb_job_mark_enter(job->tree.mark);
    sigprocmask(SIG_SETMASK, &job->signal_mask, NULL);
    /*
     * Tells the daemon which process to show, and learns the pool's variable as it is now. The
     * slots are safe without this, so the job does not wait long for it.
     */
    struct sb_call attach = job_call(job, SB_OP_ATTACH, ATTACH_MS);
    struct sb_answer answer;
    bool attached = sb_call(&attach, &answer, &(struct sb_error){""}) == 0;
    set_variables(job, attached ? answer.reply.membership.env : job->membership.env);
    keep_across_exec(job->lock_fd);
    if (job->leftovers != LEFTOVERS_IGNORE)
        keep_across_exec(job->guard_fd);

    char go = 0;
    if (read(job->start_pipe[0], &go, 1) != 1)
        _exit(EXIT_OWN_FAILURE); /* the wrapper has gone, so nobody wants this any more */
    sigaction(SIGCHLD, &job->on_child, NULL);
    execvp(job->command[0], job->command);
    int cause = errno;
    if (cause == EACCES && is_nowhere_on_path(job->command[0]))
        cause = ENOENT;
    cli_say("cannot run '%s': %s", job->command[0], strerror(cause));
    _exit(cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}
