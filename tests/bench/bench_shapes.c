/* SPDX-License-Identifier: MIT */
/*
 * Borrow and return in shapes other than the one that the fast path was made for.
 *
 * Each round has fresh processes on fresh pools of buffers, and is timed after a warm-up. The
 * figure is the round's wall time over the number of borrows, so with several workers it is the
 * inverse of their throughput.
 *
 * A revocation is the taking of a slot from the thread that it is biased to. Their share of the
 * time is an upper bound: all of them, those of the warm-up too, are charged the time that their
 * barrier takes while another member is running, and that is set against the time of one core.
 */
#include <err.h>
#include <linux/membarrier.h>
#include <math.h>
#include <stdlib.h>
#include <sys/syscall.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "cost.h"
#include "shapes.h"
#include "target.h"

#define BARRIERS_FOR_NS (20 * SB_MS)

enum {
    BORROW_NS,
    RARE_BORROW_US,
    REVOCATIONS_A_SECOND,
};

/* Workloads. The last is long enough for every thread to run in the warm-up, and again after it. */
#define ALONE .workers = 1, .warm_up_ms = 10, .round_ms = 50
#define PROCESSES(count) .workers = (count), .warm_up_ms = 20, .round_ms = 100
#define THREADS(count) PROCESSES(count), .threads = true
#define MANY_THREADS .workers = 64, .threads = true, .warm_up_ms = 150, .round_ms = 200

static unsigned count_pools(const struct shape *shape)
{
    return shape->work == use_pools_in_turn ? shape->count : 1;
}

static const char *pool_name(unsigned pool)
{
    static char name[16];

    snprintf(name, sizeof(name), "p%u", pool);
    return name;
}

static void join(void *argument, unsigned worker)
{
    struct trial *trial = argument;

    (void)worker;
    for (unsigned i = 0; i < count_pools(trial->shape); i++)
        trial->pools[i] = daemon_open_pool(trial->daemon, pool_name(i));
}

/* NAN from a build that does not count them. */
static double count_revocations(void)
{
    json_t *status = daemon_status(pool_name(0));
    json_int_t revocations = -1;

    if (json_unpack(status, "{s:[{s?I}]}", "pools", "revocations", &revocations) != 0)
        errx(EXIT_FAILURE, "slotbag status does not describe the pool");
    json_decref(status);
    return revocations < 0 ? NAN : (double)revocations;
}

static void create_with_setting(const struct trial *trial)
{
    SB_AUTO_FREE char *slots = format("slots=%u", trial->shape->workload.slots);

    daemon_select(trial->daemon);
    time_command(
        (const char *[]){"slotbag", "create", pool_name(0), slots, trial->shape->setting, NULL});
}

static void measure(void *subject, const void *conditions, double figures[])
{
    const struct shape *shape = subject;
    const struct peer peer = {.run = run_workers, .join = join, .work = shape->work};
    struct trial trial = {.shape = shape,
                          .daemon = daemon_start(PROBES_OFF),
                          .shared = shared_alloc(sizeof(*trial.shared))};

    (void)conditions;
    if (shape->setting)
        create_with_setting(&trial);
    for (unsigned i = 0; !shape->setting && i < count_pools(shape); i++)
        daemon_create_pool(trial.daemon, pool_name(i), shape->workload.slots);

    struct round_totals totals = run_round(&peer, &trial, &shape->workload);
    double whole_ns = totals.elapsed_ns + (double)(shape->workload.warm_up_ms * SB_MS);
    figures[BORROW_NS] = totals.elapsed_ns / totals.cycles;
    figures[RARE_BORROW_US] = trial.shared->rare_borrow_ns / SB_US;
    figures[REVOCATIONS_A_SECOND] = count_revocations() / whole_ns * SB_SECOND;
    shared_free(trial.shared);
    daemon_stop(trial.daemon);
}

static void compare(const struct comparison *comparison, struct shape shapes[],
                    struct candidate results[], size_t count)
{
    for (size_t i = 0; i < count; i++)
        results[i] =
            (struct candidate){.name = shapes[i].name, .subject = &shapes[i], .is_slotbag = true};
    comparison_run(comparison, results, count);
}

