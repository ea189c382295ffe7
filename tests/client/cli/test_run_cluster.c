/* Jobs on a host that has yet to claim the slots that they need. */
#include "tests/support/cluster.h"

static void test_a_job_that_does_not_wait_gets_a_slot_that_nobody_holds(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("a", etcd, "slots=1");
    assert_string_equal(succeeded(SLOTBAG("run", "p", "-n", "--", "true")).err, "");
    JOIN_CLUSTER("b", etcd, "slots=1");
    assert_string_equal(succeeded(SLOTBAG("run", "p", "-n", "--", "true")).err, "");

    holder("p", 1);
    on_host("a");
    expect_failure(SLOTBAG("run", "p", "-n", "--", "true"), 75, "b has 1");
}

static void test_a_job_says_where_the_slots_are_only_if_it_has_to_wait(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("a", etcd, "slots=1");
    assert_string_equal(succeeded(SLOTBAG("run", "p", "--", "true")).err, "");
    struct child far = holder("p", 1);
    JOIN_CLUSTER("b", etcd, "slots=1");

    struct program job = START(built("bin/slotbag"), "run", "p", "--", "true");

    AWAIT_TEXT(job.err_path, "a has 1");
    EXPECT_STEP(far, step_return, 0);
    succeeded(program_finish(job));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_job_that_does_not_wait_gets_a_slot_that_nobody_holds),
        TEST(test_a_job_says_where_the_slots_are_only_if_it_has_to_wait),
    };
    return RUN_ONCE(tests);
}
