/* How the policy backs off and recovers when slots cannot be made. */
#include "tests/daemon/pool/policy_sim.h"

/* A borrower who is never satisfied. Gives the time between the next two tries at making. */
static int64_t next_pause_ms(void)
{
    int64_t last_ms = sim.last_making_ms;
    while (sim.last_making_ms == last_ms) {
        assert_true(sim.ms - last_ms < 60000);
        arrive(!sim.waiting && !counts().held, 1);
        tick();
    }
    return sim.last_making_ms - last_ms;
}

static void assert_backs_off(void)
{
    next_pause_ms();
    for (int64_t pause_ms = 50; pause_ms < 10000; pause_ms *= 2) {
        int64_t expected_ms = pause_ms < 1600 ? pause_ms : 1600;
        assert_in_range(next_pause_ms(), expected_ms, expected_ms + 3);
    }
}

static void test_failures_back_off_and_a_success_ends_that(void **state)
{
    (void)state;
    begin(4, (struct policy_rules){0});
    sim.failing[STAGE_MAKING] = ALL;
    assert_backs_off();
    assert_true(policy_is_failing(&sim.policy));
    sim.failing[STAGE_MAKING] = 0;
    assert_in_range(await_service(), 1, 1602);
    assert_false(policy_is_failing(&sim.policy));
    arrive(3, 1);
    assert_int_equal(await_service(), 1);
}

static void test_a_failed_first_check_backs_off_too(void **state)
{
    (void)state;
    begin(4, (struct policy_rules){.can_check = true});
    sim.failing[STAGE_CHECKING] = ALL;
    assert_backs_off();
    assert_int_equal(sim.served, 0);
}

static void test_slots_that_break_before_their_first_use_back_off_too(void **state)
{
    (void)state;
    begin(4, (struct policy_rules){0});
    sim.ending = SB_END_FAILED_ON_FIRST_USE;
    assert_backs_off();
}

static void test_one_slot_that_cannot_be_made_holds_up_no_other(void **state)
{
    (void)state;
    begin(4, (struct policy_rules){.is_fixed = true});
    sim.failing[STAGE_MAKING] = 1;
    pass(1000);
    assert_int_equal(counts().circulating, 3);
    sim.failing[STAGE_MAKING] = 0;
    pass(1700);
    assert_int_equal(counts().circulating, 4);
}

static void fail_once_and_leave(void)
{
    sim.failing[STAGE_MAKING] = ALL;
    arrive(1, 1);
    pass(1);
    assert_true(policy_is_failing(&sim.policy));
    sim.waiting = 0;
}

static void test_a_failing_pool_recovers_with_nobody_waiting(void **state)
{
    (void)state;
    for (int fail_fast = 0; fail_fast <= 1; fail_fast++) {
        begin(4, (struct policy_rules){.fail_fast = fail_fast});
        fail_once_and_leave();
        pass(60000);
        assert_in_range(sim.started[STAGE_MAKING], 1, 60000 / 1600 + RETRY_DOUBLINGS + 1);
        sim.failing[STAGE_MAKING] = 0;
        pass(1602);
        assert_false(policy_is_failing(&sim.policy));
        pass(60000);
        assert_int_equal(counts().existing, 1);
    }
}

/* Which of them fail changes only when one is tried, not whenever another is replaced. */
static void test_only_the_slot_that_cannot_be_made_counts_as_failing(void **state)
{
    (void)state;
    begin(3, (struct policy_rules){.is_fixed = true});
    sim.failing[STAGE_MAKING] = 1 << 1;
    sim.op_ms[STAGE_MAKING] = sim.op_ms[STAGE_DESTROYING] = 5;
    sim.ending = SB_END_WORN_OUT;
    pass(1000);
    arrive(20, 1);
    while (sim.waiting) {
        tick();
        for (uint32_t index = 0; index < 3; index++)
            assert_int_equal(policy_slot_is_failing(&sim.policy, index), index == 1);
    }
}

/* Those that it refuses never wait, so no demand would ever have a stale slot checked. */
static void test_a_pool_that_fails_fast_still_lends_what_it_has(void **state)
{
    (void)state;
    begin(2, (struct policy_rules){
                 .fail_fast = true, .can_check = true, .validate_after_ns = SB_SECOND});
    hold(1);
    fail_once_and_leave();
    return_all(SB_END_RETURNED);
    pass(60000);
    assert_int_equal(counts().circulating, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_failures_back_off_and_a_success_ends_that),
        cmocka_unit_test(test_a_failed_first_check_backs_off_too),
        cmocka_unit_test(test_slots_that_break_before_their_first_use_back_off_too),
        cmocka_unit_test(test_one_slot_that_cannot_be_made_holds_up_no_other),
        cmocka_unit_test(test_a_failing_pool_recovers_with_nobody_waiting),
        cmocka_unit_test(test_only_the_slot_that_cannot_be_made_counts_as_failing),
        cmocka_unit_test(test_a_pool_that_fails_fast_still_lends_what_it_has),
    };
    return RUN_ONCE(tests);
}
