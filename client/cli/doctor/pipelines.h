/* Finds a pool with queues in which no buffer can come free, because its stages all wait. */
#ifndef SB_DOCTOR_PIPELINES_H
#define SB_DOCTOR_PIPELINES_H

#include "client/cli/report.h"

/* False if it has reported one. */
bool doctor_check_pipeline(const struct pool_report *part);

#endif