void bench_shapes(void)
{
    static struct shape shapes[] = {
        {"1 slot", use_one_slot, {ALONE, .slots = 1}, 1, NULL},
        {"1,000 slots", use_one_slot, {ALONE, .slots = 1000}, 1, NULL},
        {"1,000,000 slots", use_one_slot, {ALONE, .slots = 1000000}, 1, NULL},
        {"holding 100", hold_several, {ALONE, .slots = 1000}, MOST_HELD, NULL},
        {"borrow_many of 4", borrow_together, {ALONE, .slots = 1000}, 4, NULL},
        {"slotbag_local, once held", use_local, {ALONE, .slots = 32}, 1, NULL},
        {"64 threads, 8 slots", use_one_slot, {MANY_THREADS, .slots = 8}, 1, NULL},
    };
    static const struct comparison comparison = {
        .title = "Other shapes", .figures = {"ns a borrow"}, .rounds = 5, .measure = measure};
    struct candidate results[SB_LENGTH(shapes)];

    compare(&comparison, shapes, results, SB_LENGTH(shapes));
    for (size_t i = 0; i < SB_LENGTH(shapes); i++) {
        SB_AUTO_FREE char *what = format("%s, time / baseline's", shapes[i].name);

        target_report(what, results[i].over_baseline[BORROW_NS]);
    }
}

void bench_rules(void)
{
    static struct shape shapes[] = {
        {"fair=users, 1,000 slots", use_one_slot, {ALONE, .slots = 1000}, 1, "fair=users"},
        {"max_per_user, 1,000 slots", use_one_slot, {ALONE, .slots = 1000}, 1, "max_per_user=8"},
        {"picking the last of 8", pick_last, {ALONE, .slots = 8}, 1, "values=0-7"},
        {"picking the last of 1,000", pick_last, {ALONE, .slots = 1000}, 1, "values=0-999"},
        {"4 values, each twice", use_one_slot, {ALONE, .slots = 8}, 1, "values=0-3,0-3"},
    };
    static const struct comparison comparison = {
        .title = "Users and values", .figures = {"ns a borrow"}, .rounds = 5, .measure = measure};
    struct candidate results[SB_LENGTH(shapes)];

    compare(&comparison, shapes, results, SB_LENGTH(shapes));
}

void bench_several(void)
{
    static struct shape shapes[] = {
        {"holding 2", hold_several, {ALONE, .slots = 1000}, 2, NULL},
        {"10 pools in turn", use_pools_in_turn, {ALONE, .slots = 32}, MOST_POOLS, NULL},
        {"64 threads, 64 slots", use_one_slot, {MANY_THREADS, .slots = 64}, 1, NULL},
    };
    static const struct comparison comparison = {.title = "Several leases, pools or threads",
                                                 .figures = {"ns a borrow"},
                                                 .rounds = 7,
                                                 .measure = measure};
    struct candidate results[SB_LENGTH(shapes)];

    compare(&comparison, shapes, results, SB_LENGTH(shapes));
    for (size_t i = 0; i < SB_LENGTH(shapes); i++) {
        SB_AUTO_FREE char *what = format("%s, speed / baseline's", shapes[i].name);

        target_at_least(what, 1 / results[i].over_baseline[BORROW_NS], 2);
    }
}

static void call_membarrier(int command)
{
    if (syscall(SYS_membarrier, command, 0, 0) != 0)
        err(EXIT_FAILURE, "membarrier");
}

static void run_as_registered(void *unused)
{
    (void)unused;
    call_membarrier(MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED);
    child_ready();
    for (;;)
        atomic_signal_fence(memory_order_seq_cst);
}

static void measure_barrier(void *subject, const void *conditions, double figures[])
{
    pid_t runner = child_start(run_as_registered, NULL);
    int64_t barriers = 0;

    (void)subject, (void)conditions;
    sleep_ns(BARRIERS_FOR_NS); /* so that this process wakes on the other core */

    int64_t start_ns = sb_now_ns();
    for (; sb_now_ns() - start_ns < BARRIERS_FOR_NS; barriers++)
        call_membarrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED);
    figures[0] = (double)(sb_now_ns() - start_ns) / (double)barriers / SB_US;
    child_kill(runner);
}

