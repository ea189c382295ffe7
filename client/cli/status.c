/* slotbag status: which daemons to ask. */
#include <stdio.h>

#include "client/cli/cli.h"
#include "client/cli/report.h"
#include "shm/cleanup.h"

/* The user's daemon, then the system's if one is listening. A user who has none is not given one.
 */
static size_t fetch_all(struct report reports[2])
{
    struct sb_error error;
    struct sb_call own = {.request = {.protocol = SB_PROTOCOL, .op = SB_OP_STATUS}};
    if (sb_place_own(&own.place, &error) < 0)
        cli_die("%s", error.text);
    struct sb_call system = own;
    sb_place_system(&system.place);
    system.never_start = true;
    struct report shared;
    bool has_shared =
        own.place.kind == SB_USER_PLACE && report_fetch(&system, &shared, &error) == 0;

    size_t count = 0;
    if ((!has_shared || access(own.place.path, F_OK) == 0) &&
        report_fetch(&own, &reports[count++], &error) < 0)
        cli_die("%s", error.text);
    if (has_shared)
        reports[count++] = shared;
    return count;
}

int command_status(char **argv)
{
    bool json = false;
    const struct cli_option options[] = {{"json", 0, &json, NULL}, {0}};
    const char *name =
        cli_parse(argv, &(struct cli_syntax){.options = options, .pool_is_optional = true});
    struct report reports[2];
    size_t count = name ? 1 : fetch_all(reports);
    struct sb_call call;
    struct sb_error error;
    if (name && (sb_call_existing(&call, SB_OP_STATUS, name, &error) < 0 ||
                 report_fetch(&call, &reports[0], &error) < 0))
        cli_die("%s", error.text);

    if (json)
        reports_print_json(reports, count);
    for (size_t i = 0; !json && i < count; i++) {
        fputs(i ? "\n" : "", stdout);
        report_print_table(&reports[i], name);
    }
    return EXIT_SUCCESS;
}
