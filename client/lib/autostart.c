#include "client/lib/autostart.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/clock.h"
#include "common/retry.h"
#include "common/spawn.h"
#include "common/strerror.h"

#define DAEMON "slotbagd"

static const char anchor_in_this_object = 0;

bool sb_may_start_daemon(const struct sb_run_dir *run_dir)
{
    char marker[PATH_MAX];
    struct stat status;
    if (run_dir->kind == SB_SYSTEM_RUN_DIR)
        return false;
    if (stat(run_dir->path, &status) < 0)
        return true;
    snprintf(marker, sizeof(marker), "%s/" SB_SUPERVISED_FILE, run_dir->path);
    if (access(marker, F_OK) == 0)
        return false;
    /* Whoever ran the last daemon here owns its records. In a new directory, anyone may start. */
    snprintf(marker, sizeof(marker), "%s/" SB_POOLS_DIR, run_dir->path);
    return stat(marker, &status) < 0 || status.st_uid == geteuid();
}

/* Only a daemon with the same owner counts: the file may sit where others can write. */
static bool find_beside(const char *file, char program[PATH_MAX])
{
    static const char *const ways[] = {"", "../bin/", "bin/" /* in the Python package */};
    char real[PATH_MAX];
    struct stat own;
    struct stat found;
    if (!realpath(file, real) || stat(real, &own) < 0)
        return false;
    int length = (int)(strrchr(real, '/') - real);
    for (size_t i = 0; i < SB_LENGTH(ways); i++)
        if (snprintf(program, PATH_MAX, "%.*s/%s" DAEMON, length, real, ways[i]) < PATH_MAX &&
            lstat(program, &found) == 0 && found.st_uid == own.st_uid)
            return true;
    return false;
}

/* The daemon that was installed with this code comes before any other on the PATH. */
static const char *find_daemon(char program[PATH_MAX])
{
    const char *chosen = secure_getenv("SLOTBAGD");
    if (chosen && *chosen)
        return chosen;
    Dl_info object;
    if (dladdr(&anchor_in_this_object, &object) && strchr(object.dli_fname, '/') &&
        find_beside(object.dli_fname, program))
        return program;
    if (find_beside("/proc/self/exe", program))
        return program;
    bool trust_path = secure_getenv("PATH") != NULL;
    return !trust_path || access(SB_BINDIR "/" DAEMON, X_OK) == 0 ? SB_BINDIR "/" DAEMON : DAEMON;
}

/* The daemon wipes the rest itself, but by then a preloaded library is in it for good. */
static char **variables_for_daemon(void)
{
    bool may_pass = environ && getuid() == geteuid() && getgid() == getegid();
    size_t count = 0;
    while (may_pass && environ[count])
        count++;
    char **variables = calloc(count + 1, sizeof(*variables));
    for (size_t i = 0, kept = 0; variables && i < count; i++)
        if (strncmp(environ[i], "LD_PRELOAD=", strlen("LD_PRELOAD=")) != 0)
            variables[kept++] = environ[i];
    return variables;
}

static int spawn(const struct sb_run_dir *run_dir, const char *program, int report, pid_t *pid)
{
    char *arguments[] = {DAEMON, "--on-demand",
                         run_dir->kind == SB_USER_RUN_DIR ? "--user" : "--dir",
                         run_dir->kind == SB_USER_RUN_DIR ? NULL : (char *)run_dir->path, NULL};
    SB_AUTO_FREE char **variables = variables_for_daemon();
    if (!variables)
        return -ENOMEM;
    posix_spawnattr_t attributes;
    sb_init_spawn_attributes(&attributes);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    int rc = posix_spawn_file_actions_adddup2(&actions, report, STDERR_FILENO);
    if (rc == 0)
        rc = posix_spawnp(pid, program, &actions, &attributes, arguments, variables);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    return -rc;
}

int sb_start_daemon(const struct sb_run_dir *run_dir, int wait_ms, struct sb_error *error)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return sb_fail_errno(error, "cannot start " DAEMON);
    SB_AUTO_CLOSE int listening = ends[0];
    char buffer[PATH_MAX];
    const char *program = find_daemon(buffer);
    pid_t pid = 0;
    int rc = spawn(run_dir, program, ends[1], &pid);
    close(ends[1]);
    if (rc < 0)
        return sb_fail(error, -ECONNREFUSED,
                       "cannot start the daemon, %s: %s; install it, or set SLOTBAGD to its path",
                       program, strerrordesc_np(-rc));
    /* It forks and exits at once, so the daemon is no child of ours. */
    TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));

    /* It writes a newline when it is ready or another daemon has won; otherwise, why not. */
    struct pollfd report = {.fd = listening, .events = POLLIN};
    char said[sizeof(error->text)] = "";
    int64_t deadline_ns = sb_now_ns() + wait_ms * SB_MS;
    if (TEMP_FAILURE_RETRY(poll(&report, 1, sb_ms_until(deadline_ns))) <= 0 ||
        read(listening, said, sizeof(said) - 1) <= 0)
        return 0;
    said[strcspn(said, "\n")] = '\0';
    return *said ? sb_fail(error, -ECONNREFUSED, "%s", said) : 0;
}
