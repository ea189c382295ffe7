#include "client/cli/status_json.h"

#include <inttypes.h>
#include <string.h>

#include "client/cli/cli.h"
#include "client/cli/json_output.h"
#include "common/clock.h"

struct number {
    const char *name;
    uint64_t value;
};

static json_t *with_numbers(json_t *json, const struct number numbers[], size_t count)
{
    for (size_t i = 0; i < count; i++)
        json_object_set_new(json, numbers[i].name, json_integer((json_int_t)numbers[i].value));
    return json;
}

static json_t *process_json(const struct sb_report_member *member)
{
    json_t *json = json_pack("{s:i, s:o, s:o*, s:I, s:o}", "pid", (int)member->pid, "comm",
                             text_of(member->comm), "label", text_or_nothing(member->label), "uid",
                             (json_int_t)member->uid, "user", text_of(member->user));
    const struct sb_job_record *job = report_job(member);
    return job ? merged(json, command_json(job)) : json;
}

static json_t *slot_json(uint32_t index, const char *value)
{
    return json_pack("{s:i, s:o*}", "index", (int)index, "value", text_or_nothing(value));
}

static json_t *unavailable_json(const struct pool_report *part, const void *body)
{
    const struct sb_report_unavailable *slot = body;
    json_t *json = slot_json(slot->index, slot->value);
    if (slot->why == SB_HAS_FAILED)
        return merged(json, json_pack("{s:s}", "state", "failed"));
    return merged(json, json_pack("{s:s, s:i}", "state", "set_aside", "pid",
                                  (int)report_member(part, slot->member)->pid));
}

static json_t *drain_json(const struct pool_report *part, const void *body)
{
    (void)part;
    const struct sb_report_drain *drain = body;
    return json_pack("{s:o, s:o, s:I, s:o, s:f}", "value", text_of(drain->value), "reason",
                     text_of(drain->reason), "uid", (json_int_t)drain->uid, "user",
                     text_of(drain->user), "seconds", seconds_of(drain->ago_ns));
}

static void print_flag(const char *name, bool is_so)
{
    if (is_so)
        printf(", \"%s\": true", name);
}

/* There may be a million, so each member's part is encoded once and no holder is an object. */
static void print_holders(const struct pool_report *part)
{
    SB_AUTO_FREE char **texts = or_die(calloc(SB_MAX_MEMBERS, sizeof(*texts)));
    const char *separator = "";
    fputs(", \"holders\": [", stdout);
    for (const struct sb_report_holder *holder = NULL;
         (holder = report_next(part, SB_ENTRY_HOLDER, holder)); separator = ", ") {
        const struct sb_report_member *member = report_member(part, holder->member);
        char **text = &texts[holder->member % SB_MAX_MEMBERS];
        if (!*text)
            *text = json_fields(process_json(member));
        printf("%s{\"index\": %u, ", separator, holder->index);
        if (*holder->value) {
            json_print("\"value\": ", text_of(holder->value), JSON_ENCODE_ANY);
            fputs(", ", stdout);
        }
        int64_t ms = holder->held_ns > 0 ? holder->held_ns / SB_MS : 0;
        printf("%s, \"seconds\": %" PRId64 ".%03" PRId64, *text, ms / 1000, ms % 1000);
        print_flag("stopped", member->is_stopped);
        print_flag("drained", holder->is_drained);
        print_flag("read_only", holder->is_shared);
        print_flag("exported", holder->is_exported);
        putchar('}');
    }
    putchar(']');
    for (size_t i = 0; i < SB_MAX_MEMBERS; i++)
        free(texts[i]);
}

static json_t *picks_json(const struct sb_report_waiter *waiter)
{
    json_t *picks = report_following(waiter, SB_ENTRY_PICK) ? json_array() : NULL;
    for (const void *pick = waiter; (pick = report_following(pick, SB_ENTRY_PICK));)
        json_array_append_new(picks, text_of(pick));
    return picks;
}

