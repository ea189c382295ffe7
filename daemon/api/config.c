#include "daemon/api/config.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/access.h"
#include "daemon/api/compare.h"
#include "daemon/os/log.h"
#include "daemon/os/task.h"
#include "daemon/pool/cluster_change.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/supervise.h"

char *config_path;
struct sb_error config_refusal;

/* Records keep the digest, so the same section must give the same sum in every release. */
static uint32_t digest(char *const text[SB_KEY_COUNT])
{
    uint32_t sum = 1;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (text[key])
            sum = sb_hash(sb_hash(sum, sb_setting_table[key].name), text[key]);
    return sum ? sum : 1;
}

int config_load(const char *path, struct config *config, struct sb_error *error)
{
    int rc = config_read(path, config, error);
    for (uint32_t i = 0; rc == 0 && i < config->count; i++) {
        struct config_pool *wanted = &config->pools[i];
        wanted->settings.origin = digest(wanted->as_typed);
        rc = access_look_up(&wanted->settings, error);
        if (rc == 0 && wanted->settings.number[SB_SET_CHECK_LOGIN])
            rc = sb_fail(error, -EINVAL, "check_login: applies only to a client's create");
        if (rc == 0 && wanted->settings.number[SB_SET_TEMPORARY])
            rc = sb_fail(error, -EINVAL,
                         "temporary: a pool in this file is there all the time; let the program "
                         "that uses a temporary pool create it");
        if (rc == 0)
            rc = pool_assign_owner(&wanted->settings, &(struct record){0}, error);
        rc = config_blame(config, wanted, rc, error);
    }
    return rc;
}

/* Never 0. */
static uint64_t shared_digest(const struct sb_settings *settings)
{
    char *shared[SB_KEY_COUNT];
    for (int key = 0; key < SB_KEY_COUNT; key++)
        shared[key] = sb_setting_table[key].is_shared ? settings->text[key] : NULL;
    return digest(shared);
}

/* A file that has not changed them must not undo what `set` did on another host. */
static bool changes_cluster(const struct pool *pool, const struct sb_settings *wanted)
{
    return wanted->text[SB_SET_CLUSTER] && pool->record.shared_origin != shared_digest(wanted);
}

static void warn_if_stale(const struct pool *pool, const struct sb_settings *wanted)
{
    for (enum sb_key key = 0; key < SB_KEY_COUNT && pool->settings.text[SB_SET_CLUSTER]; key++)
        if (sb_setting_table[key].is_shared && !sb_settings_agree(&pool->settings, wanted, key))
            log_line("pool %s: the configuration file disagrees with the cluster about %s, and the "
                     "cluster's setting applies",
                     pool->name, sb_setting_table[key].name);
}

static bool is_as_wanted(const struct pool *pool, const struct sb_settings *wanted, bool starting)
{
    if (changes_cluster(pool, wanted))
        return false;
    if (pool->settings.origin != wanted->origin || starting)
        return pool->settings.origin == wanted->origin;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (!sb_settings_agree(&pool->settings, wanted, (enum sb_key)key) &&
            !(wanted->text[SB_SET_CLUSTER] && sb_setting_table[key].is_shared))
            return false;
    return true;
}

bool config_is_as_wanted(const struct pool *pool, const struct sb_settings *wanted)
{
    return is_as_wanted(pool, wanted, false);
}

/* After a reboot a pool that came from a file has nothing to lose, but the tokens that it made. */
static bool is_replaceable(const struct pool *pool, bool starting)
{
    return starting && pool->rebooted && pool->settings.origin && !pool_is_destroyed(pool);
}

