/* SPDX-License-Identifier: MIT */
/* One robust, process-shared mutex for each slot, each on cache lines of its own. */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "workers.h"

struct mutexes {
    unsigned count;
    struct {
        pthread_mutex_t mutex;
    } UNSHARED slots[];
};

static void *create(const struct workload *workload)
{
    struct mutexes *mutexes =
        shared_alloc(sizeof(*mutexes) + workload->slots * sizeof(mutexes->slots[0]));
    pthread_mutexattr_t robust;

    pthread_mutexattr_init(&robust);
    pthread_mutexattr_setpshared(&robust, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&robust, PTHREAD_MUTEX_ROBUST);
    mutexes->count = workload->slots;
    for (unsigned slot = 0; slot < mutexes->count; slot++)
        pthread_mutex_init(&mutexes->slots[slot].mutex, &robust);
    pthread_mutexattr_destroy(&robust);
    return mutexes;
}

ALWAYS_INLINE bool lock(void *pool, unsigned slot, bool wait)
{
    struct mutexes *mutexes = pool;
    pthread_mutex_t *mutex = &mutexes->slots[slot].mutex;
    int error = wait ? pthread_mutex_lock(mutex) : pthread_mutex_trylock(mutex);

    if (error == EOWNERDEAD)
        error = pthread_mutex_consistent(mutex);
    if (error && error != EBUSY)
        errx(EXIT_FAILURE, "locking a mutex: %s", strerror(error));
    return !error;
}

ALWAYS_INLINE void borrow(void *pool, struct held_slot *held)
{
    const struct mutexes *mutexes = pool;

    lock_any(pool, mutexes->count, held, lock);
}

ALWAYS_INLINE void give_back(void *pool, struct held_slot *held)
{
    struct mutexes *mutexes = pool;

    pthread_mutex_unlock(&mutexes->slots[held->slot].mutex);
}

static struct tally work(void *pool, const struct loop_params *loop)
{
    return timed_loop(pool, loop, borrow, give_back);
}

const struct peer peer_mutex = {
    .name = "robust mutex per slot",
    .create = create,
    .destroy = shared_free,
    .run = run_workers,
    .borrow = borrow,
    .give_back = give_back,
    .work = work,
};
