/* Shares the screen out between its parts. A short one loses those that matter least. */
#include "client/cli/top/view.h"

#include <inttypes.h>
#include <string.h>

#include "client/cli/top/pools.h"
#include "client/cli/top/waits.h"
#include "common/clock.h"

#define AGE_WIDTH 6
#define PID_WIDTH 7
#define WIDEST_VALUE 16
#define WIDEST_USER 12
#define WIDEST_HOST 40
#define SHARE_WIDTH 6
#define SIDE_BY_SIDE_WIDTH 100
#define WAITS_HEIGHT 4
#define LIST_HEADING 2 /* rows */
#define LEAST_LISTS 4

/* The part of a list that a page shows. */
struct page_rows {
    uint32_t first;
    uint32_t end;
    int pages;
};

static struct page_rows draw_title(struct area *area, const char *title, uint32_t count, int page)
{
    struct area row = take_rows(area, 1);
    uint32_t rows = area->height > 1 ? (uint32_t)area->height - 1 : 0;
    struct page_rows shown = {.pages = count && rows ? (int)((count + rows - 1) / rows) : 1};
    shown.first = rows * (uint32_t)(page < shown.pages ? page : shown.pages - 1);
    shown.end = shown.first + rows < count ? shown.first + rows : count;
    put(&row, STYLE_HEADING, "%s ", title);
    if (shown.pages > 1)
        put(&row, STYLE_PLAIN, "%u-%u of %u ", shown.first + 1, shown.end, count);
    else
        put(&row, STYLE_PLAIN, count ? "%u " : "none ", count);
    put_rule(&row);
    return shown;
}

static int user_width_of(const struct pool_report *part)
{
    int width = (int)strlen("USER");
    for (const struct sb_report_member *member = NULL;
         (member = report_next(part, SB_ENTRY_MEMBER, member));)
        width = larger(width, (int)strlen(member->user));
    return smaller(width, WIDEST_USER);
}

static void draw_headings(struct area *area, int first_width, const char *first, int user_width)
{
    struct area row = take_rows(area, 1);
    put(&row, STYLE_FAINT, "%*s %*s %-*s %*s COMMAND", first_width, first, AGE_WIDTH, "FOR",
        user_width, "USER", PID_WIDTH, "PID");
}

static void draw_process(struct area *row, int64_t age_ns, int user_width,
                         const struct sb_report_member *member)
{
    put_cell(row, AGE_WIDTH, STYLE_PLAIN, "%s", age_text(age_ns).text);
    put_cell(row, -user_width, STYLE_PLAIN, "%s", member->user);
    put_cell(row, PID_WIDTH, STYLE_PLAIN, "%u", member->pid);
    put(row, STYLE_STRONG, "%s", member->comm);
}

/* It comes after any remarks, since it may be long. Of a command, only the arguments are new. */
static void draw_label(struct area *row, const struct sb_report_member *member)
{
    struct member_title title = report_title(member);
    const char *rest = *title.label ? title.label : title.name + strlen(member->comm);
    if (*rest)
        put(row, STYLE_FAINT, " (%s)", rest + (*rest == ' '));
}

static int oldest_first(const void *a, const void *b)
{
    const struct sb_report_holder *first = ((const struct holder_row *)a)->holder;
    const struct sb_report_holder *second = ((const struct holder_row *)b)->holder;
    if (first->held_ns != second->held_ns)
        return first->held_ns > second->held_ns ? -1 : 1;
    return first->index < second->index ? -1 : 1;
}

/* Lists them by age, and gives how many pages that takes. */
static int draw_holders(struct area area, const struct pool_report *part, int page)
{
    uint32_t count = 0;
    SB_AUTO_FREE struct holder_row *holders = report_holder_rows(part, &count);
    int value_width = 0;
    for (uint32_t i = 0; i < count; i++)
        value_width = larger(value_width, (int)strlen(holders[i].holder->value));
    struct page_rows shown = draw_title(&area, "HOLDERS", count, page);
    if (!count)
        return shown.pages;
    qsort(holders, count, sizeof(*holders), oldest_first);
    int width = part->pool->slots > 99999 ? 7 : 5;
    width = larger(width, smaller(value_width, WIDEST_VALUE));
    int user_width = user_width_of(part);
    draw_headings(&area, width, value_width ? "VALUE" : "SLOT", user_width);
    for (uint32_t i = shown.first; i < shown.end; i++) {
        const struct sb_report_holder *holder = holders[i].holder;
        const struct sb_report_member *member = report_member(part, holder->member);
        struct area row = take_rows(&area, 1);
        if (value_width || holders[i].slots > 1)
            put_cell(&row, width, STYLE_PLAIN, "%s", holder->value);
        else
            put_cell(&row, width, STYLE_PLAIN, "%u", holder->index);
        draw_process(&row, holder->held_ns, user_width, member);
        put(&row, STYLE_WARNING, "%s", report_holder_remarks(part, holders[i]).text);
        const struct sb_report_member *leftover = NULL;
        while (member->keeper && (leftover = report_next(part, SB_ENTRY_LEFTOVER, leftover)))
            if (leftover->member == member->member)
                put(&row, STYLE_WARNING, " left %s (%u)", leftover->comm, leftover->pid);
        draw_label(&row, member);
    }
    return shown.pages;
}

