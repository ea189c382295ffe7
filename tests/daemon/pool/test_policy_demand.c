/* How many slots the policy makes for a demand, and how many it keeps when idle. */
#include "tests/daemon/pool/policy_sim.h"

static void test_nothing_is_made_until_it_is_wanted(void **state)
{
    (void)state;
    begin(8, (struct policy_rules){0});
    sim.op_ms[STAGE_MAKING] = 150;
    pass(5000);
    assert_int_equal(counts().existing, 0);
    arrive(1, 1);
    assert_int_equal(await_service(), 151);
    pass(5000);
    assert_int_equal(sim.started[STAGE_MAKING], 1);
}

static void test_a_burst_makes_no_more_than_it_needs(void **state)
{
    (void)state;
    begin(50, (struct policy_rules){0});
    sim.op_ms[STAGE_MAKING] = 150;
    make_idle(5);
    pass(1000);
    assert_int_equal(counts().existing, 5);
    arrive(50, 2);
    pass(5000);
    assert_int_equal(sim.served, 55);
    assert_int_equal(counts().existing, 6);
}

static void test_lasting_demand_is_met_faster_and_faster(void **state)
{
    (void)state;
    begin(50, (struct policy_rules){0});
    sim.op_ms[STAGE_MAKING] = 150;
    arrive(50, FOREVER_MS);
    assert_in_range(await_service(), 150, 7 * 150);
    arrive(10, 1);
    pass(1000);
    assert_int_equal(sim.started[STAGE_MAKING], 50);
    assert_false(policy_can_supply(&sim.policy));
}

static void test_min_idle_is_kept_ready_beside_what_is_held(void **state)
{
    (void)state;
    begin(5, (struct policy_rules){.min_idle = 2});
    pass(10);
    assert_int_equal(counts().circulating, 2);
    hold(2);
    pass(1100);
    assert_int_equal(counts().circulating, 4);
    hold(2);
    pass(1100);
    assert_int_equal(counts().circulating, 5);
}

static void test_idle_slots_beyond_max_idle_go(void **state)
{
    (void)state;
    begin(8, (struct policy_rules){.max_idle = 3});
    make_idle(8);
    hold(1);
    pass(1000);
    assert_int_equal(counts().existing, 1 + 3);
}

static void test_the_soft_limit_evicts_down_to_min_idle(void **state)
{
    (void)state;
    begin(8, (struct policy_rules){.min_idle = 2, .idle_timeout_ns = 8 * SB_SECOND});
    make_idle(8);
    pass(7990);
    assert_int_equal(counts().existing, 8);
    pass(2100);
    assert_int_equal(counts().existing, 2);
    pass(60000);
    assert_int_equal(sim.started[STAGE_DESTROYING], 6);
}

static void test_the_hard_limit_renews_even_min_idle(void **state)
{
    (void)state;
    begin(8, (struct policy_rules){.min_idle = 2, .max_idle_time_ns = 8 * SB_SECOND});
    pass(7990);
    assert_int_equal(sim.started[STAGE_DESTROYING], 0);
    pass(2100);
    assert_int_equal(sim.policy.destroyed[DESTROY_IDLE], 2);
    assert_int_equal(counts().circulating, 2);
}

static void test_a_slot_in_use_between_scans_is_not_idle(void **state)
{
    (void)state;
    begin(2, (struct policy_rules){.idle_timeout_ns = SB_SECOND});
    make_idle(2);
    for (int round = 0; round < 10; round++) {
        arrive(1, 1);
        pass(500);
    }
    assert_int_equal(sim.started[STAGE_MAKING], 2);
    assert_int_equal(counts().existing, 1);
}

static void test_the_time_it_takes_to_make_is_not_idleness(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.min_idle = 1, .max_idle_time_ns = SB_SECOND});
    sim.op_ms[STAGE_MAKING] = 2000;
    pass(2900);
    assert_int_equal(counts().circulating, 1);
}

static void test_replacement_does_not_save_an_idle_slot(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.idle_timeout_ns = 5 * SB_SECOND, .max_lifetime_ns = SB_SECOND});
    make_idle(1);
    pass(6000);
    assert_int_equal(counts().existing, 0);
}

static void test_a_pause_keeps_what_was_made_and_makes_no_more(void **state)
{
    (void)state;
    begin(4, (struct policy_rules){0});
    make_idle(2);
    hold(1);
    sim.policy.lendable = 0;
    run_soon();
    pass(1);
    return_all(SB_END_RETURNED);
    arrive(2, 1);
    pass(5000);
    assert_int_equal(sim.waiting, 2);
    keep_in_service(4);
    await_service();
    assert_int_equal(sim.started[STAGE_MAKING], 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_nothing_is_made_until_it_is_wanted),
        cmocka_unit_test(test_a_burst_makes_no_more_than_it_needs),
        cmocka_unit_test(test_lasting_demand_is_met_faster_and_faster),
        cmocka_unit_test(test_min_idle_is_kept_ready_beside_what_is_held),
        cmocka_unit_test(test_idle_slots_beyond_max_idle_go),
        cmocka_unit_test(test_the_soft_limit_evicts_down_to_min_idle),
        cmocka_unit_test(test_the_hard_limit_renews_even_min_idle),
        cmocka_unit_test(test_a_slot_in_use_between_scans_is_not_idle),
        cmocka_unit_test(test_the_time_it_takes_to_make_is_not_idleness),
        cmocka_unit_test(test_replacement_does_not_save_an_idle_slot),
        cmocka_unit_test(test_a_pause_keeps_what_was_made_and_makes_no_more),
    };
    return RUN_ONCE(tests);
}
