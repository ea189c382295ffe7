#include "daemon/api/drain_requests.h"

#include <stdio.h>
#include <string.h>
#include <time.h>

#include "common/cleanup.h"
#include "common/list.h"
#include "common/text.h"
#include "common/values.h"
#include "daemon/os/log.h"
#include "daemon/os/user_names.h"
#include "daemon/pool/cluster_change.h"
#include "daemon/pool/reclaim.h"

#define HOLDERS_NAMED 3

static bool has_value(const struct pool *pool, const char *value)
{
    if (drains_find(&pool->record.drains, value))
        return true;
    bool is_listed = sb_kind_traits(pool->settings.kind)->is_listed;
    if (is_listed && sb_values_have(pool->settings.text[SB_SET_VALUES], value))
        return true;
    char own[SB_VALUE_SIZE];
    for (uint32_t index = 0; index < capacity_size(&pool->capacity); index++) {
        /* One that has been withdrawn counts while it is held, so that it can be waited for. */
        bool counts = (!is_listed && index < pool_limit(pool)) ||
                      sb_read_word(&pool->segment.bag, index).is_out;
        if (counts && capacity_value_at(&pool->capacity, index, own) && !strcmp(own, value))
            return true;
    }
    return false;
}

static int refuse_value(const struct pool *pool, const char *value, struct sb_error *error)
{
    const struct sb_kind_traits *kind = sb_kind_traits(pool->settings.kind);
    if (kind->is_listed)
        return sb_fail(error, -EINVAL, "pool '%s' has no value '%.64s'; its values are %.200s",
                       pool->name, value, pool->settings.text[SB_SET_VALUES]);
    if (kind->has_values)
        return sb_fail(error, -EINVAL, "pool '%s' has no token '%.255s' now", pool->name, value);
    return sb_fail(error, -EINVAL,
                   "pool '%s' has no slot '%.64s'; its slots are numbered from 0 to %u", pool->name,
                   value, pool_limit(pool) - 1);
}

static int name_value(const struct pool *pool, const char *value, struct drains *named,
                      struct sb_error *error)
{
    if (!has_value(pool, value))
        return refuse_value(pool, value, error);
    struct drain drain = {0};
    snprintf(drain.value, sizeof(drain.value), "%s", value);
    return drains_put(named, &drain, error);
}

/* The text is one of the pool's values, or else a list of them. */
static int read_values(const struct pool *pool, const char *text, struct drains *named,
                       struct sb_error *error)
{
    SB_AUTO_FREE char *list = NULL;
    if (!*text || has_value(pool, text) ||
        sb_list_rewrite(text, SB_LIST_OF_VALUES, &list, error) < 0)
        return name_value(pool, text, named, error);
    struct sb_values values = {.rest = list};
    int rc = 0;
    while (rc == 0 && (rc = sb_values_next(&values, error)) == 1)
        rc = name_value(pool, values.value, named, error);
    return rc;
}

/* Of a buffer that was sent to several queues, it gives one of the readers. */
static const struct member *holder_of(struct pool *pool, uint32_t index)
{
    const struct sb_bag *bag = pool_bag(pool);
    struct sb_word word = sb_read_word(bag, index);
    uint32_t first = sb_reference_first(bag) + index * bag->references.per_buffer;
    uint32_t end = sb_min(first + bag->references.per_buffer, sb_reference_end(bag));
    for (uint32_t reference = first; !word.has_holder && reference < end; reference++)
        word = sb_read_word(bag, reference);
    return word.has_holder ? member_at(&pool->members, word.owner) : NULL;
}

static void report_holders(struct request *request, const struct drains *named)
{
    struct pool *pool = request->pool;
    struct sb_error *words = &request->reply.message;
    reclaim_pending(pool);
    for (uint32_t index = 0; index < capacity_size(&pool->capacity); index++) {
        struct sb_word word = sb_read_word(pool_bag(pool), index);
        char value[SB_VALUE_SIZE];
        if (!word.is_out || !capacity_value_at(&pool->capacity, index, value) ||
            !drains_find(named, value) || request->reply.still_held++ >= HOLDERS_NAMED)
            continue;
        const struct member *holder = holder_of(pool, index);
        sb_fail(words, 0, "%s%s%.40s is still held by %s", words->text,
                *words->text ? "; " : "drained, but ", value,
                holder ? member_name(holder).text : "a message");
        if (holder)
            sb_fail(words, 0, "%s of user %s", words->text, user_text(holder->entry.uid).text);
    }
    if (request->reply.still_held > HOLDERS_NAMED)
        sb_fail(words, 0, "%s; and %u more", words->text,
                request->reply.still_held - HOLDERS_NAMED);
}

/* A drain that is repeated keeps its time, and its reason unless it brings one. */
static int add_drain(struct drains *drains, struct drain drain, const char *reason, uid_t uid,
                     struct sb_error *error)
{
    const struct drain *earlier = drains_find(drains, drain.value);
    if (earlier && !*reason)
        return 0;
    drain.uid = uid;
    drain.at = earlier ? earlier->at : time(NULL);
    snprintf(drain.reason, sizeof(drain.reason), "%s", reason);
    return drains_put(drains, &drain, error);
}