static json_t *waiter_json(const struct pool_report *part, const void *body)
{
    const struct sb_report_waiter *waiter = body;
    return merged(process_json(report_member(part, waiter->member)),
                  json_pack("{s:I, s:I, s:f, s:b, s:I, s:b, s:b, s:b, s:o*, s:o*}", "tid",
                            (json_int_t)waiter->tid, "take", (json_int_t)waiter->need, "seconds",
                            seconds_of(waiter->waited_ns), "stalled", waiter->stalled, "set_aside",
                            (json_int_t)waiter->set_aside, "wants_more", waiter->wants_more,
                            "capped", waiter->is_capped, "lacks_slots", waiter->lacks_slots,
                            "picks", picks_json(waiter), waiter->is_sender ? "sends_to" : "queue",
                            text_or_nothing(waiter->queue)));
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
    const struct number numbers[] = {{"depth", queue->depth},
                                     {"sent", queue->sent},
                                     {"redelivered", queue->redelivered},
                                     {"dropped", queue->dropped},
                                     {"dead_letters", queue->dead_letters},
                                     {"dead_lettered", queue->dead_lettered},
                                     {"replaced", queue->replaced},
                                     {"max_depth", queue->max_depth},
                                     {"keep_latest", queue->keep_latest}};
    return with_numbers(json_pack("{s:s, s:b}", "name", queue->name, "finished", queue->finished),
                        numbers, SB_LENGTH(numbers));
}

static json_t *death_json(const struct pool_report *part, const void *body)
{
    (void)part;
    const struct sb_report_death *death = body;
    return json_pack("{s:i, s:I, s:o, s:o*, s:o, s:f, s:I, s:o}", "pid", (int)death->pid, "uid",
                     (json_int_t)death->uid, "user", text_of(death->user), "label",
                     text_or_nothing(death->label), "comm", text_of(death->comm), "seconds_ago",
                     seconds_of(death->ago_ns), "reclaimed", (json_int_t)death->reclaimed, "how",
                     text_of(death->description));
}

static json_t *host_json(const struct sb_report_host *host)
{
    return json_pack("{s:o, s:s, s:b, s:I, s:I, s:b, s:f}", "name", text_of(host->name), "id",
                     sb_host_id_text(host->id).text, "this_host", host->is_this_host, "share",
                     (json_int_t)host->share, "demand", (json_int_t)host->demand, "silent",
                     host->silent_ns != 0, "silent_seconds", seconds_of(host->silent_ns));
}

static json_t *cluster_json(const struct pool_report *part)
{
    const struct sb_report_cluster *cluster = &part->pool->cluster;
    json_t *hosts = json_array();
    for (const struct sb_report_host *host = NULL; (host = report_next(part, SB_ENTRY_HOST, host));)
        json_array_append_new(hosts, host_json(host));
    int64_t timeout_ns = cluster->host_timeout_ns;
    return json_pack("{s:o, s:s, s:o*, s:o*, s:b, s:I, s:o}", "address", text_of(cluster->address),
                     "state", sb_cluster_state_name(cluster->state), "reason",
                     text_or_nothing(cluster->why.text), "host_timeout_seconds",
                     timeout_ns ? json_real(seconds_of(timeout_ns)) : NULL, "past_timeout",
                     cluster->is_past_timeout, "share", (json_int_t)cluster->share, "hosts", hosts);
}

static void print_list(const struct pool_report *part, const char *name, enum sb_entry_type type,
                       json_t *(*convert)(const struct pool_report *part, const void *body))
{
    printf(", \"%s\": [", name);
    const char *separator = "";
    for (const void *body = NULL; (body = report_next(part, type, body)); separator = ", ")
        json_print(separator, convert(part, body), 0);
    putchar(']');
}

