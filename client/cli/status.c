/* slotbag status and slotbag metrics, which print what the daemons report. */
#include <inttypes.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/report.h"
#include "common/clock.h"
#include "common/text.h"

#define JSON_FLAGS (JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12))
#define ROWS_IN_OVERVIEW 16u
#define WIDEST_VALUE 40

static int wider(int width, const char *text)
{
    return (int)strlen(text) > width ? (int)strlen(text) : width;
}

static void print_daemon(const struct report *report)
{
    const struct sb_report_daemon *daemon = report->daemon;
    char path[sizeof(report->run_dir.path)];
    printf("slotbagd %s (pid %u) in %s\nDeaths are seen by %s: %s\n", daemon->version, daemon->pid,
           sb_printable(path, sizeof(path), report->run_dir.path),
           daemon->bpf ? "eBPF" : "pidfd, without eBPF", daemon->detail);
}

static void print_summary(const struct pool_report *part, int name_width)
{
    const struct sb_report_pool *pool = part->pool;
    printf("%-*s  %-17s %7u %7u %7u %8u %10" PRIu64 "%s", name_width, pool->name,
           report_kind(pool).text, pool->slots, pool->free, pool->held, pool->waiting,
           pool->reclaimed, pool->paused ? "  paused" : "");
    if (pool->unmade)
        printf("  %u not made", pool->unmade);
    if (pool->preparing)
        printf("  %u in preparation", pool->preparing);
    if (pool->overdue)
        printf("  %u held for over %s", pool->overdue, sb_time_text(pool->leak_after_ns).text);
    if (*pool->trouble)
        printf("  %s: %s", pool->shut ? "shut" : "failing", pool->trouble);
    putchar('\n');
    char text[SB_PRINTABLE_SIZE(SB_DESCRIPTION_SIZE)];
    if (*pool->description)
        printf("%*s    %s\n", name_width, "", sb_printable(text, sizeof(text), pool->description));
    if (*pool->server)
        printf("%*s    to %s\n", name_width, "", sb_printable(text, sizeof(text), pool->server));
    const struct sb_report_queue *queue = NULL;
    while ((queue = report_next(part, SB_ENTRY_QUEUE, queue)))
        printf("%*s    queue %s: %" PRIu64 " deep, %" PRIu64 " redelivered, %" PRIu64 " dropped\n",
               name_width, "", queue->name, queue->depth, queue->redelivered, queue->dropped);
}

static void print_row(const char *state, const char *slot, const char *value, int value_width,
                      int64_t age_ns, const struct sb_report_member *member, const char *note)
{
    char comm[SB_PRINTABLE_SIZE(SB_COMM_SIZE)];
    char label[SB_PRINTABLE_SIZE(SB_NAME_SIZE)];
    printf("  %-8s %7s", state, slot);
    int unseen_bytes = 0;
    for (const char *at = value; *at; at++)
        unseen_bytes += (*at & 0xc0) == 0x80;
    if (value_width)
        printf("  %-*s", value_width + unseen_bytes, value);
    /* Ages come from sweeps, so they are no finer than that. */
    printf(" %7s %8u  %s",
           age_ns < 0           ? ""
           : age_ns < SB_SECOND ? "<1s"
                                : sb_time_text(age_ns).text,
           member->pid, sb_printable(comm, sizeof(comm), member->comm));
    if (*member->label && strcmp(member->label, member->comm) != 0)
        printf(" (%s)", sb_printable(label, sizeof(label), member->label));
    printf("%s\n", note);
}

static void print_rest(uint32_t count, uint32_t rows, const char *what, const char *pool)
{
    if (count > rows)
        printf("  ... and %u more %s; `slotbag status %s` lists them all\n", count - rows, what,
               pool);
}

static int value_width_of(const struct pool_report *part)
{
    int width =
        sb_kind_traits((enum sb_kind)part->pool->kind)->has_values ? (int)strlen("VALUE") : 0;
    const struct sb_report_holder *holder = NULL;
    char value[SB_PRINTABLE_SIZE(SB_VALUE_SIZE)];
    while (width && (holder = report_next(part, SB_ENTRY_HOLDER, holder)))
        width = wider(width, sb_printable(value, sizeof(value), holder->value));
    return width < WIDEST_VALUE ? width : WIDEST_VALUE;
}

