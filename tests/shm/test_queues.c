/* Queues: order, back-pressure, waking receivers, and one owner for each message. */

#include "shm/bag_ops.h"
#include "shm/cell.h"
#include "shm/queue.h"
#include "tests/support/expect.h"
#include "tests/support/idle.h"
#include "tests/support/messages.h"

#define SENDERS 3
#define RECEIVERS 3
#define EACH_SENDS 3000
#define LAST_MESSAGE (SENDERS * EACH_SENDS)

static void send_numbers(struct slotbag *pool, int first, int last)
{
    for (int number = first; number <= last; number++)
        ASSERT_OK(send_number(pool, FIRST, number));
}

static void test_a_message_is_the_senders_own_buffer_and_length(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2");
    struct slotbag *pool = open_pool("p");
    static const size_t lengths[] = {0, 1, 4096};
    for (size_t i = 0; i < SB_LENGTH(lengths); i++) {
        struct slotbag_lease sent = borrowed(pool);
        assert_int_equal(sent.size, 4096);
        ASSERT_OK(slotbag_send(pool, &sent, slotbag_queue(pool, "second"), lengths[i]));

        struct slotbag_lease got;
        assert_int_equal(slotbag_recv(pool, FIRST, 0, &got), -EAGAIN);
        ASSERT_OK(slotbag_recv(pool, SECOND, 0, &got));
        assert_ptr_equal(got.data, sent.data);
        assert_int_equal(got.size, lengths[i]);
        assert_int_equal(got.flags, 0);
        ASSERT_OK(slotbag_return(pool, &got));
    }
    assert_whole("p", 2);
}

static void test_messages_come_in_order_however_often_the_ring_goes_round(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=7");
    struct slotbag *pool = open_pool("p");
    for (int first = 0; first < 5 * (int)sb_ring_size_for(7); first += 7) {
        send_numbers(pool, first, first + 6);
        expect_only_numbers(pool, first, first + 6);
    }
}

static void test_a_pool_can_grow_and_queue_every_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64", QUEUES);
    struct slotbag *early = open_pool("p");
    int most = (int)sb_ring_capacity(sb_ring_size_for(1));
    ASSERT_CONTAINS(SLOTBAG("set", "p", "--slots", format("%d", most + 1)).err, "made for at most");
    succeeded(SLOTBAG("set", "p", "--slots", format("%d", most)));

    send_numbers(open_pool("p"), 1, most);

    assert_int_equal(queue_number("p", FIRST, "depth"), most);
    expect_only_numbers(early, 1, most);
}

