/* A pool's shared files: the segment, and the data file of its buffers or values. */
#ifndef SB_STORE_SEGMENT_H
#define SB_STORE_SEGMENT_H

#include "common/control.h"
#include "daemon/store/record.h"
#include "shm/bag.h"

struct segment {
    struct sb_bag bag; /* bag.segment is NULL until it is mapped */
    char (*values)[SB_VALUE_SIZE];
    uint64_t stride;
    uint64_t data_offset; /* the queues come first in the data file */
    uint32_t queue_count;
    uint32_t ring_size;
    enum sb_kind kind;
    int fd;
    int data_fd;
    int members_data_fd; /* what members get; for values, it cannot write */
    int64_t work_budget;
    volatile bool faulted; /* a file was cut short under the mapping */
    LIST_ENTRY(segment) link;
};

#define SEGMENT_SUFFIX ".segment"
#define DATA_SUFFIX ".data"
#define DEV_SHM "/dev/shm"

#define RESERVE_IN_LOOP (UINT64_C(8) << 20) /* about two milliseconds; more goes to a task */

#define SEGMENT_CLOSED ((struct segment){.fd = -1, .data_fd = -1, .members_data_fd = -1})

/* From here on a truncated file reads as zeroes, and marks its segment as faulted. */
void segments_survive_truncation(void);

struct segment_path {
    char text[SB_NAME_SIZE + 64];
};

/* Of one of its two files, relative to the records' directory. */
struct segment_path segment_path(const char *name, const struct record *record, const char *suffix);
bool segment_exists(const char *name, const struct record *record);
/* True if it exists, and no process has it open. */
bool segment_is_unused(const char *name, const struct record *record);

/* Opens the files, or with `create` makes them empty. */
int segment_open(struct segment *segment, const char *name, const struct record *record,
                 const struct sb_settings *settings, bool create, struct sb_error *error);
void segment_close(struct segment *segment);
void segment_remove(const char *name, const struct record *record);

/* The memory that this many slots take. */
uint64_t segment_bytes(const struct sb_settings *settings, uint32_t slots);

/* Refuses at once what plainly cannot fit, rather than after filling the file system. */
int segment_check_room(uint64_t needed, struct sb_error *error);

/* Preallocates, so that no touch raises SIGBUS. Any thread may call it. */
int segment_reserve(const struct segment *segment, uint32_t had, uint32_t slots, bool buffers_too,
                    struct sb_error *error);
/* What is left for a client to reserve. */
struct sb_reservation segment_unreserved(const struct segment *segment, uint32_t slots);
/* Undoes a growth that failed part of the way. */
void segment_shrink(struct segment *segment, uint32_t slot_count);
/* Gives back the memory of buffers that nobody may touch. They read as zeroes afterwards. */
void segment_punch(const struct segment *segment, uint32_t first, uint32_t count);

int segment_map(struct segment *segment, uint32_t slot_count, struct sb_error *error);

/*
 * False for buffers that share pages, and so cannot be given new ones. Their dead holder's lock
 * must come free first, which the kernel delays until its AIO has ended.
 */
bool segment_can_reclaim_early(const struct segment *segment);

/* What is wrong with it, or NULL. */
const char *segment_damage(const struct segment *segment, uint64_t pool_id);

/* The bag, with its work budget refilled. */
const struct sb_bag *segment_bag(struct segment *segment);

#endif
