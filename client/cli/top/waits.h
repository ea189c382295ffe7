/* One pool's waits: percentiles, and a graph of the worst. */
#ifndef SB_TOP_WAITS_H
#define SB_TOP_WAITS_H

#include "client/cli/top/screen.h"
#include "client/cli/top/trend.h"

void draw_waits(struct area area, const struct trend *trend);
/* A column for each of the latest refreshes, on a scale from 1 microsecond to 100 seconds. */
void draw_wait_graph(struct area area, const struct trend *trend);

#endif
