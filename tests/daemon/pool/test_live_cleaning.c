/* `wipe` and `reset`, set on a live pool, also apply to what earlier holders have left. */
#include <string.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"

#define SET(...) succeeded(SLOTBAG("set", "p", __VA_ARGS__))

static void assert_all_blank(size_t slots)
{
    struct slotbag_lease leases[3];
    ASSERT_OK(slotbag_borrow_many(open_pool("p"), slots, DEADLINE_MS, leases));
    for (size_t i = 0; i < slots; i++)
        assert_null(memchr(leases[i].data, 's', leases[i].size));
}

static struct child writer(void)
{
    struct child child = holder("p", 1);
    EXPECT_STEP(child, step_fill, 's');
    return child;
}

static void assert_wiped(const char *size, const char *setting, bool paused)
{
    CREATE("p", "slots=3", size, setting);
    struct child earlier = writer();
    struct child current = writer();
    EXPECT_STEP(earlier, step_return, 0);
    if (paused)
        succeeded(SLOTBAG("pause", "p"));
    SET("--wipe", "yes");
    succeeded(SLOTBAG("resume", "p"));
    EXPECT_STEP(current, step_is_filled, 's');
    EXPECT_STEP(current, step_return, 0);
    assert_all_blank(3);
    succeeded(SLOTBAG("destroy", "p", "--force"));
}

static void test_idle_buffers_are_wiped(void **state)
{
    (void)state;
    for (int paused = 0; paused <= 1; paused++) {
        assert_wiped("size=64", NULL, paused);
        assert_wiped("size=64K", NULL, paused);
        assert_wiped("size=64K", "leak_after=1h", paused); /* which has a lifecycle already */
    }
}

static void assert_reset(long long made, const char *const settings[])
{
    const char *log = sandbox_path("resets");
    write_file(log, "");
    ASSERT_OK(slotbag_create("p", settings));
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    struct slotbag_lease leases[2] = {borrowed(pool)};
    const char *used = format("%s\n", leases[0].value);
    ASSERT_OK(slotbag_return(pool, &leases[0]));
    EVENTUALLY(pool_number("p", "free") == made);

    SET("--reset", format("echo $SLOTBAG_VALUE >> %s", log));
    ASSERT_OK(slotbag_borrow_many(pool, 2, DEADLINE_MS, leases));
    assert_string_equal(read_file(log), used);
    slotbag_close(pool);
    succeeded(SLOTBAG("destroy", "p", "--force"));
}

static void test_idle_tokens_that_have_been_used_are_reset(void **state)
{
    (void)state;
    assert_reset(2, (const char *[]){"values=a,b", NULL});
    assert_reset(2,
                 (const char *[]){"values=a,b", "validate=true", "validate_on_return=yes", NULL});
    assert_reset(1, (const char *[]){"slots=2", "create=echo t$SLOTBAG_INDEX", NULL});
}

static void test_neither_another_change_nor_a_restart_cleans_them_again(void **state)
{
    (void)state;
    const char *log = sandbox_path("resets");
    CREATE("p", "slots=1", "create=echo t", format("reset=echo >> %s", log));
    EXPECT_STEP(holder("p", 1), step_return, 0);
    EVENTUALLY(pool_number("p", "free") == 1);
    SET("--leak-after", "1h");
    restart_daemon();
    holder("p", 1);
    assert_string_equal(read_file(log), "\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_idle_buffers_are_wiped),
        TEST(test_idle_tokens_that_have_been_used_are_reset),
        TEST(test_neither_another_change_nor_a_restart_cleans_them_again),
    };
    return RUN_ONCE(tests);
}
