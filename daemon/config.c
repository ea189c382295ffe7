#include "daemon/config.h"

#include <errno.h>

#include "daemon/access.h"
#include "daemon/config_file.h"
#include "daemon/log.h"

#define FNV_PRIME 16777619u
#define AUTO_CONFIG __attribute__((cleanup(config_free)))

static uint32_t digest(const struct sb_settings *settings)
{
    uint32_t sum = 1;
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        for (const char *at = sb_vocabulary[key].name; settings->text[key] && *at; at++)
            sum = (sum ^ (unsigned char)*at) * FNV_PRIME;
        for (const char *at = settings->text[key]; at && *at; at++)
            sum = (sum ^ (unsigned char)*at) * FNV_PRIME;
    }
    return sum ? sum : 1;
}

static int read_and_resolve(const char *path, struct config *config, struct sb_error *error)
{
    int rc = config_read(path, config, error);
    for (uint32_t i = 0; rc == 0 && i < config->count; i++) {
        struct config_pool *wanted = &config->pools[i];
        wanted->settings.origin = digest(&wanted->settings);
        rc = access_resolve(&wanted->settings, &(struct record){0}, error);
        rc = config_blame(config, wanted, rc, error);
    }
    return rc;
}

int config_check(const char *path, struct sb_error *error)
{
    AUTO_CONFIG struct config config = {0};
    int rc = read_and_resolve(path, &config, error);
    return rc < 0 ? rc : (int)config.count;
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

struct needs {
    uint32_t pools;
    uint64_t bytes;
};

static int check_feasible(const struct config_pool *wanted, bool starting, struct needs *needs,
                          struct sb_error *error)
{
    const struct pool *live = pool_find(wanted->name);
    if (live && is_as_wanted(live, &wanted->settings, starting))
        return 0;
    if (live && (live->busy || !pool_is_open(live)))
        return sb_fail(error, -EBUSY, "the live pool cannot be changed now: %s",
                       live->busy ? "it is being made" : live->trouble.text);
    if (live && pool_check_change(live, &wanted->settings, error) < 0)
        return sb_fail(error, -EEXIST, "%s; destroy it first", error->text);
    if (!live && ++needs->pools > SB_MAX_POOLS)
        return sb_fail(error, -ENOSPC, "a daemon has at most %u pools", SB_MAX_POOLS);
    uint32_t slots = (uint32_t)wanted->settings.number[SB_SET_SLOTS];
    uint32_t had = live ? sb_min(pool_limit(live), slots) : 0;
    needs->bytes += segment_bytes(&wanted->settings, slots - had);
    return segment_check_room(needs->bytes, error);
}

static void log_failure(void *context, int rc, const struct sb_error *error)
{
    (void)context;
    if (rc < 0)
        log_line("%s", error->text);
}

int config_apply(const char *path, bool starting, struct sb_error *error)
{
    AUTO_CONFIG struct config config = {0};
    int rc = read_and_resolve(path, &config, error);
    struct needs needs = {.pools = pools_count()};
    for (uint32_t i = 0; rc == 0 && i < config.count; i++)
        rc = config_blame(&config, &config.pools[i],
                          check_feasible(&config.pools[i], starting, &needs, error), error);
    for (uint32_t i = 0; rc == 0 && i < config.count; i++) {
        struct config_pool *wanted = &config.pools[i];
        struct pool *live = pool_find(wanted->name);
        if (!live)
            pool_create(wanted->name, &wanted->settings, (struct outcome){log_failure, NULL});
        else if (!is_as_wanted(live, &wanted->settings, starting))
            pool_change(live, &wanted->settings, (struct outcome){log_failure, NULL});
    }
    return rc;
}
