/* Threads that share a pool, race to open it, or are cancelled. */

#include "tests/support/caller.h"
#include "tests/support/expect.h"
#include "tests/support/threads.h"
#include "tests/support/workload.h"

static void *runs_workload(void *argument)
{
    struct caller *caller = argument;
    caller->rc = workload_run(caller->workload, caller->pool);
    return NULL;
}

static void *returns(void *argument)
{
    struct caller *caller = argument;
    await_start(caller);
    caller->rc = slotbag_return(caller->pool, &caller->lease);
    return NULL;
}

static void test_threads_share_one_handle(void **state)
{
    (void)state;
    struct workload *workload = workload_prepare("eventual");
    struct slotbag *pool = open_pool("busy");
    struct caller workers[WORKLOAD_WORKERS];
    for (size_t i = 0; i < SB_LENGTH(workers); i++) {
        workers[i] = (struct caller){.pool = pool, .workload = workload};
        caller_start(&workers[i], runs_workload);
    }
    workload_await(workload, 1000);
    workload->over = true;
    for (size_t i = 0; i < SB_LENGTH(workers); i++)
        assert_int_equal(caller_finish(&workers[i]), 0);
    workload_check(workload);
    assert_int_equal(pool_number("busy", "rescues"), 0);
}

static void test_a_lease_outlives_its_thread_and_any_may_return_it(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64");
    daemon_pid();
    struct caller caller = {.pool = open_pool("p")};
    assert_int_equal(caller_run(&caller, borrows), 0);
    EXPECT_HOLDS("p", getpid(), 1);
    assert_int_equal(caller_run(&caller, returns), 0);
    assert_whole("p", 1);
}

static void test_one_of_two_racing_returns_wins(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = open_pool("p");
    pthread_barrier_t together;
    pthread_barrier_init(&together, NULL, 2);
    for (int round = 0; round < 100; round++) {
        struct caller other = {.pool = pool, .together = &together};
        ASSERT_OK(slotbag_borrow(pool, 0, &other.lease));
        struct caller own = {.pool = pool, .together = &together, .lease = other.lease};
        caller_start(&other, returns);
        returns(&own);
        assert_int_equal(caller_finish(&other) + own.rc, -ESTALE);
    }
    assert_whole("p", 1);
}

static void test_each_thread_has_its_own_last_error(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct caller caller = {.pool = open_pool("p")};
    EXPECT_ERROR(slotbag_borrow(caller.pool, -7, &caller.lease), -EINVAL, "-7");
    assert_int_equal(caller_run(&caller, returns), -ESTALE);
    ASSERT_CONTAINS(slotbag_errmsg(), "-7");
}

static void *creates_and_opens(void *argument)
{
    struct caller *caller = argument;
    await_start(caller);
    caller->rc = slotbag_create("p", (const char *const[]){"slots=8", NULL});
    if (caller->rc == 0)
        caller->rc = slotbag_open("p", NULL, &caller->pool);
    if (caller->rc == 0)
        caller->rc = slotbag_borrow(caller->pool, 0, &caller->lease);
    return NULL;
}

static void race(struct caller callers[], unsigned count, void *(*body)(void *),
                 struct slotbag *pool)
{
    pthread_barrier_t together;
    pthread_barrier_init(&together, NULL, count);
    for (unsigned i = 0; i < count; i++) {
        callers[i] = (struct caller){.pool = pool, .together = &together};
        caller_start(&callers[i], body);
    }
    for (unsigned i = 0; i < count; i++) {
        assert_int_equal(caller_finish(&callers[i]), 0);
        callers[i].together = NULL;
    }
}

static void test_threads_may_race_to_create_and_open(void **state)
{
    (void)state;
    struct caller callers[8];
    race(callers, SB_LENGTH(callers), creates_and_opens, NULL);
    EXPECT_HOLDS("p", getpid(), 8);
    for (size_t i = 0; i < SB_LENGTH(callers); i++)
        slotbag_close(callers[i].pool);
    assert_whole("p", 8);
}

static int step_race_to_borrow(struct child_state *state, long unused)
{
    (void)unused;
    struct caller callers[8];
    race(callers, SB_LENGTH(callers), borrows, state->pool);
    return 0;
}

static void test_a_childs_threads_join_once(void **state)
{
    (void)state;
    CREATE("p", "slots=8", "size=64");
    struct slotbag *pool = open_pool("p");
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    EXPECT_STEP(child, step_race_to_borrow, 0);
    EXPECT_HOLDS("p", child.pid, 8);
    assert_int_equal(pool_number("p", "members"), 2);
}

static void *opens_again_and_again(void *argument)
{
    struct caller *caller = argument;
    for (int i = 0; caller->rc == 0 && i < 8; i++)
        creates_and_opens(caller);
    caller->holding = true;
    return NULL;
}

static int step_fork_while_opening(struct child_state *state, long most)
{
    (void)state;
    struct caller opener = {0};
    caller_start(&opener, opens_again_and_again);
    for (long children = 0; !opener.holding && children < most; children++)
        if (fork() == 0)
            thread_idles(NULL);
    return caller_finish(&opener);
}

static void test_a_fork_during_an_open_inherits_no_membership(void **state)
{
    (void)state;
    CREATE("p", "slots=8");
    for (int round = 0; round < 3; round++) {
        struct child parent = child_start(NULL);
        EXPECT_STEP(parent, step_fork_while_opening, 30);
        kill_process(parent.pid);
        assert_whole("p", 8);
    }
}

static void test_a_cancelled_waiter_leaves_the_line(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child first = holder("p", 1);
    struct child next = child_start("p");
    struct sb_bag bag = map_segment("p");
    struct caller caller = {.pool = open_pool("p")};
    caller_start(&caller, borrows);
    EVENTUALLY(waiters_in(&bag) == 1);
    child_begin(next, step_borrow, -1);
    EVENTUALLY(waiters_in(&bag) == 2);

    caller_cancel(&caller);

    assert_int_equal(waiters_in(&bag), 1);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(next);
    expect_whole_after(next, "p", 1);
}

static void test_a_cancellation_at_the_hand_off_loses_no_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    for (int round = 0; round < 100; round++) {
        struct slotbag_lease lease;
        ASSERT_OK(slotbag_borrow(pool, 0, &lease));
        struct caller caller = {.pool = pool, .rc = -ECANCELED};
        caller_start(&caller, borrows);
        EVENTUALLY(waiters_in(&bag));
        if (round % 2)
            pthread_cancel(caller.thread);
        ASSERT_OK(slotbag_return(pool, &lease));
        pthread_cancel(caller.thread);
        if (caller_finish(&caller) != -ECANCELED)
            ASSERT_OK(slotbag_return(pool, &caller.lease));
        assert_int_equal(waiters_in(&bag), 0);
    }
    assert_whole("p", 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_threads_share_one_handle),
        TEST(test_a_lease_outlives_its_thread_and_any_may_return_it),
        TEST(test_one_of_two_racing_returns_wins),
        TEST(test_each_thread_has_its_own_last_error),
        TEST(test_threads_may_race_to_create_and_open),
        TEST(test_a_childs_threads_join_once),
        TEST(test_a_fork_during_an_open_inherits_no_membership),
        TEST(test_a_cancelled_waiter_leaves_the_line),
        TEST(test_a_cancellation_at_the_hand_off_loses_no_slot),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
