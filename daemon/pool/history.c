#include "daemon/pool/history.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/report.h"

struct deaths {
    uint64_t count;
    struct death ring[SB_DEATHS_KEPT];
};

static struct sb_history *history_of(struct pool *pool)
{
    return &sb_header(&pool->segment.bag)->history;
}

void history_count_lease(struct pool *pool, int64_t seen_ns)
{
    uint32_t bucket = 0;
    while (bucket < SB_HOLD_BUCKETS - 1 && seen_ns > SB_SHORT_HOLD_NS << bucket)
        bucket++;
    history_of(pool)->hold_buckets[bucket]++;
    history_of(pool)->held_us += (uint64_t)(seen_ns / SB_US);
}

void history_count_unseen(struct pool *pool, uint64_t ended)
{
    struct sb_history *history = history_of(pool);
    uint64_t counted = 0;
    for (uint32_t bucket = 0; bucket < SB_HOLD_BUCKETS; bucket++)
        counted += history->hold_buckets[bucket];
    if (ended > counted)
        history->hold_buckets[0] += ended - counted;
}

void history_count_reclaims(struct pool *pool, enum sb_cause cause, enum sb_detector detector,
                            uint32_t slots)
{
    if (pool_is_open(pool))
        history_of(pool)->reclaims[cause][detector] += slots;
}

void history_note_death(const struct member *member, uint32_t reclaimed, const char *story)
{
    struct pool *pool = member->pool;
    if (!pool->deaths && !(pool->deaths = calloc(1, sizeof(*pool->deaths))))
        return;
    struct identity shown = member_shown_as(member);
    struct death *death = &pool->deaths->ring[pool->deaths->count++ % SB_DEATHS_KEPT];
    *death =
        (struct death){.at_ns = sb_now_ns(), .pid = (uint32_t)shown.pid, .reclaimed = reclaimed};
    memcpy(death->comm, shown.comm, SB_COMM_SIZE - 1);
    snprintf(death->story, sizeof(death->story), "%s", story);
}

const struct death *history_death(const struct pool *pool, uint32_t back)
{
    const struct deaths *deaths = pool->deaths;
    if (!deaths || back >= SB_DEATHS_KEPT || back >= deaths->count)
        return NULL;
    return &deaths->ring[(deaths->count - 1 - back) % SB_DEATHS_KEPT];
}
