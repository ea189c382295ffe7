/*
 * The commands with large libraries are programs of their own, installed beside `slotbag`. They
 * link this file too, for their help.
 */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>

#include "client/cli/commands.h"

static int run_tool(char **argv)
{
    char self[PATH_MAX];
    char tool[2 * PATH_MAX];
    if (!realpath("/proc/self/exe", self))
        cli_die("cannot find where slotbag is installed: %m");
    snprintf(tool, sizeof(tool), "%s/../libexec/slotbag/%s", dirname(self), argv[0]);
    execv(tool, argv);
    cli_die("cannot run %s: %m", tool);
}

const struct cli_command top_command = {
    "top",
    run_tool,
    "[POOL]",
    "watch holders, waits and deaths as they happen",
    "  -d, --interval TIME   the time between updates (default 1s)\n",
    false};

const struct cli_command trace_command = {
    "trace",
    run_tool,
    "[POOL] [OPTION]...",
    "show each wait, and which holder caused it; needs root",
    "  --min TIME                 show only waits of at least this long, such as 5ms\n"
    "  -p, --pid PID              show only this process's waits and its death\n"
    "  -d, --duration SECONDS     stop after this long\n"
    "  --json                     print one JSON object on each line\n"
    "  --hist                     print only a histogram for each pool, at the end\n"
    "  --stacks                   print the waiter's stack under each wait\n"
    "  --folded                   print only folded stacks, for a flame graph\n"
    "  --timeline FILE            also write the waits to a file that Perfetto opens\n"
    "\n"
    "The trace ends with the longest waits, and the holders that caused most waiting.\n",
    false};
