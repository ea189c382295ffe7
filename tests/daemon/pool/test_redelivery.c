/* What becomes of a message when its sender, its receiver or the daemon dies. */

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/messages.h"

static void test_a_sender_that_dies_before_the_send_delivers_nothing(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    kill_process(holder("p", 1).pid);
    struct slotbag *pool = open_pool("p");
    assert_int_equal(borrowed(pool).flags, SLOTBAG_OWNER_DIED);
    assert_int_equal(receive_number(pool, FIRST, 0), -EAGAIN);
    assert_int_equal(queue_number("p", FIRST, "dropped"), 0);
}

static void assert_messages_outlive_everyone(const char *setting)
{
    CREATE_QUEUES("slots=3", setting);
    struct child sender = child_start("p");
    for (int number = 1; number <= 3; number++)
        EXPECT_STEP(sender, step_send_number, number);
    kill_process(sender.pid);
    restart_daemon();
    pid_t second = daemon_pid();
    succeeded(SLOTBAG("shutdown"));
    EVENTUALLY(has_exited(second));

    expect_only_numbers(open_pool("p"), 1, 3);
    assert_whole("p", 3);
}

static void test_messages_outlive_their_sender_and_the_daemon(void **state)
{
    (void)state;
    assert_messages_outlive_everyone("order=lifo");
}

static void test_a_new_daemon_does_not_remake_a_queued_buffer(void **state)
{
    (void)state;
    assert_messages_outlive_everyone("wipe=yes");
}

static void test_messages_flow_while_there_is_no_daemon(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct child waiting = receiver("p", FIRST);
    pid_t daemon = daemon_pid();
    supervise_daemon();
    kill_process(daemon);
    ASSERT_OK(send_number(pool, FIRST, 1));
    expect_message(waiting, 1, 0);
}

static void test_a_dead_receivers_message_goes_to_one_who_waits(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "wipe=yes");
    ASSERT_OK(send_number(open_pool("p"), FIRST, 7));
    struct child victim = receives(FIRST, 7, 0);
    struct child next = receiver("p", FIRST);

    kill_process(victim.pid);

    expect_message(next, 7, SLOTBAG_REDELIVERED);
    assert_int_equal(queue_number("p", FIRST, "redelivered"), 1);
    expect_whole_after(next, "p", 1);
}

static void test_messages_that_come_back_keep_their_place(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=4");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[4];
    ASSERT_OK(slotbag_borrow_many(pool, 4, 0, leases));
    for (int number = 1; number <= 4; number++) { /* against the order of the slots */
        *(int *)leases[4 - number].data = number;
        ASSERT_OK(slotbag_send(pool, &leases[4 - number], FIRST, sizeof(int)));
    }
    struct child victim[] = {receives(FIRST, 1, 0), receives(FIRST, 2, 0), receives(FIRST, 3, 0)};

    kill_process(victim[1].pid);
    kill_process(victim[2].pid);
    kill_process(victim[0].pid);

    EVENTUALLY(queue_number("p", FIRST, "depth") == 4);
    expect_only_numbers(pool, 1, 4);
}

static void test_a_message_comes_back_to_the_queue_that_it_was_in(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "redeliver=1");
    ASSERT_OK(send_number(open_pool("p"), FIRST, 7));
    kill_process(receives(FIRST, 7, 0).pid);
    struct child relay = receives(FIRST, 7, SLOTBAG_REDELIVERED);
    EXPECT_STEP(relay, step_send, SECOND);
    kill_process(relay.pid);

    /* Each queue has the whole allowance. */
    kill_process(receives(SECOND, 7, 0).pid);
    expect_whole_after(receives(SECOND, 7, SLOTBAG_REDELIVERED), "p", 1);
}

static void assert_dropped_after(int deaths, const char *setting)
{
    CREATE_QUEUES("slots=1", "dead_letters=drop", setting);
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 7));
    for (int died = 0; died < deaths; died++)
        kill_process(receives(FIRST, 7, died ? SLOTBAG_REDELIVERED : 0).pid);

    assert_int_equal(borrowed(pool).flags, SLOTBAG_OWNER_DIED);
    assert_int_equal(receive_number(pool, FIRST, 0), -EAGAIN);
    EXPECT_LOG("dropped 1 message from queue first after %d failed receive", deaths);
    restart_daemon();
    assert_int_equal(queue_number("p", FIRST, "dropped"), 1);
    assert_int_equal(queue_number("p", FIRST, "redelivered"), deaths - 1);
}

static void test_a_pool_that_is_told_to_drop_logs_and_counts_it(void **state)
{
    (void)state;
    assert_dropped_after(4, "order=lifo");
}

static void test_a_pool_may_drop_at_the_first_death(void **state)
{
    (void)state;
    assert_dropped_after(1, "redeliver=0");
}

static void test_the_largest_allowance_ends_too(void **state)
{
    (void)state;
    assert_dropped_after(256, "redeliver=255");
}

static void test_a_receiver_that_dies_with_the_daemon_loses_nothing(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    ASSERT_OK(send_number(open_pool("p"), FIRST, 7));
    struct child victim = receives(FIRST, 7, 0);
    struct child next = receiver("p", FIRST);
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    kill_process(victim.pid);
    kill_process(daemon);
    expect_message(next, 7, SLOTBAG_REDELIVERED);
}

static void test_returning_and_discarding_each_consume_a_message(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    child_step *const endings[] = {step_return, step_discard};
    for (int i = 0; i < (int)SB_LENGTH(endings); i++) {
        ASSERT_OK(send_number(pool, FIRST, i));
        struct child child = receives(FIRST, i, 0);
        EXPECT_STEP(child, endings[i], 0);
        kill_process(child.pid);
        assert_whole("p", 1);
    }
    assert_int_equal(queue_number("p", FIRST, "redelivered"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_sender_that_dies_before_the_send_delivers_nothing),
        TEST(test_messages_outlive_their_sender_and_the_daemon),
        TEST(test_a_new_daemon_does_not_remake_a_queued_buffer),
        TEST(test_messages_flow_while_there_is_no_daemon),
        TEST(test_a_dead_receivers_message_goes_to_one_who_waits),
        TEST(test_messages_that_come_back_keep_their_place),
        TEST(test_a_message_comes_back_to_the_queue_that_it_was_in),
        TEST(test_a_pool_that_is_told_to_drop_logs_and_counts_it),
        TEST(test_a_pool_may_drop_at_the_first_death),
        TEST(test_the_largest_allowance_ends_too),
        TEST(test_a_receiver_that_dies_with_the_daemon_loses_nothing),
        TEST(test_returning_and_discarding_each_consume_a_message),
    };
    return RUN_ONCE(tests);
}