static void test_mistakes_are_errors_and_leave_the_lease_alone(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    CREATE("plain", "slots=1", "size=4K");
    struct slotbag *pool = open_pool("p");
    struct slotbag *plain = open_pool("plain");
    struct slotbag_lease lease = borrowed(pool);
    struct slotbag_lease foreign = borrowed(plain);

    EXPECT_ERROR(slotbag_queue(pool, "firs"), -ENOENT, "no queue 'firs'");
    EXPECT_ERROR(slotbag_queue(plain, "first"), -ENOENT, "the setting `queues`");
    EXPECT_ERROR(slotbag_queue(pool, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_send(pool, NULL, FIRST, 0), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_send(pool, &lease, 2, 0), -EINVAL, "no queue number 2");
    EXPECT_ERROR(slotbag_send(pool, &lease, -ENOENT, 0), -EINVAL, "no queue number");
    EXPECT_ERROR(slotbag_send(pool, &lease, FIRST, 4097), -EINVAL, "4097 bytes");
    EXPECT_ERROR(slotbag_send(pool, &foreign, FIRST, 0), -ESTALE, "another pool");
    EXPECT_ERROR(slotbag_send(plain, &foreign, FIRST, 0), -EINVAL, "no queue number 0");
    EXPECT_ERROR(slotbag_recv(NULL, FIRST, 0, &lease), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_recv(pool, -1, 0, &lease), -EINVAL, "no queue number -1");
    EXPECT_ERROR(slotbag_recv(pool, FIRST, -2, &lease), -EINVAL, "timeout_ms");
    EXPECT_ERROR(slotbag_recv(pool, FIRST, 0, &lease), -EAGAIN, "queue 'first': no message");
    EXPECT_ERROR(slotbag_recv(pool, SECOND, 5, &lease), -ETIMEDOUT, "queue 'second': timed out");

    ASSERT_OK(slotbag_return(pool, &lease));
    ASSERT_OK(slotbag_return(plain, &foreign));
}

static void expect_stale(struct slotbag *pool, struct slotbag_lease lease)
{
    EXPECT_ERROR(slotbag_send(pool, &lease, SECOND, 0), -ESTALE, "ended already");
    EXPECT_ERROR(slotbag_return(pool, &lease), -ESTALE, "ended already");
    EXPECT_ERROR(slotbag_discard(pool, &lease), -ESTALE, "ended already");
}

static void test_a_lease_that_was_sent_cannot_touch_the_message(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease sent = borrowed(pool);
    *(int *)sent.data = 7;
    ASSERT_OK(slotbag_send(pool, &sent, FIRST, sizeof(int)));
    expect_stale(pool, sent);

    struct slotbag_lease got;
    ASSERT_OK(slotbag_recv(pool, FIRST, 0, &got));
    expect_stale(pool, sent);
    ASSERT_OK(slotbag_send(pool, &got, FIRST, got.size));
    expect_stale(pool, got);

    expect_only_numbers(pool, 7, 7);
    assert_int_equal(receive_number(pool, SECOND, 0), -EAGAIN);
}

static void test_a_full_pool_holds_the_sender_back(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2");
    struct slotbag *pool = open_pool("p");
    send_numbers(pool, 1, 2);
    EXPECT_ERROR(slotbag_borrow(pool, 0, &(struct slotbag_lease){0}), -EAGAIN, "2 queued");
    struct child sender = child_in_line("p", step_send_number, 3);

    assert_int_equal(receive_number(pool, FIRST, 0), 1);

    EXPECT_DONE(sender);
    expect_only_numbers(pool, 2, 3);
}

static void test_a_send_wakes_a_receiver_of_that_queue(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct child older = receiver("p", SECOND);
    struct child younger = receiver("p", FIRST);

    ASSERT_OK(send_number(open_pool("p"), FIRST, 7));

    expect_message(younger, 7, 0);
    assert_false(child_is_done(older));
    EXPECT_STEP(younger, step_send, SECOND);
    expect_message(older, 7, 0);
}

static void test_the_oldest_receiver_goes_first_unless_it_is_stopped(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2", "fair=strict");
    struct slotbag *pool = open_pool("p");
    struct child stopped = receiver("p", FIRST);
    struct child awake = receiver("p", FIRST);
    stop_process(stopped.pid);
    stop_process(daemon_pid());

    ASSERT_OK(send_number(pool, FIRST, 1));
    expect_message(awake, 1, 0);
    struct sb_bag bag = map_segment("p");
    assert_int_equal(sb_header(&bag)->counters.stalls, 1); /* it did have its turn */

    continue_process(stopped.pid);
    ASSERT_OK(send_number(pool, FIRST, 2));
    expect_message(stopped, 2, 0);
}

static void test_one_who_never_waits_gets_past_a_stopped_receiver(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "fair=strict");
    struct slotbag *pool = open_pool("p");
    stop_process(receiver("p", FIRST).pid);
    stop_process(daemon_pid());
    ASSERT_OK(send_number(pool, FIRST, 1));
    EVENTUALLY(receive_number(pool, FIRST, 0) == 1);
}

static void test_idle_receivers_do_not_count_against_max_waiters(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "max_waiters=1");
    holder("p", 1);
    receiver("p", FIRST);
    assert_int_equal(child_do(child_start("p"), step_borrow, 1).rc, -ETIMEDOUT);
}

/* A waiter far back in line sleeps long, and counts on those ahead of it to notice a stopped
 * waiter. But they watch only their own queue.
 */
static void test_nobody_sleeps_long_behind_the_receivers_of_another_queue(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct sb_bag bag = map_segment("p");
    for (uint32_t i = 0; i < SB_FRONT_WAITERS; i++)
        receiver("p", SECOND);
    struct child last = receiver("p", FIRST);
    /* A newcomer never sleeps long, so let it become overdue and then recheck. */
    _Atomic uint32_t *signal = &sb_cell_at(&bag, SB_FRONT_WAITERS)->signal;
    uint32_t at_first = *signal;
    EVENTUALLY(*signal - at_first >= 3 * (SB_SIGNAL_MASK + 1));
    await_idle(&last.pid, 1, true);
    assert_int_equal(sb_cell_queue(&bag, SB_FRONT_WAITERS), FIRST);
    assert_int_not_equal(sb_signal_state(sb_cell_at(&bag, SB_FRONT_WAITERS)->signal),
                         SB_SLEEPING_LONG);
}

