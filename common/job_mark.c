#include "common/job_mark.h"

#include <sys/random.h>

#include "common/clock.h"

#define MARKED (UINT64_C(1) << 62)
#define OF_DAEMON (UINT64_C(1) << 61)
#define NO_JOB (MARKED | OF_DAEMON)
#define HIGHEST_MARK (2 * MARKED - 1)
#define INNER_BITS 17
#define OUTERMOST_BITS 27
#define OUTERMOST_SHIFT (2 * INNER_BITS)

static uint64_t low_bits(int count)
{
    return (UINT64_C(1) << count) - 1;
}

static struct rlimit own_limit(void)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_LOCKS, &limit);
    return limit;
}

static bool has_room(struct rlimit limit)
{
    return limit.rlim_max >= HIGHEST_MARK;
}

/* Where there is no room for marks, a daemon is known by a soft limit just below the hard one. */
uint64_t sb_job_mark_from_limit(struct rlimit limit)
{
    if (!has_room(limit) && limit.rlim_cur + 1 == limit.rlim_max)
        return NO_JOB;
    return limit.rlim_cur >= MARKED && limit.rlim_cur <= HIGHEST_MARK ? limit.rlim_cur : 0;
}

static bool is_of_a_job(uint64_t mark)
{
    return mark >> OUTERMOST_SHIFT & low_bits(OUTERMOST_BITS);
}

/* How many low bits a job's mark leaves to the jobs inside it. */
static int spare_bits(uint64_t mark)
{
    if (mark & low_bits(INNER_BITS))
        return 0;
    return mark & low_bits(OUTERMOST_SHIFT) ? INNER_BITS : OUTERMOST_SHIFT;
}

/* Not from the PID, which is the same in one container as in the next. Never 0. */
static uint64_t random_field(int bits)
{
    uint64_t number = 0;
    if (getrandom(&number, sizeof(number), GRND_NONBLOCK) != sizeof(number))
        number = (uint64_t)sb_now_ns();
    return 1 + number % low_bits(bits);
}

uint64_t sb_job_mark_new(void)
{
    struct rlimit limit = own_limit();
    if (!has_room(limit))
        return 0;
    uint64_t outer = sb_job_mark_from_limit(limit);
    if (!is_of_a_job(outer))
        return MARKED | (outer & OF_DAEMON) | random_field(OUTERMOST_BITS) << OUTERMOST_SHIFT;
    int shift = spare_bits(outer) == OUTERMOST_SHIFT ? INNER_BITS : 0;
    return (outer & ~low_bits(INNER_BITS)) | random_field(INNER_BITS) << shift;
}

void sb_job_mark_enter(uint64_t mark)
{
    struct rlimit limit = own_limit();
    if (!mark && sb_job_mark_from_limit(limit) != NO_JOB)
        return;
    limit.rlim_cur = mark ? mark : limit.rlim_max;
    setrlimit(RLIMIT_LOCKS, &limit);
}

void sb_job_mark_leave(void)
{
    struct rlimit limit = own_limit();
    limit.rlim_cur = has_room(limit) ? NO_JOB : limit.rlim_max - (limit.rlim_max > 0);
    setrlimit(RLIMIT_LOCKS, &limit);
}

bool sb_job_mark_covers(uint64_t job, uint64_t mark)
{
    return is_of_a_job(job) && (job ^ mark) >> spare_bits(job) == 0;
}

bool sb_job_mark_has_left(uint64_t job, uint64_t mark)
{
    return mark & OF_DAEMON && (job ^ mark) >> OUTERMOST_SHIFT;
}
