#include "client/cli/trace/json.h"

#include <jansson.h>
#include <stdio.h>

#include "client/cli/cli.h"
#include "client/cli/trace/table.h"
#include "common/clock.h"
#include "common/text.h"

/* For any bytes; NULL gives null. */
static json_t *json_of_text(const char *text)
{
    char valid[1024];
    return text ? json_string(sb_valid_utf8(valid, sizeof(valid), text)) : json_null();
}

/* Writes it as one line, and releases it. */
static void json_put_line(FILE *out, json_t *value)
{
    /* ASCII, so that no control of any kind reaches a terminal. */
    json_dumpf(or_die(value), out, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(16));
    fputc('\n', out);
    json_decref(value);
}

static json_t *number_if(bool known, json_int_t number)
{
    return known ? json_integer(number) : json_null();
}

static json_t *of_process(struct process_id id)
{
    return json_pack("{sI so so so so}", "pid", (json_int_t)id.pid, "comm", json_of_text(id.comm),
                     "uid", number_if(*id.user, id.uid), "user",
                     json_of_text(*id.user ? id.user : NULL), "label",
                     json_of_text(*id.label ? id.label : NULL));
}

static json_t *of_stack(const struct stack *stack)
{
    json_t *frames = json_array();
    for (size_t i = 0; i < stack->depth; i++) {
        const struct frame *frame = stack->frames[i];
        json_array_append_new(
            frames,
            json_pack("{so so sI so so}", "function", json_of_text(frame->function), "file",
                      json_of_text(frame->file), "address", (json_int_t)frame->address, "source",
                      json_of_text(frame->source), "line", number_if(frame->source, frame->line)));
    }
    return frames;
}

static json_t *details_of(const struct record *record)
{
    if (record->kind == RECORD_RECLAIM)
        return json_pack("{si}", "slot", record->slot);
    if (record->kind == RECORD_DEATH)
        return json_pack("{so sI}", "manner", json_of_text(record->manner), "held",
                         (json_int_t)record->held);
    return json_pack("{sI ss so sI so so so*}", "waited_ns", (json_int_t)record->waited_ns,
                     "outcome", outcome_text(record->outcome), "behind",
                     record->behind.pid ? of_process(record->behind) : json_null(), "need",
                     (json_int_t)record->need, "slot", number_if(record->slot >= 0, record->slot),
                     "queue", json_of_text(record->queue), "stack",
                     record->stack ? of_stack(record->stack) : NULL);
}

static json_t *json_of_record(const struct record *record)
{
    static const char *const events[] = {[RECORD_WAIT] = "wait",
                                         [RECORD_WAITING] = "waiting",
                                         [RECORD_DEATH] = "death",
                                         [RECORD_RECLAIM] = "reclaim"};
    int64_t wall_us = wall_time_ns(record->time_ns) / SB_US;
    json_t *object = json_pack("{ss sf so}", "event", events[record->kind], "time",
                               (double)wall_us / 1e6, "pool", json_of_text(record->pool));
    json_object_update_new(object, of_process(record->who));
    json_object_set_new(object, "tid", number_if(record->tid, record->tid));
    json_object_update_new(object, details_of(record));
    return object;
}

static void put_record(const struct record *record)
{
    json_put_line(stdout, json_of_record(record));
}

static void put_lost(uint64_t count)
{
    json_put_line(stdout, json_pack("{ss sI}", "event", "lost", "count", (json_int_t)count));
}

static void put_histogram(const char *pool, const uint64_t buckets[WAIT_BUCKETS])
{
    json_t *list = json_array();
    for (unsigned i = 0; i < WAIT_BUCKETS; i++)
        if (buckets[i])
            json_array_append_new(list,
                                  json_pack("{sI sI sI}", "from_us", (1LL << i) / 2, "below_us",
                                            1LL << i, "count", (json_int_t)buckets[i]));
    json_put_line(stdout, json_pack("{ss so so}", "event", "histogram", "pool", json_of_text(pool),
                                    "buckets", list));
}

