/* Which values a job gets: under an outer scheduler, with --pick, and with shares. */
#include <stdlib.h>

#include "tests/support/mock_command.h"

#define VARIABLE "TEST_DEVICES"
#define PRINT "--", "printenv", VARIABLE
#define UNDER(allowed, ...)                                                                        \
    RUN("env", format(VARIABLE "=%s", allowed), "slotbag", "run", "p", __VA_ARGS__)

static void create_gpus(const char *values)
{
    CREATE("p", format("values=%s", values), "env=" VARIABLE);
}

static void expect_output(struct result result, const char *line)
{
    assert_string_equal(succeeded(result).out, format("%s\n", line));
}

static void test_a_job_gets_a_value_that_the_outer_scheduler_allowed(void **state)
{
    (void)state;
    create_gpus("0-3");
    expect_output(UNDER("2,3", PRINT), "2");
    expect_output(UNDER("3 , 2", "--take", "2", PRINT), "2,3");
    expect_output(UNDER("7,3", PRINT), "3");
    expect_output(UNDER("1,2", "--pick", "2-3", PRINT), "2");
}

static void test_a_variable_that_allows_too_little_is_refused(void **state)
{
    (void)state;
    create_gpus("0-3");
    expect_failure(UNDER("", PRINT), 125, VARIABLE " is already set to ''");
    expect_failure(UNDER("GPU-8932f937", PRINT), 125, "leaves 0 of the values");
    expect_failure(UNDER("3,9", "--take", "2", PRINT), 125, "leaves 1 of the values");
    expect_failure(UNDER("2,3", "--pick", "0", PRINT), 125, "that --pick names");
}

static void test_the_variable_limits_counts_but_not_made_tokens(void **state)
{
    (void)state;
    CREATE("p", "slots=4", "env=" VARIABLE);
    expect_output(UNDER("3", PRINT), "3");
    expect_failure(UNDER("4", PRINT), 125, "leaves 0 of the values");
    CREATE("dbs", "slots=1", "create=echo made", "env=" VARIABLE);
    expect_output(RUN("env", format(VARIABLE "=postgres"), "slotbag", "run", "dbs", PRINT), "made");
}

static void test_a_nested_job_gets_another_of_the_allowed_values(void **state)
{
    (void)state;
    create_gpus("0-3");
    expect_output(RUN_JOB("p", "--", "slotbag", "run", "p", PRINT), "1");
    expect_output(UNDER("2,3", "--", "slotbag", "run", "p", PRINT), "3");
    expect_output(RUN_JOB("p", "--", "env", format(VARIABLE "=3"), "slotbag", "run", "p", PRINT),
                  "3");
    expect_failure(UNDER("2,3", "--", "slotbag", "run", "p", "--", "slotbag", "run", "p", PRINT),
                   125, "would never end");
    expect_failure(RUN_JOB("p", "--", "slotbag", "run", "p", "--pick", "0", PRINT), 125,
                   "would never end");
}

static void test_a_job_of_another_pool_is_an_outer_scheduler(void **state)
{
    (void)state;
    create_gpus("0-3");
    CREATE("outer", "values=2", "env=" VARIABLE);
    expect_output(RUN_JOB("outer", "--", "slotbag", "run", "p", PRINT), "2");
}

static void expect_jobs_to_spread(void)
{
    int on_first = 0;
    for (int i = 0; i < 4; i++)
        START_RUN("p", "mock-command");
    for (int i = 0; i < 4; i++)
        on_first += !strcmp(mock_command_await().value, "0");
    assert_int_equal(on_first, 2);
}

static void test_jobs_that_start_together_spread_over_the_shares(void **state)
{
    (void)state;
    create_gpus("0,0,0,0,1,1,1,1");
    expect_jobs_to_spread();
}

static void test_they_spread_also_if_each_share_must_be_checked_first(void **state)
{
    (void)state;
    CREATE("p", "values=0,0,0,0,1,1,1,1", "validate=true", "validate_after=0");
    EVENTUALLY(pool_number("p", "free") == 8);
    expect_jobs_to_spread();
    expect_output(RUN_JOB("p", "--pick", "1", "--", "printenv", "SLOTBAG_VALUE"), "1");
}

