/* The end of a stream, and queues that have a bound. */

#include <pthread.h>
#include <signal.h>

#include "shm/stream.h"
#include "tests/support/messages.h"
#include "tests/support/stepper.h"

static void expect_end(struct child child)
{
    struct step_result result = child_finish(child);
    assert_int_equal(result.rc, -EPIPE);
    ASSERT_CONTAINS(result.errmsg, "queue 'first'");
}

static void test_the_end_reaches_every_receiver_after_the_last_message(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2");
    struct slotbag *pool = open_pool("p");
    struct child waiting[] = {receiver("p", FIRST), receiver("p", FIRST), receiver("p", FIRST)};
    struct child other = receiver("p", SECOND);
    stop_process(waiting[0].pid);

    succeeded(SLOTBAG("finish", "p", "first"));

    expect_end(waiting[1]);
    expect_end(waiting[2]);
    assert_int_equal(receive_number(pool, FIRST, -1), -EPIPE);
    assert_false(child_is_done(other));
    struct slotbag_lease lease = borrowed(pool);
    EXPECT_ERROR(slotbag_send(pool, &lease, FIRST, 0), -EPIPE, "has finished");
    succeeded(SLOTBAG("reopen", "p", "first"));
    ASSERT_OK(slotbag_send(pool, &lease, FIRST, 0));
}

static void test_a_stream_does_not_end_while_a_message_may_come_back(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 7));
    ASSERT_OK(slotbag_finish(pool, FIRST));
    struct child victim = receives(FIRST, 7, 0);
    struct child second = receiver("p", FIRST);
    struct child third = receiver("p", FIRST);

    kill_process(victim.pid);

    expect_message(second, 7, SLOTBAG_REDELIVERED);
    assert_int_equal(receive_number(pool, FIRST, 0), -EAGAIN);
    EXPECT_STEP(second, step_send, SECOND);
    expect_end(third);
    assert_int_equal(slotbag_depth(pool, SECOND), 1);
}

static void test_the_return_of_a_message_that_nobody_waited_for_ends_the_stream(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    ASSERT_OK(send_number(pool, FIRST, 7));
    ASSERT_OK(slotbag_recv(pool, FIRST, 0, &lease));
    ASSERT_OK(slotbag_finish(pool, FIRST));
    struct child waiting = receiver("p", FIRST);
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(atomic_load(sb_word_at(&bag, 0)) & SB_WANTED); /* or only a recheck would tell it */

    ASSERT_OK(slotbag_return(pool, &lease));

    expect_end(waiting);
}

static void test_a_stream_ends_when_its_last_message_becomes_a_dead_letter(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "redeliver=0");
    struct slotbag *pool = open_pool("p");
    int dead = slotbag_queue(pool, "first.dead");
    ASSERT_OK(send_number(pool, FIRST, 7));
    ASSERT_OK(slotbag_finish(pool, FIRST));
    struct child victim = receives(FIRST, 7, 0);
    struct child waiting = receiver("p", FIRST);
    assert_int_equal(receive_number(pool, dead, 0), -EAGAIN);

    kill_process(victim.pid);

    expect_end(waiting);
    assert_int_equal(receive_number(pool, dead, -1), 7);
    assert_int_equal(receive_number(pool, dead, -1), -EPIPE);
}

static void test_receivers_that_take_batches_do_not_wait_for_each_other(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 1));
    ASSERT_OK(send_number(pool, FIRST, 2));
    struct child batches[] = {receives(FIRST, 1, 0), receives(FIRST, 2, 0)};
    child_begin(batches[0], step_receive, FIRST);
    child_begin(batches[1], step_receive, FIRST);
    ASSERT_OK(slotbag_finish(pool, FIRST));
    expect_end(batches[0]);
    expect_end(batches[1]);
}

static struct sb_bag watched;

static bool is_sending(void)
{
    return sb_read_word(&watched, 0).state == SB_LEAVING;
}

static int step_send_to_first_of(struct child_state *state, long count)
{
    struct slotbag_message message = {.size = sizeof(message), .length = sizeof(int)};
    int rc = slotbag_send_message(state->pool, state->leases, (int[]){SECOND, FIRST} + 2 - count,
                                  (size_t)count, &message, 0);
    state->held -= rc == 0;
    return rc;
}

