#include "daemon/api/metrics.h"

#include <inttypes.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/probes.h"
#include "daemon/pool/lifecycle.h"

/* Younger leases go unnamed, since each name is a new series. */
#define NAMED_LEASE_NS SB_SECOND

enum family {
    INFO,
    EBPF,
    DROPPED_EVENTS,
    POOLS,
    POOL_INFO,
    CONDITION,
    LIMIT,
    SLOTS,
    MEMBERS,
    WAITERS,
    OLDEST_WAIT,
    OLDEST_LEASE,
    OLDEST_HOLDER,
    BORROWS,
    TIMEOUTS,
    STALLS,
    WAIT_TIME,
    HOLD_TIME,
    MADE,
    DESTROYED,
    RECLAIMS,
    QUEUE_DEPTH,
    QUEUE_SENT,
    QUEUE_REDELIVERED,
    QUEUE_DROPPED,
    FAMILY_COUNT,
};

static const struct {
    const char *name;
    const char *type;
    const char *help;
} families[FAMILY_COUNT] = {
    [INFO] = {"daemon_info", "gauge", "The daemon's version and event loop."},
    [EBPF] = {"ebpf_enabled", "gauge", "Whether the exit probe is loaded."},
    [DROPPED_EVENTS] = {"ebpf_dropped_events_total", "counter", "Probe events that were lost."},
    [POOLS] = {"pools", "gauge", "Pools shown to this reader; see slotbagd --metrics-public."},
    [POOL_INFO] = {"pool_info", "gauge", "What a pool's slots are."},
    [CONDITION] = {"pool_condition", "gauge",
                   "Whether it is paused, shut, or failing to make slots."},
    [LIMIT] = {"slots_limit", "gauge", "The most slots that may be lent at once."},
    [SLOTS] = {"slots", "gauge", "Slots by state."},
    [MEMBERS] = {"members", "gauge", "Processes that have the pool open."},
    [WAITERS] = {"waiters", "gauge", "Threads that wait to borrow."},
    [OLDEST_WAIT] = {"oldest_wait_seconds", "gauge", "Age of the oldest borrow that still waits."},
    [OLDEST_LEASE] = {"oldest_lease_seconds", "gauge", "Age of the oldest lease."},
    [OLDEST_HOLDER] = {"oldest_lease_info", "gauge", "Its holder, once it is a second old."},
    [BORROWS] = {"borrows_total", "counter", "Leases granted."},
    [TIMEOUTS] = {"timeouts_total", "counter", "Borrows that waited, and ran out of time."},
    [STALLS] = {"stalls_total", "counter", "Offers lost by waiters that did not answer."},
    [WAIT_TIME] = {"wait_seconds", "histogram", "How long the borrows that had to wait did so."},
    [HOLD_TIME] = {"hold_seconds", "histogram",
                   "How long leases lasted, as sampled by the daemon."},
    [MADE] = {"slots_made_total", "counter", "Slots made by this daemon."},
    [DESTROYED] = {"slots_destroyed_total", "counter", "Slots destroyed by this daemon."},
    [RECLAIMS] = {"reclaims_total", "counter", "Slots taken back from the dead."},
    [QUEUE_DEPTH] = {"queue_depth", "gauge", "Messages that await a receiver."},
    [QUEUE_SENT] = {"queue_sent_total", "counter", "Messages sent."},
    [QUEUE_REDELIVERED] = {"queue_redelivered_total", "counter", "Messages whose receiver died."},
    [QUEUE_DROPPED] = {"queue_dropped_total", "counter",
                       "Messages given up after too many deaths."},
};

/* The format wants each family's samples together, and they come pool by pool. */
struct page {
    FILE *out;
    char *text;
    size_t size;
};

/* Labels with their commas, ready to follow others. */
struct labels {
    char text[2 * SB_PRINTABLE_SIZE(SB_COMM_SIZE + SB_NAME_SIZE) + 64];
};

struct sheet {
    struct reader reader;
    struct page pages[FAMILY_COUNT];
    const char *daemon;
    /* Of the pool at hand. */
    struct labels pool;
    int64_t oldest_wait_ns;
    int64_t oldest_lease_ns;
    uint32_t oldest_holder;
    uint32_t borrowers;
};

static struct labels and_label(struct labels labels, const char *name, const char *value)
{
    char printable[SB_PRINTABLE_SIZE(SB_NAME_SIZE)];
    char *end = labels.text + strlen(labels.text);
    end += sprintf(end, ",%s=\"", name);
    for (const char *at = sb_printable(printable, sizeof(printable), value); *at; at++) {
        if (*at == '"' || *at == '\\')
            *end++ = '\\';
        *end++ = *at;
    }
    memcpy(end, "\"", 2);
    return labels;
}

