/* Made tokens are not lost when the daemon dies, whatever command is running. */

#include "tests/support/call_stepper.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/rlimits.h"
#include "tests/support/token_commands.h"

static void test_tokens_outlive_the_daemon_and_its_successor_destroys_them(void **state)
{
    (void)state;
    CREATE("p", "slots=2", MAKE, RESET, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease held = borrowed(pool);
    struct slotbag_lease returned = borrowed(pool);
    const char *held_dirt = leave_in(held.value, "dirt");
    const char *returned_dirt = leave_in(returned.value, "dirt");
    kill_process(daemon_pid());
    ASSERT_OK(slotbag_return(pool, &returned));

    borrowed(pool);

    assert_true(exists(held_dirt));
    assert_false(exists(returned_dirt));
    assert_int_equal(runs_of("create"), 2);
    assert_destroys_all();
}

static void test_a_check_that_was_due_is_not_forgotten_with_the_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "validate_after=20ms", MAKE, VALIDATE, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    const char *rot = leave_in(use_once(pool), "rot");
    EVENTUALLY(sb_word_state(atomic_load(sb_word_at(&bag, 0))) == SB_PARKED);
    succeeded(SLOTBAG("set", "p", "--validate-after", "1h"));
    succeeded(SLOTBAG("pause", "p"));
    restart_daemon();
    succeeded(SLOTBAG("resume", "p"));
    borrowed(pool);
    assert_false(exists(rot));
}

/* Brings the command under way, and kills the daemon. The command ends before or after the next. */
static void kill_daemon_during(const char *command, bool ends_unwatched)
{
    CREATE("p", "slots=1", "max_uses=2", MAKE, VALIDATE, RESET, DESTROY);
    supervise_daemon();
    const char *flag = format("%s.shut", command);
    create_flag(flag);
    struct child user = child_start("p");
    bool on_creation = !strcmp(command, "create") || !strcmp(command, "validate");
    if (!on_creation) {
        EXPECT_STEP(user, step_borrow, -1);
        EXPECT_STEP(user, strcmp(command, "reset") ? step_discard : step_return, 0);
    }
    child_begin(user, step_borrow, -1);
    pid_t orphan = first_run_of(command);
    kill_process(daemon_pid());

    if (ends_unwatched) {
        remove_flag(flag);
        EVENTUALLY(has_exited(orphan));
    }
    launch_daemon(NULL);
    if (!ends_unwatched) {
        assert_int_equal(pool_number("p", "preparing"), 1);
        assert_int_equal(runs_of("create"), 1);
        assert_int_equal(runs_of(command), 1);
        remove_flag(flag);
    }
    assert_true(exists(EXPECT_DONE(user).value));
    assert_true(has_exited(orphan));
    assert_int_equal(tokens_in_existence(), 1);
    assert_destroys_all();
}

static void test_a_daemon_killed_during_any_command_loses_no_token(void **state)
{
    static const char *const commands[] = {"create", "validate", "reset", "destroy"};
    for (size_t i = 0; i < 2 * SB_LENGTH(commands); i++) {
        kill_daemon_during(commands[i / 2], i % 2);
        assert_int_equal(sandbox_leave(state) || token_commands_enter(state), 0);
    }
}

