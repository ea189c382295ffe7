/* slotbag status --json. Holders are written one by one, since there may be a million. */
#ifndef SB_CLI_STATUS_JSON_H
#define SB_CLI_STATUS_JSON_H

#include "client/cli/report.h"

void reports_print_json(const struct report reports[], size_t count);

#endif