static void print_users(const struct pool_report *part, uint32_t rows)
{
    const struct sb_report_pool *pool = part->pool;
    int width = value_width_of(part);
    printf("\n%s\n  %-8s %7s%s%-*s %7s %8s  %s\n", pool->name, "STATE", "SLOT", width ? "  " : "",
           width, width ? "VALUE" : "", "FOR", "PID", "COMMAND");
    char slot[16];
    char text[SB_PRINTABLE_SIZE(SB_VALUE_SIZE)];

    const struct sb_report_holder *holder = NULL;
    for (uint32_t row = 0; row < rows && (holder = report_next(part, SB_ENTRY_HOLDER, holder));
         row++) {
        snprintf(slot, sizeof(slot), "%u", holder->index);
        print_row("holds", slot, sb_printable(text, sizeof(text), holder->value), width,
                  holder->held_ns, report_member(part, holder->member), "");
    }
    print_rest(pool->held, rows, "held", pool->name);

    const struct sb_report_member *leftover = NULL;
    while ((leftover = report_next(part, SB_ENTRY_LEFTOVER, leftover))) {
        snprintf(text, sizeof(text), ", left behind by pid %u",
                 report_member(part, leftover->member)->pid);
        print_row("leftover", "", "", width, -1, leftover, text);
    }

    const struct sb_report_waiter *waiter = NULL;
    for (uint32_t row = 0; row < rows && (waiter = report_next(part, SB_ENTRY_WAITER, waiter));
         row++) {
        int used = waiter->need > 1 ? sprintf(text, ", for %u slots", waiter->need) : 0;
        if (*waiter->queue)
            used = sprintf(text, ", to receive from %s", waiter->queue);
        sprintf(text + used, "%s", waiter->stalled ? ", not answering" : "");
        print_row("waits", "", "", width, waiter->waited_ns, report_member(part, waiter->member),
                  text);
    }
    print_rest(pool->waiting, rows, "waiting", pool->name);
}

/* For people. What others have named comes last in a row, or is padded to fit. */
static void print_table(const struct report *report, bool whole)
{
    print_daemon(report);
    int name_width = 0;
    for (struct pool_report part = {0}; report_next_pool(report, &part);)
        name_width = wider(wider(name_width, "POOL"), part.pool->name);
    if (!name_width) {
        puts("\nThere are no pools; `slotbag create` makes one.");
        return;
    }
    printf("\n%-*s  %-17s %7s %7s %7s %8s %10s\n", name_width, "POOL", "KIND", "SLOTS", "FREE",
           "HELD", "WAITING", "RECLAIMED");
    for (struct pool_report part = {0}; report_next_pool(report, &part);)
        print_summary(&part, name_width);
    for (struct pool_report part = {0}; report_next_pool(report, &part);)
        if (part.pool->held || part.pool->waiting)
            print_users(&part, whole ? UINT32_MAX : ROWS_IN_OVERVIEW);
}

static json_t *text_of(const char *bytes)
{
    char text[SB_PRINTABLE_SIZE(sizeof(((struct sb_run_dir *)NULL)->path))];
    return json_string(sb_valid_utf8(text, sizeof(text), bytes));
}

static json_t *text_or_nothing(const char *bytes)
{
    return *bytes ? text_of(bytes) : NULL;
}

static double seconds_of(int64_t ns)
{
    int64_t ms = ns / SB_MS;
    return (double)ms / 1000;
}

/* With JSON_EMBED an object goes out without its braces, so that more can follow. */
static void print(const char *before, json_t *json, size_t flags)
{
    fputs(before, stdout);
    json_dumpf(or_die(json), stdout, JSON_FLAGS | flags);
    json_decref(json);
}

static json_t *process_json(const struct sb_report_member *member)
{
    return json_pack("{s:i, s:o, s:o*}", "pid", (int)member->pid, "comm", text_of(member->comm),
                     "label", text_or_nothing(member->label));
}

static json_t *merged(json_t *first, json_t *second)
{
    return or_die(json_object_update_new(first, second) == 0 ? first : NULL);
}

static json_t *holder_json(const struct pool_report *part, const void *body)
{
    const struct sb_report_holder *holder = body;
    json_t *json = merged(json_pack("{s:i, s:o*}", "index", (int)holder->index, "value",
                                    text_or_nothing(holder->value)),
                          process_json(report_member(part, holder->member)));
    json_object_set_new(json, "seconds", json_real(seconds_of(holder->held_ns)));
    return json;
}

static json_t *waiter_json(const struct pool_report *part, const void *body)
{
    const struct sb_report_waiter *waiter = body;
    return merged(process_json(report_member(part, waiter->member)),
                  json_pack("{s:I, s:I, s:f, s:b, s:o*}", "tid", (json_int_t)waiter->tid, "take",
                            (json_int_t)waiter->need, "seconds", seconds_of(waiter->waited_ns),
                            "stalled", waiter->stalled, "queue", text_or_nothing(waiter->queue)));
}

static json_t *leftover_json(const struct pool_report *part, const void *body)
{
    const struct sb_report_member *leftover = body;
    return merged(process_json(leftover),
                  json_pack("{s:i}", "job_pid", (int)report_member(part, leftover->member)->pid));
}

