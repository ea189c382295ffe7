/* How a build under `run --jobserver` shares its pool, and what each death and mistake costs. */
#include <signal.h>

#include "tests/support/builds.h"

static struct program start_make(const char *name, int recipes)
{
    return START_BUILD("make", "-s", "-C", project(name, recipes));
}

/* Ends recipes of the build that has more, until each has two. Gives how many that took. */
static int level_out(struct recipes *recipes)
{
    int ended = 0;
    for (recipes_await(recipes, 4); recipes_of(recipes, "a") != 2; ended++) {
        EVENTUALLY(pool_number("cpu", "waiting") > 0);
        recipes_end_one(recipes, recipes_of(recipes, "a") > 2 ? "a" : "b");
        recipes_await(recipes, 4);
    }
    return ended;
}

static void test_a_second_build_gets_its_share_as_recipes_end(void **state)
{
    (void)state;
    create_cpu_pool(4);
    struct recipes recipes = {0};
    struct program first = start_make("a", 40);
    recipes_await(&recipes, 4);
    assert_int_equal(pool_number("cpu", "waiting"), 0);
    struct program second = start_make("b", 40);
    level_out(&recipes);
    /* Each then keeps its own however fast its recipes end, unless it is slow to read a token. */
    int upsets = 0;
    for (int i = 0; i < 12; i++) {
        recipes_end_one(&recipes, i % 4 ? "b" : "a");
        upsets += level_out(&recipes) > 0;
    }
    assert_in_range(upsets, 0, 4);
    succeeded(recipes_finish(&recipes, first, 4));
    succeeded(recipes_finish(&recipes, second, 4));
    assert_whole("cpu", 4);
}

static void test_a_plain_job_gets_the_next_recipes_slot_and_the_build_gets_it_back(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct recipes recipes = {0};
    struct program build = start_make("a", 6);
    recipes_await(&recipes, 3);
    struct program job = START_RUN("cpu", "env", "SLOTBAG_VALUE=job", "mock-command");
    EVENTUALLY(pool_number("cpu", "waiting") == 1);
    recipes_end_one(&recipes, "a");
    recipes_await(&recipes, 3);
    recipes_end_one(&recipes, "job");
    succeeded(program_finish(job));
    recipes_await(&recipes, 3);
    succeeded(recipes_finish(&recipes, build, 3));
}

/* Ninja may win any one race for the token that it has just written. */
static void test_ninja_gives_way_too(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct recipes recipes = {0};
    struct program build = START_BUILD(new_tool("ninja"), "-C", project("a", 200));
    recipes_await(&recipes, 3);
    struct program job = START_RUN("cpu", "env", "SLOTBAG_VALUE=job", "mock-command");
    for (; !recipes_of(&recipes, "job"); recipes_await(&recipes, 3))
        recipes_end_one(&recipes, "a");
    assert_false(mock_command_has_started());
    recipes_end_one(&recipes, "job");
    succeeded(program_finish(job));
    kill(build.pid, SIGTERM);
}

static void test_a_build_that_is_linking_gives_up_the_rest(void **state)
{
    (void)state;
    create_cpu_pool(4);
    struct recipes recipes = {0};
    const char *directory = project("a", 4);
    struct program build =
        START_BUILD("sh", "-c", "make -sC $0; mock-command; make -sC $0", directory);
    recipes_await(&recipes, 4);
    while (recipes.count)
        recipes_end_one(&recipes, "a");
    struct mock_command linker = mock_command_await();
    AWAIT_HELD(2); /* one is spare */
    succeeded(RUN_JOB("cpu", "-n", "--take", "3", "true"));
    mock_command_exit(linker, 0);
    recipes_await(&recipes, 4);
    succeeded(recipes_finish(&recipes, build, 4));
}

static void test_take_is_the_least_that_a_build_holds(void **state)
{
    (void)state;
    create_cpu_pool(4);
    struct recipes recipes = {0};
    struct program build = START_BUILD("--take", "2", "make", "-sC", project("a", 8));
    recipes_await(&recipes, 4);
    waiter("cpu", 2);
    struct child last = waiter("cpu", 1);
    for (int i = 0; i < 3; i++)
        recipes_end_one(&recipes, "a");
    recipes_await(&recipes, 2);
    AWAIT_HELD(4);
    assert_int_equal(pool_number("cpu", "set_aside"), 0);
    succeeded(recipes_finish(&recipes, build, 2));
    EXPECT_DONE(last);
}

