/* Tokens that commands make, check, reset and destroy. */

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/rlimits.h"
#include "tests/support/token_commands.h"

static void test_tokens_are_made_on_demand_reused_and_destroyed_with_the_pool(void **state)
{
    (void)state;
    CREATE("p", "slots=3", MAKE, DESTROY);
    struct slotbag *pool = open_pool("p");
    assert_int_equal(pool_number("p", "unmade"), 3);
    struct slotbag_lease lease = borrowed(pool);
    const char *value = format("%s", lease.value);
    assert_true(exists(value));
    assert_int_equal(lease.flags, SLOTBAG_FRESH);
    ASSERT_OK(slotbag_return(pool, &lease));

    lease = borrowed(pool);
    assert_string_equal(lease.value, value);
    assert_int_equal(lease.flags, 0);
    assert_int_equal(runs_of("create"), 1);
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_whole("p", 3);
    assert_int_equal(tokens_in_existence(), 3);
    assert_destroys_all();
}

static void test_each_job_gets_a_clean_database(void **state)
{
    (void)state;
    if (RUN("sqlite3", "-version").status != 0)
        lacking("sqlite3");
    CREATE(
        "p", "slots=2", "env=DB",
        "create=f=$WORK/made/$SLOTBAG_POOL$SLOTBAG_INDEX; sqlite3 $f 'create table t(x)'; echo $f",
        "validate=sqlite3 \"$DB\" 'select * from t'", "reset=sqlite3 \"$DB\" 'delete from t'",
        "destroy=rm \"$DB\"");
    struct program jobs[5];
    for (size_t i = 0; i < SB_LENGTH(jobs); i++)
        jobs[i] = START(built("bin/slotbag"), "run", "p", "--", "sh", "-c",
                        "sqlite3 \"$DB\" 'insert into t values(1); select count(*) from t'");
    for (size_t i = 0; i < SB_LENGTH(jobs); i++)
        assert_string_equal(succeeded(program_finish(jobs[i])).out, "1\n");
    assert_destroys_all();
}

static void test_two_who_arrive_together_at_an_empty_pool_of_two_are_both_served(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "create=echo $SLOTBAG_INDEX", "idle_timeout=1ms");
    struct child pair[] = {child_start("p"), child_start("p")};
    for (int round = 0; round < 10; round++) {
        EVENTUALLY(pool_number("p", "unmade") == 2);
        for (size_t i = 0; i < 2; i++)
            child_begin(pair[i], step_borrow, -1);
        assert_int_not_equal(EXPECT_DONE(pair[0]).index, EXPECT_DONE(pair[1]).index);
        for (size_t i = 0; i < 2; i++)
            EXPECT_STEP(pair[i], step_return, 0);
    }
}

static void test_a_return_does_not_wait_for_the_reset_but_the_next_holder_does(void **state)
{
    (void)state;
    CREATE("p", "slots=1", MAKE, RESET, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    const char *dirt = leave_in(lease.value, "dirt");
    create_flag("reset.shut");
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_int_equal(slotbag_borrow(pool, 20, &lease), -ETIMEDOUT);
    remove_flag("reset.shut");
    assert_int_equal(borrowed(pool).flags, 0);
    assert_false(exists(dirt));
    assert_int_equal(runs_of("create"), 1);
}

static void test_a_dead_holders_token_is_reset_or_else_destroyed(void **state)
{
    (void)state;
    CREATE("kept", "slots=1", MAKE, RESET, DESTROY);
    CREATE("replaced", "slots=1", MAKE, DESTROY);
    for (int kept = 0; kept <= 1; kept++) {
        const char *name = kept ? "kept" : "replaced";
        struct child victim = child_start(name);
        struct step_result lease = EXPECT_STEP(victim, step_borrow, -1);
        const char *dirt = leave_in(lease.value, "dirt");
        struct child next = waiter(name, 1);
        kill_process(victim.pid);
        assert_int_equal(EXPECT_DONE(next).flags, kept ? SLOTBAG_OWNER_DIED : SLOTBAG_FRESH);
        assert_false(exists(dirt));
        assert_int_equal(exists(lease.value), kept);
    }
}

static void test_a_token_is_replaced_when_discarded_worn_out_or_not_reset(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "max_uses=2", MAKE, RESET, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    ASSERT_OK(slotbag_discard(pool, &lease));
    const char *second = use_once(pool);
    assert_int_equal(runs_of("destroy"), 1);
    assert_string_equal(use_once(pool), second);
    create_flag("reset.fails");
    const char *third = use_once(pool);
    assert_string_not_equal(third, second);
    assert_string_not_equal(borrowed(pool).value, third);
    assert_int_equal(tokens_in_existence(), 1);
    EXPECT_LOG("reset exited with status 3: reset says no");
}

static void test_a_token_that_fails_its_first_check_is_never_lent(void **state)
{
    (void)state;
    create_flag("validate.fails");
    CREATE("p", "slots=1", MAKE, VALIDATE, DESTROY);
    struct child next = waiter("p", 1);
    expect_timeout_for(open_pool("p"), "validate says no");
    remove_flag("validate.fails");
    assert_true(exists(EXPECT_DONE(next).value));
    assert_int_equal(tokens_in_existence(), 1);
}

static void test_a_token_that_rots_is_found_on_return(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "validate_on_return=yes", MAKE, VALIDATE, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    const char *rot = leave_in(lease.value, "rot");
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_int_equal(borrowed(pool).flags, SLOTBAG_FRESH);
    assert_false(exists(rot));
}

static void test_a_token_that_rots_while_idle_is_replaced_unprompted(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "keepalive=20ms", MAKE, VALIDATE, DESTROY);
    const char *rot = leave_in(use_once(open_pool("p")), "rot");
    EVENTUALLY(!exists(rot) && tokens_in_existence() == 1);
}

