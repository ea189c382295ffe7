/* Who yields what, in a seeded simulation. Its times are ticks, and so the same on any machine. */

#include <sys/param.h>

#include "tests/daemon/cluster/simulation.h"
#include "tests/support/sandbox.h"

static const struct sim_job busy = {.hold = 20};
static const struct sim_job endless = {.hold = SIM_FOR_EVER};

static uint32_t served_on(const struct simulation *sim, uint32_t host)
{
    uint32_t served = 0;
    for (uint32_t i = 0; i < sim->hosts[host].worker_count; i++)
        served += sim->hosts[host].workers[i].served;
    return served;
}

static void test_shares_are_max_min_fair_and_then_nothing_is_written(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    for (int round = 0; round < 20; round++) {
        uint32_t host_count = 2 + rng_below(&rng, 5);
        struct simulation *sim = sim_new(&rng, host_count, host_count + rng_below(&rng, 30));
        uint32_t total = 0;
        for (uint32_t host = 0; host < host_count; host++) {
            sim_add_workers(sim, host, rng_below(&rng, 16), busy);
            total += sim->hosts[host].worker_count;
            sim_run(sim, rng_below(&rng, 100));
        }
        sim_run(sim, 500);
        sim_run(sim, 500);
        assert_int_equal(sim->writes, 0);
        uint32_t most = 0;
        uint32_t claimed = 0;
        for (uint32_t host = 0; host < host_count; host++) {
            most = MAX(most, sim->hosts[host].slot_count);
            claimed += MIN(sim->hosts[host].slot_count, sim->hosts[host].worker_count);
        }
        assert_int_equal(claimed, MIN(total, sim->slot_count));
        for (const struct sim_host *host = sim->hosts; host < sim->hosts + host_count; host++)
            assert_true(host->slot_count >= host->worker_count || host->slot_count + 1 >= most);
        sim_free(sim);
    }
}

static void test_demand_that_only_fluctuates_seldom_writes(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    for (uint32_t slots = 8; slots <= 32; slots += 12) { /* too few, nearly enough, and plenty */
        struct simulation *sim = sim_new(&rng, 4, slots);
        for (uint32_t host = 0; host < 4; host++)
            sim_add_workers(sim, host, 3 + 2 * host, (struct sim_job){.hold = 10, .rest = 4});
        sim_run(sim, 5000);
        sim_run(sim, 5000);
        assert_in_range(sim->writes, 0, 20); /* for a rare lull, among thousands of borrows */
        sim_free(sim);
    }
}

static void test_a_shift_among_fifty_hosts_costs_in_proportion_to_what_moves(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    struct simulation *sim = sim_new(&rng, 50, 1000);
    for (uint32_t host = 0; host < 50; host++)
        sim_add_workers(sim, host, 20, endless);
    sim_run(sim, 300);
    assert_in_range(sim->moves, 1000, 1100);
    assert_in_range(sim->writes, 50, 300);
    const uint32_t shifts[][2] = {{1, 1}, {5, 10}, {19, 20}}; /* hosts, and slots for each */
    for (uint32_t i = 0, first = 0; i < SB_LENGTH(shifts); first += 2 * shifts[i++][0]) {
        for (uint32_t host = first; host < first + 2 * shifts[i][0]; host += 2) {
            sim_keep_workers(sim, host, 20 - shifts[i][1]);
            sim_add_workers(sim, host + 1, shifts[i][1], endless);
        }
        sim_run(sim, 600);
        uint32_t least = shifts[i][0] * shifts[i][1];
        print_message("%u slots to move: %u moves in %u writes\n", least, sim->moves, sim->writes);
        assert_in_range(sim->moves, least, least + least / 2);
        assert_in_range(sim->writes, 1, 3 + 2 * least);
        assert_in_range(sim->longest_wait, 0, 500);
    }
    sim_run(sim, 300);
    assert_int_equal(sim->writes, 0);
    sim_free(sim);
}