static void test_one_job_gets_distinct_values(void **state)
{
    (void)state;
    create_gpus("0,0,0,1,1,1");
    expect_output(RUN_JOB("p", "--take", "2", PRINT), "0,1");
    struct result more = succeeded(RUN_JOB("p", "--take", "4", PRINT));
    assert_string_equal(more.out, "0,0,1,1\n");
    ASSERT_CONTAINS(more.err, "only 2 different values");
    expect_failure(UNDER("0,1", "--take", "3", PRINT), 125, "leaves 2 of the values");
}

static void test_a_job_waits_for_its_pick_while_others_pass(void **state)
{
    (void)state;
    create_gpus("0-3");
    START_RUN("p", "--pick", "2", "mock-command");
    struct mock_command first = mock_command_await();
    expect_failure(RUN_JOB("p", "-n", "--pick", "2", PRINT), 75, "values that it picks");
    struct program picker = START_RUN("p", "--pick", "2", PRINT);
    EVENTUALLY(pool_number("p", "waiting") == 1);
    expect_output(RUN_JOB("p", "-n", "--take", "3", PRINT), "0,1,3");
    mock_command_exit(first, 0);
    expect_output(program_finish(picker), "2");
    assert_int_equal(pool_number("p", "rescues"), 0);
}

static void test_a_bad_pick_is_refused_at_once(void **state)
{
    (void)state;
    create_gpus("0-3");
    expect_failure(RUN_JOB("p", "--pick", "9", PRINT), 125, "none of the values");
    expect_failure(RUN_JOB("p", "--pick", "2,2", "--take", "2", PRINT), 125,
                   "only 1 of the values");
    ASSERT_CONTAINS(succeeded(RUN_JOB("p", "--pick", "2,7", PRINT)).err, "has no value '7'");
    expect_failure(RUN_JOB("p", "--pick", "0-500", PRINT), 125, "at most 128");
    EXPECT_REFUSED(RUN_JOB("p", "--pick", "", PRINT), "--pick");
    EXPECT_REFUSED(RUN_JOB("p", "--pick", "3-1", PRINT), "runs backwards");
}

static void test_a_nested_job_may_not_pick_the_count_that_encloses_it(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    expect_failure(RUN_JOB("p", "--pick", "0", "--", "slotbag", "run", "p", "--pick", "0", "true"),
                   125, "'p'");
}

static void test_a_nested_job_is_told_of_the_cap(void **state)
{
    (void)state;
    CREATE("p", "slots=4", "max_per_user=2");
    expect_failure(RUN_JOB("p", "--take", "3", "true"), 125, "max_per_user=2");
    expect_failure(RUN_JOB("p", "--take", "2", "--", "slotbag", "run", "p", "true"), 125,
                   "would never end");
    struct child other = holder("p", 1);
    struct program nested = START_RUN("p", "--", "slotbag", "run", "p", "true");
    AWAIT_TEXT(nested.err_path, "waits until another of that user's jobs ends");
    expect_failure(RUN_JOB("p", "-n", "true"), 75, "this user holds 2, and max_per_user is 2");
    EXPECT_STEP(other, step_return, 0);
    succeeded(program_finish(nested));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_a_job_gets_a_value_that_the_outer_scheduler_allowed),
        JOB_TEST(test_a_variable_that_allows_too_little_is_refused),
        JOB_TEST(test_the_variable_limits_counts_but_not_made_tokens),
        JOB_TEST(test_a_nested_job_gets_another_of_the_allowed_values),
        JOB_TEST(test_a_job_of_another_pool_is_an_outer_scheduler),
        JOB_TEST(test_jobs_that_start_together_spread_over_the_shares),
        JOB_TEST(test_they_spread_also_if_each_share_must_be_checked_first),
        JOB_TEST(test_one_job_gets_distinct_values),
        JOB_TEST(test_a_job_waits_for_its_pick_while_others_pass),
        JOB_TEST(test_a_bad_pick_is_refused_at_once),
        JOB_TEST(test_a_nested_job_may_not_pick_the_count_that_encloses_it),
        JOB_TEST(test_a_nested_job_is_told_of_the_cap),
    };
    return RUN_ONCE(tests);
}