static void test_a_token_idle_a_while_is_checked_before_it_is_lent(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "validate_after=1us", MAKE, VALIDATE, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    const char *rot = leave_in(use_once(pool), "rot");
    EVENTUALLY(sb_word_state(atomic_load(sb_word_at(&bag, 0))) == SB_PARKED);
    create_flag("validate.shut");
    struct slotbag_lease lease;
    assert_int_equal(slotbag_borrow(pool, 20, &lease), -ETIMEDOUT);
    remove_flag("validate.shut");
    assert_int_equal(borrowed(pool).flags, SLOTBAG_FRESH);
    assert_false(exists(rot));
}

static void test_a_given_token_that_fails_is_held_back_until_it_mends(void **state)
{
    (void)state;
    create_flag("good");
    CREATE("p", "values=bad,good", "validate=[ -e \"$WORK/$SLOTBAG_VALUE\" ]");
    struct slotbag *pool = open_pool("p");
    assert_string_equal(borrowed(pool).value, "good");
    expect_timeout_for(pool, "for 'bad', validate exited with status 1");
    create_flag("bad");
    assert_string_equal(borrowed(pool).value, "bad");
}

static void test_a_failure_to_make_is_the_borrowers_error_and_in_the_status(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"create=echo value; printf 'early\\nno \\033 \\377 disk\\n' >&2; exit 7", "status 7: no "},
        {"create=/no/such/program", "not found"},
        {"create=true", "must print the token's value"},
        {"create=printf '%0256d' 1", "1 to 255 bytes"},
        {"create=printf '%05000d' 1", "1 to 255 bytes"},
        {"create=printf 'a\\0b'", "must print the token's value"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        const char *name = format("p%zu", i);
        CREATE(name, "slots=1", cases[i][0]);
        expect_timeout_for(open_pool(name), cases[i][1]);
        assert_null(strchr(slotbag_errmsg(), '\033'));
        ASSERT_CONTAINS(text_field(pool_json(name), "failing"), cases[i][1]);
    }
}

static void test_an_abandoned_token_is_gone_before_its_replacement_is_made(void **state)
{
    (void)state;
    /* More failures than a token that nobody has would be allowed, even after the restart. */
    CREATE("p", "slots=1", "abandon_after=1h", MAKE,
           HOOK("destroy", "[ $(wc -l < destroy.runs) -gt 4 ] && rmdir \"$SLOTBAG_VALUE\""));
    struct child hog = holder("p", 1);
    struct child next = waiter("p", 1);
    create_flag("destroy.shut");
    succeeded(SLOTBAG("set", "p", "--abandon-after", "20ms"));
    first_run_of("destroy");
    succeeded(SLOTBAG("set", "p", "--abandon-after", "1h"));
    assert_int_equal(child_do(hog, step_return, 0).rc, -ESTALE);

    restart_daemon();
    assert_int_equal(runs_of("create"), 1);
    remove_flag("destroy.shut");

    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_FRESH);
    assert_int_equal(tokens_in_existence(), 1);
}

