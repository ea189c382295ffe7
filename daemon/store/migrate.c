/*
 * From format 1, of release 0.1.0. Its layouts are frozen here, and nowhere else knows them.
 *
 * The words are copied to a new segment, and the data file stays as it is. Processes that run the
 * old code keep the old segment, whose words are frozen first, so all that they try gives an error.
 * They stay members, and what they held comes back when they exit. The record is converted last.
 */
#include "daemon/store/migrate.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "common/cleanup.h"
#include "common/list.h"
#include "daemon/os/log.h"
#include "daemon/store/guard.h"
#include "daemon/store/member_table.h"
#include "daemon/store/segment.h"
#include "shm/bag_ops.h"
#include "shm/hint.h"

struct record_1 {
    uint64_t magic;
    uint32_t format;
    uint32_t slot_count;
    uint64_t pool_id;
    uint32_t in_dev_shm;
    uint32_t paused;
    uint32_t uid;
    uint32_t gid;
    uint32_t has_lifecycle;
    uint32_t destroying;
    uint32_t ring_size;
    uint32_t origin;
    char boot_id[40];
};

struct member_1 {
    uint32_t incarnation;
    uint32_t flags;
    uint64_t pid_namespace;
    uint64_t time_namespace;
    struct identity process; /* of a job that has started, its command */
    struct identity keeper;  /* that command's parent, whoever it was */
    uint32_t has_keeper;
    uint32_t uid;
    char label[64];
    char unused[80];
};

struct slot_1 {
    _Atomic uint64_t word;
    uint64_t bound_word;
    uint32_t bound_tid;
    uint32_t order;
    uint32_t uses;
    uint32_t serial;
    uint64_t message_headers[2][2];
};

struct segment_1 {
    uint64_t magic;
    uint32_t layout_version;
    alignas(16) uint64_t pool_id;
    uint64_t patience_ns;
    uint32_t slot_count;
    uint32_t slot_limit;
    uint32_t paused;
    _Atomic uint32_t closed;
    alignas(64) uint64_t next_ticket;
    uint64_t waits;
    uint64_t timeouts;
    uint64_t reclaimed;
    alignas(256) _Atomic uint32_t policy;
    uint32_t lifecycle[5];
    _Atomic uint32_t failing;
    char cause[200];
    alignas(4096) uint8_t marks[4096];
    char cells_and_hints[0x60000];
    struct slot_1 slots[];
};

_Static_assert(sizeof(struct record_1) == 96 && sizeof(struct member_1) == 256, "format 1");
_Static_assert(offsetof(struct segment_1, slots) == 0x62000, "layout 1");

#define FAIL_FAST_1 0x200u
#define CONVERTED 0x80000000u /* in a member's flags */

/* States that the old code has no step out of. A free word is an idle one with no queue. */
#define FROZEN_IDLE 6u
#define FROZEN_HELD 7u
#define NO_QUEUE (SB_OWNER_LIMIT - 1)

static uint64_t with_state(uint64_t word, uint64_t state, uint64_t owner)
{
    return (word & (SB_GENERATION_MASK | SB_LEASE_FLAGS_MASK)) | owner << SB_OWNER_SHIFT | state;
}

static uint64_t frozen(uint64_t word)
{
    if (sb_word_has_holder(word))
        return with_state(word, FROZEN_HELD, sb_word_owner(word));
    if (sb_word_state(word) == SB_QUEUED)
        return with_state(word, FROZEN_IDLE, sb_word_owner(word));
    if (sb_word_state(word) == SB_FREE || sb_word_state(word) == SB_OFFERED)
        return with_state(word, FROZEN_IDLE, NO_QUEUE);
    return word;
}

static uint64_t thawed(uint64_t word)
{
    uint32_t owner = sb_word_owner(word);
    if ((word & SB_STATE_MASK) == FROZEN_HELD)
        return with_state(word, SB_HELD, owner);
    if ((word & SB_STATE_MASK) != FROZEN_IDLE)
        return word;
    return owner == NO_QUEUE ? with_state(word, SB_FREE, 0) : with_state(word, SB_QUEUED, owner);
}

/* WANTED sends a holder that cycles at full speed to the slow path.
 */
static uint64_t freeze(_Atomic uint64_t *word)
{
    uint64_t seen = atomic_load(word);
    for (int tries = 0; tries < 1024 && !atomic_compare_exchange_strong(word, &seen, frozen(seen));
         tries++)
        seen = atomic_fetch_or(word, SB_WANTED) | SB_WANTED;
    return frozen(seen);
}

/* Only a borrower can be given a cause. Senders and receivers heed nothing but `closed`. */
static void turn_old_code_away(struct segment_1 *old, bool has_queues)
{
    strcpy(old->cause, "slotbag was upgraded; run this program again");
    atomic_store(&old->failing, 1);
    atomic_fetch_or(&old->policy, FAIL_FAST_1);
    atomic_fetch_or(&old->closed, has_queues);
}

