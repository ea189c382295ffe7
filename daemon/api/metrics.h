/* The pools' numbers in the Prometheus text format, for `slotbag metrics` and for /metrics. */
#ifndef SB_API_METRICS_H
#define SB_API_METRICS_H

#include "daemon/api/status.h"

/*
 * Always writes every family's heading, in the same order, so that two daemons' texts can be
 * merged. False if it ran out of memory.
 */
bool metrics_write(FILE *file, const struct viewer *viewer);

#endif
