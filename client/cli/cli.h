/* How the commands of `slotbag` report, fail, and call the daemon. */
#ifndef SB_CLI_CLI_H
#define SB_CLI_CLI_H

#include "client/lib/internal.h"

#define EXIT_USAGE 2

/* One printable line on standard error. */
void cli_say(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void cli_exit(int status);
#define cli_die(...) (cli_say(__VA_ARGS__), cli_exit(EXIT_FAILURE))
#define cli_die_of_usage(...) (cli_say(__VA_ARGS__), cli_exit(EXIT_USAGE))
/* `run` has one status for all its own failures, since the others are its command's. */
void cli_fail_with(int status);
/* Exits if an allocation has failed. */
void *or_die(void *allocated) __attribute__((returns_nonnull));
/* Gives the status back, unless the output could not be written. */
int cli_finish(int status);

/* The arguments are kept in call->environment, whose bytes are to be freed. */
void cli_add_argument(struct sb_call *call, const char *argument);
/*
 * For a command that waits: pauses, for longer the more often it has asked, and only asks.
 * False if the pool has gone.
 */
bool cli_ask_again(const struct sb_call *call, int times_asked, struct sb_answer *answer);

/* Makes the call, shows the daemon's remark if it has one, and exits on failure. */
void cli_call(const struct sb_call *call, struct sb_answer *answer);

/* What the daemon finds wrong in this respect; empty if nothing, or if it does not answer. */
struct sb_error cli_diagnose(const struct sb_run_dir *run_dir, enum sb_topic topic);

#endif
