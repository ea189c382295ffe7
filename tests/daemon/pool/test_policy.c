/*
 * The lifecycle's decisions alone, against a fake clock. The world around the policy runs it only
 * when the daemon would, and its hands fail the test at any act that would break a promise.
 */
#include "daemon/pool/policy.c" // NOLINT(bugprone-suspicious-include)

#include <string.h>

#include "tests/support/sandbox.h"

#define MOST_SLOTS 50
#define FOREVER_MS 100000000
#define STAGES (STAGE_DESTROYING + 1)
#define ALL UINT64_MAX

struct slot {
    bool exists;
    bool circulating;
    bool held;
    bool recalled;
    bool dirty;     /* it must be reset or destroyed before it is lent */
    bool unchecked; /* it must pass a check before it is lent */
    bool broken;    /* it must be destroyed */
    uint64_t generation;
    enum stage chore; /* or 0 */
    int64_t due_ms;   /* the end of its chore or lease */
    int64_t held_ms;
    int64_t born_ms;
    int64_t ended_ms; /* the first of its things to end */
};

static struct world {
    struct policy policy;
    struct thing things[MOST_SLOTS];
    struct slot slots[MOST_SLOTS];
    int64_t ms;
    int64_t next_run_ns;

    int64_t chore_ms[STAGES]; /* 0 ends at once */
    uint64_t failing[STAGES]; /* a bit for each slot */
    bool can_revoke;
    uint32_t waiting;
    int64_t work_ms;
    enum sb_lease_end ending;

    uint32_t served;
    uint32_t started[STAGES];
    int64_t last_making_ms;
    uint32_t leaks;
    uint32_t abandonments;
} world;

static struct rules *const rules = &world.policy.rules;

static int64_t now_ns(void)
{
    return world.ms * SB_MS;
}

struct head_count {
    uint32_t existing;
    uint32_t circulating;
    uint32_t held;
    uint32_t in[STAGES];
};

static struct head_count heads(void)
{
    struct head_count count = {0};
    for (uint32_t index = 0; index < world.policy.count; index++) {
        const struct slot *slot = &world.slots[index];
        bool in_service = world.things[index].in_service;
        count.existing += in_service && (slot->exists || slot->chore == STAGE_MAKING);
        count.circulating += in_service && slot->circulating;
        count.held += slot->held;
        count.in[slot->chore]++;
    }
    return count;
}

static bool finish_chore(uint32_t index)
{
    struct slot *slot = &world.slots[index];
    enum stage chore = slot->chore;
    bool succeeded = !(world.failing[chore] >> index & 1);
    slot->chore = 0;
    slot->broken |= !succeeded;
    if (chore == STAGE_MAKING && succeeded) {
        slot->exists = true;
        slot->broken = slot->dirty = false;
        slot->unchecked = rules->can_check;
        slot->born_ms = world.ms;
    }
    slot->unchecked &= chore != STAGE_CHECKING;
    slot->dirty &= chore != STAGE_RESETTING;
    slot->exists &= chore != STAGE_DESTROYING;
    return succeeded;
}

static enum chore_result start_chore(void *context, uint32_t index, enum stage chore)
{
    (void)context;
    struct slot *slot = &world.slots[index];
    assert_false(slot->chore || slot->circulating || slot->held);
    if (chore == STAGE_MAKING) {
        assert_false(slot->exists);
        assert_true(world.things[index].in_service);
        assert_true(heads().existing < rules->room);
        world.last_making_ms = world.ms;
    } else if (chore != STAGE_DESTROYING) {
        assert_true(slot->exists && !slot->broken);
        assert_true(chore == STAGE_CHECKING ? rules->can_check : rules->can_reset);
    } else if (!slot->ended_ms) {
        slot->ended_ms = world.ms;
    }
    world.started[chore]++;
    slot->chore = chore;
    slot->due_ms = world.ms + world.chore_ms[chore];
    if (world.chore_ms[chore])
        return CHORE_STARTED;
    return finish_chore(index) ? CHORE_DONE : CHORE_FAILED;
}

