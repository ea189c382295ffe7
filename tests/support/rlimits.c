#include "tests/support/rlimits.h"

#include "tests/support/seccomp.h"

void set_soft_limit(pid_t pid, int resource, rlim_t value)
{
    struct rlimit limit = {0};
    assert_int_equal(prlimit(pid, (__rlimit_resource_t)resource, NULL, &limit), 0);
    limit.rlim_cur = value < limit.rlim_max ? value : limit.rlim_max;
    assert_int_equal(prlimit(pid, (__rlimit_resource_t)resource, &limit, NULL), 0);
}

static void set_hard_limit(pid_t pid, int resource, rlim_t value)
{
    struct rlimit limit = {value, value};
    assert_int_equal(prlimit(pid, (__rlimit_resource_t)resource, &limit, NULL), 0);
}

void allow_few_descriptors(void)
{
    set_hard_limit(0, RLIMIT_NOFILE, FEW_DESCRIPTORS);
}

int step_spare_descriptors(struct child_state *state, long spare)
{
    (void)state;
    set_soft_limit(0, RLIMIT_NOFILE, FEW_DESCRIPTORS);
    int taken[FEW_DESCRIPTORS];
    long count = 0;
    while ((taken[count] = dup(STDERR_FILENO)) >= 0)
        count++;
    for (; spare > 0 && count > 0; spare--)
        close(taken[--count]);
    return spare ? -EMFILE : 0;
}

void refuse_io_uring(void)
{
    assert_true(refuse_system_call(SYS_io_uring_setup, EPERM));
}
