#include "daemon/os/descriptors.h"

#include <poll.h>
#include <sys/resource.h>

#include "common/cleanup.h"
#include "common/limits.h"

#define WORKING_DESCRIPTORS 12u /* opened and closed again within one request */

struct connection_counts connection_counts;
static uint32_t descriptor_limit;

void descriptors_raise_limit(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    getrlimit(RLIMIT_NOFILE, &limit);
    descriptor_limit = limit.rlim_cur < INT32_MAX ? (uint32_t)limit.rlim_cur : INT32_MAX;
}

uint32_t descriptors_connection_limit(void)
{
    return sb_min(MAX_CONNECTIONS, descriptor_limit / 8);
}

static uint32_t count_open_below(uint32_t end)
{
    struct pollfd batch[256];
    uint32_t open_count = 0;
    for (uint32_t first = 0; first < end; first += SB_LENGTH(batch)) {
        uint32_t count = sb_min(end - first, SB_LENGTH(batch));
        for (uint32_t i = 0; i < count; i++)
            batch[i] = (struct pollfd){.fd = (int)(first + i)};
        poll(batch, count, 0);
        for (uint32_t i = 0; i < count; i++)
            open_count += !(batch[i].revents & POLLNVAL);
    }
    return open_count;
}

/*
 * The kernel gives out the lowest free number, so they need counting only near the limit. The
 * request's own may lie above the highest that is kept.
 */
int descriptors_check(int fd, struct sb_error *error)
{
    static uint32_t highest;
    uint32_t reserve = 2 * descriptors_connection_limit() + WORKING_DESCRIPTORS;
    highest = (uint32_t)fd > highest ? (uint32_t)fd : highest;
    if (highest + WORKING_DESCRIPTORS + reserve < descriptor_limit)
        return 0;
    uint32_t kept = count_open_below(sb_min(highest + reserve, descriptor_limit)) -
                    connection_counts.silent - connection_counts.unread;
    if (kept + reserve <= descriptor_limit)
        return 0;
    return sb_fail(error, -EMFILE, "the daemon is out of descriptors; its limit (ulimit -n) is %u",
                   descriptor_limit);
}
