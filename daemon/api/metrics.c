#include "daemon/api/metrics.h"

#include <inttypes.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/probes.h"
#include "daemon/pool/cluster.h"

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
    OVERDUE,
    DRAINS,
    BORROWS,
    TIMEOUTS,
    STALLS,
    REVOCATIONS,
    WAIT_TIME,
    HOLD_TIME,
    MADE,
    DESTROYED,
    RECLAIMS,
    QUEUE_DEPTH,
    QUEUE_SENT,
    QUEUE_REDELIVERED,
    QUEUE_DROPPED,
    QUEUE_BOUND,
    QUEUE_FINISHED,
    QUEUE_REPLACED,
    QUEUE_DEAD_LETTERS,
    QUEUE_DEAD_LETTERED,
    CLUSTER_STATUS,
    CLUSTER_SHARE,
    CLUSTER_PAST_TIMEOUT,
    HOST_SHARE,
    HOST_DEMAND,
    HOST_SILENCE,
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
                   "Whether it is paused, shut, failing to make slots, or temporary."},
    [LIMIT] = {"slots_limit", "gauge", "The most slots that may be lent at once."},
    [SLOTS] = {"slots", "gauge", "Slots by state."},
    [MEMBERS] = {"members", "gauge", "Processes that have the pool open."},
    [WAITERS] = {"waiters", "gauge", "Threads that wait to borrow."},
    [OLDEST_WAIT] = {"oldest_wait_seconds", "gauge", "Age of the oldest borrow that still waits."},
    [OLDEST_LEASE] = {"oldest_lease_seconds", "gauge", "Age of the oldest lease."},
    [OLDEST_HOLDER] = {"oldest_lease_info", "gauge", "Its holder, once it is a second old."},
    [OVERDUE] = {"overdue_leases", "gauge", "Leases that have lasted for leak_after."},
    [DRAINS] = {"drained_values", "gauge", "Values that have been taken out of service."},
    [BORROWS] = {"borrows_total", "counter", "Leases granted."},
    [TIMEOUTS] = {"timeouts_total", "counter", "Borrows that waited, and ran out of time."},
    [STALLS] = {"stalls_total", "counter", "Offers lost by waiters that did not answer."},
    [REVOCATIONS] = {"revocations_total", "counter",
                     "Times that a biased slot was taken from its thread with a memory barrier."},
    [WAIT_TIME] = {"wait_seconds", "histogram", "How long the borrows that had to wait did so."},
    [HOLD_TIME] = {"hold_seconds", "histogram",
                   "How long leases lasted, as sampled by the daemon."},
    [MADE] = {"slots_made_total", "counter", "Slots made by this daemon."},
    [DESTROYED] = {"slots_destroyed_total", "counter", "Slots destroyed by this daemon."},
    [RECLAIMS] = {"reclaims_total", "counter", "Slots taken back from the dead."},
    [QUEUE_DEPTH] = {"queue_depth", "gauge", "Messages that await a receiver."},
    [QUEUE_SENT] = {"queue_sent_total", "counter", "Messages sent."},
    [QUEUE_REDELIVERED] = {"queue_redelivered_total", "counter",
                           "Messages delivered again after a receiver failed."},
    [QUEUE_DROPPED] = {"queue_dropped_total", "counter",
                       "Messages that failed too often, and were dropped."},
    [QUEUE_BOUND] = {"queue_bound", "gauge", "Its max_depth or keep_latest, if it has one."},
    [QUEUE_FINISHED] = {"queue_finished", "gauge", "Whether its stream has been ended."},
    [QUEUE_REPLACED] = {"queue_replaced_total", "counter",
                        "Messages that gave way under keep_latest."},
    [QUEUE_DEAD_LETTERS] = {"queue_dead_letters", "gauge",
                            "Messages that failed too often, and are kept."},
    [QUEUE_DEAD_LETTERED] = {"queue_dead_lettered_total", "counter",
                             "Messages that became dead letters."},
    [CLUSTER_STATUS] = {"cluster_state", "gauge", "How this host stands with etcd."},
    [CLUSTER_SHARE] = {"cluster_share", "gauge", "Slots that this host has, lent or not."},
    [CLUSTER_PAST_TIMEOUT] = {"cluster_past_timeout", "gauge",
                              "Whether host_timeout has stopped this host from lending."},
    [HOST_SHARE] = {"host_share", "gauge", "Slots that a host of the cluster has."},
    [HOST_DEMAND] = {"host_demand", "gauge", "How many more it wants."},
    [HOST_SILENCE] = {"host_silent_seconds", "gauge", "How long it has been silent, or 0."},
};

