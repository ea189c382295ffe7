/* One table of commands drives the help and the completions; a test checks the manual against it.
 */
#include <stdio.h>
#include <string.h>

#include "client/cli/cli.h"
#include "common/cleanup.h"

#define WHOSE                                                                                      \
    "A pool is yours alone, unless --system asks for one of the system's daemon, which\n"          \
    "all users can share. $" SB_DIR_VARIABLE " names any other daemon's directory."

static const struct command {
    const char *name;
    const char *arguments;
    const char *summary;
    const char *options; /* or NULL */
    bool takes_settings;
} commands[] = {
    {"run", "POOL [OPTION]... -- COMMAND...", "run a command while it holds a slot",
     "  --take N                   hold N slots, all or none\n"
     "  -n, --nonblock             give up if that would mean waiting\n"
     "  -w, --wait SECONDS         give up after this long\n"
     "  -E, --conflict-exit-code N exit with N on giving up (default 75)\n"
     "  --leftovers wait|kill|ignore\n"
     "                             for processes that outlive the command: keep the slot\n"
     "                             until they are gone (default), end them, or let go\n"
     "\n"
     "The command gets SLOTBAG_VALUE and SLOTBAG_INDEX. Settings make the pool on first use.\n"
     "The exit status is the command's; else 125 (slotbag failed), 126 or 127 (cannot run).\n",
     true},
    {"create", "POOL SETTING...", "make a pool, unless it exists", NULL, true},
    {"status", "[POOL] [--json]", "show who holds what, and who waits", NULL, false},
    {"top", "[POOL]", "watch use, waits and deaths as they happen",
     "  -d, --interval TIME   between refreshes (default 1s)\n", false},
    {"trace", "[POOL] [OPTION]...", "show each wait, and behind whom; needs root",
     "  --min TIME                 only waits of at least this long, such as 5ms\n"
     "  -p, --pid PID              only this process's waits, and its death\n"
     "  -d, --duration SECONDS     stop after this long, as at Ctrl-C\n"
     "  --json                     one JSON object a line\n"
     "  --hist                     only a histogram for each pool, at the end\n"
     "  --stacks                   the waiter's stack under each wait\n"
     "  --folded                   only folded stacks, at the end, for a flame graph\n"
     "  --timeline FILE            also write the waits to a file that Perfetto opens\n"
     "\n"
     "At the end come the worst waits, and the holders that caused the most waiting.\n",
     false},
    {"metrics", "", "print counters in the Prometheus text format", NULL, false},
    {"doctor", "", "check this host, and look for deadlocks", NULL, false},
    {"set", "POOL SETTING...", "change a live pool", NULL, true},
    {"pause", "POOL", "stop lending; holders keep what they have", NULL, false},
    {"resume", "POOL", "lend again", NULL, false},
    {"destroy", "POOL [--force]", "remove a pool that nobody has open", NULL, false},
    {"shutdown", "", "stop the daemon; pools and leases stay", NULL, false},
};

static void print_settings(void)
{
    puts("\nSettings:");
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        const struct sb_setting *setting = &sb_setting_table[key];
        if (key == SB_SET_MIN_IDLE)
            puts("\nSettings for a slot's life, commands that make tokens, and connections:");
        char form[64];
        snprintf(form, sizeof(form), "--%s %s", setting->name, setting->argument);
        for (char *at = form; (at = strchr(at, '_'));)
            *at = '-';
        printf("  %-31s %s", form, setting->help);
        if (setting->fallback && setting->form != SB_FORM_SWITCH)
            printf(" (default %s)", setting->fallback);
        putchar('\n');
    }
}

void cli_print_help(void)
{
    puts("Usage: slotbag COMMAND [ARGUMENT]...\n"
         "Share buffers, GPUs, ports or a plain count between the processes of this host.\n"
         "\nCommands:");
    for (size_t i = 0; i < SB_LENGTH(commands); i++)
        printf("  %-8s %-31s %s\n", commands[i].name, commands[i].arguments, commands[i].summary);
    print_settings();
    puts("\n`slotbag COMMAND --help` says more; `slotbag --version` gives the version.\n" WHOSE);
}

static const struct command *find_command(const char *name)
{
    for (size_t i = 0; i < SB_LENGTH(commands); i++)
        if (!strcmp(commands[i].name, name))
            return &commands[i];
    cli_die_of_usage("unknown command '%s'; see slotbag --help", name);
}

void cli_print_commands(void)
{
    for (size_t i = 0; i < SB_LENGTH(commands); i++)
        puts(commands[i].name);
}

bool cli_takes_pool(const char *command)
{
    return strstr(find_command(command)->arguments, "POOL");
}

int cli_finish(int status)
{
    if (fflush(stdout) != 0 || ferror(stdout))
        cli_die("cannot write the output: %m");
    return status;
}

void cli_help(const char *name)
{
    const struct command *command = find_command(name);
    printf("Usage: slotbag %s %s\n%c%s.\n", command->name, command->arguments,
           command->summary[0] & ~0x20, command->summary + 1);
    if (command->options)
        printf("\nOptions:\n%s", command->options);
    if (command->takes_settings)
        print_settings();
    puts("\n" WHOSE);
    exit(cli_finish(EXIT_SUCCESS));
}
