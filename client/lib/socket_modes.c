#include "client/lib/socket_modes.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/time.h>

#include "client/lib/linkage.h"

#define EARLY_REPEATS 16
/* A prime, so as not to keep missing the same step of a program's loop. */
#define LONGEST_GAP 1021

static _Atomic bool inspects_always; /* relaxed: it publishes nothing */

static bool is_due(uint64_t repeats)
{
    if (repeats < LONGEST_GAP)
        return repeats <= EARLY_REPEATS || (repeats & (repeats - 1)) == 0;
    return repeats % LONGEST_GAP == 0;
}

bool sb_inspection_is_due(uint64_t *repeats_of_connection)
{
    static SB_THREAD_LOCAL uint64_t repeats_of_thread;
    bool for_thread = is_due(++repeats_of_thread);
    bool for_connection = is_due(++*repeats_of_connection);
    return for_thread || for_connection ||
           atomic_load_explicit(&inspects_always, memory_order_relaxed);
}

void sb_inspect_always(void)
{
    atomic_store_explicit(&inspects_always, true, memory_order_relaxed);
}

bool sb_modes_set(int fd, bool nonblocking)
{
    static const struct timeval no_timeout;
    return fcntl(fd, F_SETFL, nonblocking ? O_NONBLOCK : 0) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &no_timeout, sizeof(no_timeout)) == 0 &&
           setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &no_timeout, sizeof(no_timeout)) == 0;
}

static bool has_no_timeout(int fd, int option)
{
    struct timeval timeout;
    return getsockopt(fd, SOL_SOCKET, option, &timeout, &(socklen_t){sizeof(timeout)}) == 0 &&
           !timeout.tv_sec && !timeout.tv_usec;
}

static bool are_as_lent(int fd, bool nonblocking)
{
    return (fcntl(fd, F_GETFL) & (O_NONBLOCK | O_ASYNC)) == (nonblocking ? O_NONBLOCK : 0) &&
           has_no_timeout(fd, SO_RCVTIMEO) && has_no_timeout(fd, SO_SNDTIMEO);
}

bool sb_modes_inspect(int fd, bool nonblocking)
{
    if (!atomic_load_explicit(&inspects_always, memory_order_relaxed) &&
        are_as_lent(fd, nonblocking))
        return true;
    sb_inspect_always();
    return sb_modes_set(fd, nonblocking);
}
