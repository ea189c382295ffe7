/* SPDX-License-Identifier: MIT */
/* The headline chart: a panel for each comparison that asks for one, as SVG. */
#ifndef BENCH_CHART_H
#define BENCH_CHART_H

#include "comparison.h"

/* The figure is a time, so less is better. */
void chart_add(const char *title, const struct candidate results[], size_t count, int figure);

/* Writes nothing if no panel was added. */
void chart_write(const char *path);

#endif
