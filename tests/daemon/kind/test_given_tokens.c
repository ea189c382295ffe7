/* Tokens whose values are given: shares, borrows of several, and never two holders. */
#include <sched.h>

#include "tests/support/expect.h"
#include "tests/support/mock_command.h"
#include "tests/support/pools.h"

#define SET(...) succeeded(SLOTBAG("set", "p", __VA_ARGS__))

static void test_a_value_given_twice_is_two_shares(void **state)
{
    (void)state;
    CREATE("p", "values=big,small,big,9-10");
    assert_string_equal(lendable_values(), "10,9,big,big,small");
}

static void test_a_value_is_text_in_every_output(void **state)
{
    (void)state;
    const char *value = "a\"\\\033[2J\n%s\xff=é";
    CREATE("p", format("values='%s',", value), "env=TOKEN");
    assert_string_equal(lendable_values(), value);
    assert_string_equal(RUN_JOB("p", "printenv", "TOKEN").out, format("%s\n", value));

    struct child owner = holder("p", 1);
    json_t *holders = json_object_get(pool_json("p"), "holders");
    assert_string_equal(text_field(json_array_get(holders, 0), "value"), "a\"\\\033[2J\n%s\\xff=é");
    const char *printable = "\\x1b[2J\\x0a%s\\xff=é";
    ASSERT_CONTAINS(SLOTBAG("status").out, printable);
    kill_process(owner.pid);
    EXPECT_LOG("%s", printable);
}

static void test_a_request_for_several_gets_all_or_nothing(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c");
    struct child other = holder("p", 1);
    const char *rest = lendable_values();
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[3];
    assert_int_equal(slotbag_borrow_many(pool, 3, 0, leases), -EAGAIN);
    assert_string_equal(lendable_values(), rest);
    assert_int_equal(slotbag_borrow_many(pool, 3, 20, leases), -ETIMEDOUT);
    assert_string_equal(lendable_values(), rest);

    struct child multi_slot_waiter = waiter("p", 3);
    EXPECT_HOLDS("p", other.pid, 1);
    EXPECT_STEP(other, step_return, 0);
    EXPECT_DONE(multi_slot_waiter);
    EXPECT_HOLDS("p", multi_slot_waiter.pid, 3);
}

static struct counts {
    _Atomic int holders[4]; /* by value, from 0 */
    _Atomic bool stop;
} * counts;

/* Gives -EEXIST if a value has had two holders. */
static int step_churn(struct child_state *state, long slots)
{
    for (int round = 0; round < 100 || !counts->stop; round++) {
        int rc = step_borrow_many(state, slots);
        for (size_t i = 0; i < state->held; i++)
            if (counts->holders[*state->leases[i].value - '0']++)
                rc = -EEXIST;
        sched_yield();
        for (size_t i = 0; i < state->held; i++)
            counts->holders[*state->leases[i].value - '0']--;
        if (rc < 0 || (rc = step_return_all(state, 0)) < 0)
            return rc;
    }
    return 0;
}

/* Runs the function while four children borrow and return, up to `most` slots at a time. */
static void during_churn(long most, void (*meanwhile)(void))
{
    counts = shared_memory(sizeof(*counts));
    struct child children[4];
    for (size_t i = 0; i < SB_LENGTH(children); i++) {
        children[i] = child_start("p");
        child_begin(children[i], step_churn, (long)i % most + 1);
    }
    meanwhile();
    counts->stop = true;
    for (size_t i = 0; i < SB_LENGTH(children); i++)
        EXPECT_DONE(children[i]);
}

static void take_them_all(void)
{
    for (int round = 0; round < 5; round++)
        succeeded(RUN_JOB("p", "--take", "4", "true"));
}

static void test_requests_for_several_neither_deadlock_nor_starve(void **state)
{
    (void)state;
    CREATE("p", "values=0-3");
    during_churn(3, take_them_all);
    assert_string_equal(lendable_values(), "0,1,2,3");
}

static void change_again_and_again(void)
{
    static const char *const lists[] = {"2,3", "3,1,0", "0,2", "0-3", "1,3"};
    for (size_t i = 0; i < 4 * SB_LENGTH(lists); i++) {
        if (i % 3 == 0)
            succeeded(SLOTBAG("pause", "p"));
        SET("--values", lists[i % SB_LENGTH(lists)]);
        succeeded(SLOTBAG("resume", "p"));
    }
}

static void test_no_change_gives_a_value_two_holders(void **state)
{
    (void)state;
    CREATE("p", "values=0,1");
    during_churn(2, change_again_and_again);
    assert_string_equal(lendable_values(), "1,3");
}

static int step_exit_with_a_local(struct child_state *state, long unused)
{
    const struct slotbag_lease *lease = NULL;
    exit(slotbag_local(state->pool, -1, &lease) + (int)unused);
}

static void test_a_threads_own_token_outlasts_the_exit_handlers(void **state)
{
    (void)state;
    CREATE("p", "values=9000");
    struct child leaver = child_start("p");
    child_begin(leaver, step_exit_with_a_local, 0);
    await_exit(leaver.pid);
    /* Only the daemon waits for a full exit, and only it says that the holder died. */
    assert_true(child_do(child_start("p"), step_borrow, DEADLINE_MS).flags & SLOTBAG_OWNER_DIED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_a_value_given_twice_is_two_shares),
        JOB_TEST(test_a_value_is_text_in_every_output),
        JOB_TEST(test_a_request_for_several_gets_all_or_nothing),
        JOB_TEST(test_requests_for_several_neither_deadlock_nor_starve),
        JOB_TEST(test_no_change_gives_a_value_two_holders),
        TEST(test_a_threads_own_token_outlasts_the_exit_handlers),
    };
    return RUN_ONCE(tests);
}
