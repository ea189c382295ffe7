/* fair=users and max_per_user, with real users on a private host. */
#include <stdlib.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/users.h"

static const struct user carol = {61003, 61003, 0};
static struct sb_bag bag;
static pid_t daemon_process;

#define SHARED_POOL(...)                                                                           \
    (private_host(), daemon_process = system_daemon(),                                             \
     ADMINISTER("create", "p", "--mode", "666", __VA_ARGS__), map_pool())

static void map_pool(void)
{
    setenv(SB_DIR_VARIABLE, SB_SYSTEM_DIR, true);
    bag = map_segment("p");
    unsetenv(SB_DIR_VARIABLE);
}

static struct child member_as(const struct user *user)
{
    struct child child = child_as(user);
    EXPECT_STEP(child, step_open, "p");
    return child;
}

static struct child in_line(struct child child, child_step *step, long argument)
{
    uint32_t before = waiters_in(&bag);
    child_begin(child, step, argument);
    EVENTUALLY(waiters_in(&bag) > before);
    return child;
}

static struct child waiter_as(const struct user *user, long slots)
{
    return in_line(member_as(user), step_borrow_many, slots);
}

static void expect_handed(struct child from, struct child to)
{
    EXPECT_STEP(from, step_return_all, 0);
    EXPECT_DONE(to);
    assert_int_equal(sb_header(&bag)->counters.rescues, 0);
}

static void test_the_user_who_holds_least_is_served_first(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "4", "--fair", "users");
    holder_as(&alice, "p");
    holder_as(&alice, "p");
    holder_as(&bob, "p");
    struct child leaving = holder_as(&carol, "p");
    struct child alices = waiter_as(&alice, 1);
    struct child bobs = waiter_as(&bob, 1);
    struct child carols = waiter_as(&carol, 1);
    expect_handed(leaving, carols);
    expect_handed(carols, bobs);
    expect_handed(bobs, alices);
}

static void test_users_take_turns_at_one_slot_without_the_daemon(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "1", "--fair", "users");
    struct child first = holder_as(&alice, "p");
    const struct user *const arrivals[] = {&alice, &alice, &alice, &bob, &bob, &carol};
    struct child line[SB_LENGTH(arrivals)];
    for (size_t i = 0; i < SB_LENGTH(line); i++)
        line[i] = waiter_as(arrivals[i], 1);
    kill_process(daemon_process);
    const size_t order[] = {3, 5, 0, 4, 1, 2};
    for (size_t i = 0; i < SB_LENGTH(order); i++)
        expect_handed(i ? line[order[i - 1]] : first, line[order[i]]);
}

static void test_a_request_for_several_is_not_starved_by_a_user_who_holds_less(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "3", "--fair", "users");
    holder_as(&alice, "p");
    struct child bobs[] = {holder_as(&bob, "p"), holder_as(&bob, "p")};
    struct child several = waiter_as(&alice, 2);
    struct child next = waiter_as(&bob, 1);
    EXPECT_STEP(bobs[0], step_return, 0);
    expect_handed(bobs[1], several);
    expect_handed(several, next);
}

static void test_a_capped_waiter_blocks_nobody_and_is_woken_by_its_users_return(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "3", "--max-per-user", "1");
    struct child first = holder_as(&alice, "p");
    struct child capped = waiter_as(&alice, 1);
    holder_as(&bob, "p");
    struct step_result refused = try_pool(&alice, "p");
    assert_int_equal(refused.rc, -EAGAIN);
    ASSERT_CONTAINS(refused.errmsg, "max_per_user is 1");
    assert_false(child_is_done(capped));
    expect_handed(first, capped);

    struct child after_a_death = waiter_as(&alice, 1);
    kill_process(capped.pid);
    EXPECT_DONE(after_a_death);
}

static void test_a_capped_request_for_several_is_not_starved_by_its_own_user(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "4", "--max-per-user", "2");
    struct child first = holder_as(&alice, "p");
    struct child several = waiter_as(&alice, 2);
    struct child later = waiter_as(&alice, 1);
    ASSERT_CONTAINS(try_pool(&alice, "p").errmsg, "earlier request waiting, and max_per_user is 2");
    EXPECT_STEP(member_as(&bob), step_borrow_many, 2);
    expect_handed(first, several);
    expect_handed(several, later);
}

static int step_pick_a(struct child_state *state, long timeout_ms)
{
    int rc = slotbag_borrow_values(state->pool, (const char *const[]){"a", NULL}, 1,
                                   (int)timeout_ms, &state->leases[state->held]);
    state->held += rc == 0;
    return rc;
}

static void test_a_picker_keeps_its_part_of_the_cap_once_that_has_cost_it_a_slot(void **state)
{
    (void)state;
    SHARED_POOL("--values", "a,b", "--max-per-user", "1");
    struct child bobs = holder_as(&bob, "p");
    struct child picker = in_line(member_as(&alice), step_pick_a, -1);
    struct child passing = holder_as(&alice, "p");
    struct child later = waiter_as(&alice, 1);
    struct child carols = waiter_as(&carol, 1);
    expect_handed(bobs, carols);
    EXPECT_STEP(passing, step_return, 0);
    expect_handed(carols, picker);
    expect_handed(picker, later);
}

