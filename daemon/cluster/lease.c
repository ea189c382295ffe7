#include "daemon/cluster/lease.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/cluster/etcd_json.h"
#include "daemon/cluster/link.h"
#include "daemon/cluster/memory.h"

#define LONGEST_LENGTH_NS (10 * SB_SECOND)
/* The daemon stops lending well before the deadline, and one or two renewals may fail. */
#define RENEWALS_PER_TIMEOUT 6
#define LONGEST_INTERVAL_NS (3 * SB_SECOND)
#define RETRY_NS (50 * SB_MS)
#define REFUSED_RETRY_NS SB_SECOND

static int64_t defined_timeout(const struct helper *helper)
{
    bool can_obey = helper->lease.timeout_ns || helper->sharing.asking.report.can_obey_timeout;
    return can_obey ? helper->definition.host_timeout_ns : 0;
}

/* The shorter of what the record says and what it is about to say. */
static int64_t timeout_to_obey(const struct helper *helper)
{
    int64_t recorded = helper->lease.timeout_ns;
    int64_t defined = defined_timeout(helper);
    return recorded && defined ? MIN(recorded, defined) : recorded ?: defined;
}

int64_t lease_next_timeout(const struct helper *helper, int64_t obeyed_ns)
{
    int64_t defined = helper->definition.host_timeout_ns;
    if (!helper->deadline_ping || helper->pongs < helper->deadline_ping)
        return obeyed_ns;
    int64_t told = helper->deadline.timeout_ns;
    return !defined || (told && told <= defined) ? defined : obeyed_ns;
}

bool lease_is_settled(const struct helper *helper)
{
    return helper->lease.timeout_ns == defined_timeout(helper);
}

static int64_t interval_ns(const struct helper *helper)
{
    int64_t timeout_ns = timeout_to_obey(helper);
    return timeout_ns ? MIN(timeout_ns / RENEWALS_PER_TIMEOUT, LONGEST_INTERVAL_NS)
                      : LONGEST_INTERVAL_NS;
}

static bool has_failed(struct helper *helper, const struct etcd_answer *answer)
{
    helper->lease.call = NULL;
    helper->lease_trouble = (struct trouble){answer->outcome, answer->error};
    if (answer->outcome == ETCD_DONE)
        return false;
    helper->lease.next_ns = sb_now_ns() + (answer->outcome == ETCD_REFUSED ? REFUSED_RETRY_NS
                                           : timeout_to_obey(helper)       ? RETRY_NS
                                                                           : 10 * RETRY_NS);
    return true;
}

static void on_granted(void *context, const struct etcd_answer *answer)
{
    struct helper *helper = context;
    if (has_failed(helper, answer))
        return;
    helper->lease.id = etcd_lease_id(answer);
    helper->lease.renewed_ns = answer->sent_ns;
    helper->lease.next_ns = helper->lease.started_ns + interval_ns(helper);
}

static void drop(struct helper *helper, int64_t timeout_ns)
{
    if (helper->lease.call)
        etcd_cancel(helper->lease.call);
    helper->lease = (struct lease){.timeout_ns = timeout_ns};
    helper->lease_trouble = (struct trouble){0};
}

bool lease_obtain(struct helper *helper, int64_t timeout_ns)
{
    struct lease *lease = &helper->lease;
    if (lease->timeout_ns != timeout_ns)
        drop(helper, timeout_ns);
    if (!lease->id && !lease->call && has_come(helper, lease->next_ns)) {
        lease->started_ns = helper->now_ns;
        /* The others start to count the timeout only when it ends. */
        int64_t length_ns = timeout_ns ? MIN(timeout_ns / 2, LONGEST_LENGTH_NS) : LONGEST_LENGTH_NS;
        lease->call = etcd_grant(helper->etcd, howmany(length_ns, SB_SECOND), on_granted, helper);
    }
    return lease->id;
}

/* A leader that has been deposed still answers renewals, but no linearizable read. */
static void on_confirmed(void *context, const struct etcd_answer *answer)
{
    struct helper *helper = context;
    struct lease *lease = &helper->lease;
    if (has_failed(helper, answer))
        return;
    const json_t *alive = json_array_get(json_object_get(answer->body, "kvs"), 0);
    if (etcd_number(alive, "lease") == lease->id)
        lease->renewed_ns = answer->sent_ns;
}

/* A member that hangs must leave time to try the next. */
static void hurry(struct helper *helper)
{
    if (timeout_to_obey(helper))
        etcd_hurry(helper->lease.call, (int)(interval_ns(helper) / SB_MS));
}

static void on_renewed(void *context, const struct etcd_answer *answer)
{
    struct helper *helper = context;
    struct lease *lease = &helper->lease;
    if (answer->outcome != ETCD_NO_LEASE && has_failed(helper, answer))
        return;
    lease->call = NULL;
    if (!etcd_lease_seconds(answer)) {
        drop(helper, lease->timeout_ns);
        return;
    }
    lease->next_ns = lease->started_ns + interval_ns(helper);
    if (!timeout_to_obey(helper))
        return;
    SB_AUTO_FREE char *key =
        formatted("%s%s", helper->mirror.prefix, host_key("alive", helper->start.host_id).text);
    lease->call = etcd_call(helper->etcd, "/v3/kv/range",
                            json_pack("{so}", "key", etcd_from_text(key)), on_confirmed, helper);
    hurry(helper);
}

static void tell_deadline(struct helper *helper)
{
    int64_t timeout_ns = timeout_to_obey(helper);
    /* While the record has no timeout, nobody can take the claims, so any start will do. */
    if (timeout_ns && !helper->lease.timeout_ns && timeout_ns != helper->deadline.timeout_ns)
        helper->lease.renewed_ns = etcd_now_ns();
    /* Counted from an old renewal, a shorter timeout could end the leases of a healthy host. */
    if (timeout_ns && timeout_ns < helper->deadline.timeout_ns &&
        etcd_now_ns() - helper->lease.renewed_ns > 2 * interval_ns(helper)) {
        helper->lease.next_ns =
            MIN(helper->lease.next_ns, helper->lease.started_ns + interval_ns(helper));
        return;
    }
    struct cluster_deadline deadline = {timeout_ns ? helper->lease.renewed_ns + timeout_ns : 0,
                                        timeout_ns};
    bool is_other_timeout = !helper->deadline_ping || timeout_ns != helper->deadline.timeout_ns;
    if (!is_other_timeout && deadline.expires_ns == helper->deadline.expires_ns)
        return;
    helper->deadline = deadline;
    tell(helper, CLUSTER_DEADLINE, &deadline, sizeof(deadline));
    if (is_other_timeout)
        helper->deadline_ping = ping(helper);
}

void lease_keep(struct helper *helper)
{
    struct lease *lease = &helper->lease;
    if (!lease->id)
        return;
    if (lease->is_reconciled)
        tell_deadline(helper);
    if (lease->call || !has_come(helper, lease->next_ns))
        return;
    /* A stopped daemon cannot move its deadline, so its claims are better off elsewhere. */
    if (lease->timeout_ns && daemon_is_stalled(helper))
        return;
    daemon_is_awake(helper);
    lease->started_ns = helper->now_ns;
    lease->call = etcd_renew(helper->etcd, lease->id, on_renewed, helper);
    hurry(helper);
}

static void on_revoked(void *context, const struct etcd_answer *answer)
{
    has_failed(context, answer);
}

void lease_revoke(struct helper *helper)
{
    int64_t id = helper->lease.id;
    if (!id)
        return;
    drop(helper, 0);
    helper->lease.call = etcd_revoke(helper->etcd, id, on_revoked, helper);
}
