/* SPDX-License-Identifier: MIT */
/*
 * Python's adapters beside the stock pools. Each executable client/python/bench/NAME-bench starts
 * its own servers and does its own measuring, on the binding that is staged in the build directory
 * that it is given. What it prints is passed on, except for lines that state a target:
 *
 *   target VALUE AT_LEAST AIM WHAT       where any of the three numbers may be nan
 */
#include <glob.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"
#include "child.h"
#include "daemon.h"
#include "os.h"
#include "target.h"

#define SCRIPTS "client/python/bench/*-bench"
#define TARGET "target "

static void pass_on(char *line)
{
    if (strncmp(line, TARGET, strlen(TARGET)) != 0) {
        fputs(line, stdout);
        return;
    }

    char *rest = line + strlen(TARGET);
    double value = strtod(rest, &rest);
    double bound = strtod(rest, &rest);
    double aim = strtod(rest, &rest);

    rest[strcspn(rest, "\n")] = '\0';
    target_with_aim(rest + strspn(rest, " "), value, bound, aim);
}

void bench_adapters(void)
{
    SB_AUTO_FREE char *build = find_built("..");
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    glob_t scripts = {0};

    daemon_select(daemon);
    glob(SCRIPTS, 0, NULL, &scripts);
    for (size_t i = 0; i < scripts.gl_pathc; i++) {
        struct command script = command_start((const char *[]){scripts.gl_pathv[i], build, NULL});

        for (char line[512]; fgets(line, sizeof(line), script.output);)
            pass_on(line);
        command_finish(&script);
    }
    globfree(&scripts);
    daemon_stop(daemon);
}
