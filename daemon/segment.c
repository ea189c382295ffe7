#include "daemon/segment.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "shm/cleanup.h"
#include "shm/queue.h"
#include "shm/text.h"

#define SEGMENT_SUFFIX ".segment"
#define DATA_SUFFIX ".data"
#define DEV_SHM "/dev/shm"
#define RESERVE_STEP (UINT64_C(64) << 20)
#define WORTH_CHECKING (UINT64_C(16) << 20)
/* Enough to serve a full line of waiters one by one: some tens of milliseconds. */
#define EFFORT (INT64_C(2) * SB_MAX_WAITERS * SB_MAX_WAITERS)

static LIST_HEAD(, segment) mapped;

static bool blank_if_within(const void *address, void *start, size_t length)
{
    return start && (uintptr_t)address - (uintptr_t)start < length &&
           mmap(start, length, PROT_READ | PROT_WRITE,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
}

static size_t values_size(uint32_t slot_count)
{
    return (size_t)slot_count * SB_VALUE_SIZE;
}

/* Raised by the loop's own access, so the list is not being changed. */
static void on_bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    struct segment *segment = NULL;
    LIST_FOREACH (segment, &mapped, link) {
        uint32_t count = segment->bag.capacity;
        if (blank_if_within(info->si_addr, segment->bag.segment, sb_segment_size(count)) ||
            blank_if_within(info->si_addr, segment->bag.queues, segment->data_offset) ||
            blank_if_within(info->si_addr, segment->values, values_size(count))) {
            segment->faulted = true;
            return;
        }
    }
    signal(number, SIG_DFL);
    raise(number);
}

void segments_survive_truncation(void)
{
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO};
    sigaction(SIGBUS, &action, NULL);
}

struct path {
    char text[SB_NAME_SIZE + 64];
};

/* Relative to the records' directory. A name in /dev/shm has the id, which nobody can guess. */
static struct path path_of(const char *name, const struct record *record, const char *suffix)
{
    struct path path;
    if (record->in_dev_shm)
        snprintf(path.text, sizeof(path.text), DEV_SHM "/slotbag-%u-%016" PRIx64 "%s", geteuid(),
                 record->pool_id, suffix);
    else
        snprintf(path.text, sizeof(path.text), "%s%s", name, suffix);
    return path;
}