static json_t *queue_json(const struct pool_report *part, const void *body)
{
    (void)part;
    const struct sb_report_queue *queue = body;
    return json_pack("{s:s, s:I, s:I, s:I, s:I}", "name", queue->name, "depth",
                     (json_int_t)queue->depth, "sent", (json_int_t)queue->sent, "redelivered",
                     (json_int_t)queue->redelivered, "dropped", (json_int_t)queue->dropped);
}

static json_t *death_json(const struct pool_report *part, const void *body)
{
    (void)part;
    const struct sb_report_death *death = body;
    return json_pack("{s:i, s:o, s:f, s:I, s:o}", "pid", (int)death->pid, "comm",
                     text_of(death->comm), "seconds_ago", seconds_of(death->ago_ns), "reclaimed",
                     (json_int_t)death->reclaimed, "how", text_of(death->description));
}

static void print_list(const struct pool_report *part, const char *name, enum sb_entry_type type,
                       json_t *(*convert)(const struct pool_report *part, const void *body))
{
    printf(", \"%s\": [", name);
    const char *separator = "";
    for (const void *body = NULL; (body = report_next(part, type, body)); separator = ", ")
        print(separator, convert(part, body), 0);
    putchar(']');
}

static json_t *pool_json(const struct report *report, const struct sb_report_pool *pool)
{
    json_t *json =
        json_pack("{s:s, s:s, s:o, s:s, s:b, s:o*, s:o*, s:o*}", "name", pool->name, "kind",
                  sb_kind_name((enum sb_kind)pool->kind), "dir", text_of(report->run_dir.path),
                  "fair", pool->strict ? "strict" : "eventual", "paused", pool->paused,
                  pool->shut ? "shut" : "failing", text_or_nothing(pool->trouble), "description",
                  text_or_nothing(pool->description), "connect", text_or_nothing(pool->server));
    const struct {
        const char *name;
        uint64_t value;
    } numbers[] = {{"size", pool->size},
                   {"slots", pool->slots},
                   {"free", pool->free},
                   {"held", pool->held},
                   {"waiting", pool->waiting},
                   {"members", pool->members},
                   {"borrows", pool->borrows},
                   {"waits", pool->waits},
                   {"timeouts", pool->timeouts},
                   {"reclaimed", pool->reclaimed},
                   {"stalls", pool->stalls},
                   {"rescues", pool->rescues},
                   {"queued", pool->queued},
                   {"unmade", pool->unmade},
                   {"preparing", pool->preparing},
                   {"made", pool->made},
                   {"destroyed", pool->destroyed},
                   {"overdue", pool->overdue},
                   {"revocations", pool->revocations}};
    for (size_t i = 0; i < SB_LENGTH(numbers); i++)
        json_object_set_new(json, numbers[i].name, json_integer((json_int_t)numbers[i].value));
    return json;
}

static json_t *daemon_json(const struct report *report)
{
    const struct sb_report_daemon *daemon = report->daemon;
    return json_pack("{s:i, s:b, s:o, s:I, s:s, s:s, s:o}", "pid", (int)daemon->pid, "bpf",
                     daemon->bpf, daemon->bpf ? "hook" : "reason", text_of(daemon->detail),
                     "dropped_events", (json_int_t)daemon->dropped_events, "loop", daemon->loop,
                     "version", daemon->version, "dir", text_of(report->run_dir.path));
}

/* Holders are written one by one, since there may be a million. */
static void print_json(const struct report reports[], size_t count)
{
    print("{\"daemon\": ", daemon_json(&reports[0]), 0);
    if (count > 1)
        print(", \"system_daemon\": ", daemon_json(&reports[1]), 0);
    fputs(",\n \"pools\": [", stdout);
    const char *separator = "{";
    for (size_t i = 0; i < count; i++) {
        for (struct pool_report part = {0}; report_next_pool(&reports[i], &part);) {
            print(separator, pool_json(&reports[i], part.pool), JSON_EMBED);
            print_list(&part, "holders", SB_ENTRY_HOLDER, holder_json);
            print_list(&part, "waiters", SB_ENTRY_WAITER, waiter_json);
            print_list(&part, "leftovers", SB_ENTRY_LEFTOVER, leftover_json);
            print_list(&part, "queues", SB_ENTRY_QUEUE, queue_json);
            print_list(&part, "deaths", SB_ENTRY_DEATH, death_json);
            putchar('}');
            separator = ",\n  {";
        }
    }
    puts("]}");
}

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
        print_json(reports.each, reports.count);
    for (size_t i = 0; !json && i < reports.count; i++) {
        fputs(i ? "\n" : "", stdout);
        print_table(&reports.each[i], name);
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