/* Lists them in order, and gives how many pages that takes. */
static int draw_waiters(struct area area, const struct pool_report *part, int page)
{
    struct page_rows shown = draw_title(&area, "WAITERS", part->pool->waiting, page);
    int user_width = user_width_of(part);
    if (part->pool->waiting)
        draw_headings(&area, 5, "PLACE", user_width);
    const struct sb_report_waiter *waiter = NULL;
    for (uint32_t i = 0; i < shown.end && (waiter = report_next(part, SB_ENTRY_WAITER, waiter));
         i++) {
        if (i < shown.first)
            continue;
        const struct sb_report_member *member = report_member(part, waiter->member);
        struct area row = take_rows(&area, 1);
        put_cell(&row, 5, STYLE_PLAIN, "%u", i + 1);
        draw_process(&row, waiter->waited_ns, user_width, member);
        put(&row, waiter->stalled ? STYLE_BAD : STYLE_WARNING, "%s",
            report_waiter_remarks(waiter).text);
        draw_label(&row, member);
    }
    return shown.pages;
}

struct pool_death {
    const struct sb_report_death *death;
    const char *pool;
};

static int latest_first(const void *a, const void *b)
{
    int64_t first = ((const struct pool_death *)a)->death->ago_ns;
    int64_t second = ((const struct pool_death *)b)->death->ago_ns;
    return (first > second) - (first < second);
}

/* Of all pools. Gives how many there are, even if the area is empty. */
static int draw_deaths(struct area area, const struct reports *reports)
{
    static struct pool_death all[2 * SB_MAX_POOLS * SB_DEATHS_KEPT];
    size_t count = 0;
    for (size_t i = 0; i < reports->count; i++) {
        for (struct pool_report part = {0}; report_next_pool(&reports->each[i], &part);) {
            const struct sb_report_death *death = NULL;
            while (count < SB_LENGTH(all) && (death = report_next(&part, SB_ENTRY_DEATH, death)))
                all[count++] = (struct pool_death){death, part.pool->name};
        }
    }
    qsort(all, count, sizeof(all[0]), latest_first);
    struct area row = take_rows(&area, 1);
    put(&row, STYLE_HEADING, "RECENT DEATHS ");
    put_rule(&row);
    for (size_t i = 0; i < count && area.height; i++) {
        const struct sb_report_death *death = all[i].death;
        row = take_rows(&area, 1);
        put_cell(&row, AGE_WIDTH + 4, death->ago_ns < 10 * SB_SECOND ? STYLE_BAD : STYLE_FAINT,
                 "%s ago", age_text(death->ago_ns).text);
        put(&row, STYLE_PLAIN, "%s ", death->user);
        put(&row, STYLE_PLAIN, "%s: ", all[i].pool);
        put(&row, STYLE_STRONG, "%s", death->comm);
        put(&row, STYLE_PLAIN, " (%u) %s", death->pid, death->description);
        put(&row, STYLE_FAINT, "%s%s", *death->label ? "; " : "", death->label);
    }
    return (int)count;
}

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

static void draw_queue(struct area *row, const struct sb_report_queue *queue)
{
    put(row, STYLE_PLAIN, ", %" PRIu64, queue->depth);
    if (queue->max_depth || queue->keep_latest)
        put(row, STYLE_PLAIN, "/%u", queue->max_depth ? queue->max_depth : queue->keep_latest);
    put(row, STYLE_PLAIN, " queued in %s%s", queue->name, queue->finished ? " (finished)" : "");
    if (queue->dead_letters)
        put(row, STYLE_BAD, " and %" PRIu64 " dead", queue->dead_letters);
}

