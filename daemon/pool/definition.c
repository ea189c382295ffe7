#include "daemon/pool/definition.h"

#include <string.h>

#include "common/cleanup.h"

void definition_free(struct definition *definition)
{
    free(definition->drains.list);
    sb_settings_free(&definition->settings);
    *definition = (struct definition){0};
}

int definition_pack(const struct definition *definition, struct iovec *packed,
                    struct sb_error *error)
{
    struct sb_settings shared = {0}; /* owns nothing */
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (sb_setting_table[key].is_shared)
            shared.text[key] = definition->settings.text[key];
    SB_AUTO_FREE char *settings = NULL;
    int length = sb_settings_pack(&shared, &settings, error);
    if (length < 0)
        return length;
    struct cluster_definition head = {.revision = definition->revision,
                                      .identity = definition->identity,
                                      .kind = definition->settings.kind,
                                      .is_paused = definition->is_paused,
                                      .drain_count = definition->drains.count,
                                      .settings_length = (uint32_t)length};
    size_t size = sizeof(head) + head.drain_count * sizeof(struct cluster_drain) + (size_t)length;
    char *end = malloc(size);
    if (!end)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    *packed = (struct iovec){end, size};
    end = mempcpy(end, &head, sizeof(head));
    for (uint32_t i = 0; i < head.drain_count; i++) {
        const struct drain *own = &definition->drains.list[i];
        struct cluster_drain drain = {.at = own->at, .uid = own->uid};
        memcpy(drain.value, own->value, sizeof(drain.value));
        memcpy(drain.reason, own->reason, sizeof(drain.reason));
        end = mempcpy(end, &drain, sizeof(drain));
    }
    memcpy(end, settings, (size_t)length);
    return 0;
}

static int read_drain(struct drains *drains, struct cluster_message *message,
                      struct sb_error *error)
{
    struct cluster_drain given;
    if (!cluster_take(message, &given, sizeof(given)))
        return sb_fail(error, -EPROTO, "it is cut short");
    struct drain drain = {.uid = given.uid, .at = given.at};
    memcpy(drain.value, given.value, strnlen(given.value, sizeof(drain.value) - 1));
    memcpy(drain.reason, given.reason, strnlen(given.reason, sizeof(drain.reason) - 1));
    return drains_put(drains, &drain, error);
}

int definition_read(struct definition *definition, struct cluster_message *message,
                    struct sb_error *error)
{
    struct cluster_definition head;
    if (!cluster_take(message, &head, sizeof(head)))
        return sb_fail(error, -EPROTO, "it is cut short");
    definition->revision = head.revision;
    definition->identity = head.identity;
    definition->is_paused = head.is_paused;
    definition->is_destroyed = head.is_destroyed;
    definition->settings.kind = (enum sb_kind)head.kind;
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < head.drain_count; i++)
        rc = read_drain(&definition->drains, message, error);
    const char *packed = cluster_take_bytes(message, head.settings_length);
    if (rc == 0 && (!packed || head.settings_length > SB_SETTINGS_SIZE))
        return sb_fail(error, -EPROTO, "its settings are cut short, or too long");
    if (rc == 0)
        rc = sb_settings_unpack(&definition->settings, packed, head.settings_length, error);
    for (int key = 0; rc == 0 && key < SB_KEY_COUNT; key++)
        if (definition->settings.is_unset[key] ||
            (definition->settings.text[key] && !sb_setting_table[key].is_shared))
            rc = sb_fail(error, -EPROTO, "it has %s, which is for each host to set",
                         sb_setting_table[key].name);
    return rc;
}