static struct labels label(const char *name, const char *value)
{
    return and_label((struct labels){""}, name, value);
}

/* Writes all of a sample but its value. */
static FILE *series(struct sheet *sheet, enum family family, const char *suffix, const char *labels)
{
    FILE *out = sheet->pages[family].out;
    fprintf(out, "slotbag_%s%s{daemon=\"%s\"%s%s} ", families[family].name, suffix, sheet->daemon,
            sheet->pool.text, labels);
    return out;
}

static void number(struct sheet *sheet, enum family family, const char *labels, uint64_t value)
{
    fprintf(series(sheet, family, "", labels), "%" PRIu64 "\n", value);
}

static void age(struct sheet *sheet, enum family family, int64_t ns)
{
    fprintf(series(sheet, family, "", ""), "%.3f\n", (double)ns / SB_SECOND);
}

/* Each bucket's bound is twice the one before. */
static void histogram(struct sheet *sheet, enum family family, const uint64_t buckets[],
                      uint32_t count, int64_t first_bound_ns, double sum)
{
    uint64_t total = 0;
    for (uint32_t bucket = 0; bucket < count; bucket++) {
        char bound[32] = ",le=\"+Inf\"";
        if (bucket < count - 1)
            snprintf(bound, sizeof(bound), ",le=\"%.9g\"",
                     (double)(first_bound_ns << bucket) / SB_SECOND);
        total += buckets[bucket];
        fprintf(series(sheet, family, "_bucket", bound), "%" PRIu64 "\n", total);
    }
    fprintf(series(sheet, family, "_sum", ""), "%.6f\n", sum);
    fprintf(series(sheet, family, "_count", ""), "%" PRIu64 "\n", total);
}

static void take_holder(struct sheet *sheet, const struct sb_report_holder *holder)
{
    if (holder->held_ns <= sheet->oldest_lease_ns)
        return;
    sheet->oldest_lease_ns = holder->held_ns;
    sheet->oldest_holder = holder->member;
}

static void take_borrower(struct sheet *sheet, const struct sb_report_waiter *waiter)
{
    sheet->borrowers++;
    if (waiter->waited_ns > sheet->oldest_wait_ns)
        sheet->oldest_wait_ns = waiter->waited_ns;
}

static void take_queue(struct sheet *sheet, const struct sb_report_queue *queue, const char *name)
{
    struct labels labels = label("queue", name);
    number(sheet, QUEUE_DEPTH, labels.text, queue->depth);
    number(sheet, QUEUE_SENT, labels.text, queue->sent);
    number(sheet, QUEUE_REDELIVERED, labels.text, queue->redelivered);
    number(sheet, QUEUE_DROPPED, labels.text, queue->dropped);
}

static void take_totals(struct sheet *sheet, const struct sb_report_pool *pool, const char *trouble)
{
    number(sheet, POOL_INFO, label("kind", sb_kind_name((enum sb_kind)pool->kind)).text, 1);
    number(sheet, CONDITION, label("condition", "paused").text, pool->paused != 0);
    number(sheet, CONDITION, label("condition", "shut").text, pool->shut);
    number(sheet, CONDITION, label("condition", "failing").text, !pool->shut && *trouble);
    number(sheet, LIMIT, "", pool->slots);
    number(sheet, MEMBERS, "", pool->members);
    if (pool->shut)
        return; /* its counts are in its segment, and zeroes would look like a reset */
    number(sheet, SLOTS, label("state", "free").text, pool->free);
    number(sheet, SLOTS, label("state", "held").text, pool->held);
    number(sheet, SLOTS, label("state", "queued").text, pool->queued);
    number(sheet, SLOTS, label("state", "preparing").text, pool->preparing);
    number(sheet, SLOTS, label("state", "unmade").text, pool->unmade);
    number(sheet, WAITERS, "", sheet->borrowers);
    age(sheet, OLDEST_WAIT, sheet->oldest_wait_ns);
    age(sheet, OLDEST_LEASE, sheet->oldest_lease_ns);
    number(sheet, BORROWS, "", pool->borrows);
    number(sheet, TIMEOUTS, "", pool->timeouts);
    number(sheet, STALLS, "", pool->stalls);
    histogram(sheet, WAIT_TIME, pool->wait_buckets, SB_WAIT_BUCKETS, SB_US,
              (double)pool->waited_ns / SB_SECOND);
    histogram(sheet, HOLD_TIME, pool->hold_buckets, SB_HOLD_BUCKETS, SB_SHORT_HOLD_NS,
              (double)pool->held_us * SB_US / SB_SECOND);
}

