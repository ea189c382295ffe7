/* The words that the shells' completions offer. Pressing Tab starts no daemon, and never fails. */
#ifndef SB_CLI_WORDS_H
#define SB_CLI_WORDS_H

#include "client/cli/arguments.h"

/*
 * Prints what could follow the command's name, if `before` is NULL; or else what could follow that
 * word, which is a pool or an option.
 */
void words_print(const struct cli_command *command, const char *before);

#endif
