#include "daemon/cluster/definition.h"

#include "common/cleanup.h"
#include "common/values.h"
#include "daemon/cluster/demand.h"
#include "daemon/cluster/memory.h"
#include "daemon/cluster/text.h"

char *claim_key(const char *value, uint32_t number)
{
    SB_AUTO_FREE char *safe = escaped(value);
    return formatted("claims/%s%s%u", safe, *value ? "#" : "", number);
}

uint64_t pick_hash(const char *value, uint32_t number)
{
    char digits[16];
    snprintf(digits, sizeof(digits), "%u", number);
    return sb_value_hash(*value ? value : digits);
}

/* Both kinds of tokens have one name for users. */
static const char *stored_kind(enum sb_kind kind)
{
    const struct sb_kind_traits *traits = sb_kind_traits(kind);
    return traits->is_made && traits->has_values ? "made tokens" : traits->name;
}

static int compare_slots(const void *first, const void *second, void *context)
{
    const struct slot *slots = context;
    return strcmp(slots[*(const uint32_t *)first].value, slots[*(const uint32_t *)second].value);
}

/* A value that is listed several times has that many shares. */
static void number_shares(struct definition *definition)
{
    struct slot *slots = definition->slots;
    SB_AUTO_FREE uint32_t *sorted = ZEROES(uint32_t, definition->slot_count);
    for (uint32_t i = 0; i < definition->slot_count; i++)
        sorted[i] = i;
    qsort_r(sorted, definition->slot_count, sizeof(*sorted), compare_slots, slots);
    for (uint32_t i = 1; i < definition->slot_count; i++)
        if (!strcmp(slots[sorted[i]].value, slots[sorted[i - 1]].value))
            slots[sorted[i]].number = slots[sorted[i - 1]].number + 1;
}

static int list_slots(struct definition *definition, struct sb_error *error)
{
    SB_AUTO_SETTINGS struct sb_settings settings = {0};
    int rc = sb_settings_unpack(&settings, definition->settings, definition->head.settings_length,
                                error);
    if (rc < 0)
        return rc;
    struct sb_values values = {.rest = settings.text[SB_SET_VALUES]};
    uint64_t count = settings.number[values.rest ? SB_SET_VALUES : SB_SET_SLOTS];
    if (!count || count > SB_MAX_CLUSTER_SLOTS)
        return sb_fail(error, -EINVAL, "a pool in a cluster has 1 to %u slots",
                       SB_MAX_CLUSTER_SLOTS);
    definition->host_timeout_ns = (int64_t)settings.number[SB_SET_HOST_TIMEOUT];
    definition->slots = ZEROES(struct slot, count);
    definition->slot_count = (uint32_t)count;
    for (uint32_t i = 0; i < count; i++) {
        bool is_listed = sb_values_next(&values, error) == 1;
        definition->slots[i] =
            (struct slot){.value = allocated(strdup(values.value)), .number = is_listed ? 0 : i};
    }
    if (settings.text[SB_SET_VALUES])
        number_shares(definition);
    /* A made token's value says nothing of its slot. */
    const struct sb_kind_traits *kind = sb_kind_traits(definition->head.kind);
    struct picks drained = {0};
    for (uint32_t i = 0; (kind->is_listed || !kind->has_values) && i < definition->head.drain_count;
         i++) {
        definition->drains[i].value[SB_VALUE_SIZE - 1] = '\0';
        picks_add(&drained, sb_value_hash(definition->drains[i].value));
    }
    for (struct slot *slot = definition->slots; slot < definition->slots + count; slot++) {
        slot->key = claim_key(slot->value, slot->number);
        slot->hash = pick_hash(slot->value, slot->number);
        slot->is_drained = drained.count && picks_allow(&drained, slot->hash);
    }
    picks_free(&drained);
    return 0;
}

int definition_take(struct cluster_message *message, struct definition *definition,
                    struct sb_error *error)
{
    struct cluster_definition *head = &definition->head;
    bool is_whole = cluster_take(message, head, sizeof(*head));
    size_t drains_size = head->drain_count * sizeof(*definition->drains);
    if (!is_whole || message->left != drains_size + head->settings_length)
        return sb_fail(error, -EPROTO, "the daemon sent a definition that is cut short");
    definition->drains = ZEROES(struct cluster_drain, head->drain_count);
    definition->settings = ZEROES(char, head->settings_length);
    cluster_take(message, definition->drains, drains_size);
    cluster_take(message, definition->settings, head->settings_length);
    return list_slots(definition, error);
}