int config_check_section(const char *name, const struct sb_settings *wanted, bool starting,
                         struct config_needs *needs, struct sb_error *error)
{
    const struct pool *live = pool_find(name);
    if (live && (pool_is_destroyed(live) || is_replaceable(live, starting) ||
                 is_as_wanted(live, wanted, starting)))
        return 0;
    if (live && live->state != POOL_OPEN)
        return sb_fail(error, -EBUSY, "the live pool cannot be changed now: %s",
                       pool_is_busy(live) ? "it is being made" : live->trouble.text);
    if (live && compare_for_change(live, wanted, error) < 0)
        return sb_fail(error, -EEXIST, "%s. Stop the pool's programs, and destroy it first",
                       error->text);
    if (!live && sb_settings_check_new(wanted, error) < 0)
        return -EINVAL;
    if (!live && pool_count + ++needs->pools > SB_MAX_POOLS)
        return sb_fail(error, -ENOSPC, "a daemon has at most %u pools", SB_MAX_POOLS);
    uint32_t slots = (uint32_t)wanted->number[SB_SET_SLOTS];
    uint32_t had = live ? sb_min(pool_limit(live), slots) : 0;
    needs->bytes += segment_bytes(wanted, slots - had);
    return segment_check_room(needs->bytes, error);
}

/* The work on the pools that applying a file has started. */
struct outcome {
    uint32_t pending;
    int rc;                /* of the first failure */
    struct sb_error error; /* or, while there is none, a remark */
    struct completion completion;
};

static void report(struct completion completion, int rc, const struct sb_error *error)
{
    if (completion.report)
        completion.report(completion.context, rc, error);
}

static void on_part_done(void *context, int rc, const struct sb_error *error)
{
    struct outcome *outcome = context;
    pool_log_failure(NULL, rc, error);
    if (rc < 0 && outcome->rc == 0)
        outcome->rc =
            sb_fail(&outcome->error, rc, "%s; the rest of the file was applied", error->text);
    if (--outcome->pending)
        return;
    report(outcome->completion, outcome->rc, &outcome->error);
    free(outcome);
}

static struct completion new_part(struct outcome *outcome)
{
    outcome->pending++;
    return (struct completion){on_part_done, outcome};
}

static void fail_part(struct completion part, const char *name, const char *cause,
                      const char *advice)
{
    struct sb_error error;
    report(part, sb_fail(&error, -EBUSY, "pool %s: %s%s", name, cause, advice), &error);
}

struct replacement {
    char name[SB_NAME_SIZE];
    struct pool_spec spec;
    struct completion part;
};

static void create_replacement(void *context, int rc, const struct sb_error *error)
{
    SB_AUTO_FREE struct replacement *replacement = context;
    const struct pool *old = pool_find(replacement->name);
    if (old)
        fail_part(replacement->part, old->name, old->trouble.text,
                  "; reload the configuration when it has gone");
    else if (rc == SB_TRY_AGAIN) /* the daemon is stopping */
        report(replacement->part, rc, error);
    else
        pool_create(replacement->name, &replacement->spec, replacement->part);
    pool_spec_free(&replacement->spec);
}

static void replace(struct pool *pool, struct pool_spec *spec, struct completion part)
{
    struct replacement *replacement =
        pool->destroy.completion.report ? NULL : malloc(sizeof(*replacement));
    if (!replacement) {
        fail_part(part, pool->name, "it cannot be replaced now",
                  "; reload the configuration later");
        return;
    }
    replacement->part = part;
    memcpy(replacement->name, pool->name, SB_NAME_SIZE);
    replacement->spec = *spec;
    *spec = (struct pool_spec){0};
    struct completion completion = {create_replacement, replacement};
    if (pool->state == POOL_DESTROYING)
        pool->destroy.completion = completion;
    else
        pool_destroy(pool, pool->record.destroying == DESTROYING_BY_FORCE, completion);
}

/* This lets a change to a service's environment reach the commands that are still the file's. */
static void renew_environments(struct pool *pool, const struct sb_settings *wanted)
{
    struct sb_settings unchanged = {0}; /* owns nothing */
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (sb_settings_agree(&pool->settings, wanted, (enum sb_key)key))
            unchanged.text[key] = wanted->text[key];
    struct sb_error error;
    if (sb_settings_have_commands(&unchanged) &&
        (environments_set(&pool->environments, &unchanged, &store.environment, &error) < 0 ||
         pool_save(pool, &pool->record, &error) < 0))
        log_line("pool %s: %s", pool->name, error.text);
}

