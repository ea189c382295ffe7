/* What the commands of `slotbag` share. */
#ifndef SB_CLI_H
#define SB_CLI_H

#include "client/lib/request.h"

#define EXIT_USAGE 2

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
    bool pool_is_optional;
    bool takes_no_pool;
    char ***command; /* gets what follows the pool and the options; NULL if nothing may */
};

/* argv[0] is the command's name. Gives the pool's name, or NULL. Exits if it cannot. */
const char *cli_parse(char **argv, const struct cli_syntax *syntax);

/* One printable line on standard error. */
void cli_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void cli_die(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void cli_die_of_usage(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void cli_help(const char *command);
void cli_print_help(void);
void cli_print_commands(void);
bool cli_takes_pool(const char *command);
/* Gives the status back, unless the output could not be written. */
int cli_finish(int status);

/* `run` has one status for all its own failures, since the others are its command's. */
void cli_fail_with(int status);

/* Makes the call, shows the daemon's remark if it has one, and exits on failure. */
void cli_call(const struct sb_call *call, struct sb_answer *answer);

/* What the daemon finds wrong in this respect; empty if nothing, or if it does not answer. */
struct sb_error cli_diagnose(const struct sb_run_dir *run_dir, enum sb_topic topic);

/* Each gives the exit status. */
int command_create(char **argv);
int command_run(char **argv);
int command_set(char **argv);
int command_pause(char **argv);
int command_resume(char **argv);
int command_destroy(char **argv);
int command_shutdown(char **argv);
int command_status(char **argv);
int command_words(char **argv);
int command_metrics(char **argv);
int command_doctor(char **argv);

#endif
