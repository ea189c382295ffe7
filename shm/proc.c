#include "shm/proc.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "shm/cleanup.h"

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

static bool proc_is_ours(void)
{
    static _Atomic pid_t verified;
    char self[16] = "";
    pid_t pid = getpid();
    if (verified != pid && readlink("/proc/self", self, sizeof(self) - 1) > 0 &&
        strtol(self, NULL, 10) == pid)
        verified = pid;
    return verified == pid;
}

bool sb_proc_read(pid_t pid, struct sb_proc *proc)
{
    char text[1200];
    snprintf(text, sizeof(text), "/proc/%d/stat", pid);
    SB_AUTO_CLOSE int fd = proc_is_ours() ? open(text, O_RDONLY | O_CLOEXEC) : -1;
    ssize_t length = fd < 0 ? -1 : read(fd, text, sizeof(text) - 1);
    if (length <= 0)
        return false;
    text[length] = '\0';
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
    proc->doomed =
        fields[FLAGS] & (PF_EXITING | PF_SIGNALED) || fields[PENDING] >> (SIGKILL - 1) & 1;
    proc->zombie = closing[2] == 'Z' && fields[THREADS] <= 1;
    return true;
}

static DIR *open_threads(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/task", pid);
    return opendir(path);
}

/* A fatal signal, or exit(), puts SIGKILL on every thread before any of them goes. */
bool sb_proc_is_dying(pid_t pid)
{
    DIR *threads = open_threads(pid);
    bool dying = true;
    for (const struct dirent *thread = NULL; threads && dying && (thread = readdir(threads));) {
        struct sb_proc proc;
        if (thread->d_name[0] != '.' &&
            sb_proc_read((pid_t)strtol(thread->d_name, NULL, 10), &proc))
            dying = proc.doomed;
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
    else if (proc_is_ours())
        snprintf(path, sizeof(path), "/proc/%d/ns/%s", pid, kind);
    else
        return 0;
    struct stat status;
    return stat(path, &status) == 0 ? status.st_ino : 0;
}

struct listing {
    struct sb_descendant *found;
    size_t count;
    size_t most;
    size_t children; /* all that were met, listed or not */
    size_t daemons;
};

static void list_children_of_thread(pid_t pid, const char *thread, struct listing *listing)
{
    char path[320];
    snprintf(path, sizeof(path), "/proc/%d/task/%s/children", pid, thread);
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    for (char word[16]; listing->count < listing->most && fscanf(file, "%15s", word) == 1;) {
        pid_t child = (pid_t)strtol(word, NULL, 10);
        struct sb_proc proc;
        listing->children++;
        if (!sb_proc_read(child, &proc) || proc.zombie)
            continue;
        if (!strcmp(proc.comm, "slotbagd")) {
            listing->daemons++;
            continue;
        }
        listing->found[listing->count].pid = child;
        memcpy(listing->found[listing->count++].comm, proc.comm, SB_COMM_SIZE);
    }
    fclose(file);
}

static void list_children(pid_t pid, struct listing *listing)
{
    DIR *threads = open_threads(pid);
    if (!threads)
        return;
    for (const struct dirent *thread = NULL; (thread = readdir(threads));)
        if (thread->d_name[0] != '.')
            list_children_of_thread(pid, thread->d_name, listing);
    closedir(threads);
}

size_t sb_proc_job(pid_t keeper, struct sb_descendant found[], size_t most)
{
    struct listing listing = {.found = found, .most = most};
    list_children(keeper, &listing);
    for (size_t next = 0; next < listing.count && listing.count < most; next++)
        list_children(found[next].pid, &listing);
    return listing.count;
}

bool sb_proc_has_only_daemons(pid_t keeper)
{
    struct sb_descendant other;
    struct listing listing = {.found = &other, .most = 1};
    list_children(keeper, &listing);
    return listing.children && listing.children == listing.daemons;
}
