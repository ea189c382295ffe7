/* The policy keeps its promises under random rules, failures and demand. */
#include "tests/daemon/pool/policy_sim.h"

static uint64_t random_state;

static uint32_t below(uint32_t limit)
{
    random_state = random_state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(random_state >> 33) % limit;
}

static int64_t some_time_ns(void)
{
    return below(2) ? 0 : (1 + below(400)) * SB_MS;
}

static void begin_at_random(uint32_t slots)
{
    begin(slots, (struct policy_rules){0});
    rules->min_idle = below(slots + 1);
    rules->max_idle = below(2) ? UINT32_MAX : rules->min_idle + below(3);
    int64_t *times[] = {&rules->idle_timeout_ns, &rules->max_idle_time_ns,  &rules->max_lifetime_ns,
                        &rules->keepalive_ns,    &rules->validate_after_ns, &rules->leak_after_ns,
                        &rules->abandon_after_ns};
    for (size_t i = 0; i < SB_LENGTH(times); i++)
        *times[i] = some_time_ns();
    bool *switches[] = {&rules->is_fixed,        &rules->can_check,      &rules->can_reset,
                        &rules->check_on_return, &rules->survives_death, &rules->fail_fast,
                        &sim.can_revoke};
    for (size_t i = 0; i < SB_LENGTH(switches); i++)
        *switches[i] = below(2);
}

static void act_at_random(uint32_t slots)
{
    static const enum sb_lease_end endings[] = {SB_END_RETURNED,    SB_END_RETURNED,
                                                SB_END_WORN_OUT,    SB_END_DISCARDED,
                                                SB_END_HOLDER_DIED, SB_END_FAILED_ON_FIRST_USE};
    enum stage op = STAGE_MAKING + below(4);
    switch (below(10)) {
    case 0:
        sim.op_ms[op] = some_time_ns() / SB_MS;
        break;
    case 1:
        sim.failing[op] = below(2) ? 0 : below(256);
        break;
    case 2:
        sim.ending = endings[below(SB_LENGTH(endings))];
        break;
    case 3:
        keep_in_service(1 + below(slots));
        sim.policy.lendable = below(4) ? sim.policy.lendable : below(sim.policy.lendable);
        break;
    case 4:
        sim.waiting = 0;
        break;
    case 5:
        if (sim.policy.trial != TRIAL_UNDER_WAY)
            sim.policy.trial = below(4) ? TRIAL_WANTED : TRIAL_NONE;
        run_soon();
        break;
    case 6:
        policy_refresh(&sim.policy, now_ns() + 2 * SB_US, below(2));
        for (uint32_t index = 0; index < slots; index++)
            sim.sim_slots[index].outdated = true;
        run_soon();
        break;
    default:
        arrive(below(4), 1 + below(500));
    }
    pass(below(60));
}

static void test_the_promises_hold_whatever_happens(void **state)
{
    (void)state;
    for (uint64_t seed = 1; seed <= 200; seed++) {
        random_state = seed;
        uint32_t slots = 1 + below(8);
        begin_at_random(slots);
        for (int step = 0; step < 200; step++)
            act_at_random(slots);

        /* Once the trouble is over, every slot can be had at once. */
        memset(sim.failing, 0, sizeof(sim.failing));
        sim.ending = SB_END_RETURNED;
        sim.waiting = 0;
        rules->abandon_after_ns = 0;
        keep_in_service(slots);
        return_all(SB_END_RETURNED);
        hold(slots);
        assert_int_equal(counts().held, slots);

        /* A login gets its trial, though every slot had been held. */
        sim.policy.trial = TRIAL_WANTED;
        run_soon();
        pass(20);
        return_all(SB_END_RETURNED);
        pass(3000);
        assert_int_equal(sim.policy.trial, TRIAL_PASSED);

        /* And all that was made is destroyed. */
        return_all(SB_END_RETURNED);
        keep_in_service(0);
        pass(2000);
        for (uint32_t index = 0; index < slots; index++)
            assert_false(sim.sim_slots[index].exists || sim.sim_slots[index].op);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_promises_hold_whatever_happens),
    };
    return RUN_ONCE(tests);
}
