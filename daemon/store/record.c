#include "daemon/store/record.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "shm/queue.h"

#define LONGEST_TAIL                                                                               \
    (MAX_DRAINS * sizeof(struct drain) + OLD_COMMANDS_SIZE +                                       \
     (size_t)COMMAND_COUNT * SB_ENVIRONMENT_SIZE + SB_SETTINGS_SIZE)
#define FIRST_ENVIRONMENT 3 /* of the parts that are written */

void record_replace(struct record *own, const struct record *record)
{
    if (own->drains.list != record->drains.list)
        free(own->drains.list);
    if (own->old_commands.bytes != record->old_commands.bytes)
        free(own->old_commands.bytes);
    *own = *record;
}

int record_write(const char *name, const struct record *record, const struct sb_settings *settings,
                 const struct environments *environments, struct sb_error *error)
{
    SB_AUTO_FREE char *packed = NULL;
    int length = sb_settings_pack(settings, &packed, error);
    if (length < 0)
        return length;
    struct record head = *record;
    head.magic = RECORD_MAGIC;
    head.format = RECORD_FORMAT;
    head.origin = settings->origin;
    head.drain_count = record->drains.count;
    head.old_commands_length = record->old_commands.length;
    struct iovec parts[FIRST_ENVIRONMENT + COMMAND_COUNT + 1] = {
        {&head, RECORD_HEAD_SIZE},
        {record->drains.list, record->drains.count * sizeof(struct drain)},
        {record->old_commands.bytes, record->old_commands.length}};
    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        head.environment_lengths[i] = environments->each[i].length;
        parts[FIRST_ENVIRONMENT + i] =
            (struct iovec){environments->each[i].bytes, environments->each[i].length};
    }
    parts[FIRST_ENVIRONMENT + COMMAND_COUNT] = (struct iovec){packed, (size_t)length};
    if (file_write(store.pools, file_of(name, SB_RECORD_SUFFIX).text, parts, SB_LENGTH(parts)))
        return 0;
    return sb_fail_errno(error, "cannot record pool '%s' in %s", name, store.run_dir.path);
}

bool record_read_head(int directory, const char *name, struct record *record)
{
    SB_AUTO_CLOSE int fd =
        openat(directory, file_of(name, SB_RECORD_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    *record = (struct record){0};
    return fd >= 0 && read(fd, record, RECORD_HEAD_SIZE) == RECORD_HEAD_SIZE &&
           record->magic == RECORD_MAGIC && record->format == RECORD_FORMAT;
}

bool record_is_of_this_boot(const struct record *record)
{
    return !memcmp(record->boot_id, store.boot_id, sizeof(store.boot_id));
}

static int unpack(const struct record *record, const char *tail, size_t length,
                  struct sb_settings *settings, struct environments *environments,
                  struct sb_error *error)
{
    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        uint32_t size = record->environment_lengths[i];
        if (!size)
            continue;
        if (size > length || tail[size - 1])
            return sb_fail(error, -EUCLEAN, "its file of settings is damaged");
        char *copy = malloc(size);
        if (!copy)
            return sb_fail_errno(error, "cannot read its file of settings");
        environments->each[i] = (struct sb_environment){memcpy(copy, tail, size), size};
        tail += size;
        length -= size;
    }
    settings->origin = record->origin;
    return sb_settings_unpack(settings, tail, length, error);
}

/* Gives how much of the tail they take. */
static int unpack_lists(struct record *record, const char *tail, size_t length,
                        struct sb_error *error)
{
    size_t drains_size = record->drain_count * sizeof(struct drain);
    size_t size = record->old_commands_length;
    if (record->drain_count > MAX_DRAINS || size > OLD_COMMANDS_SIZE || drains_size + size > length)
        return sb_fail(error, -EUCLEAN, "its file of settings is damaged");
    char *copy = size ? malloc(size) : NULL;
    if (size && !copy)
        return sb_fail_errno(error, "cannot read its file of settings");
    if (size)
        record->old_commands =
            (struct old_commands){memcpy(copy, tail + drains_size, size), (uint32_t)size};
    int rc = drains_copy(&record->drains, tail, record->drain_count, error);
    return rc < 0 ? rc : (int)(drains_size + size);
}

static int read_whole(const char *name, struct record *record, struct sb_settings *settings,
                      struct environments *environments, struct sb_error *error)
{
    SB_AUTO_FREE char *tail = malloc(LONGEST_TAIL);
    SB_AUTO_CLOSE int fd =
        openat(store.pools, file_of(name, SB_RECORD_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    struct iovec parts[] = {{record, RECORD_HEAD_SIZE}, {tail, LONGEST_TAIL}};
    *record = (struct record){0};
    ssize_t length = fd >= 0 && tail ? readv(fd, parts, SB_LENGTH(parts)) : -1;
    if (length < 0)
        return sb_fail_errno(error, "cannot read its file of settings");
    if (record->magic == RECORD_MAGIC && record->format != RECORD_FORMAT)
        return sb_fail(
            error, -EPROTO,
            "another release wrote its file of settings, in format %u; this daemon reads %u",
            record->format, RECORD_FORMAT);
    if (length < (ssize_t)RECORD_HEAD_SIZE || record->magic != RECORD_MAGIC)
        return sb_fail(error, -EUCLEAN, "its file of settings is damaged");
    size_t left = (size_t)length - RECORD_HEAD_SIZE;
    int used = unpack_lists(record, tail, left, error);
    if (used < 0)
        return used;
    int rc = unpack(record, tail + used, left - (size_t)used, settings, environments, error);
    if (rc == 0)
        rc = sb_settings_finish(settings, error);
    if (rc == 0 &&
        (record->slot_count > SB_MAX_SLOTS || record->ring_size & (record->ring_size - 1) ||
         record->ring_size > sb_ring_size_for(SB_MAX_SLOTS) ||
         (settings->text[SB_SET_QUEUES] && !record->ring_size) ||
         record->slot_count < settings->number[SB_SET_SLOTS]))
        return sb_fail(error, -EUCLEAN, "its file of settings is damaged");
    return rc;
}

int record_read(const char *name, struct record *record, struct sb_settings *settings,
                struct environments *environments, struct sb_error *error)
{
    int rc = read_whole(name, record, settings, environments, error);
    if (rc < 0)
        record_replace(record, &(struct record){0});
    return rc;
}

void record_remove(const char *name)
{
    unlinkat(store.pools, file_of(name, AGES_SUFFIX).text, 0);
    unlinkat(store.pools, file_of(name, CLAIMS_SUFFIX).text, 0);
    unlinkat(store.pools, file_of(name, JOBS_SUFFIX).text, 0);
    unlinkat(store.pools, file_of(name, JOURNAL_SUFFIX).text, 0);
    unlinkat(store.pools, file_of(name, MEMBER_TABLE_SUFFIX).text, 0);
    unlinkat(store.pools, file_of(name, SB_RECORD_SUFFIX).text, 0);
}

int record_open_beside(const char *name, const char *suffix, struct sb_error *error)
{
    SB_AUTO_CLOSE int fd = openat(store.pools, file_of(name, suffix).text,
                                  O_RDWR | O_CREAT | O_CLOEXEC, KEPT_FILE_MODE);
    if (fd < 0)
        return sb_fail_errno(error, "cannot open %s%s in %s", name, suffix, store.run_dir.path);
    int rc = descriptors_check(fd, error);
    return rc < 0 ? rc : sb_take_fd(&fd);
}
