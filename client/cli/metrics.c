/* slotbag metrics. Each daemon writes its own text; this only shuffles their families together. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/cli.h"
#include "client/cli/report.h"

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

int command_metrics(char **argv)
{
    cli_parse(argv, &(struct cli_syntax){.takes_no_pool = true});
    struct reports texts;
    struct sb_error error;
    if (reports_fetch(&(struct query){.op = SB_OP_METRICS}, &texts, &error) < 0)
        cli_die("%s", error.text);
    if (*texts.system_outage.text)
        cli_say("%s", texts.system_outage.text);
    while (texts.each[0].start < texts.each[0].end)
        for (size_t i = 0; i < texts.count; i++)
            print_family(&texts.each[i], i == 0);
    return EXIT_SUCCESS;
}