static json_t *pool_json(const struct report *report, const struct sb_report_pool *pool)
{
    static const char *const fairness[] = {
        [SB_FAIR_EVENTUAL] = "eventual", [SB_FAIR_STRICT] = "strict", [SB_FAIR_USERS] = "users"};
    json_t *json = json_pack(
        "{s:s, s:s, s:o, s:s, s:b, s:b, s:o*, s:o*, s:o*}", "name", pool->name, "kind",
        sb_kind_name((enum sb_kind)pool->kind), "dir", text_of(report->run_dir.path), "fair",
        fairness[pool->fair], "paused", pool->paused, "temporary", pool->temporary,
        pool->shut ? "shut" : "failing", text_or_nothing(pool->trouble), "description",
        text_or_nothing(pool->description), "connect", text_or_nothing(pool->server));
    const struct number numbers[] = {{"size", pool->size},
                                     {"slots", pool->slots},
                                     {"free", pool->free},
                                     {"held", pool->held},
                                     {"set_aside", pool->set_aside},
                                     {"failed", pool->failed},
                                     {"drained_idle", pool->drained},
                                     {"waiting", pool->waiting},
                                     {"members", pool->members},
                                     {"borrows", pool->borrows},
                                     {"waits", pool->waits},
                                     {"timeouts", pool->timeouts},
                                     {"reclaimed", pool->reclaimed},
                                     {"stalls", pool->stalls},
                                     {"rescues", pool->rescues},
                                     {"queued", pool->queued},
                                     {"fanned_out", pool->fanned_out},
                                     {"handed_over", pool->handed_over},
                                     {"dead_letters", pool->dead_letters},
                                     {"max_per_user", pool->max_per_user},
                                     {"unmade", pool->unmade},
                                     {"preparing", pool->preparing},
                                     {"made", pool->made},
                                     {"destroyed", pool->destroyed},
                                     {"elsewhere", pool->cluster.elsewhere},
                                     {"unclaimed", pool->cluster.unclaimed},
                                     {"overdue", pool->overdue},
                                     {"revocations", pool->revocations}};
    return with_numbers(json, numbers, SB_LENGTH(numbers));
}

static json_t *daemon_json(const struct report *report)
{
    const struct sb_report_daemon *daemon = report->daemon;
    return json_pack("{s:i, s:b, s:o, s:I, s:s, s:s, s:o}", "pid", (int)daemon->pid, "bpf",
                     daemon->bpf, daemon->bpf ? "hook" : "reason", text_of(daemon->detail),
                     "dropped_events", (json_int_t)daemon->dropped_events, "loop", daemon->loop,
                     "version", daemon->version, "dir", text_of(report->run_dir.path));
}

void status_print_json(const struct report reports[], size_t count)
{
    json_print("{\"daemon\": ", daemon_json(&reports[0]), 0);
    if (count > 1)
        json_print(", \"system_daemon\": ", daemon_json(&reports[1]), 0);
    fputs(",\n \"pools\": [", stdout);
    const char *separator = "{";
    for (size_t i = 0; i < count; i++) {
        for (struct pool_report part = {0}; report_next_pool(&reports[i], &part);) {
            json_print(separator, pool_json(&reports[i], part.pool), JSON_EMBED);
            if (part.pool->cluster.state != SB_NO_CLUSTER)
                json_print(", \"cluster\": ", cluster_json(&part), 0);
            print_holders(&part);
            print_list(&part, "waiters", SB_ENTRY_WAITER, waiter_json);
            print_list(&part, "leftovers", SB_ENTRY_LEFTOVER, leftover_json);
            print_list(&part, "unavailable", SB_ENTRY_UNAVAILABLE, unavailable_json);
            print_list(&part, "drained", SB_ENTRY_DRAIN, drain_json);
            print_list(&part, "queues", SB_ENTRY_QUEUE, queue_json);
            print_list(&part, "deaths", SB_ENTRY_DEATH, death_json);
            putchar('}');
            separator = ",\n  {";
        }
    }
    puts("]}");
}
