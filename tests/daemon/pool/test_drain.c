/* `slotbag drain` and `undrain`. */
#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/token_commands.h"

#define DRAIN(...) succeeded(SLOTBAG("drain", "p", __VA_ARGS__))

static void drain_shares(const char *setting)
{
    CREATE("p", "values=0,0,1,1", setting);
    struct child all = holder("p", 4);
    ASSERT_CONTAINS(DRAIN("1", "--reason", "ECC errors").err, format("pid %d", all.pid));
    struct program waiting = START(built("bin/slotbag"), "drain", "p", "1", "--wait");
    AWAIT_TEXT(waiting.err_path, "1 is still held");
    EXPECT_HOLDS("p", all.pid, 4);
    assert_false(has_exited(waiting.pid));
    kill_process(all.pid);
    succeeded(program_finish(waiting));
    assert_lends("0,0");

    succeeded(SLOTBAG("set", "p", "--values", "1,1,1,2,0"));
    restart_daemon();
    assert_lends("0,2");
    succeeded(SLOTBAG("undrain", "p", "1"));
    assert_lends("0,1,1,1,2");
}

static void test_every_share_of_a_value_is_drained(void **state)
{
    (void)state;
    drain_shares(NULL);
}

static void test_every_share_is_drained_in_a_pool_with_a_lifecycle(void **state)
{
    (void)state;
    drain_shares("reset=true");
}

static void wait_for_too_many(const char *setting)
{
    CREATE("p", "values=a,b,c", setting);
    struct child first = holder("p", 1);
    struct child large = waiter("p", 3);
    struct slotbag *pool = open_pool("p");
    DRAIN("c", "--reason", "fan\nbroken");
    struct slotbag_lease lease = borrowed(pool);
    assert_string_not_equal(lease.value, "c");
    expect_timeout_for(pool, "c is drained (fan\\x0abroken)");
    ASSERT_OK(slotbag_return(pool, &lease));
    EXPECT_STEP(first, step_return, 0);
    assert_lends("a,b");
    assert_false(child_is_done(large));
    succeeded(SLOTBAG("undrain", "p", "c"));
    EXPECT_DONE(large);
}

static void test_a_request_for_more_than_is_left_blocks_nobody(void **state)
{
    (void)state;
    wait_for_too_many(NULL);
}

static void test_nor_does_it_in_a_pool_with_a_lifecycle(void **state)
{
    (void)state;
    wait_for_too_many("validate=true");
}

static void test_a_drained_token_is_kept_and_never_lent(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "min_idle=2", "create=echo t$SLOTBAG_INDEX", DESTROY);
    assert_lends("t0,t1");
    DRAIN("t0");
    assert_lends("t1");
    succeeded(SLOTBAG("refresh", "p"));
    EVENTUALLY(runs_of("destroy") == 1);
    assert_lends("t1");
    assert_int_equal(runs_of("destroy"), 1);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    assert_int_equal(runs_of("destroy"), 3);
}

static void test_a_pool_without_values_is_drained_by_number(void **state)
{
    (void)state;
    echo_server();
    const char *const kinds[] = {"description=count", "size=4K", pool_server.setting};
    for (size_t i = 0; i < SB_LENGTH(kinds); i++) {
        const char *name = format("p%zu", i);
        CREATE(name, "slots=3", kinds[i]);
        struct slotbag *pool = open_pool(name);
        struct slotbag_lease lease = borrowed(pool);
        for (int uses = 0; uses < 5000; uses++) { /* enough for its slot to be biased */
            ASSERT_OK(slotbag_return(pool, &lease));
            lease = borrowed(pool);
        }
        ASSERT_OK(slotbag_return(pool, &lease));
        succeeded(SLOTBAG("drain", name, "0-1"));
        lease = borrowed(pool);
        assert_int_equal(lease.index, 2);
        expect_timeout_for(pool, "0 is drained, 1 is drained");
        ASSERT_OK(slotbag_return(pool, &lease));
        succeeded(SLOTBAG("undrain", name, "0,1"));
        assert_whole(name, 3);
    }
}

static void test_a_job_that_will_not_wait_gives_up_when_all_is_drained(void **state)
{
    (void)state;
    CREATE("p", "values=a");
    DRAIN("a", "--reason", "smoke");
    expect_failure(SLOTBAG("run", "p", "-n", "--", "true"), 75, "a is drained (smoke)");
}

