#include "daemon/store/history_trim.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/os/task.h"

#define MOST_BYTES ((off_t)64 << 20)
#define PARTS_OF_FILE_SYSTEM 16
#define FULL_FILES 64               /* in the whole history */
#define LEAST_CHARGE ((off_t)16384) /* for a file, which bounds their number */
#define NOBODY ((uid_t)-1)
#define GIVE_UP_NS (60 * SB_SECOND)

static off_t limit = MOST_BYTES;

struct history_owner history_owner_of(const char *file)
{
    struct history_owner owner = {.uid = NOBODY};
    const char *last = strrchr(file, '.');
    const char *dot = last ? memrchr(file, '.', (size_t)(last - file)) : NULL;
    if (!dot || dot == file || dot - file >= (ptrdiff_t)sizeof(owner.pool))
        return owner;
    memcpy(owner.pool, file, (size_t)(dot - file));
    owner.uid = (uid_t)strtoul(dot + 1, NULL, 10);
    return owner;
}

off_t history_file_limit(void)
{
    return limit / FULL_FILES;
}

struct file {
    const char *name;
    struct history_owner owner;
    int64_t changed_ns;
    off_t charge; /* 0 once it has gone */
    off_t users_charge;
    off_t pools_charge; /* of that user's files in that pool */
    bool is_small;      /* its pool, which then counts as one with that user's other small pools */
};

static void add_charge(struct file files[], size_t count, const struct file *of, off_t charge)
{
    for (struct file *file = files; file < files + count; file++) {
        if (file->owner.uid != of->owner.uid)
            continue;
        file->users_charge += charge;
        if ((file->is_small && of->is_small) || !strcmp(file->owner.pool, of->owner.pool))
            file->pools_charge += charge;
    }
}

static void add_up_charges(struct file files[], size_t count)
{
    for (size_t i = 0; i < count; i++)
        files[i].users_charge = files[i].pools_charge = 0;
    for (size_t i = 0; i < count; i++)
        add_charge(files, count, &files[i], files[i].charge);
}

static bool goes_before(const struct file *a, const struct file *b)
{
    if (a->users_charge != b->users_charge)
        return a->users_charge > b->users_charge;
    if (a->pools_charge != b->pools_charge)
        return a->pools_charge > b->pools_charge;
    return a->changed_ns < b->changed_ns;
}

static void remove_excess(int directory, struct file files[], size_t count, off_t excess,
                          off_t full_file)
{
    add_up_charges(files, count);
    for (size_t i = 0; i < count; i++)
        files[i].is_small = files[i].pools_charge < full_file;
    add_up_charges(files, count);
    while (excess > 0) {
        struct file *first = NULL;
        for (struct file *file = files; file < files + count; file++)
            if (file->charge && (!first || goes_before(file, first)))
                first = file;
        if (!first)
            return;
        unlinkat(directory, first->name, 0);
        add_charge(files, count, first, -first->charge);
        excess -= first->charge;
        first->charge = 0;
    }
}

static struct file examine(int directory, const char *name)
{
    struct stat status;
    if (fstatat(directory, name, &status, AT_SYMLINK_NOFOLLOW) < 0 || !S_ISREG(status.st_mode))
        return (struct file){.owner.uid = NOBODY};
    return (struct file){.name = name,
                         .owner = history_owner_of(name),
                         .changed_ns = status.st_mtim.tv_sec * SB_SECOND + status.st_mtim.tv_nsec,
                         .charge = status.st_size > LEAST_CHARGE ? status.st_size : LEAST_CHARGE};
}

struct trim {
    struct blocking_task task;
    int directory;
    off_t limit;
    off_t full_file;
};

static bool is_trimming;

static void trim_files(struct blocking_task *task)
{
    const struct trim *trim = CONTAINER_OF(task, struct trim, task);
    struct dirent **names = NULL;
    int count = scandirat(trim->directory, ".", &names, NULL, NULL);
    SB_AUTO_FREE struct file *files = count > 0 ? calloc((size_t)count, sizeof(*files)) : NULL;
    off_t total = 0;
    for (int i = 0; files && i < count; i++) {
        files[i] = examine(trim->directory, names[i]->d_name);
        total += files[i].charge;
    }
    if (files && total > trim->limit)
        remove_excess(trim->directory, files, (size_t)count, total - trim->limit, trim->full_file);
    for (int i = 0; i < count; i++)
        free(names[i]);
    free(names);
}

static void on_trimmed(struct blocking_task *task, bool timed_out)
{
    (void)task, (void)timed_out;
}

static void free_trim(struct blocking_task *task)
{
    SB_AUTO_FREE struct trim *trim = CONTAINER_OF(task, struct trim, task);
    sb_close(&trim->directory);
    is_trimming = false;
}

static off_t limit_in(int directory)
{
    struct statvfs system;
    if (fstatvfs(directory, &system) < 0 || !system.f_blocks)
        return MOST_BYTES;
    off_t part = (off_t)(system.f_blocks * system.f_frsize / PARTS_OF_FILE_SYSTEM);
    return part < MOST_BYTES ? part : MOST_BYTES;
}

/* It leaves room for what may be written before the next time. */
void history_trim_after(int directory, size_t written, bool is_new_file)
{
    static off_t untrimmed = MOST_BYTES; /* by the last daemon */
    untrimmed += (off_t)written + (is_new_file ? LEAST_CHARGE : 0);
    struct trim *trim =
        untrimmed >= history_file_limit() && !is_trimming ? malloc(sizeof(*trim)) : NULL;
    if (!trim)
        return;
    limit = limit_in(directory);
    *trim = (struct trim){.task = {.work = trim_files, .on_done = on_trimmed, .release = free_trim},
                          .directory = fcntl(directory, F_DUPFD_CLOEXEC, 0),
                          .limit = limit - 2 * history_file_limit(),
                          .full_file = history_file_limit()};
    is_trimming = trim->directory >= 0 && blocking_task_start(&trim->task, GIVE_UP_NS);
    if (is_trimming)
        untrimmed = 0;
    else
        free_trim(&trim->task);
}
