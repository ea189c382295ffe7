/* Repeating a call that a signal has interrupted. glibc has this, and musl does not. */
#ifndef SB_COMMON_RETRY_H
#define SB_COMMON_RETRY_H

#include <errno.h>
#include <unistd.h>

#ifndef TEMP_FAILURE_RETRY
#define TEMP_FAILURE_RETRY(call)                                                                   \
    ({                                                                                             \
        long sb_outcome = (call);                                                                  \
        while (sb_outcome == -1 && errno == EINTR)                                                 \
            sb_outcome = (call);                                                                   \
        sb_outcome;                                                                                \
    })
#endif

#endif
