/* SPDX-License-Identifier: MIT */
#include "os.h"

#include <err.h>
#include <errno.h>
#include <ftw.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>

enum {
    WALK_DESCRIPTORS = 8
};

struct shared_block {
    size_t mapped_bytes;
    char memory[] UNSHARED;
};

void sleep_ns(int64_t duration_ns)
{
    struct timespec left = sb_timespec(duration_ns);

    while (nanosleep(&left, &left) != 0 && errno == EINTR)
        continue;
}

void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count, size);

    if (!memory)
        err(EXIT_FAILURE, "calloc");
    return memory;
}

char *format(const char *pattern, ...)
{
    va_list arguments;
    char *text;

    va_start(arguments, pattern);
    int length = vasprintf(&text, pattern, arguments);
    va_end(arguments);
    if (length < 0)
        err(EXIT_FAILURE, "vasprintf");
    return text;
}

void *shared_alloc(size_t size)
{
    size_t bytes = sizeof(struct shared_block) + size;
    struct shared_block *block =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

    if (block == MAP_FAILED)
        err(EXIT_FAILURE, "mmap");
    block->mapped_bytes = bytes;
    return block->memory;
}

void shared_free(void *memory)
{
    struct shared_block *block = (struct shared_block *)memory - 1;

    munmap(block, block->mapped_bytes);
}

char *scratch_create(void)
{
    char *path = format("/dev/shm/slotbag-bench.XXXXXX");

    if (!mkdtemp(path))
        err(EXIT_FAILURE, "%s", path);
    return path;
}

static void walk(const char *path,
                 int (*visit)(const char *, const struct stat *, int, struct FTW *))
{
    if (nftw(path, visit, WALK_DESCRIPTORS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT) != 0)
        err(EXIT_FAILURE, "%s", path);
}

static int remove_entry(const char *path, const struct stat *file, int type, struct FTW *position)
{
    (void)file, (void)type, (void)position;
    return remove(path);
}

void scratch_remove(const char *path)
{
    walk(path, remove_entry);
}

/* nftw() passes no argument to its visitor. */
static int64_t walked_bytes;

static int count_entry(const char *path, const struct stat *file, int type, struct FTW *position)
{
    (void)path, (void)type, (void)position;
    walked_bytes += file->st_blocks * S_BLKSIZE;
    return 0;
}

int64_t scratch_bytes(const char *path)
{
    walked_bytes = 0;
    walk(path, count_entry);
    return walked_bytes;
}

const char *process_status(pid_t pid, const char *key)
{
    static char line[256];
    char *path = format("/proc/%d/status", pid);
    FILE *status = fopen(path, "re");

    if (!status)
        err(EXIT_FAILURE, "%s", path);
    do {
        if (!fgets(line, sizeof(line), status))
            errx(EXIT_FAILURE, "%s has no %s", path, key);
    } while (strncmp(line, key, strlen(key)) != 0);
    fclose(status);
    free(path);

    const char *value = line + strlen(key);
    return value + strspn(value, " \t");
}

char *find_built(const char *name)
{
    char *self = realpath("/proc/self/exe", NULL);

    if (!self)
        err(EXIT_FAILURE, "/proc/self/exe");

    char *path = format("%s/%s", dirname(self), name);
    free(self);
    if (access(path, F_OK) == 0)
        return path;
    free(path);
    return NULL;
}