static _Atomic uint8_t *deliveries;

static int step_send_many(struct child_state *state, long sender)
{
    int rc = 0;
    for (int i = 0; rc == 0 && i < EACH_SENDS; i++)
        rc = send_number(state->pool, FIRST, (int)sender * EACH_SENDS + i);
    return rc;
}

static int step_relay(struct child_state *state, long count)
{
    int rc = 0;
    while (rc >= 0 && count--)
        if ((rc = step_receive(state, FIRST)) >= 0)
            rc = step_send(state, SECOND);
    return rc;
}

static int step_collect_in_order(struct child_state *state, long queue)
{
    int next[SENDERS] = {0};
    int number = 0;
    while ((number = receive_number(state->pool, (int)queue, -1)) >= 0 && number != LAST_MESSAGE) {
        if (number < next[number / EACH_SENDS])
            return -EILSEQ;
        next[number / EACH_SENDS] = number + 1;
        deliveries[number]++;
    }
    return number;
}

static void assert_delivers_all_once_in_order(const char *fairness, int last_queue)
{
    CREATE_QUEUES("slots=5", fairness);
    deliveries = shared_memory(LAST_MESSAGE);
    struct child relay = child_start("p");
    child_begin(relay, step_relay, last_queue == SECOND ? LAST_MESSAGE : 0);
    struct child receivers[RECEIVERS];
    struct child senders[SENDERS];
    for (size_t i = 0; i < RECEIVERS; i++)
        child_begin(receivers[i] = child_start("p"), step_collect_in_order, last_queue);
    for (long i = 0; i < SENDERS; i++)
        child_begin(senders[i] = child_start("p"), step_send_many, i);

    for (size_t i = 0; i < SENDERS; i++)
        EXPECT_DONE(senders[i]);
    EXPECT_DONE(relay);
    for (size_t i = 0; i < RECEIVERS; i++)
        ASSERT_OK(send_number(open_pool("p"), last_queue, LAST_MESSAGE));
    for (size_t i = 0; i < RECEIVERS; i++)
        EXPECT_DONE(receivers[i]);
    for (int number = 0; number < LAST_MESSAGE; number++)
        assert_int_equal(deliveries[number], 1);
    assert_whole("p", 5);
}

static void test_many_senders_reach_many_receivers_once_and_in_order(void **state)
{
    (void)state;
    assert_delivers_all_once_in_order("fair=eventual", FIRST);
}

static void test_order_holds_through_two_queues(void **state)
{
    (void)state;
    assert_delivers_all_once_in_order("fair=strict", SECOND);
}

static void test_the_evictor_never_touches_a_message(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2", "max_idle_time=20ms", "max_lifetime=20ms", "abandon_after=1h");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 7));
    for (int evictions = 0; evictions < 2; evictions++) {
        struct slotbag_lease younger = borrowed(pool);
        ASSERT_OK(slotbag_return(pool, &younger));
        EVENTUALLY(pool_number("p", "unmade") == 1);
    }
    expect_only_numbers(pool, 7, 7);
    EVENTUALLY(pool_number("p", "unmade") == 2);
}

static void test_shrinking_and_pausing_spare_what_is_queued(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=3");
    struct slotbag *pool = open_pool("p");
    send_numbers(pool, 1, 3);
    succeeded(SLOTBAG("set", "p", "--slots", "1"));
    succeeded(SLOTBAG("pause", "p"));
    kill_process(receives(FIRST, 1, 0).pid);
    EVENTUALLY(queue_number("p", FIRST, "depth") == 3);

    expect_only_numbers(pool, 1, 3);

    assert_int_equal(slotbag_borrow(pool, 0, &(struct slotbag_lease){0}), -EAGAIN);
    succeeded(SLOTBAG("resume", "p"));
    assert_whole("p", 1);
}

static void test_status_shows_each_queue_and_who_waits_at_it(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=4");
    send_numbers(open_pool("p"), 1, 3);
    receives(FIRST, 1, 0);
    receiver("p", SECOND);

    assert_int_equal(queue_number("p", FIRST, "depth"), 2);
    assert_int_equal(queue_number("p", FIRST, "sent"), 3);
    assert_int_equal(queue_number("p", SECOND, "depth"), 0);
    json_t *pool = pool_json("p");
    assert_int_equal(number_field(pool, "free"), 1);
    assert_int_equal(number_field(pool, "held"), 1);
    assert_int_equal(number_field(pool, "queued"), 2);
    assert_string_equal(text_field(json_array_get(json_object_get(pool, "waiters"), 0), "queue"),
                        "second");
    ASSERT_CONTAINS(succeeded(SLOTBAG("status", "p")).out, "queue first: 2 deep");
}

