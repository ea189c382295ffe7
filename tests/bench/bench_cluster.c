/* SPDX-License-Identifier: MIT */
/* A pool that spans a few hosts, beside a local pool, `etcdctl lock` and etcd's transactions. */
#include <stdlib.h>

#include "bench.h"
#include "child.h"
#include "cluster.h"
#include "comparison.h"
#include "cost.h"
#include "named_pool.h"
#include "target.h"
#include "workers.h"

#define POOL_NAME "bench"
#define CONTENDERS 4
#define CONTEND_NS SB_SECOND
#define IDLE_NS (100 * SB_MS) /* longer than a host's turn */

void bench_cluster_borrow(void)
{
    static const struct workload workload = {.workers = 1, .slots = 32, .round_ms = 100};
    struct cluster *cluster = cluster_start(1);

    if (!cluster)
        return;

    const char *values = "values=1-32";
    struct named_pool pools[] = {
        {.name = "local", "a local pool", SETTINGS(values)},
        {.name = "shared", "in a cluster", SETTINGS(values, cluster->setting)},
        {.name = "timed",
         "with host_timeout",
         SETTINGS(values, cluster->setting, "host_timeout=30s")},
    };
    struct candidate results[SB_LENGTH(pools)];

    daemon_select(cluster->hosts[0]);
    for (size_t i = 0; i < SB_LENGTH(pools); i++) {
        must(slotbag_create(pools[i].name, pools[i].settings));
        pools[i].daemon = cluster->hosts[0];
        results[i] = (struct candidate){.name = pools[i].title, .subject = &pools[i]};
    }
    comparison_run(&(struct comparison){.title = "One worker, and a slot that its host has",
                                        .figures = {"ns a cycle"},
                                        .rounds = 11,
                                        .measure = measure_cycle,
                                        .conditions = &workload},
                   results, SB_LENGTH(results));
    cluster_stop(cluster);
    target_at_most("time in a cluster / local", results[1].median[0] / results[0].median[0], 1.05);
    target_at_most("ns with host_timeout", results[2].median[0], 25);
}

struct contender {
    const char *const *argv;
    const struct daemon *host;
    int64_t until_ns;
    unsigned jobs;
};

static void run_jobs(void *argument)
{
    struct contender *contender = argument;

    daemon_select(contender->host);
    child_ready();
    for (; sb_now_ns() < contender->until_ns; contender->jobs++)
        time_command(contender->argv);
}

/* Each host runs one job after another. */
static void measure_jobs(void *argv, const void *conditions, double figures[])
{
    const struct cluster *cluster = conditions;
    struct contender *contenders = shared_alloc(CONTENDERS * sizeof(*contenders));
    pid_t pids[CONTENDERS];
    int64_t start_ns = sb_now_ns();
    int64_t round_ns = cluster->host_count * CONTEND_NS / CONTENDERS;
    unsigned count = cluster->host_count;
    double total = 0;
    double fewest = 0;

    for (unsigned i = 0; i < count; i++) {
        contenders[i] = (struct contender){argv, cluster->hosts[i], start_ns + round_ns, 0};
        pids[i] = child_start(run_jobs, &contenders[i]);
    }
    for (unsigned i = 0; i < count; i++) {
        child_finish(pids[i]);
        total += contenders[i].jobs;
        fewest = i == 0 || contenders[i].jobs < fewest ? contenders[i].jobs : fewest;
    }
    figures[0] = total * SB_SECOND / (double)(sb_now_ns() - start_ns);
    figures[1] = 100 * fewest / total;
    shared_free(contenders);
}

