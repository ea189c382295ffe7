/* slotbag history: what it records of each way in which a job can end, and how it is asked. */

#include <pwd.h>
#include <signal.h>

#include "common/clock.h"
#include "common/job_note.h"
#include "tests/support/history.h"

#define ODD "a\"b\\\n\033[2J\xff"

/* Each is rounded to a millisecond. */
static void assert_near(double a, double b)
{
    assert_true(a - b < 0.004 && b - a < 0.004);
}

static void test_a_job_is_recorded_with_its_user_command_values_and_status(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c");
    holder("p", 1);
    const char *long_word = format("%05000d", 7);
    int64_t before_ns = sb_wall_ns();
    struct program program =
        START(built("bin/slotbag"), "run", "p", "--take", "2", "--label", ODD, "--", "sh", "-c",
              format("%s; exit 3", UNTIL_TOLD), "two words", long_word);
    const json_t *job = await_job(0, "running");
    assert_true(json_is_null(json_object_get(job, "ended")));
    const json_t *shown = json_array_get(json_object_get(pool_json("p"), "holders"), 2);
    const char *user = getpwuid(getuid()) ? getpwuid(getuid())->pw_name : format("%u", getuid());
    ASSERT_CONTAINS(SLOTBAG("status").out, format("  %s ", user));
    ASSERT_CONTAINS(SLOTBAG("status").out, "sh (a\"b\\\\x0a\\x1b[2J\\xff)\n");
    tell_jobs_to_end();
    assert_int_equal(program_finish(program).status, 3);

    job = await_job(0, "exited");
    const json_t *const both[] = {job, shown};
    for (size_t i = 0; i < SB_LENGTH(both); i++) {
        assert_int_equal(number_field(both[i], "uid"), getuid());
        assert_string_equal(text_field(both[i], "user"), user);
        assert_string_equal(text_field(both[i], "label"), "a\"b\\\n\033[2J\\xff");
        assert_string_equal(words_in(both[i], "command"),
                            format("sh,-c,%s; exit 3,two words,%s", UNTIL_TOLD, long_word));
    }
    assert_int_equal(number_field(job, "pid"), number_field(shown, "pid"));
    assert_string_equal(words_in(job, "values"), "b,c");
    assert_int_equal(number_field(job, "exit_status"), 3);
    assert_true(time_in(job, "asked") + 0.001 >= (double)before_ns / SB_SECOND);
    assert_true(time_in(job, "ended") > time_in(job, "started"));
    assert_true(time_in(job, "ended") <= (double)sb_wall_ns() / SB_SECOND);
    assert_near(time_in(job, "slot_seconds"), 2 * time_in(job, "held_seconds"));
    const char *table = SLOTBAG("history").out;
    ASSERT_CONTAINS(table, "exit 3  [a\"b\\\\x0a\\x1b[2J\\xff] sh -c '");
    ASSERT_CONTAINS(strstr(table, "SLOT-HOURS"), user);
    succeeded(SLOTBAG("run", "p", "--", "true", "a' 'b", ""));
    ASSERT_CONTAINS(SLOTBAG("history").out, "  true 'a'\\'' '\\''b' ''\n");
}

static void test_limits_on_labels_commands_and_times_are_told(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    EXPECT_REFUSED(SLOTBAG("run", "p", "--label", format("%064d", 0), "--", "true"), "limit is 63");
    succeeded(SLOTBAG("run", "p", "--", "true", format("%0100000d", 0)));
    assert_true(json_is_true(json_object_get(await_job(0, "exited"), "command_is_cut")));
    EXPECT_REFUSED(SLOTBAG("run", "p", "--label", "--", "true"), "--label needs a value");
    EXPECT_REFUSED(SLOTBAG("history", "q"), "no pool 'q'");
    EXPECT_REFUSED(SLOTBAG("history", "--value", "0-99999"), "limit is 128");
    EXPECT_REFUSED(SLOTBAG("history", "../p"), "../p");
    EXPECT_REFUSED(SLOTBAG("history", "--since", "2031-02-30"), "is not a time");
    EXPECT_REFUSED(SLOTBAG("history", "--since", "1h", "--until", "2h"), "is before");
}

static struct program start_job(void)
{
    return START(built("bin/slotbag"), "run", "p", "--", "sh", "-c", UNTIL_TOLD);
}

