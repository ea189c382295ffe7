/* `run --jobserver` with the rest of a shared host: users' shares, draining, cancel and reports. */
#include "tests/support/builds.h"
#include "tests/support/users.h"

static void test_a_users_builds_share_that_users_cap(void **state)
{
    (void)state;
    create_cpu_pool(6);
    succeeded(SLOTBAG("set", "cpu", "--max-per-user", "2"));
    struct recipes recipes = {0};
    struct program first = START_BUILD("make", "-sC", project("a", 4));
    recipes_await(&recipes, 2);
    struct program second = START_BUILD("make", "-sC", project("b", 4));
    EVENTUALLY(pool_number("cpu", "waiting") == 1);
    recipes_end_one(&recipes, "a");
    recipes_await(&recipes, 2);
    assert_int_equal(recipes_of(&recipes, "b"), 1);
    succeeded(recipes_finish(&recipes, first, 2));
    succeeded(recipes_finish(&recipes, second, 2));
}

static void expect_three_to_keep_running(struct recipes *recipes)
{
    for (int i = 0; i < 3; i++) {
        recipes_end_one(recipes, "a");
        recipes_await(recipes, 3);
    }
}

static void test_a_build_keeps_its_pace_beside_a_job_that_needs_the_whole_cap(void **state)
{
    (void)state;
    create_cpu_pool(6);
    succeeded(SLOTBAG("set", "cpu", "--max-per-user", "3"));
    struct recipes recipes = {0};
    struct program build = START_BUILD("make", "-sC", project("a", 6));
    recipes_await(&recipes, 3);
    struct child large = waiter("cpu", 3);
    expect_three_to_keep_running(&recipes);
    succeeded(recipes_finish(&recipes, build, 3));
    EXPECT_DONE(large);
}

static void test_a_build_keeps_its_pace_while_a_request_waits_for_a_large_job(void **state)
{
    (void)state;
    create_cpu_pool(6);
    START_RUN("cpu", "--take", "3", "mock-command");
    struct mock_command job = mock_command_await();
    struct recipes recipes = {0};
    struct program build = START_BUILD("make", "-sC", project("a", 6));
    recipes_await(&recipes, 3);
    struct child large = waiter("cpu", 3);
    expect_three_to_keep_running(&recipes);
    mock_command_exit(job, 0);
    EXPECT_DONE(large);
    succeeded(recipes_finish(&recipes, build, 3));
}

/* It runs this recipe a thousand times. */
static void start_build_as(const struct user *user, const char *recipe)
{
    slotbag_start_as(user, (const char *const[]){"run", "cpu", "--jobserver", "make", "-sC", "/tmp",
                                                 "--eval=all: $(shell seq 1000)",
                                                 format("--eval=%%: ; %s", recipe), "-f/dev/null",
                                                 "--eval=/dev/null: ;", NULL});
}

static void test_fair_to_users_gives_one_build_as_much_as_anothers_three(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "cpu", "--slots", "6", "--fair", "users", "--mode", "666");
    for (int i = 0; i < 3; i++)
        start_build_as(&alice, format("touch alice%d; sleep 0.02", i));
    EVENTUALLY(count_paths("/tmp/alice?") == 3);
    start_build_as(&bob, "touch bob$@; sleep 100");
    EVENTUALLY(count_paths("/tmp/bob*") == 3);
}

static void test_a_build_gives_up_a_drained_slot_when_a_recipe_ends(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct recipes recipes = {0};
    struct program build = START_BUILD("make", "-sC", project("a", 6));
    recipes_await(&recipes, 3);
    succeeded(SLOTBAG("drain", "cpu", "1"));
    recipes_end_one(&recipes, "a");
    AWAIT_HELD(2);
    succeeded(SLOTBAG("undrain", "cpu", "1"));
    recipes_await(&recipes, 3);
    succeeded(recipes_finish(&recipes, build, 3));
}

static void test_cancelling_a_build_ends_its_recipes_and_returns_every_slot(void **state)
{
    (void)state;
    create_cpu_pool(4);
    holder("cpu", 1); /* so that the build also waits */
    write_file(sandbox_path("Makefile"), "all: 1 2 3 4\n1 2 3 4:\n\t@touch $@.on; sleep 100\n");
    struct program build = START_BUILD("make", "-sC", sandbox_root());
    EVENTUALLY(count_paths(sandbox_path("*.on")) == 3);
    EVENTUALLY(pool_number("cpu", "waiting") == 1);
    succeeded(SLOTBAG("cancel", "cpu", format("%d", child_of(child_of(build.pid, 0), 0))));
    ASSERT_CONTAINS(program_finish(build).err, "cancelled");
    AWAIT_HELD(1);
    assert_int_equal(pool_number("cpu", "waiting"), 0);
    assert_int_equal(count_fifos(), 0);
}

static void test_builds_that_want_more_are_no_deadlock(void **state)
{
    (void)state;
    create_cpu_pool(2);
    struct recipes recipes = {0};
    succeeded(SLOTBAG("pause", "cpu"));
    START_BUILD("make", "-sC", project("a", 3));
    START_BUILD("make", "-sC", project("b", 3));
    EVENTUALLY(pool_number("cpu", "waiting") == 2);
    succeeded(SLOTBAG("resume", "cpu"));
    recipes_await(&recipes, 2);
    EVENTUALLY(pool_number("cpu", "waiting") == 2);
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "nobody waits in a circle");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_a_users_builds_share_that_users_cap),
        JOB_TEST(test_a_build_keeps_its_pace_beside_a_job_that_needs_the_whole_cap),
        JOB_TEST(test_a_build_keeps_its_pace_while_a_request_waits_for_a_large_job),
        TEST(test_fair_to_users_gives_one_build_as_much_as_anothers_three),
        JOB_TEST(test_a_build_gives_up_a_drained_slot_when_a_recipe_ends),
        JOB_TEST(test_cancelling_a_build_ends_its_recipes_and_returns_every_slot),
        JOB_TEST(test_builds_that_want_more_are_no_deadlock),
    };
    return RUN_ONCE(tests);
}