struct shared_change {
    char name[SB_NAME_SIZE];
    uint64_t digest;
    struct completion part;
};

/* Until then each reload tries again. */
static void on_cluster_changed(void *context, int rc, const struct sb_error *error)
{
    SB_AUTO_FREE struct shared_change *change = context;
    struct pool *pool = rc == 0 ? pool_find(change->name) : NULL;
    struct sb_error unsaved;
    if (pool) {
        pool->record.shared_origin = change->digest;
        pool_log_failure(NULL, pool_save(pool, &pool->record, &unsaved), &unsaved);
    }
    report(change->part, rc, error);
}

/* A pool that a client made has no earlier file to compare with, so this one counts as stale. */
static void change_in_cluster(struct pool *pool, struct pool_spec *spec, bool starting,
                              struct completion part)
{
    struct shared_change *change = malloc(sizeof(*change));
    if (!change) {
        fail_part(part, pool->name, "the daemon is out of memory", "");
        return;
    }
    *change = (struct shared_change){.digest = spec->shared_origin, .part = part};
    memcpy(change->name, pool->name, SB_NAME_SIZE);
    bool changes_shared = pool->record.shared_origin && changes_cluster(pool, &spec->settings);
    if (!changes_shared)
        warn_if_stale(pool, &spec->settings);
    bool is_named[SB_KEY_COUNT];
    for (int key = 0; key < SB_KEY_COUNT; key++)
        is_named[key] = changes_shared || !sb_setting_table[key].is_shared;
    cluster_change_settings(pool, spec, is_named, starting,
                            (struct completion){on_cluster_changed, change});
}

static void apply_section(struct config_pool *wanted, bool starting, struct outcome *outcome)
{
    struct pool *live = pool_find(wanted->name);
    if (live && !pool_is_destroyed(live) && is_as_wanted(live, &wanted->settings, starting)) {
        if (!starting || store.run_dir.kind == SB_SYSTEM_RUN_DIR)
            renew_environments(live, &wanted->settings);
        warn_if_stale(live, &wanted->settings);
        return;
    }
    struct pool_spec spec = {.settings = wanted->settings};
    spec.shared_origin = spec.settings.text[SB_SET_CLUSTER] ? shared_digest(&spec.settings) : 0;
    wanted->settings = (struct sb_settings){0};
    struct sb_error error;
    if (environments_set(&spec.environments, &spec.settings, &store.environment, &error) < 0 ||
        environments_lend_password(&spec.settings, &store.environment, &error) < 0)
        fail_part(new_part(outcome), wanted->name, error.text, "");
    else if (!live)
        pool_create(wanted->name, &spec, new_part(outcome));
    else if (pool_is_destroyed(live) || (is_replaceable(live, starting) &&
                                         compare_for_change(live, &spec.settings, &error) < 0))
        replace(live, &spec, new_part(outcome));
    else if (spec.settings.text[SB_SET_CLUSTER])
        change_in_cluster(live, &spec, starting, new_part(outcome));
    else
        pool_change(live, &spec, new_part(outcome));
    pool_spec_free(&spec);
}

static bool is_named_in(const struct config *config, const char *name)
{
    for (uint32_t i = 0; i < config->count; i++)
        if (!strcmp(config->pools[i].name, name))
            return true;
    return false;
}

/* After a section is renamed, two pools lend the same things. */
static struct sb_error describe_left_pools(const struct config *config)
{
    struct sb_error words = {""};
    const struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link)
        if (pool->settings.origin && !pool_is_destroyed(pool) && !is_named_in(config, pool->name))
            sb_fail(&words, 0, "%s %s", words.text, pool->name);
    if (*words.text)
        sb_fail(&words, 0,
                "no longer in the file:%.300s; such a pool goes on lending until `slotbag destroy` "
                "or a reboot",
                words.text);
    return words;
}