static void lend_slot(void *context, uint32_t index)
{
    (void)context;
    struct slot *slot = &world.slots[index];
    assert_true(slot->exists && world.things[index].in_service);
    assert_false(slot->chore || slot->circulating);
    assert_false(slot->dirty || slot->unchecked || slot->broken);
    assert_true(heads().circulating < rules->room);
    slot->circulating = true;
}

static bool take_slot(void *context, uint32_t index, bool insist)
{
    (void)context;
    struct slot *slot = &world.slots[index];
    assert_true(slot->circulating);
    slot->recalled |= slot->held && insist;
    slot->circulating = slot->held;
    return !slot->held;
}

static void assert_held_for(const struct slot *slot, int64_t said_ns, int64_t limit_ns)
{
    assert_true(slot->held && limit_ns);
    assert_in_range(said_ns, limit_ns, (world.ms - slot->held_ms) * SB_MS + SB_US);
}

static void note_leak(void *context, uint32_t index, int64_t held_ns)
{
    (void)context;
    assert_held_for(&world.slots[index], held_ns, rules->leak_after_ns);
    world.leaks++;
}

static bool abandon_slot(void *context, uint32_t index, int64_t held_ns)
{
    (void)context;
    struct slot *slot = &world.slots[index];
    assert_held_for(slot, held_ns, rules->abandon_after_ns);
    world.abandonments++;
    if (world.can_revoke) {
        slot->held = slot->circulating = slot->recalled = false;
        slot->broken = true;
    }
    return world.can_revoke;
}

static void run_soon(void)
{
    world.next_run_ns = 0;
}

static void keep_in_service(uint32_t count)
{
    for (uint32_t index = 0; index < world.policy.count; index++)
        world.things[index].in_service = index < count;
    rules->room = count;
    run_soon();
}

static void begin(uint32_t slots, struct rules given)
{
    world = (struct world){
        .policy = {.rules = given,
                   .hands = {start_chore, lend_slot, take_slot, note_leak, abandon_slot, NULL},
                   .things = world.things,
                   .count = slots},
        .ms = 1,
        .work_ms = 1,
        .ending = SB_END_RETURNED};
    rules->max_idle = given.max_idle ? given.max_idle : UINT32_MAX;
    keep_in_service(slots);
}

static void end_lease(uint32_t index, enum sb_lease_end how)
{
    struct slot *slot = &world.slots[index];
    bool died = how == SB_END_HOLDER_DIED;
    slot->held = false;
    slot->dirty = rules->can_reset || (died && !rules->survives_death);
    slot->unchecked = rules->can_check && (died || rules->check_on_return);
    slot->broken = how != SB_END_RETURNED && !died;
    if (how == SB_END_RETURNED && !slot->recalled && !slot->dirty && !slot->unchecked)
        return; /* the fast path, of which the daemon hears nothing */
    slot->circulating = slot->recalled = false;
    policy_came_back(&world.policy, index, how, now_ns());
    run_soon();
}

static void serve_waiters(void)
{
    for (uint32_t index = 0; world.waiting && index < world.policy.count; index++) {
        struct slot *slot = &world.slots[index];
        if (!slot->circulating || slot->held)
            continue;
        slot->held = true;
        slot->generation++;
        slot->held_ms = world.ms;
        slot->due_ms = world.ms + world.work_ms;
        world.waiting--;
        world.served++;
    }
}

static void tick(void)
{
    world.ms++;
    for (uint32_t index = 0; index < world.policy.count; index++) {
        const struct slot *slot = &world.slots[index];
        if (slot->held && world.ms >= slot->due_ms) {
            end_lease(index, world.ending);
        } else if (slot->chore && world.ms >= slot->due_ms) {
            policy_chore_done(&world.policy, index, finish_chore(index), now_ns());
            run_soon();
        }
    }
    serve_waiters();
    if (now_ns() < world.next_run_ns)
        return;
    for (uint32_t index = 0; index < world.policy.count; index++)
        if (world.slots[index].circulating)
            policy_see(&world.policy, index, world.slots[index].held, world.slots[index].generation,
                       now_ns());
    /* The clock moves between what the daemon is told and its next run. */
    world.next_run_ns = policy_run(&world.policy, world.waiting, now_ns() + SB_US);
    assert_true(world.next_run_ns > now_ns());
    serve_waiters();
}

