#include "shm/loop.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"

static _Atomic uint32_t *word_of(const struct sb_bag *bag, uint32_t member)
{
    return &bag->segment->cells[member % SB_CELLS_PER_BLOCK].loop_wakeups;
}

static uint32_t bit_of(uint32_t member)
{
    return 1u << (member / SB_CELLS_PER_BLOCK % 32);
}

uint32_t sb_loop_wakeups(const struct sb_bag *bag, uint32_t member)
{
    return atomic_load(word_of(bag, member));
}

void sb_loop_sleep(const struct sb_bag *bag, uint32_t member, uint32_t wakeups, int64_t until_ns)
{
    /* Returns may rely on this thread, and the program's clock may be a fake. */
    struct timespec until = {0};
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &until);
    until = sb_timespec(until.tv_sec * SB_SECOND + until.tv_nsec + MAX(until_ns - sb_now_ns(), 0));
    syscall(SYS_futex, word_of(bag, member), FUTEX_WAIT_BITSET, wakeups, &until, NULL,
            bit_of(member));
}

long sb_loop_wake(const struct sb_bag *bag, uint32_t member_or_loop)
{
    uint32_t member = member_or_loop % SB_MAX_MEMBERS;
    atomic_fetch_add(word_of(bag, member), 1);
    return syscall(SYS_futex, word_of(bag, member), FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL,
                   bit_of(member));
}
