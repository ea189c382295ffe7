#include "daemon/cluster/session.h"

#include <sys/param.h>

#include "common/cleanup.h"
#include "daemon/cluster/lease.h"
#include "daemon/cluster/link.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/shared_tasks.h"
#include "daemon/cluster/text.h"

#define WITH_MEMBERS "has members"
#define CURE                                                                                       \
    "give the copy its own host name or machine-id, run `slotbag destroy --local %s` there, and "  \
    "create the pool again"

static void define_pool(struct helper *helper, const struct definition *tombstone)
{
    if (!can_write(helper) || helper->is_ending)
        return;
    struct definition first = helper->definition;
    first.first_revision = first.head.revision = tombstone->head.revision + 1;
    first.head.identity.id = tombstone->head.identity.id ?: random_id();
    struct write write = {.helper = helper};
    if_unchanged(&write, "definition");
    put_lasting(&write, "definition", definition_text(&first));
    SB_AUTO_FREE char *claims = formatted("%sclaims/", helper->mirror.prefix);
    if (tombstone->head.revision)
        etcd_delete_all(&write.transaction, claims);
    commit(&write);
}

/* A host that has not left may still have holders, whose slots a new pool would lend again. */
static void replace_tombstone(struct helper *helper, const struct definition *tombstone)
{
    if (!helper->view.host_count) {
        define_pool(helper, tombstone);
        return;
    }
    const struct host *host = &helper->view.hosts[0];
    set_obstacle(helper, CLUSTER_REFUSED,
                 "a pool of this name is being destroyed, and host '%s' has yet to leave it; if "
                 "that is gone for good, run `etcdctl del %s%s`",
                 host->record.name, helper->mirror.prefix, host_key("hosts", host->id).text);
    if (helper->view.is_recovering || !has_timed_out(helper, host) || !can_write(helper))
        return;
    struct write write = {.helper = helper};
    forget_host(&write, host);
    commit(&write);
}

/* A host that was forgotten may find a new pool where the tombstone of its own was. */
static void take_definition(struct helper *helper, struct definition *stored)
{
    struct cluster_definition *own = &helper->definition.head;
    if (own->revision && own->identity.id == stored->head.identity.id &&
        own->revision < stored->first_revision) {
        own->is_destroyed = true;
        return;
    }
    definition_free(&helper->definition);
    helper->definition = *stored;
    *stored = (struct definition){0};
    own->identity.address = helper->address;
}

bool follow_definition(struct helper *helper)
{
    const struct etcd_key *key = etcd_mirror_find(&helper->mirror, "definition");
    if (!key) {
        define_pool(helper, &(struct definition){0});
        return false;
    }
    if (key->modified == helper->definition_revision)
        return helper->pongs >= helper->definition_ping;
    struct definition stored = {0};
    struct sb_error error;
    if (definition_parse(key->value, &stored, &error) < 0) {
        set_obstacle(helper, CLUSTER_REFUSED, "etcd's key %sdefinition cannot be used: %s",
                     helper->mirror.prefix, error.text);
    } else if (stored.head.is_destroyed && !helper->definition.head.revision) {
        replace_tombstone(helper, &stored);
    } else {
        take_definition(helper, &stored);
        helper->definition_revision = key->modified;
        view_update(&helper->view, &helper->mirror, &helper->definition, helper->now_ns);
        tell_definition(helper);
        helper->definition_ping = helper->definition_ping ?: ping(helper);
    }
    definition_free(&stored);
    return key->modified == helper->definition_revision && helper->pongs >= helper->definition_ping;
}

static void put_alive(struct write *write)
{
    const struct helper *helper = write->helper;
    put_on_lease(write, host_key("alive", helper->start.host_id).text,
                 formatted(helper->sharing.asking.report.members ? WITH_MEMBERS : "unused"));
}

bool has_members(const struct helper *helper, const struct host *host)
{
    const struct etcd_key *key =
        etcd_mirror_find(&helper->mirror, host_key("alive", host->id).text);
    return key && !strcmp(key->value, WITH_MEMBERS);
}

void put_question(struct write *write, const char *about)
{
    put_on_lease(write, host_key("question", write->helper->start.host_id).text,
                 formatted("%s", about));
}

const struct etcd_key *own_question(const struct helper *helper)
{
    const struct etcd_key *key =
        etcd_mirror_find(&helper->mirror, host_key("question", helper->start.host_id).text);
    return key && key->lease == helper->lease.id ? key : NULL;
}

void answer_questions(struct helper *helper)
{
    const struct etcd_key *same_id =
        etcd_mirror_find(&helper->mirror, host_key("question", helper->start.host_id).text);
    if (same_id && same_id->lease != helper->lease.id && !strcmp(same_id->value, "clone") &&
        same_id->modified > own_host(helper)->revision)
        set_obstacle(helper, CLUSTER_JOINED,
                     "another machine has this host's identity, and was refused; " CURE,
                     helper->start.pool);
    struct etcd_keys questions = etcd_mirror_under(&helper->mirror, "question/");
    int64_t newest = 0;
    for (size_t i = 0; i < questions.count; i++)
        newest = MAX(newest, questions.list[i].modified);
    if (newest < own_host(helper)->alive_revision || !can_write(helper))
        return;
    /* A stalled daemon's last report must do. */
    if (!daemon_is_awake(helper) && !daemon_is_stalled(helper))
        return;
    struct write write = {.helper = helper};
    if_in_session(&write);
    put_alive(&write);
    commit(&write);
}

