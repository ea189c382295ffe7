#include "client/cli/trace/events.h"

#include "client/cli/trace/daemons.h"
#include "client/cli/trace/json.h"
#include "common/clock.h"

/* The last wait in a cell that was heard of before its end. The dead have no stack to give. */
struct long_wait {
    struct wait_key key;
    struct wait_event event;
    struct stack stack;
    bool has_stack;
};

static struct table long_waits = TABLE_OF(struct long_wait);
static const struct format *format;

void events_start(const struct format *chosen)
{
    format = chosen;
}

static void publish(const struct record *record)
{
    format->record(record);
    timeline_record(record);
    summary_add(record);
}

static struct record record_of(enum record_kind kind, const struct pool *pool,
                               const struct wait_event *event)
{
    return (struct record){.kind = kind,
                           .time_ns = (int64_t)event->time_ns,
                           .pool = pool->name,
                           .who = process_identity(pool->pid_ns, event->pid),
                           .tid = event->tid,
                           .slot = event->slot};
}

static void publish_wait(enum record_kind kind, struct pool *pool, const struct wait_event *event,
                         const struct stack *stack)
{
    struct record record = record_of(kind, pool, event);
    record.waited_ns = (int64_t)(event->time_ns - event->wait.state.began_ns);
    record.outcome = event->wait.outcome;
    record.need = event->wait.need;
    record.behind = process_identity(pool->pid_ns, event->wait.state.behind);
    record.stack = stack;
    if (event->wait.queue >= 0)
        record.queue = pool_queue_name(pool, (uint32_t)event->wait.queue);
    publish(&record);
}

static const struct stack *stack_of(const struct long_wait *wait, uint64_t ticket)
{
    return wait && wait->has_stack && wait->event.wait.state.ticket == ticket ? &wait->stack : NULL;
}

static void on_wait(struct pool *pool, const struct wait_event *event,
                    const struct wait_snapshot *snapshot)
{
    struct stack taken;
    if (snapshot)
        process_unwind(pool->pid_ns, event->pid, snapshot, &taken);
    const struct wait_state *state = &event->wait.state;
    struct wait_key cell = {event->pool_id, event->wait.cell};
    if (state->stage == WAIT_ENDED) {
        publish_wait(RECORD_WAIT, pool, event,
                     snapshot ? &taken : stack_of(table_find(&long_waits, &cell), state->ticket));
        return;
    }
    struct long_wait *wait = table_get(&long_waits, &cell);
    wait->event = *event;
    wait->has_stack = snapshot;
    if (snapshot)
        wait->stack = taken;
    if (state->stage == WAIT_STUCK)
        publish_wait(RECORD_WAITING, pool, event, stack_of(wait, state->ticket));
}

static void on_death_or_reclaim(const struct pool *pool, const struct wait_event *event)
{
    bool is_death = event->kind == WAIT_EVENT_DEATH;
    struct record record = record_of(is_death ? RECORD_DEATH : RECORD_RECLAIM, pool, event);
    if (is_death) {
        record.manner = *event->death.manner ? event->death.manner : "died";
        record.held = event->death.held;
    }
    publish(&record);
}

/* The event that named the pool may have been lost. */
static struct pool *pool_of(const struct wait_event *event)
{
    static const struct pid_ns unknown_ns = {.proc = -1};
    static struct pool unknown = {.name = "?", .pid_ns = &unknown_ns};
    struct pool *pool = table_find(&pools, &event->pool_id);
    return pool ? pool : &unknown;
}

void events_handle(const struct wait_event *event, const struct wait_snapshot *snapshot)
{
    switch ((enum wait_event_kind)event->kind) {
    case WAIT_EVENT_WAIT:
        on_wait(pool_of(event), event, snapshot);
        break;
    case WAIT_EVENT_JOINING:
        daemons_on_joining(event);
        break;
    case WAIT_EVENT_MEMBER:
        daemons_on_member(event);
        break;
    case WAIT_EVENT_RECLAIM:
    case WAIT_EVENT_DEATH:
        on_death_or_reclaim(pool_of(event), event);
        break;
    }
}

static void report_if_unfinished(void *entry, void *probe)
{
    const struct long_wait *wait = entry;
    struct wait_event event = wait->event;
    struct wait_state *state = &event.wait.state;
    if (!wait_probe_state(probe, wait->key, state) || state->stage == WAIT_ENDED ||
        state->ticket != wait->event.wait.state.ticket)
        return;
    event.time_ns = (uint64_t)sb_now_ns();
    publish_wait(RECORD_WAIT, pool_of(&event), &event, stack_of(wait, state->ticket));
}

void events_report_unfinished(const struct wait_probe *probe)
{
    table_each(&long_waits, report_if_unfinished, (void *)probe);
}

static void report_histogram(void *entry, void *probe)
{
    const struct pool *pool = entry;
    uint64_t buckets[WAIT_BUCKETS];
    for (uint32_t i = 0; i < WAIT_BUCKETS; i++)
        buckets[i] = wait_probe_bucket(probe, (struct wait_key){pool->key, i});
    format->histogram(pool->name, buckets);
}

void events_report_histograms(const struct wait_probe *probe)
{
    table_each(&pools, report_histogram, (void *)probe);
}
