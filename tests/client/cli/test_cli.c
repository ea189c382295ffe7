/* slotbag create, status, destroy and shutdown. */
#include <fcntl.h>
#include <regex.h>
#include <string.h>

#include "tests/support/expect.h"

static void assert_silent(struct result result)
{
    assert_string_equal(succeeded(result).out, "");
    assert_string_equal(result.err, "");
}

static void assert_has_line(const char *text, const char *pattern)
{
    regex_t line;
    assert_int_equal(regcomp(&line, format("^ *%s$", pattern), REG_EXTENDED | REG_NEWLINE), 0);
    int rc = regexec(&line, text, 0, NULL, 0);
    regfree(&line);
    if (rc != 0)
        fail_msg("no line is like \"%s\" in:\n%.800s", pattern, text);
}

static void test_help_and_version_start_nothing(void **state)
{
    (void)state;
    assert_string_equal(succeeded(SLOTBAG("--version")).out, "slotbag " SLOTBAG_VERSION "\n");
    const char *help = succeeded(SLOTBAG("--help")).out;
    ASSERT_CONTAINS(help, "--slots");
    static const char *const commands[] = {"create", "status", "destroy", "shutdown"};
    for (size_t i = 0; i < SB_LENGTH(commands); i++) {
        assert_has_line(help, format("%s .*", commands[i]));
        ASSERT_CONTAINS(succeeded(SLOTBAG(commands[i], "--help")).out,
                        format("Usage: slotbag %s", commands[i]));
    }
    assert_string_equal(names_in(sandbox_root()), "");
}

static void test_mistakes_are_named_and_leave_nothing(void **state)
{
    (void)state;
    expect_failure(RUN(built("bin/slotbag")), 2, "command is missing");
    expect_failure(SLOTBAG("lend"), 2, "'lend'");
    expect_failure(SLOTBAG("create"), 2, "name is missing");
    expect_failure(SLOTBAG("create", "p"), 2, "slots");
    expect_failure(SLOTBAG("create", "p", "--slots"), 2, "--slots needs a value");
    expect_failure(SLOTBAG("create", "p", "--slots", "0"), 2, "at least 1");
    expect_failure(SLOTBAG("create", "p", "--colour", "red"), 2, "'--colour'");
    expect_failure(SLOTBAG("create", "p", "q", "--slots", "1"), 2, "'q'");
    expect_failure(SLOTBAG("create", "../p", "--slots", "1"), 2, "'..'");
    expect_failure(SLOTBAG("create", "two\nlines", "--slots", "1"), 2, "letters");
    expect_failure(SLOTBAG("status", "-x"), 2, "'-x'");
    expect_failure(SLOTBAG("shutdown", "p"), 2, "'p'");
    expect_failure(SLOTBAG("status", "absent"), 1, "no pool 'absent'");
    expect_failure(SLOTBAG("destroy", "absent"), 1, "no pool 'absent'");
    assert_string_equal(names_in(sandbox_root()), "");
}

static void test_a_slip_of_one_letter_gets_the_word_that_was_meant(void **state)
{
    (void)state;
    CREATE("gpus", "slots=1");
    ASSERT_CONTAINS(SLOTBAG("stauts").err, "did you mean 'status'?");
    ASSERT_CONTAINS(SLOTBAG("run", "gpus", "--tkae", "2", "true").err, "did you mean '--take'?");
    ASSERT_CONTAINS(SLOTBAG("create", "p", "vaules=a").err, "did you mean 'values'?");
    ASSERT_CONTAINS(SLOTBAG("run", "gpu", "true").err, "did you mean 'gpus'?");
    ASSERT_CONTAINS(SLOTBAG("pause", "gpuss").err, "did you mean 'gpus'?");
    assert_null(strstr(SLOTBAG("run", "cpu", "true").err, "did you mean"));
    ASSERT_CONTAINS(SLOTBAG("run", "gpus", "-n", "2", "--", "true").err, "unexpected '2' before");
}

static void test_create_takes_settings_in_any_form_and_place(void **state)
{
    (void)state;
    assert_silent(SLOTBAG("create", "a", "--slots", "3", "--size", "6K"));
    assert_silent(SLOTBAG("create", "--size=6K", "--slots=3", "b"));
    assert_silent(SLOTBAG("create", "c", "slots=3", "size=6K"));
    static const char *const names[] = {"a", "b", "c"};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        assert_int_equal(pool_number(names[i], "size"), 6144);
        assert_whole(names[i], 3);
    }
}

static void test_create_says_how_an_existing_pool_differs(void **state)
{
    (void)state;
    assert_silent(SLOTBAG("create", "p", "--slots", "3", "--size", "1K"));
    assert_silent(SLOTBAG("create", "p", "--slots", "3", "--size", "1024"));
    expect_failure(SLOTBAG("create", "p", "--slots", "4", "--size", "1K"), 0, "slots=3, not 4");
    expect_failure(SLOTBAG("create", "p", "--slots", "3", "--size", "2K"), 1, "size=1K, not 2K");
    assert_whole("p", 3);
}

