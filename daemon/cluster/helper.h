/*
 * slotbag-cluster decides with the other hosts' helpers, through etcd, which host may lend which
 * slots of one pool. It acts on a mirror of these keys, under PREFIX/POOL/:
 *
 *   definition    the shared settings. `destroy` leaves it as a tombstone
 *   hosts/ID      a host's record: its instance, its epoch and the host_timeout that it obeys
 *   alive/ID      on the host's lease, as are the next two
 *   demand/ID     what it wants (demand.h)
 *   question/ID   asks living hosts to write alive/ID again, which says if they have members
 *   silent/ID     since when it has had no alive/ID
 *   claims/SLOT   a host's id and epoch, perhaps "offered", and "died" or "discarded" if the slot's
 *                 last lease ended so. It is never on a lease
 *   last_write    written with every claim and record, so that lost writes show
 *   recovery      the last time that etcd lost writes, and whether the hosts have made up for it
 *
 * A claim is *void*, and as good as free, unless hosts/ID has its epoch.
 *
 * INVARIANT. If a daemon may lend a slot, or still has it lent, then claims/SLOT names its host,
 * is not void, and is no offer. Only an operator's forget-host, or etcd losing writes, breaks it.
 *
 * Every write is a transaction that is conditional on the revision of each claim that it changes,
 * and on that of the writer's own record. What came of it is learned from the mirror and never from
 * the answer, so a lost answer, a repeat and a late commit all need no case of their own.
 *
 * 1. BEGIN a session: write hosts/ID, if it is as it was read, and alive/ID. No write of an earlier
 *    helper can commit after that. The epoch is kept if the record has this instance. A record of
 *    another instance is from before a reboot, or a clone's, so it is replaced only once alive/ID
 *    has gone. A helper whose record another has replaced is *displaced*: it loses all, for good.
 * 2. RECONCILE: each of the daemon's claims that etcd does not give it is written again if it is
 *    free, and otherwise the daemon hears CLUSTER_LOST. No deadline is sent until that is done.
 * 3. TAKE a free claim, or an offer to this host, by writing it.
 * 4. ADOPT any claim that names this host: CLUSTER_GOT. A death before the daemon has stored it
 *    leaves a claim that nobody lends, which the next helper adopts. One that comes after the
 *    daemon has closed the socket is given up at once.
 * 5. The daemon parks a slot, drops it from its file, and says CLUSTER_GAVE_UP. A death here leaves
 *    the same.
 * 6. GIVE it to another host, or free it. That may commit at any time until the claim or the record
 *    changes, so this helper never adopts that revision of it again; the next may, after step 1.
 *    A receiver that has not asked just now may be dead, so it gets an *offer*, which it may not
 *    lend until step 3, and which anybody WITHDRAWs after a while.
 * 7. FORGET a host by deleting its record, if it has no alive/ID. Any host does so once it has
 *    seen the record without alive/ID for the record's timeout. A host's deadline counts from
 *    before it last wrote or read its alive/ID, so it has passed. Nothing rests on when etcd ends
 *    a lease, because a leader that has hung may end them all early. A daemon obeys a shorter
 *    timeout before the record says so, and a longer one only after.
 * 8. RECOVER when etcd has lost writes: nothing is taken, adopted or given until every known host
 *    has written its daemon's claims again or been forgotten, and a grace has passed. An etcd at a
 *    new address that lacks this pool has lost nothing, and is never written to.
 */
#ifndef SB_CLUSTER_HELPER_H
#define SB_CLUSTER_HELPER_H

#include "daemon/cluster/etcd_writes.h"
#include "daemon/cluster/sharing.h"
#include "daemon/cluster/view.h"

/* What it keeps in a cluster_memory. */
struct memory {
    uint64_t instance;
    int64_t cluster_id;
    int64_t recovery; /* the revisions below mean nothing after another */
    int64_t last_write;
    int64_t session; /* the revision of the record, as this instance last wrote it */
    int64_t is_displaced;
};

