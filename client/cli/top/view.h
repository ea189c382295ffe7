/* What `top` shows, and the parts of the screen that show it. */
#ifndef SB_TOP_VIEW_H
#define SB_TOP_VIEW_H

#include "client/cli/top/screen.h"
#include "client/cli/top/trend.h"

struct view {
    struct reports reports;
    struct trends trends;
    int64_t reported_ns;
    struct sb_error trouble; /* with the last try at a report, or "" */
    bool stale;              /* since that try gave nothing */
    size_t chosen;           /* of the trends */
    int page;                /* of its holders and waiters */
    bool frozen;
};

/* Brings `page` back within what there is to show. */
void view_draw(struct view *view);

void draw_pools(struct area area, const struct view *view);
void draw_waits(struct area area, const struct trend *trend);
/* A column for each of the latest refreshes, on a scale from 1 microsecond to 100 seconds. */
void draw_wait_graph(struct area area, const struct trend *trend);

/* Each gives how many pages it has. */
int draw_holders(struct area area, const struct pool_report *part, int page);
int draw_waiters(struct area area, const struct pool_report *part, int page);

/* Of all pools. Gives how many there are, even if the area is empty. */
int draw_deaths(struct area area, const struct view *view);

#endif
