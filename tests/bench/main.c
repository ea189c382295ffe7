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
} benchmarks[] = {
    {"single", "borrow and return, one worker", bench_single},
    {"pair", "2 workers, 32 slots", bench_pair},
    {"crowd", "16 workers, 4 slots, no hold", bench_crowd},
    {"hold", "16 workers, 4 slots, a sleeping hold", bench_hold},
    {"kill-small", "kill -9 of a small holder", bench_kill_small},
    {"kill-large", "kill -9 of a 2 GiB holder", bench_kill_large},
    {"search", "one free slot among many", bench_search},
    {"memory", "the size of a pool and of an idle daemon", bench_memory},
    {"shapes", "many pools, leases and threads", bench_shapes},
    {"scale", "many members, and large pools", bench_scale},
    {"run", "slotbag run beside flock, and its first use", bench_run},
    {"queue", "100 and 1,000 queued jobs", bench_queue},
    {"messages", "send and receive beside iceoryx", bench_messages},
    {"metrics", "what scraping costs a borrower", bench_metrics},
    {"trace", "what slotbag trace costs those that it traces", bench_trace},
    {"exit", "what the exit probe costs other processes", bench_exit},
    {"policies", "borrow and return with every timed policy on", bench_policies},
    {"redis", "Redis GET beside a private connection and twemproxy", bench_redis},
    {"python", "the binding beside multiprocessing", bench_python},
};

static __attribute__((noreturn)) void exit_with_usage(int status)
{
    FILE *stream = status == EXIT_SUCCESS ? stdout : stderr;

    fprintf(
        stream,
        "Usage: bench [-r ROUNDS] [-c CHART.svg] [BENCHMARK...]\n\nAll of these, by default:\n");
    for (size_t i = 0; i < SB_LENGTH(benchmarks); i++)
        fprintf(stream, "  %-12s%s\n", benchmarks[i].name, benchmarks[i].summary);
    exit(status);
}

static const struct benchmark *find_benchmark(const char *name)
{
    for (size_t i = 0; i < SB_LENGTH(benchmarks); i++)
        if (strcmp(benchmarks[i].name, name) == 0)
            return &benchmarks[i];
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
    benchmark->run();
}

int main(int argc, char *argv[])
{
    const char *chart_path = NULL;

    for (int option; (option = getopt(argc, argv, "c:hr:")) != -1;) {
        if (option == 'c')
            chart_path = optarg;
        else if (option == 'r')
            forced_rounds = parse_rounds(optarg);
        else
            exit_with_usage(option == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
    }
    /* A mistyped name should not wait until the others have run. */
    for (int i = optind; i < argc; i++)
        find_benchmark(argv[i]);

    for (int i = optind; i < argc; i++)
        run(find_benchmark(argv[i]));
    if (optind == argc)
        for (size_t i = 0; i < SB_LENGTH(benchmarks); i++)
            run(&benchmarks[i]);
    targets_print();
    if (chart_path)
        chart_write(chart_path);
    return EXIT_SUCCESS;
}
