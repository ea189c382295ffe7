/* When the policy replaces, checks or resets a slot, and when it ends a lease. */
#include "tests/daemon/pool/policy_sim.h"

static void test_slots_made_together_do_not_end_together(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 8; seed++) {
        begin(50, (struct policy_rules){.min_idle = 50, .max_lifetime_ns = 10 * SB_SECOND});
        sim.policy.random = seed;
        for (int round = 0; round < 1100; round++) {
            arrive(20, 5);
            pass(10);
        }
        uint32_t in_half_second[23] = {0};
        for (uint32_t index = 0; index < 50; index++) {
            assert_in_range(sim.sim_slots[index].ended_ms, 7500, 10400);
            assert_in_range(++in_half_second[sim.sim_slots[index].ended_ms / 500], 1, 25);
        }
        assert_int_equal(counts().existing, 50);
    }
}

static void test_a_lifetime_never_ends_under_a_holder(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.max_lifetime_ns = SB_SECOND});
    hold(1);
    pass(60000);
    assert_int_equal(sim.started[STAGE_DESTROYING], 0);
    return_all(SB_END_RETURNED);
    pass(1);
    assert_int_equal(sim.policy.destroyed[DESTROY_LIFETIME], 1);
    assert_int_equal(counts().circulating, 1);
}

static void test_a_lifetime_shorter_than_the_first_check_starves_nobody(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.max_lifetime_ns = SB_SECOND, .can_check = true});
    sim.op_ms[STAGE_CHECKING] = 2000;
    hold(1);
    assert_int_equal(sim.started[STAGE_MAKING], 1);
}

static void test_a_slot_that_expires_during_its_reset_is_not_lent_again(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.max_lifetime_ns = SB_SECOND, .can_reset = true});
    sim.op_ms[STAGE_RESETTING] = 2000;
    make_idle(1);
    hold(1);
    assert_int_equal(sim.policy.destroyed[DESTROY_LIFETIME], 1);
}

static void test_keepalive_checks_a_few_at_a_time_and_replaces_the_broken(void **state)
{
    (void)state;
    begin(16, (struct policy_rules){.keepalive_ns = 8 * SB_SECOND, .can_check = true});
    make_idle(16);
    sim.op_ms[STAGE_CHECKING] = 20;
    pass(7990);
    assert_int_equal(sim.started[STAGE_CHECKING], 16);
    for (int ms = 0; ms < 3000; ms++) {
        tick();
        assert_in_range(counts().circulating, 12, 16);
    }
    assert_int_equal(sim.started[STAGE_CHECKING], 32);

    sim.failing[STAGE_CHECKING] = 1 << 3;
    for (int ms = 0; ms < 10000 && !sim.started[STAGE_DESTROYING]; ms++)
        tick();
    sim.failing[STAGE_CHECKING] = 0;
    pass(1000);
    assert_int_equal(sim.policy.destroyed[DESTROY_FAILED], 1);
    assert_int_equal(counts().circulating, 16);
}

static void test_a_slot_idle_a_while_is_checked_only_when_it_is_wanted(void **state)
{
    (void)state;
    begin(4, (struct policy_rules){.validate_after_ns = SB_SECOND, .can_check = true});
    make_idle(4);
    pass(60000);
    assert_int_equal(sim.started[STAGE_CHECKING], 4);
    assert_int_equal(counts().circulating, 0);
    hold(1);
    assert_int_equal(sim.started[STAGE_CHECKING], 5);
    assert_int_equal(sim.started[STAGE_MAKING], 4);
}

static void test_a_check_that_is_stale_at_once_starves_nobody(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.validate_after_ns = 1, .can_check = true});
    sim.op_ms[STAGE_CHECKING] = 5;
    make_idle(1);
    pass(100);
    hold(1);
    assert_int_equal(sim.started[STAGE_CHECKING], 2);
}

static void test_what_follows_each_end_of_a_lease(void **state)
{
    (void)state;
    static const struct {
        struct policy_rules rules;
        enum sb_lease_end how;
        uint32_t resets, checks, destructions;
    } cases[] = {
        {{.can_check = true}, SB_END_RETURNED, 0, 0, 0},
        {{.can_check = true, .check_on_return = true}, SB_END_RETURNED, 0, 1, 0},
        {{.can_reset = true}, SB_END_RETURNED, 1, 0, 0},
        {{.can_reset = true}, SB_END_DISCARDED, 0, 0, 1},
        {{.can_reset = true}, SB_END_WORN_OUT, 0, 0, 1},
        {{.can_reset = true, .can_check = true}, SB_END_HOLDER_DIED, 1, 1, 0},
        {{.survives_death = true}, SB_END_HOLDER_DIED, 0, 0, 0},
        {{0}, SB_END_HOLDER_DIED, 0, 0, 1},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        begin(2, cases[i].rules);
        hold(1);
        memset(sim.started, 0, sizeof(sim.started));
        return_all(cases[i].how);
        pass(10);
        assert_int_equal(sim.started[STAGE_RESETTING], cases[i].resets);
        assert_int_equal(sim.started[STAGE_CHECKING], cases[i].checks);
        assert_int_equal(sim.started[STAGE_DESTROYING], cases[i].destructions);
        assert_int_equal(counts().circulating, 1);
    }
}

static void test_a_long_lease_is_reported_once_and_then_revoked(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.leak_after_ns = SB_SECOND, .abandon_after_ns = 4 * SB_SECOND});
    sim.can_revoke = true;
    for (uint32_t lease = 1; lease <= 2; lease++) {
        hold(1);
        pass(3990);
        assert_int_equal(sim.leaks, lease);
        assert_int_equal(counts().held, 1);
        pass(500);
        assert_int_equal(sim.policy.destroyed[DESTROY_ABANDONED], lease);
    }
}

static void test_a_slot_that_cannot_be_revoked_waits_for_its_holders_death(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.abandon_after_ns = SB_SECOND, .survives_death = true});
    hold(1);
    arrive(1, 1);
    pass(60000);
    assert_int_equal(sim.abandonments, 1);
    assert_int_equal(sim.waiting, 1);
    return_all(SB_END_HOLDER_DIED);
    assert_int_equal(await_service(), 1);
}

static void test_many_short_leases_are_no_leak(void **state)
{
    (void)state;
    begin(1, (struct policy_rules){.leak_after_ns = SB_SECOND, .abandon_after_ns = SB_SECOND});
    arrive(50, 900);
    await_service();
    assert_int_equal(sim.leaks + sim.abandonments, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_slots_made_together_do_not_end_together),
        cmocka_unit_test(test_a_lifetime_never_ends_under_a_holder),
        cmocka_unit_test(test_a_lifetime_shorter_than_the_first_check_starves_nobody),
        cmocka_unit_test(test_a_slot_that_expires_during_its_reset_is_not_lent_again),
        cmocka_unit_test(test_keepalive_checks_a_few_at_a_time_and_replaces_the_broken),
        cmocka_unit_test(test_a_slot_idle_a_while_is_checked_only_when_it_is_wanted),
        cmocka_unit_test(test_a_check_that_is_stale_at_once_starves_nobody),
        cmocka_unit_test(test_what_follows_each_end_of_a_lease),
        cmocka_unit_test(test_a_long_lease_is_reported_once_and_then_revoked),
        cmocka_unit_test(test_a_slot_that_cannot_be_revoked_waits_for_its_holders_death),
        cmocka_unit_test(test_many_short_leases_are_no_leak),
    };
    return RUN_ONCE(tests);
}
