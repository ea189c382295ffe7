#include "daemon/cluster/recovery.h"

#include <sys/param.h>

#include "common/clock.h"
#include "daemon/cluster/link.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/text.h"
#include "daemon/cluster/writes.h"

/* For hosts that nobody remembers to come back. Each tries at least once a second. */
#define GRACE_NS (5 * SB_SECOND)

struct stored_definition {
    int64_t version; /* 0 if there is none, and INT64_MAX if it cannot be read */
    uint64_t id;
};

static struct stored_definition stored_definition(const struct helper *helper)
{
    const struct etcd_key *key = etcd_mirror_find(&helper->mirror, "definition");
    if (!key)
        return (struct stored_definition){0};
    const struct cluster_definition *own = &helper->definition.head;
    if (key->modified == helper->definition_revision)
        return (struct stored_definition){own->revision, own->identity.id};
    json_auto_t *json = json_loads(key->value, 0, NULL);
    return (struct stored_definition){
        json_integer_value(json_object_get(json, "version")) ?: INT64_MAX,
        id_from_json(json_object_get(json, "id")) ?: own->identity.id};
}

static int64_t last_write(const struct helper *helper)
{
    const struct etcd_key *key = etcd_mirror_find(&helper->mirror, "last_write");
    return key ? key->modified : 0;
}

static bool has_lost_writes(const struct helper *helper, struct stored_definition stored)
{
    const struct memory *memory = &helper->memory;
    if (helper->view.recovery != memory->recovery)
        return helper->view.recovery < memory->recovery;
    const struct cluster_definition *own = &helper->definition.head;
    if (stored.version < own->revision || (own->identity.id && stored.id != own->identity.id))
        return true;
    return memory->session && (helper->mirror.cluster_id != memory->cluster_id ||
                               last_write(helper) < memory->last_write);
}

/* The other hosts may still be on the old one, where a recovery here would not wait for them. */
static bool is_another_etcd(const struct helper *helper, struct stored_definition stored)
{
    struct cluster_identity known = helper->definition.head.identity;
    return known.id && helper->address != known.address && stored.id != known.id;
}

/* Such a host is silent until it comes back, so the recovery waits for it. */
static void add_missing_hosts(struct helper *helper, struct write *write)
{
    for (uint32_t i = 0; i < helper->known_host_count && has_room(write); i++) {
        const struct host *host = &helper->known_hosts[i];
        if (view_find(&helper->view, host->id) != NO_HOST)
            continue;
        if_unchanged(write, host_key("hosts", host->id).text);
        put_lasting(write, host_key("hosts", host->id).text, record_text(&host->record));
    }
}

/* A rebooted host knows no earlier number, and must not write one that others have seen. */
static int64_t next_number(const struct helper *helper)
{
    return MAX(MAX(helper->view.recovery, helper->memory.recovery) + 1, sb_wall_ns() / SB_MS);
}

bool recovery_check(struct helper *helper)
{
    const struct view *view = &helper->view;
    if (view->recovery_revision != helper->recovery_seen) {
        helper->recovery_seen = view->recovery_revision;
        helper->recovery_seen_ns = helper->now_ns;
    }
    struct stored_definition stored = stored_definition(helper);
    if (is_another_etcd(helper, stored)) {
        set_obstacle(helper, CLUSTER_REFUSED,
                     "the etcd at the new address does not have this host's pool; set `cluster` "
                     "back, or restore a snapshot of the old etcd into the new one");
        return false;
    }
    bool is_lost = has_lost_writes(helper, stored);
    bool has_to_add = is_lost || (view->is_recovering && view->recovery > helper->memory.recovery);
    struct write write = {.helper = helper};
    if (is_lost)
        put_lasting(&write, "recovery", recovery_text(next_number(helper), false));
    if (stored.version < helper->definition.head.revision && (has_to_add || !stored.version)) {
        struct definition newer = helper->definition;
        if (stored.id && stored.id != newer.head.identity.id) {
            newer.head.identity.id = stored.id;
            newer.first_revision = 0; /* the hosts that made that pool have missed no destroy */
        }
        if_unchanged(&write, "definition");
        put_lasting(&write, "definition", definition_text(&newer));
    }
    /* A host that may begin no session would add them again whenever they were forgotten. */
    if (has_to_add && !is_another_kind(helper))
        add_missing_hosts(helper, &write);
    if (!write.transaction.writes)
        return true;
    set_obstacle(helper, CLUSTER_JOINING, "etcd has lost writes, which this host is making again");
    if_unchanged(&write, "recovery");
    if (can_write(helper) && !helper->is_ending)
        commit(&write);
    etcd_abandon(&write.transaction);
    return false;
}

void recovery_remember(struct helper *helper)
{
    const struct view *view = &helper->view;
    helper->memory = (struct memory){.instance = helper->start.instance,
                                     .cluster_id = helper->mirror.cluster_id,
                                     .recovery = view->recovery,
                                     .last_write = last_write(helper),
                                     .session = own_host(helper)->revision};
    free(helper->known_hosts);
    helper->known_hosts = ZEROES(struct host, view->host_count);
    helper->known_host_count = view->host_count;
    for (uint32_t i = 0; i < view->host_count; i++)
        helper->known_hosts[i] = (struct host){view->hosts[i].id, .record = view->hosts[i].record};
}

bool recovery_has_lasted(struct helper *helper, int64_t ns)
{
    return has_come(helper, helper->recovery_seen_ns + ns);
}

bool recovery_is_complete(struct helper *helper)
{
    const struct view *view = &helper->view;
    for (uint32_t i = 0; i < view->host_count; i++) {
        if (view->hosts[i].record.recovered == view->recovery)
            continue;
        set_obstacle(helper, CLUSTER_JOINED,
                     "etcd has lost writes, so no slot moves until host '%s' has reported its "
                     "slots; if it is gone for good, run `slotbag forget-host %s HOST`",
                     view->hosts[i].record.name, helper->start.pool);
        return false;
    }
    set_obstacle(helper, CLUSTER_JOINED,
                 "etcd has lost writes, so no slot moves until every host has had time to "
                 "report its slots");
    return recovery_has_lasted(helper, MAX(GRACE_NS, helper->definition.host_timeout_ns));
}
