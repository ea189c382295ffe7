#include "daemon/cluster/view.h"

#include <inttypes.h>
#include <sys/param.h>

#include "common/cleanup.h"
#include "common/values.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/text.h"

#define HOSTS "hosts/"
#define OFFERED " offered"
#define DIED " died"
#define DISCARDED " discarded"

struct key_name host_key(const char *folder, uint64_t id)
{
    struct key_name name;
    snprintf(name.text, sizeof(name.text), "%s/%016" PRIx64, folder, id);
    return name;
}

static int64_t number_in(const json_t *json, const char *field)
{
    return MAX(json_integer_value(json_object_get(json, field)), 0);
}

static uint32_t slots_in(const json_t *json, const char *field)
{
    return (uint32_t)MIN(number_in(json, field), SB_MAX_SLOTS);
}

char *record_text(const struct host_record *record)
{
    return dumped(json_pack("{sososososIsI}", "name", text_to_json(record->name), "instance",
                            id_to_json(record->instance), "epoch", id_to_json(record->epoch),
                            "helper", id_to_json(record->helper), "host_timeout_ns",
                            (json_int_t)record->timeout_ns, "recovered",
                            (json_int_t)record->recovered));
}

static struct host_record parse_record(const char *text)
{
    json_auto_t *json = json_loads(text, 0, NULL);
    struct host_record record = {.instance = id_from_json(json_object_get(json, "instance")),
                                 .epoch = id_from_json(json_object_get(json, "epoch")),
                                 .helper = id_from_json(json_object_get(json, "helper")),
                                 .timeout_ns = number_in(json, "host_timeout_ns"),
                                 .recovered = number_in(json, "recovered")};
    text_from_json(record.name, sizeof(record.name), json_object_get(json, "name"));
    return record;
}

static json_t *picks_to_json(const struct picks *picks, const struct definition *definition)
{
    json_t *list = json_array();
    for (uint32_t i = 0; i < definition->slot_count; i++) {
        const struct slot *slot = &definition->slots[i];
        if ((!*slot->value || !slot->number) && picks_allow(picks, slot->hash))
            json_array_append_new(list, *slot->value ? text_to_json(slot->value)
                                                     : json_sprintf("%u", slot->number));
    }
    if (!json_array_size(list)) /* none is in the pool any more, which must not read as "any" */
        json_array_append_new(list, json_string(""));
    return list;
}

static struct picks parse_picks(const json_t *list)
{
    struct picks picks = {0};
    size_t index = 0;
    const json_t *item = NULL;
    json_array_foreach (list, index, item) {
        char value[SB_VALUE_SIZE];
        text_from_json(value, sizeof(value), item);
        picks_add(&picks, sb_value_hash(value));
    }
    return picks;
}

char *demand_text(const struct demand *demand, const struct definition *definition)
{
    json_t *json = json_pack("{si}", "want", demand->want);
    if (demand->is_stalled)
        json_object_set_new(json, "stalled", json_true());
    if (demand->ticket)
        json_object_update_new(
            json, json_pack("{siso}", "need", demand->need, "waiter", id_to_json(demand->waiter)));
    if (demand->is_nested)
        json_object_set_new(json, "nested", json_true());
    if (demand->extra)
        json_object_set_new(json, "extra", json_integer(demand->extra));
    if (demand->ticket && demand->ticket != NEW_TICKET)
        json_object_set_new(json, "ticket", json_integer(demand->ticket));
    if (demand->picks.count)
        json_object_set_new(json, "picks", picks_to_json(&demand->picks, definition));
    if (demand->second_ticket)
        json_object_set_new(json, "second_ticket",
                            demand->second_ticket == NEW_TICKET
                                ? json_true()
                                : json_integer(demand->second_ticket));
    if (demand->second_picks.count)
        json_object_set_new(json, "second_picks", picks_to_json(&demand->second_picks, definition));
    if (demand->picked_want)
        json_object_update_new(json,
                               json_pack("{siso}", "picked_want", demand->picked_want, "all_picks",
                                         picks_to_json(&demand->all_picks, definition)));
    return dumped(json);
}

static struct demand parse_demand(const struct etcd_key *key)
{
    json_auto_t *json = json_loads(key->value, 0, NULL);
    uint32_t need = slots_in(json, "need");
    return (struct demand){.want = slots_in(json, "want"),
                           .is_stalled = json_is_true(json_object_get(json, "stalled")),
                           .ticket = need ? number_in(json, "ticket") ?: key->modified : 0,
                           .waiter = id_from_json(json_object_get(json, "waiter")),
                           .need = need,
                           .extra = slots_in(json, "extra"),
                           .is_nested = json_is_true(json_object_get(json, "nested")),
                           .picks = parse_picks(json_object_get(json, "picks")),
                           .second_ticket = json_is_true(json_object_get(json, "second_ticket"))
                                                ? key->modified
                                                : number_in(json, "second_ticket"),
                           .second_picks = parse_picks(json_object_get(json, "second_picks")),
                           .picked_want = slots_in(json, "picked_want"),
                           .all_picks = parse_picks(json_object_get(json, "all_picks"))};
}

char *recovery_text(int64_t number, bool is_over)
{
    return dumped(json_pack("{sIsb}", "number", (json_int_t)number, "over", is_over));
}

char *claim_text(const struct host *host, bool is_offer, enum cluster_last_lease last_lease)
{
    return formatted("%016" PRIx64 " %016" PRIx64 "%s%s", host ? host->id : 0,
                     host ? host->record.epoch : 0, is_offer ? OFFERED : "",
                     last_lease == CLUSTER_HOLDER_DIED     ? DIED
                     : last_lease == CLUSTER_WAS_DISCARDED ? DISCARDED
                                                           : "");
}

