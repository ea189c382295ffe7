#include "client/cli/trace/folded.h"

#include <string.h>

#include "client/cli/cli.h"
#include "client/cli/trace/json.h"
#include "client/cli/trace/text.h"
#include "common/cleanup.h"
#include "common/clock.h"
#include "common/text.h"

static json_t *totals; /* nanoseconds, by stack */

static void put_frame(FILE *out, const char *before, const char *name)
{
    char safe[1024];
    fputs(before, out);
    for (const char *at = sb_printable(safe, sizeof(safe), name); *at; at++)
        if (*at == ';')
            fputs("\\x3b", out);
        else
            fputc(*at, out);
}

static void begin(void)
{
    totals = or_die(json_object());
}

static void add(const struct record *record)
{
    if (record->kind != RECORD_WAIT)
        return;
    SB_AUTO_FREE char *line = NULL;
    size_t length = 0;
    FILE *out = or_die(open_memstream(&line, &length));
    put_frame(out, "", record->who.comm);
    for (size_t i = record->stack ? record->stack->depth : 0; i-- > 0;) {
        const struct frame *frame = record->stack->frames[i];
        put_frame(out, frame->function ? ";" : ";in ",
                  frame->function ? frame->function : frame->file);
    }
    put_frame(out, ";pool ", record->pool);
    if (record->queue)
        put_frame(out, ";queue ", record->queue);
    else if (record->behind.pid)
        put_frame(out, ";behind ", record->behind.comm);
    fclose(out);
    json_int_t total_ns = json_integer_value(json_object_get(totals, line)) + record->waited_ns;
    json_object_set_new(totals, line, json_integer(total_ns));
}

static void end(const struct summary *summary, uint64_t lost)
{
    for (void *at = json_object_iter(totals); at; at = json_object_iter_next(totals, at))
        printf("%s %lld\n", json_object_iter_key(at),
               json_integer_value(json_object_iter_value(at)) / SB_US);
    json_decref(totals);
    fflush(stdout);
    text_summary(stderr, summary, lost);
}

const struct format folded_format = {begin, add, text_lost, NULL, end};
