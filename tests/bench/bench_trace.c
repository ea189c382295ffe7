/* SPDX-License-Identifier: MIT */
/*
 * What being watched costs.
 *
 * Probes are attached by file, so no process can run untraced beside a trace: each traced round
 * starts its own `slotbag trace`, which formats every wait into /dev/null. The costs of one wait
 * and of one exit are differences of a microsecond or so between larger times. They are measured
 * on one processor, in short batches, of which the fastest is the least disturbed.
 */
#include <err.h>
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "target.h"
#include "workers.h"

#define POOL_NAME "turns"
#define SCRAPE_NS (50 * SB_MS)
#define LONGEST_NS SB_SECOND /* for one round of batches, on a busy host */

enum {
    UNWATCHED,
    WATCHED,
    CANDIDATES
};

enum {
    ROUNDS = 5,
    BATCHES = 100,
    BATCH = 100,
};

struct experiment {
    double (*run)(const struct experiment *experiment);
    struct workload workload;
    void *pool;
    struct daemon *daemon;
};

/* Of the selected daemon. Its PID is 0 if it cannot trace. */
static struct command start_trace(void)
{
    struct command trace = command_start(
        (const char *const[]){"sh", "-c", "exec slotbag trace 2>&1 >/dev/null", NULL});
    char line[256];

    if (fgets(line, sizeof(line), trace.output) && strstr(line, "slotbag: tracing ") &&
        strstr(line, "those that join"))
        return trace;
    command_kill(&trace);
    return (struct command){0};
}

static void stop_trace(struct command *trace)
{
    kill(trace->pid, SIGINT);
    command_finish(trace);
}

static void measure_traced(void *subject, const void *conditions, double figures[])
{
    const struct experiment *experiment = conditions;
    struct command trace = subject ? start_trace() : (struct command){0};

    if (subject && !trace.pid)
        errx(EXIT_FAILURE, "slotbag trace did not start");
    figures[0] = experiment->run(experiment);
    if (subject)
        stop_trace(&trace);
}

static const char *why_no_trace(void)
{
    struct command trace = start_trace();

    if (!trace.pid)
        return PROBES_ABSENT;
    stop_trace(&trace);
    return NULL;
}

static void compare(const char *title, const char *figure, struct experiment *experiment,
                    struct candidate results[CANDIDATES])
{
    const struct comparison comparison = {title, {figure}, ROUNDS, measure_traced, experiment};

    results[UNWATCHED] = (struct candidate){.name = "untraced"};
    results[WATCHED] =
        (struct candidate){.name = "traced", .why_absent = why_no_trace(), .subject = experiment};
    comparison_run(&comparison, results, CANDIDATES);
}

static double run_cycles(const struct experiment *experiment)
{
    const struct workload *workload = &experiment->workload;
    struct tally *tallies = allocate(workload->workers, sizeof(*tallies));
    int64_t elapsed_ns = run_workers(&peer_slotbag, experiment->pool, workload, tallies);
    int64_t cycles = 0;

    for (unsigned i = 0; i < workload->workers; i++)
        cycles += tallies[i].cycles;
    free(tallies);
    return (double)cycles / (double)elapsed_ns * SB_SECOND;
}

static double share_of_throughput_kept(const char *title, struct workload workload)
{
    struct experiment experiment = {run_cycles, workload, peer_slotbag.create(&workload), NULL};
    struct candidate results[CANDIDATES];

    compare(title, "cycles/s", &experiment, results);
    peer_slotbag.destroy(experiment.pool);
    return results[WATCHED].median[0] / results[UNWATCHED].median[0];
}

/* Runs in children, which share it. */
struct timing {
    const struct daemon *daemon;
    int cpu;
    double fastest_ns;
    pid_t last_holder;
    atomic_bool over;
};

static void stay_on(int cpu)
{
    cpu_set_t only;

    CPU_ZERO(&only);
    CPU_SET((size_t)cpu, &only);
    if (sched_setaffinity(0, sizeof(only), &only) != 0)
        err(EXIT_FAILURE, "sched_setaffinity");
}

static struct timing *timing_create(const struct daemon *daemon)
{
    struct timing *timing = shared_alloc(sizeof(*timing));

    *timing = (struct timing){.daemon = daemon, .cpu = sched_getcpu(), .fastest_ns = INFINITY};
    return timing;
}

static double timing_finish(struct timing *timing)
{
    double fastest_ns = timing->fastest_ns;

    shared_free(timing);
    return fastest_ns;
}

static void time_batches(struct timing *timing, void (*step)(void *), void *argument)
{
    int64_t end_ns = sb_now_ns() + LONGEST_NS;

    for (int batch = 0; batch < BATCHES && sb_now_ns() < end_ns; batch++) {
        int64_t began_ns = sb_now_ns();

        for (int i = 0; i < BATCH; i++)
            step(argument);
        timing->fastest_ns = fmin(timing->fastest_ns, (double)(sb_now_ns() - began_ns) / BATCH);
    }
}

struct member {
    struct slotbag *pool;
    struct timing *timing;
    pid_t pid;
};

/* A turn counts only if the other had the slot before. Once both are in line, all do, and wait. */
static void take_turn(void *argument)
{
    const struct member *member = argument;
    struct timing *timing = member->timing;

    for (bool counts = false; !counts && !timing->over;) {
        struct slotbag_lease lease;

        must(slotbag_borrow(member->pool, -1, &lease));
        counts = timing->last_holder != member->pid;
        timing->last_holder = member->pid;
        if (!counts)
            sched_yield();
        must(slotbag_return(member->pool, &lease));
    }
}