static void compare_jobs(const char *title, unsigned hosts, unsigned rounds, double target)
{
    struct cluster *cluster = cluster_start(hosts);

    if (!cluster)
        return;

    const char *lock[] = {"etcdctl", cluster->endpoints, "lock", POOL_NAME, "true", NULL};
    const char *run[] = {"slotbag", "run", POOL_NAME, "--quiet", "--", "true", NULL};
    const char *local[] = {"slotbag", "run", "local", "--values=0", "--quiet", "--", "true", NULL};
    struct candidate ways[] = {{.name = "etcdctl lock", .subject = (void *)lock},
                               {.name = "slotbag run", .subject = (void *)run},
                               {.name = "on a local pool", .subject = (void *)local}};

    cluster_create_pool(cluster, POOL_NAME, "values=0", NULL);
    time_command(run);
    comparison_run(
        &(struct comparison){.title = title,
                             .figures = {"jobs a second", hosts > 1 ? "least share, %" : NULL},
                             .rounds = rounds,
                             .measure = measure_jobs,
                             .conditions = cluster},
        ways, SB_LENGTH(ways) - (hosts > 1));
    cluster_stop(cluster);
    target_at_least("jobs a second / etcdctl lock's", ways[1].median[0] / ways[0].median[0],
                    target);
}

void bench_cluster_run(void)
{
    compare_jobs("Running true(1) on a slot that the host has", 1, 7, 8);
}

void bench_cluster_contend(void)
{
    compare_jobs("Running true(1) from 4 hosts on one slot", CONTENDERS, 3, 2);
}

struct move {
    const struct cluster *cluster;
    unsigned next_host;
    int64_t took_ns;
};

static void borrow_from_other_host(void *argument)
{
    struct move *move = argument;
    struct slotbag *pool = daemon_open_pool(move->cluster->hosts[move->next_host], POOL_NAME);
    struct slotbag_lease lease;

    sleep_ns(IDLE_NS);

    int64_t start_ns = sb_now_ns();
    must(slotbag_borrow(pool, -1, &lease));
    move->took_ns = sb_now_ns() - start_ns;
    must(slotbag_return(pool, &lease));
    slotbag_close(pool);
}

enum way {
    BUSY_TRANSACTION,
    LONE_TRANSACTION,
    MOVE,
};

static void measure_move(void *subject, const void *conditions, double figures[])
{
    enum way way = *(const enum way *)subject;
    struct move *move = *(struct move *const *)conditions;

    if (way == MOVE) {
        move->next_host ^= 1;
        child_finish(child_start(borrow_from_other_host, move));
    } else {
        int repeats = way == BUSY_TRANSACTION ? 20 : 1;

        sleep_ns(IDLE_NS / 2);

        int64_t start_ns = sb_now_ns();
        for (int i = 0; i < repeats; i++)
            cluster_transact(move->cluster);
        move->took_ns = (sb_now_ns() - start_ns) / repeats;
    }
    figures[0] = (double)move->took_ns / SB_US;
}

void bench_cluster_move(void)
{
    struct cluster *cluster = cluster_start(2);

    if (!cluster)
        return;

    struct move *move = shared_alloc(sizeof(*move));
    struct candidate ways[] = {
        {.name = "transactions in a row", .subject = &(enum way){BUSY_TRANSACTION}},
        {.name = "one, after a pause", .subject = &(enum way){LONE_TRANSACTION}},
        {.name = "a move", .subject = &(enum way){MOVE}},
    };

    cluster_create_pool(cluster, POOL_NAME, "values=0", NULL);
    move->cluster = cluster;
    child_finish(child_start(borrow_from_other_host, move));
    comparison_run(&(struct comparison){.title = "Borrowing a slot that is idle on another host",
                                        .figures = {"us"},
                                        .rounds = 21,
                                        .measure = measure_move,
                                        .conditions = (const void *)&move},
                   ways, SB_LENGTH(ways));
    shared_free(move);
    cluster_stop(cluster);
    target_at_most("a move / a transaction", ways[MOVE].median[0] / ways[0].median[0], 6);
    target_report("a move / one after a pause", ways[MOVE].median[0] / ways[1].median[0]);
}
