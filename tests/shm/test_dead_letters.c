/* Messages that are put back or fail, and the dead letters that those become in the end. */

#include "tests/support/daemon.h"
#include "tests/support/messages.h"

static struct slotbag_lease received(struct slotbag *pool, int queue)
{
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_recv(pool, queue, DEADLINE_MS, &lease));
    return lease;
}

static void fail_next(struct slotbag *pool, int queue)
{
    struct slotbag_lease lease = received(pool, queue);
    ASSERT_OK(slotbag_put_back(pool, &lease, SLOTBAG_FAILED));
}

static void test_a_batch_that_fails_together_is_kept_whole_and_in_order(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=4");
    struct slotbag *pool = open_pool("p");
    int dead = slotbag_queue(pool, "first.dead");
    for (int number = 1; number <= 4; number++)
        ASSERT_OK(send_number(pool, FIRST, number));
    for (int round = 0; round < 4; round++) {
        struct slotbag_lease batch[4];
        for (int i = 0; i < 4; i++)
            batch[i] = received(pool, FIRST);
        for (int i = 4; i-- > 0;)
            ASSERT_OK(slotbag_put_back(pool, &batch[i], SLOTBAG_FAILED));
    }

    assert_int_equal(slotbag_depth(pool, FIRST), 0);
    assert_int_equal(slotbag_depth(pool, dead), 4);
    EXPECT_ERROR(slotbag_borrow(pool, 0, &(struct slotbag_lease){0}), -EAGAIN, "4 dead letters");
    EXPECT_LOG("from queue first to first.dead after 4 failed receives");
    assert_null(strstr(daemon_log(), "died"));
    for (int number = 1; number <= 4; number++)
        assert_int_equal(receive_number(pool, dead, 0), number);
    assert_whole("p", 4);
}

static void test_a_message_that_kills_its_receivers_waits_among_the_dead_letters(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "redeliver=1");
    struct slotbag *pool = open_pool("p");
    int dead = slotbag_queue(pool, "first.dead");
    struct child inspector = receiver("p", dead);
    ASSERT_OK(send_number(pool, FIRST, 7));
    kill_process(receives(FIRST, 7, 0).pid);
    kill_process(receives(FIRST, 7, SLOTBAG_REDELIVERED).pid);
    expect_message(inspector, 7, SLOTBAG_REDELIVERED);

    kill_process(inspector.pid);
    restart_daemon();

    EVENTUALLY(slotbag_depth(pool, dead) == 1);
    assert_int_equal(receive_number(pool, FIRST, 0), -EAGAIN);
    assert_int_equal(receive_number(pool, dead, 0), 7);
}

static void test_a_dead_letter_that_is_sent_again_has_its_whole_allowance(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2", "redeliver=1");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 1));
    ASSERT_OK(send_number(pool, FIRST, 2));
    for (int failures = 0; failures < 4; failures++)
        fail_next(pool, FIRST);
    ASSERT_OK(slotbag_finish(pool, FIRST));

    ASSERT_CONTAINS(succeeded(SLOTBAG("resend", "p", "first")).out, "sent 2 dead letters again");

    fail_next(pool, FIRST);
    assert_int_equal(receive_number(pool, FIRST, 0), 1);
    assert_int_equal(receive_number(pool, FIRST, 0), 2);
}

static void test_a_plain_put_back_is_no_failure_and_keeps_the_order(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2", "redeliver=0");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 1));
    ASSERT_OK(send_number(pool, FIRST, 2));
    for (int times = 0; times < 300; times++) {
        struct slotbag_lease lease = received(pool, FIRST);
        assert_int_equal(lease.flags, 0);
        ASSERT_OK(slotbag_put_back(pool, &lease, 0));
        assert_int_equal(slotbag_put_back(pool, &lease, 0), -ESTALE);
    }
    expect_only_numbers(pool, 1, 2);
}

static void test_a_failure_needs_no_daemon(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "redeliver=1", "dead_letters=drop");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 7));
    pid_t daemon = daemon_pid();
    supervise_daemon();
    kill_process(daemon);
    fail_next(pool, FIRST);
    fail_next(pool, FIRST);
    assert_int_equal(borrowed(pool).flags, SLOTBAG_FRESH);
}

static void test_closing_keeps_a_message_as_a_crash_would(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    ASSERT_OK(send_number(open_pool("p"), FIRST, 7));
    EXPECT_STEP(receives(FIRST, 7, 0), step_close, 0);
    expect_whole_after(receives(FIRST, 7, SLOTBAG_REDELIVERED), "p", 1);
}

static void test_purging_frees_messages_or_dead_letters(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=3", "redeliver=0", "wipe=yes");
    struct slotbag *pool = open_pool("p");
    for (int number = 1; number <= 3; number++)
        ASSERT_OK(send_number(pool, FIRST, number));
    fail_next(pool, FIRST);

    ASSERT_CONTAINS(succeeded(SLOTBAG("purge", "p", "first")).out, "purged 2 messages");
    assert_int_equal(slotbag_purge(pool, slotbag_queue(pool, "first.dead")), 1);

    for (int slots = 0; slots < 3; slots++) {
        struct slotbag_lease lease = borrowed(pool);
        assert_true(is_all(&lease, 0));
    }
}

static void test_mistakes_with_dead_letters_are_explained(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    int dead = slotbag_queue(pool, "first.dead");
    EXPECT_ERROR(slotbag_put_back(pool, &lease, 0), -EINVAL, "was not received");
    EXPECT_ERROR(slotbag_send(pool, &lease, dead, 0), -EINVAL, "holds dead letters");
    EXPECT_ERROR(slotbag_queue(pool, "third.dead"), -ENOENT,
                 "no queue 'third.dead'; it has first, second");
    EXPECT_ERROR(slotbag_queue(pool, "first.dead.dead"), -ENOENT, "no queue");
    EXPECT_ERROR(slotbag_recv(pool, dead, 0, &lease), -EAGAIN, "queue 'first.dead'");
    EXPECT_REFUSED(SLOTBAG("resend", "p", "first.dead"), "without .dead");
    EXPECT_REFUSED(SLOTBAG("purge", "p", "third"), "no queue 'third'");
    ASSERT_OK(slotbag_return(pool, &lease));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_batch_that_fails_together_is_kept_whole_and_in_order),
        TEST(test_a_message_that_kills_its_receivers_waits_among_the_dead_letters),
        TEST(test_a_dead_letter_that_is_sent_again_has_its_whole_allowance),
        TEST(test_a_plain_put_back_is_no_failure_and_keeps_the_order),
        TEST(test_a_failure_needs_no_daemon),
        TEST(test_closing_keeps_a_message_as_a_crash_would),
        TEST(test_purging_frees_messages_or_dead_letters),
        TEST(test_mistakes_with_dead_letters_are_explained),
    };
    return RUN_ONCE(tests);
}
