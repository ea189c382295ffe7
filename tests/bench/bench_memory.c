/* SPDX-License-Identifier: MIT */
/*
 * What a pool and an idle daemon take.
 *
 * A fresh daemon, with probes if they load, makes a pool of buffers, and a member writes to each
 * one and leaves. The pool's overhead is the growth of the daemon's directory on tmpfs, less the
 * buffers; a slot's share of it includes the pool's fixed part. The daemon's size is its VmRSS a
 * moment later, which counts shared libraries and the pages of the pool that it has touched.
 */
#include <string.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "number.h"
#include "os.h"
#include "target.h"

#define POOL_NAME "bench"
#define IDLE_NS (200 * SB_MS)
#define KIB 1024.0

enum {
    SLOT_BYTES,
    POOL_KIB,
    DAEMON_MIB
};

struct footprint {
    struct daemon *daemon;
    unsigned slots;
};

static void use_every_slot(void *argument)
{
    const struct footprint *footprint = argument;
    struct slotbag *pool = daemon_open_pool(footprint->daemon, POOL_NAME);
    struct slotbag_lease *leases = borrow_all(pool, footprint->slots);

    for (unsigned i = 0; i < footprint->slots; i++)
        memset(leases[i].data, 1, leases[i].size);
    return_all(pool, footprint->slots, leases);
    slotbag_close(pool);
}

static void measure(void *subject, const void *conditions, double figures[])
{
    unsigned slots = *(const unsigned *)subject;
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    int64_t bytes_before = scratch_bytes(daemon->directory);

    (void)conditions;
    daemon_create_pool(daemon, POOL_NAME, slots);
    child_finish(child_start(use_every_slot, &(struct footprint){daemon, slots}));
    sleep_ns(IDLE_NS);

    double overhead_bytes =
        (double)(scratch_bytes(daemon->directory) - bytes_before) - (double)slots * BUFFER_BYTES;
    const char *resident_kib = process_status(daemon->pid, "VmRSS:");

    figures[SLOT_BYTES] = overhead_bytes / slots;
    figures[POOL_KIB] = overhead_bytes / KIB;
    figures[DAEMON_MIB] = (double)take_number(&resident_kib) / KIB;
    daemon_stop(daemon);
}

void bench_memory(void)
{
    static const struct comparison comparison = {
        .title = "Memory besides the buffers",
        .figures =
            {[SLOT_BYTES] = "bytes a slot", [POOL_KIB] = "pool, KiB", [DAEMON_MIB] = "daemon, MiB"},
        .rounds = 3,
        .measure = measure,
    };
    struct candidate pools[] = {
        {.name = "64 slots", .subject = &(unsigned){64}},
        {.name = "65,536 slots", .subject = &(unsigned){65536}},
    };

    comparison_run(&comparison, pools, SB_LENGTH(pools));
    /* "About a cache line" is taken as a quarter more at most. */
    target_at_most("bytes a slot, of 65,536", pools[1].median[SLOT_BYTES], 1.25 * CACHE_LINE);
    target_at_most("idle daemon with a small pool, MiB", pools[0].median[DAEMON_MIB], 8);
}
