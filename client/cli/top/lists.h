/* The lists of processes: holders by age, waiters in order, and the latest deaths. */
#ifndef SB_TOP_LISTS_H
#define SB_TOP_LISTS_H

#include "client/cli/report.h"
#include "client/cli/top/screen.h"

/* Each gives how many pages it has. */
int draw_holders(struct area area, const struct pool_report *part, int page);
int draw_waiters(struct area area, const struct pool_report *part, int page);

/* Of all pools. Gives how many there are, even if the area is empty. */
int draw_deaths(struct area area, const struct reports *reports);

#endif
