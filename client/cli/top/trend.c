#include "client/cli/top/trend.h"

#include <stdlib.h>

#include "client/cli/cli.h"
#include "common/clock.h"
#include "shm/bag.h"

#define ABSURD_NS 1e18

static struct tally tally_of(const struct sb_report_pool *pool, int64_t now)
{
    struct tally tally = {.ns = now,
                          .borrows = pool->borrows,
                          .timeouts = pool->timeouts,
                          .held_us = pool->held_us,
                          .waited_ns = pool->waited_ns};
    for (uint32_t bucket = 0; bucket < SB_HOLD_BUCKETS; bucket++)
        tally.leases += pool->hold_buckets[bucket];
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        tally.waits += tally.wait_buckets[bucket] = pool->wait_buckets[bucket];
    return tally;
}

static const struct tally *tally_before(const struct trend *trend, uint32_t refreshes)
{
    uint32_t back = sb_min(refreshes, trend->count - 1);
    return &trend->tallies[(trend->count - 1 - back) % (TREND_WINDOW + 1)];
}

const struct tally *trend_total(const struct trend *trend)
{
    return tally_before(trend, 0);
}

/* A member can write anything into the counters. */
static uint64_t rise(uint64_t from, uint64_t to)
{
    return to > from ? to - from : 0;
}

struct tally trend_rise(const struct trend *trend, uint32_t refreshes)
{
    const struct tally *from = tally_before(trend, refreshes);
    const struct tally *to = trend_total(trend);
    struct tally span = {.ns = to->ns - from->ns,
                         .borrows = rise(from->borrows, to->borrows),
                         .timeouts = rise(from->timeouts, to->timeouts),
                         .leases = rise(from->leases, to->leases),
                         .held_us = rise(from->held_us, to->held_us),
                         .waited_ns = rise(from->waited_ns, to->waited_ns)};
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        span.waits += span.wait_buckets[bucket] =
            rise(from->wait_buckets[bucket], to->wait_buckets[bucket]);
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
int64_t tally_percentile(const struct tally *tally, double percent)
{
    double slack_ns = (double)tally->waited_ns;
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++)
        slack_ns -= (double)tally->wait_buckets[bucket] * lower_bound_ns(bucket);
    double rank = (double)tally->waits * percent / 100;
    for (uint32_t bucket = 0; bucket < SB_WAIT_BUCKETS; bucket++) {
        double count = (double)tally->wait_buckets[bucket];
        if (count == 0 || rank > count) {
            rank -= count;
            continue;
        }
        double width_ns = lower_bound_ns(bucket + 1) - lower_bound_ns(bucket);
        double above_ns = tally->waits == 1 ? slack_ns : width_ns * rank / count;
        above_ns = above_ns < slack_ns ? above_ns : slack_ns;
        return above_ns > ABSURD_NS
                   ? NO_TIME
                   : (int64_t)(lower_bound_ns(bucket) + (above_ns > 0 ? above_ns : 0));
    }
    return NO_TIME;
}

int64_t tally_mean_hold(const struct tally *tally)
{
    double mean_ns = tally->leases ? (double)tally->held_us * SB_US / (double)tally->leases : 0;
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
        trend->borrowers += !*waiter->queue;
        if (!*waiter->queue && waiter->waited_ns > trend->oldest_wait_ns)
            trend->oldest_wait_ns = waiter->waited_ns;
    }
    uint32_t place = trend->count++;
    trend->tallies[place % (TREND_WINDOW + 1)] = tally_of(part->pool, now);
    struct tally latest = trend_rise(trend, 1);
    int64_t ended_ns = tally_percentile(&latest, 99);
    trend->worst_waits_ns[place % TREND_POINTS] =
        ended_ns > trend->oldest_wait_ns ? ended_ns : trend->oldest_wait_ns;
}

void trends_update(struct trends *trends, const struct reports *reports, int64_t now)
{
    size_t count = 0;
    for (size_t i = 0; i < reports->count; i++)
        for (struct pool_report part = {0}; report_next_pool(&reports->each[i], &part);)
            count++;
    struct trend *each = calloc(count + 1, sizeof(*each));
    if (!each)
        cli_die("out of memory");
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
