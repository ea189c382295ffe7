/* Growing, shrinking, pausing and changing the values of a pool that is in use. */

#include "tests/support/expect.h"
#include "tests/support/mock_command.h"
#include "tests/support/pools.h"

#define SET(...) succeeded(SLOTBAG("set", "p", __VA_ARGS__))

static void expect_nothing_lendable(void)
{
    assert_int_equal(RUN_JOB("p", "-n", "true").status, 75);
}

static void test_growing_serves_those_who_wait(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child first = holder("p", 2);
    struct child pair = waiter("p", 2);
    struct child single = waiter("p", 1);
    SET("--slots", "5");
    EXPECT_DONE(pair);
    EXPECT_DONE(single);
    expect_nothing_lendable();
    EXPECT_STEP(pair, step_return_all, 0);
    EXPECT_STEP(single, step_return_all, 0);
    expect_whole_after(first, "p", 5);
}

static void test_nobody_enters_a_shrunk_pool_until_it_is_under_its_limit(void **state)
{
    (void)state;
    CREATE("p", "slots=4");
    /* Whichever slots come back first, and whether they are returned or reclaimed. */
    for (size_t first = 0; first < 4; first++) {
        SET("--slots", "4");
        struct child holders[4];
        for (size_t i = 0; i < SB_LENGTH(holders); i++)
            holders[(i + first) % 4] = holder("p", 1);
        struct child next = waiter("p", 1);
        SET("--slots", "2");
        assert_int_equal(pool_number("p", "held"), 4);

        EXPECT_STEP(holders[0], step_return, 0);
        kill_process(holders[1].pid);
        EVENTUALLY(pool_number("p", "held") == 2);
        assert_int_equal(pool_number("p", "free"), 0);
        assert_false(child_is_done(next));
        EXPECT_STEP(holders[2], step_return, 0);
        EXPECT_DONE(next);
        expect_nothing_lendable();
        EXPECT_STEP(holders[3], step_return, 0);
        expect_whole_after(next, "p", 2);
    }
}

static void test_a_waiter_hears_that_a_shrunk_pool_can_never_serve_it(void **state)
{
    (void)state;
    CREATE("p", "slots=3");
    struct child first = holder("p", 1);
    struct child greedy = waiter("p", 3);
    struct program job = START_RUN("p", "--take", "3", "true");
    EVENTUALLY(pool_number("p", "waiting") == 2);
    struct child modest = waiter("p", 2);
    SET("--slots", "2");
    struct step_result refusal = child_finish(greedy);
    assert_int_equal(refusal.rc, -EINVAL);
    ASSERT_CONTAINS(refusal.errmsg, "only 2 slots");
    assert_int_equal(program_finish(job).status, 125);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(modest);
}

static void test_an_added_value_goes_to_a_waiter(void **state)
{
    (void)state;
    CREATE("p", "values=old");
    holder("p", 1);
    START_RUN("p", "mock-command");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    SET("--values", "new,old");
    assert_string_equal(mock_command_await().value, "new");
    expect_nothing_lendable();
}

static void test_a_withdrawn_value_is_never_lent_again(void **state)
{
    (void)state;
    CREATE("p", "values=0-3");
    SET("--values", "0,2,3");
    assert_string_equal(lendable_values(), "0,2,3");
    struct child owner = holder("p", 3);
    SET("--values", "3,0");
    EXPECT_HOLDS("p", owner.pid, 3);
    kill_process(owner.pid);
    EVENTUALLY(pool_number("p", "held") == 0);
    assert_string_equal(lendable_values(), "0,3");
}

static void test_a_holder_keeps_its_value_when_that_is_replaced(void **state)
{
    (void)state;
    CREATE("p", "values=failing");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_borrow(pool, 0, &lease));
    struct child next = waiter("p", 1);
    SET("--values", "spare");
    expect_nothing_lendable();
    assert_string_equal(lease.value, "failing");
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_string_equal(EXPECT_DONE(next).value, "spare");
}

static void test_a_value_that_is_put_back_while_held_is_not_doubled(void **state)
{
    (void)state;
    CREATE("p", "values=a");
    struct child owner = holder("p", 1);
    SET("--values", "b,c");
    SET("--values", "c,b,a");
    assert_string_equal(lendable_values(), "b,c");
    EXPECT_STEP(owner, step_return, 0);
    assert_string_equal(lendable_values(), "a,b,c");
}

static void test_holders_count_against_a_values_reduced_shares(void **state)
{
    (void)state;
    CREATE("p", "values=a,a,a");
    struct child owner = holder("p", 2);
    SET("--values", "a,b,b,b");
    assert_null(strchr(lendable_values(), 'a'));
    EXPECT_STEP(owner, step_return, 0);
    assert_string_equal(lendable_values(), "b,b,b");
    EXPECT_STEP(owner, step_return, 0);
    assert_string_equal(lendable_values(), "a,b,b,b");
}

static void test_a_waiting_job_gets_the_variable_as_it_is_now(void **state)
{
    (void)state;
    CREATE("p", "values=a", "env=OLD");
    struct child owner = holder("p", 1);
    struct program job = START_RUN("p", "sh", "-c", "echo $OLD/$NEW");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    SET("--env", "NEW");
    EXPECT_STEP(owner, step_return, 0);
    assert_string_equal(succeeded(program_finish(job)).out, "/a\n");
}

