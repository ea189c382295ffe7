/* SPDX-License-Identifier: MIT */
/*
 * Borrow and return by one worker, with and without the timed policies. Some limits are short
 * enough to keep the daemon looking at the pool; those that run a command are not, since its shell
 * would take the processor from whichever pool was being measured.
 */
#include <stdlib.h>

#include "bench.h"
#include "comparison.h"
#include "daemon.h"
#include "named_pool.h"
#include "target.h"
#include "workers.h"

#define TIMED                                                                                      \
    "min_idle=1", "max_idle=16", "idle_timeout=1s", "max_idle_time=2s", "max_lifetime=10m",        \
        "keepalive=1m", "validate_after=1m", "leak_after=1s", "abandon_after=10s"

enum {
    BUFFERS,
    TIMED_BUFFERS,
    TOKENS,
    TIMED_TOKENS,
    POOL_COUNT
};

void bench_policies(void)
{
    static const struct workload workload = {.workers = 1, .slots = 32, .round_ms = 100};
    struct named_pool subjects[POOL_COUNT] = {
        [BUFFERS] = {.name = "buffers", "buffers", SETTINGS("slots=32", "size=64")},
        [TIMED_BUFFERS] = {.name = "timed-buffers",
                           "buffers, timed",
                           SETTINGS("slots=32", "size=64", TIMED)},
        [TOKENS] = {.name = "tokens", "tokens", SETTINGS("values=1-32")},
        [TIMED_TOKENS] = {.name = "timed-tokens",
                          "tokens, timed",
                          SETTINGS("values=1-32", "validate=true", TIMED)},
    };
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    struct candidate results[POOL_COUNT];

    daemon_select(daemon);
    for (size_t i = 0; i < POOL_COUNT; i++) {
        must(slotbag_create(subjects[i].name, subjects[i].settings));
        subjects[i].daemon = daemon;
        results[i] = (struct candidate){.name = subjects[i].title, .subject = &subjects[i]};
    }
    comparison_run(&(struct comparison){.title = "One worker, with and without every timed policy",
                                        .figures = {"ns a cycle"},
                                        .rounds = 11,
                                        .measure = measure_cycle,
                                        .conditions = &workload},
                   results, POOL_COUNT);
    daemon_stop(daemon);
    target_at_most("buffer's time / without them",
                   results[TIMED_BUFFERS].median[0] / results[BUFFERS].median[0], 1.05);
    target_at_most("token's time / without them",
                   results[TIMED_TOKENS].median[0] / results[TOKENS].median[0], 1.05);
}