/* While the change is being made. */
struct change {
    struct request *request;
    struct drains named;
    bool is_drain;
    struct sb_error log; /* the line for it, or "" */
};

static void on_claims_found(void *context, int rc, const struct sb_error *why)
{
    struct request *request = context;
    request->reply.still_held = rc < 0;
    if (rc < 0)
        sb_fail(&request->reply.message, 0, "drained, but %s%s",
                rc == -EBUSY ? "" : "another host may still have it: ", why->text);
    request_finish(request, rc == SB_TRY_AGAIN ? rc : 0);
}

/* A host gives a drained slot up as soon as nobody holds it. */
static void report_other_hosts(struct request *request, struct drains *named)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < named->count; i++)
        if (drains_find(&request->pool->record.drains, named->list[i].value))
            named->list[count++] = named->list[i];
    named->count = count;
    cluster_find_claims(request->pool, named, (struct completion){on_claims_found, request});
}

static void finish(void *context, int rc, const struct sb_error *error)
{
    SB_AUTO_FREE struct change *change = context;
    struct request *request = change->request;
    if (rc < 0)
        request->reply.message = *error;
    if (rc == 0 && *change->log.text)
        log_line("pool %s: %s", request->pool->name, change->log.text);
    bool reports = rc == 0 && change->is_drain && pool_is_open(request->pool);
    if (reports)
        report_holders(request, &change->named);
    if (reports && request->pool->cluster && !request->reply.still_held)
        report_other_hosts(request, &change->named);
    else
        request_finish(request, rc);
    free(change->named.list);
}

/* `reason` is NULL to undrain. Gives ANSWERED if the cluster has been asked. */
static int change_drains(struct change *change, const char *reason, struct sb_error *error)
{
    struct request *request = change->request;
    const struct drains *named = &change->named;
    struct pool *pool = request->pool;
    sb_fail(&change->log, 0, "user %s %s %.100s%s%s", user_text(request->peer.uid).text,
            reason ? "drained" : "undrained", request_argument(request, 0),
            reason && *reason ? ": " : "", reason ? reason : "");
    struct record record = pool->record;
    int rc = drains_copy(&record.drains, pool->record.drains.list, record.drains.count, error);
    for (uint32_t i = 0; rc == 0 && i < named->count; i++) {
        if (reason)
            rc = add_drain(&record.drains, named->list[i], reason, request->peer.uid, error);
        else
            drains_remove(&record.drains, named->list[i].value);
    }
    if (rc == 0 && pool->settings.text[SB_SET_CLUSTER]) {
        cluster_change_state(pool, record.paused, &record.drains,
                             (struct completion){finish, change});
        rc = ANSWERED;
    }
    if (rc == 0)
        rc = pool_save(pool, &record, error);
    if (rc == 0)
        capacity_update(&pool->capacity);
    else
        free(record.drains.list);
    return rc;
}

/* It is no error, since a request may be repeated. True if any of them is drained. */
static bool remark_on_undrained(struct request *request, const struct drains *named)
{
    bool any_is_drained = false;
    for (uint32_t i = 0; i < named->count; i++) {
        const char *value = named->list[i].value;
        if (drains_find(&request->pool->record.drains, value))
            any_is_drained = true;
        else
            sb_fail(&request->reply.message, 0,
                    "%s was not drained; `slotbag status %s` shows what is", value,
                    request->pool->name);
    }
    return any_is_drained;
}

static int serve(struct request *request, const char *reason)
{
    int rc = request_require_open(request, request->pool);
    if (rc == 0)
        rc = peer_await_name(&request->peer, &request->reply.message);
    if (rc != 0)
        return rc;
    struct change *change = malloc(sizeof(*change));
    if (!change)
        return REFUSE(request, -ENOMEM, "the daemon is out of memory");
    *change = (struct change){.request = request, .is_drain = reason};
    struct sb_error error;
    rc = read_values(request->pool, request_argument(request, 0), &change->named, &error);
    if (rc == -EINVAL && request->head.flags & SB_REQUEST_ONLY_ASK)
        rc = 0; /* the value has been undrained and removed meanwhile */
    if (rc == 0 && !(request->head.flags & SB_REQUEST_ONLY_ASK) &&
        (reason || remark_on_undrained(request, &change->named)))
        rc = change_drains(change, reason, &error);
    if (rc != ANSWERED)
        finish(change, rc, &error);
    return ANSWERED;
}

int serve_drain(struct request *request)
{
    const char *reason = request_argument(request, 1);
    if (strlen(reason) >= DRAIN_REASON_SIZE)
        return REFUSE(request, -EINVAL, "the reason is longer than %u bytes",
                      DRAIN_REASON_SIZE - 1);
    return serve(request, reason);
}

int serve_undrain(struct request *request)
{
    return serve(request, NULL);
}
