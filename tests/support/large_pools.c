#include "tests/support/large_pools.h"

#include <pthread.h>
#include <sys/stat.h>

#include "tests/support/expect.h"
#include "tests/support/rlimits.h"

void cap_daemon(void)
{
    set_soft_limit(0, RLIMIT_CPU, CPU_SECONDS);
    if (!SHADOWED)
        set_soft_limit(0, RLIMIT_DATA, 128 * MIB);
}

int try_create(const char *name, const char *setting, const char *another)
{
    return slotbag_create(name, (const char *const[]){setting, another, NULL});
}

size_t files_of(const char *pool)
{
    return count_paths(bag_path(format("pools/%s.*", pool)));
}

int step_borrow_all(struct child_state *state, long unused)
{
    (void)unused;
    int count = 0;
    for (struct slotbag_lease lease; slotbag_borrow(state->pool, 0, &lease) == 0;)
        count++;
    return count;
}

static pthread_t threads[MOST_WAITERS];
static size_t thread_count;

static void *borrow_and_return(void *pool)
{
    struct slotbag_lease lease;
    int rc = slotbag_borrow(pool, -1, &lease);
    return (void *)(intptr_t)(rc < 0 ? rc : slotbag_return(pool, &lease));
}

static int step_start_waiters(struct child_state *state, long count)
{
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, MIB / 4);
    int rc = 0;
    for (long i = 0; rc == 0 && i < count; i++)
        rc = pthread_create(&threads[thread_count++], &small, borrow_and_return, state->pool);
    pthread_attr_destroy(&small);
    return -rc;
}

int step_join_waiters(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    int served = 0;
    for (size_t i = 0; i < thread_count; i++) {
        void *failure = NULL;
        served += pthread_join(threads[i], &failure) == 0 && !failure;
    }
    return served;
}

struct child crowd_of_waiters(const char *pool, uint32_t count)
{
    struct sb_bag bag = map_segment(pool);
    struct child crowd = child_start(pool);
    EXPECT_STEP(crowd, step_start_waiters, count);
    EVENTUALLY(waiters_in(&bag) == count);
    return crowd;
}

size_t bytes_used_by(const char *pool)
{
    static const char *const suffixes[] = {"segment", "members", "pool"};
    size_t bytes = 0;
    for (size_t i = 0; i < SB_LENGTH(suffixes); i++) {
        struct stat status;
        assert_int_equal(stat(bag_path(format("pools/%s.%s", pool, suffixes[i])), &status), 0);
        bytes += (size_t)status.st_blocks * 512;
    }
    return bytes;
}
