/* slotbag_set, slotbag_destroy and slotbag_counts. */
#include "tests/support/messages.h"

#define SET(name, ...) slotbag_set(name, (const char *const[]){__VA_ARGS__, NULL})

static struct slotbag_counts counts_of(struct slotbag *pool)
{
    struct slotbag_counts counts = {.size = sizeof(counts)};
    ASSERT_OK(slotbag_counts(pool, &counts));
    return counts;
}

static void test_set_changes_a_live_pool(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64K");
    struct slotbag *pool = open_pool("p");
    borrowed(pool);
    struct child blocked = waiter("p", 1);
    ASSERT_OK(SET("p", "slots=3", "description=frames"));
    EXPECT_DONE(blocked);
    assert_true(reserved_bytes("p") >= 3 * 65536LL);
    assert_string_equal(text_field(pool_json("p"), "description"), "frames");

    EXPECT_ERROR(SET("p", "size=1K"), -EINVAL, "cannot change");
    EXPECT_ERROR(SET("p", "temporary=yes"), -EINVAL, "cannot change");
    EXPECT_ERROR(SET("p", "slotz=1"), -EINVAL, "slotz");
    EXPECT_ERROR(slotbag_set("p", NULL), -EINVAL, "nothing to set");
    EXPECT_ERROR(SET("other", "slots=1"), -ENOENT, "no pool 'other'");
    assert_int_equal(SET(NULL, "slots=1"), -EINVAL);
}

static void test_destroy_spares_a_pool_in_use_unless_forced(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = open_pool("p");
    EXPECT_ERROR(slotbag_destroy("p", 0), -EBUSY, "in use");
    EXPECT_ERROR(slotbag_destroy("p", 2), -EINVAL, "flags");
    ASSERT_OK(slotbag_destroy("p", SLOTBAG_FORCE));
    struct slotbag_counts counts = {.size = sizeof(counts)};
    EXPECT_ERROR(slotbag_counts(pool, &counts), -ESHUTDOWN, "destroyed");
    EXPECT_ERROR(slotbag_destroy("p", 0), -ENOENT, "no pool 'p'");
    assert_int_equal(slotbag_destroy(NULL, 0), -EINVAL);
}

static void test_counts_agree_with_status_and_need_no_daemon(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=6", "fair=strict");
    struct slotbag *pool = open_pool("p");
    assert_int_equal(counts_of(pool).free, 6);
    kill_process(holder("p", 1).pid);
    EVENTUALLY(counts_of(pool).reclaimed == 1);
    ASSERT_OK(send_number(pool, FIRST, 1));
    holder("p", 2);
    receiver("p", SECOND);
    struct slotbag_counts counts = counts_of(pool);
    assert_int_equal(counts.slots, pool_number("p", "slots"));
    assert_int_equal(counts.free, pool_number("p", "free"));
    assert_true(counts.held == 2 && counts.queued == 1 && counts.waiting == 1 && !counts.paused);

    struct child large = waiter("p", 5);
    EVENTUALLY(counts_of(pool).set_aside == 3);
    assert_int_equal(counts_of(pool).free, 0);
    kill_process(large.pid);
    EVENTUALLY(counts_of(pool).free == 3);
    succeeded(SLOTBAG("pause", "p"));
    stop_process(daemon_pid());
    counts = counts_of(pool);
    assert_true(counts.paused && counts.free == 0 && counts.held == 2);
}

static void test_counts_are_written_only_as_far_as_their_size(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct slotbag *pool = open_pool("p");
    struct slotbag_counts older = {.size = offsetof(struct slotbag_counts, held), .held = 9};
    ASSERT_OK(slotbag_counts(pool, &older));
    assert_true(older.free == 2 && older.held == 9);
    struct {
        struct slotbag_counts counts;
        uint64_t later;
    } newer = {{.size = sizeof(newer)}, 9};
    ASSERT_OK(slotbag_counts(pool, &newer.counts));
    assert_true(newer.counts.size == sizeof(newer) && newer.counts.slots == 2 && !newer.later);
    EXPECT_ERROR(slotbag_counts(pool, &(struct slotbag_counts){0}), -EINVAL, "size");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_set_changes_a_live_pool),
        TEST(test_destroy_spares_a_pool_in_use_unless_forced),
        TEST(test_counts_agree_with_status_and_need_no_daemon),
        TEST(test_counts_are_written_only_as_far_as_their_size),
    };
    return RUN_ONCE(tests);
}
