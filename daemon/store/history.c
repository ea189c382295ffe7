#include "daemon/store/history.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/job_note.h"
#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/store/backup.h"
#include "daemon/store/history_trim.h"
#include "daemon/store/job_file.h"
#include "daemon/store/record.h"

#define DIRECTORY "history"
#define MOST_UNWRITTEN ((size_t)4 << 20)
#define RETRY_NS SB_SECOND
#define LARGEST_FILE ((off_t)256 << 20) /* far more than the daemon ever writes to one */

static struct {
    char *records;
    size_t size;
    int cause;
    uint64_t jobs_lost;
} unwritten;

static unsigned readers;

static int open_directory(bool making)
{
    struct sb_run_dir backup;
    bool has_backup = backup_is_open() && sb_run_dir_backup(&store.run_dir, &backup);
    SB_AUTO_CLOSE int opened = has_backup ? sb_run_dir_open(&backup, &(struct sb_error){""}) : -1;
    if (has_backup && opened < 0)
        return opened;
    int parent = has_backup ? opened : store.directory;
    int flags = O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    int directory = openat(parent, DIRECTORY, flags);
    if (directory < 0 && errno == ENOENT && making && mkdirat(parent, DIRECTORY, 0700) == 0)
        directory = openat(parent, DIRECTORY, flags);
    return directory < 0 ? -errno : directory;
}

int history_open(void)
{
    return open_directory(false);
}

struct history_name {
    char text[SB_NAME_SIZE + 32];
};

static struct history_name name_of(const struct sb_job_record *job, int64_t full_ns)
{
    struct history_name name;
    snprintf(name.text, sizeof(name.text), "%s.%u.%" PRIx64, job->pool, job->uid, full_ns);
    return name;
}

static int write_record(const struct sb_job_record *job)
{
    SB_AUTO_CLOSE int directory = open_directory(true);
    if (directory < 0)
        return directory;
    struct history_name name = name_of(job, 0);
    SB_AUTO_CLOSE int file =
        file_open_own(directory, name.text, O_WRONLY | O_CREAT | O_APPEND, &(struct sb_error){""});
    if (file < 0)
        return file;
    off_t start = lseek(file, 0, SEEK_END);
    if (!file_wrote(write(file, job, job->size), job->size)) {
        int cause = errno;
        return ftruncate(file, start) < 0 ? -errno : -cause;
    }
    if (start + job->size >= history_file_limit() && !readers)
        renameat(directory, name.text, directory, name_of(job, sb_wall_ns()).text);
    history_trim_after(directory, job->size, start == 0);
    return 0;
}

const struct sb_job_record *history_next_unwritten(const struct sb_job_record *job)
{
    size_t at = job ? (size_t)((const char *)job - unwritten.records) + job->size : 0;
    return at < unwritten.size ? (const void *)(unwritten.records + at) : NULL;
}

static void write_again(struct timer *timer)
{
    size_t written = 0;
    for (const struct sb_job_record *job = NULL;
         (job = history_next_unwritten(job)) && (unwritten.cause = -write_record(job)) == 0;)
        written += job->size;
    unwritten.size -= written;
    if (written)
        memmove(unwritten.records, unwritten.records + written, unwritten.size);
    if (unwritten.size) {
        timer_start(timer, RETRY_NS);
        return;
    }
    free(unwritten.records);
    unwritten.records = NULL;
    log_line("the daemon can write the history again");
}

static void keep_unwritten(const struct sb_job_record *job)
{
    static struct timer retry = {.on_time = write_again};
    size_t size = unwritten.size + job->size;
    char *records = size <= MOST_UNWRITTEN ? realloc(unwritten.records, size) : NULL;
    if (!records) {
        unwritten.jobs_lost += sb_job_is_final(job);
        return;
    }
    memcpy(records + unwritten.size, job, job->size);
    unwritten.records = records;
    unwritten.size = size;
    timer_start(&retry, RETRY_NS);
}