static void test_a_job_that_needs_a_drained_value_says_so_and_blocks_nobody(void **state)
{
    (void)state;
    CREATE("p", "values=a,a,b,b,c");
    DRAIN("b", "--reason", "too hot");
    const char *slotbag = built("bin/slotbag");
    const struct program jobs[] = {
        START(slotbag, "run", "p", "--take", "3", "true"),
        START(slotbag, "run", "p", "--pick", "b", "true"),
        START(slotbag, "run", "p", "--pick", "b,c", "--take", "2", "true"),
    };
    for (size_t i = 0; i < SB_LENGTH(jobs); i++)
        AWAIT_TEXT(jobs[i].err_path, "enough slots for this job now: b is drained (too hot)");
    EVENTUALLY(pool_number("p", "waiting") == SB_LENGTH(jobs));
    assert_string_equal(succeeded(SLOTBAG("run", "p", "--take", "2", "true")).err, "");
    succeeded(SLOTBAG("undrain", "p", "b"));
    for (size_t i = 0; i < SB_LENGTH(jobs); i++)
        succeeded(program_finish(jobs[i]));
}

static void test_a_job_is_not_told_of_a_drain_that_is_not_in_its_way(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "create=echo t$SLOTBAG_INDEX");
    succeeded(SLOTBAG("run", "p", "true"));
    DRAIN("t0");
    assert_string_equal(succeeded(SLOTBAG("run", "p", "--pick", "t2", "true")).err, "");
}

static void test_a_drain_lasts_through_a_reboot(void **state)
{
    (void)state;
    private_host();
    CREATE("p", "values=a,b");
    CREATE("made", "slots=2", "min_idle=2", "create=echo t$SLOTBAG_INDEX");
    DRAIN("a");
    EVENTUALLY(SLOTBAG("drain", "made", "t0").status == 0);
    reboot_host();
    assert_string_equal(lendable_values(), "b");
    struct slotbag *made = open_pool("made");
    assert_string_equal(borrowed(made).value, "t1");
    expect_timeout_for(made, "t0 is drained");
}

static void test_a_mistake_drains_nothing(void **state)
{
    (void)state;
    CREATE("p", "values=0-3");
    CREATE("count", "slots=2");
    expect_failure(SLOTBAG("drain", "p", "1,7"), 1, "no value '7'; its values are 0-3");
    expect_failure(SLOTBAG("undrain", "p", ""), 1, "no value ''");
    expect_failure(SLOTBAG("drain", "count", "2"), 1, "numbered from 0 to 1");
    expect_failure(SLOTBAG("drain", "p", "1", "--reason", format("%0300d", 0)), 1, "longer");
    expect_failure(SLOTBAG("drain", "p"), 2, "the value is missing");
    ASSERT_CONTAINS(succeeded(SLOTBAG("undrain", "p", "1")).err, "1 was not drained");
    assert_whole("p", 4);
}

static void test_a_withdrawn_value_can_be_waited_for(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    struct child of_a = holder("p", 1);
    succeeded(SLOTBAG("set", "p", "--values", "b"));
    struct program waiting = START(built("bin/slotbag"), "drain", "p", "a", "--wait");
    AWAIT_TEXT(waiting.err_path, "drained, but a is still held");
    ASSERT_CONTAINS(read_file(waiting.err_path), ") of user ");
    EXPECT_STEP(of_a, step_return, 0);
    succeeded(program_finish(waiting));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_every_share_of_a_value_is_drained),
        TEST(test_every_share_is_drained_in_a_pool_with_a_lifecycle),
        TEST(test_a_request_for_more_than_is_left_blocks_nobody),
        TEST(test_nor_does_it_in_a_pool_with_a_lifecycle),
        TOKEN_TEST(test_a_drained_token_is_kept_and_never_lent),
        TEST(test_a_pool_without_values_is_drained_by_number),
        TEST(test_a_job_that_will_not_wait_gives_up_when_all_is_drained),
        TEST(test_a_job_that_needs_a_drained_value_says_so_and_blocks_nobody),
        TEST(test_a_job_is_not_told_of_a_drain_that_is_not_in_its_way),
        TEST(test_a_drain_lasts_through_a_reboot),
        TEST(test_a_withdrawn_value_can_be_waited_for),
        TEST(test_a_mistake_drains_nothing),
    };
    return RUN_ONCE(tests);
}