/* The format wants each family's samples together, and they come pool by pool. */
struct section {
    FILE *out;
    char *text;
    size_t size;
};

/* Labels with their commas, ready to follow others. */
struct labels {
    char text[2 * SB_PRINTABLE_SIZE(SB_HOST_NAME_SIZE) + 64]; /* a host's are the longest */
};

struct scrape {
    struct entry_sink sink;
    struct section sections[FAMILY_COUNT];
    const char *daemon;
    /* Of the pool at hand. */
    struct labels pool;
    int64_t oldest_wait_ns;
    int64_t oldest_lease_ns;
    uint32_t oldest_holder;
    uint32_t borrowers;
    bool knows_hosts;
};

static struct labels and_label(struct labels labels, const char *name, const char *value)
{
    char printable[SB_PRINTABLE_SIZE(SB_HOST_NAME_SIZE)];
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
static FILE *series(struct scrape *scrape, enum family family, const char *suffix,
                    const char *labels)
{
    FILE *out = scrape->sections[family].out;
    fprintf(out, "slotbag_%s%s{daemon=\"%s\"%s%s} ", families[family].name, suffix, scrape->daemon,
            scrape->pool.text, labels);
    return out;
}

static void number(struct scrape *scrape, enum family family, const char *labels, uint64_t value)
{
    fprintf(series(scrape, family, "", labels), "%" PRIu64 "\n", value);
}

static void age(struct scrape *scrape, enum family family, int64_t ns)
{
    fprintf(series(scrape, family, "", ""), "%.3f\n", (double)ns / SB_SECOND);
}

/* Each bucket's bound is twice the one before. */
static void histogram(struct scrape *scrape, enum family family, const uint64_t buckets[],
                      uint32_t count, int64_t first_bound_ns, double sum)
{
    uint64_t total = 0;
    for (uint32_t bucket = 0; bucket < count; bucket++) {
        char bound[32] = ",le=\"+Inf\"";
        if (bucket < count - 1)
            snprintf(bound, sizeof(bound), ",le=\"%.9g\"",
                     (double)(first_bound_ns << bucket) / SB_SECOND);
        total += buckets[bucket];
        fprintf(series(scrape, family, "_bucket", bound), "%" PRIu64 "\n", total);
    }
    fprintf(series(scrape, family, "_sum", ""), "%.6f\n", sum);
    fprintf(series(scrape, family, "_count", ""), "%" PRIu64 "\n", total);
}

static void take_queue(struct scrape *scrape, const struct sb_report_queue *queue, const char *name)
{
    struct labels labels = label("queue", name);
    number(scrape, QUEUE_DEPTH, labels.text, queue->depth);
    number(scrape, QUEUE_SENT, labels.text, queue->sent);
    number(scrape, QUEUE_REDELIVERED, labels.text, queue->redelivered);
    number(scrape, QUEUE_DROPPED, labels.text, queue->dropped);
    if (queue->max_depth || queue->keep_latest)
        number(scrape, QUEUE_BOUND,
               and_label(labels, "setting", queue->max_depth ? "max_depth" : "keep_latest").text,
               queue->max_depth ? queue->max_depth : queue->keep_latest);
    number(scrape, QUEUE_FINISHED, labels.text, queue->finished);
    number(scrape, QUEUE_REPLACED, labels.text, queue->replaced);
    number(scrape, QUEUE_DEAD_LETTERS, labels.text, queue->dead_letters);
    number(scrape, QUEUE_DEAD_LETTERED, labels.text, queue->dead_lettered);
}

/* A host that has lost etcd would go on reporting the others as they were. */
static void take_host(struct scrape *scrape, const struct sb_report_host *host, const char *name)
{
    if (!scrape->knows_hosts)
        return;
    struct labels labels =
        and_label(label("host", name), "host_id", sb_host_id_text(host->id).text);
    number(scrape, HOST_SHARE, labels.text, host->share);
    number(scrape, HOST_DEMAND, labels.text, host->demand);
    number(scrape, HOST_SILENCE, labels.text, (uint64_t)(host->silent_ns / SB_SECOND));
}

static void take_cluster(struct scrape *scrape, const struct sb_report_cluster *cluster)
{
    number(scrape, SLOTS, label("state", "elsewhere").text, cluster->elsewhere);
    number(scrape, SLOTS, label("state", "unclaimed").text, cluster->unclaimed);
    for (uint32_t state = SB_CLUSTER_JOINING; state < SB_CLUSTER_STATES; state++)
        number(scrape, CLUSTER_STATUS, label("state", sb_cluster_state_name(state)).text,
               cluster->state == state);
    number(scrape, CLUSTER_SHARE, "", cluster->share);
    number(scrape, CLUSTER_PAST_TIMEOUT, "", cluster->is_past_timeout);
}

static void take_totals(struct scrape *scrape, const struct sb_report_pool *pool,
                        const char *trouble)
{
    number(scrape, POOL_INFO, label("kind", sb_kind_name((enum sb_kind)pool->kind)).text, 1);
    number(scrape, CONDITION, label("condition", "paused").text, pool->paused != 0);
    number(scrape, CONDITION, label("condition", "shut").text, pool->shut);
    number(scrape, CONDITION, label("condition", "failing").text, !pool->shut && *trouble);
    number(scrape, CONDITION, label("condition", "temporary").text, pool->temporary);
    number(scrape, LIMIT, "", pool->slots);
    number(scrape, MEMBERS, "", pool->members);
    if (pool->shut)
        return; /* its counts are in its segment, and zeroes would look like a reset */
    number(scrape, SLOTS, label("state", "free").text, pool->free);
    number(scrape, SLOTS, label("state", "held").text, pool->held);
    number(scrape, SLOTS, label("state", "queued").text, pool->queued);
    number(scrape, SLOTS, label("state", "preparing").text, pool->preparing);
    number(scrape, SLOTS, label("state", "unmade").text, pool->unmade);
    number(scrape, SLOTS, label("state", "set_aside").text, pool->set_aside);
    number(scrape, SLOTS, label("state", "failed").text, pool->failed);
    number(scrape, SLOTS, label("state", "drained").text, pool->drained);
    number(scrape, SLOTS, label("state", "fanned_out").text, pool->fanned_out);
    number(scrape, SLOTS, label("state", "handed_over").text, pool->handed_over);
    number(scrape, SLOTS, label("state", "dead_letter").text, pool->dead_letters);
    if (pool->cluster.state != SB_NO_CLUSTER)
        take_cluster(scrape, &pool->cluster);
    number(scrape, WAITERS, "", scrape->borrowers);
    age(scrape, OLDEST_WAIT, scrape->oldest_wait_ns);
    age(scrape, OLDEST_LEASE, scrape->oldest_lease_ns);
    number(scrape, OVERDUE, "", pool->overdue);
    number(scrape, BORROWS, "", pool->borrows);
    number(scrape, TIMEOUTS, "", pool->timeouts);
    number(scrape, STALLS, "", pool->stalls);
    number(scrape, REVOCATIONS, "", pool->revocations);
    histogram(scrape, WAIT_TIME, pool->wait_buckets, SB_WAIT_BUCKETS, SB_US,
              (double)pool->waited_ns / SB_SECOND);
    histogram(scrape, HOLD_TIME, pool->hold_buckets, SB_HOLD_BUCKETS, SB_SHORT_HOLD_NS,
              (double)pool->held_us * SB_US / SB_SECOND);
}

static void take(struct entry_sink *sink, enum sb_entry_type type, const void *body, size_t size,
                 const char *text)
{
    (void)size;
    struct scrape *scrape = CONTAINER_OF(sink, struct scrape, sink);
    const struct sb_report_holder *holder = body;
    const struct sb_report_waiter *waiter = body;
    if (type == SB_ENTRY_HOLDER && holder->held_ns > scrape->oldest_lease_ns) {
        scrape->oldest_lease_ns = holder->held_ns;
        scrape->oldest_holder = holder->member;
    } else if (type == SB_ENTRY_WAITER && !*text && !waiter->wants_more) {
        scrape->borrowers++;
        if (waiter->waited_ns > scrape->oldest_wait_ns)
            scrape->oldest_wait_ns = waiter->waited_ns;
    } else if (type == SB_ENTRY_QUEUE) {
        take_queue(scrape, body, text);
    } else if (type == SB_ENTRY_HOST) {
        take_host(scrape, body, text);
    } else if (type == SB_ENTRY_POOL) {
        take_totals(scrape, body, text);
    }
}

/* Writes zeroes too, or increase() would miss a series' first event. */
static void add_reclaims(struct scrape *scrape, const struct sb_daemon_counters *history)
{
    static const char *const causes[SB_RECLAIM_CAUSES] = {"signal",  "exit",      "exec",  "thread",
                                                          "unknown", "interrupt", "cancel"};
    static const char *const detectors[SB_DETECTORS] = {"ebpf", "pidfd", "lock", "sweep", "keeper"};
    for (int cause = 0; cause < SB_RECLAIM_CAUSES; cause++)
        for (int by = 0; by < SB_DETECTORS; by++)
            number(scrape, RECLAIMS,
                   and_label(label("cause", causes[cause]), "detector", detectors[by]).text,
                   history->reclaims[cause][by]);
}

static void add_lifecycle(struct scrape *scrape, const struct policy *policy)
{
    static const char *const reasons[DESTROY_REASONS] = {[DESTROY_IDLE] = "idle",
                                                         [DESTROY_LIFETIME] = "lifetime",
                                                         [DESTROY_USES] = "uses",
                                                         [DESTROY_DISCARDED] = "discarded",
                                                         [DESTROY_HOLDER_DIED] = "holder_died",
                                                         [DESTROY_FAILED] = "failed",
                                                         [DESTROY_ABANDONED] = "abandoned",
                                                         [DESTROY_WITHDRAWN] = "withdrawn",
                                                         [DESTROY_REFRESHED] = "refreshed"};
    number(scrape, MADE, "", policy->made);
    for (int reason = 0; reason < DESTROY_REASONS; reason++)
        number(scrape, DESTROYED, label("reason", reasons[reason]).text, policy->destroyed[reason]);
}

static void add_oldest_holder(struct scrape *scrape, const struct pool *pool)
{
    struct member *member = member_at(&pool->members, scrape->oldest_holder);
    if (!member || scrape->oldest_lease_ns < NAMED_LEASE_NS)
        return;
    struct sb_report_member who = status_describe_member(member);
    /* A command line does not belong in a database of metrics. */
    const char *own_label = member_own_label(member);
    number(scrape, OLDEST_HOLDER, and_label(label("comm", who.comm), "label", own_label).text, 1);
}

static void add_pool(struct scrape *scrape, struct pool *pool, bool with_names)
{
    scrape->pool = label("pool", pool->name);
    scrape->oldest_wait_ns = scrape->oldest_lease_ns = scrape->borrowers = 0;
    scrape->knows_hosts = pool->cluster && cluster_state_of(pool->cluster).state == CLUSTER_JOINED;
    status_walk(&scrape->sink, pool);
    if (pool_is_open(pool))
        add_reclaims(scrape, &sb_header(&pool->segment.bag)->daemon_counters);
    if (pool->capacity.lifecycle)
        add_lifecycle(scrape, &pool->capacity.lifecycle->policy);
    number(scrape, DRAINS, "", pool->record.drains.count);
    if (with_names)
        add_oldest_holder(scrape, pool);
    scrape->pool.text[0] = '\0';
}

static void fill(struct scrape *scrape, const struct viewer *viewer)
{
    uint32_t shown = 0;
    struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        bool may_see = status_is_visible(viewer, pool);
        if (!may_see && !viewer->gets_all_counts)
            continue;
        add_pool(scrape, pool, may_see);
        shown++;
    }
    number(scrape, INFO, and_label(label("version", SB_VERSION), "loop", loop_name()).text, 1);
    number(scrape, EBPF, "", probes.are_on);
    number(scrape, DROPPED_EVENTS, "", probes_dropped());
    number(scrape, POOLS, "", shown);
}

bool metrics_write(FILE *file, const struct viewer *viewer)
{
    struct scrape scrape = {.sink.take = take,
                            .daemon = store.run_dir.kind == SB_SYSTEM_RUN_DIR ? "system" : "user"};
    bool whole = true;
    for (struct section *section = scrape.sections;
         whole && section < scrape.sections + FAMILY_COUNT; section++)
        whole = (section->out = open_memstream(&section->text, &section->size)) != NULL;
    if (whole)
        fill(&scrape, viewer);
    for (int family = 0; family < FAMILY_COUNT && scrape.sections[family].out; family++) {
        struct section *section = &scrape.sections[family];
        whole &= !ferror(section->out);
        whole &= fclose(section->out) == 0 && section->text;
        if (whole)
            fprintf(file, "# HELP slotbag_%s %s\n# TYPE slotbag_%s %s\n%s", families[family].name,
                    families[family].help, families[family].name, families[family].type,
                    section->text);
        free(section->text);
    }
    return whole;
}