/* False if the daemon had the slot ready again before it had made that many calls. */
static bool kill_daemon_after(int calls, int (*end_lease)(struct slotbag *, struct slotbag_lease *))
{
    pid_t daemon = launch_daemon(NULL);
    supervise_daemon();
    CREATE("p", "slots=1", "min_idle=1", "command_timeout=1h", MAKE, VALIDATE, RESET, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    struct slotbag_lease lease = borrowed(pool);
    const char *dirt = leave_in(lease.value, "dirt");
    struct call_stepper stepper = call_stepper_attach(daemon);
    ASSERT_OK(end_lease(pool, &lease));
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    while (calls && sb_word_state(atomic_load(sb_word_at(&bag, 0))) != SB_FREE) {
        calls -= call_stepper_step(&stepper) == CALL_STEP_TAKEN;
        assert_true(sb_now_ns() < give_up_ns);
    }
    call_stepper_kill(&stepper);

    launch_daemon(NULL);
    assert_true(exists(borrowed(pool).value));
    assert_false(exists(dirt));
    assert_int_equal(tokens_in_existence(), 1);
    assert_null(strstr(names_in(bag_path("pools")), ".output"));
    assert_destroys_all();
    return !calls;
}

static void kill_daemon_after_each_call(void **state,
                                        int (*end_lease)(struct slotbag *, struct slotbag_lease *))
{
    for (int calls = 0; kill_daemon_after(calls, end_lease); calls++)
        assert_int_equal(sandbox_leave(state) || token_commands_enter(state), 0);
}

static void test_a_daemon_killed_at_any_call_of_a_reset_holds_up_no_token(void **state)
{
    kill_daemon_after_each_call(state, slotbag_return);
}

static void test_nor_does_one_killed_at_any_call_of_a_replacement(void **state)
{
    kill_daemon_after_each_call(state, slotbag_discard);
}

static void end_creations_while_no_file_can_be_written(void)
{
    pid_t daemon = daemon_pid();
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    set_soft_limit(daemon, RLIMIT_FSIZE, 0);
    remove_flag("create.shut");
    EVENTUALLY(!child_of(daemon, 0));
    EXPECT_REFUSED(SLOTBAG("status", "p"), strerror(EFBIG)); /* so it has tried the journal */
    set_soft_limit(daemon, RLIMIT_FSIZE, usual.rlim_cur);
}

static void test_a_token_is_not_lost_while_its_journal_cannot_be_written(void **state)
{
    (void)state;
    create_flag("create.shut");
    CREATE("p", "slots=1", "min_idle=1", MAKE, DESTROY);
    first_run_of("create");
    end_creations_while_no_file_can_be_written();
    assert_true(exists(borrowed(open_pool("p")).value));
    assert_int_equal(tokens_in_existence(), 1);
    assert_destroys_all();
}

/* The first success lets the pool make the other two together. */
static void test_nor_do_two_slots_get_one_value_then(void **state)
{
    (void)state;
    create_flag("create.shut");
    CREATE(
        "p", "slots=3", "min_idle=3",
        "create=[ $SLOTBAG_INDEX = 0 ] && echo first && exit; cd \"$WORK\"; echo >> create.runs; "
        "while [ -e create.shut ]; do sleep 0.01; done; echo same");
    EVENTUALLY(runs_of("create") == 2);
    end_creations_while_no_file_can_be_written();
    struct slotbag *pool = open_pool("p");
    borrowed(pool);
    borrowed(pool);
    expect_timeout_for(pool, "create printed 'same', which another slot has");
}

static void test_an_earlier_daemons_command_is_timed_too(void **state)
{
    (void)state;
    create_flag("create.shut");
    CREATE("p", "slots=1", "min_idle=1", "command_timeout=1h", MAKE, DESTROY);
    pid_t orphan = first_run_of("create");
    succeeded(SLOTBAG("set", "p", "--command-timeout", "200ms"));
    restart_daemon();
    EVENTUALLY(has_exited(orphan));
}

static void test_a_destruction_that_the_daemons_death_cuts_short_is_finished(void **state)
{
    (void)state;
    CREATE("p", "slots=2", MAKE, DESTROY);
    assert_whole("p", 2);
    create_flag("destroy.shut");
    create_flag("destroy.fails");
    struct program destroyer = START(built("bin/slotbag"), "destroy", "p", "--force");
    pid_t orphan = first_run_of("destroy");
    kill_process(destroyer.pid);
    kill_process(daemon_pid());
    remove_flag("destroy.shut");
    EVENTUALLY(has_exited(orphan));
    remove_flag("destroy.fails");
    daemon_pid();
    EVENTUALLY(!*names_in(bag_path("pools")));
    assert_int_equal(tokens_in_existence(), 0);
}

static void test_tokens_are_destroyed_when_their_segment_is_lost(void **state)
{
    (void)state;
    CREATE("p", "slots=2", MAKE, DESTROY);
    assert_whole("p", 2);
    kill_process(daemon_pid());
    assert_int_equal(unlink(bag_path("pools/p.segment")), 0);
    assert_whole("p", 2);
    assert_int_equal(runs_of("destroy"), 2);
    assert_int_equal(tokens_in_existence(), 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TOKEN_TEST(test_tokens_outlive_the_daemon_and_its_successor_destroys_them),
        TOKEN_TEST(test_a_check_that_was_due_is_not_forgotten_with_the_daemon),
        TOKEN_TEST(test_a_daemon_killed_during_any_command_loses_no_token),
        TOKEN_TEST(test_a_daemon_killed_at_any_call_of_a_reset_holds_up_no_token),
        TOKEN_TEST(test_nor_does_one_killed_at_any_call_of_a_replacement),
        TOKEN_TEST(test_a_token_is_not_lost_while_its_journal_cannot_be_written),
        TOKEN_TEST(test_nor_do_two_slots_get_one_value_then),
        TOKEN_TEST(test_an_earlier_daemons_command_is_timed_too),
        TOKEN_TEST(test_a_destruction_that_the_daemons_death_cuts_short_is_finished),
        TOKEN_TEST(test_tokens_are_destroyed_when_their_segment_is_lost),
    };
    return RUN_ONCE(tests);
}
