/* slotbag: picks the command. */
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/cli.h"
#include "common/cleanup.h"

/* Those with large libraries are programs of their own, installed beside this one. */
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

static const struct {
    const char *name;
    int (*run)(char **argv);
} commands[] = {
    {"run", command_run},         {"create", command_create},
    {"status", command_status},   {"top", run_tool},
    {"trace", run_tool},          {"set", command_set},
    {"pause", command_pause},     {"resume", command_resume},
    {"destroy", command_destroy}, {"shutdown", command_shutdown},
    {"--words", command_words},   {"metrics", command_metrics},
    {"doctor", command_doctor},
};

static int run_command(char **argv)
{
    for (size_t i = 0; i < SB_LENGTH(commands); i++)
        if (!strcmp(commands[i].name, argv[0]))
            return commands[i].run(argv);
    cli_die_of_usage("unknown command '%s'; see slotbag --help", argv[0]);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        cli_die_of_usage("a command is missing; see slotbag --help");
    const char *name = argv[1];
    if (!strcmp(name, "help") && argc > 2)
        cli_help(argv[2]);
    if (!strcmp(name, "--help") || !strcmp(name, "-h") || !strcmp(name, "help"))
        cli_print_help();
    else if (!strcmp(name, "--version") || !strcmp(name, "-V"))
        puts("slotbag " SB_VERSION);
    else
        return cli_finish(run_command(argv + 1));
    return cli_finish(EXIT_SUCCESS);
}
