/* SPDX-License-Identifier: MIT */
#include "requests.h"

#include <math.h>
#include <string.h>

#include "workers.h"

enum {
    BUCKETS_A_DOUBLING = 16, /* so a percentile is within 3% */
    BUCKETS = 40 * BUCKETS_A_DOUBLING,
};

struct histogram {
    uint32_t counts[BUCKETS];
} UNSHARED;

struct round {
    const struct requester *requester;
    int64_t think_ns;
    struct histogram *histograms; /* shared, one for each worker */
};

static void join(void *argument, unsigned worker)
{
    const struct round *round = argument;

    (void)worker;
    round->requester->join(round->requester->state);
}

static struct tally work(void *argument, const struct loop_params *loop)
{
    const struct round *round = argument;
    struct histogram *histogram = &round->histograms[loop->worker];
    struct tally tally = {0};

    memset(histogram, 0, sizeof(*histogram)); /* of the warm-up's requests */
    for (; !is_over(loop); tally.cycles++) {
        int64_t asked_ns = sb_now_ns();
        round->requester->request(round->requester->state);
        int64_t took_ns = sb_now_ns() - asked_ns;

        histogram->counts[(size_t)(log2((double)took_ns + 1) * BUCKETS_A_DOUBLING)]++;
        if (took_ns > tally.worst_wait_ns)
            tally.worst_wait_ns = took_ns;
        if (round->think_ns)
            sleep_ns(round->think_ns);
    }
    return tally;
}

/* The time that `rank` of the requests took at most. */
static double time_at_rank_ns(const struct histogram histograms[], unsigned workers, double rank)
{
    unsigned bucket = 0;

    for (double seen = 0; bucket < BUCKETS; bucket++) {
        for (unsigned i = 0; i < workers; i++)
            seen += histograms[i].counts[bucket];
        if (seen >= rank)
            break;
    }
    return exp2((bucket + 0.5) / BUCKETS_A_DOUBLING);
}

void measure_requests(void *requester, const void *conditions, double figures[])
{
    static const struct peer peer = {.run = run_workers, .join = join, .work = work};
    const struct workload *workload = conditions;
    struct round round = {requester, workload->think_us * SB_US,
                          shared_alloc(workload->workers * sizeof(struct histogram))};
    struct round_totals totals = run_round(&peer, &round, workload);

    figures[REQUESTS_A_SECOND] = totals.cycles / totals.elapsed_ns * SB_SECOND;
    figures[REQUEST_P99_MS] =
        time_at_rank_ns(round.histograms, workload->workers, 0.99 * totals.cycles) / SB_MS;
    figures[REQUEST_WORST_MS] = totals.worst_wait_ns / SB_MS;
    figures[REQUEST_FAIRNESS] = totals.fairness;
    shared_free(round.histograms);
}
