#include "daemon/store/claims_file.h"

#include <fcntl.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/store/record.h"

#define CLAIMS_MAGIC UINT64_C(0x736d69616c636273) /* "sbclaims" */
#define CLAIMS_FORMAT 1u
#define STRIDE 512 /* of the head and of each claim, so that none crosses a page */

/* What no copy of the file has, even one that gets the inode of a removed original. */
struct original {
    char boot_id[BOOT_ID_SIZE];
    uint64_t device;
    uint64_t inode;
    int64_t born_ns; /* 0 if its file system does not say */
};

struct head {
    uint64_t magic;
    uint64_t format;
    struct original original;
    uint64_t instance;
    struct cluster_memory memory;
};

_Static_assert(sizeof(struct head) == 136 && sizeof(struct cluster_claim) == 272,
               "the format of the claims changed");

static struct original original_of(int fd)
{
    struct statx status = {0};
    statx(fd, "", AT_EMPTY_PATH, STATX_INO | STATX_BTIME, &status);
    struct original original = {
        .device = (uint64_t)status.stx_dev_major << 32 | status.stx_dev_minor,
        .inode = status.stx_ino,
        .born_ns = status.stx_btime.tv_sec * SB_SECOND + status.stx_btime.tv_nsec};
    memcpy(original.boot_id, store.boot_id, sizeof(original.boot_id));
    return original;
}

static off_t offset_of(uint32_t position)
{
    return ((off_t)position + 1) * STRIDE;
}

static int fail(struct sb_error *error)
{
    return sb_fail_errno(error, "cannot record which slots this host has, in %s",
                         store.run_dir.path);
}

void claims_file_open(struct claims_file *file, const char *pool)
{
    *file = (struct claims_file){.fd = -1};
    SB_AUTO_CLOSE int fd =
        openat(store.pools, file_of(pool, CLAIMS_SUFFIX).text, O_RDWR | O_CLOEXEC);
    struct head head;
    if (fd < 0 || read(fd, &head, sizeof(head)) != sizeof(head))
        return;
    struct original original = original_of(fd);
    if (head.magic == CLAIMS_MAGIC && head.format == CLAIMS_FORMAT &&
        !memcmp(&head.original, &original, sizeof(original)))
        *file = (struct claims_file){sb_take_fd(&fd), head.instance, head.memory};
}

int claims_file_create(struct claims_file *file, const char *pool, struct sb_error *error)
{
    unlinkat(store.pools, file_of(pool, CLAIMS_SUFFIX).text, 0);
    int fd = record_open_beside(pool, CLAIMS_SUFFIX, error);
    file->fd = fd < 0 ? -1 : fd;
    return fd < 0 ? fd : 0;
}

int claims_file_write_head(const struct claims_file *file, struct sb_error *error)
{
    struct head head = {CLAIMS_MAGIC, CLAIMS_FORMAT, original_of(file->fd), file->instance,
                        file->memory};
    return file_wrote(pwrite(file->fd, &head, sizeof(head), 0), sizeof(head)) ? 0 : fail(error);
}

bool claims_file_read(const struct claims_file *file, uint32_t position,
                      struct cluster_claim *claim)
{
    bool is_whole = pread(file->fd, claim, sizeof(*claim), offset_of(position)) == sizeof(*claim);
    claim->value[SB_VALUE_SIZE - 1] = '\0';
    return is_whole;
}

int claims_file_write(const struct claims_file *file, uint32_t position,
                      const struct cluster_claim *claim, struct sb_error *error)
{
    return file_wrote(pwrite(file->fd, claim, sizeof(*claim), offset_of(position)), sizeof(*claim))
               ? 0
               : fail(error);
}

int claims_file_truncate(const struct claims_file *file, uint32_t count, struct sb_error *error)
{
    return ftruncate(file->fd, offset_of(count)) == 0 ? 0 : fail(error);
}
