/* SPDX-License-Identifier: MIT */
/* flock(2) on one tmpfs file for each slot. A worker keeps the files open. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/file.h>

#include "child.h"
#include "workers.h"

struct lock_files {
    char *directory;
    pid_t cleanup_pid;
    unsigned count;
    int fds[]; /* this worker's */
};

static void remove_directory(void *path)
{
    scratch_remove(path);
}

static void *create(const struct workload *workload)
{
    struct lock_files *files = allocate(1, sizeof(*files) + workload->slots * sizeof(int));

    files->directory = scratch_create();
    files->cleanup_pid = cleanup_start(remove_directory, files->directory);
    files->count = workload->slots;
    return files;
}

static void destroy(void *pool)
{
    struct lock_files *files = pool;

    cleanup_finish(files->cleanup_pid);
    free(files->directory);
    free(files);
}

static void join(void *pool, unsigned worker)
{
    struct lock_files *files = pool;

    (void)worker;
    for (unsigned slot = 0; slot < files->count; slot++) {
        char *path = format("%s/%u", files->directory, slot);

        files->fds[slot] = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        if (files->fds[slot] < 0)
            err(EXIT_FAILURE, "%s", path);
        free(path);
    }
}

ALWAYS_INLINE bool lock(void *pool, unsigned slot, bool wait)
{
    const struct lock_files *files = pool;

    if (flock(files->fds[slot], wait ? LOCK_EX : LOCK_EX | LOCK_NB) == 0)
        return true;
    if (errno != EWOULDBLOCK)
        err(EXIT_FAILURE, "flock");
    return false;
}

ALWAYS_INLINE void borrow(void *pool, struct held_slot *held)
{
    const struct lock_files *files = pool;

    lock_any(pool, files->count, held, lock);
}

ALWAYS_INLINE void give_back(void *pool, struct held_slot *held)
{
    const struct lock_files *files = pool;

    flock(files->fds[held->slot], LOCK_UN);
}

static struct tally work(void *pool, const struct loop_params *loop)
{
    return timed_loop(pool, loop, borrow, give_back);
}

const struct peer peer_flock = {
    .name = "flock",
    .create = create,
    .destroy = destroy,
    .run = run_workers,
    .join = join,
    .borrow = borrow,
    .give_back = give_back,
    .work = work,
};