static void pass(int64_t ms)
{
    while (ms--)
        tick();
}

static void arrive(uint32_t borrowers, int64_t work_ms)
{
    world.waiting += borrowers;
    world.work_ms = work_ms;
    serve_waiters();
    if (world.waiting && policy_can_supply(&world.policy))
        run_soon();
}

/* Gives how long it took. */
static int64_t await_service(void)
{
    int64_t began_ms = world.ms;
    while (world.waiting) {
        assert_true(world.ms - began_ms < 60000);
        tick();
    }
    return world.ms - began_ms;
}

static void return_all(enum sb_lease_end how)
{
    for (uint32_t index = 0; index < world.policy.count; index++)
        if (world.slots[index].held)
            end_lease(index, how);
}

static void hold(uint32_t slots)
{
    arrive(slots, FOREVER_MS);
    await_service();
}

static void make_idle(uint32_t slots)
{
    hold(slots);
    return_all(SB_END_RETURNED);
}

static void test_nothing_is_made_until_it_is_wanted(void **state)
{
    (void)state;
    begin(8, (struct rules){0});
    world.chore_ms[STAGE_MAKING] = 150;
    pass(5000);
    assert_int_equal(heads().existing, 0);
    arrive(1, 1);
    assert_int_equal(await_service(), 151);
    pass(5000);
    assert_int_equal(world.started[STAGE_MAKING], 1);
}

static void test_a_burst_makes_no_more_than_it_needs(void **state)
{
    (void)state;
    begin(50, (struct rules){0});
    world.chore_ms[STAGE_MAKING] = 150;
    make_idle(5);
    pass(1000);
    assert_int_equal(heads().existing, 5);
    arrive(50, 2);
    pass(5000);
    assert_int_equal(world.served, 55);
    assert_int_equal(heads().existing, 6);
}

static void test_lasting_demand_is_met_faster_and_faster(void **state)
{
    (void)state;
    begin(50, (struct rules){0});
    world.chore_ms[STAGE_MAKING] = 150;
    arrive(50, FOREVER_MS);
    assert_in_range(await_service(), 150, 7 * 150);
    arrive(10, 1);
    pass(1000);
    assert_int_equal(world.started[STAGE_MAKING], 50);
    assert_false(policy_can_supply(&world.policy));
}

static void test_min_idle_is_kept_ready_beside_what_is_held(void **state)
{
    (void)state;
    begin(5, (struct rules){.min_idle = 2});
    pass(10);
    assert_int_equal(heads().circulating, 2);
    hold(2);
    pass(1100);
    assert_int_equal(heads().circulating, 4);
    hold(2);
    pass(1100);
    assert_int_equal(heads().circulating, 5);
}

static void test_idle_slots_beyond_max_idle_go(void **state)
{
    (void)state;
    begin(8, (struct rules){.max_idle = 3});
    make_idle(8);
    hold(1);
    pass(1000);
    assert_int_equal(heads().existing, 1 + 3);
}

static void test_the_soft_limit_evicts_down_to_min_idle(void **state)
{
    (void)state;
    begin(8, (struct rules){.min_idle = 2, .idle_timeout_ns = 8 * SB_SECOND});
    make_idle(8);
    pass(7990);
    assert_int_equal(heads().existing, 8);
    pass(2100);
    assert_int_equal(heads().existing, 2);
    pass(60000);
    assert_int_equal(world.started[STAGE_DESTROYING], 6);
}

static void test_the_hard_limit_renews_even_min_idle(void **state)
{
    (void)state;
    begin(8, (struct rules){.min_idle = 2, .max_idle_time_ns = 8 * SB_SECOND});
    pass(7990);
    assert_int_equal(world.started[STAGE_DESTROYING], 0);
    pass(2100);
    assert_int_equal(world.policy.destroyed[FATE_IDLE], 2);
    assert_int_equal(heads().circulating, 2);
}

