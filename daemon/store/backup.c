#include "daemon/store/backup.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/os/task.h"
#include "daemon/store/segment.h"

static struct sb_run_dir run_dir;
static int backup = -1;
static struct sb_error problem;
static bool is_behind;

struct flush {
    struct blocking_task task;
    int file;
    int directory;
};

static void flush_files(struct blocking_task *task)
{
    const struct flush *flush = CONTAINER_OF(task, struct flush, task);
    fsync(flush->file);
    fsync(flush->directory);
}

static void on_flushed(struct blocking_task *task, bool timed_out)
{
    (void)task, (void)timed_out;
}

static void free_flush(struct blocking_task *task)
{
    SB_AUTO_FREE struct flush *flush = CONTAINER_OF(task, struct flush, task);
    sb_close(&flush->file);
    sb_close(&flush->directory);
}

/* Off the loop, since a busy disk takes seconds. If it cannot start, the kernel's own does it. */
static void flush_soon(const char *name)
{
    struct flush *flush = malloc(sizeof(*flush));
    if (!flush)
        return;
    *flush =
        (struct flush){.task = {.work = flush_files, .on_done = on_flushed, .release = free_flush},
                       .file = openat(backup, name, O_RDONLY | O_CLOEXEC),
                       .directory = openat(backup, ".", O_DIRECTORY | O_CLOEXEC)};
    if (!blocking_task_start(&flush->task, 60 * SB_SECOND))
        free_flush(&flush->task);
}

static void note_result(const char *name, bool written)
{
    if (written) {
        flush_soon(name);
        return;
    }
    static int last_cause; /* it is tried again every few seconds, and logged once */
    int cause = errno;
    sb_fail_errno(&problem, "cannot write to %s", run_dir.path);
    if (cause != last_cause)
        log_line("%s", problem.text);
    last_cause = cause;
    is_behind = true;
}

static bool copy(int from, int to, const char *name)
{
    SB_AUTO_CLOSE int file = openat(from, name, O_RDONLY | O_CLOEXEC);
    return file < 0 ? errno == ENOENT : file_copy(file, to, name);
}

static void save(const char *pool, const char *suffix, bool always)
{
    struct file_name file = file_of(pool, suffix);
    if (backup >= 0 && (always || !file_exists(backup, file.text)))
        note_result(file.text, copy(store.pools, backup, file.text));
}

void backup_record(const char *pool)
{
    save(pool, SB_RECORD_SUFFIX, true);
}

void backup_pool(const char *pool, bool has_tokens, bool always)
{
    save(pool, SB_RECORD_SUFFIX, always);
    if (has_tokens)
        save(pool, JOURNAL_SUFFIX, always);
}

/* After a reboot every token is destroyed, so only its value matters, not what was being done. */
void backup_token(const char *pool, uint32_t index, const struct journal_entry *entry)
{
    if (backup < 0)
        return;
    struct file_name file = file_of(pool, JOURNAL_SUFFIX);
    struct sb_error ignored;
    SB_AUTO_CLOSE int journal = file_open_own(backup, file.text, O_RDWR | O_CREAT, &ignored);
    struct journal_entry saved = journal_read(journal, index);
    if (saved.made != entry->made || (entry->made && strcmp(saved.value, entry->value) != 0))
        note_result(file.text, journal >= 0 && journal_write(journal, index, entry, &ignored) == 0);
}

void backup_remove(const char *pool)
{
    if (backup < 0)
        return;
    unlinkat(backup, file_of(pool, JOURNAL_SUFFIX).text, 0);
    if (unlinkat(backup, file_of(pool, SB_RECORD_SUFFIX).text, 0) == 0)
        flush_soon(".");
}

static int refuse_if_anothers(char *pool, struct sb_error *error)
{
    struct record record;
    if (!record_read_head(backup, pool, &record) || !record.dev_shm_id ||
        record.dev_shm_id == store.parent_id || !segment_exists(pool, &record))
        return 0;
    return sb_fail(error, -EALREADY, "%s has the pools of a daemon with another /tmp",
                   run_dir.path);
}

