#include "client/cli/trace/text.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/cli.h"
#include "common/cleanup.h"
#include "common/clock.h"
#include "common/text.h"

#define BAR "########################################"

struct shown {
    char text[256];
};

static struct shown shown(const char *text)
{
    struct shown safe;
    sb_printable(safe.text, sizeof(safe.text), text);
    return safe;
}

static struct shown command_of(const struct process_id *id)
{
    char raw[SB_COMM_SIZE + SB_NAME_SIZE + 2];
    bool has_label = *id->label && strcmp(id->label, id->comm) != 0;
    snprintf(raw, sizeof(raw), "%s%s%s", id->comm, has_label ? ": " : "",
             has_label ? id->label : "");
    return shown(raw);
}

static struct shown name_of(struct process_id id)
{
    struct shown name = {"-"};
    if (id.pid)
        snprintf(name.text, sizeof(name.text), "%.64s%s%u (%.160s)", shown(id.user).text,
                 *id.user ? " " : "", id.pid, command_of(&id).text);
    return name;
}

static void print_heading(FILE *out)
{
    fprintf(out, "%-12s %-10s %-8s %-24s %7s %7s %8s  %-13s %s\n", "TIME", "POOL", "USER",
            "COMMAND", "PID", "TID", "WAITED", "OUTCOME", "BEHIND");
}

static void print_subject(FILE *out, const struct record *record)
{
    struct timespec wall = sb_timespec(wall_time_ns(record->time_ns));
    struct tm local;
    localtime_r(&wall.tv_sec, &local);
    char tid[16] = "-";
    if (record->tid)
        snprintf(tid, sizeof(tid), "%u", record->tid);
    fprintf(out, "%02d:%02d:%02d.%03d %-10s %-8s %-24s %7u %7s ", local.tm_hour, local.tm_min,
            local.tm_sec, (int)(wall.tv_nsec / SB_MS), shown(record->pool).text,
            shown(*record->who.user ? record->who.user : "-").text, command_of(&record->who).text,
            record->who.pid, tid);
}

static void print_frame(FILE *out, const struct frame *frame)
{
    if (frame->function)
        fprintf(out, "    %s", shown(frame->function).text);
    else
        fprintf(out, "    %#" PRIx64, frame->address);
    if (frame->source)
        fprintf(out, " at %s:%d", shown(basename(frame->source)).text, frame->line);
    fprintf(out, " in %s\n", shown(frame->file).text);
}

static void print_record(FILE *out, const struct record *record)
{
    print_subject(out, record);
    if (record->kind == RECORD_RECLAIM)
        fprintf(out, "%8s  slot %d reclaimed\n", "-", record->slot);
    else if (record->kind == RECORD_DEATH)
        fprintf(out, "%8s  %s, holding %u slot%s\n", "-", shown(record->manner).text, record->held,
                sb_plural(record->held));
    else
        fprintf(out, "%8s  %-13s %s%s\n", sb_time_text(record->waited_ns).text,
                outcome_text(record->outcome),
                !record->queue                       ? ""
                : strstr(record->queue, ROOM_SUFFIX) ? "queue "
                                                     : "empty queue ",
                (record->queue ? shown(record->queue) : name_of(record->behind)).text);
    for (size_t i = 0; record->stack && i < record->stack->depth; i++)
        print_frame(out, record->stack->frames[i]);
}

static void say_lost(uint64_t count)
{
    cli_say("%" PRIu64 " event%s lost: the output is too slow; --min or --pid would lighten it",
            count, sb_plural(count));
}

static struct sb_short_text bucket_start(unsigned bucket)
{
    return sb_time_text((INT64_C(1) << bucket) / 2 * SB_US);
}

static void print_histogram(const char *pool, const uint64_t buckets[WAIT_BUCKETS])
{
    unsigned first = WAIT_BUCKETS;
    unsigned last = 0;
    uint64_t most = 0;
    uint64_t total = 0;
    for (unsigned i = 0; i < WAIT_BUCKETS; i++) {
        first = buckets[i] && i < first ? i : first;
        last = buckets[i] ? i : last;
        most = buckets[i] > most ? buckets[i] : most;
        total += buckets[i];
    }
    printf("%s: %" PRIu64 " wait%s\n", shown(pool).text, total, sb_plural(total));
    for (unsigned i = first; most && i <= last; i++)
        printf("%8s to %-8s %10" PRIu64 " |%-*.*s|\n", bucket_start(i).text,
               bucket_start(i + 1).text, buckets[i], (int)strlen(BAR),
               (int)((buckets[i] * strlen(BAR) + most - 1) / most), BAR);
    putchar('\n');
}

