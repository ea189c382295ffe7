/*
 * Destroying a pool. Its record stays to the end, so that a later daemon can finish the job, and so
 * that no new pool of the name lends a token which somebody still holds.
 */
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/kind/token.h"
#include "daemon/os/log.h"
#include "daemon/pool/death_log.h"
#include "daemon/pool/lifecycle.h"
#include "daemon/pool/member.h"
#include "daemon/pool/reclaim.h"
#include "daemon/store/backup.h"
#include "daemon/store/guard.h"

#define LOOK_AT_HOLDERS_NS (200 * SB_MS)

/* The record goes last, so that a daemon killed on the way leaves no file that none will remove. */
void pool_erase(struct pool *pool)
{
    if (pool_is_open(pool))
        sb_bag_close(pool_bag(pool));
    members_forget(pool);
    sb_close(&pool->guard);
    if (sb_kind_traits(pool->settings.kind)->needs_guard)
        guard_retire(pool->name, pool->record.guard_id);
    backup_remove(pool->name);
    segment_remove(pool->name, &pool->record);
    record_remove(pool->name);
    pool_forget(pool);
}

/* The bag is closed, so a member that holds nothing now never will. */
static void remove_all_but_holders(struct pool *pool, const struct sb_bag *bag)
{
    bool holds[SB_MAX_MEMBERS] = {false};
    for (uint32_t index = 0, count = sb_slot_count(bag); index < count; index++) {
        uint64_t word = atomic_load(sb_word_at(bag, index));
        holds[sb_word_owner(word)] |= sb_word_has_holder(word);
    }
    for (uint32_t index = 0; index < pool->member_room; index++)
        if (pool->members[index] && !holds[index])
            member_remove(pool->members[index]);
}

/* Without a segment to go by, every member counts until it has gone. */
static void look_at_holders(struct pool *pool)
{
    settle_all(pool);
    struct segment segment = SEGMENT_CLOSED;
    struct sb_error ignored;
    if (pool->member_count &&
        segment_open(&segment, pool->name, &pool->record, &pool->settings, false, &ignored) == 0 &&
        segment_map(&segment, pool->record.slot_count, &ignored) == 0 &&
        sb_header(&segment.bag)->pool_id == pool->record.pool_id)
        remove_all_but_holders(pool, &segment.bag);
    segment_close(&segment);
}

static void name_holders(struct pool *pool)
{
    uint32_t first = 0;
    while (!pool->members[first])
        first++;
    sb_fail(&pool->trouble, 0,
            "it was destroyed, but is still in use by %.150s%s; wait for that, or end it",
            obituary_name(pool->members[first]).text, pool->member_count > 1 ? " and others" : "");
}

static int check_tokens(const struct pool *pool, struct sb_error *error)
{
    char list[120];
    uint32_t count = tokens_list_undestroyed(pool, list, sizeof(list));
    if (!count)
        return 0;
    return sb_fail(error, -EIO, "%u token%s could not be destroyed (%s), %s: %.120s", count,
                   sb_plural(count), list,
                   pool->record.destroying == DESTROYING_BY_FORCE
                       ? "which you must do yourself"
                       : "so the pool is kept; destroy it again, or give up with --force",
                   pool->life->cause.text);
}

bool pool_finish_destroying(struct pool *pool)
{
    if (pool->busy)
        return false;
    look_at_holders(pool);
    if (pool->member_count) {
        name_holders(pool);
        timer_start(&pool->awaiting_holders, LOOK_AT_HOLDERS_NS);
        return false;
    }
    if (pool->record.destroying != DESTROYING_BY_FORCE && check_tokens(pool, &pool->trouble) < 0)
        return false;
    log_line("pool %s: destroyed", pool->name);
    pool_erase(pool);
    return true;
}

static void on_time(struct timer *timer)
{
    pool_finish_destroying(CONTAINER_OF(timer, struct pool, awaiting_holders));
}

void pool_on_cleared(struct pool *pool)
{
    if (!pool->record.destroying) {
        pool_verify(pool);
        return;
    }
    if (!pool->busy)
        return;
    pool->busy = false;
    struct outcome outcome = pool->destroyed;
    pool->destroyed = (struct outcome){0};
    struct sb_error error;
    int rc = check_tokens(pool, &error);
    if (rc < 0)
        sb_fail(&error, rc, "pool '%s': %s", pool->name, error.text);
    pool_finish_destroying(pool);
    if (outcome.report)
        outcome.report(outcome.context, rc, &error);
}

void pool_resume_destroying(struct pool *pool)
{
    pool->busy = true;
    pool->awaiting_holders.on_time = on_time;
    if (pool_is_open(pool)) {
        sb_bag_close(pool_bag(pool));
        remove_all_but_holders(pool, pool_bag(pool));
    }
    segment_close(&pool->segment);
    if (!sb_kind_traits(pool->settings.kind)->needs_guard)
        members_forget(pool);
    sb_fail(&pool->trouble, 0, "it is being destroyed");
    tokens_retry_destroying(pool);
    if (lifecycle_clear(pool))
        pool_on_cleared(pool);
}

void pool_destroy(struct pool *pool, bool by_force, struct outcome outcome)
{
    if (!pool_is_open(pool) && !pool->record.destroying)
        segment_remove(pool->name, &pool->record); /* its words cannot say who holds what */
    pool->record.destroying = by_force ? DESTROYING_BY_FORCE : DESTROYING;
    struct sb_error ignored; /* on a full disk it is still destroyed, unless we are killed */
    if (pool->life || pool->member_count)
        pool_save(pool, &pool->record, &ignored);
    pool->destroyed = outcome;
    pool_resume_destroying(pool);
}
