#include "client/cli/trace/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "client/cli/cli.h"
#include "common/cleanup.h"

static struct table files = TABLE_OF(struct file);
static struct wait_probe *probe;
static bool keeps_open;

void files_start(struct wait_probe *to_attach, bool keep_open)
{
    probe = to_attach;
    keeps_open = keep_open;
}

static void attach(struct file *file, const char *shown_path)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/self/fd/%d", file->fd);
    int rc = wait_probe_attach(probe, path);
    file->has_probes = rc == 0;
    /* The last two are libbpf's words for a file that is no program of this machine's. */
    if (rc < 0 && rc != -ENOENT && rc != -EBADF && rc != -ENOEXEC) {
        struct refusal why = refusal_of_attach(-rc);
        cli_say("cannot attach to %s: %s", shown_path,
                why.lacks_privilege ? "that needs root, or CAP_SYS_ADMIN" : why.text);
    }
    if (!file->has_probes && !keeps_open)
        sb_close(&file->fd);
}

static struct file *remember_file(int proc, const char *link, const char *shown_path)
{
    struct stat status;
    if (fstatat(proc, link, &status, 0) < 0 || !S_ISREG(status.st_mode))
        return NULL;
    struct file wanted = {.key = {status.st_dev, status.st_ino}};
    struct file *file = table_get(&files, &wanted.key);
    if (file->name &&
        (file->fd >= 0 || !memcmp(&file->changed, &status.st_ctim, sizeof(file->changed))))
        return file;
    file->fd = openat(proc, link, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (file->fd < 0)
        return NULL;
    free(file->name);
    file->name = or_die(strdup(basename(shown_path)));
    file->changed = status.st_ctim;
    attach(file, shown_path);
    return file;
}

/* A line of /proc/PID/maps. */
struct region {
    uint64_t start;
    uint64_t end;
    uint64_t offset;
    bool executable;
    const char *path; /* or NULL */
};

static struct region parse_region(char *line)
{
    struct region region = {.start = strtoull(line, &line, 16)};
    region.end = strtoull(line + 1, &line, 16);
    region.executable = line[strlen(" rw")] == 'x';
    region.offset = strtoull(line + strlen(" rwxp"), &line, 16);
    line[strcspn(line, "\n")] = '\0';
    region.path = strchr(line, '/');
    return region;
}

static struct mappings *scan_thread(int proc, const char *thread)
{
    char path[320];
    snprintf(path, sizeof(path), "%s/maps", thread);
    SB_AUTO_CLOSE int fd = openat(proc, path, O_RDONLY | O_CLOEXEC);
    FILE *maps = fd < 0 ? NULL : or_die(fdopen(sb_take_fd(&fd), "r"));
    if (!maps)
        return NULL;
    struct mappings *found = NULL;
    SB_AUTO_FREE char *line = NULL;
    uint64_t base = 0;
    int cause = ESRCH;
    for (size_t room = 0, count = 0; getline(&line, &room, maps) > 0;) {
        struct region region = parse_region(line);
        if (region.path && region.offset == 0)
            base = region.start;
        if (!region.path || !region.executable)
            continue;
        snprintf(path, sizeof(path), "%s/map_files/%" PRIx64 "-%" PRIx64, thread, region.start,
                 region.end);
        struct file *file = remember_file(proc, path, region.path);
        if (!file) {
            cause = errno;
            continue;
        }
        found = or_die(realloc(found, sizeof(*found) + (count + 1) * sizeof(found->list[0])));
        found->list[count++] = (struct mapping){file, base};
        found->count = count;
    }
    fclose(maps);
    errno = cause;
    return found;
}

/* By any thread that shows some: the first has none once it has exited. */
struct mappings *files_scan(int proc, uint32_t pid)
{
    char path[32];
    snprintf(path, sizeof(path), "%u/task", pid);
    SB_AUTO_CLOSE int fd = openat(proc, path, O_DIRECTORY | O_CLOEXEC);
    DIR *threads = fd < 0 ? NULL : or_die(fdopendir(sb_take_fd(&fd)));
    if (!threads)
        return NULL;
    struct mappings *found = NULL;
    for (const struct dirent *thread = NULL; !found && (thread = readdir(threads));)
        if (thread->d_name[0] != '.')
            found = scan_thread(proc, thread->d_name);
    closedir(threads);
    return found;
}

bool files_have_probes(const struct mappings *mappings)
{
    for (size_t i = 0; i < mappings->count; i++)
        if (mappings->list[i].file->has_probes)
            return true;
    return false;
}