static void test_a_revoked_lease_never_names_the_replacement(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "abandon_after=20ms", MAKE, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease revoked = borrowed(pool);
    EVENTUALLY(pool_number("p", "made") == 2);
    assert_false(exists(revoked.value));
    assert_int_equal(slotbag_return(pool, &revoked), -ESTALE);
}

static void test_a_token_that_cannot_be_destroyed_is_named_in_the_log(void **state)
{
    (void)state;
    create_flag("destroy.fails");
    CREATE("p", "slots=1", MAKE, DESTROY);
    const char *value = use_once(open_pool("p"));
    EXPECT_REFUSED(SLOTBAG("destroy", "p", "--force"), value);
    EXPECT_LOG("gave up destroying '%s'", value);
}

static void test_more_tokens_than_descriptors_are_all_destroyed(void **state)
{
    (void)state;
    launch_daemon(allow_few_descriptors);
    CREATE("p", "slots=120", "min_idle=120", "create=mktemp -d \"$WORK/made/XXXXXX\"",
           "destroy=sleep 0.05; rmdir \"$SLOTBAG_VALUE\"");
    EVENTUALLY(pool_number("p", "free") == 120);
    assert_destroys_all();
}

static void test_fewer_slots_destroy_the_surplus_once_it_is_returned(void **state)
{
    (void)state;
    CREATE("p", "slots=3", MAKE, DESTROY);
    struct child user = holder("p", 3);
    succeeded(SLOTBAG("set", "p", "--slots", "1"));
    assert_int_equal(pool_number("p", "preparing"), 0);
    assert_int_equal(tokens_in_existence(), 3);
    expect_whole_after(user, "p", 1);
    EVENTUALLY(tokens_in_existence() == 1);
}

static void test_one_who_never_waits_is_not_refused_for_ever_by_idle_checks(void **state)
{
    (void)state;
    const char *checks = sandbox_path("checks");
    CREATE("p", "values=0", "validate_after=100ms", format("validate=echo . >> %s", checks));
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(pool_number("p", "made") == 1 && sb_word_state(*sb_word_at(&bag, 0)) == SB_PARKED);
    struct slotbag_lease lease;
    assert_int_equal(slotbag_borrow(pool, 0, &lease), -EAGAIN);
    EVENTUALLY(count_of(read_file(checks), ".") >= 4); /* unasked, from now on */
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TOKEN_TEST(test_tokens_are_made_on_demand_reused_and_destroyed_with_the_pool),
        TOKEN_TEST(test_each_job_gets_a_clean_database),
        TOKEN_TEST(test_two_who_arrive_together_at_an_empty_pool_of_two_are_both_served),
        TOKEN_TEST(test_a_return_does_not_wait_for_the_reset_but_the_next_holder_does),
        TOKEN_TEST(test_a_dead_holders_token_is_reset_or_else_destroyed),
        TOKEN_TEST(test_a_token_is_replaced_when_discarded_worn_out_or_not_reset),
        TOKEN_TEST(test_a_token_that_fails_its_first_check_is_never_lent),
        TOKEN_TEST(test_a_token_that_rots_is_found_on_return),
        TOKEN_TEST(test_a_token_that_rots_while_idle_is_replaced_unprompted),
        TOKEN_TEST(test_a_token_idle_a_while_is_checked_before_it_is_lent),
        TOKEN_TEST(test_a_given_token_that_fails_is_held_back_until_it_mends),
        TOKEN_TEST(test_a_failure_to_make_is_the_borrowers_error_and_in_the_status),
        TOKEN_TEST(test_an_abandoned_token_is_gone_before_its_replacement_is_made),
        TOKEN_TEST(test_a_revoked_lease_never_names_the_replacement),
        TOKEN_TEST(test_a_token_that_cannot_be_destroyed_is_named_in_the_log),
        TOKEN_TEST(test_more_tokens_than_descriptors_are_all_destroyed),
        TOKEN_TEST(test_fewer_slots_destroy_the_surplus_once_it_is_returned),
        TEST(test_one_who_never_waits_is_not_refused_for_ever_by_idle_checks),
    };
    return RUN_ONCE(tests);
}
