#include "daemon/record.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>

#include "shm/cleanup.h"
#include "shm/queue.h"

#define RECORD_MAGIC UINT64_C(0x64726f6365726273) /* "sbrecord" */
#define RECORD_FORMAT 1u
#define ROLL_SUFFIX ".members"
#define DRAFT ".draft" /* no pool's name starts with a dot */

struct file_name {
    char text[SB_NAME_SIZE + 16];
};

static struct file_name file_of(const char *name, const char *suffix)
{
    struct file_name file;
    snprintf(file.text, sizeof(file.text), "%s%s", name, suffix);
    return file;
}

bool record_wrote(ssize_t written, size_t length)
{
    if (written >= 0)
        errno = ENOSPC;
    return written == (ssize_t)length;
}

int record_write(const char *name, const struct record *record, const struct sb_settings *settings,
                 struct sb_error *error)
{
    SB_AUTO_FREE char *packed = NULL;
    int length = sb_settings_pack(settings, &packed, error);
    if (length < 0)
        return length;
    struct record head = *record;
    head.magic = RECORD_MAGIC;
    head.format = RECORD_FORMAT;
    head.origin = settings->origin;
    struct iovec parts[] = {{&head, sizeof(head)}, {packed, (size_t)length}};
    SB_AUTO_CLOSE int fd =
        openat(home.pools, DRAFT, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd >= 0 &&
        record_wrote(writev(fd, parts, SB_LENGTH(parts)), sizeof(head) + (size_t)length) &&
        renameat(home.pools, DRAFT, home.pools, file_of(name, SB_RECORD_SUFFIX).text) == 0)
        return 0;
    int rc = sb_fail_errno(error, "cannot record pool '%s' in %s", name, home.place.path);
    unlinkat(home.pools, DRAFT, 0);
    return rc;
}

int record_read(const char *name, struct record *record, struct sb_settings *settings,
                struct sb_error *error)
{
    SB_AUTO_FREE char *packed = malloc(SB_SETTINGS_SIZE);
    SB_AUTO_CLOSE int fd =
        openat(home.pools, file_of(name, SB_RECORD_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    struct iovec parts[] = {{record, sizeof(*record)}, {packed, SB_SETTINGS_SIZE}};
    ssize_t length = fd >= 0 && packed ? readv(fd, parts, SB_LENGTH(parts)) : -1;
    if (length < 0)
        return sb_fail_errno(error, "its record cannot be read");
    if (length < (ssize_t)sizeof(*record) || record->magic != RECORD_MAGIC)
        return sb_fail(error, -EUCLEAN, "its record is damaged");
    if (record->format != RECORD_FORMAT)
        return sb_fail(error, -EPROTO, "its record has format %u, and this daemon reads %u",
                       record->format, RECORD_FORMAT);
    settings->origin = record->origin;
    int rc = sb_settings_unpack(settings, packed, (size_t)length - sizeof(*record), error);
    if (rc == 0)
        rc = sb_settings_finish(settings, error);
    if (rc == 0 &&
        (record->slot_count > SB_MAX_SLOTS || record->ring_size & (record->ring_size - 1) ||
         record->ring_size > sb_ring_size_for(SB_MAX_SLOTS) ||
         (settings->text[SB_SET_QUEUES] && !record->ring_size) ||
         record->slot_count < settings->number[SB_SET_SLOTS]))
        return sb_fail(error, -EUCLEAN, "its record is damaged");
    return rc;
}

void record_remove(const char *name)
{
    unlinkat(home.pools, file_of(name, LEDGER_SUFFIX).text, 0);
    unlinkat(home.pools, file_of(name, ROLL_SUFFIX).text, 0);
    unlinkat(home.pools, file_of(name, SB_RECORD_SUFFIX).text, 0);
}

int records_each(int (*visit)(const char *name, struct sb_error *error), struct sb_error *error)
{
    struct dirent **files = NULL;
    int count = scandirat(home.pools, ".", &files, NULL, alphasort);
    int rc = count < 0 ? sb_fail_errno(error, "cannot list the pools in %s", home.place.path) : 0;
    for (int i = 0; i < count; i++) {
        char *suffix = strrchr(files[i]->d_name, '.');
        struct sb_error ignored;
        if (rc == 0 && suffix && !strcmp(suffix, SB_RECORD_SUFFIX)) {
            *suffix = '\0';
            if (sb_check_name(files[i]->d_name, &ignored) == 0)
                rc = visit(files[i]->d_name, error);
        }
        free(files[i]);
    }
    free(files);
    return rc;
}

int record_open_beside(const char *name, const char *suffix, struct sb_error *error)
{
    SB_AUTO_CLOSE int fd =
        openat(home.pools, file_of(name, suffix).text, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return sb_fail_errno(error, "cannot open %s%s in %s", name, suffix, home.place.path);
    int rc = home_check_descriptor(fd, error);
    return rc < 0 ? rc : sb_take_fd(&fd);
}

int roll_open(const char *name, struct sb_error *error)
{
    return record_open_beside(name, ROLL_SUFFIX, error);
}

static off_t place_of(uint32_t member)
{
    return (off_t)member * (off_t)sizeof(struct roll_entry);
}

bool roll_read(int roll, uint32_t member, struct roll_entry *entry)
{
    return pread(roll, entry, sizeof(*entry), place_of(member)) == sizeof(*entry);
}

int roll_write(int roll, uint32_t member, const struct roll_entry *entry, struct sb_error *error)
{
    if (record_wrote(pwrite(roll, entry, sizeof(*entry), place_of(member)), sizeof(*entry)))
        return 0;
    return sb_fail_errno(error, "cannot record a member in %s", home.place.path);
}

static struct flock lock_of(uint32_t member, short type)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = member, .l_len = 1};
}

/* A read lock, so that the descriptor gives the member no way to write the roll. */
int roll_take_lock(const char *name, uint32_t member, struct sb_error *error)
{
    SB_AUTO_CLOSE int fd =
        openat(home.pools, file_of(name, ROLL_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    struct flock lock = lock_of(member, F_RDLCK);
    if (fd < 0 || fcntl(fd, F_OFD_SETLK, &lock) < 0)
        return sb_fail_errno(error, "cannot lock a place in pool '%s'", name);
    return sb_take_fd(&fd);
}

bool roll_lock_is_held(int roll, uint32_t member)
{
    struct flock lock = lock_of(member, F_WRLCK);
    return fcntl(roll, F_OFD_GETLK, &lock) < 0 || lock.l_type != F_UNLCK;
}
