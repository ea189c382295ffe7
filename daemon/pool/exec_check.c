#include "daemon/pool/exec_check.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/cleanup.h"

#define BUSY_NS (20 * SB_MS)            /* an exec's first steps take microseconds */
#define SAMPLE_LIFE_NS (20 * SB_SECOND) /* a few of the slowest sweeps */

/* A running thread's processor time, as it was just after another thread was found gone. */
static struct cpu_sample {
    uint32_t gone_tid;
    pid_t survivor;
    int64_t used_ns;
    int64_t expires_ns;
} samples[256];

struct thread_file {
    char text[512];
};

/* "" if it cannot be read. */
static struct thread_file read_thread_file(pid_t tid, const char *name)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/task/%d/%s", tid, tid, name);
    struct thread_file file = {""};
    SB_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0 && read(fd, file.text, sizeof(file.text) - 1) < 0)
        file.text[0] = '\0';
    return file;
}

/* A thread that is not on its way out, or 0. */
static pid_t find_survivor(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/task", pid);
    DIR *threads = opendir(path);
    pid_t survivor = 0;
    for (const struct dirent *entry = NULL; threads && !survivor && (entry = readdir(threads));) {
        pid_t tid = (pid_t)strtol(entry->d_name, NULL, 10);
        struct sb_proc proc;
        if (tid > 0 && sb_proc_read(tid, &proc) && !proc.dying)
            survivor = tid;
    }
    if (threads)
        closedir(threads);
    return survivor;
}

/* `stat` begins at the state, which is field 3 in proc(5); utime and stime are 14 and 15. */
static int64_t cpu_time_ns(const char *stat)
{
    char *at = (char *)stat + 1;
    uint64_t ticks = 0;
    for (int field = 4; field <= 15; field++) {
        uint64_t value = strtoull(at, &at, 10);
        ticks += field >= 14 ? value : 0;
    }
    return (int64_t)ticks * (SB_SECOND / sysconf(_SC_CLK_TCK));
}

static bool has_computed(uint32_t gone_tid, pid_t survivor, int64_t used_ns)
{
    struct cpu_sample *sample = &samples[gone_tid % SB_LENGTH(samples)];
    int64_t now = sb_now_ns();
    if (now >= sample->expires_ns || (sample->gone_tid == gone_tid && sample->survivor != survivor))
        *sample = (struct cpu_sample){gone_tid, survivor, used_ns, 0};
    if (sample->gone_tid != gone_tid)
        return false;
    bool computed = used_ns - sample->used_ns > BUSY_NS;
    sample->expires_ns = computed ? 0 : now + SAMPLE_LIFE_NS;
    return computed;
}

/* An exec waits in state D, except while it cancels the requests of an io_uring. */
static bool is_outside_early_exec(uint32_t gone_tid, pid_t survivor)
{
    struct thread_file stat = read_thread_file(survivor, "stat");
    const char *name_end = strrchr(stat.text, ')');
    if (!name_end || strlen(name_end) < 4)
        return false;
    const char *state = name_end + 2;
    if (strchr("STt", *state))
        return !strstr(read_thread_file(survivor, "wchan").text, "io_uring_cancel");
    return has_computed(gone_tid, survivor, cpu_time_ns(state));
}

/* Only a member maps the file of locks, and it does so with no access. */
static bool maps_lock(pid_t tid, int locks)
{
    char text[64];
    snprintf(text, sizeof(text), "/proc/%d/maps", tid);
    struct stat status;
    FILE *maps = fstat(locks, &status) == 0 ? fopen(text, "re") : NULL;
    if (!maps)
        return false;
    snprintf(text, sizeof(text), " %ju ", (uintmax_t)status.st_ino);
    SB_AUTO_FREE char *line = NULL;
    bool found = false;
    for (size_t size = 0; !found && getline(&line, &size, maps) > 0;)
        found = strstr(line, " ---s ") && strstr(line, text);
    fclose(maps);
    return found;
}

bool exec_is_ruled_out(const struct member *member, uint32_t gone_tid)
{
    pid_t survivor = find_survivor(member->process.process->identity.pid);
    return survivor && is_outside_early_exec(gone_tid, survivor) &&
           maps_lock(survivor, member->all->table);
}
