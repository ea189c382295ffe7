/* How the daemon runs a pool's commands: what they inherit, and what happens when one hangs. */

#include "tests/support/expect.h"
#include "tests/support/token_commands.h"

static void test_a_command_that_hangs_holds_up_nothing_and_is_killed_whole(void **state)
{
    (void)state;
    create_flag("create.shut");
    CREATE("p", "slots=1", "command_timeout=1h", MAKE);
    CREATE("hung", "slots=1", "command_timeout=200ms",
           "create=sleep 1000 & echo $! >> \"$WORK/sleep.runs\"; wait");
    CREATE("other", "slots=1", "size=1K");
    struct child next = waiter("p", 1);
    first_run_of("create");

    assert_reclaims("other");
    waiter("hung", 1);
    pid_t sleeper = first_run_of("sleep");
    expect_timeout_for(open_pool("hung"), "create took over 200");
    EVENTUALLY(has_exited(sleeper));

    remove_flag("create.shut");
    EXPECT_DONE(next);
}

static void test_a_server_that_create_leaves_running_does_not_hold_it_up(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "create=sleep 1000 & echo $!", "destroy=kill \"$SLOTBAG_VALUE\"");
    pid_t server = (pid_t)strtol(use_once(open_pool("p")), NULL, 10);
    assert_false(has_exited(server));
    assert_destroys_all();
    EVENTUALLY(has_exited(server));
}

static void test_a_value_reaches_commands_as_it_is_and_is_never_run(void **state)
{
    (void)state;
    const char *values[] = {
        "$(touch $WORK/ran) `touch $WORK/ran`; touch $WORK/ran",
        "'; touch $WORK/ran; '\"; touch $WORK/ran; \"",
        "-n * ~ \\n %s%n a=b,c \t\033\377\xc3\xa9",
        format("%0255d", 1),
    };
    CREATE("p", "slots=1", "env=MINE", "create=cat \"$WORK/value\"; printf '\\r\\n\\n'",
           "destroy=printf '%s|%s' \"$SLOTBAG_VALUE\" \"$MINE\" > \"$WORK/seen\"", "max_idle=0");
    struct slotbag *pool = open_pool("p");
    for (size_t i = 0; i < SB_LENGTH(values); i++) {
        write_file(sandbox_path("value"), values[i]);
        assert_string_equal(use_once(pool), values[i]);
        EVENTUALLY(pool_number("p", "unmade") == 1);
        assert_string_equal(read_file(sandbox_path("seen")), format("%s|%s", values[i], values[i]));
    }
    assert_false(exists(sandbox_path("ran")));
}

static void test_a_command_inherits_no_descriptors_and_no_blocked_signals(void **state)
{
    (void)state;
    CREATE("p", "slots=1",
           "create=echo $(ls /proc/self/fd) $(sed -n 's/^SigBlk:.//p' /proc/self/status)");
    assert_string_equal(use_once(open_pool("p")), "0 1 2 3 0000000000000000"); /* 3 is ls's own */
}

static void test_a_create_that_takes_too_long_may_clean_up(void **state)
{
    (void)state;
    const char *mark = sandbox_path("cleaned");
    CREATE("p", "slots=1", "min_idle=1", "command_timeout=200ms",
           format("create=trap 'touch %s; exit 1' TERM; sleep 600 & wait", mark));
    EVENTUALLY(access(mark, F_OK) == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TOKEN_TEST(test_a_command_that_hangs_holds_up_nothing_and_is_killed_whole),
        TOKEN_TEST(test_a_server_that_create_leaves_running_does_not_hold_it_up),
        TOKEN_TEST(test_a_value_reaches_commands_as_it_is_and_is_never_run),
        TOKEN_TEST(test_a_command_inherits_no_descriptors_and_no_blocked_signals),
        TEST(test_a_create_that_takes_too_long_may_clean_up),
    };
    return RUN_ONCE(tests);
}