struct fixture {
    struct child trainer;
    struct child queued;
};

/* Of three GPUs one was reclaimed, two are held, and somebody waits for two. */
static struct fixture set_up(void)
{
    CREATE("gpus", "values=a100,h100,t4");
    CREATE("frames", "slots=8", "size=6K");
    struct fixture fixture = {named(child_start("gpus"), "trainer"),
                              named(child_start("gpus"), "queued")};
    EXPECT_STEP(fixture.trainer, step_borrow_many, 2);
    kill_process(holder("gpus", 1).pid);
    EVENTUALLY(pool_number("gpus", "reclaimed") == 1);
    child_begin(fixture.queued, step_borrow_many, 2);
    EVENTUALLY(pool_number("gpus", "waiting") == 1);
    return fixture;
}

static void assert_is_process(const json_t *entry, struct child child, const char *comm)
{
    assert_int_equal(number_field(entry, "pid"), child.pid);
    assert_string_equal(text_field(entry, "comm"), comm);
}

static void test_json_has_the_counts_the_holders_and_the_waiters(void **state)
{
    (void)state;
    struct fixture fixture = set_up();
    json_t *status = status_json();
    json_t *daemon = json_object_get(status, "daemon");
    assert_string_equal(read_file(format("/proc/%lld/comm", number_field(daemon, "pid"))),
                        "slotbagd\n");
    assert_true(json_is_boolean(json_object_get(daemon, "bpf")));
    assert_int_equal(json_array_size(json_object_get(status, "pools")), 2);

    json_t *pool = pool_json("gpus");
    assert_string_equal(text_field(pool, "name"), "gpus");
    assert_int_equal(number_field(pool, "slots"), 3);
    assert_int_equal(number_field(pool, "set_aside"), 1);
    assert_int_equal(number_field(pool, "held"), 2);
    assert_int_equal(number_field(pool, "borrows"), 3);
    json_t *holders = json_object_get(pool, "holders");
    assert_int_equal(json_array_size(holders), 2);
    for (size_t i = 0; i < 2; i++) {
        assert_is_process(json_array_get(holders, i), fixture.trainer, "trainer");
        assert_int_equal(number_field(json_array_get(holders, i), "index"), i);
    }
    json_t *waiters = json_object_get(pool, "waiters");
    assert_int_equal(json_array_size(waiters), 1);
    assert_is_process(json_array_get(waiters, 0), fixture.queued, "queued");
}

static void test_the_table_shows_who_holds_what_for_how_long(void **state)
{
    (void)state;
    ASSERT_CONTAINS(succeeded(SLOTBAG("status")).out, "no pools");
    struct fixture fixture = set_up();
    const char *table = succeeded(SLOTBAG("status")).out;
    assert_has_line(table, "POOL +KIND +SLOTS +FREE +HELD +WAITING +RECLAIMED");
    assert_has_line(table, "frames +6 ?K(iB)? buffers +8 +8 +0 +0 +0");
    assert_has_line(table, "gpus +tokens +3 +0 +2 +1 +1 +1 set aside");
    assert_has_line(table,
                    format("holds +0 +a100 +[^ ]+ +[^ ]+ +%d +trainer", fixture.trainer.pid));
    assert_has_line(table,
                    format("holds +1 +h100 +[^ ]+ +[^ ]+ +%d +trainer", fixture.trainer.pid));
    assert_has_line(table,
                    format("waits +[^ ]+ +[^ ]+ +%d +queued, for 2 slots.*", fixture.queued.pid));
    assert_null(strstr(succeeded(SLOTBAG("status", "gpus")).out, "frames"));
}

static double seconds_held(void)
{
    json_t *first = json_array_get(json_object_get(pool_json("p"), "holders"), 0);
    return json_real_value(json_object_get(first, "seconds"));
}

static void test_the_time_held_is_that_of_the_present_lease(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child child = holder("p", 1);
    EVENTUALLY(seconds_held() >= 0.5);
    EXPECT_STEP(child, step_return, 0);
    int64_t began_ns = sb_now_ns();
    EXPECT_STEP(child, step_borrow, 0);
    double seconds = seconds_held();
    assert_true(seconds * 1e9 <= (double)(sb_now_ns() - began_ns));
}

static void test_an_overview_is_short_and_one_pools_status_is_whole(void **state)
{
    (void)state;
    CREATE("p", "slots=50");
    holder("p", 50);
    const char *overview = succeeded(SLOTBAG("status")).out;
    ASSERT_CONTAINS(overview, format("and %zu more held", 50 - count_of(overview, "holds")));
    assert_int_equal(count_of(succeeded(SLOTBAG("status", "p")).out, "holds"), 50);
}