static int open_file(const struct path *path, int flags, int *fd, struct sb_error *error)
{
    *fd = openat(home.pools, path->text, flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
    struct stat status;
    if (*fd < 0 || fstat(*fd, &status) < 0)
        return sb_fail_errno(error, "cannot open %s", path->text);
    if (status.st_uid != geteuid() || !S_ISREG(status.st_mode))
        return sb_fail(error, -EACCES, "%s is not the daemon's own file", path->text);
    return home_check_descriptor(*fd, error);
}

static uint64_t round_up(uint64_t size, uint64_t unit)
{
    return (size + unit - 1) / unit * unit;
}

static uint64_t data_at(const struct segment *segment, uint32_t index)
{
    return segment->data_offset + index * segment->stride;
}

/* Buffers are aligned to a cache line, and to a page from a page's size up. */
static uint64_t stride_of(const struct sb_settings *settings)
{
    if (sb_kind_traits(settings->kind)->has_values)
        return SB_VALUE_SIZE;
    uint64_t size = settings->number[SB_SET_SIZE];
    uint64_t page = (uint64_t)getpagesize();
    return round_up(size, size >= page ? page : SB_CACHE_LINE);
}

int segment_open(struct segment *segment, const char *name, const struct record *record,
                 const struct sb_settings *settings, bool create, struct sb_error *error)
{
    *segment = SEGMENT_CLOSED;
    segment->kind = settings->kind;
    segment->stride = stride_of(settings);
    segment->queue_count = (uint32_t)settings->number[SB_SET_QUEUES];
    segment->ring_size = record->ring_size;
    segment->data_offset =
        round_up(sb_queues_size(segment->queue_count, segment->ring_size), (uint64_t)getpagesize());
    if (create)
        segment_remove(name, record);
    int flags = O_RDWR | (create ? O_CREAT | O_EXCL : 0);
    struct path words = path_of(name, record, SEGMENT_SUFFIX);
    struct path data = path_of(name, record, DATA_SUFFIX);
    int rc = open_file(&words, flags, &segment->fd, error);
    if (rc == 0 && segment->stride)
        rc = open_file(&data, flags, &segment->data_fd, error);
    if (rc == 0 && segment->stride)
        rc = open_file(&data, sb_kind_traits(segment->kind)->has_values ? O_RDONLY : O_RDWR,
                       &segment->members_data_fd, error);
    if (rc < 0)
        segment_close(segment);
    return rc;
}

static void unmap(struct segment *segment)
{
    if (!segment->bag.segment)
        return;
    LIST_REMOVE(segment, link);
    munmap(segment->bag.segment, sb_segment_size(segment->bag.capacity));
    if (segment->values)
        munmap(segment->values, values_size(segment->bag.capacity));
    if (segment->bag.queues)
        munmap(segment->bag.queues, segment->data_offset);
    segment->bag = (struct sb_bag){0};
    segment->values = NULL;
}

void segment_close(struct segment *segment)
{
    unmap(segment);
    sb_close(&segment->fd);
    sb_close(&segment->data_fd);
    sb_close(&segment->members_data_fd);
}

void segment_remove(const char *name, const struct record *record)
{
    unlinkat(home.pools, path_of(name, record, SEGMENT_SUFFIX).text, 0);
    unlinkat(home.pools, path_of(name, record, DATA_SUFFIX).text, 0);
}

uint64_t segment_bytes(const struct sb_settings *settings, uint32_t slots)
{
    return slots * (sizeof(struct sb_slot) + stride_of(settings));
}

/* A tmpfs may be mounted larger than the memory behind it, and filling it wakes the OOM killer. */
static uint64_t memory_available(void)
{
    FILE *file = fopen("/proc/meminfo", "re");
    if (!file)
        return UINT64_MAX;
    uint64_t kib = 0;
    for (char line[128]; fgets(line, sizeof(line), file);)
        if (!strncmp(line, "MemAvailable:", 13) || !strncmp(line, "SwapFree:", 9))
            kib += strtoull(strchr(line, ':') + 1, NULL, 10);
    fclose(file);
    return kib * 1024;
}

int segment_check_room(uint64_t needed, struct sb_error *error)
{
    const char *where = home.place.kind == SB_USER_PLACE ? DEV_SHM : home.place.path;
    struct statfs system;
    if (needed < WORTH_CHECKING || statfs(where, &system) < 0)
        return 0;
    uint64_t room = system.f_blocks ? system.f_bavail * (uint64_t)system.f_bsize : UINT64_MAX;
    uint64_t memory = system.f_type == TMPFS_MAGIC ? memory_available() : UINT64_MAX;
    if (needed <= room && needed <= memory)
        return 0;
    return sb_fail(error, -ENOSPC, "it does not fit: it needs %s, and %s has room for %s",
                   sb_size_words(needed).text, room < memory ? where : "memory",
                   sb_size_words(room < memory ? room : memory).text);
}

/* In steps, since tmpfs undoes a whole call that is interrupted. */
static bool allocate(int fd, uint64_t start, uint64_t length)
{
    for (uint64_t done = 0; done < length; done += RESERVE_STEP) {
        uint64_t step = length - done < RESERVE_STEP ? length - done : RESERVE_STEP;
        if (TEMP_FAILURE_RETRY(fallocate(fd, 0, (off_t)(start + done), (off_t)step)) < 0)
            return false;
    }
    return true;
}

int segment_reserve(const struct segment *segment, uint32_t had, uint32_t slots,
                    struct sb_error *error)
{
    uint64_t needed = (slots - had) * (sizeof(struct sb_slot) + segment->stride);
    int rc = segment_check_room(needed, error);
    if (rc < 0)
        return rc;
    if (allocate(segment->fd, 0, offsetof(struct sb_segment, cells) + SB_BLOCK) &&
        allocate(segment->fd, offsetof(struct sb_segment, hints),
                 (slots + 63) / 64 * UINT64_C(8)) &&
        (segment->kind != SB_BUFFER_POOL ||
         allocate(segment->fd, offsetof(struct sb_segment, spares), SB_BLOCK + SB_SPARE_SIZE)) &&
        allocate(segment->fd, sb_segment_size(0), slots * sizeof(struct sb_slot)) &&
        allocate(segment->data_fd, 0, segment->data_offset) &&
        allocate(segment->data_fd, data_at(segment, had), (slots - had) * segment->stride))
        return 0;
    return sb_fail_errno(error, "it does not fit: cannot reserve %s", sb_size_words(needed).text);
}

int segment_reserve_buffer(const struct segment *segment, uint32_t index, struct sb_error *error)
{
    int rc = segment_check_room(segment->stride, error);
    if (rc < 0 || allocate(segment->data_fd, data_at(segment, index), segment->stride))
        return rc;
    return sb_fail_errno(error, "cannot reserve a buffer of %s",
                         sb_size_words(segment->stride).text);
}

static void punch(int fd, uint64_t start, uint64_t length)
{
    if (length)
        fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)start, (off_t)length);
}

