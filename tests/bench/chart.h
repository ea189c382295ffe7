/* SPDX-License-Identifier: MIT */
/* The headline chart: a panel for each contest that asks for one, as SVG. */
#ifndef BENCH_CHART_H
#define BENCH_CHART_H

#include "contest.h"

/* The figure is a time, so less is better. */
void chart_add(const char *title, const struct contender results[], size_t count, int figure);

/* Writes nothing if no panel was added. */
void chart_write(const char *path);

#endif
