/* slotbag: the table of commands, which drives dispatch, help and completion. */
#include <stdio.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/words.h"
#include "common/text.h"

/* A test checks the manual against this. */
static const struct cli_command *const commands[] = {
    &run_command,     &create_command,      &status_command, &history_command,  &top_command,
    &trace_command,   &metrics_command,     &doctor_command, &show_command,     &set_command,
    &pause_command,   &resume_command,      &cancel_command, &drain_command,    &undrain_command,
    &refresh_command, &finish_command,      &reopen_command, &purge_command,    &resend_command,
    &destroy_command, &forget_host_command, &reload_command, &shutdown_command, NULL};

static const struct cli_command *find_command(const char *name)
{
    struct sb_guess guess = {""};
    for (size_t i = 0; commands[i]; i++) {
        if (!strcmp(commands[i]->name, name))
            return commands[i];
        sb_guess(&guess, name, strlen(name), commands[i]->name);
    }
    cli_die_of_usage("unknown command '%s'%s", name,
                     *guess.text ? guess.text : "; see slotbag --help");
}

/* slotbag --words [COMMAND [WORD]], for completion. */
static void print_words(char **words)
{
    for (size_t i = 0; !words[0] && commands[i]; i++)
        puts(commands[i]->name);
    if (words[0])
        words_print(find_command(words[0]), words[1]);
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
        print_words(argv + 2);
    else
        return cli_finish(find_command(name)->run(argv + 1));
    return cli_finish(EXIT_SUCCESS);
}
