/* SPDX-License-Identifier: MIT */
/* A System V semaphore with SEM_UNDO. It only counts, and cannot say which slot is whose. */
#include <err.h>
#include <stdlib.h>
#include <sys/sem.h>

#include "child.h"
#include "workers.h"

struct semaphore {
    int id;
    pid_t cleanup_pid;
};

static void remove_semaphore(void *pool)
{
    const struct semaphore *semaphore = pool;

    semctl(semaphore->id, 0, IPC_RMID);
}

ALWAYS_INLINE void add(const struct semaphore *semaphore, short amount, short flags)
{
    if (semop(semaphore->id, &(struct sembuf){.sem_op = amount, .sem_flg = flags}, 1) != 0)
        err(EXIT_FAILURE, "semop");
}

static void *create(const struct workload *workload)
{
    struct semaphore *semaphore = allocate(1, sizeof(*semaphore));

    semaphore->id = semget(IPC_PRIVATE, 1, 0600);
    if (semaphore->id < 0)
        err(EXIT_FAILURE, "semget");
    semaphore->cleanup_pid = cleanup_start(remove_semaphore, semaphore);
    add(semaphore, (short)workload->slots, 0);
    return semaphore;
}

static void destroy(void *pool)
{
    struct semaphore *semaphore = pool;

    cleanup_finish(semaphore->cleanup_pid);
    free(semaphore);
}

ALWAYS_INLINE void borrow(void *pool, struct held_slot *held)
{
    (void)held;
    add(pool, -1, SEM_UNDO);
}

ALWAYS_INLINE void give_back(void *pool, struct held_slot *held)
{
    (void)held;
    add(pool, 1, SEM_UNDO);
}

static struct tally work(void *pool, const struct loop_params *loop)
{
    return timed_loop(pool, loop, borrow, give_back);
}

const struct peer peer_sysv = {
    .name = "SysV SEM_UNDO",
    .create = create,
    .destroy = destroy,
    .run = run_workers,
    .borrow = borrow,
    .give_back = give_back,
    .work = work,
};
