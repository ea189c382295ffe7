#include "tests/support/life.h"

#include <string.h>

struct slotbag_lease borrowed(struct slotbag *pool)
{
    struct slotbag_lease lease = {0};
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &lease));
    return lease;
}

void expect_timeout_for(struct slotbag *pool, const char *cause)
{
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    struct slotbag_lease lease;
    do
        assert_int_equal(slotbag_borrow(pool, 10, &lease), -ETIMEDOUT);
    while (!strstr(slotbag_errmsg(), cause) && sb_now_ns() < give_up_ns);
    ASSERT_CONTAINS(slotbag_errmsg(), cause);
}

void restart_daemon(void)
{
    pid_t old = daemon_pid();
    kill_process(old);
    assert_int_not_equal(daemon_pid(), old);
}

int step_discard(struct role *role, long unused)
{
    (void)unused;
    return slotbag_discard(role->pool, &role->leases[--role->held]);
}
