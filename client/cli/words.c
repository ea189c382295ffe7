/* slotbag --words [COMMAND], for completion: the commands, or the pools that one could name. */
#include <stdio.h>
#include <stdlib.h>

#include "client/cli/cli.h"
#include "client/cli/report.h"

/* Pressing Tab starts no daemon. */
static void print_pools(const struct sb_run_dir *run_dir)
{
    struct sb_call call = {.run_dir = *run_dir,
                           .request = {.protocol = SB_PROTOCOL, .op = SB_OP_STATUS},
                           .timeout_ms = 1000,
                           .never_start = true};
    struct report report;
    struct sb_error ignored;
    if (report_fetch(&call, &report, &ignored) < 0)
        return;
    for (struct pool_report part = {0}; report_next_pool(&report, &part);)
        puts(part.pool->name);
    report_free(&report);
}

int command_words(char **argv)
{
    struct sb_run_dir run_dir;
    struct sb_error ignored;
    if (!argv[1]) {
        cli_print_commands();
    } else if (cli_takes_pool(argv[1]) && sb_run_dir_own(&run_dir, &ignored) == 0) {
        print_pools(&run_dir);
        bool system_too = run_dir.kind == SB_USER_RUN_DIR;
        sb_run_dir_system(&run_dir);
        if (system_too)
            print_pools(&run_dir);
    }
    return EXIT_SUCCESS;
}
