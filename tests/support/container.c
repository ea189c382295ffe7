#include "tests/support/container.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>

#include "tests/support/expect.h"

#define A_YEAR_AHEAD "monotonic 31536000 0\nboottime 31536000 0\n"

static bool put(const char *path, const char *text)
{
    SB_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);
    return write(fd, text, strlen(text)) > 0;
}

int enter_namespaces(int kinds)
{
    uid_t uid = geteuid();
    gid_t gid = getegid();
    if (uid != 0) /* which is how an ordinary user may have the others */
        kinds |= CLONE_NEWUSER;
    if (unshare(kinds) < 0)
        return -errno;
    if (kinds & CLONE_NEWUSER && !(put("/proc/self/setgroups", "deny") &&
                                   put("/proc/self/uid_map", format("4242 %u 1", uid)) &&
                                   put("/proc/self/gid_map", format("4242 %u 1", gid))))
        return -errno;
    if (kinds & CLONE_NEWTIME && !put("/proc/self/timens_offsets", A_YEAR_AHEAD))
        return -errno;
    if (kinds & CLONE_NEWNS && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0)
        return -errno;
    if (fork_child() > 0)
        _exit(0);
    char outer[16] = "";
    if (readlink("/proc/self", outer, sizeof(outer) - 1) < 0)
        return -errno;
    if (kinds & CLONE_NEWNS && kinds & CLONE_NEWPID &&
        mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) < 0)
        return -errno;
    return (int)strtol(outer, NULL, 10);
}

static int step_enter(struct child_state *state, long kinds)
{
    (void)state;
    return enter_namespaces((int)kinds);
}

struct child child_in(int kinds)
{
    struct child child = child_start(NULL);
    child.pid = child_do(child, step_enter, kinds).rc;
    if (child.pid < 0)
        lacking(format("namespaces (%s)", strerror(-child.pid)));
    return child;
}

void run_as_init(child_step *step, long argument)
{
    struct child init = child_in(CLONE_NEWPID | CLONE_NEWNS);
    EXPECT_STEP(init, step, argument);
    kill_process(init.pid);
}