/* Slots that it gave up would only lie idle, and the waiter would be served later still. */
static void test_a_build_keeps_its_pace_beside_a_waiter_that_needs_a_job_to_end(void **state)
{
    (void)state;
    create_cpu_pool(5);
    struct child other = holder("cpu", 1);
    struct recipes recipes = {0};
    struct program build = start_make("a", 16);
    recipes_await(&recipes, 4);
    struct child large = waiter("cpu", 4);
    for (int i = 0; i < 3; i++) {
        recipes_end_one(&recipes, "a");
        recipes_await(&recipes, 4);
    }

    /* One slot shows that those behind the waiter would not get it either. */
    waiter("cpu", 1);
    recipes_end_one(&recipes, "a");
    EVENTUALLY(pool_number("cpu", "set_aside") == 1);
    for (int i = 0; i < 3; i++) {
        recipes_end_one(&recipes, "a");
        recipes_await(&recipes, 3);
    }

    EXPECT_STEP(other, step_return, 0);
    for (int set_aside = 2; set_aside < 4; set_aside++) {
        EVENTUALLY(pool_number("cpu", "set_aside") == set_aside);
        recipes_end_one(&recipes, "a");
    }
    EXPECT_DONE(large);
    succeeded(recipes_finish(&recipes, build, 1));
}

static void test_it_follows_the_pools_size_and_a_pause(void **state)
{
    (void)state;
    create_cpu_pool(2);
    struct recipes recipes = {0};
    struct program build = start_make("a", 12);
    recipes_await(&recipes, 2);
    succeeded(SLOTBAG("set", "cpu", "--slots", "4"));
    recipes_await(&recipes, 4);

    succeeded(SLOTBAG("pause", "cpu"));
    for (int held = 3; held > 0; held--) {
        recipes_end_one(&recipes, "a");
        AWAIT_HELD(held);
    }
    assert_false(mock_command_has_started());
    succeeded(SLOTBAG("resume", "cpu"));
    recipes_await(&recipes, 4);

    succeeded(SLOTBAG("set", "cpu", "--slots", "2"));
    recipes_end_one(&recipes, "a");
    recipes_end_one(&recipes, "a");
    AWAIT_HELD(2);
    succeeded(recipes_finish(&recipes, build, 2));
    assert_whole("cpu", 2);
}

static void test_a_killed_builds_slots_come_back_as_its_recipes_end(void **state)
{
    (void)state;
    create_cpu_pool(4);
    struct recipes recipes = {0};
    write_file(sandbox_path("Makefile"), "all: 1 2 3 4 5\n%:\n\t@mock-command\nMakefile: ;\n");
    struct program build = START_BUILD("make", "-sC", sandbox_root());
    recipes_await(&recipes, 4);
    kill_process(recipes.running[0].parent);
    assert_int_equal(program_finish(build).status, 128 + SIGKILL);
    assert_int_equal(pool_number("cpu", "held"), 4);
    for (int i = 0; i < 3; i++)
        mock_command_exit(recipes.running[i], 0);
    AWAIT_HELD(1);
    mock_command_exit(recipes.running[3], 0);
    AWAIT_HELD(0);
    assert_whole("cpu", 4);
    assert_int_equal(count_fifos(), 0);
}

static void test_a_build_keeps_its_slots_and_its_pace_when_its_keeper_is_killed(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct recipes recipes = {0};
    struct program build = start_make("a", 6);
    recipes_await(&recipes, 3);
    kill_process(child_of(build.pid, 0));
    for (int i = 0; i < 3; i++) {
        recipes_end_one(&recipes, "a");
        recipes_await(&recipes, 3);
        assert_int_equal(pool_number("cpu", "held"), 3);
    }
    succeeded(recipes_finish(&recipes, build, 3));
    assert_whole("cpu", 3);
    assert_int_equal(count_fifos(), 0);
}

