#include "daemon/api/config.h"

#include <errno.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/access.h"
#include "daemon/api/compare.h"
#include "daemon/os/log.h"
#include "daemon/os/task.h"
#include "daemon/pool/destroy.h"
#include "daemon/pool/supervise.h"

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

static bool is_as_wanted(const struct pool *pool, const struct sb_settings *wanted, bool starting)
{
    if (pool->settings.origin != wanted->origin || starting)
        return pool->settings.origin == wanted->origin;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (!sb_settings_agree(&pool->settings, wanted, (enum sb_key)key))
            return false;
    return true;
}

/* After a reboot a pool that came from a file has nothing to lose, but the tokens that it made. */
static bool is_replaceable(const struct pool *pool, bool starting)
{
    return starting && pool->rebooted && pool->settings.origin && !pool_is_destroyed(pool);
}

struct needs {
    uint32_t pools;
    uint64_t bytes;
};

static int check_feasible(const struct config_pool *wanted, bool starting, struct needs *needs,
                          struct sb_error *error)
{
    const struct pool *live = pool_find(wanted->name);
    if (live && (pool_is_destroyed(live) || is_replaceable(live, starting) ||
                 is_as_wanted(live, &wanted->settings, starting)))
        return 0;
    if (live && live->state != POOL_OPEN)
        return sb_fail(error, -EBUSY, "the live pool cannot be changed now: %s",
                       pool_is_busy(live) ? "it is being made" : live->trouble.text);
    if (live && compare_for_change(live, &wanted->settings, error) < 0)
        return sb_fail(error, -EEXIST, "%s; destroy it first", error->text);
    if (!live && sb_settings_check_new(&wanted->settings, error) < 0)
        return -EINVAL;
    if (!live && ++needs->pools > SB_MAX_POOLS)
        return sb_fail(error, -ENOSPC, "a daemon has at most %u pools", SB_MAX_POOLS);
    uint32_t slots = (uint32_t)wanted->settings.number[SB_SET_SLOTS];
    uint32_t had = live ? sb_min(pool_limit(live), slots) : 0;
    needs->bytes += segment_bytes(&wanted->settings, slots - had);
    return segment_check_room(needs->bytes, error);
}

static const struct completion logged = {pool_log_failure, NULL};

struct replacement {
    char name[SB_NAME_SIZE];
    struct pool_spec spec;
};

static void create_replacement(void *context, int rc, const struct sb_error *error)
{
    SB_AUTO_FREE struct replacement *replacement = context;
    const struct pool *old = pool_find(replacement->name);
    if (old)
        log_line("pool %s: %s; reload the configuration when it has gone", old->name,
                 old->trouble.text);
    else if (rc != SB_TRY_AGAIN) /* the daemon is stopping */
        pool_create(replacement->name, &replacement->spec, logged);
    (void)error;
    pool_spec_free(&replacement->spec);
}

static void replace(struct pool *pool, struct pool_spec *spec)
{
    struct replacement *replacement =
        pool->destroy.completion.report ? NULL : malloc(sizeof(*replacement));
    if (!replacement) {
        log_line("pool %s: it cannot be replaced now; reload the configuration later", pool->name);
        return;
    }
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

static void apply_section(struct config_pool *wanted, bool starting)
{
    struct pool *live = pool_find(wanted->name);
    if (live && !pool_is_destroyed(live) && is_as_wanted(live, &wanted->settings, starting)) {
        if (!starting || store.run_dir.kind == SB_SYSTEM_RUN_DIR)
            renew_environments(live, &wanted->settings);
        return;
    }
    struct pool_spec spec = {.settings = wanted->settings};
    wanted->settings = (struct sb_settings){0};
    struct sb_error error;
    if (environments_set(&spec.environments, &spec.settings, &store.environment, &error) < 0 ||
        environments_lend_password(&spec.settings, &store.environment, &error) < 0)
        log_line("pool %s: %s", wanted->name, error.text);
    else if (!live)
        pool_create(wanted->name, &spec, logged);
    else if (pool_is_destroyed(live) || (is_replaceable(live, starting) &&
                                         compare_for_change(live, &spec.settings, &error) < 0))
        replace(live, &spec);
    else
        pool_change(live, &spec, logged);
    pool_spec_free(&spec);
}

static bool is_named_in(const struct config *config, const char *name)
{
    for (uint32_t i = 0; i < config->count; i++)
        if (!strcmp(config->pools[i].name, name))
            return true;
    return false;
}

void config_warn(const struct config *config)
{
    for (uint32_t i = 0; config->is_public && i < config->count; i++) {
        char *const *text = config->pools[i].settings.text;
        if (text[SB_SET_PASSWORD] || text[SB_SET_TLS_KEY_PASSWORD])
            log_line("pool %s: every user can read its password in %s; run chmod o-r on that file",
                     config->pools[i].name, config->path);
    }
}

int config_apply(struct config *config, bool starting, struct sb_error *error)
{
    int rc = 0;
    struct needs needs = {.pools = pool_count};
    for (uint32_t i = 0; rc == 0 && i < config->count; i++)
        rc = config_blame(config, &config->pools[i],
                          check_feasible(&config->pools[i], starting, &needs, error), error);
    if (rc < 0)
        return rc;
    for (struct pool *pool = TAILQ_FIRST(&pools), *next = NULL; pool; pool = next) {
        next = TAILQ_NEXT(pool, link);
        if (is_replaceable(pool, starting) && !is_named_in(config, pool->name))
            pool_destroy(pool, false, logged);
    }
    config_warn(config);
    for (uint32_t i = 0; i < config->count; i++)
        apply_section(&config->pools[i], starting);
    return 0;
}

struct reload {
    struct blocking_task task;
    const char *path;
    struct config config;
    int rc;
    struct sb_error error;
};

static struct reload *latest; /* an earlier one must not be applied after it */

static void load(struct blocking_task *task)
{
    struct reload *reload = CONTAINER_OF(task, struct reload, task);
    reload->rc = config_load(reload->path, &reload->config, &reload->error);
}

static void on_loaded(struct blocking_task *task, bool timed_out)
{
    struct reload *reload = CONTAINER_OF(task, struct reload, task);
    latest = NULL;
    if (timed_out)
        log_line("reading %s, or looking up its users, took too long; nothing was changed",
                 reload->path);
    else if (reload->rc < 0 || config_apply(&reload->config, false, &reload->error) < 0)
        log_line("%s; nothing was changed", reload->error.text);
    else
        log_line("reloaded %s", reload->path);
}

static void free_reload(struct blocking_task *task)
{
    SB_AUTO_FREE struct reload *reload = CONTAINER_OF(task, struct reload, task);
    config_free(&reload->config);
}

void config_reload(const char *path)
{
    if (latest)
        blocking_task_cancel(&latest->task);
    latest = malloc(sizeof(*latest));
    if (latest)
        *latest = (struct reload){
            .task = {.work = load, .on_done = on_loaded, .release = free_reload}, .path = path};
    if (latest && blocking_task_start(&latest->task, LOOK_UP_NS))
        return;
    free(latest);
    latest = NULL;
    log_line("cannot start reading %s; nothing was changed", path);
}
