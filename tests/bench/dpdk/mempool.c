/* SPDX-License-Identifier: MIT */
/*
 * DPDK's mempool with a cache for each worker, as a program that speaks as ../peer_program.c
 * describes. Without huge pages its memory is a shared memfd, so forked workers share the pool.
 * It cannot block, so a worker that finds it empty yields and tries again.
 */
#include <err.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_mempool.h>

#include "../number.h"
#include "../workers.h"

static void start_dpdk(void)
{
    /* --no-shconf is the part of --in-memory that goes with --no-huge. */
    char *argv[] = {"dpdk",           "--no-huge",   "--no-pci",
                    "--no-telemetry", "--no-shconf", "--log-level=*:error"};
    char *runtime_directory = scratch_create();
    cpu_set_t processors;

    /* It makes a directory even when it has nothing to put there. */
    setenv("RUNTIME_DIRECTORY", runtime_directory, true);
    sched_getaffinity(0, sizeof(processors), &processors);

    int result = rte_eal_init(SB_LENGTH(argv), argv);
    scratch_remove(runtime_directory);
    free(runtime_directory);
    if (result < 0)
        errx(EXIT_FAILURE, "rte_eal_init: %s", rte_strerror(rte_errno));
    /* It has pinned this thread, and every worker would inherit that one processor. */
    sched_setaffinity(0, sizeof(processors), &processors);
}

static void *create(const struct workload *workload)
{
    /* Small enough for two workers to fill their caches, since DPDK never takes from another's. */
    unsigned cache_size = workload->slots / 4;
    struct rte_mempool *pool = rte_mempool_create("bench", workload->slots, CACHE_LINE, cache_size,
                                                  0, NULL, NULL, NULL, NULL, SOCKET_ID_ANY, 0);

    if (!pool)
        errx(EXIT_FAILURE, "rte_mempool_create: %s", rte_strerror(rte_errno));
    return pool;
}

static void join(void *pool, unsigned worker)
{
    (void)pool;
    /* This picks the cache. rte_thread_register() would give each forked worker the same one. */
    RTE_PER_LCORE(_lcore_id) = worker;
}

ALWAYS_INLINE void borrow(void *pool, struct held_slot *held)
{
    while (rte_mempool_get(pool, &held->object) != 0)
        sched_yield();
}

ALWAYS_INLINE void give_back(void *pool, struct held_slot *held)
{
    rte_mempool_put(pool, held->object);
}

static struct tally work(void *pool, const struct loop_params *loop)
{
    struct tally tally = timed_loop(pool, loop, borrow, give_back);

    /* Lets the workers that have starved all round finish their borrow. */
    rte_mempool_cache_flush(NULL, pool);
    return tally;
}

static struct workload read_workload(void)
{
    char line[64] = "";
    const char *text = fgets(line, sizeof(line), stdin) ? line : "";
    struct workload workload = {0};

    workload.workers = (unsigned)take_number(&text);
    workload.slots = (unsigned)take_number(&text);
    workload.hold_us = (unsigned)take_number(&text);
    workload.round_ms = (unsigned)take_number(&text);
    if (workload.workers > RTE_MAX_LCORE)
        errx(EXIT_FAILURE, "DPDK has caches for only %d workers", RTE_MAX_LCORE);
    return workload;
}

int main(void)
{
    static const struct peer mempool = {.join = join, .work = work};
    const struct workload workload = read_workload();
    struct tally *tallies = allocate(workload.workers, sizeof(*tallies));

    start_dpdk();

    void *pool = create(&workload);
    for (;;) {
        putchar('\n');
        fflush(stdout);
        if (getchar() == EOF)
            break;
        printf("%" PRId64, run_workers(&mempool, pool, &workload, tallies));
        for (unsigned i = 0; i < workload.workers; i++)
            printf(" %" PRId64 " %" PRId64, tallies[i].cycles, tallies[i].worst_wait_ns);
    }
    free(tallies);
    return EXIT_SUCCESS;
}
