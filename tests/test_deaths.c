/* Whoever dies, its slots come back and nobody behind it is stuck. */
#include <string.h>

#include "tests/support/actor.h"

static void test_killed_holder_frees_its_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    daemon_pid();
    struct actor victim = holder("p", 1);
    struct actor next = waiter("p", 1);

    kill_process(victim.pid);

    struct report served = actor_finish(next);
    assert_int_equal(served.rc, 0);
    assert_int_equal(served.flags, SLOTBAG_OWNER_DIED);
    EVENTUALLY(strstr(daemon_log(), format("(pid %d) was killed by SIGKILL", victim.pid)));
    ASSERT_OK(actor_do(next, step_return, 0).rc);
    assert_whole("p", 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_killed_holder_frees_its_slot),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
