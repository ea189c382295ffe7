/* slotbag_local(): each thread keeps a slot of its own until it ends. */

#include "tests/support/caller.h"
#include "tests/support/expect.h"

static void *takes_local_and_exits(void *caller)
{
    pthread_exit(takes_local(caller));
}

static void start_local_holder(struct caller *caller)
{
    caller_start(caller, takes_local_and_idles);
    EVENTUALLY(caller->holding);
    assert_int_equal(caller->rc, 0);
}

static void test_each_thread_keeps_its_own_local_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    CREATE("q", "values=other");
    struct slotbag *pool = open_pool("p");
    struct caller other = {.pool = pool};
    start_local_holder(&other);

    const struct slotbag_lease *first = NULL;
    const struct slotbag_lease *elsewhere = NULL;
    const struct slotbag_lease *again = NULL;
    ASSERT_OK(slotbag_local(pool, 0, &first));
    ASSERT_OK(slotbag_local(open_pool("q"), 0, &elsewhere));
    ASSERT_OK(slotbag_local(pool, 0, &again));

    assert_ptr_equal(again, first);
    assert_ptr_not_equal(first->data, other.lease.data);
    assert_string_equal(elsewhere->value, "other");
    assert_int_equal(pool_number("p", "borrows"), 2);
    caller_cancel(&other);
}

static void test_a_local_slot_goes_back_however_its_thread_ends(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = open_pool("p");
    assert_int_equal(caller_run(&(struct caller){.pool = pool}, takes_local), 0);
    assert_whole("p", 1);
    assert_int_equal(caller_run(&(struct caller){.pool = pool}, takes_local_and_exits), 0);
    assert_whole("p", 1);
    struct caller cancelled = {.pool = pool};
    start_local_holder(&cancelled);
    caller_cancel(&cancelled);
    assert_whole("p", 1);
    assert_int_equal(pool_number("p", "reclaimed"), 0);
}

static void test_a_local_slot_is_asked_for_again_until_it_is_held(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child other = holder("p", 1);
    struct slotbag *pool = open_pool("p");
    const struct slotbag_lease *local = NULL;
    assert_int_equal(slotbag_local(pool, 0, &local), -EAGAIN);
    assert_null(local);
    EXPECT_STEP(other, step_return, 0);
    ASSERT_OK(slotbag_local(pool, 0, &local));

    struct slotbag_lease copy = *local;
    ASSERT_OK(slotbag_return(pool, &copy));
    EXPECT_STEP(other, step_borrow, 0);
    assert_int_equal(slotbag_local(pool, 0, &local), -EAGAIN);
}

static void test_a_thread_may_outlive_the_pool_of_its_local_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct caller caller = {0};
    ASSERT_OK(slotbag_open("p", NULL, &caller.pool));
    start_local_holder(&caller);
    slotbag_close(caller.pool);

    const struct slotbag_lease *own = NULL;
    ASSERT_OK(slotbag_local(open_pool("p"), DEADLINE_MS, &own));
    caller_cancel(&caller);
    EXPECT_HOLDS("p", getpid(), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_each_thread_keeps_its_own_local_slot),
        TEST(test_a_local_slot_goes_back_however_its_thread_ends),
        TEST(test_a_local_slot_is_asked_for_again_until_it_is_held),
        TEST(test_a_thread_may_outlive_the_pool_of_its_local_slot),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
