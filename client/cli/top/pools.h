/* The table of pools. A narrow screen loses the columns that matter least. */
#ifndef SB_TOP_POOLS_H
#define SB_TOP_POOLS_H

#include "client/cli/top/screen.h"
#include "client/cli/top/trend.h"

void draw_pools(struct area area, const struct trends *trends, size_t chosen);

#endif