static void test_a_slot_in_use_between_looks_is_not_idle(void **state)
{
    (void)state;
    begin(2, (struct rules){.idle_timeout_ns = SB_SECOND});
    make_idle(2);
    for (int round = 0; round < 10; round++) {
        arrive(1, 1);
        pass(500);
    }
    assert_int_equal(world.started[STAGE_MAKING], 2);
    assert_int_equal(heads().existing, 1);
}

static void test_the_time_it_takes_to_make_is_not_idleness(void **state)
{
    (void)state;
    begin(1, (struct rules){.min_idle = 1, .max_idle_time_ns = SB_SECOND});
    world.chore_ms[STAGE_MAKING] = 2000;
    pass(2900);
    assert_int_equal(heads().circulating, 1);
}

static void test_replacement_does_not_save_an_idle_slot(void **state)
{
    (void)state;
    begin(1, (struct rules){.idle_timeout_ns = 5 * SB_SECOND, .max_lifetime_ns = SB_SECOND});
    make_idle(1);
    pass(6000);
    assert_int_equal(heads().existing, 0);
}

static void test_slots_made_together_do_not_end_together(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 8; seed++) {
        begin(50, (struct rules){.min_idle = 50, .max_lifetime_ns = 10 * SB_SECOND});
        world.policy.random = seed;
        for (int round = 0; round < 1100; round++) {
            arrive(20, 5);
            pass(10);
        }
        uint32_t in_half_second[23] = {0};
        for (uint32_t index = 0; index < 50; index++) {
            assert_in_range(world.slots[index].ended_ms, 7500, 10400);
            assert_in_range(++in_half_second[world.slots[index].ended_ms / 500], 1, 25);
        }
        assert_int_equal(heads().existing, 50);
    }
}

static void test_a_lifetime_never_ends_under_a_holder(void **state)
{
    (void)state;
    begin(1, (struct rules){.max_lifetime_ns = SB_SECOND});
    hold(1);
    pass(60000);
    assert_int_equal(world.started[STAGE_DESTROYING], 0);
    return_all(SB_END_RETURNED);
    pass(1);
    assert_int_equal(world.policy.destroyed[FATE_LIFETIME], 1);
    assert_int_equal(heads().circulating, 1);
}

static void test_a_lifetime_shorter_than_the_first_check_starves_nobody(void **state)
{
    (void)state;
    begin(1, (struct rules){.max_lifetime_ns = SB_SECOND, .can_check = true});
    world.chore_ms[STAGE_CHECKING] = 2000;
    hold(1);
    assert_int_equal(world.started[STAGE_MAKING], 1);
}

static void test_a_slot_that_expires_during_its_reset_is_not_lent_again(void **state)
{
    (void)state;
    begin(1, (struct rules){.max_lifetime_ns = SB_SECOND, .can_reset = true});
    world.chore_ms[STAGE_RESETTING] = 2000;
    make_idle(1);
    hold(1);
    assert_int_equal(world.policy.destroyed[FATE_LIFETIME], 1);
}

static void test_keepalive_checks_a_few_at_a_time_and_replaces_the_broken(void **state)
{
    (void)state;
    begin(16, (struct rules){.keepalive_ns = 8 * SB_SECOND, .can_check = true});
    make_idle(16);
    world.chore_ms[STAGE_CHECKING] = 20;
    pass(7990);
    assert_int_equal(world.started[STAGE_CHECKING], 16);
    for (int ms = 0; ms < 3000; ms++) {
        tick();
        assert_in_range(heads().circulating, 12, 16);
    }
    assert_int_equal(world.started[STAGE_CHECKING], 32);

    world.failing[STAGE_CHECKING] = 1 << 3;
    for (int ms = 0; ms < 10000 && !world.started[STAGE_DESTROYING]; ms++)
        tick();
    world.failing[STAGE_CHECKING] = 0;
    pass(1000);
    assert_int_equal(world.policy.destroyed[FATE_FAILED], 1);
    assert_int_equal(heads().circulating, 16);
}