static void print_rankings(FILE *out, const struct summary *summary)
{
    if (summary->worst_count) {
        fputs("\nThe worst waits:\n", out);
        print_heading(out);
    }
    for (size_t i = 0; i < summary->worst_count; i++)
        print_record(out, &summary->worst[i]);
    if (summary->blocker_count)
        fprintf(out, "\nThe holders that caused the most waiting:\n%8s %8s  %-10s %s\n", "WAITED",
                "WAITS", "POOL", "HOLDER");
    for (size_t i = 0; i < summary->blocker_count; i++) {
        const struct blocker *blocker = &summary->blockers[i];
        fprintf(out, "%8s %8" PRIu64 "  %-10s %s\n", sb_time_text(blocker->waited_ns).text,
                blocker->waits, shown(blocker->key.pool).text, name_of(blocker->key.holder).text);
    }
}

static void print_summary(FILE *out, const struct summary *summary, uint64_t lost)
{
    if (summary) {
        print_rankings(out, summary);
        fprintf(out,
                "\n%" PRIu64 " wait%s for a slot, %s in all: %" PRIu64 " timed out, %" PRIu64
                " died, %" PRIu64 " still waiting. ",
                summary->waits, sb_plural(summary->waits), sb_time_text(summary->waited_ns).text,
                summary->timed_out, summary->died, summary->unfinished);
    }
    fprintf(out, "%" PRIu64 " event%s lost.\n", lost, sb_plural(lost));
}

static void begin(void)
{
    print_heading(stdout);
}

static void put_record(const struct record *record)
{
    print_record(stdout, record);
}

static void end(const struct summary *summary, uint64_t lost)
{
    print_summary(stdout, summary, lost);
}

const struct format text_format = {begin, put_record, say_lost, print_histogram, end};

static json_t *totals; /* nanoseconds, by folded stack */

static bool last_word_is_number(const char *name)
{
    size_t end = strlen(name);
    while (end && name[end - 1] == ' ')
        end--;
    const char *space = memrchr(name, ' ', end);
    const char *word = space ? space + 1 : name;
    return end && word + strspn(word, "0123456789.") == name + end;
}

/* flamegraph.pl would take a number at the end of a frame for a count, so such a name is quoted. */
static void print_folded_frame(FILE *out, const char *before, const char *name)
{
    char safe[1024];
    sb_printable(safe, sizeof(safe), name);
    const char *quote = last_word_is_number(safe) ? "'" : "";
    fprintf(out, "%s%s", before, quote);
    for (const char *at = safe; *at; at++)
        if (*at == ';')
            fputs("\\x3b", out);
        else
            fputc(*at, out);
    fputs(quote, out);
}

static void begin_folded(void)
{
    totals = or_die(json_object());
}

static void add_folded(const struct record *record)
{
    if (record->kind != RECORD_WAIT)
        return;
    SB_AUTO_FREE char *line = NULL;
    size_t length = 0;
    FILE *out = or_die(open_memstream(&line, &length));
    print_folded_frame(out, "", record->who.comm);
    for (size_t i = record->stack ? record->stack->depth : 0; i-- > 0;) {
        const struct frame *frame = record->stack->frames[i];
        print_folded_frame(out, frame->function ? ";" : ";in ",
                           frame->function ? frame->function : frame->file);
    }
    print_folded_frame(out, ";pool ", record->pool);
    if (record->queue)
        print_folded_frame(out, ";queue ", record->queue);
    else if (record->behind.pid)
        print_folded_frame(out, ";behind ", record->behind.comm);
    fclose(out);
    json_int_t total_ns = json_integer_value(json_object_get(totals, line)) + record->waited_ns;
    json_object_set_new(totals, line, json_integer(total_ns));
}

static void end_folded(const struct summary *summary, uint64_t lost)
{
    for (void *at = json_object_iter(totals); at; at = json_object_iter_next(totals, at))
        printf("%s %lld\n", json_object_iter_key(at),
               json_integer_value(json_object_iter_value(at)) / SB_US);
    json_decref(totals);
    fflush(stdout);
    print_summary(stderr, summary, lost);
}

const struct format folded_format = {begin_folded, add_folded, say_lost, NULL, end_folded};