static void draw_summary(struct area *area, const struct pool_report *part)
{
    const struct sb_report_pool *pool = part->pool;
    struct area row = take_rows(area, 1);
    put(&row, STYLE_STRONG, "%s: ", pool->name);
    put(&row, STYLE_PLAIN, "%s, %u free, %u member%s", report_kind(pool).text, pool->free,
        pool->members, sb_plural(pool->members));
    put(&row, pool->failed ? STYLE_BAD : STYLE_PLAIN, "%s", report_other_slots(pool, ", ").text);
    if (pool->temporary)
        put(&row, STYLE_PLAIN, ", temporary");
    const struct sb_report_queue *queue = NULL;
    while ((queue = report_next(part, SB_ENTRY_QUEUE, queue)))
        draw_queue(&row, queue);
    if (pool->paused)
        put(&row, STYLE_WARNING, ", paused");
    if (pool->overdue)
        put(&row, STYLE_WARNING, ", %u overdue", pool->overdue);
    if (*pool->description || *pool->server)
        put(&row, STYLE_FAINT, "; %s", *pool->description ? pool->description : pool->server);
    take_columns(&row, 1);
    put_rule(&row);
    if (*pool->trouble) {
        row = take_rows(area, 1);
        put(&row, STYLE_BAD, "%s: %s", pool->shut ? "shut" : "failing", pool->trouble);
    }
    const struct sb_report_drain *drain = report_next(part, SB_ENTRY_DRAIN, NULL);
    row = take_rows(area, drain != NULL);
    for (const char *before = "drained: "; drain;
         drain = report_next(part, SB_ENTRY_DRAIN, drain), before = "; ")
        put(&row, STYLE_WARNING, "%s%s by %s%s%s", before, drain->value, drain->user,
            *drain->reason ? ", " : "", drain->reason);
}

static void draw_cluster_trouble(struct area *area, const struct sb_report_cluster *cluster)
{
    struct area row = take_rows(area, cluster->is_past_timeout != 0);
    if (cluster->is_past_timeout)
        put(&row, STYLE_BAD, PAST_TIMEOUT_TEXT);
    struct cluster_trouble trouble = report_cluster_trouble(cluster);
    row = take_rows(area, *trouble.text != 0);
    if (*trouble.text)
        put(&row, STYLE_BAD, "%s", trouble.text);
}

/* It takes up to half of the area. Gives how many pages the list needs. */
static int draw_hosts(struct area *whole, const struct pool_report *part, int page)
{
    uint32_t count = 0;
    int width = (int)strlen("HOST");
    char name[SB_PRINTABLE_SIZE(SB_HOST_NAME_SIZE)];
    const struct sb_report_host *host = NULL;
    for (; (host = report_next(part, SB_ENTRY_HOST, host)); count++)
        width = larger(
            width, smaller((int)strlen(sb_printable(name, sizeof(name), host->name)), WIDEST_HOST));
    if (!count || whole->height / 2 <= LIST_HEADING)
        return 1;
    struct area area = take_rows(whole, smaller((int)count + LIST_HEADING, whole->height / 2));
    bool is_old = part->pool->cluster.state != SB_CLUSTER_JOINED;
    struct page_rows shown =
        draw_title(&area, is_old ? "HOSTS, AS LAST HEARD" : "HOSTS", count, page);
    struct area row = take_rows(&area, 1);
    put(&row, STYLE_FAINT, "%-*s %*s %*s", width, "HOST", SHARE_WIDTH, "SHARE", SHARE_WIDTH,
        "DEMAND");
    for (uint32_t i = 0; i < shown.end && (host = report_next(part, SB_ENTRY_HOST, host)); i++) {
        if (i < shown.first)
            continue;
        row = take_rows(&area, 1);
        put_cell(&row, -width, STYLE_STRONG, "%s", host->name);
        put_cell(&row, SHARE_WIDTH, STYLE_PLAIN, "%u", host->share);
        put_cell(&row, SHARE_WIDTH, host->demand ? STYLE_WARNING : STYLE_FAINT, "%u", host->demand);
        put(&row, host->silent_ns ? STYLE_BAD : STYLE_FAINT, "%s", report_host_remark(host).text);
    }
    return shown.pages;
}

/* By the slots, not the holders, so that the waiters do not jump up and down. */
static struct area take_holders_area(struct area *area, const struct sb_report_pool *pool)
{
    if (area->width >= SIDE_BY_SIDE_WIDTH) {
        struct area left = take_columns(area, area->width / 2 - 1);
        take_columns(area, 2);
        return left;
    }
    return take_rows(
        area,
        smaller((int)(pool->slots > pool->holders ? pool->slots : pool->holders) + LIST_HEADING,
                (area->height + 1) / 2));
}

static void draw_chosen(struct area area, struct view *view)
{
    const struct trend *trend = &view->trends.each[view->chosen];
    struct pool_report part;
    trend_part(trend, &part);
    take_rows(&area, area.height > 2 * LEAST_LISTS);
    draw_summary(&area, &part);
    draw_cluster_trouble(&area, &part.pool->cluster);
    int pages = draw_hosts(&area, &part, view->page);
    if (area.height >= WAITS_HEIGHT + LEAST_LISTS * (area.width < SIDE_BY_SIDE_WIDTH ? 2 : 1))
        draw_waits(take_rows(&area, WAITS_HEIGHT), trend);
    take_rows(&area, area.height > 3 * LEAST_LISTS);
    pages = larger(pages, draw_holders(take_holders_area(&area, part.pool), &part, view->page));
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
