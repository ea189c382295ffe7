#include "daemon/pool/cluster_change.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/log.h"
#include "daemon/pool/cluster_follow.h"
#include "daemon/pool/cluster_messages.h"
#include "daemon/pool/destroy.h"

#define MOST_TRIES 8

struct change {
    struct pool *pool;
    struct completion completion;
    struct sb_settings named; /* the shared ones that are set or unset */
    int tries;                /* that are left, if another host's change comes first */
    bool changed_here;
    bool has_new_helper;
    bool by_force;
};

static void finish(void *context, int rc, const struct sb_error *why)
{
    SB_AUTO_FREE struct change *change = context;
    struct sb_error error = {""};
    if (rc < 0)
        sb_fail(&error, rc, "%.300s%s", why->text,
                change->changed_here ? "; only this host's own settings were changed" : "");
    if (rc < 0 && !strstr(why->text, "pool '"))
        sb_fail(&error, rc, "pool '%s': %s", change->pool->name, error.text);
    sb_settings_free(&change->named);
    change->completion.report(change->completion.context, rc == -EAGAIN ? SB_TRY_AGAIN : rc,
                              &error);
}

static struct change *new_change(struct pool *pool, struct completion completion)
{
    cluster_supervise(pool);
    struct change *change = pool->cluster ? malloc(sizeof(*change)) : NULL;
    if (change)
        *change = (struct change){.pool = pool, .completion = completion};
    else
        completion.report(completion.context, -ENOMEM,
                          &(struct sb_error){"the daemon is out of memory"});
    return change;
}

/* A host that is behind would undo what it could not take. */
static void ask_for(struct change *change, const struct definition *definition,
                    void (*on_answer)(void *, int, const struct sb_error *))
{
    struct cluster *cluster = change->pool->cluster;
    if (*cluster->unapplied_why.text)
        finish(change, -EBUSY, &cluster->unapplied_why);
    else
        cluster_ask(cluster, (struct cluster_request){.what = CLUSTER_CHANGE}, definition,
                    (struct completion){on_answer, change});
}

static void try_settings(struct change *change);

static void on_settings_answered(void *context, int rc, const struct sb_error *error)
{
    struct change *change = context;
    if (rc == -EAGAIN && --change->tries)
        try_settings(change);
    else
        finish(change, rc, error);
}

static void try_settings(struct change *change)
{
    SB_AUTO_SETTINGS struct sb_settings wanted = {0};
    memcpy(wanted.is_unset, change->named.is_unset, sizeof(wanted.is_unset));
    struct sb_error error;
    int rc = 0;
    for (enum sb_key key = 0; rc == 0 && key < SB_KEY_COUNT; key++)
        if (change->named.text[key])
            rc = sb_settings_put(&wanted, key, change->named.text[key], &error);
    if (rc == 0)
        rc = pool_inherit(change->pool, &wanted, &error);
    struct definition definition = cluster_definition_of(change->pool);
    definition.settings = wanted;
    if (rc < 0)
        finish(change, rc, &error);
    else
        ask_for(change, &definition, on_settings_answered);
}

/* Takes the spec's environments. */
static int change_own(struct change *change, struct pool_spec *spec, struct sb_error *error)
{
    struct pool *pool = change->pool;
    __attribute__((cleanup(pool_spec_free))) struct pool_spec own = {.environments =
                                                                         spec->environments};
    spec->environments = (struct environments){0};
    int rc = 0;
    for (enum sb_key key = 0; rc == 0 && key < SB_KEY_COUNT; key++) {
        bool is_shared = sb_setting_table[key].is_shared;
        const char *text = (is_shared ? &pool->settings : &spec->settings)->text[key];
        bool differs = !is_shared && !sb_settings_agree(&pool->settings, &spec->settings, key);
        change->changed_here |= differs;
        change->has_new_helper |= differs && (sb_is_cluster_setting(key) || key == SB_SET_USER);
        rc = text ? sb_settings_put(&own.settings, key, text, error) : 0;
    }
    if (rc == 0)
        rc = sb_settings_finish(&own.settings, error);
    own.settings.number[SB_SET_USER] = spec->settings.number[SB_SET_USER];
    own.settings.number[SB_SET_GROUP] = spec->settings.number[SB_SET_GROUP];
    own.settings.origin = spec->settings.origin;
    if (rc == 0)
        rc = cluster_change_here(pool, &own, error);
    change->changed_here &= rc == 0;
    if (rc == 0 && change->has_new_helper) {
        cluster_stop_helper(pool->cluster, "this host joins its cluster with new settings", 0);
        cluster_supervise(pool);
    }
    return rc;
}

