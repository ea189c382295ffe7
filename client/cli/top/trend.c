#include "client/cli/top/trend.h"

#include "client/cli/cli.h"
#include "common/clock.h"

#define ABSURD_NS 1e18

static struct counters counters_of(const struct sb_report_pool *pool, int64_t now)
{
    struct counters counters = {.ns = now,
                                .borrows = pool->borrows,
                                .timeouts = pool->timeouts,
                                .held_us = pool->held_us,
                                .waited_ns = pool->waited_ns};
    for (uint32_t bucket = 0; bucket < SB_HOLD_BUCKETS; bucket++)
        counters.leases += pool->hold_buckets[bucket];
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        counters.waits += counters.wait_buckets[bucket] = pool->wait_buckets[bucket];
    return counters;
}

static const struct counters *counters_before(const struct trend *trend, uint32_t refreshes)
{
    uint32_t back = sb_min(refreshes, trend->count - 1);
    return &trend->samples[(trend->count - 1 - back) % (TREND_WINDOW + 1)];
}

const struct counters *trend_total(const struct trend *trend)
{
    return counters_before(trend, 0);
}

/* A member can write anything into the counters. */
static uint64_t delta(uint64_t from, uint64_t to)
{
    return to > from ? to - from : 0;
}

struct counters trend_delta(const struct trend *trend, uint32_t refreshes)
{
    const struct counters *from = counters_before(trend, refreshes);
    const struct counters *to = trend_total(trend);
    struct counters span = {.ns = to->ns - from->ns,
                            .borrows = delta(from->borrows, to->borrows),
                            .timeouts = delta(from->timeouts, to->timeouts),
                            .leases = delta(from->leases, to->leases),
                            .held_us = delta(from->held_us, to->held_us),
                            .waited_ns = delta(from->waited_ns, to->waited_ns)};
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        span.waits += span.wait_buckets[bucket] =
            delta(from->wait_buckets[bucket], to->wait_buckets[bucket]);
    return span;
}

static double lower_bound_ns(uint32_t bucket)
{
    return bucket ? (double)(SB_US << (bucket - 1)) : 0;
}

/*
 * Supposes, as Prometheus does, that a bucket's waits are spread evenly over it. But none can be
 * longer than their sum allows, which matters when they are few.
 */
int64_t counters_percentile(const struct counters *counters, double percent)
{
    double slack_ns = (double)counters->waited_ns;
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        slack_ns -= (double)counters->wait_buckets[bucket] * lower_bound_ns(bucket);
    double rank = (double)counters->waits * percent / 100;
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++) {
        double count = (double)counters->wait_buckets[bucket];
        if (count == 0 || rank > count) {
            rank -= count;
            continue;
        }
        double width_ns = lower_bound_ns(bucket + 1) - lower_bound_ns(bucket);
        double above_ns = counters->waits == 1 ? slack_ns : width_ns * rank / count;
        above_ns = above_ns < slack_ns ? above_ns : slack_ns;
        return above_ns > ABSURD_NS
                   ? NO_TIME
                   : (int64_t)(lower_bound_ns(bucket) + (above_ns > 0 ? above_ns : 0));
    }
    return NO_TIME;
}

int64_t counters_mean_hold(const struct counters *counters)
{
    double mean_ns =
        counters->leases ? (double)counters->held_us * SB_US / (double)counters->leases : 0;
    return mean_ns > 0 && mean_ns < ABSURD_NS ? (int64_t)mean_ns : NO_TIME;
}

int64_t trend_worst_wait(const struct trend *trend, uint32_t refreshes_ago)
{
    if (refreshes_ago >= sb_min(trend->count, TREND_POINTS))
        return NO_TIME;
    return trend->worst_waits_ns[(trend->count - 1 - refreshes_ago) % TREND_POINTS];
}

static void advance(struct trend *trend, const struct pool_report *part, int64_t now)
{
    trend->oldest_wait_ns = NO_TIME;
    trend->borrowers = 0;
    const struct sb_report_waiter *waiter = NULL;
    while ((waiter = report_next(part, SB_ENTRY_WAITER, waiter))) {
        if (*waiter->queue || waiter->wants_more)
            continue;
        trend->borrowers++;
        if (waiter->waited_ns > trend->oldest_wait_ns)
            trend->oldest_wait_ns = waiter->waited_ns;
    }
    uint32_t at = trend->count++;
    trend->samples[at % (TREND_WINDOW + 1)] = counters_of(part->pool, now);
    struct counters latest = trend_delta(trend, 1);
    int64_t ended_ns = counters_percentile(&latest, 99);
    trend->worst_waits_ns[at % TREND_POINTS] =
        ended_ns > trend->oldest_wait_ns ? ended_ns : trend->oldest_wait_ns;
}

void trends_update(struct trends *trends, const struct reports *reports, int64_t now)
{
    size_t count = 0;
    for (size_t i = 0; i < reports->count; i++)
        for (struct pool_report part = {0}; report_next_pool(&reports->each[i], &part);)
            count++;
    struct trend *each = or_die(calloc(count + 1, sizeof(*each)));
    struct trend *trend = each;
    for (size_t i = 0; i < reports->count; i++) {
        for (struct pool_report part = {0}; report_next_pool(&reports->each[i], &part); trend++) {
            for (size_t old = 0; old < trends->count && !trend->count; old++)
                if (trends->each[old].pool_id == part.pool->id)
                    *trend = trends->each[old];
            trend->pool_id = part.pool->id;
            trend->report = &reports->each[i];
            trend->start = part.start;
            trend->pool = part.pool;
            advance(trend, &part, now);
        }
    }
    free(trends->each);
    *trends = (struct trends){each, count};
}

void trend_part(const struct trend *trend, struct pool_report *part)
{
    part->end = trend->start;
    report_next_pool(trend->report, part);
}