static void copy_words(struct segment_1 *old, const struct sb_bag *bag, const struct record *record)
{
    struct sb_header *header = sb_header(bag);
    sb_bag_grow(bag, record->slot_count);
    for (uint32_t index = 0; index < record->slot_count; index++) {
        struct slot_1 *from = &old->slots[index];
        struct sb_slot *to = sb_slot_at(bag, index);
        to->word = thawed(freeze(&from->word));
        to->bound_word = from->bound_word;
        to->bound_tid = from->bound_tid;
        to->order = from->order;
        to->uses = from->uses;
        to->serial = from->serial;
        for (size_t side = 0; side < SB_LENGTH(to->message_headers); side++) {
            to->message_headers[side].address = from->message_headers[side][0];
            to->message_headers[side].ticket = from->message_headers[side][1];
        }
        if (sb_word_generation(to->word))
            header->slot_high_water = index + 1;
        if (sb_word_state(to->word) == SB_FREE)
            sb_hint_set(bag, index);
    }
    for (size_t member = 0; member < SB_LENGTH(old->marks); member++)
        bag->segment->member_flags[member] = old->marks[member];
    header->reserved_slots = old->slot_limit;
    header->next_ticket = old->next_ticket;
    header->counters.waits = old->waits;
    header->counters.timeouts = old->timeouts;
    header->counters.reclaimed = old->reclaimed;
    sb_bag_format(bag, record->pool_id);
}

static struct segment_path old_path(const char *name, const struct record *record,
                                    const char *suffix)
{
    struct segment_path path = segment_path(name, record, suffix);
    if (record->dev_shm_id)
        snprintf(path.text, sizeof(path.text), DEV_SHM "/slotbag-%u-%016" PRIx64 "%s", geteuid(),
                 record->pool_id, suffix);
    return path;
}

static int write_segment(struct segment_1 *old, const char *name, const struct record *record,
                         const struct sb_settings *settings, struct sb_error *error)
{
    struct segment_path draft = segment_path(name, record, ".draft");
    struct segment segment = SEGMENT_CLOSED; /* of words alone */
    segment.kind = sb_kind_traits(settings->kind)->has_buffers ? settings->kind : SB_DEFAULT_KIND;
    segment.queue_count = (uint32_t)settings->number[SB_SET_QUEUES];
    segment.ring_size = record->ring_size;
    segment.fd = file_open_own(store.pools, draft.text, O_RDWR | O_CREAT | O_TRUNC, error);
    int rc = segment.fd < 0 ? segment.fd
                            : segment_reserve(&segment, 0, record->slot_count, false, error);
    if (rc == 0)
        rc = segment_map(&segment, record->slot_count, error);
    if (rc == 0) {
        turn_old_code_away(old, settings->text[SB_SET_QUEUES]);
        copy_words(old, segment_bag(&segment), record);
    }
    if (rc == 0 && renameat(store.pools, draft.text, store.pools,
                            segment_path(name, record, SEGMENT_SUFFIX).text) < 0)
        rc = sb_fail_errno(error, "cannot rename %s", draft.text);
    segment_close(&segment);
    unlinkat(store.pools, draft.text, 0);
    return rc;
}

/* One that is missing or damaged is left for adoption to find so. */
static int convert_segment(const char *name, const struct record *record,
                           const struct sb_settings *settings, struct sb_error *error)
{
    struct segment_path path = old_path(name, record, SEGMENT_SUFFIX);
    SB_AUTO_CLOSE int fd = file_open_own(store.pools, path.text, O_RDWR, error);
    if (fd < 0 && fd != -ENOENT && fd != -EACCES)
        return fd;
    size_t size = sizeof(struct segment_1) + record->slot_count * sizeof(struct slot_1);
    int rc = 0;
    if (fd >= 0 && lseek(fd, 0, SEEK_END) >= (off_t)size) {
        struct segment_1 *old = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (old == MAP_FAILED)
            return sb_fail_errno(error, "cannot map %s", path.text);
        if (old->magic == SB_MAGIC && old->layout_version == 1 && old->pool_id == record->pool_id)
            rc = write_segment(old, name, record, settings, error);
        munmap(old, size);
    }
    if (rc < 0 || !record->dev_shm_id)
        return rc;
    unlinkat(store.pools, path.text, 0);
    if (rename(old_path(name, record, DATA_SUFFIX).text,
               segment_path(name, record, DATA_SUFFIX).text) < 0 &&
        errno != ENOENT)
        return sb_fail_errno(error, "cannot rename its data file");
    return 0;
}