void config_warn(const struct config *config)
{
    for (uint32_t i = 0; i < config->count; i++) {
        char *const *text = config->pools[i].settings.text;
        if (text[SB_SET_PASSWORD] && !fnmatch("${*}", text[SB_SET_PASSWORD], 0))
            log_line("pool %s: its password is taken as it is written, since the file cannot use "
                     "variables; password_file reads one from elsewhere",
                     config->pools[i].name);
        if (config->is_public && (text[SB_SET_PASSWORD] || text[SB_SET_TLS_KEY_PASSWORD] ||
                                  text[SB_SET_CLUSTER_PASSWORD]))
            log_line("pool %s: every user can read its password in %s; run chmod o-r on that file",
                     config->pools[i].name, config->path);
    }
}

int config_apply(struct config *config, bool starting, struct completion completion,
                 struct sb_error *error)
{
    int rc = 0;
    struct config_needs needs = {0};
    for (uint32_t i = 0; rc == 0 && i < config->count; i++)
        rc = config_blame(config, &config->pools[i],
                          config_check_section(config->pools[i].name, &config->pools[i].settings,
                                               starting, &needs, error),
                          error);
    if (rc < 0)
        return rc;
    struct outcome *outcome = malloc(sizeof(*outcome));
    if (!outcome)
        return sb_fail(error, -ENOMEM, "the daemon is out of memory");
    *outcome = (struct outcome){.pending = 1, .completion = completion};
    for (struct pool *pool = TAILQ_FIRST(&pools), *next = NULL; pool; pool = next) {
        next = TAILQ_NEXT(pool, link);
        if (is_replaceable(pool, starting) && !is_named_in(config, pool->name))
            pool_destroy(pool, false, new_part(outcome));
    }
    config_refusal = (struct sb_error){""};
    config_warn(config);
    struct sb_error left = describe_left_pools(config);
    if (*left.text)
        log_line("%s", left.text);
    if (outcome->rc == 0)
        outcome->error = left;
    for (uint32_t i = 0; i < config->count; i++)
        apply_section(&config->pools[i], starting, outcome);
    on_part_done(outcome, 0, NULL);
    return 0;
}

struct reload {
    struct blocking_task task;
    struct completion completion;
    struct config config;
    int rc;
    struct sb_error error;
};

static struct reload *latest; /* an earlier one must not be applied after it */

static void load(struct blocking_task *task)
{
    struct reload *reload = CONTAINER_OF(task, struct reload, task);
    reload->rc = config_load(config_path, &reload->config, &reload->error);
}

static void refuse_reload(struct completion completion, struct sb_error *error)
{
    config_refusal = *error;
    sb_fail(error, 0, "%s; nothing was changed", error->text);
    log_line("%s", error->text);
    report(completion, -EINVAL, error);
}

static void on_loaded(struct blocking_task *task, bool timed_out)
{
    struct reload *reload = CONTAINER_OF(task, struct reload, task);
    latest = NULL;
    struct sb_error error;
    int rc = timed_out ? sb_fail(&error, -ETIMEDOUT,
                                 "reading %s, or looking up its users, took too long", config_path)
                       : sb_fail(&error, reload->rc, "%s", reload->error.text);
    if (rc < 0 || config_apply(&reload->config, false, reload->completion, &error) < 0)
        refuse_reload(reload->completion, &error);
    else
        log_line("reloaded %s", config_path);
}

static void free_reload(struct blocking_task *task)
{
    SB_AUTO_FREE struct reload *reload = CONTAINER_OF(task, struct reload, task);
    config_free(&reload->config);
}

bool config_is_reloading(void)
{
    return latest;
}

void config_reload(struct completion completion)
{
    if (latest) {
        report(latest->completion, SB_TRY_AGAIN, &(struct sb_error){"another reload has begun"});
        blocking_task_cancel(&latest->task);
    }
    latest = calloc(1, sizeof(*latest));
    if (latest) {
        latest->task =
            (struct blocking_task){.work = load, .on_done = on_loaded, .release = free_reload};
        latest->completion = completion;
    }
    if (latest && blocking_task_start(&latest->task, LOOK_UP_NS))
        return;
    free(latest);
    latest = NULL;
    struct sb_error error;
    sb_fail(&error, 0, "cannot start reading %s", config_path);
    refuse_reload(completion, &error);
}
