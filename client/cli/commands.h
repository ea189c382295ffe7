/* The commands. Each is defined beside its code, and main.c has the one table of them. */
#ifndef SB_CLI_COMMANDS_H
#define SB_CLI_COMMANDS_H

#include "client/cli/arguments.h"

extern const struct cli_command run_command;
extern const struct cli_command status_command, history_command, metrics_command;
extern const struct cli_command doctor_command;
extern const struct cli_command top_command, trace_command;
extern const struct cli_command create_command, set_command, pause_command, resume_command,
    refresh_command, destroy_command, shutdown_command;
extern const struct cli_command drain_command, undrain_command, cancel_command, show_command,
    reload_command, forget_host_command;
extern const struct cli_command finish_command, reopen_command, purge_command, resend_command;

#endif