static void change_shared(void *context, int rc, const struct sb_error *error)
{
    struct change *change = context;
    change->tries = MOST_TRIES;
    if (rc == 0 && sb_settings_any(&change->named))
        try_settings(change);
    else
        finish(change, rc, error);
}

void cluster_change_settings(struct pool *pool, struct pool_spec *spec,
                             const bool is_named[SB_KEY_COUNT], bool is_starting,
                             struct completion completion)
{
    struct change *change = new_change(pool, completion);
    if (!change)
        return;
    struct sb_error error;
    int rc = 0;
    bool names_own = spec->settings.origin != pool->settings.origin;
    for (enum sb_key key = 0; rc == 0 && key < SB_KEY_COUNT; key++) {
        names_own |= is_named[key] && !sb_setting_table[key].is_shared;
        if (!is_named[key] || !sb_setting_table[key].is_shared)
            continue;
        change->named.is_unset[key] = !spec->settings.text[key];
        if (spec->settings.text[key])
            rc = sb_settings_put(&change->named, key, spec->settings.text[key], &error);
    }
    if (rc == 0 && names_own)
        rc = change_own(change, spec, &error);
    struct completion next = {change_shared, change};
    if (rc == 0 && is_starting && sb_settings_any(&change->named)) {
        log_line("pool %s: the changes in the configuration file go to the cluster once this host "
                 "has joined it",
                 pool->name);
        pool->cluster->when_joined = next;
    } else if (rc == 0 && !is_starting && change->has_new_helper) {
        cluster_await_join(pool, (struct cluster_joiner){.completion = next});
    } else {
        change_shared(change, rc, &error);
    }
}

void cluster_change_state(struct pool *pool, bool paused, const struct drains *drains,
                          struct completion completion)
{
    struct change *change = new_change(pool, completion);
    struct definition definition = cluster_definition_of(pool);
    definition.is_paused = paused;
    definition.drains = *drains;
    if (change)
        ask_for(change, &definition, finish);
}

void cluster_find_claims(struct pool *pool, const struct drains *drains,
                         struct completion completion)
{
    struct definition definition = cluster_definition_of(pool);
    definition.drains = *drains;
    cluster_ask(pool->cluster, (struct cluster_request){.what = CLUSTER_FIND_CLAIMS}, &definition,
                completion);
}

static void on_destroy_answered(void *context, int rc, const struct sb_error *why)
{
    struct change *change = context;
    struct pool *pool = change->pool;
    if (rc == 0 && !pool_is_destroyed(pool) && !pool_is_busy(pool)) {
        pool_destroy(pool, change->by_force, change->completion);
        free(change);
        return;
    }
    struct sb_error error;
    sb_fail(&error, rc, "%.240s%s", why->text,
            rc == -EBUSY ? "; --force destroys it anyway"
                         : "; --local destroys it on this host only");
    finish(change, rc, &error);
}

void cluster_destroy(struct pool *pool, bool by_force, struct completion completion)
{
    struct change *change = new_change(pool, completion);
    if (!change)
        return;
    change->by_force = by_force;
    cluster_ask(pool->cluster,
                (struct cluster_request){.what = CLUSTER_DESTROY, .by_force = by_force}, NULL,
                (struct completion){on_destroy_answered, change});
}

void cluster_forget_host(struct pool *pool, const char *host, struct completion completion)
{
    struct cluster_request request = {.what = CLUSTER_FORGET};
    snprintf(request.host, sizeof(request.host), "%s", host);
    struct change *change = new_change(pool, completion);
    if (change)
        cluster_ask(pool->cluster, request, NULL, (struct completion){finish, change});
}