static void join_pool(struct member *member)
{
    stay_on(member->timing->cpu);
    /* Or the one that is woken would run before its waker has got in line. */
    sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0});
    member->pool = daemon_open_pool(member->timing->daemon, POOL_NAME);
    member->pid = getpid();
    child_ready();
}

static void run_partner(void *argument)
{
    struct member *member = argument;

    join_pool(member);
    while (!member->timing->over)
        take_turn(member);
}

static void run_timed(void *argument)
{
    struct member *member = argument;

    join_pool(member);
    time_batches(member->timing, take_turn, member);
    member->timing->over = true;
}

static double run_turns(const struct experiment *experiment)
{
    struct member member = {.timing = timing_create(experiment->daemon)};
    pid_t partner = child_start(run_partner, &member);

    child_finish(child_start(run_timed, &member));
    child_finish(partner);
    return timing_finish(member.timing) / 2;
}

static double ns_added_to_a_wait(void)
{
    struct experiment experiment = {.run = run_turns, .daemon = daemon_start(PROBES_IF_POSSIBLE)};
    struct candidate results[CANDIDATES];

    daemon_select(experiment.daemon);
    must(slotbag_create(POOL_NAME, (const char *const[]){"slots=1", "fair=strict", NULL}));
    compare("Two workers take turns with one slot", "ns a wait", &experiment, results);
    daemon_stop(experiment.daemon);
    return results[WATCHED].median[0] - results[UNWATCHED].median[0];
}

static void scrape(void *unused)
{
    (void)unused;
    child_ready();
    for (;; sleep_ns(SCRAPE_NS)) {
        struct command metrics = command_start((const char *const[]){"slotbag", "metrics", NULL});

        while (fgetc(metrics.output) != EOF)
            continue;
        command_finish(&metrics);
    }
}

static void measure_scraped(void *subject, const void *conditions, double figures[])
{
    pid_t scraper = subject ? child_start(scrape, NULL) : 0;

    figures[0] = run_cycles(conditions);
    if (subject)
        child_kill(scraper);
}

void bench_metrics(void)
{
    const struct workload workload = {.workers = 1, .slots = 32, .round_ms = 200};
    struct experiment experiment = {run_cycles, workload, peer_slotbag.create(&workload), NULL};
    const struct comparison comparison = {
        "One worker, 32 slots", {"cycles/s"}, ROUNDS, measure_scraped, &experiment};
    struct candidate results[CANDIDATES] = {
        [UNWATCHED] = {.name = "not scraped"},
        [WATCHED] = {.name = "scraped 20 times a second", .subject = &experiment},
    };

    comparison_run(&comparison, results, CANDIDATES);
    peer_slotbag.destroy(experiment.pool);
    target_at_least("throughput, scraped / not",
                    results[WATCHED].median[0] / results[UNWATCHED].median[0], 0.97);
}

void bench_trace(void)
{
    target_at_least(
        "uncontended throughput, traced / not",
        share_of_throughput_kept("One worker, 32 slots",
                                 (struct workload){.workers = 1, .slots = 32, .round_ms = 200}),
        0.97);
    target_at_most("us added to a wait", ns_added_to_a_wait() / SB_US, 2);
    target_at_least(
        "contended throughput, traced / not",
        share_of_throughput_kept(
            "16 workers, 4 slots, 200 us sleeping hold",
            (struct workload){.workers = 16, .slots = 4, .hold_us = 200, .round_ms = 500}),
        0.95);
}

static int exit_at_once(void *unused)
{
    (void)unused;
    return 0;
}

/* It shares all that it can, since copying would hide the rest. */
static void start_and_end_a_process(void *stack_top)
{
    pid_t pid =
        clone(exit_at_once, stack_top,
              CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_VFORK | SIGCHLD, NULL);

    if (pid < 0 || waitpid(pid, NULL, 0) < 0)
        err(EXIT_FAILURE, "clone");
}

static void time_exits(void *argument)
{
    static char stack[64 * 1024] __attribute__((aligned(16)));
    struct timing *timing = argument;

    stay_on(timing->cpu);
    time_batches(timing, start_and_end_a_process, stack + sizeof(stack));
}

static void measure_exits(void *subject, const void *conditions, double figures[])
{
    struct daemon *daemon = subject ? daemon_start(PROBES_REQUIRED) : NULL;
    struct timing *timing = timing_create(daemon);

    (void)conditions;
    child_finish(child_start(time_exits, timing));
    figures[0] = timing_finish(timing);
    if (daemon)
        daemon_stop(daemon);
}

/* The trace has no probe on exits; the daemon has. */
void bench_exit(void)
{
    const struct comparison comparison = {
        "An unrelated process starts and exits", {"ns"}, 3 * ROUNDS, measure_exits, NULL};
    struct daemon *trial = daemon_start(PROBES_REQUIRED);
    struct candidate results[CANDIDATES] = {
        [UNWATCHED] = {.name = "no daemon"},
        [WATCHED] = {"a daemon with probes", trial ? NULL : PROBES_ABSENT, &results},
    };

    if (trial)
        daemon_stop(trial);
    comparison_run(&comparison, results, CANDIDATES);
    target_at_most("us added to an exit",
                   (results[WATCHED].median[0] - results[UNWATCHED].median[0]) / SB_US, 1);
}