static json_t *of_summary(const struct summary *summary)
{
    json_t *worst = json_array();
    for (size_t i = 0; i < summary->worst_count; i++)
        json_array_append_new(worst, json_of_record(&summary->worst[i]));
    json_t *holders = json_array();
    for (size_t i = 0; i < summary->blocker_count; i++) {
        const struct blocker *blocker = &summary->blockers[i];
        json_t *holder = of_process(blocker->key.holder);
        json_object_update_new(holder,
                               json_pack("{so sI sI}", "pool", json_of_text(blocker->key.pool),
                                         "waits", (json_int_t)blocker->waits, "waited_ns",
                                         (json_int_t)blocker->waited_ns));
        json_array_append_new(holders, holder);
    }
    return json_pack("{sI sI sI sI sI so so}", "waits", (json_int_t)summary->waits, "waited_ns",
                     (json_int_t)summary->waited_ns, "timed_out", (json_int_t)summary->timed_out,
                     "died", (json_int_t)summary->died, "still_waiting",
                     (json_int_t)summary->unfinished, "worst", worst, "holders", holders);
}

static void end(const struct summary *summary, uint64_t lost)
{
    json_t *object = json_pack("{ss sI}", "event", "summary", "lost", (json_int_t)lost);
    if (summary)
        json_object_update_new(object, of_summary(summary));
    json_put_line(stdout, object);
}

const struct format json_format = {NULL, put_record, put_lost, put_histogram, end};

struct named {
    struct process_id key;
};

static FILE *timeline;
static const char *timeline_path;
static struct table named = TABLE_OF(struct named);

void timeline_open(const char *path)
{
    timeline_path = path;
    timeline = fopen(path, "we");
    if (!timeline)
        cli_die("cannot write %s: %m", path);
    fputs("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n", timeline);
}

/* Takes over `rest`, which has the fields that depend on the phase. */
static void put_event(const struct record *record, const char *name, const char *phase,
                      int64_t time_ns, json_t *rest)
{
    static bool any;
    json_t *event =
        json_pack("{so ss ss sf sI sI}", "name", json_of_text(name), "cat", "slotbag", "ph", phase,
                  "ts", (double)time_ns / SB_US, "pid", (json_int_t)record->who.pid, "tid",
                  (json_int_t)(record->tid ? record->tid : record->who.pid));
    json_object_update_new(event, rest);
    fputs(any ? "," : "", timeline);
    any = true;
    json_put_line(timeline, event);
}

static void put_wait(const struct record *record)
{
    static json_int_t requests;
    char name[2 * WAIT_NAME_SIZE + 32];
    bool has_cause = record->queue || record->behind.pid;
    snprintf(name, sizeof(name), "%s%s%s", record->pool,
             record->queue ? ", queue " : (has_cause ? ", behind " : ""),
             record->queue ? record->queue : record->behind.comm);
    int64_t began_ns = record->time_ns - record->waited_ns;
    json_t *details = json_of_record(record);
    if (record->tid) {
        put_event(record, name, "X", began_ns,
                  json_pack("{sf so}", "dur", (double)record->waited_ns / SB_US, "args", details));
        return;
    }
    /* An event loop's requests overlap, which the slices of one thread may not. */
    put_event(record, name, "b", began_ns, json_pack("{sI so}", "id", ++requests, "args", details));
    put_event(record, name, "e", record->time_ns, json_pack("{sI}", "id", requests));
}

void timeline_record(const struct record *record)
{
    if (!timeline || record->kind == RECORD_WAITING)
        return;
    if (!table_find(&named, &record->who)) {
        table_get(&named, &record->who);
        put_event(record, "process_name", "M", 0,
                  json_pack("{s{so}}", "args", "name", json_of_text(record->who.comm)));
    }
    if (record->kind == RECORD_WAIT)
        put_wait(record);
    else
        put_event(record, record->kind == RECORD_DEATH ? "death" : "reclaim", "i", record->time_ns,
                  json_pack("{ss so}", "s", "p", "args", json_of_record(record)));
}

void timeline_close(void)
{
    if (timeline && (fputs("]}\n", timeline) < 0 || ferror(timeline) || fclose(timeline) != 0))
        cli_die("cannot write %s: %m", timeline_path);
}