static int step_send(struct child_state *state, long queue)
{
    return slotbag_send(state->pool, &state->leases[--state->held], (int)queue, 1);
}

static void test_a_buffer_that_is_sent_no_longer_counts(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "2", "--size", "64", "--queues", "q", "--max-per-user", "1");
    struct child sender = holder_as(&alice, "p");
    struct child capped = waiter_as(&alice, 1);
    EXPECT_STEP(sender, step_send, 0);
    EXPECT_DONE(capped);
    assert_int_equal(sb_header(&bag)->counters.rescues, 0);
}

static void test_a_stopped_waiter_loses_its_turn(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "1", "--fair", "users", "--max-per-user", "1");
    struct child first = holder_as(&alice, "p");
    struct child alices = waiter_as(&alice, 1);
    struct child stopped = waiter_as(&bob, 1);
    stop_process(stopped.pid);
    kill_process(daemon_process);
    expect_handed(first, alices);
    continue_process(stopped.pid);
    expect_handed(alices, stopped);
}

static void test_a_stopped_waiter_keeps_no_part_of_its_users_cap(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "4", "--max-per-user", "2");
    holder_as(&alice, "p");
    struct child several = waiter_as(&alice, 2);
    struct child later = waiter_as(&alice, 1);
    stop_process(several.pid);
    EXPECT_DONE(later);
}

static int step_cycle(struct child_state *state, long times)
{
    int rc = 0;
    while (times-- && (rc = step_borrow(state, 0)) == 0)
        step_return(state, 0);
    return rc;
}

static void test_set_turns_both_on_and_off_in_a_live_pool(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "3");
    struct child biased = member_as(&alice);
    EXPECT_STEP(biased, step_cycle, 20000);
    EXPECT_STEP(member_as(&alice), step_borrow, 0);
    EXPECT_STEP(biased, step_cycle, 20000);
    ADMINISTER("set", "p", "--max-per-user", "1");
    assert_int_equal(child_do(biased, step_borrow, 0).rc, -EAGAIN);
    in_line(biased, step_borrow, -1);
    ADMINISTER("set", "p", "--unset", "max_per_user");
    EXPECT_DONE(biased);

    struct child carols = holder_as(&carol, "p");
    struct child older = waiter_as(&alice, 1);
    struct child bobs = waiter_as(&bob, 1);
    waiter_as(&carol, 1);
    ADMINISTER("set", "p", "--fair", "users");
    expect_handed(carols, bobs);
    ADMINISTER("set", "p", "--fair", "strict");
    expect_handed(bobs, older);

    struct child several = waiter_as(&bob, 2);
    ADMINISTER("set", "p", "--max-per-user", "1");
    assert_int_equal(child_finish(several).rc, -EINVAL);
}

static void test_users_are_still_told_apart_after_a_restart(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "3", "--max-per-user", "1");
    holder_as(&alice, "p");
    kill_process(daemon_process);
    system_daemon();
    holder_as(&bob, "p");
    assert_int_equal(SLOTBAG_AS(&alice, "run", "p", "-n", "true").status, 75);
    succeeded(SLOTBAG_AS(&carol, "run", "p", "-n", "true"));
}

static void test_run_says_that_a_pool_which_it_makes_is_private(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "1");
    ASSERT_CONTAINS(succeeded(SLOTBAG_AS(&alice, "run", "q", "--slots=1", "true")).err,
                    "yours alone");
    assert_string_equal(succeeded(SLOTBAG_AS(&alice, "run", "q", "--slots=1", "true")).err, "");
}

static void test_a_timeout_names_the_user_of_another_holder(void **state)
{
    (void)state;
    SHARED_POOL("--slots", "1");
    holder_as(&alice, "p");
    EVENTUALLY(strstr(SLOTBAG_AS(&bob, "run", "p", "-w", "1.1", "true").err, ") of " ALICE " for"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_user_who_holds_least_is_served_first),
        TEST(test_users_take_turns_at_one_slot_without_the_daemon),
        TEST(test_a_request_for_several_is_not_starved_by_a_user_who_holds_less),
        TEST(test_a_capped_waiter_blocks_nobody_and_is_woken_by_its_users_return),
        TEST(test_a_capped_request_for_several_is_not_starved_by_its_own_user),
        TEST(test_a_picker_keeps_its_part_of_the_cap_once_that_has_cost_it_a_slot),
        TEST(test_a_buffer_that_is_sent_no_longer_counts),
        TEST(test_a_stopped_waiter_loses_its_turn),
        TEST(test_a_stopped_waiter_keeps_no_part_of_its_users_cap),
        TEST(test_set_turns_both_on_and_off_in_a_live_pool),
        TEST(test_users_are_still_told_apart_after_a_restart),
        TEST(test_run_says_that_a_pool_which_it_makes_is_private),
        TEST(test_a_timeout_names_the_user_of_another_holder),
    };
    return RUN_ONCE(tests);
}
