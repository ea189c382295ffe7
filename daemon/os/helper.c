#include "daemon/os/helper.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/cleanup.h"
#include "common/pidfd.h"
#include "common/text.h"
#include "daemon/os/command.h"

#define FROM_DAEMON "../libexec/slotbag"
#define LOADER_FAILED 127 /* the exit status when a library is missing */

/* readlink() still gives the directory after an upgrade has replaced the daemon's file. */
int helper_find(const char *program, const char *missing, char path[PATH_MAX],
                struct sb_error *error)
{
    char self[PATH_MAX - NAME_MAX] = "";
    if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0)
        return sb_fail_errno(error, "cannot find where slotbagd is installed");
    const char *directory = dirname(self);
    snprintf(path, PATH_MAX, "%s/%s", directory, program);
    if (access(path, X_OK) < 0)
        snprintf(path, PATH_MAX, "%s/" FROM_DAEMON "/%s", directory, program);
    return access(path, X_OK) == 0 ? 0 : sb_fail_errno(error, "%s: %.200s", missing, path);
}

int helper_spawn(char *path, char *pool_name, const struct sb_environment *environment, int input,
                 int errors, struct watcher *exit)
{
    SB_AUTO_CLOSE int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
    pid_t pid = 0;
    int rc = nowhere < 0 ? -errno
                         : command_spawn("connect", (char *[]){path, pool_name, NULL}, environment,
                                         (int[]){input, nowhere, errors}, &pid);
    if (rc < 0)
        return rc;
    exit->fd = pidfd_open(pid, 0);
    rc = exit->fd < 0 ? -errno : loop_watch(exit);
    if (rc < 0 && kill(pid, SIGKILL) == 0)
        waitpid(pid, NULL, 0);
    return rc;
}

bool helper_read_words(struct watcher *errors, char words[HELPER_WORDS_SIZE])
{
    char said[HELPER_WORDS_SIZE];
    ssize_t got = recv(errors->fd, said, sizeof(said) - 1, MSG_DONTWAIT);
    if (got < 0 && errno == ECONNRESET) /* it left a request unread; its words come next */
        got = recv(errors->fd, said, sizeof(said) - 1, MSG_DONTWAIT);
    if (got == 0)
        loop_unwatch(errors);
    size_t length = got > 0 ? (size_t)got : 0;
    const char *trimmed = sb_trim(said, &length);
    if (length)
        snprintf(words, HELPER_WORDS_SIZE, "%.*s", (int)length, trimmed);
    return length;
}

bool helper_reap(int pidfd, const char *who, const char *libraries, const char *last_stderr,
                 struct sb_error *how)
{
    siginfo_t info = {.si_code = CLD_EXITED};
    waitid(P_PIDFD, (id_t)pidfd, &info, WEXITED);
    bool has_exited = info.si_code == CLD_EXITED;
    const char *words = has_exited ? last_stderr : "";
    sb_fail(how, 0, "%s %s %d%s%s", who, has_exited ? "exited with status" : "was killed by signal",
            info.si_status, *words ? ": " : "", words);
    if (has_exited && info.si_status == LOADER_FAILED)
        sb_fail(how, 0, "install %s: %s", libraries, how->text);
    return info.si_status == 0;
}