/* The device and the directory that a process has mounted at this path, or above it. */
static struct sb_error mount_of(const char *process, const char *path)
{
    struct sb_error found = {""};
    char line[4096];
    snprintf(line, sizeof(line), "/proc/%s/mountinfo", process);
    FILE *mounts = fopen(line, "re");
    size_t longest = 0;
    for (char device[32], root[256], at[256]; mounts && fgets(line, sizeof(line), mounts);) {
        if (sscanf(line, "%*s %*s %31s %255s %255s", device, root, at) != 3)
            continue;
        size_t length = strcmp(at, "/") ? strlen(at) : 0;
        if (length >= longest && !strncmp(path, at, length) &&
            (!path[length] || path[length] == '/')) {
            longest = length;
            sb_fail(&found, 0, "%s %s", device, root);
        }
    }
    if (mounts)
        fclose(mounts);
    return found;
}

static bool is_private(const char *path)
{
    struct sb_error inits = mount_of("1", path);
    return *inits.text && strcmp(inits.text, mount_of("self", path).text) != 0;
}

static int restore(char *pool, struct sb_error *error)
{
    struct record record;
    if (sb_check_name(pool, error) < 0 || !record_read_head(backup, pool, &record))
        return 0;
    bool is_current =
        record_read_head(store.pools, pool, &record) && record_is_of_this_boot(&record);
    struct file_name journal = file_of(pool, JOURNAL_SUFFIX);
    if (((is_current && file_exists(store.pools, journal.text)) ||
         copy(backup, store.pools, journal.text)) &&
        (is_current || copy(backup, store.pools, file_of(pool, SB_RECORD_SUFFIX).text)))
        return 0;
    return sb_fail_errno(error, "cannot restore pool '%s' from %s", pool, run_dir.path);
}

static int open_directory(void)
{
    sb_close(&backup);
    int opened = store_open_records(&run_dir, &problem);
    backup = opened < 0 ? -1 : opened;
    /* For the daemons that clients will start, whatever their environment. */
    if (opened >= 0 && store.run_dir.kind == SB_NAMED_RUN_DIR &&
        symlinkat(run_dir.path, store.directory, SB_BACKUP_LINK) < 0 && errno != EEXIST)
        log_line("cannot make the link %s/" SB_BACKUP_LINK ": %m", store.run_dir.path);
    return opened < 0 ? opened : 0;
}

void backup_open(void)
{
    if (!sb_run_dir_backup(&store.run_dir, &run_dir))
        return;
    /* After a reboot the first daemon to start would take the pools of the user's usual one. */
    int rc = store.run_dir.kind == SB_USER_RUN_DIR && is_private("/tmp") && !is_private("/var/tmp")
                 ? sb_fail(&problem, -EALREADY,
                           "this daemon has a private /tmp, and only the daemon in the host's %s "
                           "saves its pools",
                           run_dir.path)
                 : open_directory();
    if (rc == 0)
        rc = files_each(backup, SB_RECORD_SUFFIX, refuse_if_anothers, &problem);
    if (rc == 0)
        rc = files_each(backup, SB_RECORD_SUFFIX, restore, &problem);
    is_behind = rc == 0;
    if (rc == 0) {
        problem = (struct sb_error){""};
        return;
    }
    sb_close(&backup);
    log_line("pools will not last through a reboot: %s", problem.text);
}

bool backup_mend(void)
{
    bool has_link =
        store.run_dir.kind != SB_NAMED_RUN_DIR || file_exists(store.directory, SB_BACKUP_LINK);
    if (backup >= 0 && (file_was_removed(backup) || !has_link))
        is_behind = open_directory() == 0;
    bool was_behind = is_behind;
    if (was_behind)
        problem = (struct sb_error){""};
    is_behind = false;
    return was_behind;
}

void backup_close(void)
{
    sb_close(&backup);
}

bool backup_is_open(void)
{
    return backup >= 0;
}

const char *backup_trouble(void)
{
    return *problem.text ? problem.text : NULL;
}