static void test_a_slot_idle_a_while_is_checked_only_when_it_is_wanted(void **state)
{
    (void)state;
    begin(4, (struct rules){.validate_after_ns = SB_SECOND, .can_check = true});
    make_idle(4);
    pass(60000);
    assert_int_equal(world.started[STAGE_CHECKING], 4);
    assert_int_equal(heads().circulating, 0);
    hold(1);
    assert_int_equal(world.started[STAGE_CHECKING], 5);
    assert_int_equal(world.started[STAGE_MAKING], 4);
}

static void test_a_check_that_is_stale_at_once_starves_nobody(void **state)
{
    (void)state;
    begin(1, (struct rules){.validate_after_ns = 1, .can_check = true});
    world.chore_ms[STAGE_CHECKING] = 5;
    make_idle(1);
    pass(100);
    hold(1);
    assert_int_equal(world.started[STAGE_CHECKING], 2);
}

static void test_what_follows_each_way_of_coming_back(void **state)
{
    (void)state;
    static const struct {
        struct rules rules;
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
        memset(world.started, 0, sizeof(world.started));
        return_all(cases[i].how);
        pass(10);
        assert_int_equal(world.started[STAGE_RESETTING], cases[i].resets);
        assert_int_equal(world.started[STAGE_CHECKING], cases[i].checks);
        assert_int_equal(world.started[STAGE_DESTROYING], cases[i].destructions);
        assert_int_equal(heads().circulating, 1);
    }
}

/* A borrower who is never satisfied. Gives the time between the next two tries at making. */
static int64_t next_pause_ms(void)
{
    int64_t last_ms = world.last_making_ms;
    while (world.last_making_ms == last_ms) {
        assert_true(world.ms - last_ms < 60000);
        arrive(!world.waiting && !heads().held, 1);
        tick();
    }
    return world.last_making_ms - last_ms;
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
    begin(4, (struct rules){0});
    world.failing[STAGE_MAKING] = ALL;
    assert_backs_off();
    assert_true(policy_is_failing(&world.policy));
    world.failing[STAGE_MAKING] = 0;
    assert_in_range(await_service(), 1, 1602);
    assert_false(policy_is_failing(&world.policy));
    arrive(3, 1);
    assert_int_equal(await_service(), 1);
}

static void test_a_failed_first_check_backs_off_too(void **state)
{
    (void)state;
    begin(4, (struct rules){.can_check = true});
    world.failing[STAGE_CHECKING] = ALL;
    assert_backs_off();
    assert_int_equal(world.served, 0);
}

static void test_slots_that_break_before_their_first_use_back_off_too(void **state)
{
    (void)state;
    begin(4, (struct rules){0});
    world.ending = SB_END_FAILED_ON_FIRST_USE;
    assert_backs_off();
}

static void test_one_slot_that_cannot_be_made_holds_up_no_other(void **state)
{
    (void)state;
    begin(4, (struct rules){.is_fixed = true});
    world.failing[STAGE_MAKING] = 1;
    pass(1000);
    assert_int_equal(heads().circulating, 3);
    world.failing[STAGE_MAKING] = 0;
    pass(1700);
    assert_int_equal(heads().circulating, 4);
}

static void fail_once_and_leave(void)
{
    world.failing[STAGE_MAKING] = ALL;
    arrive(1, 1);
    pass(1);
    assert_true(policy_is_failing(&world.policy));
    world.waiting = 0;
}

static void test_a_failing_pool_recovers_with_nobody_waiting(void **state)
{
    (void)state;
    for (int fail_fast = 0; fail_fast <= 1; fail_fast++) {
        begin(4, (struct rules){.fail_fast = fail_fast});
        fail_once_and_leave();
        pass(60000);
        assert_in_range(world.started[STAGE_MAKING], 1, 60000 / 1600 + RETRY_DOUBLINGS + 1);
        world.failing[STAGE_MAKING] = 0;
        pass(1602);
        assert_false(policy_is_failing(&world.policy));
        pass(60000);
        assert_int_equal(heads().existing, 1);
    }
}

