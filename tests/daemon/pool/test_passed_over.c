/* The life of slots beside a waiter that cannot have them: for its picks, its cap or a drain. */
#include "tests/support/expect.h"
#include "tests/support/token_commands.h"

#define VALIDATE_VALUE                                                                             \
    "validate=cd \"$WORK\"; echo >> $SLOTBAG_VALUE.runs; [ ! -e $SLOTBAG_VALUE.fails ]"
#define MAKE_BY_INDEX "create=echo t$SLOTBAG_INDEX"
#define START_JOB(...) START(built("bin/slotbag"), "run", "p", __VA_ARGS__)

static struct program job_in_line(struct program job)
{
    EVENTUALLY(pool_number("p", "waiting") == 1);
    return job;
}

static struct slotbag_lease picked(struct slotbag *pool, const char *value)
{
    struct slotbag_lease lease;
    ASSERT_OK(
        slotbag_borrow_values(pool, (const char *const[]){value, NULL}, 1, DEADLINE_MS, &lease));
    return lease;
}

/* The first check may be one that was under way, and the second the one that the waiter caused. */
static void expect_checks_of(const char *value)
{
    size_t before = runs_of(value);
    EVENTUALLY(runs_of(value) > before + 2);
}

static void test_an_idle_value_is_checked_beside_a_picker_of_another(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c", VALIDATE_VALUE, "keepalive=20ms");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease a = picked(pool, "a");
    struct program job = job_in_line(START_JOB("--pick", "a,b", "--take", "2", "true"));
    expect_checks_of("c");
    ASSERT_OK(slotbag_return(pool, &a));
    succeeded(program_finish(job));
}

static void test_an_idle_value_is_checked_beside_a_request_for_more_than_works(void **state)
{
    (void)state;
    CREATE("p", "values=a,b", VALIDATE_VALUE, "keepalive=20ms");
    succeeded(SLOTBAG("drain", "p", "a"));
    struct program job = job_in_line(START_JOB("--take", "2", "true"));
    expect_checks_of("b");
    create_flag("a.fails");
    succeeded(SLOTBAG("undrain", "p", "a"));
    expect_checks_of("b");
    remove_flag("a.fails");
    succeeded(SLOTBAG("set", "p", "--unset", "keepalive"));
    succeeded(program_finish(job));
}

static void test_a_stale_value_is_not_lent_beside_a_picker_of_another(void **state)
{
    (void)state;
    CREATE("p", "values=a,b", VALIDATE_VALUE, "validate_after=20ms");
    struct slotbag *pool = open_pool("p");
    picked(pool, "a");
    job_in_line(START_JOB("--pick", "a", "true"));
    struct slotbag_lease b = picked(pool, "b");
    ASSERT_OK(slotbag_return(pool, &b));
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(sb_read_word(&bag, b.index).state == SB_PARKED);
    create_flag("b.fails");
    expect_timeout_for(pool, "validate");
}

static void test_no_token_is_made_or_kept_for_a_capped_waiter(void **state)
{
    (void)state;
    CREATE("p", "slots=3", MAKE, DESTROY, "idle_timeout=20ms");
    struct child first = holder("p", 1);
    struct child second = holder("p", 1);
    succeeded(SLOTBAG("set", "p", "--max-per-user", "1"));
    struct child capped = waiter("p", 1);
    EXPECT_STEP(second, step_return, 0);
    EVENTUALLY(tokens_in_existence() == 1);
    assert_int_equal(runs_of("create"), 2);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(capped);
}

/* Leaves one of two tokens stale, and the other destroyed. */
static struct slotbag *pool_without_token(const char *gone, const char *setting)
{
    CREATE("p", "slots=2", MAKE_BY_INDEX, "validate=true", "validate_after=20ms",
           "idle_timeout=20ms", DESTROY, setting);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[2];
    ASSERT_OK(slotbag_borrow_many(pool, 2, DEADLINE_MS, leases));
    bool is_first = !strcmp(leases[0].value, gone);
    ASSERT_OK(slotbag_return(pool, &leases[!is_first]));
    EVENTUALLY(runs_of("destroy") == 1);
    succeeded(SLOTBAG("set", "p", "--unset", "idle_timeout"));
    ASSERT_OK(slotbag_return(pool, &leases[is_first]));
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(sb_read_word(&bag, leases[is_first].index).state == SB_PARKED);
    return pool;
}

static void test_a_stale_token_serves_a_user_when_a_lower_slot_has_none(void **state)
{
    (void)state;
    assert_string_equal(borrowed(pool_without_token("t0", "fair=users")).value, "t1");
}

static void test_a_picked_token_is_made_again_beside_a_stale_one(void **state)
{
    (void)state;
    assert_string_equal(picked(pool_without_token("t1", NULL), "t1").value, "t1");
}

static void pick_beside_a_withdrawn_value(const char *setting)
{
    CREATE("p", "values=a,b,c,d", setting);
    picked(open_pool("p"), "d");
    succeeded(SLOTBAG("set", "p", "--values", "a,b,c"));
    const char *const picks[] = {"b,c", "a,b", "a,c"};
    for (size_t i = 0; i < SB_LENGTH(picks); i++)
        succeeded(SLOTBAG("run", "p", "-n", "--take", "2", "--pick", picks[i], "true"));
    assert_int_equal(SLOTBAG("run", "p", "-n", "--take", "3", "true").status, 75);
}

static void test_any_value_can_be_picked_while_a_withdrawn_one_is_held(void **state)
{
    (void)state;
    pick_beside_a_withdrawn_value(NULL);
}

static void test_so_it_can_in_a_pool_with_a_lifecycle(void **state)
{
    (void)state;
    pick_beside_a_withdrawn_value("validate=true");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TOKEN_TEST(test_an_idle_value_is_checked_beside_a_picker_of_another),
        TOKEN_TEST(test_an_idle_value_is_checked_beside_a_request_for_more_than_works),
        TOKEN_TEST(test_a_stale_value_is_not_lent_beside_a_picker_of_another),
        TOKEN_TEST(test_no_token_is_made_or_kept_for_a_capped_waiter),
        TOKEN_TEST(test_a_stale_token_serves_a_user_when_a_lower_slot_has_none),
        TOKEN_TEST(test_a_picked_token_is_made_again_beside_a_stale_one),
        TOKEN_TEST(test_any_value_can_be_picked_while_a_withdrawn_one_is_held),
        TOKEN_TEST(test_so_it_can_in_a_pool_with_a_lifecycle),
    };
    return RUN_ONCE(tests);
}