bool owns_record(const struct helper *helper)
{
    const struct host *host = own_host(helper);
    return host && host->record.instance == helper->start.instance && !helper->memory.is_displaced;
}

static void displace(struct helper *helper)
{
    helper->memory.instance = helper->start.instance;
    helper->memory.is_displaced = true;
    struct claim_list lost = {0};
    while (helper->held_count) {
        struct held *held = &helper->held[helper->held_count - 1];
        if (!held->is_given_up)
            *APPEND(lost.claims, lost.count) = held->claim;
        remove_held(helper, held);
    }
    tell_claims(helper, CLUSTER_LOST, &lost);
    tell_memory(helper, true);
}

static bool was_replaced(const struct helper *helper, const struct host *host)
{
    const struct memory *memory = &helper->memory;
    if (!memory->session || !host->record.instance || memory->recovery != helper->view.recovery ||
        host->revision <= memory->session)
        return false;
    return host->record.instance != helper->start.instance ||
           (helper->has_begun && host->record.helper != helper->id);
}

/* If the other is alive it answers, and if it is from before a reboot its lease runs out. */
static void question_other_instance(struct helper *helper, const struct host *host)
{
    const struct etcd_key *question = own_question(helper);
    if (question && host->alive_revision > question->modified && !helper->memory.is_displaced)
        displace(helper);
    if (question || !lease_obtain(helper, 0) || !can_write(helper))
        return;
    struct write write = {.helper = helper};
    put_question(&write, "clone");
    commit(&write);
}

static void begin_session(struct helper *helper)
{
    const struct host *host = own_host(helper);
    uint64_t id = helper->start.host_id;
    struct host_record record =
        owns_record(helper)
            ? host->record
            : (struct host_record){.instance = helper->start.instance, .epoch = random_id()};
    record.helper = helper->id;
    record.timeout_ns = helper->lease.timeout_ns;
    if (helper->lease.is_reconciled)
        record.recovered = helper->view.recovery;
    memcpy(record.name, helper->start.host_name, sizeof(record.name));
    struct write write = {.helper = helper};
    if_in_session(&write);
    if (!owns_record(helper)) {
        if_unchanged(&write, host_key("alive", id).text);
        if_unchanged(&write, "definition");
    }
    put_lasting(&write, host_key("hosts", id).text, record_text(&record));
    put_alive(&write);
    put_last_write(&write);
    delete_key(&write, host_key("silent", id).text);
    delete_key(&write, host_key("demand", id).text);
    delete_key(&write, host_key("question", id).text);
    commit(&write);
}

/* False if another machine is in the way, or there is nothing to join. */
static bool may_begin(struct helper *helper)
{
    const struct host *host = own_host(helper);
    if (!host)
        helper->memory.is_displaced = false;
    else if (!helper->memory.is_displaced && was_replaced(helper, host))
        displace(helper);
    if (host && !owns_record(helper) && host->alive_revision)
        question_other_instance(helper, host);
    if (helper->memory.is_displaced)
        set_obstacle(helper, CLUSTER_REFUSED,
                     "another machine has this host's identity, and is using its slots; " CURE,
                     helper->start.pool);
    else if (host && !owns_record(helper) && host->alive_revision)
        set_obstacle(helper, CLUSTER_JOINING,
                     "this host must wait for its earlier session in etcd to expire");
    else if (is_another_kind(helper))
        set_obstacle(helper, CLUSTER_REFUSED,
                     "the cluster now has another kind of pool under this name; run `slotbag "
                     "destroy --local %s` on the hosts that have the wrong one",
                     helper->start.pool);
    else if (!host && helper->view.host_count >= CLUSTER_MAX_HOSTS)
        set_obstacle(helper, CLUSTER_REFUSED, "the pool has %u hosts, which is the limit",
                     CLUSTER_MAX_HOSTS);
    else
        return host || !helper->definition.head.is_destroyed;
    return false;
}

static bool is_in_force(const struct helper *helper)
{
    const struct host *host = own_host(helper);
    return owns_record(helper) && host->record.helper == helper->id && helper->lease.id &&
           host->lease == helper->lease.id &&
           (!helper->view.is_recovering || host->revision > helper->view.recovery_revision);
}

void keep_session(struct helper *helper)
{
    const struct host *host = own_host(helper);
    if (!helper->is_ending && may_begin(helper)) {
        int64_t timeout_ns = owns_record(helper) ? host->record.timeout_ns : 0;
        if (owns_record(helper) && host->record.helper == helper->id)
            timeout_ns = lease_next_timeout(helper, timeout_ns);
        bool has_lease = !(timeout_ns && !helper->lease.id && daemon_is_stalled(helper)) &&
                         lease_obtain(helper, timeout_ns);
        helper->lease.is_reconciled &= is_in_force(helper);
        bool has_recovered = helper->view.is_recovering && helper->lease.is_reconciled &&
                             host->record.recovered != helper->view.recovery;
        if (has_lease && (!is_in_force(helper) || has_recovered) && can_write(helper))
            begin_session(helper);
    }
    helper->is_in_session = is_in_force(helper);
    helper->has_begun |= helper->is_in_session;
    helper->lease.is_reconciled &= helper->is_in_session;
}
