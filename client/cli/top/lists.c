#include "client/cli/top/lists.h"

#include <stdlib.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"

#define AGE_WIDTH 6
#define PID_WIDTH 7
#define WIDEST_VALUE 16

/* The part of a list that a page shows. */
struct leaf {
    uint32_t first;
    uint32_t end;
    int pages;
};

static struct leaf draw_title(struct area *area, const char *title, uint32_t count, int page)
{
    struct area row = take_rows(area, 1);
    uint32_t rows = area->height > 1 ? (uint32_t)area->height - 1 : 0;
    struct leaf leaf = {.pages = count && rows ? (int)((count + rows - 1) / rows) : 1};
    leaf.first = rows * (uint32_t)(page < leaf.pages ? page : leaf.pages - 1);
    leaf.end = leaf.first + rows < count ? leaf.first + rows : count;
    put(&row, STYLE_HEADING, "%s ", title);
    if (leaf.pages > 1)
        put(&row, STYLE_PLAIN, "%u-%u of %u ", leaf.first + 1, leaf.end, count);
    else
        put(&row, STYLE_PLAIN, count ? "%u " : "none ", count);
    put_rule(&row);
    return leaf;
}

static void draw_headings(struct area *area, int first_width, const char *first)
{
    struct area row = take_rows(area, 1);
    put(&row, STYLE_FAINT, "%*s %*s %*s COMMAND", first_width, first, AGE_WIDTH, "FOR", PID_WIDTH,
        "PID");
}

static void draw_process(struct area *row, int64_t age_ns, const struct sb_report_member *member)
{
    put_cell(row, AGE_WIDTH, STYLE_PLAIN, "%s", age_text(age_ns).text);
    put_cell(row, PID_WIDTH, STYLE_PLAIN, "%u", member->pid);
    put(row, STYLE_STRONG, "%s", member->comm);
}

static void draw_label(struct area *row, const struct sb_report_member *member)
{
    if (*member->label && strcmp(member->label, member->comm) != 0)
        put(row, STYLE_FAINT, " (%s)", member->label);
}

static int oldest_first(const void *a, const void *b)
{
    const struct sb_report_holder *first = *(const void *const *)a;
    const struct sb_report_holder *second = *(const void *const *)b;
    if (first->held_ns != second->held_ns)
        return first->held_ns > second->held_ns ? -1 : 1;
    return first->index < second->index ? -1 : 1;
}

int draw_holders(struct area area, const struct pool_report *part, int page)
{
    SB_AUTO_FREE const void **holders = calloc(part->pool->held + 1, sizeof(void *));
    uint32_t count = 0;
    size_t value_width = 0;
    const struct sb_report_holder *holder = NULL;
    while (holders && (holder = report_next(part, SB_ENTRY_HOLDER, holder))) {
        holders[count++] = holder;
        value_width = strlen(holder->value) > value_width ? strlen(holder->value) : value_width;
    }
    struct leaf leaf = draw_title(&area, "HOLDERS", count, page);
    if (!count)
        return leaf.pages;
    qsort(holders, count, sizeof(void *), oldest_first);
    int width = part->pool->slots > 99999 ? 7 : 5;
    if ((int)value_width > width)
        width = value_width < WIDEST_VALUE ? (int)value_width : WIDEST_VALUE;
    draw_headings(&area, width, value_width ? "VALUE" : "SLOT");
    for (uint32_t i = leaf.first; i < leaf.end; i++) {
        holder = holders[i];
        const struct sb_report_member *member = report_member(part, holder->member);
        struct area row = take_rows(&area, 1);
        if (value_width)
            put_cell(&row, width, STYLE_PLAIN, "%s", holder->value);
        else
            put_cell(&row, width, STYLE_PLAIN, "%u", holder->index);
        draw_process(&row, holder->held_ns, member);
        const struct sb_report_member *leftover = NULL;
        while (member->keeper && (leftover = report_next(part, SB_ENTRY_LEFTOVER, leftover)))
            if (leftover->member == member->member)
                put(&row, STYLE_WARNING, " left %s (%u)", leftover->comm, leftover->pid);
        draw_label(&row, member);
    }
    return leaf.pages;
}

int draw_waiters(struct area area, const struct pool_report *part, int page)
{
    struct leaf leaf = draw_title(&area, "WAITERS", part->pool->waiting, page);
    if (part->pool->waiting)
        draw_headings(&area, 5, "PLACE");
    const struct sb_report_waiter *waiter = NULL;
    for (uint32_t i = 0; i < leaf.end && (waiter = report_next(part, SB_ENTRY_WAITER, waiter));
         i++) {
        if (i < leaf.first)
            continue;
        const struct sb_report_member *member = report_member(part, waiter->member);
        struct area row = take_rows(&area, 1);
        put_cell(&row, 5, STYLE_PLAIN, "%u", i + 1);
        draw_process(&row, waiter->waited_ns, member);
        if (waiter->stalled)
            put(&row, STYLE_BAD, " not answering");
        if (waiter->need > 1)
            put(&row, STYLE_WARNING, " wants %u", waiter->need);
        if (*waiter->queue)
            put(&row, STYLE_GOOD, " receives %s", waiter->queue);
        draw_label(&row, member);
    }
    return leaf.pages;
}

struct obituary {
    const struct sb_report_death *death;
    const char *pool;
};

static int latest_first(const void *a, const void *b)
{
    int64_t first = ((const struct obituary *)a)->death->ago_ns;
    int64_t second = ((const struct obituary *)b)->death->ago_ns;
    return (first > second) - (first < second);
}

int draw_deaths(struct area area, const struct reports *reports)
{
    static struct obituary all[2 * SB_MAX_POOLS * SB_DEATHS_KEPT];
    size_t count = 0;
    for (size_t i = 0; i < reports->count; i++) {
        for (struct pool_report part = {0}; report_next_pool(&reports->each[i], &part);) {
            const struct sb_report_death *death = NULL;
            while (count < SB_LENGTH(all) && (death = report_next(&part, SB_ENTRY_DEATH, death)))
                all[count++] = (struct obituary){death, part.pool->name};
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
        put(&row, STYLE_PLAIN, "%s: ", all[i].pool);
        put(&row, STYLE_STRONG, "%s", death->comm);
        put(&row, STYLE_PLAIN, " (%u) %s", death->pid, death->description);
    }
    return (int)count;
}