static void test_a_refused_change_changes_nothing(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    static const char *const changes[][2] = {
        {"--slots", "3"}, {"--size", "4K"}, {"--values", ""}, {"--values", "9-1"}, {"--env", "1X"},
    };
    for (size_t i = 0; i < SB_LENGTH(changes); i++) {
        struct result result =
            SLOTBAG("set", "p", "--fair", "strict", changes[i][0], changes[i][1]);
        assert_int_not_equal(result.status, 0);
        ASSERT_CONTAINS(result.err, changes[i][0] + strlen("--"));
    }
    assert_string_equal(lendable_values(), "a,b");
    assert_string_equal(text_field(pool_json("p"), "fair"), "eventual");
    ASSERT_CONTAINS(SLOTBAG("set", "absent", "--slots", "1").err, "no pool 'absent'");
    ASSERT_CONTAINS(SLOTBAG("pause", "absent").err, "no pool 'absent'");
}

static void test_a_paused_pool_lends_nothing_until_it_is_resumed(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c");
    struct child tidy = holder("p", 1);
    struct child victim = holder("p", 1);
    succeeded(SLOTBAG("pause", "p"));
    succeeded(SLOTBAG("pause", "p"));
    assert_true(json_is_true(json_object_get(pool_json("p"), "paused")));
    assert_int_equal(pool_number("p", "held"), 2);
    struct child next = waiter("p", 3);

    EXPECT_STEP(tidy, step_return, 0);
    struct step_result refusal = child_do(tidy, step_borrow, 0);
    assert_int_equal(refusal.rc, -EAGAIN);
    ASSERT_CONTAINS(refusal.errmsg, "paused");
    kill_process(victim.pid);
    SET("--values", "a,b,c,d");
    EVENTUALLY(pool_number("p", "held") == 0);
    expect_nothing_lendable();
    assert_false(child_is_done(next));

    succeeded(SLOTBAG("resume", "p"));
    EXPECT_DONE(next);
    expect_whole_after(next, "p", 4);
}

static void test_a_pause_takes_back_what_a_multi_slot_waiter_was_offered(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child first = holder("p", 1);
    struct child multi_slot_waiter = waiter("p", 2);
    succeeded(SLOTBAG("pause", "p"));
    EXPECT_STEP(first, step_return, 0);
    assert_int_equal(pool_number("p", "waiting"), 1);
    assert_int_equal(pool_number("p", "held"), 0);
    succeeded(SLOTBAG("resume", "p"));
    EXPECT_DONE(multi_slot_waiter);
}

static void test_changes_and_a_pause_outlive_the_daemon(void **state)
{
    (void)state;
    CREATE("p", "values=failing");
    struct child owner = holder("p", 1);
    SET("--values", "a,b");
    succeeded(SLOTBAG("pause", "p"));
    kill_process(daemon_pid());
    EXPECT_STEP(owner, step_return, 0);
    assert_int_equal(child_do(owner, step_borrow, 0).rc, -EAGAIN);
    assert_string_equal(lendable_values(), "");
    succeeded(SLOTBAG("resume", "p"));
    assert_string_equal(lendable_values(), "a,b");
}

static void test_resizing_leaves_held_buffers_alone(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "size=8K");
    struct child owner = child_start("p");
    for (int i = 0; i < 3; i++) {
        EXPECT_STEP(owner, step_borrow, 0);
        EXPECT_STEP(owner, step_fill, 'a' + i);
    }
    SET("--slots", "1");
    SET("--slots", "40");
    for (int i = 0; i < 37; i++) {
        EXPECT_STEP(owner, step_borrow, 0);
        EXPECT_STEP(owner, step_fill, 'z');
    }
    for (int i = 39; i >= 0; i--) {
        EXPECT_STEP(owner, step_is_filled, i < 3 ? 'a' + i : 'z');
        EXPECT_STEP(owner, step_return, 0);
    }
    assert_whole("p", 40);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_growing_serves_those_who_wait),
        JOB_TEST(test_nobody_enters_a_shrunk_pool_until_it_is_under_its_limit),
        JOB_TEST(test_a_waiter_hears_that_a_shrunk_pool_can_never_serve_it),
        JOB_TEST(test_an_added_value_goes_to_a_waiter),
        JOB_TEST(test_a_withdrawn_value_is_never_lent_again),
        JOB_TEST(test_a_holder_keeps_its_value_when_that_is_replaced),
        JOB_TEST(test_a_value_that_is_put_back_while_held_is_not_doubled),
        JOB_TEST(test_holders_count_against_a_values_reduced_shares),
        JOB_TEST(test_a_waiting_job_gets_the_variable_as_it_is_now),
        JOB_TEST(test_a_refused_change_changes_nothing),
        JOB_TEST(test_a_paused_pool_lends_nothing_until_it_is_resumed),
        JOB_TEST(test_a_pause_takes_back_what_a_multi_slot_waiter_was_offered),
        JOB_TEST(test_changes_and_a_pause_outlive_the_daemon),
        JOB_TEST(test_resizing_leaves_held_buffers_alone),
    };
    return RUN_ONCE(tests);
}
