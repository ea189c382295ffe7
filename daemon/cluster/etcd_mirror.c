#include "daemon/cluster/etcd_mirror.h"

#include <string.h>

#include "common/cleanup.h"
#include "daemon/cluster/etcd_json.h"
#include "daemon/cluster/memory.h"

#define KEYS_PER_PAGE 1000

/* Of the first key whose name is not less. */
static size_t position_of(const struct etcd_keys *keys, const char *name)
{
    size_t low = 0;
    for (size_t high = keys->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (strcmp(keys->list[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void free_key(struct etcd_key *key)
{
    free(key->name);
    free(key->value);
}

static void free_keys(struct etcd_keys *keys)
{
    for (size_t i = 0; i < keys->count; i++)
        free_key(&keys->list[i]);
    free(keys->list);
    *keys = (struct etcd_keys){0};
}

static void apply(struct etcd_keys *keys, const char *prefix, const json_t *pair, bool is_deleted)
{
    SB_AUTO_FREE char *whole = etcd_bytes(pair, "key", NULL);
    const char *name = whole + strnlen(whole, strlen(prefix));
    size_t at = position_of(keys, name);
    if (at < keys->count && !strcmp(keys->list[at].name, name)) {
        free_key(&keys->list[at]);
        memmove(&keys->list[at], &keys->list[at + 1], (--keys->count - at) * sizeof(*keys->list));
    }
    if (is_deleted)
        return;
    *INSERT(keys->list, keys->count, at) =
        (struct etcd_key){.name = allocated(strdup(name)),
                          .value = etcd_bytes(pair, "value", NULL),
                          .created = etcd_number(pair, "create_revision"),
                          .modified = etcd_number(pair, "mod_revision"),
                          .lease = etcd_number(pair, "lease")};
}

static bool has_failed(struct etcd_mirror *mirror, const struct etcd_answer *answer)
{
    if (answer->outcome == ETCD_DONE)
        return false;
    mirror->call = NULL;
    mirror->is_current = false;
    mirror->outcome = answer->outcome;
    mirror->error = answer->error;
    mirror->on_change(mirror);
    return true;
}

/* The header's revision is the store's, which a watch that is catching up has not reached. */
static void on_events(void *context, const struct etcd_answer *answer)
{
    struct etcd_mirror *mirror = context;
    if (has_failed(mirror, answer))
        return;
    size_t index = 0;
    const json_t *event = NULL;
    json_array_foreach (json_object_get(answer->body, "events"), index, event) {
        const char *type = json_string_value(json_object_get(event, "type")); /* absent for a put */
        const json_t *pair = json_object_get(event, "kv");
        apply(&mirror->keys, mirror->prefix, pair, type && !strcmp(type, "DELETE"));
        mirror->revision = etcd_number(pair, "mod_revision");
    }
    mirror->is_current = true;
    mirror->outcome = ETCD_DONE;
    mirror->error = (struct sb_error){""};
    mirror->on_change(mirror);
}

static etcd_callback on_page;

static void list_from(struct etcd_mirror *mirror, json_t *first_key)
{
    json_t *body =
        json_pack("{sososiso}", "key", first_key, "range_end", etcd_prefix_end(mirror->prefix),
                  "limit", KEYS_PER_PAGE, "revision", etcd_from_number(mirror->listed_revision));
    mirror->call = etcd_call(mirror->etcd, "/v3/kv/range", body, on_page, mirror);
}

static void on_page(void *context, const struct etcd_answer *answer)
{
    struct etcd_mirror *mirror = context;
    if (has_failed(mirror, answer))
        return;
    mirror->listed_revision = mirror->listed_revision ?: answer->revision;
    size_t index = 0;
    const json_t *pair = NULL;
    const json_t *pairs = json_object_get(answer->body, "kvs");
    json_array_foreach (pairs, index, pair)
        apply(&mirror->listed, mirror->prefix, pair, false);
    if (json_is_true(json_object_get(answer->body, "more"))) {
        size_t size = 0;
        SB_AUTO_FREE char *last = etcd_bytes(json_array_get(pairs, index - 1), "key", &size);
        list_from(mirror, etcd_from_bytes(last, size + 1)); /* its NUL makes it the next key */
        return;
    }
    free_keys(&mirror->keys);
    mirror->keys = mirror->listed;
    mirror->listed = (struct etcd_keys){0};
    mirror->revision = mirror->listed_revision;
    mirror->cluster_id = etcd_number(json_object_get(answer->body, "header"), "cluster_id");
    mirror->listings++;
    json_t *body = json_pack("{s{sososo}}", "create_request", "key", etcd_from_text(mirror->prefix),
                             "range_end", etcd_prefix_end(mirror->prefix), "start_revision",
                             etcd_from_number(mirror->revision + 1));
    mirror->call = etcd_stream(mirror->etcd, "/v3/watch", body, on_events, mirror);
    mirror->on_change(mirror);
}

static void stop(struct etcd_mirror *mirror)
{
    if (mirror->call)
        etcd_cancel(mirror->call);
    mirror->call = NULL;
    mirror->is_current = false;
    mirror->listed_revision = 0;
    free_keys(&mirror->listed);
}

void etcd_mirror_start(struct etcd_mirror *mirror)
{
    stop(mirror);
    list_from(mirror, etcd_from_text(mirror->prefix));
}

void etcd_mirror_free(struct etcd_mirror *mirror)
{
    stop(mirror);
    free_keys(&mirror->keys);
}

const struct etcd_key *etcd_mirror_find(const struct etcd_mirror *mirror, const char *name)
{
    const struct etcd_keys *keys = &mirror->keys;
    size_t at = position_of(keys, name);
    return at < keys->count && !strcmp(keys->list[at].name, name) ? &keys->list[at] : NULL;
}

struct etcd_keys etcd_mirror_under(const struct etcd_mirror *mirror, const char *start)
{
    const struct etcd_keys *keys = &mirror->keys;
    size_t first = position_of(keys, start);
    size_t end = first;
    while (end < keys->count && !strncmp(keys->list[end].name, start, strlen(start)))
        end++;
    return (struct etcd_keys){end > first ? &keys->list[first] : NULL, end - first};
}
