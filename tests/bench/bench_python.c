/* SPDX-License-Identifier: MIT */
/*
 * The Python binding beside the standard library. Each round is one run of measure.py, on a wheel
 * that is built first. Like `make bench`, this runs from the top of the checkout.
 */
#include <err.h>
#include <libgen.h>
#include <stdlib.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "number.h"
#include "os.h"
#include "target.h"

#define SCRIPT "client/python/bench/measure"

enum {
    RATE,
    CPU_NS
};

struct trial {
    const char *build;
    const char *workload;
    const char *bytes; /* or NULL */
};

/* False if the script printed nothing, which is how it says that it cannot run here. */
static bool ask_script(const char *const argv[], char *line, int size)
{
    struct command script = command_start(argv);
    bool answered = fgets(line, size, script.output) != NULL;

    command_finish(&script);
    return answered;
}

static void measure(void *subject, const void *conditions, double figures[])
{
    const struct trial *trial = conditions;
    const char *argv[] = {SCRIPT, trial->build, trial->workload, subject, trial->bytes, NULL};
    char line[128];
    const char *answer = line;

    if (!ask_script(argv, line, sizeof(line)))
        errx(EXIT_FAILURE, SCRIPT " gave no figures");

    double operations = (double)take_number(&answer);
    figures[RATE] = operations * SB_SECOND / (double)take_number(&answer);
    figures[CPU_NS] = (double)take_number(&answer) / operations;
}

/* Gives slotbag's rate, which is the first, as a multiple of each candidate's. */
static void compare(const char *title, const struct trial *trial, struct candidate candidates[],
                    size_t count, double ratios[])
{
    const struct comparison comparison = {
        .title = title,
        .figures = {[RATE] = "a second", [CPU_NS] = "CPU ns each"},
        .rounds = 5,
        .measure = measure,
        .conditions = trial,
    };

    comparison_run(&comparison, candidates, count);
    for (size_t i = 0; i < count; i++)
        ratios[i] = candidates[0].median[RATE] / candidates[i].median[RATE];
}

void bench_python(void)
{
    SB_AUTO_FREE char *self = realpath("/proc/self/exe", NULL);
    if (!self)
        err(EXIT_FAILURE, "/proc/self/exe");

    const char *build = dirname(dirname(self));
    char line[16];
    const char *why_absent =
        ask_script((const char *[]){SCRIPT, build, NULL}, line, sizeof(line)) ? NULL : "not built";
    struct candidate channels[] = {
        {.name = "slotbag", .why_absent = why_absent, .subject = "slotbag"},
        {.name = "shared_memory, index pipes",
         .why_absent = why_absent,
         .subject = "shared_memory"},
        {.name = "multiprocessing.Queue", .why_absent = why_absent, .subject = "queue"},
    };
    struct candidate guards[] = {
        {.name = "slotbag", .why_absent = why_absent, .subject = "slotbag"},
        {.name = "multiprocessing.Semaphore", .why_absent = why_absent, .subject = "semaphore"},
    };
    struct candidate loops[] = {
        {.name = "the view is left bound", .why_absent = why_absent, .subject = "plain_loop"},
        {.name = "the view is deleted", .why_absent = why_absent, .subject = "deleting_loop"},
    };
    struct candidate maps[] = {
        {.name = "slotbag", .why_absent = why_absent, .subject = "slotbag"},
        {.name = "pickled arrays", .why_absent = why_absent, .subject = "pickling"},
    };
    double ratios[SB_LENGTH(channels)];
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);

    daemon_select(daemon);
    compare("Python, 4 KB messages between two processes", &(struct trial){build, "pass", "4096"},
            channels, SB_LENGTH(channels), ratios);
    target_at_least("4 KB messages, times shared_memory's", ratios[1], 2);
    target_at_least("4 KB messages, times Queue's", ratios[2], 10);

    compare("Python, 6 MB frames between two processes", &(struct trial){build, "pass", "6291456"},
            channels, SB_LENGTH(channels), ratios);
    target_at_least("6 MB frames, times shared_memory's", ratios[1], 1);
    target_at_least("6 MB frames, times Queue's", ratios[2], 40);

    compare("Python, a numpy loop over 4 KB messages", &(struct trial){build, "pass", "4096"},
            loops, SB_LENGTH(loops), ratios);
    target_at_least("4 KB, the plain loop, times a deleting one's", ratios[1], 0.9);

    compare("Python, a numpy loop over 6 MB frames", &(struct trial){build, "pass", "6291456"},
            loops, SB_LENGTH(loops), ratios);
    target_at_least("6 MB, the plain loop, times a deleting one's", ratios[1], 0.9);

    compare("Python, ProcessPoolExecutor.map over 6 MB arrays",
            &(struct trial){build, "map", "6291456"}, maps, SB_LENGTH(maps), ratios);
    target_at_least("an executor's map, times pickling's", ratios[1], 10);

    compare("Python, an empty `with` block", &(struct trial){build, "with", NULL}, guards,
            SB_LENGTH(guards), ratios);
    target_at_least("`with` blocks, times Semaphore's", ratios[1], 1);
    daemon_stop(daemon);
}
