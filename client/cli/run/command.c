#include "client/cli/run/command.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "client/cli/cli.h"

#define DEFAULT_PATH "/bin:/usr/bin" /* as in execvp() */

static bool is_runnable(const char *file, const struct stat *status)
{
    return S_ISREG(status->st_mode) && faccessat(AT_FDCWD, file, X_OK, AT_EACCESS) == 0;
}

int command_find(const char *name)
{
    struct stat status;
    if (!*name || strchr(name, '/'))
        return stat(name, &status) < 0 ? errno : is_runnable(name, &status) ? 0 : EACCES;
    const char *path = getenv("PATH");
    path = path ? path : DEFAULT_PATH;
    int cause = ENOENT;
    do {
        int length = (int)strcspn(path, ":");
        char file[PATH_MAX];
        snprintf(file, sizeof(file), "%.*s%s%s", length, path, length ? "/" : "", name);
        if (stat(file, &status) == 0)
            cause = is_runnable(file, &status) ? 0 : EACCES;
        path += length;
    } while (cause && *path++);
    return cause;
}

int command_explain(const char *name, int cause)
{
    /* execvp() says EACCES of a mistyped name too, if a directory on the PATH is closed to us. */
    if (cause == EACCES && command_find(name) == ENOENT)
        cause = ENOENT;
    cli_say("cannot run '%s': %s", name, strerror(cause));
    return cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
