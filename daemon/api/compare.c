#include "daemon/api/compare.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "common/cluster_address.h"
#include "common/quantity.h"
#include "common/values.h"
#include "shm/queue.h"

#define ROOM 260 /* what a message has left beside the pool's name and the advice */

struct differences {
    enum sb_key keys[SB_KEY_COUNT];
    size_t count;
};

static const char *article_of(enum sb_kind kind)
{
    return sb_kind_traits(kind)->is_singular ? "a " : "";
}

/* 0 if a pool with these settings has the same things in its slots, whatever their number. */
static int check_same_kind(const struct pool *pool, const struct sb_settings *settings,
                           struct sb_error *error)
{
    const struct sb_settings *own = &pool->settings;
    if (own->kind != settings->kind && sb_kind_traits(own->kind)->has_values &&
        sb_kind_traits(settings->kind)->has_values)
        return sb_fail(error, -EEXIST, "pool '%s' exists with %s", pool->name,
                       sb_kind_traits(own->kind)->is_made ? "create, not values"
                                                          : "values, not create");
    if (own->kind != settings->kind)
        return sb_fail(error, -EEXIST, "pool '%s' exists as %s%s, not as %s%s", pool->name,
                       article_of(own->kind), sb_kind_name(own->kind), article_of(settings->kind),
                       sb_kind_name(settings->kind));
    if (own->number[SB_SET_SIZE] != settings->number[SB_SET_SIZE])
        return sb_fail(error, -EEXIST, "pool '%s' exists with size=%s, not %s", pool->name,
                       own->text[SB_SET_SIZE], settings->text[SB_SET_SIZE]);
    if (!sb_settings_agree(own, settings, SB_SET_CONNECT))
        return sb_fail(
            error, -EEXIST,
            "pool '%s' exists with connect=%.120s, not %.120s; `slotbag destroy` removes it",
            pool->name, own->text[SB_SET_CONNECT], settings->text[SB_SET_CONNECT]);
    return 0;
}

/* Its endpoints may differ. */
static bool is_same_cluster(const struct sb_settings *own, const struct sb_settings *other)
{
    if (!own->text[SB_SET_CLUSTER] || !other->text[SB_SET_CLUSTER])
        return own->text[SB_SET_CLUSTER] == other->text[SB_SET_CLUSTER];
    struct sb_cluster_address first = {0};
    struct sb_cluster_address second = {0};
    struct sb_error ignored;
    sb_parse_cluster_address(own->text[SB_SET_CLUSTER], &first, &ignored);
    sb_parse_cluster_address(other->text[SB_SET_CLUSTER], &second, &ignored);
    return !strcmp(first.prefix, second.prefix);
}

int compare_for_change(const struct pool *pool, const struct sb_settings *settings,
                       struct sb_error *error)
{
    if (check_same_kind(pool, settings, error) < 0)
        return sb_fail(error, -EINVAL, "%.*s; that cannot change once a pool exists",
                       (int)strcspn(error->text, ";"), error->text);
    const char *own = pool->settings.text[SB_SET_QUEUES];
    if (!sb_values_are_in_same_order(own, settings->text[SB_SET_QUEUES]))
        return sb_fail(error, -EINVAL, "queues: cannot change once a pool exists");
    if (!sb_settings_agree(&pool->settings, settings, SB_SET_TEMPORARY))
        return sb_fail(error, -EINVAL, "temporary: cannot change once a pool exists");
    if (!is_same_cluster(&pool->settings, settings))
        return sb_fail(
            error, -EINVAL,
            "cluster: a pool that exists cannot join a cluster, leave one or change its prefix");
    if (pool_check_revocable(pool, settings, error) < 0)
        return -EBUSY;
    uint32_t capacity = sb_ring_capacity(pool->record.ring_size);
    if (own && settings->number[SB_SET_SLOTS] > capacity)
        return sb_fail(error, -EINVAL, "slots: this pool's queues were made for at most %u",
                       capacity);
    return 0;
}

static bool is_id(const char *text, uint32_t id)
{
    uint64_t number = 0;
    return sb_parse_quantity(text, SB_PLAIN_NUMBER, &number) == 0 && number == id;
}

static bool differs(const struct pool *pool, const struct sb_settings *asked, enum sb_key key)
{
    const char *text = asked->text[key];
    bool is_expected = text || key == SB_SET_TLS_VERIFY || key == SB_SET_TLS_CHECK_HOST;
    return is_expected && sb_setting_table[key].difference != SB_NOT_COMPARED &&
           !sb_settings_agree(&pool->settings, asked, key) &&
           !(key == SB_SET_USER && is_id(text, pool->record.uid)) &&
           !(key == SB_SET_GROUP && is_id(text, pool->record.gid));
}

static bool comes_first(uint64_t limit, uint64_t other)
{
    return limit && (!other || limit < other);
}

