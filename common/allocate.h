/* Reserving part of a file. On tmpfs the memory is charged to the caller's cgroup. */
#ifndef SB_COMMON_ALLOCATE_H
#define SB_COMMON_ALLOCATE_H

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <unistd.h>

#include "common/retry.h"

#define SB_ALLOCATE_STEP (UINT64_C(64) << 20)

/* In steps, since tmpfs undoes a whole call that is interrupted. Sets errno. */
static inline bool sb_allocate(int fd, uint64_t start, uint64_t length)
{
    for (uint64_t done = 0; done < length; done += SB_ALLOCATE_STEP) {
        uint64_t step = length - done < SB_ALLOCATE_STEP ? length - done : SB_ALLOCATE_STEP;
        if (TEMP_FAILURE_RETRY(fallocate(fd, 0, (off_t)(start + done), (off_t)step)) < 0)
            return false;
    }
    return true;
}

#endif
