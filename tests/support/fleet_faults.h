/* What goes wrong in the cluster's soak, and what its operators change meanwhile. */
#ifndef TEST_FLEET_FAULTS_H
#define TEST_FLEET_FAULTS_H

#include <stdbool.h>
#include <stdint.h>

/* At random for this long, and then undoes them all. Only a long run reboots hosts. */
void fleet_inject_faults(int64_t duration_ns, bool is_long_run);

#endif