static void test_a_build_finishes_without_keeper_and_run_and_the_next_tidies_up(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct recipes recipes = {0};
    struct program build = start_make("a", 5);
    recipes_await(&recipes, 3);
    pid_t keeper = child_of(build.pid, 0);
    struct program make = {child_of(keeper, 0), build.out_path, build.err_path};
    kill_process(build.pid);
    kill_process(keeper);
    assert_int_equal(pool_number("cpu", "held"), 3);
    succeeded(recipes_finish(&recipes, make, 3));
    AWAIT_HELD(0);

    START_BUILD("mock-command");
    mock_command_await();
    succeeded(RUN("sh", "-c", "touch -d '1 hour ago' $0/slotbag-jobserver-*", sandbox_root()));
    assert_int_equal(count_fifos(), 4);
    succeeded(program_finish(START_BUILD("true")));
    assert_int_equal(count_fifos(), 2); /* the running build's */
}

static void lead_a_group(void)
{
    setpgid(0, 0);
    signal(SIGINT, SIG_DFL);
    signal(SIGTSTP, SIG_DFL);
}

static void test_ctrl_z_keeps_only_the_slots_in_use_and_ctrl_c_returns_all(void **state)
{
    (void)state;
    create_cpu_pool(4);
    write_file(sandbox_path("Makefile"), "all: 1 2\n1 2:\n\t@touch $@.on; exec sleep 100\n");
    struct program build =
        program_start(lead_a_group, (const char *const[]){"slotbag", "run", "cpu", "--jobserver",
                                                          "make", "-sC", sandbox_root(), NULL});
    EVENTUALLY(count_paths(sandbox_path("*.on")) == 2);
    kill(-build.pid, SIGTSTP);
    EVENTUALLY(is_stopped(build.pid));
    succeeded(RUN_JOB("cpu", "--take", "2", "true"));
    assert_int_equal(RUN_JOB("cpu", "--take", "3", "-w", "0.1", "true").status, 75);
    kill(-build.pid, SIGCONT);
    kill(-build.pid, SIGINT);
    /* Make exits with 2 if it sees its recipes die before it sees the signal. */
    int status = program_finish(build).status;
    assert_true(status == 128 + SIGINT || status == 2);
    AWAIT_HELD(0);
}

static void test_a_build_goes_on_while_the_daemon_is_dead(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct child other = holder("cpu", 2);
    struct recipes recipes = {0};
    struct program build = start_make("a", 4);
    recipes_await(&recipes, 1);
    kill_process(daemon_pid());
    EXPECT_STEP(other, step_return, 0);
    recipes_await(&recipes, 2);
    kill_process(other.pid); /* only a new daemon, which the keeper starts, can free this one */
    recipes_await(&recipes, 3);
    assert_string_equal(succeeded(recipes_finish(&recipes, build, 3)).err, "");
    assert_whole("cpu", 3);
}

static void test_a_build_outlasts_its_pool(void **state)
{
    (void)state;
    create_cpu_pool(3);
    holder("cpu", 1);
    struct recipes recipes = {0};
    struct program build = start_make("a", 4);
    recipes_await(&recipes, 2);
    succeeded(SLOTBAG("destroy", "cpu", "--force"));
    succeeded(recipes_finish(&recipes, build, 2));
}

static void test_lost_and_invented_tokens_change_nothing_in_the_pool(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct recipes recipes = {0};
    const char *directory = project("a", 5);
    struct program build = START_BUILD(
        "sh", "-c", "head -c1 ${MAKEFLAGS##*fifo:} > /dev/null; make -sC $0", directory);
    recipes_await(&recipes, 2);
    succeeded(recipes_finish(&recipes, build, 2));
    assert_whole("cpu", 3);

    const char *script = "for fifo in ${MAKEFLAGS##*fifo:}*; do printf %50s > $fifo; done; "
                         "mock-command; make -sC $0";
    build = START_BUILD("sh", "-c", script, directory);
    struct mock_command gate = mock_command_await();
    succeeded(RUN_JOB("cpu", "--take", "2", "true")); /* which needs the FIFO to be empty */
    mock_command_exit(gate, 0);
    recipes_await(&recipes, 3);
    succeeded(recipes_finish(&recipes, build, 3));
    assert_whole("cpu", 3);
}