static bool is_unsafe(enum sb_key key, uint64_t own, uint64_t asked)
{
    switch (sb_setting_table[key].difference) {
    case SB_WARN:
        return false;
    case SB_REFUSE_IF_LOOSER:
        return own & ~asked;
    case SB_REFUSE_IF_SOONER:
        return comes_first(own, asked);
    case SB_REFUSE_IF_LATER:
        return comes_first(asked, own);
    default:
        return true;
    }
}

static void describe(char *out, size_t size, const struct sb_settings *own,
                     const struct sb_settings *asked, enum sb_key key)
{
    const struct sb_setting *setting = &sb_setting_table[key];
    const char *text = own->text[key] ? own->text[key] : setting->fallback;
    if (key == SB_SET_MODE)
        snprintf(out, size, "mode=%o, not %.100s", (unsigned)own->number[key], asked->text[key]);
    else if (!text)
        snprintf(out, size, "no %s", setting->name);
    else if (setting->is_secret)
        snprintf(out, size, "another %s", setting->name);
    else
        snprintf(out, size, "%s=%.100s, not %.100s", setting->name, text,
                 asked->text[key] ? asked->text[key] : setting->fallback);
}

/* Names every difference. Their values are left out if there is no room for them all. */
static void list(char out[ROOM], const struct differences *found, const struct sb_settings *own,
                 const struct sb_settings *asked)
{
    size_t used = 0;
    for (size_t i = 0; i < found->count && used < ROOM; i++) {
        char one[ROOM];
        describe(one, sizeof(one), own, asked, found->keys[i]);
        used += (size_t)snprintf(out + used, ROOM - used, "%s%s", i ? "; " : "", one);
    }
    if (used < ROOM)
        return;
    used = 0;
    for (size_t i = 0; i < found->count && used < ROOM; i++)
        used += (size_t)snprintf(out + used, ROOM - used, "%s%s", i ? ", " : "another ",
                                 sb_setting_table[found->keys[i]].name);
}

/* It shows no value, since any variable may hold a secret. */
static int check_same_variables(const struct pool *pool, const struct pool_spec *spec,
                                struct sb_error *error)
{
    const char *name = pool_changed_variable(pool, spec);
    if (!name)
        return 0;
    bool pool_has = sb_environment_get(environments_for(&pool->environments, SB_SET_CONNECT), name);
    bool caller_has =
        sb_environment_get(environments_for(&spec->environments, SB_SET_CONNECT), name);
    return sb_fail(error, -EEXIST,
                   "pool '%s' exists with %s%s%s in its environment; give libpq the same "
                   "variables, or use another pool",
                   pool->name,
                   !pool_has    ? "no "
                   : caller_has ? "another "
                                : "",
                   name, pool_has && !caller_has ? " set" : "");
}

int compare_with_existing(const struct pool *pool, const struct pool_spec *spec,
                          struct sb_error *message)
{
    const struct sb_settings *own = &pool->settings;
    const struct sb_settings *asked = &spec->settings;
    int rc = check_same_kind(pool, asked, message);
    if (rc == 0)
        rc = check_same_variables(pool, spec, message);
    if (rc < 0)
        return rc;
    struct differences harmless = {0};
    struct differences unsafe = {0};
    for (enum sb_key key = 0; key < SB_KEY_COUNT; key++) {
        struct differences *found =
            is_unsafe(key, own->number[key], asked->number[key]) ? &unsafe : &harmless;
        if (differs(pool, asked, key))
            found->keys[found->count++] = key;
    }
    if (!unsafe.count && !harmless.count)
        return 0;
    char words[ROOM];
    list(words, unsafe.count ? &unsafe : &harmless, own, asked);
    const char *advice =
        !unsafe.count ? "the pool keeps its settings, which `slotbag set` can change"
        : differs(pool, asked, SB_SET_QUEUES) || differs(pool, asked, SB_SET_TEMPORARY) ||
                (asked->text[SB_SET_CLUSTER] && !is_same_cluster(own, asked))
            ? "give the same settings, or destroy the pool first"
            : "give the same settings, or change the pool with `slotbag set`";
    return sb_fail(message, unsafe.count ? -EEXIST : 0, "pool '%s' exists with %s; %s", pool->name,
                   words, advice);
}

int compare_with_cluster(const struct pool *pool, const struct sb_settings *asked,
                         struct sb_error *message)
{
    *message = (struct sb_error){""};
    enum sb_key key = asked->text[SB_SET_VALUES] ? SB_SET_VALUES : SB_SET_SLOTS;
    if (sb_settings_agree(&pool->settings, asked, key)) {
        struct pool_spec spec = {.settings = *asked}; /* owns nothing */
        return compare_with_existing(pool, &spec, message);
    }
    char words[ROOM];
    describe(words, sizeof(words), &pool->settings, asked, key);
    return sb_fail(message, -EEXIST,
                   "pool '%s' exists in its cluster with %s; give the same settings, or change the "
                   "pool with `slotbag set` on a host that has it",
                   pool->name, words);
}
