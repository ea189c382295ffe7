/* SPDX-License-Identifier: MIT */
#include "cost.h"

#include <err.h>
#include <spawn.h>
#include <stdlib.h>
#include <time.h>

#include "child.h"
#include "os.h"

int64_t time_command(const char *const argv[])
{
    pid_t child;
    int64_t start_ns = sb_now_ns();

    if (posix_spawnp(&child, argv[0], NULL, NULL, (char *const *)argv, environ) != 0)
        errx(EXIT_FAILURE, "cannot run %s", argv[0]);
    child_finish(child);
    return sb_now_ns() - start_ns;
}

int64_t own_cpu_ns(pid_t pid)
{
    clockid_t clock;
    struct timespec used;

    if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &used) != 0)
        errx(EXIT_FAILURE, "cannot read the CPU time of process %d", pid);
    return used.tv_sec * SB_SECOND + used.tv_nsec;
}

int64_t cpu_ns(const pid_t pids[], unsigned count)
{
    int64_t total_ns = 0;

    for (unsigned i = 0; i < count; i++) {
        char text[64];

        snprintf(text, sizeof(text), "/proc/%d/task/%d/children", pids[i], pids[i]);
        FILE *children = fopen(text, "re");
        if (!children)
            err(EXIT_FAILURE, "%s", text);
        total_ns += own_cpu_ns(pids[i]);
        while (fscanf(children, "%15s", text) == 1)
            total_ns += own_cpu_ns((pid_t)strtol(text, NULL, 10));
        fclose(children);
    }
    return total_ns;
}