static void test_a_run_inside_a_build_uses_its_recipes_slot(void **state)
{
    (void)state;
    create_cpu_pool(3);
    struct recipes recipes = {0};
    write_file(sandbox_path("Makefile"),
               format("all: 1 2 3 4\n1 2 3 4:\n\t@slotbag run cpu mock-command\n"
                      "inner:\n\t@slotbag run cpu --jobserver make -sC %1$s\n"
                      "two:\n\t@slotbag run cpu --take 2 true\n"
                      "elsewhere:\n\t@slotbag run other --slots 2 --jobserver make -sC %1$s\n",
                      project("a", 4)));
    const char *targets[] = {"all", "inner", "elsewhere"};
    for (size_t i = 0, most = 3; i < SB_LENGTH(targets); most -= ++i == 2) {
        struct program build = START_BUILD("make", "-sC", sandbox_root(), targets[i]);
        recipes_await(&recipes, most);
        assert_string_equal(succeeded(recipes_finish(&recipes, build, most)).err, "");
    }
    EXPECT_REFUSED(program_finish(START_BUILD("make", "-sC", sandbox_root(), "two")),
                   "might never end");
}

static void test_a_build_of_another_pool_in_between_does_not_hide_the_first(void **state)
{
    (void)state;
    create_cpu_pool(1);
    succeeded(program_finish(START_BUILD("slotbag", "run", "other", "--slots", "1", "--jobserver",
                                         "slotbag", "run", "cpu", "true")));
}

static void test_a_job_of_another_pool_counts_as_one_recipe(void **state)
{
    (void)state;
    create_cpu_pool(3);
    CREATE("other", "slots=3");
    /* Long enough for the build's processes to be counted several times. */
    write_file(sandbox_path("Makefile"), "all: 1 2 3\n1 2 3:\n\t@slotbag run other sleep 1\n");
    struct program build = START_BUILD("make", "-sC", sandbox_root());
    assert_string_equal(succeeded(program_finish(build)).err, "");
}

static void test_only_a_pool_of_counts_can_be_a_jobserver(void **state)
{
    (void)state;
    CREATE("given", "values=a,b");
    CREATE("made", "slots=2", "create=echo a");
    CREATE("buffers", "slots=2", "size=4K");
    CREATE("connections", "slots=2", format("connect=unix:%s", sandbox_path("nobody")));
    const char *pools[] = {"given", "made", "buffers", "connections"};
    for (size_t i = 0; i < SB_LENGTH(pools); i++)
        expect_failure(RUN_JOB(pools[i], "--jobserver", "true"), 125, "only `slots`");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_a_second_build_gets_its_share_as_recipes_end),
        JOB_TEST(test_a_plain_job_gets_the_next_recipes_slot_and_the_build_gets_it_back),
        JOB_TEST(test_ninja_gives_way_too),
        JOB_TEST(test_a_build_that_is_linking_gives_up_the_rest),
        JOB_TEST(test_take_is_the_least_that_a_build_holds),
        JOB_TEST(test_a_build_keeps_its_pace_beside_a_waiter_that_needs_a_job_to_end),
        JOB_TEST(test_it_follows_the_pools_size_and_a_pause),
        JOB_TEST(test_a_killed_builds_slots_come_back_as_its_recipes_end),
        JOB_TEST(test_a_build_keeps_its_slots_and_its_pace_when_its_keeper_is_killed),
        JOB_TEST(test_a_build_finishes_without_keeper_and_run_and_the_next_tidies_up),
        JOB_TEST(test_ctrl_z_keeps_only_the_slots_in_use_and_ctrl_c_returns_all),
        JOB_TEST(test_a_build_goes_on_while_the_daemon_is_dead),
        JOB_TEST(test_a_build_outlasts_its_pool),
        JOB_TEST(test_lost_and_invented_tokens_change_nothing_in_the_pool),
        JOB_TEST(test_a_run_inside_a_build_uses_its_recipes_slot),
        JOB_TEST(test_a_build_of_another_pool_in_between_does_not_hide_the_first),
        JOB_TEST(test_a_job_of_another_pool_counts_as_one_recipe),
        JOB_TEST(test_only_a_pool_of_counts_can_be_a_jobserver),
    };
    return RUN_ONCE(tests);
}