static void test_destroying_needs_force_and_ends_sends_and_receives(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2");
    struct child sender = child_start("p");
    EXPECT_STEP(sender, step_send_number, 1);
    EXPECT_STEP(sender, step_close, 0);
    ASSERT_CONTAINS(SLOTBAG("destroy", "p").err, "1 message queued");
    struct slotbag *pool = open_pool("p");
    struct child waiting = receiver("p", SECOND);
    struct slotbag_lease lease = borrowed(pool);

    succeeded(SLOTBAG("destroy", "p", "--force"));

    assert_int_equal(child_finish(waiting).rc, -ESHUTDOWN);
    EXPECT_ERROR(slotbag_send(pool, &lease, FIRST, 0), -ESHUTDOWN, "destroyed");
    EXPECT_ERROR(receive_number(pool, FIRST, 0), -ESHUTDOWN, "destroyed");
}

static void test_a_forked_child_receives_through_the_inherited_handle(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 7));
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    assert_int_equal(EXPECT_STEP(child, step_receive, FIRST).rc, 7);
    EXPECT_HOLDS("p", child.pid, 1);
}

/*
 * A sender that is stopped short of its push leaves a stale entry when it goes on. Thousands at
 * once are hard to arrange, so this makes their entries in a bag of its own.
 */
static void test_a_ring_that_stale_entries_have_overrun_loses_nothing(void **state)
{
    (void)state;
    struct sb_bag bag = {.capacity = 2, .queue_count = 1, .ring_size = sb_ring_size_for(2)};
    SB_AUTO_FREE void *segment = aligned_alloc(SB_BLOCK, sb_segment_size(SB_CELLS_PER_BLOCK));
    bag.segment = memset(segment, 0, sb_segment_size(2));
    bag.queues = shared_memory(sb_queues_size(1, bag.ring_size));
    sb_bag_grow(&bag, 2);
    struct sb_grant grant;
    for (uint32_t sends = 0; sends <= 3 * bag.ring_size; sends++) {
        uint32_t index = sends > 0;
        assert_true(sb_slot_claim(&bag, index, *sb_word_at(&bag, index), 0, &grant));
        ASSERT_OK(
            sb_queue_send(&bag, index, grant.word, &(struct sb_message_info){.queue = FIRST}));
    }

    sb_queues_repair(&bag, sb_walk_words(&bag), (uint64_t[2]){0});

    assert_true(sb_queue_claim(&bag, FIRST, 0, &grant));
    assert_true(sb_queue_claim(&bag, FIRST, 0, &grant));
    assert_false(sb_queue_claim(&bag, FIRST, 0, &grant));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_message_is_the_senders_own_buffer_and_length),
        TEST(test_messages_come_in_order_however_often_the_ring_goes_round),
        TEST(test_a_pool_can_grow_and_queue_every_slot),
        TEST(test_mistakes_are_errors_and_leave_the_lease_alone),
        TEST(test_a_lease_that_was_sent_cannot_touch_the_message),
        TEST(test_a_full_pool_holds_the_sender_back),
        TEST(test_a_send_wakes_a_receiver_of_that_queue),
        TEST(test_the_oldest_receiver_goes_first_unless_it_is_stopped),
        TEST(test_one_who_never_waits_gets_past_a_stopped_receiver),
        TEST(test_idle_receivers_do_not_count_against_max_waiters),
        TEST(test_nobody_sleeps_long_behind_the_receivers_of_another_queue),
        TEST(test_many_senders_reach_many_receivers_once_and_in_order),
        TEST(test_order_holds_through_two_queues),
        TEST(test_the_evictor_never_touches_a_message),
        TEST(test_shrinking_and_pausing_spare_what_is_queued),
        TEST(test_status_shows_each_queue_and_who_waits_at_it),
        TEST(test_destroying_needs_force_and_ends_sends_and_receives),
        TEST(test_a_forked_child_receives_through_the_inherited_handle),
        TEST(test_a_ring_that_stale_entries_have_overrun_loses_nothing),
    };
    return RUN_ONCE(tests);
}