static void test_a_strange_process_name_breaks_no_output(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child strange = named(child_start("p"), "a\"\n\x1b) \xff");
    EXPECT_STEP(strange, step_borrow, 0);
    json_t *entry = json_array_get(json_object_get(pool_json("p"), "holders"), 0);
    assert_is_process(entry, strange, "a\"\n\x1b) \\xff");
    static const char escaped[] = "a\"\\x0a\\x1b) \\xff";
    ASSERT_CONTAINS(succeeded(SLOTBAG("status")).out, escaped);
    kill_process(strange.pid);
    EXPECT_LOG("%s (pid %d)", escaped, strange.pid);
}

static void write_to_a_full_disk(void)
{
    dup2(open("/dev/full", O_WRONLY), STDOUT_FILENO);
}

static void test_output_that_cannot_be_written_is_a_failure(void **state)
{
    (void)state;
    const char *const command[] = {built("bin/slotbag"), "status", "--json", NULL};
    expect_failure(program_finish(program_start(write_to_a_full_disk, command)), 1, "cannot write");
}

static void test_destroy_refuses_a_pool_in_use(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    struct child user = holder("p", 1);
    expect_failure(SLOTBAG("destroy", "p"), 1, "in use (1 member, 1 held, 0 waiting); --force");
    EXPECT_STEP(user, step_return, 0);
    expect_failure(SLOTBAG("destroy", "p"), 1, "in use");

    EXPECT_STEP(user, step_close, 0);
    assert_silent(SLOTBAG("destroy", "p"));
    assert_string_equal(names_in(bag_path("pools")), "");
    assert_int_equal(child_do(user, step_open, (long)"p").rc, -ENOENT);
}

static void test_a_forced_destroy_tells_every_user(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    struct child idle = holder("p", 2);
    EXPECT_STEP(idle, step_return_all, 0);
    struct child user = holder("p", 1);
    struct child line[] = {waiter("p", 2), waiter("p", 2)};

    assert_silent(SLOTBAG("destroy", "p", "--force"));

    for (size_t i = 0; i < SB_LENGTH(line); i++) {
        struct step_result told = child_finish(line[i]);
        assert_int_equal(told.rc, -ESHUTDOWN);
        ASSERT_CONTAINS(told.errmsg, "'p' was destroyed");
    }
    assert_string_equal(names_in(bag_path("pools")), "");
    EXPECT_STEP(user, step_fill, 'u'); /* its buffer is still mapped */

    CREATE("p", "slots=5");
    EXPECT_STEP(user, step_return, 0);
    assert_int_equal(child_do(user, step_borrow, 0).rc, -ESHUTDOWN);
    assert_int_equal(child_do(idle, step_borrow, -1).rc, -ESHUTDOWN);
    EXPECT_STEP(user, step_close, 0);
    assert_whole("p", 5);
}

static void test_shutdown_returns_once_the_daemon_has_gone(void **state)
{
    (void)state;
    assert_silent(SLOTBAG("shutdown"));
    assert_string_equal(names_in(sandbox_root()), "");

    CREATE("p", "slots=1");
    struct child user = holder("p", 1);
    pid_t daemon = daemon_pid();
    assert_silent(SLOTBAG("shutdown"));
    assert_true(has_exited(daemon));
    assert_int_equal(await_exit(daemon), 0);
    assert_silent(SLOTBAG("shutdown"));
    EXPECT_HOLDS("p", user.pid, 1);
}

static void test_create_advises_only_what_can_be_done(void **state)
{
    (void)state;
    assert_silent(SLOTBAG("create", "p", "--slots", "1", "--size", "1K"));
    assert_non_null(
        strstr(SLOTBAG("create", "p", "--slots", "2", "--size", "1K").err, "slotbag set"));
    assert_non_null(
        strstr(SLOTBAG("create", "p", "--slots", "1", "--size", "1K", "--queues", "q").err,
               "destroy the"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_help_and_version_start_nothing),
        TEST(test_mistakes_are_named_and_leave_nothing),
        TEST(test_a_slip_of_one_letter_gets_the_word_that_was_meant),
        TEST(test_create_takes_settings_in_any_form_and_place),
        TEST(test_create_says_how_an_existing_pool_differs),
        TEST(test_json_has_the_counts_the_holders_and_the_waiters),
        TEST(test_the_table_shows_who_holds_what_for_how_long),
        TEST(test_the_time_held_is_that_of_the_present_lease),
        TEST(test_an_overview_is_short_and_one_pools_status_is_whole),
        TEST(test_a_strange_process_name_breaks_no_output),
        TEST(test_output_that_cannot_be_written_is_a_failure),
        TEST(test_destroy_refuses_a_pool_in_use),
        TEST(test_a_forced_destroy_tells_every_user),
        TEST(test_shutdown_returns_once_the_daemon_has_gone),
        TEST(test_create_advises_only_what_can_be_done),
    };
    return RUN_ONCE(tests);
}
