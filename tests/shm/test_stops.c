/* Slow is not dead: a stopped process keeps what it holds, and holds up nobody else. */
#include "shm/cell.h"
#include "tests/support/expect.h"
#include "tests/support/workload.h"

static void test_a_holder_stopped_for_ten_seconds_keeps_its_buffer(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64K");
    struct child slow = holder("p", 1);
    EXPECT_STEP(slow, step_fill, 's');
    stop_process(slow.pid);

    assert_int_equal(child_do(child_start("p"), step_borrow, 10000).rc, -ETIMEDOUT);

    continue_process(slow.pid);
    EXPECT_STEP(slow, step_is_filled, 's');
    expect_whole_after(slow, "p", 1);
}

static void assert_stopped_waiters_are_passed(const char *setting, size_t stopped)
{
    CREATE("p", "slots=1", setting);
    struct child first = holder("p", 1);
    struct child line[2 * SB_FRONT_WAITERS];
    for (size_t i = 0; i < stopped; i++)
        line[i] = waiter("p", 1);
    struct child awake = waiter("p", 1);
    for (size_t i = 0; i < stopped; i++)
        stop_process(line[i].pid);
    stop_process(daemon_pid()); /* the waiters must manage by themselves */

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(awake);

    /* Having been passed over, they have lost neither their wait nor the slot. */
    for (size_t i = 0; i < stopped; i++) {
        continue_process(line[i].pid);
        EXPECT_STEP(i ? line[i - 1] : awake, step_return, 0);
        EXPECT_DONE(line[i]);
    }
}

static void test_a_stopped_waiter_loses_its_offer(void **state)
{
    (void)state;
    assert_stopped_waiters_are_passed("fair=strict", 1);
}

static void test_a_stopped_waiter_swallows_no_wake_up_for_good(void **state)
{
    (void)state;
    assert_stopped_waiters_are_passed("patience=1h", 1);
}

static void test_a_long_sleeper_is_served_from_behind_stopped_waiters(void **state)
{
    (void)state;
    assert_stopped_waiters_are_passed("fair=strict", SB_FRONT_WAITERS + 2);
}

static void test_a_stopped_multi_slot_waiter_gives_up_its_offers(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child first = holder("p", 2);
    struct child multi_slot_waiter = waiter("p", 2);
    struct child single = waiter("p", 1);
    stop_process(multi_slot_waiter.pid);

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(single);

    continue_process(multi_slot_waiter.pid);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_STEP(single, step_return, 0);
    EXPECT_DONE(multi_slot_waiter);
    expect_whole_after(multi_slot_waiter, "p", 2);
}

static void test_one_who_never_waits_gets_past_a_stopped_waiter(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child first = holder("p", 1);
    stop_process(waiter("p", 1).pid);
    stop_process(daemon_pid());
    EXPECT_STEP(first, step_return, 0);
    EVENTUALLY(child_do(first, step_borrow, 0).rc == 0);
}

static void test_borrowing_goes_on_while_the_daemon_is_stopped(void **state)
{
    (void)state;
    struct workload *workload = workload_prepare("eventual");
    workload_start_children(workload);
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    workload_await(workload, 200);
    workload_stop_children(workload);
    continue_process(daemon);
    workload_check(workload);
    assert_int_equal(daemon_pid(), daemon);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_holder_stopped_for_ten_seconds_keeps_its_buffer),
        TEST(test_a_stopped_waiter_loses_its_offer),
        TEST(test_a_stopped_waiter_swallows_no_wake_up_for_good),
        TEST(test_a_long_sleeper_is_served_from_behind_stopped_waiters),
        TEST(test_a_stopped_multi_slot_waiter_gives_up_its_offers),
        TEST(test_one_who_never_waits_gets_past_a_stopped_waiter),
        TEST(test_borrowing_goes_on_while_the_daemon_is_stopped),
    };
    return RUN_ONCE(tests);
}
