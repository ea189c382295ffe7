/* What `top` remembers of each pool from one report to the next. */
#ifndef SB_TOP_TREND_H
#define SB_TOP_TREND_H

#include "client/cli/report.h"

#define TREND_WINDOW 10u  /* refreshes that count as "lately" */
#define TREND_POINTS 256u /* that a graph may show */
#define NO_TIME INT64_C(-1)

/* A pool's counters at one time, or their increase over a span of time. */
struct counters {
    int64_t ns;
    uint64_t borrows;
    uint64_t timeouts;
    uint64_t leases; /* that ended */
    uint64_t held_us;
    uint64_t waits; /* likewise */
    uint64_t waited_ns;
    uint64_t wait_buckets[SB_WAIT_BUCKETS];
};

struct trend {
    uint64_t pool_id;
    const struct report *report; /* the latest, and its part in that: */
    const char *start;
    const struct sb_report_pool *pool;
    uint32_t count; /* of reports seen; the rings go by it */
    struct counters samples[TREND_WINDOW + 1];
    int64_t worst_waits_ns[TREND_POINTS];
    uint32_t borrowers; /* that wait now; an idle receiver is no sign of trouble */
    int64_t oldest_wait_ns;
};

struct trends {
    struct trend *each; /* in the reports' order */
    size_t count;
};

/* The reports must last until the next update. */
void trends_update(struct trends *trends, const struct reports *reports, int64_t now);
void trend_part(const struct trend *trend, struct pool_report *part);

const struct counters *trend_total(const struct trend *trend);
/* Over as many of the last refreshes as there have been. */
struct counters trend_delta(const struct trend *trend, uint32_t refreshes);
/* The 99th percentile, or a longer wait that had not ended. NO_TIME if nobody waited. */
int64_t trend_worst_wait(const struct trend *trend, uint32_t refreshes_ago);

/* Each gives NO_TIME if there is nothing to go by. */
int64_t counters_percentile(const struct counters *counters, double percent);
int64_t counters_mean_hold(const struct counters *counters);

#endif
