/* SPDX-License-Identifier: MIT */
/*
 * Borrow and return, over and over.
 *
 * Workers are processes, or threads for the Java peers, and none is pinned. They join the pool,
 * start together and cycle until a flag is set. Throughput is all their cycles over that time.
 * With a hold each borrow is timed too: the worst wait is the longest of the round, and fairness
 * is the cycles of the worker that did fewest over those of the one that did most.
 */
#include <math.h>

#include "bench.h"
#include "chart.h"
#include "os.h"
#include "peers.h"
#include "target.h"
#include "workers.h"

enum {
    SLOTBAG,
    HIKARI,
    COMMONS_POOL,
    MUTEX,
    SYSV,
    FLOCK,
    DPDK,
    BARE_CAS, /* last, to be left out where workers must share slots */
    PEER_COUNT
};

static const struct peer *const peers[PEER_COUNT] = {
    [SLOTBAG] = &peer_slotbag, [HIKARI] = &peer_hikari, [COMMONS_POOL] = &peer_commons_pool,
    [MUTEX] = &peer_mutex,     [SYSV] = &peer_sysv,     [FLOCK] = &peer_flock,
    [DPDK] = &peer_dpdk,       [BARE_CAS] = &peer_cas,
};

enum {
    THROUGHPUT,
    CYCLE_NS,
    WORST_WAIT_MS,
    FAIRNESS
};

static void measure(void *subject, const void *conditions, double figures[])
{
    const struct peer_pool *peer_pool = subject;
    struct round_totals totals = run_round(peer_pool->peer, peer_pool->pool, conditions);

    figures[THROUGHPUT] = totals.cycles / totals.elapsed_ns * SB_SECOND;
    figures[CYCLE_NS] = totals.elapsed_ns / totals.cycles;
    figures[WORST_WAIT_MS] = totals.worst_wait_ns / SB_MS;
    figures[FAIRNESS] = totals.fairness;
}

static void compare(const char *title, unsigned rounds, const struct workload *workload,
                    struct candidate results[])
{
    struct comparison comparison = {
        .title = title,
        .figures = {[THROUGHPUT] = "cycles/s", [CYCLE_NS] = "ns a cycle"},
        .rounds = rounds,
        .measure = measure,
        .conditions = workload,
    };

    if (workload->hold_us) {
        comparison.figures[WORST_WAIT_MS] = "worst wait, ms";
        comparison.figures[FAIRNESS] = "fairness";
    }
    compare_peers(&comparison, workload, peers, results,
                  workload->workers <= workload->slots ? PEER_COUNT : BARE_CAS);
}

static double slotbag_over(const struct candidate results[], int peer, int figure)
{
    return results[SLOTBAG].median[figure] / results[peer].median[figure];
}

static void target_throughput(const struct candidate results[], double bound, double aim)
{
    target_with_aim("throughput / HikariCP's", slotbag_over(results, HIKARI, THROUGHPUT), bound,
                    aim);
    target_report("throughput / baseline's", results[SLOTBAG].over_baseline[THROUGHPUT]);
}

static void target_uncontended(const struct candidate results[])
{
    target_throughput(results, 2.5, 3);
    target_with_aim("throughput / DPDK's", slotbag_over(results, DPDK, THROUGHPUT), NAN, 1);
}

void bench_single(void)
{
    static const struct workload workload = {.workers = 1, .slots = 32, .round_ms = 100};
    struct candidate results[PEER_COUNT];

    compare("One worker, 32 slots", 7, &workload, results);
    chart_add("Borrow and return, ns", results, PEER_COUNT, CYCLE_NS);
    target_uncontended(results);
    target_at_most("time / two bare CAS", slotbag_over(results, BARE_CAS, CYCLE_NS), 1.3);
}

void bench_pair(void)
{
    static const struct workload workload = {.workers = 2, .slots = 32, .round_ms = 200};
    struct candidate results[PEER_COUNT];

    compare("2 workers, 32 slots", 5, &workload, results);
    target_uncontended(results);
}

void bench_crowd(void)
{
    static const struct workload workload = {.workers = 16, .slots = 4, .round_ms = 250};
    struct candidate results[PEER_COUNT];

    compare("16 workers, 4 slots, no hold", 5, &workload, results);
    target_throughput(results, 2, 3);
}

void bench_hold(void)
{
    static const struct workload workload = {
        .workers = 16, .slots = 4, .hold_us = 200, .round_ms = 500};
    struct candidate results[PEER_COUNT];

    compare("16 workers, 4 slots, 200 us sleeping hold", 5, &workload, results);
    chart_add("Worst wait of 16 workers on 4 slots, ms", results, BARE_CAS, WORST_WAIT_MS);
    target_at_most("worst wait / HikariCP's", slotbag_over(results, HIKARI, WORST_WAIT_MS), 0.1);
    target_at_least("fairness", results[SLOTBAG].median[FAIRNESS], 0.9);
    target_throughput(results, 0.95, NAN);
}