static int compare_with_host(const void *id, const void *host)
{
    uint64_t a = *(const uint64_t *)id;
    uint64_t b = ((const struct host *)host)->id;
    return (a > b) - (a < b);
}

uint32_t view_find(const struct view *view, uint64_t id)
{
    const struct host *host = view->host_count ? bsearch(&id, view->hosts, view->host_count,
                                                         sizeof(*host), compare_with_host)
                                               : NULL;
    return host ? (uint32_t)(host - view->hosts) : NO_HOST;
}

struct claim view_claim(const struct view *view, const struct etcd_mirror *mirror, const char *key)
{
    const struct etcd_key *found = etcd_mirror_find(mirror, key);
    if (!found)
        return (struct claim){.host = NO_HOST};
    char *rest = NULL;
    uint64_t id = strtoull(found->value, &rest, 16);
    uint32_t host = view_find(view, id);
    enum cluster_last_lease last_lease = strstr(rest, DIED)        ? CLUSTER_HOLDER_DIED
                                         : strstr(rest, DISCARDED) ? CLUSTER_WAS_DISCARDED
                                                                   : CLUSTER_WAS_RETURNED;
    if (host == NO_HOST || strtoull(rest, &rest, 16) != view->hosts[host].record.epoch)
        return (struct claim){.revision = found->modified,
                              .host = NO_HOST,
                              .last_lease = id ? CLUSTER_HOLDER_DIED : last_lease};
    return (struct claim){found->modified, host, strstr(rest, OFFERED) != NULL, last_lease};
}

/* A key is parsed again only if it has changed, but after a listing a revision proves nothing. */
static void update_host(struct host *host, const struct etcd_mirror *mirror,
                        const struct etcd_key *record, bool is_new_listing, int64_t now_ns)
{
    if (is_new_listing || host->revision != record->modified)
        host->record = parse_record(record->value);
    const struct etcd_key *alive = etcd_mirror_find(mirror, host_key("alive", host->id).text);
    if (alive || !host->missed_ns || host->revision != record->modified)
        host->missed_ns = alive ? 0 : now_ns;
    host->revision = record->modified;
    host->alive_revision = alive ? alive->modified : 0;
    host->lease = alive ? alive->lease : 0;
    const struct etcd_key *silent = etcd_mirror_find(mirror, host_key("silent", host->id).text);
    host->silent_since = silent ? strtoll(silent->value, NULL, 10) : 0;
    const struct etcd_key *demand = etcd_mirror_find(mirror, host_key("demand", host->id).text);
    if (is_new_listing || host->demand_revision != (demand ? demand->modified : 0)) {
        demand_free(&host->demand);
        host->demand = demand ? parse_demand(demand) : (struct demand){0};
        host->demand_revision = demand ? demand->modified : 0;
        host->demanded_ns = is_new_listing ? 0 : now_ns;
    }
    host->claim_count = 0;
}

static void update_hosts(struct view *view, const struct etcd_mirror *mirror, int64_t now_ns)
{
    struct etcd_keys records = etcd_mirror_under(mirror, HOSTS);
    struct host *hosts = ZEROES(struct host, records.count);
    uint32_t count = 0;
    for (size_t i = 0; i < records.count; i++) {
        uint64_t id = strtoull(records.list[i].name + strlen(HOSTS), NULL, 16);
        if (strcmp(records.list[i].name, host_key("hosts", id).text) != 0)
            continue;
        uint32_t old = view_find(view, id);
        hosts[count] = old == NO_HOST ? (struct host){.id = id} : view->hosts[old];
        if (old != NO_HOST)
            view->hosts[old].demand = (struct demand){0};
        update_host(&hosts[count++], mirror, &records.list[i], view->listings != mirror->listings,
                    now_ns);
    }
    view_free(view);
    view->hosts = hosts;
    view->host_count = count;
}

static void update_claims(struct view *view, const struct etcd_mirror *mirror,
                          const struct definition *definition, int64_t now_ns)
{
    view->claims = ZEROES(struct claim, definition->slot_count);
    SB_AUTO_FREE int64_t *offers = ZEROES(int64_t, view->host_count);
    for (uint32_t i = 0; i < definition->slot_count; i++) {
        struct claim claim = view->claims[i] = view_claim(view, mirror, definition->slots[i].key);
        if (claim.host != NO_HOST)
            view->hosts[claim.host].claim_count++;
        if (claim.is_offer)
            offers[claim.host] = MIN(offers[claim.host] ?: INT64_MAX, claim.revision);
    }
    for (uint32_t i = 0; i < view->host_count; i++) {
        if (view->hosts[i].offer_revision != offers[i])
            view->hosts[i].offered_ns = now_ns;
        view->hosts[i].offer_revision = offers[i];
    }
}

void view_update(struct view *view, const struct etcd_mirror *mirror,
                 const struct definition *definition, int64_t now_ns)
{
    update_hosts(view, mirror, now_ns);
    update_claims(view, mirror, definition, now_ns);
    view->listings = mirror->listings;
    const struct etcd_key *recovery = etcd_mirror_find(mirror, "recovery");
    json_auto_t *json = recovery ? json_loads(recovery->value, 0, NULL) : NULL;
    view->recovery_revision = recovery ? recovery->modified : 0;
    view->recovery = number_in(json, "number");
    view->is_recovering = json_is_false(json_object_get(json, "over"));
}

void view_free(struct view *view)
{
    for (uint32_t i = 0; i < view->host_count; i++)
        demand_free(&view->hosts[i].demand);
    free(view->hosts);
    free(view->claims);
    view->hosts = NULL;
    view->claims = NULL;
    view->host_count = 0;
}
