/* What `slotbag run` says, and when: a mistyped command, and --quiet. */
#include <sys/stat.h>

#include "tests/support/mock_command.h"

static void test_a_mistyped_command_fails_before_it_waits(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child other = holder("p", 1);
    const char *script = sandbox_path("not-executable");
    write_file(script, "echo ran\n");
    expect_failure(RUN_JOB("p", "-w", "20", "no-such-command"), 127, "'no-such-command'");
    expect_failure(RUN_JOB("p", "-n", "./no-such-command"), 127, "No such file");
    expect_failure(RUN_JOB("p", ""), 127, "''");
    expect_failure(RUN_JOB("p", "not-executable"), 126, "Permission denied");
    expect_failure(RUN_JOB("p", script), 126, "Permission denied");
    expect_failure(RUN_JOB("p", format("%s/below", script)), 126, "Not a directory");
    expect_failure(RUN_JOB("p", "/"), 126, "'/'");
    assert_int_equal(pool_number("p", "waits"), 0);
    expect_whole_after(other, "p", 1);
}

static void test_a_file_that_cannot_be_run_hides_no_program_later_on_the_path(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    holder("p", 1);
    write_file(sandbox_path("true"), "");
    assert_int_equal(RUN_JOB("p", "-n", "true").status, 75);
    assert_int_equal(RUN("env", "-u", "PATH", built("bin/slotbag"), "run", "p", "-n", "sh").status,
                     75);
}

static void test_a_command_may_come_with_its_slot(void **state)
{
    (void)state;
    const char *tool = sandbox_path("tool");
    CREATE("made", "slots=1", format("create=ln -s /bin/echo %s && echo value", tool));
    assert_string_equal(succeeded(RUN_JOB("made", tool, "made")).out, "made\n");

    assert_int_equal(mkdir(sandbox_path("bin"), 0700), 0);
    assert_int_equal(symlink("/bin/true", sandbox_path("bin/other-tool")), 0);
    CREATE("paths", format("values=%s", sandbox_path("bin")), "env=PATH");
    struct child other = holder("paths", 1);
    /* A PATH that is set would be taken for an outer scheduler's limit. */
    const char *slotbag = built("bin/slotbag");
    struct program by_path = START("env", "-u", "PATH", slotbag, "run", "paths", "other-tool");
    EVENTUALLY(pool_number("paths", "waiting") == 1);
    struct program by_env =
        START("env", "-u", "PATH", slotbag, "run", "paths", "/usr/bin/env", sandbox_path("later"));
    EVENTUALLY(pool_number("paths", "waiting") == 2);
    assert_int_equal(symlink("/bin/true", sandbox_path("later")), 0);
    EXPECT_STEP(other, step_return, 0);
    succeeded(program_finish(by_path));
    succeeded(program_finish(by_env));
}

static void expect_silence(struct result result, int status)
{
    assert_string_equal(result.err, "");
    assert_int_equal(result.status, status);
}

static void test_a_quiet_job_says_nothing_of_what_is_no_error(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    expect_silence(RUN_JOB("p", "--quiet", "--slots", "9", "true"), 0);
    expect_silence(RUN_JOB("p", "--quiet", "sh", "-c", "mock-command & exit 3"), 3);
    mock_command_await();
    expect_silence(RUN_JOB("p", "--quiet", "-n", "true"), 75);
    expect_silence(RUN_JOB("p", "-q", "-w", "0.01", "-E", "0", "false"), 0);
}

static void test_a_quiet_job_still_reports_errors(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    expect_failure(RUN_JOB("absent", "--quiet", "true"), 125, "no pool 'absent'");
    expect_failure(RUN_JOB("p", "--quiet", "--take", "2", "true"), 125, "only 1 slot");
    expect_failure(RUN_JOB("p", "--quiet", "no-such-command"), 127, "'no-such-command'");
    assert_string_equal(RUN_JOB("p", "--quiet", "sh", "-c", "echo own >&2").err, "own\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_a_mistyped_command_fails_before_it_waits),
        JOB_TEST(test_a_file_that_cannot_be_run_hides_no_program_later_on_the_path),
        JOB_TEST(test_a_command_may_come_with_its_slot),
        JOB_TEST(test_a_quiet_job_says_nothing_of_what_is_no_error),
        JOB_TEST(test_a_quiet_job_still_reports_errors),
    };
    return RUN_ONCE(tests);
}
