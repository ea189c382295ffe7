/* For the one file of a suite that uses harness.h: puts its workers on the harness's clock. */
#ifndef TEST_HARNESS_CLOCK_H
#define TEST_HARNESS_CLOCK_H

#include <dlfcn.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include "tests/support/harness.h"

__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *now)
{
    return harness_clock(now) ? 0 : (int)syscall(SYS_clock_gettime, clock, now);
}

/* A watcher sleeps for a length of time, which the kernel would measure by the real clock. */
__attribute__((visibility("default"), no_sanitize_address)) long syscall(long number, ...)
{
    static typeof(syscall) *libcs;
    if (!libcs)
        libcs = dlsym(RTLD_NEXT, "syscall");
    long given[6];
    va_list arguments;
    va_start(arguments, number);
    for (size_t i = 0; i < SB_LENGTH(given); i++)
        given[i] = va_arg(arguments, long);
    va_end(arguments);

    const struct timespec *length = (const struct timespec *)given[3];
    struct timespec now;
    if (number != SYS_futex || (int)given[1] != FUTEX_WAIT || !length || !harness_clock(&now))
        return libcs(number, given[0], given[1], given[2], given[3], given[4], given[5]);
    struct timespec until =
        sb_timespec((now.tv_sec + length->tv_sec) * SB_SECOND + now.tv_nsec + length->tv_nsec);
    return libcs(number, given[0], FUTEX_WAIT_BITSET, given[2], &until, NULL,
                 FUTEX_BITSET_MATCH_ANY);
}

#endif
