/* SPDX-License-Identifier: MIT */
/*
 * Runs slotbag beside its peers, and holds the ratios against the targets. A missed target is a
 * result, not a failure: the exit status is 0 whenever the measuring itself worked.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "baseline.h"
#include "bench.h"
#include "chart.h"
#include "comparison.h"
#include "os.h"
#include "target.h"

enum {
    EXIT_USAGE = 2,
    MAX_ROUNDS = 100000,
};

static const struct benchmark {
    const char *name;
    const char *summary;
    void (*run)(void);
    enum {
        ALONE,
        WITH_BASELINE
    } company;
} benchmarks[] = {
    {"single", "borrow and return, one worker", bench_single, WITH_BASELINE},
    {"pair", "2 workers, 32 slots", bench_pair, WITH_BASELINE},
    {"crowd", "16 workers, 4 slots, no hold", bench_crowd, WITH_BASELINE},
    {"hold", "16 workers, 4 slots, a sleeping hold", bench_hold, WITH_BASELINE},
    {"kill-small", "kill -9 of a small holder", bench_kill_small, ALONE},
    {"kill-large", "kill -9 of a 2 GiB holder", bench_kill_large, ALONE},
    {"search", "one free slot among many", bench_search, ALONE},
    {"memory", "the size of a pool and of an idle daemon", bench_memory, ALONE},
    {"several", "2 leases, 10 pools and 64 threads", bench_several, WITH_BASELINE},
    {"shapes", "large pools, many leases and other calls", bench_shapes, WITH_BASELINE},
    {"rules", "picks, shared values and limits on users", bench_rules, ALONE},
    {"no-bias-passed", "leases that another thread returns", bench_passed, WITH_BASELINE},
    {"no-bias-alternate", "two processes that alternate on one slot", bench_alternate,
     WITH_BASELINE},
    {"no-bias-rare", "a borrow each millisecond beside busy threads", bench_rare, WITH_BASELINE},
    {"scale", "many members, and large pools", bench_scale, ALONE},
    {"run", "slotbag run beside flock, and its first use", bench_run, ALONE},
    {"jobserver", "2,000 trivial recipes, beside make -j and ninja -j", bench_jobserver, ALONE},
    {"queue", "100 and 1,000 queued jobs", bench_queue, WITH_BASELINE},
    {"waiting", "the CPU that 1,000 waiting jobs use", bench_waiting, WITH_BASELINE},
    {"messages", "send and receive beside iceoryx", bench_messages, ALONE},
    {"metrics", "what scraping costs a borrower", bench_metrics, ALONE},
    {"trace", "what slotbag trace costs those that it traces", bench_trace, ALONE},
    {"exit", "what the exit probe costs other processes", bench_exit, ALONE},
    {"policies", "borrow and return with every timed policy on", bench_policies, ALONE},
    {"redis-1", "Redis GET beside a private connection and twemproxy", bench_redis_1,
     WITH_BASELINE},
    {"redis-16", "the same with 16 workers on 4 connections", bench_redis_16, WITH_BASELINE},
    {"redis-64", "the same with 64 workers", bench_redis_64, WITH_BASELINE},
    {"redis-think", "16 workers that sleep between requests", bench_redis_think, WITH_BASELINE},
    {"postgres-1", "select 1 beside a private connection and PgBouncer", bench_postgres_1, ALONE},
    {"postgres-16", "the same with 16 workers on 4 connections", bench_postgres_16, ALONE},
    {"postgres-64", "the same with 64 workers", bench_postgres_64, ALONE},
    {"postgres-think", "16 workers that sleep between queries", bench_postgres_think, ALONE},
    {"postgres-tls", "1 and 16 workers, with TLS to the server", bench_postgres_tls, ALONE},
    {"cluster-borrow", "a slot that the host has, beside a local pool", bench_cluster_borrow,
     ALONE},
    {"cluster-run", "slotbag run beside etcdctl lock", bench_cluster_run, ALONE},
    {"cluster-contend", "jobs of 4 hosts on one slot", bench_cluster_contend, ALONE},
    {"cluster-move", "an idle slot moves, beside etcd's transactions", bench_cluster_move, ALONE},
    {"cluster-scale", "what 50 hosts and 1,000 slots cost", bench_cluster_scale, ALONE},
    {"python", "the binding beside multiprocessing", bench_python, ALONE},
    {"adapters", "Python's adapters beside the stock pools", bench_adapters, ALONE},
};

static __attribute__((noreturn)) void exit_with_usage(int status)
{
    FILE *stream = status == EXIT_SUCCESS ? stdout : stderr;

    fprintf(
        stream,
        "Usage: bench [-r ROUNDS] [-c CHART.svg] [BENCHMARK...]\n\nAll of these, by default:\n");
    for (size_t i = 0; i < SB_LENGTH(benchmarks); i++)
        fprintf(stream, "  %-20s%s\n", benchmarks[i].name, benchmarks[i].summary);
    fprintf(
        stream,
        "\nA name may stop before a hyphen: redis is all of redis-*.\n"
        "BASELINE=DIR in the environment compares with another checkout, in which make has run.\n");
    exit(status);
}

static bool is_named(const struct benchmark *benchmark, const char *name)
{
    size_t length = strlen(name);

    return strncmp(benchmark->name, name, length) == 0 &&
           (benchmark->name[length] == '\0' || benchmark->name[length] == '-');
}

static void check_name(const char *name)
{
    for (size_t i = 0; i < SB_LENGTH(benchmarks); i++)
        if (is_named(&benchmarks[i], name))
            return;
    warnx("no benchmark is named \"%s\"", name);
    exit_with_usage(EXIT_USAGE);
}

static unsigned parse_rounds(const char *text)
{
    char *end;
    long rounds = strtol(text, &end, 10);

    if (*end || rounds < 1 || rounds > MAX_ROUNDS)
        errx(EXIT_USAGE, "-r takes a number from 1 to %d, not \"%s\"", MAX_ROUNDS, text);
    return (unsigned)rounds;
}

static void run(const struct benchmark *benchmark)
{
    targets_begin(benchmark->name);
    if (benchmark->company == WITH_BASELINE && !baseline_is_this_process())
        baseline_start(benchmark->name);
    benchmark->run();
    baseline_finish();
}

int main(int argc, char *argv[])
{
    const char *chart_path = NULL;

    for (int option; (option = getopt(argc, argv, "bc:hr:")) != -1;) {
        if (option == 'b') /* only for baseline_start() */
            baseline_become_copy();
        else if (option == 'c')
            chart_path = optarg;
        else if (option == 'r')
            forced_rounds = parse_rounds(optarg);
        else
            exit_with_usage(option == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
    }
    /* A mistyped name should not wait until the others have run. */
    for (int i = optind; i < argc; i++)
        check_name(argv[i]);

    for (int i = optind; i < argc; i++)
        for (size_t j = 0; j < SB_LENGTH(benchmarks); j++)
            if (is_named(&benchmarks[j], argv[i]))
                run(&benchmarks[j]);
    if (optind == argc)
        for (size_t i = 0; i < SB_LENGTH(benchmarks); i++)
            run(&benchmarks[i]);
    targets_print();
    if (chart_path)
        chart_write(chart_path);
    return EXIT_SUCCESS;
}