void history_append(const struct sb_job_record *job)
{
    int rc = write_record(job);
    if (rc == 0)
        return;
    bool is_news = !unwritten.size;
    unwritten.cause = -rc;
    keep_unwritten(job);
    if (is_news)
        log_line("%s", history_trouble().text);
}

struct sb_error history_trouble(void)
{
    struct sb_error trouble = {""};
    if (unwritten.size)
        sb_fail(&trouble, 0, "cannot write the history (%s), so the latest jobs are only in memory",
                strerrordesc_np(unwritten.cause));
    if (unwritten.jobs_lost)
        sb_fail(&trouble, 0, "%s%sthe ends of %" PRIu64 " job%s could not be recorded",
                trouble.text, *trouble.text ? "; " : "", unwritten.jobs_lost,
                sb_plural(unwritten.jobs_lost));
    return trouble;
}

static struct history_name mark_name(uint32_t run_dir)
{
    struct history_name name;
    snprintf(name.text, sizeof(name.text), ".alive.%08x", run_dir);
    return name;
}

void history_note_alive(void)
{
    SB_AUTO_CLOSE int directory = history_open();
    SB_AUTO_CLOSE int file = file_open_own(directory, mark_name(job_run_dir()).text,
                                           O_WRONLY | O_CREAT, &(struct sb_error){""});
    struct timespec now = sb_timespec(sb_wall_ns()); /* the kernel's own stamps lag */
    futimens(file, (struct timespec[]){now, now});
}

int64_t history_last_alive_ns(int directory, uint32_t run_dir)
{
    struct stat status;
    if (fstatat(directory, mark_name(run_dir).text, &status, 0) < 0)
        return 0;
    return status.st_mtim.tv_sec * SB_SECOND + status.st_mtim.tv_nsec;
}

void history_begin_reading(void)
{
    readers++;
}

void history_end_reading(void)
{
    readers--;
}

struct reading {
    void (*visit)(struct sb_job_record *job, void *context);
    void *context;
    struct sb_job_record *room;
};

/* After a tear, what looks like a record may be part of a command: so it must suit its file. */
static void read_records(const struct reading *reading, const struct history_owner *owner,
                         const char *at, const char *end)
{
    const uint32_t magic = SB_JOB_MAGIC;
    struct sb_job_record *job = reading->room;
    while ((at = memmem(at, (size_t)(end - at), &magic, sizeof(magic)))) {
        bool is_sound = job_record_parse(at, (size_t)(end - at), job) && job->uid == owner->uid &&
                        !strcmp(job->pool, owner->pool);
        at += is_sound ? job->size : 1;
        if (is_sound)
            reading->visit(job, reading->context);
    }
}

static int read_file(const struct reading *reading, int directory, const char *name,
                     const struct history_owner *owner)
{
    SB_AUTO_CLOSE int file = file_open_own(directory, name, O_RDONLY, &(struct sb_error){""});
    if (file < 0)
        return file == -ENOENT ? 0 : file; /* it was trimmed meanwhile */
    off_t size = lseek(file, 0, SEEK_END);
    if (size <= 0 || size > LARGEST_FILE)
        return 0;
    SB_AUTO_FREE char *bytes = malloc((size_t)size);
    ssize_t length = bytes ? pread(file, bytes, (size_t)size, 0) : -1;
    if (length < 0)
        return -errno;
    read_records(reading, owner, bytes, bytes + length);
    return 0;
}

int history_read(int directory, const char *pool,
                 void (*visit)(struct sb_job_record *job, void *context), void *context)
{
    SB_AUTO_FREE struct sb_job_record *room = malloc(SB_MAX_JOB_RECORD);
    struct reading reading = {visit, context, room};
    struct dirent **files = NULL;
    int count = room ? scandirat(directory, ".", &files, NULL, NULL) : -1;
    int rc = count < 0 ? -errno : 0;
    for (int i = 0; i < count; i++) {
        struct history_owner owner = history_owner_of(files[i]->d_name);
        if (rc == 0 && *owner.pool && (!*pool || !strcmp(pool, owner.pool)))
            rc = read_file(&reading, directory, files[i]->d_name, &owner);
        free(files[i]);
    }
    free(files);
    return rc;
}
