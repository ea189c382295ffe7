#include "daemon/cluster/requests.h"

#include <inttypes.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "daemon/cluster/link.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/session.h"

#define PATIENCE_NS (4 * SB_SECOND)
#define UNDER_WAY 1

static void answer(struct helper *helper, uint32_t id, int status, const struct sb_error *error)
{
    struct cluster_answer message = {.id = id, .status = status};
    if (status < 0)
        snprintf(message.message.text, sizeof(message.message.text), "%s", error->text);
    tell_hosts(helper, true);
    tell(helper, CLUSTER_ANSWER, &message, sizeof(message));
}

bool requests_add(struct helper *helper, struct cluster_message *message)
{
    struct request request = {.due_ns = helper->now_ns + PATIENCE_NS};
    if (!cluster_take(message, &request.head, sizeof(request.head)) ||
        request.head.what > CLUSTER_FIND_CLAIMS)
        return false;
    request.head.host[sizeof(request.head.host) - 1] = '\0';
    struct sb_error error;
    int rc = request.head.what == CLUSTER_CHANGE || request.head.what == CLUSTER_FIND_CLAIMS
                 ? definition_take(message, &request.definition, &error)
                 : 0;
    if (rc < 0) {
        definition_free(&request.definition);
        answer(helper, request.head.id, rc, &error);
    } else {
        *APPEND(helper->requests, helper->request_count) = request;
    }
    return true;
}

static int send_write(struct write *write, struct request *request)
{
    if (can_write(write->helper))
        request->has_written |= commit(write);
    etcd_abandon(&write->transaction);
    return UNDER_WAY;
}

static void put_definition(struct write *write, const struct definition *definition)
{
    if_in_session(write);
    if_unchanged(write, "definition");
    put_lasting(write, "definition", definition_text(definition));
}

static int change(struct helper *helper, struct request *request, struct sb_error *error)
{
    const struct definition *present = &helper->definition;
    struct definition next = request->definition;
    next.head.revision++;
    next.head.identity = present->head.identity;
    next.first_revision = present->first_revision;
    if (present->head.is_destroyed)
        return sb_fail(error, -ENOENT, "pool '%s' is being destroyed", helper->start.pool);
    if (present->head.revision != request->definition.head.revision) {
        /* If nothing is left to change, it does not matter whose write did it. */
        next.head.revision = present->head.revision;
        SB_AUTO_FREE char *wanted = definition_text(&next);
        SB_AUTO_FREE char *found = definition_text(present);
        return strcmp(wanted, found)
                   ? sb_fail(error, -EAGAIN, "another host changed pool '%s' meanwhile",
                             helper->start.pool)
                   : 0;
    }
    if (!helper->is_in_session)
        return UNDER_WAY;
    struct write write = {.helper = helper};
    put_definition(&write, &next);
    return send_write(&write, request);
}

/* Whether a host has members changes too often to be published, so each is asked. */
static int check_unused(struct helper *helper, struct request *request, struct sb_error *error)
{
    const struct etcd_key *question = own_question(helper);
    request->asked_after = request->asked_after ?: helper->mirror.revision;
    bool has_asked = question && question->modified > request->asked_after;
    int rc = 0;
    for (uint32_t i = 0; i < helper->view.host_count; i++) {
        const struct host *host = &helper->view.hosts[i];
        const char *name = host->record.name;
        if (i == helper->self)
            continue;
        if (!host->alive_revision)
            return sb_fail(error, -EBUSY, "host '%s' is silent, and may still use pool '%s'", name,
                           helper->start.pool);
        if (!has_asked || host->alive_revision < question->modified)
            rc = sb_fail(error, UNDER_WAY, "host '%s' has not answered whether it uses pool '%s'",
                         name, helper->start.pool);
        else if (has_members(helper, host))
            return sb_fail(error, -EBUSY, "pool '%s' is in use on host '%s'", helper->start.pool,
                           name);
    }
    if (rc && !has_asked && can_write(helper)) {
        struct write write = {.helper = helper};
        put_question(&write, "destroy");
        commit(&write);
    }
    return rc && has_asked && has_come(helper, request->due_ns) ? -EBUSY : rc;
}

static int destroy(struct helper *helper, struct request *request, struct sb_error *error)
{
    if (helper->definition.head.is_destroyed)
        return 0;
    if (!helper->is_in_session)
        return UNDER_WAY;
    int rc = request->head.by_force ? 0 : check_unused(helper, request, error);
    if (rc)
        return rc;
    struct definition tombstone = helper->definition;
    tombstone.head.revision++;
    tombstone.head.is_destroyed = true;
    struct write write = {.helper = helper};
    SB_AUTO_FREE char *hosts = formatted("%shosts/", helper->mirror.prefix);
    etcd_if_none_newer(&write.transaction, hosts, helper->mirror.revision);
    put_definition(&write, &tombstone);
    return send_write(&write, request);
}

