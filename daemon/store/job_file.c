#include "daemon/store/job_file.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/job_note.h"
#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/store/record.h"

#define PLACE_SIZE ((off_t)65536) /* the file is sparse */

_Static_assert(SB_MAX_JOB_RECORD <= PLACE_SIZE, "a record fits its place");

static uint32_t checksum_of(const struct sb_job_record *job)
{
    uint32_t sum = SB_JOB_MAGIC;
    for (size_t at = offsetof(struct sb_job_record, size); at < job->size; at++)
        sum = (sum ^ ((const unsigned char *)job)[at]) * SB_FNV_PRIME;
    return sum;
}

void job_record_seal(struct sb_job_record *job)
{
    job->magic = SB_JOB_MAGIC;
    job->written_ns = sb_wall_ns();
    job->checksum = checksum_of(job);
}

static bool is_terminated(const char *text, size_t length)
{
    return !length || !text[length - 1];
}

bool job_record_parse(const char *bytes, size_t length, struct sb_job_record *room)
{
    if (length < sizeof(*room))
        return false;
    memcpy(room, bytes, sizeof(*room));
    if (room->magic != SB_JOB_MAGIC || room->command_length > SB_MAX_COMMAND ||
        room->values_length > SB_MAX_JOB_VALUES || room->size > length ||
        room->size != job_record_size(room->command_length, room->values_length))
        return false;
    memcpy(room, bytes, room->size);
    return room->checksum == checksum_of(room) && room->state < SB_JOB_STATES &&
           is_terminated(room->pool, sizeof(room->pool)) &&
           is_terminated(room->user, sizeof(room->user)) &&
           is_terminated(room->label, sizeof(room->label)) &&
           is_terminated(room->text, room->command_length) &&
           is_terminated(sb_job_values(room), room->values_length);
}

uint32_t job_boot(void)
{
    return sb_hash(1, store.boot_id);
}

uint32_t job_run_dir(void)
{
    static uint32_t hash;
    struct statx status = {0};
    if (hash || statx(store.pools, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status) < 0)
        return hash ? hash : job_boot();
    char text[80];
    snprintf(text, sizeof(text), "%llx %llx %x", status.stx_ino, status.stx_btime.tv_sec,
             status.stx_btime.tv_nsec);
    return hash = sb_hash(job_boot(), text);
}

static int open_file(const char *pool, int flags)
{
    return file_open_own(store.pools, file_of(pool, JOBS_SUFFIX).text, flags,
                         &(struct sb_error){""});
}

void job_file_write(uint32_t member, const struct sb_job_record *job)
{
    SB_AUTO_CLOSE int file = open_file(job->pool, O_WRONLY | O_CREAT);
    if (file < 0 || !file_wrote(pwrite(file, job, job->size, member * PLACE_SIZE), job->size))
        log_seldom("pool %s: cannot store a job's command for the next daemon: %m", job->pool);
}

struct sb_job_record *job_file_read(const char *pool, uint32_t member, uint32_t incarnation)
{
    SB_AUTO_CLOSE int file = open_file(pool, O_RDONLY);
    SB_AUTO_FREE char *bytes = malloc(SB_MAX_JOB_RECORD);
    SB_AUTO_FREE struct sb_job_record *room = malloc(SB_MAX_JOB_RECORD);
    ssize_t length =
        file >= 0 && bytes && room ? pread(file, bytes, SB_MAX_JOB_RECORD, member * PLACE_SIZE) : 0;
    if (length <= 0 || !job_record_parse(bytes, (size_t)length, room) ||
        room->incarnation != incarnation || room->boot != job_boot())
        return NULL;
    struct sb_job_record *job = malloc(room->size);
    return job ? memcpy(job, room, room->size) : NULL;
}
