/* slotbag status. */
#include <stdio.h>
#include <stdlib.h>

#include "client/cli/cli.h"
#include "client/cli/report.h"

int command_status(char **argv)
{
    bool json = false;
    const struct cli_option options[] = {{"json", 0, &json, NULL}, {0}};
    const char *name =
        cli_parse(argv, &(struct cli_syntax){.options = options, .pool_is_optional = true});
    struct reports reports;
    struct sb_error error;
    if (reports_fetch(&(struct query){.op = SB_OP_STATUS, .pool = name}, &reports, &error) < 0)
        cli_die("%s", error.text);
    if (*reports.system_outage.text)
        cli_say("%s", reports.system_outage.text);

    if (json)
        reports_print_json(reports.each, reports.count);
    for (size_t i = 0; !json && i < reports.count; i++) {
        fputs(i ? "\n" : "", stdout);
        report_print_table(&reports.each[i], name);
    }
    return EXIT_SUCCESS;
}
