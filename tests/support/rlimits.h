/* Limiting what a process may use. */
#ifndef TEST_RLIMITS_H
#define TEST_RLIMITS_H

#include <sys/resource.h>

#include "tests/support/child.h"

/* Sets a soft limit. A PID of 0 is the caller. */
void set_soft_limit(pid_t pid, int resource, rlim_t value);

/* To prepare a daemon with. */
#define FEW_DESCRIPTORS 64
void allow_few_descriptors(void);
void refuse_io_uring(void);
child_step step_spare_descriptors; /* uses up all but this many */

#endif
