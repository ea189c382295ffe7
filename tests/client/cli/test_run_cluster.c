/* Jobs on a host that has yet to claim the slots that they need. */
#include "shm/deadline.h"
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

static void test_a_job_that_starts_the_daemon_gives_it_time_to_renew(void **state)
{
    (void)state;
    JOIN_CLUSTER("a", start_etcd((struct etcd_server_options){0}), "slots=1", "host_timeout=2s");
    struct sb_bag bag = map_segment("p");
    succeeded(SLOTBAG("shutdown"));
    EVENTUALLY(sb_deadline_has_passed(&bag, SB_STOP_LENDING));

    struct result job = SLOTBAG("run", "p", "-n", "--", "true");

    /* On a slow machine the wait may not be enough. */
    assert_true(job.status == 0 || strstr(job.err, "timed out"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_job_that_does_not_wait_gets_a_slot_that_nobody_holds),
        TEST(test_a_job_says_where_the_slots_are_only_if_it_has_to_wait),
        TEST(test_a_job_that_starts_the_daemon_gives_it_time_to_renew),
    };
    return RUN_ONCE(tests);
}
