#include "daemon/pool/refresh.h"

#include "daemon/os/log.h"
#include "daemon/store/slot_journal.h"

#define INTERVAL_NS SB_SECOND
#define BURST 3

static int refresh(struct pool *pool, bool on_demand, struct sb_error *error)
{
    timer_stop(&pool->refresh.timer);
    struct record record = pool->record;
    record.refreshed_ns = sb_now_ns();
    /* The next daemon replaces every connection anyway, so a full disk need not stop this. */
    int rc = on_demand ? 0 : pool_save(pool, &record, error);
    if (rc < 0)
        return rc;
    policy_refresh(&pool->capacity.lifecycle->policy, record.refreshed_ns, !on_demand);
    capacity_update(&pool->capacity);
    return 0;
}

int refresh_now(struct pool *pool, struct sb_error *error)
{
    int rc = refresh(pool, false, error);
    if (rc == 0)
        log_line("pool %s: refreshed", pool->name);
    return rc;
}

static void refresh_late(struct timer *timer)
{
    struct pool *pool = CONTAINER_OF(timer, struct pool, refresh.timer);
    pool->refresh.paid_until_ns += INTERVAL_NS;
    if (pool_is_open(pool))
        refresh(pool, true, &(struct sb_error){""});
}

int refresh_on_demand(struct pool *pool, pid_t asker, struct sb_error *error)
{
    if (!policy_has_current_slots(&pool->capacity.lifecycle->policy))
        return 0;
    int64_t now = sb_now_ns();
    if (pool->refresh.paid_until_ns < now)
        pool->refresh.paid_until_ns = now;
    int64_t wait_ns = pool->refresh.paid_until_ns - (BURST - 1) * INTERVAL_NS - now;
    /* One process alone makes no storm: it does what it could do to a pool of its own. */
    bool is_alone = asker && asker == pool->refresh.last_asker;
    pool->refresh.last_asker = asker;
    if (!is_alone && wait_ns > 0) {
        pool->refresh.timer.on_time = refresh_late;
        timer_start(&pool->refresh.timer, wait_ns);
        return 0;
    }
    pool->refresh.paid_until_ns += is_alone ? 0 : INTERVAL_NS;
    log_seldom("pool %s: refreshed, as pid %d asks", pool->name, asker);
    return refresh(pool, true, error);
}

static bool may_have_tokens_of(const struct pool *pool, uint32_t version)
{
    if (!pool->capacity.lifecycle)
        return true;
    int journal = pool->capacity.lifecycle->kind.journal;
    for (uint32_t index = 0, count = journal_length(journal); index < count; index++) {
        struct journal_entry entry = journal_read(journal, index);
        if ((entry.made && entry.made_version == version) ||
            (entry.op == SLOT_OP_MAKE && entry.making_version == version))
            return true;
    }
    return false;
}

int refresh_keep_old_destroy(const struct pool *pool, struct record *record, struct sb_error *error)
{
    record->old_commands = (struct old_commands){0};
    struct old_command command = {record->create_version++, pool->settings.text[SB_SET_DESTROY],
                                  *environments_for(&pool->environments, SB_SET_DESTROY)};
    int rc = 0;
    uint32_t at = 0;
    do {
        if (may_have_tokens_of(pool, command.version))
            rc = old_commands_add(&record->old_commands, &command, error);
    } while (rc == 0 && old_commands_next(&pool->record.old_commands, &at, &command));
    return rc;
}
