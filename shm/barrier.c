#include "shm/barrier.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"

#define TWO_TICKS_NS (21 * SB_MS) /* at HZ=100 */

bool sb_barrier_is_forbidden(void)
{
    static _Atomic enum {
        UNREAD,
        ALLOWED,
        FORBIDDEN
    } answer;
    if (answer == UNREAD) {
        const char *mode = secure_getenv(SB_BIAS_VARIABLE);
        answer = mode && *mode && strcmp(mode, SB_BIAS_FORCED) != 0 ? FORBIDDEN : ALLOWED;
    }
    return answer == FORBIDDEN;
}

static bool call_membarrier(int command)
{
    int saved = errno;
    bool done = !sb_barrier_is_forbidden() && syscall(SYS_membarrier, command, 0, 0) == 0;
    errno = saved;
    return done;
}

bool sb_barrier_register(void)
{
    return call_membarrier(MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED);
}

bool sb_barrier_all_threads(void)
{
    return call_membarrier(MEMBARRIER_CMD_GLOBAL_EXPEDITED);
}

/* Not libc's sleep, which is a cancellation point. */
void sb_barrier_by_waiting(void)
{
    int64_t until_ns = sb_now_ns() + TWO_TICKS_NS;
    struct timespec until = sb_timespec(until_ns);
    while (sb_now_ns() < until_ns)
        syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
}
