#include "client/cli/trace/record.h"

#include "common/clock.h"

const char *outcome_words(int outcome)
{
    switch (-outcome) {
    case 0:
        return "served";
    case ETIMEDOUT:
        return "timed out";
    case EOWNERDEAD:
        return "died waiting";
    case EINPROGRESS:
        return "still waiting";
    case EINTR:
        return "interrupted";
    case ECANCELED:
        return "cancelled";
    case ESHUTDOWN:
        return "pool destroyed";
    default:
        return "failed";
    }
}

int64_t wall_time_ns(int64_t monotonic_ns)
{
    struct timespec wall;
    clock_gettime(CLOCK_REALTIME, &wall);
    return wall.tv_sec * SB_SECOND + wall.tv_nsec - (sb_now_ns() - monotonic_ns);
}
