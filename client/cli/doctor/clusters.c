#include "client/cli/doctor/clusters.h"

#include "client/cli/doctor/findings.h"

#define HOSTS_LISTED 8u

static bool check_state(const struct sb_report_pool *pool)
{
    static const char *const advice[SB_CLUSTER_STATES] = {
        [SB_CLUSTER_JOINING] = "If that lasts, see the daemon's log, and check etcd's health.",
        [SB_CLUSTER_JOINED] = "If that lasts, see the daemon's log on each host.",
        [SB_CLUSTER_UNREACHABLE] = "Check etcd and the way to it. The daemon keeps trying.",
        [SB_CLUSTER_REFUSED] = "Fix that; `slotbag set` changes this host's cluster_ settings.",
        [SB_CLUSTER_NO_PROGRAM] = "Install slotbag-cluster. The daemon then starts it by itself."};
    const struct sb_report_cluster *cluster = &pool->cluster;
    struct cluster_trouble trouble = report_cluster_trouble(cluster);
    if (!*trouble.text && !cluster->is_past_timeout)
        return true;
    bool may_pass = cluster->state == SB_CLUSTER_JOINING || cluster->state == SB_CLUSTER_JOINED;
    doctor_find(may_pass && !cluster->is_past_timeout ? GRADE_WARN : GRADE_FAIL, "cluster",
                "'%s': %s", pool->name, *trouble.text ? trouble.text : "etcd is slow to answer");
    if (cluster->is_past_timeout)
        doctor_add("Meanwhile " PAST_TIMEOUT_TEXT ".");
    else
        doctor_add("Meanwhile this host can lend only the %u of %u slots that it has.",
                   cluster->share, pool->slots);
    doctor_add("-> %s", advice[cluster->state]);
    return false;
}

/* One that has no slots, as after its daemon was shut down, keeps nobody waiting. */
static bool check_hosts(const struct pool_report *part)
{
    const struct sb_report_pool *pool = part->pool;
    bool has_stopped = pool->waiting && pool->cluster.out_of_reach >= pool->slots;
    unsigned found = 0;
    for (const struct sb_report_host *host = NULL;
         (host = report_next(part, SB_ENTRY_HOST, host));) {
        if (!host->silent_ns || !host->share || ++found > HOSTS_LISTED)
            continue;
        doctor_find(has_stopped ? GRADE_FAIL : GRADE_WARN, "cluster",
                    "'%s': the host '%s' has been silent for %s, and has %u of the %u slots",
                    pool->name, host->name, sb_time_text(host->silent_ns).text, host->share,
                    pool->slots);
        doctor_add("-> Only if it is dead, and not just cut off: `slotbag forget-host %s %s`.",
                   pool->name, report_host_argument(part, host).text);
    }
    if (found > HOSTS_LISTED)
        doctor_add("`slotbag status %s` lists the other %u.", pool->name, found - HOSTS_LISTED);
    return !found;
}

bool doctor_check_cluster(const struct pool_report *part)
{
    const struct sb_report_pool *pool = part->pool;
    /* A pool that is shut leaves its cluster alone, and has a finding of its own. */
    if (pool->cluster.state == SB_NO_CLUSTER || pool->shut)
        return true;
    bool is_well = check_state(pool);
    /* Without etcd the list of hosts is old, and it may be this host that is the silent one. */
    return pool->cluster.state == SB_CLUSTER_JOINED && check_hosts(part) && is_well;
}
