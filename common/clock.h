/* Time in nanoseconds. Durations are by the monotonic clock, and only stamps by the wall clock. */
#ifndef SB_COMMON_CLOCK_H
#define SB_COMMON_CLOCK_H

#include <stdint.h>
#include <time.h>

#define SB_US INT64_C(1000)
#define SB_MS INT64_C(1000000)
#define SB_SECOND INT64_C(1000000000)

static inline int64_t sb_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SB_SECOND + now.tv_nsec;
}

static inline int64_t sb_wall_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * SB_SECOND + now.tv_nsec;
}

static inline struct timespec sb_timespec(int64_t ns)
{
    return (struct timespec){.tv_sec = ns / SB_SECOND, .tv_nsec = ns % SB_SECOND};
}

static inline int sb_ms_until(int64_t deadline_ns)
{
    int64_t left_ns = deadline_ns - sb_now_ns();
    return left_ns > 0 ? (int)((left_ns + SB_MS - 1) / SB_MS) : 0;
}

/* Never 0. It starts from the clock, so as not to repeat the numbers of the last daemon. */
static inline uint32_t sb_next_serial(void)
{
    static uint32_t last;
    if (!last)
        last = (uint32_t)(sb_now_ns() / SB_US);
    return ++last ? last : ++last;
}

#endif