/* A claim that the daemon has, or has given up and etcd has not. */
struct held {
    char *key;
    struct cluster_claim claim; /* as the daemon knows it */
    bool is_given_up;
    bool was_ordered;
    int64_t tried; /* the claim's revision in a write that gave it away */
};

struct lease {
    int64_t id;
    int64_t timeout_ns; /* that a session on it obeys */
    int64_t started_ns; /* when the last grant or renewal was */
    int64_t renewed_ns; /* by CLOCK_BOOTTIME: before alive/ID was last known to be on it */
    int64_t next_ns;    /* for a grant or a renewal */
    bool is_reconciled; /* so a deadline may follow from it */
    struct etcd_call *call;
};

struct request {
    struct cluster_request head;
    struct definition definition;
    int64_t due_ns;
    int64_t asked_after; /* the revision before its question; 0 if it has asked none */
    uint64_t host;       /* that it has tried to forget */
    bool has_written;
};

struct trouble {
    enum etcd_outcome outcome;
    struct sb_error error;
};

struct helper {
    struct cluster_start start;
    uint64_t id;      /* of this run */
    uint64_t address; /* a hash of the setting `cluster` */
    uint32_t kind;    /* of the daemon's pool */
    struct memory memory;
    int64_t now_ns;
    int64_t wake_ns;

    /* The daemon. */
    struct cluster_channel channel;
    bool is_ending; /* it has closed the socket */
    bool has_left;
    struct held *held; /* sorted by key */
    uint32_t held_count;
    uint32_t gave_up_count;
    uint64_t pings;
    uint64_t pongs;
    int64_t pinged_ns; /* since when a pong has been owed */
    int64_t heard_ns;
    struct request *requests;
    uint32_t request_count;

    /* What it was last told. */
    struct definition definition;
    int64_t definition_revision; /* of the key; 0 until the mirror's has been sent */
    uint64_t definition_ping;    /* whose pong means that the daemon accepts it */
    struct cluster_deadline deadline;
    uint64_t deadline_ping; /* whose pong means that the daemon obeys that timeout */
    struct order order;
    struct cluster_state state;
    struct cluster_host *told_hosts;
    uint32_t told_host_count;
    int64_t hosts_told_ns;
    struct memory told_memory;
    int64_t memory_told_ns;

    /* etcd. */
    struct etcd *etcd;
    struct etcd_mirror mirror;
    struct view view;
    uint32_t self; /* in the view; NO_HOST without a record */
    bool is_view_old;
    bool is_view_partial; /* etcd has lost writes or is another, so it may lack hosts */
    bool has_begun;       /* any session */
    bool is_in_session;
    struct lease lease;
    struct etcd_call *write;
    int64_t written_revision; /* that the mirror must reach before the next write */
    int64_t written_ns;
    int64_t next_write_ns;
    uint32_t first_slot;
    unsigned conflicts; /* writes in a row whose conditions failed */
    struct trouble write_trouble;
    struct trouble lease_trouble;
    struct cluster_state obstacle; /* what keeps it from moving slots, if `why` says anything */

    struct sharing sharing;
    int64_t shared_task_since_ns;
    int64_t recovery_seen; /* the revision of a recovery, and when this helper first saw it */
    int64_t recovery_seen_ns;
    struct host *known_hosts; /* as they were before etcd lost anything; only ids and records */
    uint32_t known_host_count;
};

static inline bool has_come(struct helper *helper, int64_t at_ns)
{
    return is_due(at_ns, helper->now_ns, &helper->wake_ns);
}

/* As when another host made the pool differently after etcd was emptied. */
static inline bool is_another_kind(const struct helper *helper)
{
    return helper->definition.head.kind != helper->kind;
}

/* NULL without a record. */
static inline const struct host *own_host(const struct helper *helper)
{
    return helper->self == NO_HOST ? NULL : &helper->view.hosts[helper->self];
}

#endif