/* In place, since the members' locks are on this file. The "keeper" may have been init. */
static int convert_members(const char *name, struct sb_error *error)
{
    SB_AUTO_CLOSE int member_table =
        file_open_own(store.pools, file_of(name, MEMBER_TABLE_SUFFIX).text, O_RDWR, error);
    int rc = member_table < 0 && member_table != -ENOENT ? member_table : 0;
    struct member_1 old;
    for (uint32_t index = 0; rc == 0 && read(member_table, &old, sizeof(old)) == sizeof(old);
         index++) {
        if (!old.incarnation || old.flags & CONVERTED)
            continue;
        bool has_keeper =
            old.has_keeper && (!memcmp(old.keeper.comm, "lease-keeper", sizeof("lease-keeper")) ||
                               !memcmp(old.keeper.comm, "slotbag", sizeof("slotbag")));
        struct member_entry entry = {.incarnation = old.incarnation,
                                     .flags = old.flags | CONVERTED,
                                     .pid_namespace = old.pid_namespace,
                                     .time_namespace = old.time_namespace,
                                     .process = has_keeper ? old.keeper : old.process,
                                     .command = old.process,
                                     .has_command = old.has_keeper,
                                     .uid = old.uid};
        memcpy(entry.label, old.label, sizeof(old.label));
        rc = member_table_write(member_table, index, &entry, error);
    }
    return rc;
}

/* In a list of values only commas were special. */
static int convert_settings(const char *packed, size_t length, struct sb_settings *settings,
                            struct sb_error *error)
{
    static const char values[] = "values=";
    int rc = length && packed[length - 1]
                 ? sb_fail(error, -EUCLEAN, "its file of settings is damaged")
                 : 0;
    for (const char *pair = packed; rc == 0 && pair < packed + length; pair += strlen(pair) + 1) {
        if (strncmp(pair, values, strlen(values)) != 0) {
            rc = sb_settings_put_pair(settings, pair, error);
            continue;
        }
        SB_AUTO_FREE char *list = sb_list_quote_items(pair + strlen(values));
        rc = list ? sb_settings_put(settings, SB_SET_VALUES, list, error)
                  : sb_fail(error, -ENOMEM, "the daemon is out of memory");
    }
    return rc;
}

/* Commands ran in / with the daemon's environment: the old daemon's, if that was left for us. */
static int convert_environments(const struct sb_settings *settings,
                                struct environments *environments, struct sb_error *error)
{
    static const char directory_and_umask[] = "/\0"
                                              "22";
    SB_AUTO_FREE char *bytes = malloc(SB_ENVIRONMENT_SIZE);
    SB_AUTO_CLOSE int fd = openat(store.pools, SB_PREDECESSOR_FILE, O_RDONLY | O_CLOEXEC);
    size_t start = sizeof(directory_and_umask);
    ssize_t length = bytes ? read(fd, bytes + start, SB_ENVIRONMENT_SIZE - start) : -1;
    if (length <= 0 || bytes[start + (size_t)length - 1])
        return environments_set(environments, settings, &store.environment, error);
    memcpy(bytes, directory_and_umask, start);
    struct sb_environment left = {bytes, (uint32_t)(start + (size_t)length)};
    return environments_set(environments, settings, &left, error);
}

static struct record convert_record(const struct record_1 *old)
{
    struct record record = {.slot_count = old->slot_count,
                            .pool_id = old->pool_id,
                            .dev_shm_id = old->in_dev_shm ? store.parent_id : 0,
                            .paused = old->paused,
                            .uid = old->uid,
                            .gid = old->gid,
                            .has_lifecycle = old->has_lifecycle,
                            .destroying = old->destroying ? DESTROYING : NOT_DESTROYING,
                            .ring_size = old->ring_size,
                            .guard_id = guard_new_id()};
    memcpy(record.boot_id, old->boot_id, sizeof(old->boot_id));
    return record;
}

int migrate_pool(const char *name, struct sb_error *error)
{
    struct record_1 old;
    SB_AUTO_FREE char *packed = malloc(SB_SETTINGS_SIZE);
    SB_AUTO_CLOSE int fd =
        openat(store.pools, file_of(name, SB_RECORD_SUFFIX).text, O_RDONLY | O_CLOEXEC);
    struct iovec parts[] = {{&old, sizeof(old)}, {packed, SB_SETTINGS_SIZE}};
    ssize_t length = fd >= 0 && packed ? readv(fd, parts, SB_LENGTH(parts)) : -1;
    if (length < (ssize_t)sizeof(old) || old.magic != RECORD_MAGIC || old.format != 1 ||
        old.slot_count > SB_MAX_SLOTS)
        return 0;
    struct record record = convert_record(&old);
    SB_AUTO_SETTINGS struct sb_settings settings = {.origin = old.origin};
    __attribute__((cleanup(environments_free))) struct environments environments = {0};
    int rc = convert_settings(packed, (size_t)length - sizeof(old), &settings, error);
    if (rc == 0)
        rc = sb_settings_finish(&settings, error);
    if (rc == 0)
        rc = convert_environments(&settings, &environments, error);
    if (rc == 0)
        rc = convert_segment(name, &record, &settings, error);
    if (rc == 0)
        rc = convert_members(name, error);
    if (rc == 0)
        rc = record_write(name, &record, &settings, &environments, error);
    if (rc < 0)
        return sb_fail(error, rc, "it cannot be converted from format 1: %s", error->text);
    log_line("pool %s: converted from format 1", name);
    return 0;
}