/* Which of them fail changes only when one is tried, not whenever another is replaced. */
static void test_only_the_slot_that_cannot_be_made_counts_as_failing(void **state)
{
    (void)state;
    begin(3, (struct rules){.is_fixed = true});
    world.failing[STAGE_MAKING] = 1 << 1;
    world.chore_ms[STAGE_MAKING] = world.chore_ms[STAGE_DESTROYING] = 5;
    world.ending = SB_END_WORN_OUT;
    pass(1000);
    arrive(20, 1);
    while (world.waiting) {
        tick();
        for (uint32_t index = 0; index < 3; index++)
            assert_int_equal(policy_slot_is_failing(&world.policy, index), index == 1);
    }
}

/* Those that it refuses never wait, so no demand would ever have a stale slot checked. */
static void test_a_pool_that_fails_fast_still_lends_what_it_has(void **state)
{
    (void)state;
    begin(2, (struct rules){.fail_fast = true, .can_check = true, .validate_after_ns = SB_SECOND});
    hold(1);
    fail_once_and_leave();
    return_all(SB_END_RETURNED);
    pass(60000);
    assert_int_equal(heads().circulating, 1);
}

static void test_a_long_lease_is_reported_once_and_then_revoked(void **state)
{
    (void)state;
    begin(1, (struct rules){.leak_after_ns = SB_SECOND, .abandon_after_ns = 4 * SB_SECOND});
    world.can_revoke = true;
    for (uint32_t lease = 1; lease <= 2; lease++) {
        hold(1);
        pass(3990);
        assert_int_equal(world.leaks, lease);
        assert_int_equal(heads().held, 1);
        pass(500);
        assert_int_equal(world.policy.destroyed[FATE_ABANDONED], lease);
    }
}

static void test_a_slot_that_cannot_be_revoked_waits_for_its_holders_death(void **state)
{
    (void)state;
    begin(1, (struct rules){.abandon_after_ns = SB_SECOND, .survives_death = true});
    hold(1);
    arrive(1, 1);
    pass(60000);
    assert_int_equal(world.abandonments, 1);
    assert_int_equal(world.waiting, 1);
    return_all(SB_END_HOLDER_DIED);
    assert_int_equal(await_service(), 1);
}

static void test_many_short_leases_are_no_leak(void **state)
{
    (void)state;
    begin(1, (struct rules){.leak_after_ns = SB_SECOND, .abandon_after_ns = SB_SECOND});
    arrive(50, 900);
    await_service();
    assert_int_equal(world.leaks + world.abandonments, 0);
}

static void test_a_pause_keeps_what_was_made_and_makes_no_more(void **state)
{
    (void)state;
    begin(4, (struct rules){0});
    make_idle(2);
    hold(1);
    rules->room = 0;
    run_soon();
    pass(1);
    return_all(SB_END_RETURNED);
    arrive(2, 1);
    pass(5000);
    assert_int_equal(world.waiting, 2);
    keep_in_service(4);
    await_service();
    assert_int_equal(world.started[STAGE_MAKING], 2);
}

static uint64_t dice;

static uint32_t below(uint32_t limit)
{
    dice = dice * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(dice >> 33) % limit;
}

static int64_t some_time_ns(void)
{
    return below(2) ? 0 : (1 + below(400)) * SB_MS;
}

static void begin_at_random(uint32_t slots)
{
    begin(slots, (struct rules){0});
    rules->min_idle = below(slots + 1);
    rules->max_idle = below(2) ? UINT32_MAX : rules->min_idle + below(3);
    int64_t *times[] = {&rules->idle_timeout_ns, &rules->max_idle_time_ns,  &rules->max_lifetime_ns,
                        &rules->keepalive_ns,    &rules->validate_after_ns, &rules->leak_after_ns,
                        &rules->abandon_after_ns};
    for (size_t i = 0; i < SB_LENGTH(times); i++)
        *times[i] = some_time_ns();
    bool *switches[] = {&rules->is_fixed,        &rules->can_check,      &rules->can_reset,
                        &rules->check_on_return, &rules->survives_death, &rules->fail_fast,
                        &world.can_revoke};
    for (size_t i = 0; i < SB_LENGTH(switches); i++)
        *switches[i] = below(2);
}

