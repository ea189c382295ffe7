/* slotbag status --json. */
#ifndef SB_CLI_STATUS_JSON_H
#define SB_CLI_STATUS_JSON_H

#include "client/cli/report.h"

void status_print_json(const struct report reports[], size_t count);

#endif
