/* slotbag status, for people. What others have named comes last in a row, or is padded to fit. */
#ifndef SB_CLI_STATUS_TABLE_H
#define SB_CLI_STATUS_TABLE_H

#include "client/cli/report.h"

void report_print_table(const struct report *report, bool whole);

#endif
