#include "client/cli/top/pools.h"

#include <string.h>

#include "client/cli/top/waits.h"
#include "common/clock.h"

#define WIDEST_NAME 24
#define WIDEST_GRAPH 40

enum column {
    USE,
    HELD,
    WAITING,
    BORROWS,
    HOLD,
    MEDIAN,
    TAIL,
    OLDEST,
    TIMEOUTS,
    RECLAIMED,
    GRAPH,
    COLUMN_COUNT,
};

static const struct {
    const char *title;
    int width;
} columns[COLUMN_COUNT] = {
    [USE] = {"USE", -10},           [HELD] = {"HELD", 7},     [WAITING] = {"WAITING", 7},
    [BORROWS] = {"BORROW/s", 8},    [HOLD] = {"HOLD", 6},     [MEDIAN] = {"WAIT50", 6},
    [TAIL] = {"WAIT99", 6},         [OLDEST] = {"OLDEST", 6}, [TIMEOUTS] = {"TIMEOUTS", 8},
    [RECLAIMED] = {"RECLAIMED", 9}, [GRAPH] = {"WAITS", -10},
};

static const enum column by_worth[COLUMN_COUNT] = {
    HELD, WAITING, BORROWS, TAIL, USE, OLDEST, HOLD, MEDIAN, GRAPH, TIMEOUTS, RECLAIMED};

struct plan {
    int name_width;
    int widths[COLUMN_COUNT]; /* 0 if it is left out */
};

static struct plan plan_columns(const struct trends *trends, int room)
{
    struct plan plan = {.name_width = (int)strlen("POOL")};
    int held_width = columns[HELD].width;
    for (size_t i = 0; i < trends->count; i++) {
        const struct sb_report_pool *pool = trends->each[i].pool;
        plan.name_width = larger(plan.name_width, (int)strlen(pool->name));
        held_width = larger(held_width, 2 * (int)strlen(count_text(pool->slots).text) + 1);
    }
    plan.name_width = smaller(plan.name_width, smaller(WIDEST_NAME, room / 3));
    room -= plan.name_width + 2;
    for (const enum column *column = by_worth; column < by_worth + COLUMN_COUNT; column++) {
        int width = *column == HELD ? held_width : columns[*column].width;
        if (abs(width) >= room)
            continue;
        plan.widths[*column] = width;
        room -= abs(width) + 1;
    }
    if (plan.widths[GRAPH])
        plan.widths[GRAPH] = larger(plan.widths[GRAPH] - room, -WIDEST_GRAPH);
    return plan;
}

/* Those with other hosts would look free. */
static uint32_t slots_here(const struct sb_report_pool *pool)
{
    return pool->slots - pool->cluster.elsewhere;
}

static void draw_use(struct area *row, int width, const struct sb_report_pool *pool)
{
    double out = (double)pool->held + pool->queued + pool->fanned_out + pool->handed_over +
                 pool->dead_letters;
    double share = slots_here(pool) ? out / slots_here(pool) : 1;
    if (*pool->trouble)
        put_cell(row, width, STYLE_BAD, pool->shut ? "shut" : "failing");
    else if (pool->cluster.state > SB_CLUSTER_JOINED || pool->cluster.is_past_timeout)
        put_cell(row, width, STYLE_BAD, "cut off");
    else if (pool->paused)
        put_cell(row, width, STYLE_WARNING, "paused");
    else
        put_bar(row, abs(width), share < 1 ? STYLE_GOOD : STYLE_WARNING, share);
}

static void draw_count(struct area *row, int width, uint64_t count, enum style style)
{
    put_cell(row, width, count ? style : STYLE_FAINT, "%s", count_text((double)count).text);
}

static void draw_time(struct area *row, int width, int64_t ns, struct sb_short_text words)
{
    put_cell(row, width,
             ns < 0           ? STYLE_FAINT
             : ns < SB_SECOND ? STYLE_PLAIN
                              : STYLE_WARNING,
             "%s", words.text);
}

static void draw_percentile(struct area *row, int width, const struct counters *counters,
                            double percent)
{
    int64_t ns = counters_percentile(counters, percent);
    draw_time(row, width, ns, time_text(ns));
}

/* A slow pool's rate would jump between 0 and 1, so it is taken over longer. */
static void draw_rate(struct area *row, int width, const struct trend *trend)
{
    struct counters span = trend_delta(trend, 1);
    if (span.borrows < TREND_WINDOW)
        span = trend_delta(trend, TREND_WINDOW);
    double rate = span.ns ? (double)span.borrows * SB_SECOND / (double)span.ns : -1;
    if (rate > 0 && rate < 10)
        put_cell(row, width, STYLE_PLAIN, "%.1f", rate);
    else
        put_cell(row, width, rate > 0 ? STYLE_PLAIN : STYLE_FAINT, "%s", count_text(rate).text);
}

static void draw_cell(struct area *row, enum column column, int width, const struct trend *trend)
{
    const struct sb_report_pool *pool = trend->pool;
    struct counters lately = trend_delta(trend, TREND_WINDOW);
    switch (column) {
    case USE:
        draw_use(row, width, pool);
        break;
    case HELD:
        put_cell(row, width, STYLE_PLAIN, "%s/%s", count_text(pool->held).text,
                 count_text(slots_here(pool)).text);
        break;
    case WAITING:
        draw_count(row, width, trend->borrowers, STYLE_WARNING);
        break;
    case BORROWS:
        draw_rate(row, width, trend);
        break;
    case HOLD:
        put_cell(row, width, counters_mean_hold(&lately) < 0 ? STYLE_FAINT : STYLE_PLAIN, "%s",
                 time_text(counters_mean_hold(&lately)).text);
        break;
    case MEDIAN:
    case TAIL:
        draw_percentile(row, width, &lately, column == TAIL ? 99 : 50);
        break;
    case OLDEST:
        draw_time(row, width, trend->oldest_wait_ns, age_text(trend->oldest_wait_ns));
        break;
    case TIMEOUTS:
        draw_count(row, width, pool->timeouts, lately.timeouts ? STYLE_BAD : STYLE_PLAIN);
        break;
    case RECLAIMED:
        draw_count(row, width, pool->reclaimed, STYLE_PLAIN);
        break;
    default:
        draw_wait_graph(take_columns(row, abs(width)), trend);
    }
}

void draw_pools(struct area area, const struct trends *trends, size_t chosen)
{
    struct plan plan = plan_columns(trends, area.width);
    struct area row = take_rows(&area, 1);
    put_cell(&row, -plan.name_width - 2, STYLE_HEADING, "  POOL");
    for (int column = 0; column < COLUMN_COUNT; column++)
        if (plan.widths[column])
            put_cell(&row, plan.widths[column], STYLE_HEADING, "%s", columns[column].title);

    size_t first =
        (size_t)larger(0, smaller((int)chosen - area.height / 2, (int)trends->count - area.height));
    for (size_t i = first; i < trends->count && area.height; i++) {
        const struct trend *trend = &trends->each[i];
        row = take_rows(&area, 1);
        put_cell(&row, -plan.name_width - 2, i == chosen ? STYLE_CHOSEN : STYLE_PLAIN, "%c %s",
                 i == chosen ? '>' : ' ', trend->pool->name);
        for (int column = 0; column < COLUMN_COUNT; column++)
            if (plan.widths[column])
                draw_cell(&row, (enum column)column, plan.widths[column], trend);
    }
}
