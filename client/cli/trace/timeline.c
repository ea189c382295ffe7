#include "client/cli/trace/timeline.h"

#include "client/cli/cli.h"
#include "client/cli/trace/json.h"
#include "client/cli/trace/table.h"
#include "common/clock.h"

struct named {
    struct process_id key;
};

static FILE *file;
static const char *file_path;
static struct table named = TABLE_OF(struct named);

void timeline_open(const char *path)
{
    file_path = path;
    file = fopen(path, "we");
    if (!file)
        cli_die("cannot write %s: %m", path);
    fputs("{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n", file);
}

/* Takes over `rest`, which has the fields that depend on the phase. */
static void put(const struct record *record, const char *name, const char *phase, int64_t time_ns,
                json_t *rest)
{
    static bool any;
    json_t *event =
        json_pack("{so ss ss sf sI sI}", "name", json_of_text(name), "cat", "slotbag", "ph", phase,
                  "ts", (double)time_ns / SB_US, "pid", (json_int_t)record->who.pid, "tid",
                  (json_int_t)(record->tid ? record->tid : record->who.pid));
    json_object_update_new(event, rest);
    fputs(any ? "," : "", file);
    any = true;
    json_put_line(file, event);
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
        put(record, name, "X", began_ns,
            json_pack("{sf so}", "dur", (double)record->waited_ns / SB_US, "args", details));
        return;
    }
    /* An event loop's requests overlap, which the slices of one thread may not. */
    put(record, name, "b", began_ns, json_pack("{sI so}", "id", ++requests, "args", details));
    put(record, name, "e", record->time_ns, json_pack("{sI}", "id", requests));
}

void timeline_record(const struct record *record)
{
    if (!file || record->kind == RECORD_WAITING)
        return;
    if (!table_find(&named, &record->who)) {
        table_get(&named, &record->who);
        put(record, "process_name", "M", 0,
            json_pack("{s{so}}", "args", "name", json_of_text(record->who.comm)));
    }
    if (record->kind == RECORD_WAIT)
        put_wait(record);
    else
        put(record, record->kind == RECORD_DEATH ? "death" : "reclaim", "i", record->time_ns,
            json_pack("{ss so}", "s", "p", "args", json_of_record(record)));
}

void timeline_close(void)
{
    if (file && (fputs("]}\n", file) < 0 || ferror(file) || fclose(file) != 0))
        cli_die("cannot write %s: %m", file_path);
}