static void test_every_way_to_end_is_told_apart(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    SLOTBAG("run", "p", "--", "sh", "-c", "kill -SEGV $$");
    assert_int_equal(number_field(await_job(0, "killed"), "signal"), SIGSEGV);
    SLOTBAG("run", "p", "--take", "2", "--", "true");
    await_job(1, "refused");

    struct program running = start_job();
    await_job(2, "running");
    SLOTBAG("run", "p", "-w", "0.02", "--", "true");
    assert_true(time_in(await_job(3, "timed_out"), "waited_seconds") >= 0.015);
    struct program queued = start_job();
    await_job(4, "waiting");
    kill(queued.pid, SIGINT);
    assert_true(json_is_null(json_object_get(await_job(4, "interrupted"), "started")));
    EVENTUALLY(number_field(await_job(2, "running"), "pid") != running.pid);
    long long pid = number_field(await_job(2, "running"), "pid");
    succeeded(SLOTBAG("cancel", "p", format("%lld", pid)));
    const json_t *by = json_object_get(await_job(2, "cancelled"), "cancelled_by");
    assert_int_equal(number_field(by, "uid"), getuid());

    running = START(built("bin/slotbag"), "run", "p", "--", "sh", "-c",
                    format("echo $$ > %s; exec sleep 1000", sandbox_path("pid")));
    AWAIT_TEXT(sandbox_path("pid"), "\n");
    kill_process(child_of(running.pid, 0));
    kill_process(running.pid);
    await_job(5, "running");
    kill((pid_t)strtol(read_file(sandbox_path("pid")), NULL, 10), SIGKILL);
    EVENTUALLY(strstr(text_field(job_in(HISTORY("p"), 5), "state"), "killed"));
    assert_string_equal(words_in(job_in(HISTORY("p"), 5), "values"), "0");

    start_job();
    await_job(6, "running");
    succeeded(SLOTBAG("destroy", "p", "--force"));
    tell_jobs_to_end();
    EVENTUALLY(strcmp(text_field(job_in(HISTORY("p"), 6), "state"), "running") != 0);
    assert_string_not_equal(text_field(job_in(HISTORY("p"), 6), "state"), "unknown");
}

static void expect_cause(size_t job, const char *cause)
{
    assert_string_equal(text_field(await_job(job, "refused"), "cause"), cause);
    ASSERT_CONTAINS(SLOTBAG("history").out, format("could not start: %s ", cause));
}

static void test_a_job_that_could_not_start_has_a_cause(void **state)
{
    (void)state;
    CREATE("p", "values=a", "env=CARD", "max_waiters=1");
    SLOTBAG("run", "p", "--take", "2", "--", "true");
    expect_cause(0, "impossible request");
    RUN("env", "CARD=b", built("bin/slotbag"), "run", "p", "--", "true");
    expect_cause(1, "env allows too few values");
    SLOTBAG("run", "p", "--jobserver", "--", "true");
    expect_cause(2, "no jobserver");
    SLOTBAG("run", "p", "--", built("bin/slotbag"), "run", "p", "--", "true");
    expect_cause(4, "outer job has the slots");
    assert_null(json_object_get(await_job(3, "exited"), "cause"));

    holder("p", 1);
    SLOTBAG("run", "p", "--", sandbox_path("missing"));
    expect_cause(5, "command not found");
    SLOTBAG("run", "p", "--", sandbox_root());
    expect_cause(6, "command not runnable");
    start_job();
    EVENTUALLY(json_array_size(json_object_get(pool_json("p"), "waiters")) == 1);
    SLOTBAG("run", "p", "--", "true");
    expect_cause(8, "too many waiters");
}

static void test_jobs_that_start_and_end_with_no_daemon_are_recorded(void **state)
{
    (void)state;
    CREATE("p", "values=a");
    struct child first = holder("p", 1);
    struct program program =
        START(built("bin/slotbag"), "run", "p", "--", "sh", "-c", "exit 5", format("%0200d", 1));
    EVENTUALLY(pool_number("p", "waiting") == 1);
    supervise_daemon();
    kill_process(daemon_pid());
    EXPECT_STEP(first, step_return, 0);
    assert_int_equal(program_finish(program).status, 5);
    double ended_by = (double)sb_wall_ns() / SB_SECOND;
    launch_daemon(NULL);

    const json_t *job = await_job(0, "exited");
    assert_int_equal(number_field(job, "exit_status"), 5);
    assert_string_equal(words_in(job, "values"), "a");
    assert_string_equal(words_in(job, "command"), format("sh,-c,exit 5,%0200d", 1));
    assert_true(time_in(job, "ended") <= ended_by);
    assert_int_equal(count_jobs(HISTORY("p")), 1);
}

