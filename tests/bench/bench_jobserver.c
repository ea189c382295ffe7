/* SPDX-License-Identifier: MIT */
/*
 * What a build pays for getting its jobs from a pool: 2,000 recipes that run true(1), under
 * `slotbag run --jobserver`, and under the tool's own -j with as many jobs as the pool has slots.
 * The newer tools are those of scripts/install-build-tools.
 */
#include <err.h>
#include <stdlib.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "os.h"
#include "target.h"

#define RECIPES 2000

static void write_project(const char *directory)
{
    SB_AUTO_FREE char *make_path = format("%s/Makefile", directory);
    SB_AUTO_FREE char *ninja_path = format("%s/build.ninja", directory);
    FILE *make = fopen(make_path, "we");
    FILE *ninja = fopen(ninja_path, "we");
    if (!make || !ninja)
        err(EXIT_FAILURE, "%s", directory);

    fputs("rule job\n  command = /bin/true\n", ninja);
    for (int i = 0; i < RECIPES; i++) {
        fprintf(make, "all: t%1$d\nt%1$d:\n\t@/bin/true\n", i);
        fprintf(ninja, "build t%d: job\n", i);
    }
    if (fclose(make) != 0 || fclose(ninja) != 0)
        err(EXIT_FAILURE, "%s", directory);
}

static void measure_build(void *subject, const void *conditions, double figures[])
{
    (void)conditions;
    int64_t start_ns = sb_now_ns();
    struct command build = command_start(subject);

    while (fgetc(build.output) != EOF)
        continue;
    command_finish(&build);
    figures[0] = (double)(sb_now_ns() - start_ns) / SB_MS;
}

static void compare(const char *name, const char *program, const char *directory, long slots)
{
    SB_AUTO_FREE char *count = format("%ld", slots);
    SB_AUTO_FREE char *pool = format("cpu%ld", slots);
    SB_AUTO_FREE char *title = format("2,000 trivial recipes, %s, %ld jobs", name, slots);
    const char *own[] = {program, "--quiet", "-C", directory, "-j", count, NULL};
    const char *pooled[] = {"slotbag", "run",     pool, "--slots", count, "--jobserver",
                            program,   "--quiet", "-C", directory, NULL};
    const char *absent =
        *program == '/' && access(program, X_OK) < 0 ? "scripts/install-build-tools" : NULL;
    const struct comparison comparison = {
        .title = title, .figures = {"ms"}, .rounds = 9, .measure = measure_build};
    struct candidate ways[] = {
        {.name = "its own -j", .subject = own, .why_absent = absent},
        {.name = "slotbag run --jobserver", .subject = pooled, .why_absent = absent},
    };

    comparison_run(&comparison, ways, SB_LENGTH(ways));
    target_at_most(format("%s, %ld jobs: --jobserver / -j", name, slots),
                   ways[1].median[0] / ways[0].median[0], 1.1);
}

void bench_jobserver(void)
{
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    const char *tools = getenv("TEST_BUILD_TOOLS");
    tools = tools ? tools : "/opt/slotbag-build-tools";
    SB_AUTO_FREE char *new_make = format("%s/bin/make", tools);
    SB_AUTO_FREE char *ninja = format("%s/bin/ninja", tools);
    long processors = sysconf(_SC_NPROCESSORS_ONLN);

    daemon_select(daemon);
    unsetenv("MAKEFLAGS"); /* those of `make bench` */
    write_project(daemon->directory);
    compare("make", "make", daemon->directory, processors);
    compare("make", "make", daemon->directory, 4 * processors);
    compare("today's make", new_make, daemon->directory, processors);
    compare("ninja", ninja, daemon->directory, processors);
    daemon_stop(daemon);
}
