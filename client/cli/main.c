/* slotbag: the table of commands, which drives dispatch, help and completion. */
#include <stdio.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/report.h"

/* A test checks the manual against this. */
static const struct cli_command *const commands[] = {&run_command,
                                                     &create_command,
                                                     &status_command,
                                                     &top_command,
                                                     &trace_command,
                                                     &metrics_command,
                                                     &doctor_command,
                                                     &show_command,
                                                     &set_command,
                                                     &pause_command,
                                                     &resume_command,
                                                     &cancel_command,
                                                     &drain_command,
                                                     &undrain_command,
                                                     &refresh_command,
                                                     &destroy_command,
                                                     &reload_command,
                                                     &shutdown_command,
                                                     NULL};

static const struct cli_command *find_command(const char *name)
{
    for (size_t i = 0; commands[i]; i++)
        if (!strcmp(commands[i]->name, name))
            return commands[i];
    cli_die_of_usage("unknown command '%s'; see slotbag --help", name);
}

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

/* slotbag --words [COMMAND], for completion: the commands, or the pools that one could name. */
static void print_words(const char *command)
{
    for (size_t i = 0; !command && commands[i]; i++)
        puts(commands[i]->name);
    struct sb_run_dir run_dir;
    if (!command || !strstr(find_command(command)->arguments, "POOL") ||
        sb_run_dir_own(&run_dir, &(struct sb_error){""}) < 0)
        return;
    print_pools(&run_dir);
    if (run_dir.kind != SB_USER_RUN_DIR)
        return;
    sb_run_dir_system(&run_dir);
    print_pools(&run_dir);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        cli_die_of_usage("a command is missing; see slotbag --help");
    const char *name = argv[1];
    if (!strcmp(name, "help") && argc > 2)
        cli_help(find_command(argv[2]));
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help"))
        cli_print_help(commands);
    else if (!strcmp(name, "--version") || !strcmp(name, "-V"))
        puts("slotbag " SB_VERSION);
    else if (!strcmp(name, "--words"))
        print_words(argv[2]);
    else
        return cli_finish(find_command(name)->run(argv + 1));
    return cli_finish(EXIT_SUCCESS);
}
