#include "daemon/api/status_cluster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "daemon/os/helper.h"
#include "daemon/pool/cluster.h"
#include "daemon/store/host.h"
#include "shm/deadline.h"

_Static_assert(CLUSTER_HOST_NAME_SIZE == SB_HOST_NAME_SIZE, "a report has room for a host's name");

static void put_state(const struct cluster *cluster, struct sb_report_cluster *report)
{
    static const enum sb_cluster_state states[] = {[CLUSTER_JOINING] = SB_CLUSTER_JOINING,
                                                   [CLUSTER_JOINED] = SB_CLUSTER_JOINED,
                                                   [CLUSTER_UNREACHABLE] = SB_CLUSTER_UNREACHABLE,
                                                   [CLUSTER_REFUSED] = SB_CLUSTER_REFUSED};
    struct cluster_state state = cluster_state_of(cluster);
    char path[PATH_MAX];
    bool lacks_program =
        !cluster->link && helper_find("slotbag-cluster", "", path, &(struct sb_error){""}) < 0;
    report->state = lacks_program ? SB_CLUSTER_NO_PROGRAM : states[state.state];
    report->why = state.why;
}

static int by_name(const void *a, const void *b)
{
    const struct cluster_host *first = *(const struct cluster_host *const *)a;
    const struct cluster_host *second = *(const struct cluster_host *const *)b;
    return strverscmp(first->name, second->name)
               ?: (first->id > second->id) - (first->id < second->id);
}

/* Gives the sum of the other hosts' shares. */
static uint32_t put_hosts(struct entry_sink *out, const struct cluster *cluster)
{
    static const struct cluster_host *others[CLUSTER_MAX_HOSTS];
    /* The daemon knows its own share sooner than etcd does, and without it. */
    struct sb_report_host own = {
        .id = cluster->pool->record.host_id, .share = cluster->claims.count, .is_this_host = true};
    size_t count = 0;
    for (uint32_t i = 0; i < cluster->host_count; i++) {
        if (cluster->hosts[i].id == own.id)
            own.demand = cluster->hosts[i].demand;
        else
            others[count++] = &cluster->hosts[i];
    }
    char name[SB_HOST_NAME_SIZE];
    snprintf(name, sizeof(name), "%s", host_name());
    out->take(out, SB_ENTRY_HOST, &own, sizeof(own), name);

    qsort(others, count, sizeof(const struct cluster_host *), by_name);
    int64_t now = sb_wall_ns() / SB_SECOND;
    uint32_t sum = 0;
    for (size_t i = 0; i < count; i++) {
        int64_t since = others[i]->silent_since; /* by the clock of the host that noticed */
        struct sb_report_host host = {.id = others[i]->id,
                                      .share = sb_min(others[i]->claims, SB_MAX_CLUSTER_SLOTS),
                                      .demand = others[i]->demand};
        if (since)
            host.silent_ns = MAX(now - MAX(since, 0), 1) * SB_SECOND;
        sum += host.share;
        out->take(out, SB_ENTRY_HOST, &host, sizeof(host), others[i]->name);
    }
    return sum;
}

/* The slots that are neither drained nor this host's. */
static uint32_t count_missing(const struct pool *pool)
{
    const struct claims *claims = &pool->cluster->claims;
    uint32_t known = pool->capacity.drained;
    for (uint32_t i = 0; i < claims->count; i++)
        known += !claims->list[i].is_drained && !claims->list[i].is_obsolete;
    return pool_limit(pool) - sb_min(pool_limit(pool), known);
}

void status_put_cluster(struct entry_sink *out, struct pool *pool, struct sb_report_pool *totals)
{
    const struct cluster *cluster = pool->cluster;
    if (!cluster)
        return;
    struct sb_report_cluster *report = &totals->cluster;
    snprintf(report->address, sizeof(report->address), "%s", pool->settings.text[SB_SET_CLUSTER]);
    report->host_timeout_ns = (int64_t)pool->settings.number[SB_SET_HOST_TIMEOUT];
    report->share = cluster->claims.count;
    put_state(cluster, report);
    uint32_t with_others = put_hosts(out, cluster);
    if (!pool_is_open(pool))
        return;
    uint32_t missing = count_missing(pool);
    bool is_joined = report->state == SB_CLUSTER_JOINED;
    report->elsewhere = is_joined ? sb_min(with_others, missing) : missing;
    report->unclaimed = missing - report->elsewhere;
    report->out_of_reach = is_joined ? sb_min(cluster->claims.silent, missing) : missing;
    report->is_past_timeout = sb_deadline_has_passed(pool_bag(pool), SB_STOP_LENDING);
    if (report->is_past_timeout)
        totals->free = totals->unmade = 0;
}
