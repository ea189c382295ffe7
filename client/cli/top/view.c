/* Shares the screen out between its parts. A short one loses those that matter least. */
#include "client/cli/top/view.h"

#include <inttypes.h>

#include "client/cli/top/lists.h"
#include "client/cli/top/pools.h"
#include "client/cli/top/waits.h"
#include "common/clock.h"

#define SIDE_BY_SIDE_WIDTH 76
#define WAITS_HEIGHT 4
#define LIST_HEADING 2 /* rows */
#define LEAST_LISTS 4

static void draw_header(struct area row, const struct view *view)
{
    put(&row, STYLE_STRONG, "slotbag top  ");
    if (view->frozen)
        put(&row, STYLE_WARNING, "frozen  ");
    for (size_t i = 0; i < view->reports.count; i++) {
        const struct report *report = &view->reports.each[i];
        put(&row, STYLE_PLAIN, "%s ", report->run_dir.path);
        put(&row, STYLE_FAINT, "(pid %u, %s)  ", report->daemon->pid,
            report->daemon->bpf ? "eBPF" : "no eBPF");
    }
}

static void draw_trouble(struct area *area, const struct view *view)
{
    if (!*view->trouble.text)
        return;
    struct area row = take_rows(area, 1);
    int64_t age_ns = sb_now_ns() - view->reported_ns;
    if (view->reports.count && view->stale)
        put(&row, STYLE_BAD, "As it was %s ago: ", age_text(age_ns).text);
    put(&row, STYLE_BAD, "%s", view->trouble.text);
}

static void draw_keys(struct area row, const struct view *view)
{
    put(&row, STYLE_FAINT, "q quit   up/down pool   PgUp/PgDn lists   space %s",
        view->frozen ? "go on" : "freeze");
}

static void draw_summary(struct area *area, const struct pool_report *part)
{
    const struct sb_report_pool *pool = part->pool;
    struct area row = take_rows(area, 1);
    put(&row, STYLE_STRONG, "%s: ", pool->name);
    put(&row, STYLE_PLAIN, "%s, %u free, %u member%s", report_kind(pool).text, pool->free,
        pool->members, sb_plural(pool->members));
    if (pool->unmade)
        put(&row, STYLE_PLAIN, ", %u not made", pool->unmade);
    if (pool->preparing)
        put(&row, STYLE_PLAIN, ", %u in preparation", pool->preparing);
    const struct sb_report_queue *queue = NULL;
    while ((queue = report_next(part, SB_ENTRY_QUEUE, queue)))
        put(&row, STYLE_PLAIN, ", %" PRIu64 " queued in %s", queue->depth, queue->name);
    if (pool->paused)
        put(&row, STYLE_WARNING, ", paused");
    take_columns(&row, 1);
    put_rule(&row);
    if (*pool->trouble) {
        row = take_rows(area, 1);
        put(&row, STYLE_BAD, "%s: %s", pool->shut ? "shut" : "failing", pool->trouble);
    }
}

/* By the slots, not the holders, so that the waiters do not jump up and down. */
static struct area take_holders_area(struct area *area, const struct sb_report_pool *pool)
{
    if (area->width >= SIDE_BY_SIDE_WIDTH) {
        struct area left = take_columns(area, area->width / 2 - 1);
        take_columns(area, 2);
        return left;
    }
    return take_rows(area, smaller((int)pool->slots + LIST_HEADING, (area->height + 1) / 2));
}

static void draw_chosen(struct area area, struct view *view)
{
    const struct trend *trend = &view->trends.each[view->chosen];
    struct pool_report part;
    trend_part(trend, &part);
    take_rows(&area, area.height > 2 * LEAST_LISTS);
    draw_summary(&area, &part);
    if (area.height >= WAITS_HEIGHT + LEAST_LISTS * (area.width < SIDE_BY_SIDE_WIDTH ? 2 : 1))
        draw_waits(take_rows(&area, WAITS_HEIGHT), trend);
    take_rows(&area, area.height > 3 * LEAST_LISTS);
    int pages = draw_holders(take_holders_area(&area, part.pool), &part, view->page);
    pages = larger(pages, draw_waiters(area, &part, view->page));
    view->page = smaller(view->page, pages - 1);
}

static void draw_body(struct area area, struct view *view)
{
    int height = area.height;
    int pools = smaller((int)view->trends.count,
                        height < 3 * LEAST_LISTS ? larger(1, height - 2) : height / 3);
    draw_pools(take_rows(&area, 1 + pools), &view->trends, view->chosen);
    if ((size_t)pools < view->trends.count) {
        struct area row = take_rows(&area, 1);
        put(&row, STYLE_FAINT, "  pool %zu of %zu", view->chosen + 1, view->trends.count);
    }
    int deaths =
        smaller(draw_deaths((struct area){0}, &view->reports), larger(0, area.height / 3 - 3));
    draw_chosen(take_rows(&area, area.height - (deaths ? deaths + 1 : 0)), view);
    draw_deaths(area, &view->reports);
}

void view_draw(struct view *view)
{
    struct area area = screen_clear();
    if (area.height > LEAST_LISTS)
        draw_header(take_rows(&area, 1), view);
    draw_trouble(&area, view);
    if (area.height > 2 * LEAST_LISTS)
        draw_keys(take_last_row(&area), view);
    if (view->trends.count)
        draw_body(area, view);
    else if (view->reports.count)
        put(&area, STYLE_PLAIN, "There are no pools; `slotbag create` makes one.");
    screen_show();
}
