/* A command's arguments (its pool, its own options, and settings as options), and their help. */
#ifndef SB_CLI_ARGUMENTS_H
#define SB_CLI_ARGUMENTS_H

#include "client/cli/cli.h"

struct cli_command {
    const char *name;
    int (*run)(char **argv); /* gives the exit status */
    const char *arguments;
    const char *summary;
    const char *options; /* indented lines of options, then any notes; or NULL */
    bool takes_settings;
};

/* An option of one command, beside the settings. */
struct cli_option {
    const char *name;
    char letter;       /* or 0 */
    bool *flag;        /* set if it is given, or: */
    const char **text; /* its argument */
};

struct cli_syntax {
    const struct cli_option *options; /* ends with zeroes; or NULL */
    struct sb_settings *settings;     /* where `--key value` goes; NULL if there are none */
    struct {
        const char *name; /* for an error, such as "the value" */
        const char **text;
    } operand; /* a word that must follow the pool; or zeroes */
    bool pool_is_optional;
    bool takes_no_pool;
    char ***command; /* gets what follows the pool and the options; NULL if nothing may */
};

/* argv[0] is the command's name. Gives the pool's name, or NULL. Exits if it cannot. */
const char *cli_parse(const struct cli_command *command, char **argv,
                      const struct cli_syntax *syntax);

_Noreturn void cli_help(const struct cli_command *command);
/* The help of `slotbag` itself. The list ends with NULL. */
void cli_print_help(const struct cli_command *const commands[]);

#endif