static void take(struct reader *reader, enum sb_entry_type type, const void *body, size_t size,
                 const char *text)
{
    (void)size;
    struct sheet *sheet = CONTAINER_OF(reader, struct sheet, reader);
    if (type == SB_ENTRY_HOLDER)
        take_holder(sheet, body);
    else if (type == SB_ENTRY_WAITER && !*text)
        take_borrower(sheet, body);
    else if (type == SB_ENTRY_QUEUE)
        take_queue(sheet, body, text);
    else if (type == SB_ENTRY_POOL)
        take_totals(sheet, body, text);
}

/* Zeroes too, or increase() would miss a series' first event. */
static void add_reclaims(struct sheet *sheet, const struct sb_history *history)
{
    static const char *const causes[SB_CAUSES] = {"signal", "exit", "exec", "thread", "unknown"};
    static const char *const detectors[SB_DETECTORS] = {"ebpf", "pidfd", "lock", "sweep"};
    for (int cause = 0; cause < SB_CAUSES; cause++)
        for (int by = 0; by < SB_DETECTORS; by++)
            number(sheet, RECLAIMS,
                   and_label(label("cause", causes[cause]), "detector", detectors[by]).text,
                   history->reclaims[cause][by]);
}

static void add_lives(struct sheet *sheet, const struct policy *policy)
{
    number(sheet, MADE, "", policy->made);
    for (int fate = 0; fate < FATE_COUNT; fate++)
        number(sheet, DESTROYED, label("reason", policy_fate_name((enum fate)fate)).text,
               policy->destroyed[fate]);
}

static void add_oldest_holder(struct sheet *sheet, const struct pool *pool)
{
    struct member *member = member_at(pool, sheet->oldest_holder);
    if (!member || sheet->oldest_lease_ns < NAMED_LEASE_NS)
        return;
    struct sb_report_member who = status_describe_member(member);
    /* A job's label is its command line, which does not belong in a database of metrics. */
    const char *own_label = member->entry.flags & MEMBER_IS_JOB ? "" : member->entry.label;
    number(sheet, OLDEST_HOLDER, and_label(label("comm", who.comm), "label", own_label).text, 1);
}

static void add_pool(struct sheet *sheet, struct pool *pool, bool with_names)
{
    sheet->pool = label("pool", pool->name);
    sheet->oldest_wait_ns = sheet->oldest_lease_ns = sheet->borrowers = 0;
    status_walk(&sheet->reader, pool);
    if (pool_is_open(pool))
        add_reclaims(sheet, &sb_header(&pool->segment.bag)->history);
    if (pool->life)
        add_lives(sheet, &pool->life->policy);
    if (with_names)
        add_oldest_holder(sheet, pool);
    sheet->pool.text[0] = '\0';
}

static void fill(struct sheet *sheet, const struct audience *audience)
{
    uint32_t shown = 0;
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        bool may_see = status_is_for(audience, pool);
        if (!may_see && !audience->gets_all_counts)
            continue;
        add_pool(sheet, pool, may_see);
        shown++;
    }
    number(sheet, INFO, and_label(label("version", SB_VERSION), "loop", loop_name()).text, 1);
    number(sheet, EBPF, "", probes_are_on());
    number(sheet, DROPPED_EVENTS, "", probes_dropped());
    number(sheet, POOLS, "", shown);
}

bool metrics_write(FILE *file, const struct audience *audience)
{
    struct sheet sheet = {.reader.take = take,
                          .daemon = store.run_dir.kind == SB_SYSTEM_RUN_DIR ? "system" : "user"};
    bool whole = true;
    for (struct page *page = sheet.pages; whole && page < sheet.pages + FAMILY_COUNT; page++)
        whole = (page->out = open_memstream(&page->text, &page->size)) != NULL;
    if (whole)
        fill(&sheet, audience);
    for (int family = 0; family < FAMILY_COUNT && sheet.pages[family].out; family++) {
        struct page *page = &sheet.pages[family];
        whole &= !ferror(page->out);
        whole &= fclose(page->out) == 0 && page->text;
        if (whole)
            fprintf(file, "# HELP slotbag_%s %s\n# TYPE slotbag_%s %s\n%s", families[family].name,
                    families[family].help, families[family].name, families[family].type,
                    page->text);
        free(page->text);
    }
    return whole;
}
