#include "daemon/store/segment.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "common/allocate.h"
#include "common/cleanup.h"
#include "common/text.h"
#include "shm/bag_ops.h"
#include "shm/queue.h"

#define WORTH_CHECKING (UINT64_C(16) << 20)
/* Enough to serve a full queue of waiters one by one: some tens of milliseconds. */
#define WORK_BUDGET (INT64_C(2) * SB_MAX_WAITERS * SB_MAX_WAITERS)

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

static size_t file_size(const struct segment *segment, uint32_t slot_count)
{
    return sb_file_size(slot_count, segment->queue_count, segment->ring_size);
}

/* Raised by the loop's own access, so the list is not being changed. */
static void on_bus_error(int number, siginfo_t *info, void *context)
{
    (void)context;
    struct segment *segment = NULL;
    LIST_FOREACH (segment, &mapped, link) {
        uint32_t count = segment->bag.capacity;
        if (blank_if_within(info->si_addr, segment->bag.segment, file_size(segment, count)) ||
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

/* A name in /dev/shm has the id, which nobody can guess. */
struct segment_path segment_path(const char *name, const struct record *record, const char *suffix)
{
    struct segment_path path;
    if (record->dev_shm_id)
        snprintf(path.text, sizeof(path.text), DEV_SHM "/slotbag-%u-%08x-%016" PRIx64 "%s",
                 geteuid(), record->dev_shm_id, record->pool_id, suffix);
    else
        snprintf(path.text, sizeof(path.text), "%s%s", name, suffix);
    return path;
}

static int open_file(const struct segment_path *path, int flags, int *fd, struct sb_error *error)
{
    int opened = file_open_own(store.pools, path->text, flags, error);
    *fd = opened < 0 ? -1 : opened;
    return opened < 0 ? opened : descriptors_check(opened, error);
}

bool segment_exists(const char *name, const struct record *record)
{
    return file_exists(store.pools, segment_path(name, record, SEGMENT_SUFFIX).text);
}

/* The kernel grants a write lease only on a file that nobody else has open or mapped. */
bool segment_is_unused(const char *name, const struct record *record)
{
    struct sb_error ignored;
    SB_AUTO_CLOSE int fd = file_open_own(
        store.pools, segment_path(name, record, SEGMENT_SUFFIX).text, O_RDWR, &ignored);
    return fd >= 0 && fcntl(fd, F_SETLEASE, F_WRLCK) == 0;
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
    struct segment_path words = segment_path(name, record, SEGMENT_SUFFIX);
    struct segment_path data = segment_path(name, record, DATA_SUFFIX);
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
    munmap(segment->bag.segment, file_size(segment, segment->bag.capacity));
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
    unlinkat(store.pools, segment_path(name, record, SEGMENT_SUFFIX).text, 0);
    unlinkat(store.pools, segment_path(name, record, DATA_SUFFIX).text, 0);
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

static int check_room(uint64_t needed, struct sb_error *error)
{
    const char *where = store.run_dir.kind == SB_USER_RUN_DIR ? DEV_SHM : store.run_dir.path;
    struct statfs system;
    if (statfs(where, &system) < 0)
        return 0;
    uint64_t room = system.f_blocks ? system.f_bavail * (uint64_t)system.f_bsize : UINT64_MAX;
    uint64_t memory =
        system.f_type == TMPFS_MAGIC && needed >= WORTH_CHECKING ? memory_available() : UINT64_MAX;
    if (needed <= room && needed <= memory)
        return 0;
    return sb_fail(error, -ENOSPC, "it does not fit: it needs %s, and %s has room for %s",
                   sb_size_text(needed).text, room < memory ? where : "memory",
                   sb_size_text(room < memory ? room : memory).text);
}

int segment_check_room(uint64_t needed, struct sb_error *error)
{
    return needed < WORTH_CHECKING ? 0 : check_room(needed, error);
}

static bool is_shorter_than(int fd, uint64_t length)
{
    struct stat status;
    return fd >= 0 && fstat(fd, &status) == 0 && (uint64_t)status.st_size < length;
}

static bool extend(int fd, uint64_t length)
{
    return !is_shorter_than(fd, length) || ftruncate(fd, (off_t)length) == 0;
}

int segment_reserve(const struct segment *segment, uint32_t had, uint32_t slots, bool buffers_too,
                    struct sb_error *error)
{
    uint64_t needed = (slots - had) * (sizeof(struct sb_slot) + segment->stride);
    bool has_buffers = sb_kind_traits(segment->kind)->has_buffers;
    int rc = check_room(needed, error);
    if (rc < 0)
        return rc;
    if (sb_allocate(segment->fd, 0, offsetof(struct sb_segment, cells) + SB_BLOCK) &&
        sb_allocate(segment->fd, offsetof(struct sb_segment, hints),
                    (slots + 63) / 64 * UINT64_C(8)) &&
        sb_allocate(segment->fd, offsetof(struct sb_segment, seats),
                    sb_seats_for(slots) * sizeof(struct sb_seat)) &&
        (!has_buffers ||
         sb_allocate(segment->fd, offsetof(struct sb_segment, spares), SB_BLOCK + SB_SPARE_SIZE)) &&
        sb_allocate(segment->fd, sb_segment_size(0), slots * sizeof(struct sb_slot)) &&
        (!segment->queue_count ||
         (sb_allocate(segment->fd, offsetof(struct sb_segment, queue_states),
                      sizeof(struct sb_queue_states)) &&
          extend(segment->fd, file_size(segment, slots)))) &&
        sb_allocate(segment->data_fd, 0, segment->data_offset) &&
        (buffers_too || !has_buffers
             ? sb_allocate(segment->data_fd, data_at(segment, had), (slots - had) * segment->stride)
             : extend(segment->data_fd, data_at(segment, slots))))
        return 0;
    return sb_fail_errno(error, "it does not fit: cannot reserve %s", sb_size_text(needed).text);
}

struct sb_reservation segment_unreserved(const struct segment *segment, uint32_t slots)
{
    uint32_t from = sb_min(atomic_load(&sb_header(&segment->bag)->reserved_slots), slots);
    return (struct sb_reservation){
        .offset = data_at(segment, from),
        .length = sb_kind_traits(segment->kind)->has_buffers ? (slots - from) * segment->stride : 0,
        .slots = slots};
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
    if (ftruncate(segment->fd, (off_t)file_size(segment, slot_count)) < 0 ||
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
    void *words = mmap(NULL, file_size(segment, slot_count), access, MAP_SHARED, segment->fd, 0);
    void *data = NULL;
    if (words != MAP_FAILED && data_size)
        data = mmap(NULL, data_size, access, MAP_SHARED, segment->data_fd, 0);
    if (words == MAP_FAILED || data == MAP_FAILED) {
        int rc = sb_fail_errno(error, "the daemon cannot map the pool's shared memory");
        if (words != MAP_FAILED)
            munmap(words, file_size(segment, slot_count));
        return rc;
    }
    unmap(segment);
    segment->bag = (struct sb_bag){
        .segment = words,
        .capacity = slot_count,
        .work_budget = &segment->work_budget,
        .queues = has_values ? NULL : data,
        .queue_count = segment->queue_count,
        .ring_size = segment->ring_size,
        .references = sb_reference_layout_for(segment->queue_count, segment->ring_size)};
    segment->values = has_values ? data : NULL;
    LIST_INSERT_HEAD(&mapped, segment, link);
    return 0;
}

bool segment_can_reclaim_early(const struct segment *segment)
{
    return segment->stride % (uint64_t)getpagesize() == 0;
}

const char *segment_damage(const struct segment *segment, uint64_t pool_id)
{
    uint32_t count = segment->bag.capacity;
    if (segment->faulted || is_shorter_than(segment->fd, file_size(segment, count)) ||
        is_shorter_than(segment->data_fd, data_at(segment, count)))
        return "its shared memory was truncated";
    return sb_bag_is_intact(&segment->bag, pool_id) ? NULL : "its shared memory was overwritten";
}

const struct sb_bag *segment_bag(struct segment *segment)
{
    segment->work_budget = WORK_BUDGET;
    return &segment->bag;
}
