#include "daemon/pool/fit.h"

#include <stdio.h>

#include "daemon/pool/make.h"

static uint32_t most_wanted(const struct members *all)
{
    uint32_t most = 0;
    for (const struct member *member = member_next(all, 0); member;
         member = member_next(all, member->index + 1))
        if (member->entry.wanted_slots > most && !member_has_left(member))
            most = member->entry.wanted_slots;
    return most;
}

static void resize(struct pool *pool, uint64_t slots)
{
    char text[24];
    snprintf(text, sizeof(text), "%u", (unsigned)slots);
    struct pool_spec spec = {0};
    struct sb_error error;
    int rc = sb_settings_put(&spec.settings, SB_SET_SLOTS, text, &error);
    if (rc == 0 && pool->settings.number[SB_SET_MIN_IDLE] > slots)
        rc = sb_settings_put(&spec.settings, SB_SET_MIN_IDLE, text, &error);
    if (rc == 0)
        rc = pool_inherit(pool, &spec.settings, &error);
    if (rc == 0)
        pool_change(pool, &spec, (struct completion){pool_log_failure, NULL});
    pool_log_failure(NULL, rc, &error);
    pool_spec_free(&spec);
}

void fit_to_members(struct pool *pool)
{
    if (pool->state != POOL_OPEN || !sb_kind_traits(pool->settings.kind)->has_connections ||
        pool->settings.text[SB_SET_CLUSTER])
        return;
    uint32_t wanted = most_wanted(&pool->members);
    if (!wanted || wanted == pool->record.wanted_slots)
        return;
    pool->record.wanted_slots = wanted;
    if (wanted != pool_limit(pool))
        resize(pool, wanted);
    else /* if this fails, the next daemon only fits the pool once more */
        pool_save(pool, &pool->record, &(struct sb_error){""});
}

int fit_want(struct pool *pool, const struct peer *peer, uint32_t slots, struct sb_error *error)
{
    struct members *all = &pool->members;
    for (struct member *member = member_next(all, 0); member;
         member = member_next(all, member->index + 1)) {
        if (member->process.process->identity.pid != peer->pid)
            continue;
        member->entry.wanted_slots = slots;
        int rc = member_table_write(all->table, member->index, &member->entry, error);
        if (rc < 0)
            return rc;
    }
    fit_to_members(pool);
    return 0;
}
