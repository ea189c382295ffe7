#include "shm/job_mark.h"

#include <stdint.h>
#include <sys/resource.h>

#define NO_JOB (UINT64_C(1) << 62)

void sb_job_mark_leave(void)
{
    setrlimit(RLIMIT_LOCKS, &(struct rlimit){NO_JOB, RLIM_INFINITY});
}
