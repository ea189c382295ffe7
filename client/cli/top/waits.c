#include "client/cli/top/waits.h"

#include <stdio.h>

#include "common/clock.h"

#define TABLE_WIDTH 48
#define SCALE_WIDTH 6
#define LEAST_GRAPH_WIDTH 20

/* On a logarithmic scale, with straight lines between the powers of two. */
static double height_of(int64_t ns)
{
    uint64_t us = ns > SB_US ? (uint64_t)(ns / SB_US) : 1;
    int power = 63 - __builtin_clzll(us);
    return power + (double)us / (double)(UINT64_C(1) << power);
}

void draw_wait_graph(struct area area, const struct trend *trend)
{
    while (area.width) {
        int64_t ns = trend_worst_wait(trend, (uint32_t)area.width - 1);
        put_column(&area, ns < 0 ? 0 : height_of(ns) / height_of(100 * SB_SECOND));
    }
}

/* With more rows than one there is room to say what the scale is, so it fits the waits. */
static void draw_scaled_graph(struct area area, const struct trend *trend)
{
    struct area title = take_rows(&area, 1);
    struct area scale = take_columns(&area, SCALE_WIDTH + 1);
    int64_t peak_ns = NO_TIME;
    for (uint32_t ago = 0; ago < (uint32_t)area.width; ago++)
        if (trend_worst_wait(trend, ago) > peak_ns)
            peak_ns = trend_worst_wait(trend, ago);
    take_columns(&title, SCALE_WIDTH + 1);
    put(&title, STYLE_HEADING, "WORST WAITS");
    put(&title, STYLE_FAINT, peak_ns < 0 ? " (none)" : " (newest last)");
    if (peak_ns <= 0)
        return;
    struct area bottom = take_last_row(&scale);
    put_cell(&bottom, SCALE_WIDTH, STYLE_FAINT, "0");
    put_cell(&scale, SCALE_WIDTH, STYLE_FAINT, "%s", time_text(peak_ns).text);
    while (area.width)
        put_column(&area,
                   (double)trend_worst_wait(trend, (uint32_t)area.width - 1) / (double)peak_ns);
}

static void draw_percentiles(struct area row, const char *name, const struct counters *counters)
{
    static const double percents[] = {50, 90, 99};
    put_cell(&row, -10, STYLE_PLAIN, "%s", name);
    for (size_t i = 0; i < SB_LENGTH(percents); i++)
        put_cell(&row, 6, STYLE_PLAIN, "%s",
                 time_text(counters_percentile(counters, percents[i])).text);
    put_cell(&row, 6, STYLE_PLAIN, "%s", count_text((double)counters->waits).text);
    put_cell(&row, 8, STYLE_PLAIN, "%s", count_text((double)counters->timeouts).text);
}

void draw_waits(struct area area, const struct trend *trend)
{
    struct area table = take_columns(&area, TABLE_WIDTH);
    struct area row = take_rows(&table, 1);
    put(&row, STYLE_HEADING, "%-10s %6s %6s %6s %6s %8s", "WAITS", "p50", "p90", "p99", "ENDED",
        "TIMEOUTS");
    struct counters latest = trend_delta(trend, 1);
    struct counters lately = trend_delta(trend, TREND_WINDOW);
    char name[32];
    snprintf(name, sizeof(name), "last %s", sb_time_text(lately.ns).text);
    draw_percentiles(take_rows(&table, 1), "just now", &latest);
    draw_percentiles(take_rows(&table, 1), lately.ns ? name : "lately", &lately);
    draw_percentiles(take_rows(&table, 1), "ever", trend_total(trend));
    if (area.width >= LEAST_GRAPH_WIDTH)
        draw_scaled_graph(area, trend);
}