static void test_hosts_take_turns_with_one_slot(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    struct simulation *sim = sim_new(&rng, 4, 1);
    for (uint32_t host = 0; host < 4; host++)
        sim_add_workers(sim, host, 1 + host, (struct sim_job){.hold = 2, .rest = 1});
    sim_run(sim, 5000);
    assert_in_range(sim->longest_wait, 0, 200);
    for (uint32_t host = 0; host < 4; host++)
        assert_true(served_on(sim, host) > sim->moves);
    assert_true(sim->writes < sim->moves * 3 / 2);
    sim_free(sim);
}

static struct simulation *sim_with_any_workers(struct rng *rng)
{
    struct simulation *sim = sim_new(rng, 2 + rng_below(rng, 5), 1 + rng_below(rng, 12));
    sim->value_count -= rng_below(rng, 2) * rng_below(rng, sim->slot_count);
    for (uint32_t host = 0; host < sim->host_count; host++) {
        for (uint32_t i = rng_below(rng, 4); i > 0; i--) {
            struct sim_job job = {.hold = 1 + rng_below(rng, 20), .rest = rng_below(rng, 20)};
            job.picks = rng_below(rng, 2) * rng_below(rng, (size_t)1 << sim->value_count);
            uint32_t most = (uint32_t)__builtin_popcountll(job.picks) ?: sim->slot_count;
            job.need = 1 + rng_below(rng, 2) * rng_below(rng, most);
            sim_add_workers(sim, host, 1, job);
        }
    }
    return sim;
}

static void test_no_request_for_several_or_for_picks_starves(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    for (int round = 0; round < 40; round++) {
        struct simulation *sim = sim_with_any_workers(&rng);
        sim_run(sim, 4000);
        /* At worst a turn of every host, for each waiter that is ahead on its own. */
        assert_in_range(sim->longest_wait, 0, 3 * sim->host_count * 100);
        sim_free(sim);
    }
}

static void test_any_host_that_returns_a_slot_serves_a_host_with_none(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    struct simulation *sim = sim_new(&rng, 3, 10);
    sim_add_workers(sim, 0, 9, endless);
    sim_add_workers(sim, 1, 1, busy);
    sim_run(sim, 100);
    sim_add_workers(sim, 2, 1, busy);
    sim_run(sim, 1000);
    assert_in_range(sim->longest_wait, 0, 150);
    sim_free(sim);
}

static void test_a_waiter_behind_its_own_hosts_long_job_is_served_at_last(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    struct simulation *sim = sim_new(&rng, 2, 2);
    sim_add_workers(sim, 0, 1, endless);
    sim_add_workers(sim, 1, 1, busy);
    sim_run(sim, 100);
    sim_add_workers(sim, 0, 1, busy);
    sim_run(sim, 10500);
    assert_true(sim->hosts[0].workers[1].served);
    sim_free(sim);
}

static void test_a_pick_that_is_held_for_ever_holds_up_no_other(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    for (uint64_t picks = 0; picks <= 2; picks += 2) {
        struct simulation *sim = sim_new(&rng, 3, 2);
        sim_add_workers(sim, 0, 1, (struct sim_job){.picks = 1, .hold = SIM_FOR_EVER});
        sim_run(sim, 100);
        sim_add_workers(sim, 2, 1, busy);
        sim_run(sim, 100);
        sim_add_workers(sim, 1, 1, (struct sim_job){.picks = 1});
        sim_run(sim, 100);
        sim_add_workers(sim, 1, 1, (struct sim_job){.picks = picks, .hold = 5});
        sim_run(sim, 1000);
        assert_true(sim->hosts[1].workers[1].served > 5);
        assert_true(served_on(sim, 2) > 5);
        sim_free(sim);
    }
}

static void test_a_request_that_needs_a_silent_hosts_slots_is_passed_over(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    struct simulation *sim = sim_new(&rng, 3, 4);
    sim_add_workers(sim, 0, 2, endless);
    sim_run(sim, 100);
    sim->hosts[0].is_silent = true;
    sim_add_workers(sim, 1, 1, (struct sim_job){.need = 3});
    sim_run(sim, 100);
    sim_add_workers(sim, 2, 1, (struct sim_job){.need = 2, .hold = 5});
    sim_run(sim, 1000);
    assert_true(served_on(sim, 2) > 100);
    sim_free(sim);
}