static void act_at_random(uint32_t slots)
{
    static const enum sb_lease_end endings[] = {SB_END_RETURNED,    SB_END_RETURNED,
                                                SB_END_WORN_OUT,    SB_END_DISCARDED,
                                                SB_END_HOLDER_DIED, SB_END_FAILED_ON_FIRST_USE};
    enum stage chore = STAGE_MAKING + below(4);
    switch (below(8)) {
    case 0:
        world.chore_ms[chore] = some_time_ns() / SB_MS;
        break;
    case 1:
        world.failing[chore] = below(2) ? 0 : below(256);
        break;
    case 2:
        world.ending = endings[below(SB_LENGTH(endings))];
        break;
    case 3:
        keep_in_service(1 + below(slots));
        rules->room = below(4) ? rules->room : below(rules->room);
        break;
    case 4:
        world.waiting = 0;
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
        dice = seed;
        uint32_t slots = 1 + below(8);
        begin_at_random(slots);
        for (int step = 0; step < 200; step++)
            act_at_random(slots);

        /* Once the trouble is over, every slot can be had at once. */
        memset(world.failing, 0, sizeof(world.failing));
        world.ending = SB_END_RETURNED;
        world.waiting = 0;
        rules->abandon_after_ns = 0;
        keep_in_service(slots);
        return_all(SB_END_RETURNED);
        hold(slots);
        assert_int_equal(heads().held, slots);

        /* And all that was made is destroyed. */
        return_all(SB_END_RETURNED);
        keep_in_service(0);
        pass(2000);
        for (uint32_t index = 0; index < slots; index++)
            assert_false(world.slots[index].exists || world.slots[index].chore);
    }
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
        cmocka_unit_test(test_a_slot_in_use_between_looks_is_not_idle),
        cmocka_unit_test(test_the_time_it_takes_to_make_is_not_idleness),
        cmocka_unit_test(test_replacement_does_not_save_an_idle_slot),
        cmocka_unit_test(test_slots_made_together_do_not_end_together),
        cmocka_unit_test(test_a_lifetime_never_ends_under_a_holder),
        cmocka_unit_test(test_a_lifetime_shorter_than_the_first_check_starves_nobody),
        cmocka_unit_test(test_a_slot_that_expires_during_its_reset_is_not_lent_again),
        cmocka_unit_test(test_keepalive_checks_a_few_at_a_time_and_replaces_the_broken),
        cmocka_unit_test(test_a_slot_idle_a_while_is_checked_only_when_it_is_wanted),
        cmocka_unit_test(test_a_check_that_is_stale_at_once_starves_nobody),
        cmocka_unit_test(test_what_follows_each_way_of_coming_back),
        cmocka_unit_test(test_failures_back_off_and_a_success_ends_that),
        cmocka_unit_test(test_a_failed_first_check_backs_off_too),
        cmocka_unit_test(test_slots_that_break_before_their_first_use_back_off_too),
        cmocka_unit_test(test_one_slot_that_cannot_be_made_holds_up_no_other),
        cmocka_unit_test(test_a_failing_pool_recovers_with_nobody_waiting),
        cmocka_unit_test(test_only_the_slot_that_cannot_be_made_counts_as_failing),
        cmocka_unit_test(test_a_pool_that_fails_fast_still_lends_what_it_has),
        cmocka_unit_test(test_a_long_lease_is_reported_once_and_then_revoked),
        cmocka_unit_test(test_a_slot_that_cannot_be_revoked_waits_for_its_holders_death),
        cmocka_unit_test(test_many_short_leases_are_no_leak),
        cmocka_unit_test(test_a_pause_keeps_what_was_made_and_makes_no_more),
        cmocka_unit_test(test_the_promises_hold_whatever_happens),
    };
    return RUN_ONCE(tests);
}
