#include "daemon/pool/destroy.h"

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/log.h"
#include "daemon/pool/cluster.h"
#include "daemon/pool/reclaim.h"
#include "daemon/pool/redelivery.h"
#include "shm/bag_ops.h"

#define CHECK_HOLDERS_NS (200 * SB_MS)
#define RETRY_TEMPORARY_NS (30 * SB_SECOND) /* nobody is expected to destroy it again */

/* The bag is closed, so a member that holds nothing now never will. */
static void remove_all_but_holders(struct pool *pool, const struct sb_bag *bag)
{
    bool holds[SB_MAX_MEMBERS] = {false};
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        struct sb_word word = sb_read_word(bag, index);
        holds[word.owner] |= word.has_holder;
    }
    for (uint32_t index = 0; index < pool->members.room; index++)
        if (pool->members.by_index[index] && !holds[index])
            member_remove(pool->members.by_index[index]);
}

/* Without a segment to go by, every member counts until it has gone. */
static void check_holders(struct pool *pool)
{
    reclaim_all(pool);
    struct segment segment = SEGMENT_CLOSED;
    struct sb_error ignored;
    if (pool->members.count &&
        segment_open(&segment, pool->name, &pool->record, &pool->settings, false, &ignored) == 0 &&
        segment_map(&segment, pool->record.slot_count, &ignored) == 0 &&
        sb_header(&segment.bag)->pool_id == pool->record.pool_id)
        remove_all_but_holders(pool, &segment.bag);
    segment_close(&segment);
}

static int check_tokens(const struct pool *pool, struct sb_error *error)
{
    char list[120];
    uint32_t count = pool->capacity.lifecycle
                         ? lifecycle_list_undestroyed(pool->capacity.lifecycle, list, sizeof(list))
                         : 0;
    if (!count)
        return 0;
    return sb_fail(error, -EIO, "%u token%s could not be destroyed (%s), %s: %.120s", count,
                   sb_plural(count), list,
                   pool->record.destroying == DESTROYING_BY_FORCE
                       ? "so you must clean up yourself"
                       : "so the pool is kept; destroy it again, or give up with --force",
                   pool->capacity.lifecycle->cause.text);
}

bool pool_finish_destroying(struct pool *pool)
{
    if (pool_is_busy(pool))
        return false;
    check_holders(pool);
    if (pool->members.count) {
        sb_fail(&pool->trouble, 0,
                "it was destroyed, but is still in use by %.150s%s; wait for its holders to "
                "finish, or end them",
                member_name(member_next(&pool->members, 0)).text,
                pool->members.count > 1 ? " and others" : "");
        timer_start(&pool->destroy.check_holders, CHECK_HOLDERS_NS);
        return false;
    }
    pool->state = POOL_UNDESTROYED;
    if (pool->record.destroying != DESTROYING_BY_FORCE && check_tokens(pool, &pool->trouble) < 0) {
        if (pool_is_temporary(pool))
            timer_start(&pool->destroy.check_holders, RETRY_TEMPORARY_NS);
        return false;
    }
    if (pool->cluster && !cluster_has_left(pool->cluster)) {
        pool->state = POOL_AWAITING_HOLDERS;
        sb_fail(&pool->trouble, 0, "it was destroyed, but this host has yet to leave its cluster");
        return false;
    }
    log_line("pool %s: destroyed", pool->name);
    pool_erase(pool);
    return true;
}

static void on_time(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, destroy.check_holders);
    if (pool->state == POOL_UNDESTROYED && pool_is_temporary(pool))
        pool_resume_destroying(pool);
    else
        pool_finish_destroying(pool);
}

void pool_continue_destroying(struct pool *pool)
{
    if (pool->capacity.lifecycle && !lifecycle_clear(pool->capacity.lifecycle))
        return;
    pool->state = POOL_AWAITING_HOLDERS;
    struct completion completion = pool->destroy.completion;
    pool->destroy.completion = (struct completion){0};
    struct sb_error error = {""};
    int rc = check_tokens(pool, &error);
    if (rc < 0)
        sb_fail(&error, rc, "pool '%s': %s", pool->name, error.text);
    if (!pool_finish_destroying(pool) && rc == 0 && pool->cluster &&
        pool->cluster->leaving != CLUSTER_STAYS)
        pool->destroy.completion = completion; /* it is told when the host has left */
    else if (completion.report)
        completion.report(completion.context, rc, &error);
}

void pool_resume_destroying(struct pool *pool)
{
    if (pool_is_open(pool)) {
        bool is_unused = !pool->members.count;
        sb_bag_close(pool_bag(pool));
        queues_log_contents(pool);
        remove_all_but_holders(pool, pool_bag(pool));
        /* A private mapping may outlast its member, and would keep all of the file's memory. */
        if (is_unused && sb_kind_traits(pool->settings.kind)->has_buffers)
            segment_punch(&pool->segment, 0, pool->record.slot_count);
    }
    segment_close(&pool->segment);
    pool->state = POOL_DESTROYING;
    if (pool->cluster)
        cluster_run_soon(pool->cluster);
    pool->destroy.check_holders.on_time = on_time;
    if (!sb_kind_traits(pool->settings.kind)->needs_guard)
        members_forget(&pool->members);
    sb_fail(&pool->trouble, 0, "it is being destroyed");
    if (pool->capacity.lifecycle) {
        pool->capacity.lifecycle->kind.is_final = true;
        lifecycle_retry_destroying(pool->capacity.lifecycle);
    }
    pool_continue_destroying(pool);
}

void pool_destroy(struct pool *pool, bool by_force, struct completion completion)
{
    if (!pool_is_open(pool) && !pool_is_destroyed(pool))
        segment_remove(pool->name, &pool->record); /* its words cannot say who holds what */
    pool->record.destroying = by_force ? DESTROYING_BY_FORCE : DESTROYING;
    struct sb_error ignored; /* on a full disk it is still destroyed, unless we are killed */
    if (pool->capacity.lifecycle || pool->members.count || pool->cluster)
        pool_save(pool, &pool->record, &ignored);
    struct completion earlier = pool->destroy.completion;
    if (earlier.report)
        earlier.report(earlier.context, SB_TRY_AGAIN, &pool->trouble);
    pool->destroy.completion = completion;
    pool_resume_destroying(pool);
}
