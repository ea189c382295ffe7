/* slotbag status and slotbag metrics, which print what the daemons report. */
#include <stdio.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/status_json.h"
#include "client/cli/status_table.h"

static struct reports fetch(enum sb_op op, const char *pool)
{
    struct reports reports;
    struct sb_error error;
    if (reports_fetch(&(struct query){.op = op, .pool = pool}, &reports, &error) < 0)
        cli_die("%s", error.text);
    if (*reports.system_outage.text)
        cli_say("%s", reports.system_outage.text);
    return reports;
}

static int command_status(char **argv)
{
    bool json = false;
    const struct cli_option options[] = {{"json", 0, &json, NULL}, {0}};
    const char *name = cli_parse(
        &status_command, argv, &(struct cli_syntax){.options = options, .pool_is_optional = true});
    struct reports reports = fetch(SB_OP_STATUS, name);
    if (json)
        reports_print_json(reports.each, reports.count);
    for (size_t i = 0; !json && i < reports.count; i++) {
        fputs(i ? "\n" : "", stdout);
        report_print_table(&reports.each[i], name);
    }
    return EXIT_SUCCESS;
}

const struct cli_command status_command = {
    "status", command_status, "[POOL] [--json]", "show who holds what, and who waits", NULL, false};

/* The start of the next line that begins so, or the end. */
static const char *next_line(const char *at, const char *end, const char *beginning)
{
    const char *found = memmem(at, (size_t)(end - at), beginning, strlen(beginning));
    return found ? found + 1 : end;
}

/* Prints the family at the start of what is left of the text, and leaves the rest. */
static void print_family(struct report *text, bool with_heading)
{
    const char *end = next_line(text->start, text->end, "\n# HELP ");
    const char *start = with_heading ? text->start : next_line(text->start, end, "\nslotbag_");
    fwrite(start, 1, (size_t)(end - start), stdout);
    text->start = end;
}

static int command_metrics(char **argv)
{
    cli_parse(&metrics_command, argv, &(struct cli_syntax){.takes_no_pool = true});
    /* Each daemon writes its own text; this only interleaves their families. */
    struct reports texts = fetch(SB_OP_METRICS, NULL);
    while (texts.each[0].start < texts.each[0].end)
        for (size_t i = 0; i < texts.count; i++)
            print_family(&texts.each[i], i == 0);
    return EXIT_SUCCESS;
}

const struct cli_command metrics_command = {
    "metrics", command_metrics, "", "print counters in the Prometheus text format", NULL, false};