static double time_barrier_us(void)
{
    static const struct comparison comparison = {.title = "A revocation's barrier",
                                                 .figures = {"us"},
                                                 .rounds = 5,
                                                 .measure = measure_barrier};
    long commands = syscall(SYS_membarrier, MEMBARRIER_CMD_QUERY, 0, 0);
    bool supported = commands > 0 && (commands & MEMBARRIER_CMD_GLOBAL_EXPEDITED);
    struct candidate barrier = {.name = "beside a running member",
                                .why_absent = supported ? NULL : "no membarrier"};

    comparison_run(&comparison, &barrier, 1);
    return barrier.median[0];
}

/* In each of these, a slot that was biased to a thread would soon have to be taken from it. */
static void compare_without_bias(const struct comparison *comparison, struct shape shapes[],
                                 size_t count)
{
    SB_AUTO_FREE struct candidate *results = allocate(count, sizeof(*results));

    compare(comparison, shapes, results, count);

    double barrier_us = time_barrier_us();
    for (size_t i = 0; i < count; i++) {
        SB_AUTO_FREE char *what = format("%s, time / baseline's", shapes[i].name);
        double revoking_ns = results[i].median[REVOCATIONS_A_SECOND] * barrier_us * SB_US;

        target_at_most(what, results[i].over_baseline[BORROW_NS], 1.05);
        if (comparison->figures[RARE_BORROW_US])
            target_report("  the rare borrow, time / baseline's",
                          results[i].over_baseline[RARE_BORROW_US]);
        target_at_most("  revocations, % of the time", 100 * revoking_ns / SB_SECOND, 1);
    }
}

void bench_passed(void)
{
    static struct shape shapes[] = {
        {"every lease passed", return_elsewhere, {THREADS(2), .slots = 1000}, 0, NULL},
        {"the same, by two bare CAS", return_elsewhere_bare, {THREADS(2), .slots = 1}, 0, NULL},
        {"1 lease in 2,000 passed", return_elsewhere, {THREADS(2), .slots = 1000}, 1999, NULL},
    };
    static const struct comparison comparison = {
        .title = "Leases that another thread returns",
        .figures = {[BORROW_NS] = "ns a borrow", [REVOCATIONS_A_SECOND] = "revocations/s"},
        .rounds = 9,
        .measure = measure,
    };

    compare_without_bias(&comparison, shapes, SB_LENGTH(shapes));
}

void bench_alternate(void)
{
    static struct shape shapes[] = {
        {"1 borrow each", alternate, {PROCESSES(2), .slots = 1}, 1, NULL},
        {"2,000 borrows each", alternate, {PROCESSES(2), .slots = 1}, 2000, NULL},
    };
    static const struct comparison comparison = {
        .title = "Two processes that alternate on one slot",
        .figures = {[BORROW_NS] = "ns a borrow", [REVOCATIONS_A_SECOND] = "revocations/s"},
        .rounds = 9,
        .measure = measure,
    };

    compare_without_bias(&comparison, shapes, SB_LENGTH(shapes));
}

void bench_rare(void)
{
    static struct shape shapes[] = {
        {"32 slots", borrow_rarely_beside_others, {THREADS(3), .slots = 32}, 1, NULL},
        {"2 slots, so none spare", borrow_rarely_beside_others, {THREADS(3), .slots = 2}, 1, NULL},
    };
    static const struct comparison comparison = {
        .title = "A thread that borrows once a millisecond, beside 2 busy ones",
        .figures = {[BORROW_NS] = "ns a borrow",
                    [RARE_BORROW_US] = "rare borrow, us",
                    [REVOCATIONS_A_SECOND] = "revocations/s"},
        .rounds = 9,
        .measure = measure,
    };

    compare_without_bias(&comparison, shapes, SB_LENGTH(shapes));
}
