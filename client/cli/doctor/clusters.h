#ifndef SB_DOCTOR_CLUSTERS_H
#define SB_DOCTOR_CLUSTERS_H

#include "client/cli/report.h"

/* True if it found nothing wrong, as for any pool that is not in a cluster. */
bool doctor_check_cluster(const struct pool_report *part);

#endif
