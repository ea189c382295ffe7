#include "tests/support/idle.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "shm/wait.h"

#define PAUSE_NS (20 * SB_US)
#define STATUS_SIZE 8192

/* Not read_file(), which would keep the text of every poll. */
static void read_proc(pid_t pid, const char *file, char *text, size_t size)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/%s", pid, file);
    SB_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = read(fd, text, size - 1);
    if (length <= 0)
        fail_msg("cannot read %s", path);
    text[length > 0 ? length : 0] = '\0';
}

bool is_off_cpu(pid_t pid)
{
    /* First, since "syscall" takes a process that is still being woken for one that sleeps. */
    char text[128];
    read_proc(pid, "stat", text, sizeof(text));
    const char *name_end = strrchr(text, ')');
    if (name_end && (name_end[2] == 'R' || name_end[2] == 'D'))
        return false;
    read_proc(pid, "syscall", text, sizeof(text));
    return text[0] != 'r';
}

int64_t futex_deadline_ns(pid_t pid)
{
    char text[256];
    read_proc(pid, "syscall", text, sizeof(text));
    char *field = text;
    if (strtol(field, &field, 10) != SYS_futex)
        return SB_NEVER;
    uintptr_t argument = 0;
    for (int i = 0; i < 4; i++)
        argument = strtoul(field, &field, 16);
    struct timespec until;
    struct iovec ours = {&until, sizeof(until)};
    struct iovec theirs = {(void *)argument, sizeof(until)};
    return process_vm_readv(pid, &ours, 1, &theirs, 1, 0) == sizeof(until)
               ? until.tv_sec * SB_SECOND + until.tv_nsec
               : SB_NEVER;
}

/* How often they have gone to sleep, or -1 if one is awake. */
static long long count_sleeps(const pid_t pids[], size_t count, bool surely)
{
    static const char key[] = "\nvoluntary_ctxt_switches:";
    long long sleeps = 0;
    for (size_t i = 0; i < count; i++) {
        char status[STATUS_SIZE];
        read_proc(pids[i], "status", status, sizeof(status));
        if (strstr(status, "State:\tZ"))
            fail_msg("process %d has died", pids[i]);
        const char *field = strstr(status, key);
        if (!field || strstr(status, "State:\tR") || strstr(status, "State:\tD") ||
            (surely && !is_off_cpu(pids[i])))
            return -1;
        sleeps += strtoll(field + strlen(key), NULL, 10);
    }
    return sleeps;
}

void pause_briefly(int64_t give_up_ns, const char *awaited)
{
    if (sb_now_ns() > give_up_ns)
        fail_msg("waited in vain for %s", awaited);
    struct timespec pause = sb_timespec(PAUSE_NS);
    nanosleep(&pause, NULL);
}

void await_idle(const pid_t pids[], size_t count, bool surely)
{
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;;) {
        long long sleeps = count_sleeps(pids, count, surely);
        if (sleeps >= 0 && (count == 1 || sleeps == count_sleeps(pids, count, surely)))
            return;
        pause_briefly(give_up_ns, "everyone to be idle");
    }
}