/* Gives false if the sender had committed after that many instructions. */
static bool finish_during_send(struct slotbag *pool, struct child sender, long queues, int steps)
{
    struct stepper stepper;
    EXPECT_STEP(sender, step_borrow, DEADLINE_MS);
    EXPECT_STEP(sender, step_fill, 0);
    stepper_begin_until(&stepper, sender, step_send_to_first_of, queues, is_sending);
    while (steps-- && is_sending())
        assert_true(stepper_step(&stepper));
    bool was_sending = is_sending();
    ASSERT_OK(slotbag_finish(pool, FIRST));
    int received = receive_number(pool, FIRST, 0);
    stepper_detach(&stepper);

    int sent = child_finish(sender).rc;
    if (received == -EPIPE)
        assert_int_equal(sent, -EPIPE);
    if (received == -EAGAIN)
        assert_int_equal(receive_number(pool, FIRST, DEADLINE_MS), sent);
    assert_int_equal(slotbag_purge(pool, SECOND), sent == 0 && queues == 2);
    if (sent < 0)
        EXPECT_STEP(sender, step_return, 0);
    ASSERT_OK(slotbag_reopen(pool, FIRST));
    return was_sending;
}

static void test_a_send_that_races_the_finish_is_refused_or_comes_before_the_end(void **state)
{
    (void)state;
    require_stepper();
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct child sender = child_start("p");
    watched = map_segment("p");
    for (long queues = 1; queues <= 2; queues++)
        for (int steps = 0; finish_during_send(pool, sender, queues, steps);
             steps += 16 + steps / 2) {
        }
    assert_whole("p", 1);
}

/* A member can finish every queue, and say that each has dead letters among a million words. */
static void test_the_daemon_looks_through_the_words_only_within_its_budget(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", FOUR_QUEUES, "redeliver=0");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 7));
    EXPECT_STEP(receives(FIRST, 7, 0), step_close, 0);
    ASSERT_OK(slotbag_finish(pool, FIRST));
    int64_t budget = 1;
    struct sb_bag bag = map_four_queues("p");
    bag.work_budget = &budget;

    assert_true(sb_stream_has_ended(&bag, FIRST, SB_NONE, 0));
    assert_false(sb_stream_has_ended(&bag, FIRST, SB_NONE, 0));
    budget = 1;
    assert_int_equal(sb_queue_backlog(&bag, DEAD(FIRST)), 1);
    assert_int_equal(sb_queue_backlog(&bag, DEAD(FIRST)), 0);
}

static void *receive_now(void *pool)
{
    return (void *)(intptr_t)receive_number(pool, FIRST, 0);
}

static void test_another_threads_message_keeps_the_stream_going(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    ASSERT_OK(send_number(pool, FIRST, 7));
    ASSERT_OK(slotbag_recv(pool, FIRST, 0, &lease));
    ASSERT_OK(slotbag_finish(pool, FIRST));
    pthread_t thread;
    void *result = NULL;
    ASSERT_OK(-pthread_create(&thread, NULL, receive_now, pool));
    pthread_join(thread, &result);
    assert_int_equal((intptr_t)result, -EAGAIN);
}

static void test_a_full_queue_holds_its_senders_back_in_order(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=8", "max_depth=first:2", "fair=strict");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 1));
    ASSERT_OK(send_number(pool, FIRST, 2));
    struct child senders[] = {child_in_line("p", step_send_number, 3),
                              child_in_line("p", step_send_number, 0),
                              child_in_line("p", step_send_number, 4)};
    kill_process(senders[1].pid);
    ASSERT_OK(send_number(pool, SECOND, 0));

    for (int number = 1; number <= 4; number++) {
        assert_in_range(slotbag_depth(pool, FIRST), 0, 2);
        assert_int_equal(receive_number(pool, FIRST, DEADLINE_MS), number);
        if (number == 1) /* two that have both been let in may send in either order */
            EXPECT_DONE(senders[0]);
    }
    EXPECT_DONE(senders[2]);
}

