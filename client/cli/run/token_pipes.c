#include "client/cli/run/token_pipes.h"

#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/param.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <time.h>

#include "client/cli/run/descriptors.h"
#include "client/cli/run/variable.h"
#include "common/values.h"

#define RETURNED_SUFFIX ".returned"
#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789/._-"
#define MAX_DIRECTORY 160
#define UNUSED_SECONDS 10 /* for whoever has just made a FIFO to open it */

struct path {
    char text[sizeof(struct token_pipes) + sizeof(RETURNED_SUFFIX)];
};

static struct path returned_path(const struct token_pipes *pipes)
{
    struct path path;
    snprintf(path.text, sizeof(path.text), "%s" RETURNED_SUFFIX, pipes->path);
    return path;
}

void token_pipes_name(struct token_pipes *pipes)
{
    /* The tools do not agree on how MAKEFLAGS quotes other characters. */
    const char *directory = getenv("TMPDIR");
    if (!directory || *directory != '/' || strlen(directory) > MAX_DIRECTORY ||
        directory[strspn(directory, PLAIN_CHARACTERS)] || access(directory, W_OK) < 0)
        directory = "/tmp";
    unsigned long long unique = 0;
    if (getrandom(&unique, sizeof(unique), GRND_INSECURE) < 0)
        unique = (unsigned)getpid();
    snprintf(pipes->path, sizeof(pipes->path), "%s/slotbag-jobserver-%u-%016llx", directory,
             geteuid(), unique);
}

/* Those of this user's builds that were killed with their keeper and their `run`. */
static void remove_unused(const struct token_pipes *pipes)
{
    struct path pattern;
    int shared = (int)(strrchr(pipes->path, '-') - pipes->path);
    snprintf(pattern.text, sizeof(pattern.text), "%.*s-*", shared, pipes->path);
    glob_t found = {0};
    glob(pattern.text, GLOB_NOSORT, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        const char *path = found.gl_pathv[i];
        struct stat status;
        if (lstat(path, &status) < 0 || !S_ISFIFO(status.st_mode) || status.st_uid != geteuid() ||
            status.st_mtime > time(NULL) - UNUSED_SECONDS)
            continue;
        SB_AUTO_CLOSE int fifo = open(path, O_WRONLY | O_NONBLOCK | O_NOFOLLOW | O_CLOEXEC);
        if (fifo < 0 && errno == ENXIO) /* it has no reader */
            unlink(path);
    }
    globfree(&found);
}

/* For both reading and writing, so that nobody ever meets its end or SIGPIPE. */
static int open_fifo(const char *path, int flags)
{
    return open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC | flags);
}

bool token_pipes_open(struct token_pipes *pipes)
{
    return (pipes->offered = open_fifo(pipes->path, O_NONBLOCK)) >= 0 &&
           (pipes->returned = open_fifo(returned_path(pipes).text, O_NONBLOCK)) >= 0;
}

static bool make_fifo(const char *path)
{
    return mkfifo(path, 0600) == 0 && chmod(path, 0600) == 0; /* whatever the umask */
}

bool token_pipes_make(struct token_pipes *pipes)
{
    remove_unused(pipes);
    return make_fifo(pipes->path) && make_fifo(returned_path(pipes).text) &&
           token_pipes_open(pipes);
}

void token_pipes_remove(const struct token_pipes *pipes)
{
    unlink(pipes->path);
    unlink(returned_path(pipes).text);
}

/* Opens both anew, since tools change whether their descriptors block. */
static bool describe_new_descriptors(const struct token_pipes *pipes, unsigned slots, char *flags,
                                     size_t size)
{
    SB_AUTO_CLOSE int offered = open_fifo(pipes->path, 0);
    SB_AUTO_CLOSE int returned = open_fifo(returned_path(pipes).text, 0);
    if (offered < 0 || returned < 0)
        return false;
    int reading = keep_across_exec(offered);
    int writing = keep_across_exec(returned);
    snprintf(flags, size, "-j%u --jobserver-auth=%d,%d", slots, reading, writing);
    return reading >= 0 && writing >= 0;
}

/*
 * Make 4.3 stops at "fifo:", and ninja takes nothing else. So make is given descriptors, and a
 * variable whose value has the FIFO after an escaped space. Make passes that on to its recipes.
 * Ninja splits at every space, and like make obeys the last option that it finds, which also
 * overrides any -j or jobserver that MAKEFLAGS had.
 */
static bool set_makeflags(const struct token_pipes *pipes, const char *flags)
{
    const char *old = getenv("MAKEFLAGS");
    old = old ? old : "";
    const char *variables = strncmp(old, "-- ", 3) ? strstr(old, " -- ") : old;
    variables = variables ? variables : old + strlen(old);
    SB_AUTO_FREE char *value = NULL;
    return asprintf(&value, "%.*s %s %s SLOTBAG_FIFO=for-ninja\\ --jobserver-auth=fifo:%s",
                    (int)(variables - old), old, flags, variables, pipes->path) >= 0 &&
           setenv("MAKEFLAGS", value, true) == 0;
}

/* Each pool has its own, since builds of several pools may lie within one another. */
static struct variable_name path_variable(const char *pool)
{
    return pool_variable("JOBSERVER", sb_value_hash(pool));
}

/*
 * Cargo would prefer the FIFO, and pass it to a build script's make 4.3. It gets descriptors of its
 * own, since make closes those in MAKEFLAGS for most recipes.
 */
bool token_pipes_export(const struct token_pipes *pipes, const char *pool, unsigned slots)
{
    char flags[64];
    return describe_new_descriptors(pipes, slots, flags, sizeof(flags)) &&
           set_makeflags(pipes, flags) &&
           describe_new_descriptors(pipes, slots, flags, sizeof(flags)) &&
           setenv("CARGO_MAKEFLAGS", flags, true) == 0 &&
           setenv(path_variable(pool).text, pipes->path, true) == 0;
}

bool token_pipes_inherit(struct token_pipes *pipes, const char *pool)
{
    const char *path = getenv(path_variable(pool).text);
    struct stat status;
    if (!path || strlen(path) >= sizeof(pipes->path) || lstat(path, &status) < 0 ||
        !S_ISFIFO(status.st_mode))
        return false;
    snprintf(pipes->path, sizeof(pipes->path), "%s", path);
    return true;
}

size_t tokens_count(int fifo)
{
    int count = 0;
    ioctl(fifo, FIONREAD, &count);
    return (size_t)count;
}

size_t tokens_read(int fifo, size_t most)
{
    char tokens[MAX_TOKENS];
    ssize_t count = most ? read(fifo, tokens, MIN(most, sizeof(tokens))) : 0;
    return count > 0 ? (size_t)count : 0;
}

void tokens_write(int fifo, size_t count)
{
    char tokens[MAX_TOKENS];
    count = MIN(count, sizeof(tokens));
    memset(tokens, '+', count);
    /* It fails only if the build has filled the FIFO with tokens of its own making. */
    if (count && write(fifo, tokens, count) < 0)
        return;
}