/* A keeper's note is in memory that every member can write. */
static void test_a_false_note_changes_no_user_and_gives_no_absurd_time(void **state)
{
    (void)state;
    CREATE("p", "values=a");
    struct program program = start_job();
    await_job(0, "running");
    struct sb_bag bag = map_segment("p");
    struct sb_job_note *note = &bag.segment->job_notes[0];
    uint32_t incarnation = note->incarnation;
    assert_int_not_equal(incarnation, 0);
    memset(note, 0xff, sizeof(*note));
    note->incarnation = incarnation;
    note->changed_ns = INT64_MAX;
    kill_process(child_of(program.pid, 0));
    tell_jobs_to_end();
    program_finish(program);
    EVENTUALLY(pool_number("p", "members") == 0);
    const json_t *job = job_in(HISTORY("p"), 0);
    assert_int_equal(number_field(job, "uid"), getuid());
    assert_int_equal(number_field(job, "slots"), 1);
    assert_true(time_in(job, "ended") <= (double)sb_wall_ns() / SB_SECOND);
    assert_true(time_in(job, "slot_seconds") <= time_in(job, "held_seconds") + 0.002);
}

static const char *local_time(double seconds, const char *pattern)
{
    char *text =
        succeeded(RUN("date", format("--date=@%.0f", seconds), format("+%s", pattern))).out;
    return strsep(&text, "\n");
}

static void test_filters_say_who_had_a_value_at_a_time(void **state)
{
    (void)state;
    CREATE("p", "values=1,2,12");
    succeeded(SLOTBAG("run", "p", "--pick", "12", "--", "true"));
    struct program program =
        START(built("bin/slotbag"), "run", "p", "--pick", "2", "--", "sh", "-c", UNTIL_TOLD);
    await_job(1, "running");
    const char *from = format("@%.6f", (double)sb_wall_ns() / SB_SECOND);
    assert_int_equal(count_jobs(HISTORY("--since", "now")), 1);
    const char *to = format("@%.6f", (double)sb_wall_ns() / SB_SECOND);
    tell_jobs_to_end();
    succeeded(program_finish(program));
    succeeded(SLOTBAG("run", "p", "--pick", "2", "--", "true"));

    assert_int_equal(count_jobs(HISTORY("p", "--value", "2")), 2);
    assert_int_equal(count_jobs(HISTORY("p", "--value", "1-2,12")), 3);
    ASSERT_CONTAINS(SLOTBAG("history", "--value", "9").out, "none with the value '9'");
    ASSERT_CONTAINS(SLOTBAG("history", "--user", "alcie").out, "none of user 'alcie'");
    /* It began before the period, and ended after it. */
    const json_t *during = HISTORY("p", "--value", "2", "--since", from, "--until", to);
    assert_int_equal(count_jobs(during), 1);
    assert_string_equal(words_in(job_in(during, 0), "command"), "sh,-c," UNTIL_TOLD);
    assert_near(time_in(json_array_get(json_object_get(during, "users"), 0), "held_seconds"),
                strtod(to + 1, NULL) - strtod(from + 1, NULL));
    assert_int_equal(count_jobs(HISTORY("--user", format("%u", getuid()))), 3);
    assert_int_equal(count_jobs(HISTORY("--user", text_field(job_in(during, 0), "user"))), 3);
    assert_int_equal(count_jobs(HISTORY("--user", "nobody-here")), 0);

    double now = time_in(job_in(during, 0), "started");
    const char *earlier = local_time(now - 600, "%H:%M");
    const char *later = local_time(now + 600, "%H:%M");
    assert_int_equal(count_jobs(HISTORY("--since", earlier, "--until", later)), 3);
    assert_int_equal(count_jobs(HISTORY("--since", later, "--until", earlier)), 0);
    assert_int_equal(count_jobs(HISTORY("--since", "yesterday 22:00")), 3);
    assert_int_equal(count_jobs(HISTORY("--until", "1h")), 0);
    assert_int_equal(count_jobs(HISTORY("--until", local_time(now - 60, "%FT%T%z"))), 0);
    assert_int_equal(count_jobs(HISTORY("--until", local_time(now + 60, "%F %T"))), 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_job_is_recorded_with_its_user_command_values_and_status),
        TEST(test_limits_on_labels_commands_and_times_are_told),
        TEST(test_every_way_to_end_is_told_apart),
        TEST(test_a_job_that_could_not_start_has_a_cause),
        TEST(test_jobs_that_start_and_end_with_no_daemon_are_recorded),
        TEST(test_a_false_note_changes_no_user_and_gives_no_absurd_time),
        TEST(test_filters_say_who_had_a_value_at_a_time),
    };
    return RUN_ONCE(tests);
}