static void test_a_send_that_finds_no_room_keeps_its_lease_and_takes_no_room(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=4", "max_depth=first:1,second:1");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, SECOND, 1));
    struct slotbag_lease lease = borrowed(pool);
    struct slotbag_message message = {.size = sizeof(message)};
    const int both[] = {FIRST, SECOND};

    EXPECT_ERROR(slotbag_send_message(pool, &lease, both, 2, &message, 0), -EAGAIN,
                 "'second': no room yet (its max_depth is 1)");
    EXPECT_ERROR(slotbag_send_message(pool, &lease, both, 2, &message, 5), -ETIMEDOUT,
                 "after 5 ms");

    assert_int_equal(slotbag_depth(pool, FIRST), 0);
    assert_int_equal(receive_number(pool, SECOND, 0), 1);
    ASSERT_OK(slotbag_send_message(pool, &lease, both, 2, &message, 0));
}

static void test_a_waiting_sender_hears_of_a_new_bound_and_of_the_finish(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=4", "max_depth=first:1");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 1));
    struct child sender = child_in_line("p", step_send_number, 2);
    succeeded(SLOTBAG("set", "p", "--max-depth", "first:2"));
    EXPECT_DONE(sender);
    sender = child_in_line("p", step_send_number, 3);
    ASSERT_OK(slotbag_finish(pool, FIRST));
    expect_end(sender);
}

#define SENDERS 4
#define SENDS 2000

static int step_send_many(struct child_state *state, long unused)
{
    (void)unused;
    int rc = 0;
    for (int number = 0; rc == 0 && number < SENDS; number++)
        rc = send_number(state->pool, FIRST, number);
    return rc;
}

static void test_senders_that_race_keep_to_the_bound(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=16", "max_depth=first:2");
    struct slotbag *pool = open_pool("p");
    struct child senders[SENDERS];
    for (int i = 0; i < SENDERS; i++)
        senders[i] = child_start("p");
    pid_t daemon = daemon_pid();
    stop_process(daemon); /* it would give a starved sender's room to another */
    for (int i = 0; i < SENDERS; i++)
        child_begin(senders[i], step_send_many, 0);
    for (int left = SENDERS * SENDS; left > 0; left--) {
        assert_in_range(slotbag_depth(pool, FIRST), 0, 2);
        ASSERT_OK(receive_number(pool, FIRST, DEADLINE_MS));
    }
    for (int i = 0; i < SENDERS; i++)
        EXPECT_DONE(senders[i]);
    kill(daemon, SIGCONT);
}

static void test_the_latest_messages_replace_the_oldest(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=3", "keep_latest=first:2");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 0));
    kill_process(receives(FIRST, 0, 0).pid);
    EVENTUALLY(slotbag_depth(pool, FIRST) == 1);
    for (int number = 1; number <= 50; number++)
        ASSERT_OK(send_number(pool, FIRST, number));
    expect_only_numbers(pool, 49, 50);
    assert_whole("p", 3);
}

static void test_a_replaced_frame_stays_in_its_other_queue(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=4", "keep_latest=second");
    struct slotbag *pool = open_pool("p");
    struct slotbag_message message = {.size = sizeof(message), .length = sizeof(int)};
    for (int number = 1; number <= 4; number++) {
        struct slotbag_lease lease = borrowed(pool);
        *(int *)lease.data = number;
        ASSERT_OK(slotbag_send_message(pool, &lease, (int[]){FIRST, SECOND}, 2, &message, 0));
    }
    assert_int_equal(receive_number(pool, SECOND, 0), 4);
    expect_only_numbers(pool, 1, 4);
    assert_whole("p", 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_end_reaches_every_receiver_after_the_last_message),
        TEST(test_a_stream_does_not_end_while_a_message_may_come_back),
        TEST(test_the_return_of_a_message_that_nobody_waited_for_ends_the_stream),
        TEST(test_a_stream_ends_when_its_last_message_becomes_a_dead_letter),
        TEST(test_receivers_that_take_batches_do_not_wait_for_each_other),
        TEST(test_a_send_that_races_the_finish_is_refused_or_comes_before_the_end),
        TEST(test_the_daemon_looks_through_the_words_only_within_its_budget),
        TEST(test_another_threads_message_keeps_the_stream_going),
        TEST(test_a_full_queue_holds_its_senders_back_in_order),
        TEST(test_a_send_that_finds_no_room_keeps_its_lease_and_takes_no_room),
        TEST(test_a_waiting_sender_hears_of_a_new_bound_and_of_the_finish),
        TEST(test_senders_that_race_keep_to_the_bound),
        TEST(test_the_latest_messages_replace_the_oldest),
        TEST(test_a_replaced_frame_stays_in_its_other_queue),
    };
    return RUN_ONCE(tests);
}
