#include "tests/support/host.h"

#include <fcntl.h>
#include <glob.h>
#include <grp.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "common/run_dir.h"
#include "tests/support/daemon.h"

#define MAX_ARGUMENTS 24

static struct {
    int mounts;
    int directory;
    int network;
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

/* The logs in the default directories are about to vanish, and may hold a sanitizer's report. */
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

static void return_to_network(void *unused)
{
    (void)unused;
    if (setns(outside.network, CLONE_NEWNET) < 0)
        abort();
    close(outside.network);
}

/* Guards are named after the daemon's directory, and suites that run together share that name. */
static void private_network(void)
{
    SB_AUTO_CLOSE int network = open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
    if (unshare(CLONE_NEWNET) < 0)
        lacking("network namespaces");
    outside.network = sb_take_fd(&network);
    at_test_end(return_to_network, NULL);
    SB_AUTO_CLOSE int any = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    assert_int_equal(
        ioctl(any, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}), 0);
}

void private_host(void)
{
    private_mounts();
    private_network();
    const char *build_path = built("");
    SB_AUTO_CLOSE int build = open(build_path, O_PATH | O_CLOEXEC);
    SB_AUTO_CLOSE int sandbox = open(sandbox_root(), O_PATH | O_CLOEXEC);
    mount_tmpfs("/dev/shm", "mode=1777");
    mount_tmpfs("/tmp", "mode=1777");
    mount_tmpfs("/run", "mode=755");
    mkdir("/var", 0755);
    mount_tmpfs("/var/tmp", "mode=1777");
    mount_tmpfs("/var/lib", "mode=755");
    bind_directory(sandbox, sandbox_root());
    bind_directory(build, build_path);
    bind_directory(build, PUBLIC_BUILD);
    unsetenv(SB_DIR_VARIABLE);
    setenv("SLOTBAGD", PUBLIC_BUILD "/bin/slotbagd", true);
    at_test_end(keep_logs, NULL);
}

void mount_overlay_on_tmp(void)
{
    static const char *const layers[] = {"/run/lower", "/run/upper", "/run/work"};
    for (size_t i = 0; i < SB_LENGTH(layers); i++)
        assert_int_equal(mkdir(layers[i], 0755), 0);
    assert_int_equal(chmod("/run/upper", 01777), 0);
    assert_int_equal(mount("overlay", "/tmp", "overlay", 0,
                           "lowerdir=/run/lower,upperdir=/run/upper,workdir=/run/work"),
                     0);
}

void become_user(const struct user *user)
{
    assert_int_equal(setgroups(user->also_in != 0, &user->also_in), 0);
    assert_int_equal(setresgid(user->gid, user->gid, user->gid), 0);
    assert_int_equal(setresuid(user->uid, user->uid, user->uid), 0);
    assert_int_equal(prctl(PR_SET_DUMPABLE, 1), 0); /* as one that the user had started */
    assert_int_equal(chdir("/"), 0);
}

static int step_become_user(struct child_state *state, long user)
{
    (void)state;
    become_user((const struct user *)user);
    return 0;
}

struct child child_as(const struct user *user)
{
    struct child child = child_start(NULL);
    child_do(child, step_become_user, (long)user);
    return child;
}

static const struct user *next_user;

static void become_next_user(void)
{
    become_user(next_user);
}

struct program slotbag_start_as(const struct user *user, const char *const arguments[])
{
    const char *command[MAX_ARGUMENTS] = {PUBLIC_BUILD "/bin/slotbag"};
    for (size_t i = 0; arguments[i]; i++) {
        assert_true(i + 2 < MAX_ARGUMENTS);
        command[i + 1] = arguments[i];
    }
    next_user = user;
    return program_start(become_next_user, command);
}

struct result slotbag_as(const struct user *user, const char *const arguments[])
{
    return program_finish(slotbag_start_as(user, arguments));
}

void reboot_host(void)
{
    end_descendants();
    succeeded(RUN("sh", "-c", "rm -rf /tmp/slotbag-[0-9]* /run/slotbag /dev/shm/slotbag-[0-9]*"));
    const char *file = format("%s/boot-%lld", sandbox_root(), (long long)sb_now_ns());
    write_file(file, read_file("/proc/sys/kernel/random/uuid"));
    assert_int_equal(mount(file, "/proc/sys/kernel/random/boot_id", NULL, MS_BIND, NULL), 0);
}
