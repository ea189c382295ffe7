/* What `top` shows. */
#ifndef SB_TOP_VIEW_H
#define SB_TOP_VIEW_H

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

#endif