/* The waiter's own host has what it needs, but part of that is lent for a long time yet. */
static void test_an_overdue_waiter_is_served_though_no_more_slots_can_come(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    const struct {
        uint32_t slots;
        uint32_t silent;
        struct sim_job job;
    } cases[] = {{2, 0, {.need = 2}}, {4, 2, {.need = 2}}, {2, 0, {.picks = 1}}};
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct simulation *sim = sim_new(&rng, 4, cases[i].slots);
        sim_add_workers(sim, 3, cases[i].silent, endless);
        sim_run(sim, 100);
        sim->hosts[3].is_silent = true;
        sim_add_workers(sim, 0, 1, (struct sim_job){.picks = cases[i].job.picks, .hold = 24000});
        sim_run(sim, 100);
        sim_add_workers(sim, 0, 1, cases[i].job);
        sim_run(sim, 11000);
        sim_add_workers(sim, 1, 2, busy);
        sim_add_workers(sim, 2, 2, busy);
        sim_run(sim, 14000);
        assert_true(sim->hosts[0].workers[1].served);
        assert_true(served_on(sim, 1) && served_on(sim, 2));
        sim_free(sim);
    }
}

static void test_a_request_that_cannot_be_met_holds_up_no_other(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    struct simulation *sim = sim_new(&rng, 3, 4);
    sim_add_workers(sim, 0, 2, endless);
    sim_run(sim, 100);
    sim->hosts[0].is_silent = true;
    sim_add_workers(sim, 1, 1, (struct sim_job){.need = 3});
    sim_add_workers(sim, 2, 2, busy);
    sim_run(sim, 1000);
    assert_int_equal(sim->hosts[2].slot_count, 2);
    sim_free(sim);

    /* With fewer slots than hosts, which otherwise take turns by their tickets. */
    sim = sim_new(&rng, 3, 2);
    sim_add_workers(sim, 0, 1, endless);
    sim_add_workers(sim, 2, 2, busy);
    sim_run(sim, 100);
    sim->hosts[0].is_silent = true;
    sim_add_workers(sim, 1, 1, (struct sim_job){.need = 2});
    sim_run(sim, 100);
    sim_add_workers(sim, 1, 1, busy);
    sim_run(sim, 1000);
    assert_true(served_on(sim, 1) > 5 && served_on(sim, 2) > 5);
    sim_free(sim);
}

/* Long enough for waiters to be overdue, as on hosts that are overloaded. */
static void test_every_worker_is_served_after_a_time_of_long_jobs(void **state)
{
    (void)state;
    struct rng rng = rng_for_test();
    for (int round = 0; round < 10; round++) {
        struct simulation *sim = sim_with_any_workers(&rng);
        for (struct sim_host *host = sim->hosts; host < sim->hosts + sim->host_count; host++)
            for (uint32_t i = 0; i < host->worker_count; i++)
                host->workers[i].job.hold += rng_below(&rng, 2) * 24000;
        sim_run(sim, 1000);
        for (struct sim_host *host = sim->hosts; host < sim->hosts + sim->host_count; host++)
            for (uint32_t i = 0; i < host->worker_count; i++)
                host->workers[i].job.hold %= 24000;
        sim_run(sim, 26000);
        sim_run(sim, 3000);
        assert_in_range(sim->longest_wait, 0, 3 * sim->host_count * 100);
        sim_free(sim);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_shares_are_max_min_fair_and_then_nothing_is_written),
        TEST(test_demand_that_only_fluctuates_seldom_writes),
        TEST(test_a_shift_among_fifty_hosts_costs_in_proportion_to_what_moves),
        TEST(test_hosts_take_turns_with_one_slot),
        TEST(test_no_request_for_several_or_for_picks_starves),
        TEST(test_any_host_that_returns_a_slot_serves_a_host_with_none),
        TEST(test_a_waiter_behind_its_own_hosts_long_job_is_served_at_last),
        TEST(test_a_pick_that_is_held_for_ever_holds_up_no_other),
        TEST(test_a_request_that_needs_a_silent_hosts_slots_is_passed_over),
        TEST(test_an_overdue_waiter_is_served_though_no_more_slots_can_come),
        TEST(test_a_request_that_cannot_be_met_holds_up_no_other),
        TEST(test_every_worker_is_served_after_a_time_of_long_jobs),
    };
    return RUN_ONCE(tests);
}
