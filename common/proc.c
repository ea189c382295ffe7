#include "common/proc.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/cleanup.h"

#define PF_EXITING 0x4u
#define PF_SIGNALED 0x400u

/* Fields of /proc/PID/stat, numbered as in proc(5). */
enum {
    FIRST_NUMBER = 4,
    PARENT = 4,
    FLAGS = 9,
    THREADS = 20,
    START_TIME = 22,
    PENDING = 31,
    WAIT_CHANNEL = 35,
    EXIT_CODE = 52,
};

pid_t sb_proc_self(void)
{
    char self[16] = "";
    return readlink("/proc/self", self, sizeof(self) - 1) > 0 ? (pid_t)strtol(self, NULL, 10) : 0;
}

bool sb_proc_is_ours(void)
{
    static _Atomic pid_t verified;
    pid_t pid = getpid();
    if (verified != pid && sb_proc_self() == pid)
        verified = pid;
    return verified == pid;
}

int sb_proc_open(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d", pid);
    return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
}

static bool read_text(int directory, const char *path, char *text, size_t size)
{
    SB_AUTO_CLOSE int fd = openat(directory, path, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);
    if (length == 0)
        errno = ESRCH;
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static bool read_stat(int directory, const char *path, struct sb_proc *proc)
{
    char text[1200];
    if (!read_text(directory, path, text, sizeof(text)))
        return false;
    /* The name may hold anything, parentheses too. */
    char *opening = strchr(text, '(');
    char *closing = strrchr(text, ')');
    if (!opening || !closing || strlen(closing) < 4)
        return false;
    uint64_t fields[EXIT_CODE + 1] = {0};
    char *at = closing + 3;
    for (int field = FIRST_NUMBER; field <= EXIT_CODE; field++)
        fields[field] = strtoull(at, &at, 10);

    *proc = (struct sb_proc){.parent = (pid_t)fields[PARENT],
                             .start_ticks = fields[START_TIME],
                             .exiting = fields[FLAGS] & PF_EXITING};
    snprintf(proc->comm, sizeof(proc->comm), "%.*s", (int)(closing - opening - 1), opening + 1);
    /* Both fields read as 0 to someone who may not trace the process. */
    bool shown = fields[EXIT_CODE] || fields[WAIT_CHANNEL];
    proc->status = proc->exiting && shown ? (int)fields[EXIT_CODE] : SB_STATUS_UNKNOWN;
    proc->dying =
        fields[FLAGS] & (PF_EXITING | PF_SIGNALED) || fields[PENDING] >> (SIGKILL - 1) & 1;
    proc->stopped = closing[2] == 'T';
    proc->zombie = closing[2] == 'Z' && fields[THREADS] <= 1;
    return true;
}

bool sb_proc_read(pid_t pid, struct sb_proc *proc)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/stat", pid);
    return sb_proc_is_ours() && read_stat(AT_FDCWD, path, proc);
}

bool sb_proc_read_stat(int process, struct sb_proc *proc)
{
    return read_stat(process, "stat", proc);
}

/* The first three words after a line's heading, as numbers. "unlimited" is RLIM_INFINITY. */
static bool read_line(int process, const char *file, const char *heading, int base,
                      uint64_t numbers[3])
{
    char text[2048];
    if (!read_text(process, file, text, sizeof(text)))
        return false;
    char *at = strstr(text, heading);
    if (!at) {
        errno = ENOENT;
        return false;
    }
    at += strlen(heading);
    for (int i = 0; i < 3; i++) {
        at += strspn(at, " \t");
        numbers[i] = *at == 'u' ? RLIM_INFINITY : strtoull(at, NULL, base);
        at += strcspn(at, " \t");
    }
    return true;
}

bool sb_proc_read_lock_limit(int process, struct rlimit *limit)
{
    uint64_t numbers[3];
    if (!read_line(process, "limits", "\nMax file locks", 10, numbers))
        return false;
    *limit = (struct rlimit){numbers[0], numbers[1]};
    return true;
}

int sb_proc_is_of_user(int process, uid_t uid)
{
    uint64_t uids[3]; /* real, effective, saved */
    return read_line(process, "status", "\nUid:", 10, uids) ? uids[0] == uid || uids[2] == uid : -1;
}

mode_t sb_proc_umask(void)
{
    uint64_t mask[3];
    return read_line(AT_FDCWD, "/proc/self/status", "\nUmask:", 8, mask) ? (mode_t)mask[0] : 022;
}

DIR *sb_proc_open_threads(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/task", pid);
    return opendir(path);
}

/* A fatal signal, or exit(), puts SIGKILL on every thread before any of them goes. */
bool sb_proc_is_dying(pid_t pid)
{
    DIR *threads = sb_proc_open_threads(pid);
    bool dying = true;
    for (const struct dirent *thread = NULL; threads && dying && (thread = readdir(threads));) {
        struct sb_proc proc;
        if (thread->d_name[0] != '.' &&
            sb_proc_read((pid_t)strtol(thread->d_name, NULL, 10), &proc))
            dying = proc.dying;
    }
    if (threads)
        closedir(threads);
    return dying;
}

uint64_t sb_proc_namespace(pid_t pid, const char *kind)
{
    char path[64];
    if (pid == getpid())
        snprintf(path, sizeof(path), "/proc/self/ns/%s", kind);
    else if (sb_proc_is_ours())
        snprintf(path, sizeof(path), "/proc/%d/ns/%s", pid, kind);
    else
        return 0;
    struct stat status;
    return stat(path, &status) == 0 ? status.st_ino : 0;
}
