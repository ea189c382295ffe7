#include "daemon/pool/cluster_follow.h"

#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"

struct result {
    int rc;
    struct sb_error *error;
};

static void keep_result(void *context, int rc, const struct sb_error *error)
{
    struct result *result = context;
    result->rc = rc;
    if (rc < 0)
        *result->error = *error;
}

int cluster_change_here(struct pool *pool, struct pool_spec *spec, struct sb_error *error)
{
    struct result result = {0, error};
    pool_change(pool, spec, (struct completion){keep_result, &result});
    return result.rc;
}

static int follow_settings(struct pool *pool, const struct sb_settings *shared,
                           struct sb_error *error)
{
    __attribute__((cleanup(pool_spec_free))) struct pool_spec spec = {0};
    int rc = 0;
    for (enum sb_key key = 0; rc == 0 && key < SB_KEY_COUNT; key++) {
        if (shared->text[key])
            rc = sb_settings_put(&spec.settings, key, shared->text[key], error);
        else
            spec.settings.is_unset[key] = sb_setting_table[key].is_shared;
    }
    if (rc == 0)
        rc = pool_inherit(pool, &spec.settings, error);
    if (rc == 0)
        rc = pool_check_revocable(pool, &spec.settings, error);
    const char *differing = NULL;
    for (enum sb_key key = SB_KEY_COUNT; rc == 0 && key-- > 0;)
        if (!sb_settings_agree(&pool->settings, &spec.settings, key))
            differing = sb_setting_table[key].name;
    if (!differing)
        return rc;
    if (!pool->record.definition_revision && pool->settings.origin)
        log_line("pool %s: the configuration file disagrees with the cluster about %s, and the "
                 "cluster's settings apply; `slotbag show %s` prints them",
                 pool->name,
                 pool->settings.number[SB_SET_SLOTS] == spec.settings.number[SB_SET_SLOTS]
                     ? differing
                     : "its slots",
                 pool->name);
    return cluster_change_here(pool, &spec, error);
}

static int follow_state(struct pool *pool, const struct definition *definition, bool has_settings,
                        struct sb_error *error)
{
    struct record record = pool->record;
    record.paused = definition->is_paused;
    if (has_settings) {
        record.definition_revision = definition->revision;
        record.cluster_identity = definition->identity;
    }
    int rc = drains_copy(&record.drains, definition->drains.list, definition->drains.count, error);
    if (rc < 0)
        return rc;
    if (record.paused != pool->record.paused)
        log_line("pool %s: %s", pool->name, record.paused ? "paused" : "resumed");
    rc = pool_save(pool, &record, error);
    if (rc < 0)
        free(record.drains.list);
    return rc;
}

/* The revision is recorded last, so that a daemon which is killed on the way is told again. */
static int follow(struct cluster *cluster, struct sb_error *error)
{
    struct pool *pool = cluster->pool;
    const struct definition *definition = &cluster->unapplied;
    const struct sb_kind_traits *kind = sb_kind_traits(definition->settings.kind);
    if (definition->settings.kind != pool->settings.kind)
        return sb_fail(error, -EEXIST, "the cluster has it as %s%s%s, and this host does not",
                       kind->is_singular ? "a " : "", kind->name,
                       kind->is_listed    ? " with values"
                       : kind->has_values ? " with create"
                                          : "");
    int rc = follow_settings(pool, &definition->settings, error);
    /* Even after a failure, so that the host lends no slot that the cluster has removed. */
    rc = claims_take_settings(&cluster->claims, &definition->settings, error) ?: rc;
    struct sb_error state_error;
    int state_rc = follow_state(pool, definition, rc == 0, &state_error);
    if (pool_is_open(pool))
        capacity_update(&pool->capacity);
    if (rc == 0 && state_rc == 0)
        return 0;
    return sb_fail(error, rc ?: state_rc, "this host cannot take the cluster's settings: %s",
                   rc < 0 ? error->text : state_error.text);
}

static int note_outcome(struct cluster *cluster, int rc, const struct sb_error *error)
{
    if (rc == 0)
        definition_free(&cluster->unapplied);
    else if (strcmp(error->text, cluster->unapplied_why.text) != 0)
        log_line("pool %s: %s", cluster->pool->name, error->text);
    sb_fail(&cluster->unapplied_why, 0, "%s", rc < 0 ? error->text : "");
    return rc;
}

int cluster_follow(struct cluster *cluster, struct cluster_message *message, struct sb_error *error)
{
    definition_free(&cluster->unapplied);
    int rc = definition_read(&cluster->unapplied, message, error);
    cluster->is_destroyed = cluster->unapplied.is_destroyed;
    if (cluster->is_destroyed || pool_is_destroyed(cluster->pool))
        return note_outcome(cluster, 0, error);
    if (rc == 0)
        return note_outcome(cluster, follow(cluster, error), error);
    definition_free(&cluster->unapplied);
    sb_fail(error, rc, "this host cannot read the pool's settings in etcd: %s", error->text);
    return note_outcome(cluster, rc, error);
}

void cluster_follow_again(struct cluster *cluster)
{
    struct sb_error error;
    if (cluster->unapplied.revision && pool_is_open(cluster->pool))
        note_outcome(cluster, follow(cluster, &error), &error);
}
