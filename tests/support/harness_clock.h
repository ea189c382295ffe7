/* For the one file of a suite that uses harness.h: puts its workers on the harness's clock. */
#ifndef TEST_HARNESS_CLOCK_H
#define TEST_HARNESS_CLOCK_H

#include <linux/futex.h>
#include <sys/syscall.h>

#include "tests/support/harness.h"
#include "tests/support/system_call.h"

__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *now)
{
    return harness_clock(now) ? 0 : (int)syscall(SYS_clock_gettime, clock, now);
}

/* A watcher sleeps for a length of time, which the kernel would measure by the real clock. */
__attribute__((visibility("default"), no_sanitize_address)) long syscall(long number, ...)
{
    va_list arguments;
    va_start(arguments, number);
    struct system_call call = system_call_of(number, arguments);
    va_end(arguments);

    const struct timespec *length = (const struct timespec *)call.given[3];
    struct timespec now;
    if (number != SYS_futex || (int)call.given[1] != FUTEX_WAIT || !length || !harness_clock(&now))
        return make_system_call(call);
    struct timespec until =
        sb_timespec((now.tv_sec + length->tv_sec) * SB_SECOND + now.tv_nsec + length->tv_nsec);
    return make_system_call((struct system_call){number,
                                                 {call.given[0], FUTEX_WAIT_BITSET, call.given[2],
                                                  (long)&until, 0, FUTEX_BITSET_MATCH_ANY}});
}

#endif