void segment_shrink(struct segment *segment, uint32_t slot_count)
{
    struct sb_error error;
    if (segment->bag.capacity > slot_count && segment_map(segment, slot_count, &error) < 0)
        return;
    if (ftruncate(segment->fd, (off_t)sb_segment_size(slot_count)) < 0 ||
        (segment->stride && ftruncate(segment->data_fd, (off_t)data_at(segment, slot_count)) < 0))
        return; /* the room stays taken, which harms nothing else */
    size_t hints = offsetof(struct sb_segment, hints) + (slot_count + 63) / 64 * sizeof(uint64_t);
    punch(segment->fd, hints, sb_segment_size(0) - hints);
}

void segment_punch(const struct segment *segment, uint32_t first, uint32_t count)
{
    punch(segment->data_fd, data_at(segment, first), count * segment->stride);
}

int segment_map(struct segment *segment, uint32_t slot_count, struct sb_error *error)
{
    int access = PROT_READ | PROT_WRITE;
    bool has_values = sb_kind_traits(segment->kind)->has_values;
    size_t data_size = has_values ? values_size(slot_count) : segment->data_offset;
    void *words = mmap(NULL, sb_segment_size(slot_count), access, MAP_SHARED, segment->fd, 0);
    void *data = NULL;
    if (words != MAP_FAILED && data_size)
        data = mmap(NULL, data_size, access, MAP_SHARED, segment->data_fd, 0);
    if (words == MAP_FAILED || data == MAP_FAILED) {
        int rc = sb_fail_errno(error, "the daemon cannot map it");
        if (words != MAP_FAILED)
            munmap(words, sb_segment_size(slot_count));
        return rc;
    }
    unmap(segment);
    segment->bag = (struct sb_bag){.segment = words,
                                   .capacity = slot_count,
                                   .effort = &segment->effort,
                                   .queues = has_values ? NULL : data,
                                   .queue_count = segment->queue_count,
                                   .ring_size = segment->ring_size};
    segment->values = has_values ? data : NULL;
    LIST_INSERT_HEAD(&mapped, segment, link);
    return 0;
}

bool segment_can_reclaim_early(const struct segment *segment)
{
    return segment->stride % (uint64_t)getpagesize() == 0;
}

static bool is_shorter_than(int fd, uint64_t length)
{
    struct stat status;
    return fd >= 0 && fstat(fd, &status) == 0 && (uint64_t)status.st_size < length;
}

const char *segment_damage(const struct segment *segment, uint64_t pool_id)
{
    uint32_t count = segment->bag.capacity;
    if (segment->faulted || is_shorter_than(segment->fd, sb_segment_size(count)) ||
        is_shorter_than(segment->data_fd, data_at(segment, count)))
        return "its segment was truncated";
    return sb_bag_is_intact(&segment->bag, pool_id) ? NULL : "its segment was overwritten";
}

const struct sb_bag *segment_bag(struct segment *segment)
{
    segment->effort = EFFORT;
    return &segment->bag;
}