static void parse_settings(json_t *object, struct definition *definition)
{
    size_t length = 0;
    FILE *packed = allocated(open_memstream(&definition->settings, &length));
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach(object, name, value)
    {
        SB_AUTO_FREE char *text = unescaped(json_string_value(value) ?: "");
        fprintf(packed, "%s=%s%c", name, text, '\0');
    }
    fclose(packed);
    definition->head.settings_length = (uint32_t)length;
}

static void parse_drains(const json_t *list, struct definition *definition)
{
    size_t index = 0;
    const json_t *item = NULL;
    json_array_foreach (list, index, item) {
        struct cluster_drain *drain = APPEND(definition->drains, definition->head.drain_count);
        text_from_json(drain->value, sizeof(drain->value), json_object_get(item, "value"));
        text_from_json(drain->reason, sizeof(drain->reason), json_object_get(item, "reason"));
        drain->uid = (uint32_t)json_integer_value(json_object_get(item, "uid"));
        drain->at = json_integer_value(json_object_get(item, "at"));
    }
}

int definition_parse(const char *text, struct definition *definition, struct sb_error *error)
{
    json_auto_t *json = json_loads(text, 0, NULL);
    struct cluster_definition *head = &definition->head;
    const char *kind = json_string_value(json_object_get(json, "kind")) ?: "";
    while (head->kind < SB_KIND_COUNT && strcmp(stored_kind(head->kind), kind) != 0)
        head->kind++;
    head->revision = json_integer_value(json_object_get(json, "version"));
    const json_t *drains = json_object_get(json, "drains");
    if (json_integer_value(json_object_get(json, "format")) != CLUSTER_PROTOCOL ||
        head->kind == SB_KIND_COUNT || head->revision <= 0 ||
        json_array_size(drains) > SB_MAX_CLUSTER_SLOTS)
        return sb_fail(error, -EINVAL, "another release or another program wrote it");
    head->is_paused = json_is_true(json_object_get(json, "paused"));
    head->is_destroyed = json_is_true(json_object_get(json, "destroyed"));
    head->identity.id = id_from_json(json_object_get(json, "id"));
    definition->first_revision = json_integer_value(json_object_get(json, "first_version"));
    parse_settings(json_object_get(json, "settings"), definition);
    parse_drains(drains, definition);
    return list_slots(definition, error);
}

char *definition_text(const struct definition *definition)
{
    const struct cluster_definition *head = &definition->head;
    json_t *settings = json_object();
    for (const char *pair = definition->settings;
         pair < definition->settings + head->settings_length; pair += strlen(pair) + 1) {
        const char *sign = strchrnul(pair, '=');
        json_object_setn_new(settings, pair, (size_t)(sign - pair), text_to_json(sign + !!*sign));
    }
    json_t *drains = json_array();
    for (uint32_t i = 0; i < head->drain_count; i++) {
        const struct cluster_drain *drain = &definition->drains[i];
        json_array_append_new(drains,
                              json_pack("{sososIsI}", "value", text_to_json(drain->value), "reason",
                                        text_to_json(drain->reason), "uid", (json_int_t)drain->uid,
                                        "at", (json_int_t)drain->at));
    }
    return dumped(json_pack("{sisosIsIsssososbsb}", "format", CLUSTER_PROTOCOL, "id",
                            id_to_json(head->identity.id), "version", (json_int_t)head->revision,
                            "first_version", (json_int_t)definition->first_revision, "kind",
                            stored_kind(head->kind), "settings", settings, "drains", drains,
                            "paused", head->is_paused, "destroyed", head->is_destroyed));
}

int definition_send(struct cluster_channel *channel, const struct definition *definition)
{
    const struct cluster_definition *head = &definition->head;
    struct iovec parts[] = {{(void *)head, sizeof(*head)},
                            {definition->drains, head->drain_count * sizeof(*definition->drains)},
                            {definition->settings, head->settings_length}};
    return cluster_send(channel, CLUSTER_DEFINITION, parts, SB_LENGTH(parts));
}

void definition_free(struct definition *definition)
{
    for (uint32_t i = 0; i < definition->slot_count; i++) {
        free(definition->slots[i].key);
        free(definition->slots[i].value);
    }
    free(definition->slots);
    free(definition->drains);
    free(definition->settings);
    *definition = (struct definition){0};
}