/* Of several with one name, as after a machine was installed again, only a silent one is meant. */
static int find_host(const struct helper *helper, const char *name, uint64_t *id,
                     struct sb_error *error)
{
    const struct host *found = NULL;
    for (uint32_t i = 0; i < helper->view.host_count; i++) {
        const struct host *host = &helper->view.hosts[i];
        char *end = NULL;
        bool has_id = strtoull(name, &end, 16) == host->id && !*end;
        if (!has_id && strcmp(host->record.name, name) != 0)
            continue;
        if (found && !found->alive_revision && !host->alive_revision)
            return sb_fail(error, -EINVAL,
                           "several silent hosts are named '%s'; give an id, such as %016" PRIx64
                           " or %016" PRIx64,
                           name, found->id, host->id);
        if (!found || found->alive_revision)
            found = host;
    }
    if (!found)
        return sb_fail(error, -ENOENT, "pool '%s' has no host '%s'", helper->start.pool, name);
    *id = found->id;
    return 0;
}

static int forget(struct helper *helper, struct request *request, struct sb_error *error)
{
    int rc = request->host ? 0 : find_host(helper, request->head.host, &request->host, error);
    uint32_t index = view_find(&helper->view, request->host);
    if (rc < 0 || index == NO_HOST)
        return rc;
    const struct host *host = &helper->view.hosts[index];
    if (host->alive_revision || index == helper->self)
        return sb_fail(error, -EBUSY,
                       "host '%s' is alive, or was a few seconds ago; to take it out of the pool, "
                       "run `slotbag destroy --local %s` there",
                       host->record.name, helper->start.pool);
    struct write write = {.helper = helper};
    forget_host(&write, host);
    return send_write(&write, request);
}

static int find_claims(struct helper *helper, const struct request *request, struct sb_error *error)
{
    if (!helper->is_in_session || helper->view.is_recovering)
        return UNDER_WAY;
    for (uint32_t i = 0; i < request->definition.slot_count; i++) {
        const struct slot *slot = &request->definition.slots[i];
        uint32_t host = view_claim(&helper->view, &helper->mirror, slot->key).host;
        if (!slot->is_drained || host == NO_HOST || host == helper->self)
            continue;
        char number[16];
        snprintf(number, sizeof(number), "%u", slot->number);
        return sb_fail(error, -EBUSY, "host '%s' has yet to give up %.40s, and may be using it",
                       helper->view.hosts[host].record.name, *slot->value ? slot->value : number);
    }
    return 0;
}

/* As after a reboot. Only a session can free that instance's claims, so one comes before leaving.
 */
static bool has_old_record(const struct helper *helper)
{
    const struct host *host = own_host(helper);
    return host && host->record.instance && !owns_record(helper) && !helper->memory.is_displaced;
}

static int leave(struct helper *helper, struct request *request)
{
    if (has_old_record(helper))
        return UNDER_WAY;
    bool has_record =
        owns_record(helper) || (own_host(helper) && !own_host(helper)->record.instance);
    if (!has_record) /* unless a write that begins a session is under way */
        return can_write(helper) ? 0 : UNDER_WAY;
    static const char *const folders[] = {"hosts", "alive", "demand", "question", "silent"};
    struct write write = {.helper = helper};
    if_in_session(&write);
    for (size_t i = 0; i < SB_LENGTH(folders); i++)
        delete_key(&write, host_key(folders[i], helper->start.host_id).text);
    /* The others are void from then on. */
    for (uint32_t i = 0; i < helper->definition.slot_count && has_room(&write); i++) {
        if (helper->view.claims[i].host != helper->self)
            continue;
        if_unchanged(&write, helper->definition.slots[i].key);
        delete_key(&write, helper->definition.slots[i].key);
    }
    put_last_write(&write);
    return send_write(&write, request);
}

static int serve(struct helper *helper, struct request *request, struct sb_error *error)
{
    switch (request->head.what) {
    case CLUSTER_CHANGE:
        return change(helper, request, error);
    case CLUSTER_DESTROY:
        return destroy(helper, request, error);
    case CLUSTER_FORGET:
        return forget(helper, request, error);
    case CLUSTER_FIND_CLAIMS:
        return find_claims(helper, request, error);
    default:
        return leave(helper, request);
    }
}

static int give_up(const struct helper *helper, const struct request *request,
                   struct sb_error *error)
{
    const struct cluster_state *state = &helper->state;
    return sb_fail(error, state->state == CLUSTER_REFUSED ? -EACCES : -EHOSTUNREACH, "%.340s%s",
                   *state->why.text ? state->why.text : "etcd did not answer in time",
                   request->has_written ? "; the change may yet take effect" : "");
}

void requests_serve(struct helper *helper, bool is_ready)
{
    while (helper->request_count) {
        struct request *request = &helper->requests[0];
        struct sb_error error;
        int rc = is_ready ? serve(helper, request, &error) : UNDER_WAY;
        if (rc == UNDER_WAY && !has_come(helper, request->due_ns))
            return;
        if (rc == UNDER_WAY)
            rc = give_up(helper, request, &error);
        answer(helper, request->head.id, rc, &error);
        helper->has_left |= rc == 0 && request->head.what == CLUSTER_LEAVE;
        definition_free(&request->definition);
        memmove(request, request + 1, --helper->request_count * sizeof(*request));
    }
}

bool requests_include_leaving(const struct helper *helper)
{
    for (uint32_t i = 0; i < helper->request_count; i++)
        if (helper->requests[i].head.what == CLUSTER_LEAVE)
            return !has_old_record(helper);
    return helper->has_left;
}
