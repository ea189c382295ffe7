#include "tests/support/host.h"

#include <fcntl.h>
#include <glob.h>
#include <grp.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "shm/place.h"
#include "tests/support/launch.h"

/* The build may be in a home directory that other users cannot enter. */
#define PUBLIC_BUILD "/run/build"
#define MAX_ARGUMENTS 16

static struct {
    int mounts;
    int directory;
} outside;

static void return_outside(void *unused)
{
    (void)unused;
    if (setns(outside.mounts, CLONE_NEWNS) < 0 || fchdir(outside.directory) < 0)
        abort();
    close(outside.mounts);
    close(outside.directory);
}

void private_mounts(void)
{
    require_root();
    SB_AUTO_CLOSE int mounts = open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC);
    if (unshare(CLONE_NEWNS) < 0)
        lacking("mount namespaces");
    outside.mounts = sb_take_fd(&mounts);
    outside.directory = open(".", O_PATH | O_CLOEXEC);
    at_test_end(return_outside, NULL);
    assert_int_equal(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
}

void mount_tmpfs(const char *path, const char *options)
{
    mkdir(path, 0755);
    assert_int_equal(mount("tmpfs", path, "tmpfs", 0, options), 0);
}

static void bind_directory(int directory, const char *path)
{
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));)
        mkdir(format("%.*s", (int)(slash - path), path), 0755);
    mkdir(path, 0755);
    assert_int_equal(mount(format("/proc/self/fd/%d", directory), path, NULL, MS_BIND, NULL), 0);
}

/* The logs in the default places are about to vanish, and may hold a sanitizer's report. */
static void keep_logs(void *unused)
{
    (void)unused;
    end_descendants();
    unsetenv("SLOTBAGD");
    glob_t logs = {0};
    glob("/tmp/slotbag-*/" SB_LOG_FILE, 0, NULL, &logs);
    SB_AUTO_CLOSE int kept = open_launch_log();
    for (size_t i = 0; i < logs.gl_pathc; i++)
        dprintf(kept, "%s", read_file(logs.gl_pathv[i]));
    globfree(&logs);
}

void private_host(void)
{
    private_mounts();
    const char *build_path = built("");
    SB_AUTO_CLOSE int build = open(build_path, O_PATH | O_CLOEXEC);
    SB_AUTO_CLOSE int sandbox = open(sandbox_root(), O_PATH | O_CLOEXEC);
    mount_tmpfs("/dev/shm", "mode=1777");
    mount_tmpfs("/tmp", "mode=1777");
    mount_tmpfs("/run", "mode=755");
    bind_directory(sandbox, sandbox_root());
    bind_directory(build, build_path);
    bind_directory(build, PUBLIC_BUILD);
    unsetenv(SB_DIR_VARIABLE);
    setenv("SLOTBAGD", PUBLIC_BUILD "/bin/slotbagd", true);
    at_test_end(keep_logs, NULL);
}

void become_user(const struct user *user)
{
    assert_int_equal(setgroups(user->also_in != 0, &user->also_in), 0);
    assert_int_equal(setresgid(user->gid, user->gid, user->gid), 0);
    assert_int_equal(setresuid(user->uid, user->uid, user->uid), 0);
    assert_int_equal(prctl(PR_SET_DUMPABLE, 1), 0); /* as one that the user had started */
    assert_int_equal(chdir("/"), 0);
}

static int step_become_user(struct role *role, long user)
{
    (void)role;
    become_user((const struct user *)user);
    return 0;
}

struct actor actor_as(const struct user *user)
{
    struct actor actor = actor_start(NULL);
    actor_do(actor, step_become_user, (long)user);
    return actor;
}

static const struct user *next_user;

static void become_next_user(void)
{
    become_user(next_user);
}

struct result slotbag_as(const struct user *user, const char *const arguments[])
{
    const char *command[MAX_ARGUMENTS] = {PUBLIC_BUILD "/bin/slotbag"};
    for (size_t i = 0; arguments[i]; i++) {
        assert_true(i + 2 < MAX_ARGUMENTS);
        command[i + 1] = arguments[i];
    }
    next_user = user;
    return program_finish(program_start(become_next_user, command));
}
