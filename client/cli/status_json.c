#include "client/cli/status_json.h"

#include <jansson.h>
#include <stdio.h>
#include <string.h>

#include "client/cli/cli.h"
#include "common/clock.h"
#include "common/text.h"

#define FORMAT (JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12))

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
    json_dumpf(or_die(json), stdout, FORMAT | flags);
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
        json_pack("{s:s, s:s, s:o, s:s, s:b, s:o*}", "name", pool->name, "kind",
                  sb_kind_name((enum sb_kind)pool->kind), "dir", text_of(report->run_dir.path),
                  "fair", pool->strict ? "strict" : "eventual", "paused", pool->paused,
                  pool->shut ? "shut" : "failing", text_or_nothing(pool->trouble));
    const struct {
        const char *name;
        uint64_t value;
    } numbers[] = {{"size", pool->size},           {"slots", pool->slots},
                   {"free", pool->free},           {"held", pool->held},
                   {"waiting", pool->waiting},     {"members", pool->members},
                   {"borrows", pool->borrows},     {"waits", pool->waits},
                   {"timeouts", pool->timeouts},   {"reclaimed", pool->reclaimed},
                   {"stalls", pool->stalls},       {"rescues", pool->rescues},
                   {"queued", pool->queued},       {"unmade", pool->unmade},
                   {"preparing", pool->preparing}, {"made", pool->made},
                   {"destroyed", pool->destroyed}};
    for (size_t i = 0; i < sizeof(numbers) / sizeof(numbers[0]); i++)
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

void reports_print_json(const struct report reports[], size_t count)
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
