/* Slow is not dead: a stopped process keeps what it holds, and holds up nobody else. */
#include <signal.h>

#include "shm/cell.h"
#include "tests/support/messages.h"
#include "tests/support/stepper.h"
#include "tests/support/workload.h"

static void test_a_holder_stopped_for_ten_seconds_keeps_its_buffer(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64K");
    struct child slow = holder("p", 1);
    EXPECT_STEP(slow, step_fill, 's');
    stop_process(slow.pid);

    assert_int_equal(child_do(child_start("p"), step_borrow, 10000).rc, -ETIMEDOUT);

    continue_process(slow.pid);
    EXPECT_STEP(slow, step_is_filled, 's');
    expect_whole_after(slow, "p", 1);
}

static void assert_stopped_waiters_are_passed(const char *setting, size_t stopped)
{
    CREATE("p", "slots=1", setting);
    struct child first = holder("p", 1);
    struct child line[2 * SB_FRONT_WAITERS];
    for (size_t i = 0; i < stopped; i++)
        line[i] = waiter("p", 1);
    struct child awake = waiter("p", 1);
    for (size_t i = 0; i < stopped; i++)
        stop_process(line[i].pid);
    stop_process(daemon_pid()); /* the waiters must manage by themselves */

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(awake);

    /* Having been passed over, they have lost neither their wait nor the slot. */
    for (size_t i = 0; i < stopped; i++) {
        continue_process(line[i].pid);
        EXPECT_STEP(i ? line[i - 1] : awake, step_return, 0);
        EXPECT_DONE(line[i]);
    }
}

static void test_a_stopped_waiter_loses_its_offer(void **state)
{
    (void)state;
    assert_stopped_waiters_are_passed("fair=strict", 1);
}

static void test_a_stopped_waiter_swallows_no_wake_up_for_good(void **state)
{
    (void)state;
    assert_stopped_waiters_are_passed("patience=1h", 1);
}

static void test_a_long_sleeper_is_served_from_behind_stopped_waiters(void **state)
{
    (void)state;
    assert_stopped_waiters_are_passed("fair=strict", SB_FRONT_WAITERS + 2);
}

static void test_a_stopped_multi_slot_waiter_gives_up_its_offers(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child first = holder("p", 2);
    struct child multi_slot_waiter = waiter("p", 2);
    struct child single = waiter("p", 1);
    stop_process(multi_slot_waiter.pid);

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(single);

    continue_process(multi_slot_waiter.pid);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_STEP(single, step_return, 0);
    EXPECT_DONE(multi_slot_waiter);
    expect_whole_after(multi_slot_waiter, "p", 2);
}

static void test_one_who_never_waits_gets_past_a_stopped_waiter(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child first = holder("p", 1);
    stop_process(waiter("p", 1).pid);
    stop_process(daemon_pid());
    EXPECT_STEP(first, step_return, 0);
    EVENTUALLY(child_do(first, step_borrow, 0).rc == 0);
}

static void test_borrowing_goes_on_while_the_daemon_is_stopped(void **state)
{
    (void)state;
    struct workload *workload = workload_prepare("eventual");
    workload_start_children(workload);
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    workload_await(workload, 200);
    workload_stop_children(workload);
    continue_process(daemon);
    workload_check(workload);
    assert_int_equal(daemon_pid(), daemon);
}

static struct sb_bag watched;
static struct stepper stepper;

static int step_fan_out(struct child_state *state, long number)
{
    struct slotbag_lease lease = borrowed(state->pool);
    *(int *)lease.data = (int)number;
    struct slotbag_message message = {.size = sizeof(message), .length = sizeof(int)};
    return slotbag_send_message(state->pool, &lease, (int[]){FIRST, SECOND}, 2, &message, -1);
}

static uint32_t count_references(enum sb_state state)
{
    uint32_t count = 0;
    for (uint32_t index = sb_reference_first(&watched); index < sb_reference_end(&watched); index++)
        count += sb_read_word(&watched, index).state == state;
    return count;
}

static bool has_claimed_its_references(void)
{
    return count_references(SB_LEAVING) == 2;
}

static bool has_committed(void)
{
    return sb_read_word(&watched, 0).state == SB_QUEUED;
}

static bool has_given_up_the_last_reference(void)
{
    return count_references(SB_HELD) == 0;
}

static bool has_taken_room(void)
{
    return atomic_load(&sb_queue_state_of(&watched, FIRST)->admitted);
}

static void kill_stepped(void *unused)
{
    (void)unused;
    if (stepper.pid)
        kill(stepper.pid, SIGKILL); /* no other signal would reach it */
}

static void stop_when(struct child child, child_step *step, long argument, bool (*condition)(void))
{
    require_stepper();
    watched = map_four_queues("p");
    at_test_end(kill_stepped, NULL);
    stepper_begin_until(&stepper, child, step, argument, condition);
}

static void let_finish(struct child child)
{
    stepper_detach(&stepper);
    EXPECT_DONE(child);
}

static void expect_in_both(struct slotbag *pool, int number)
{
    assert_int_equal(receive_number(pool, FIRST, number < 0 ? 0 : DEADLINE_MS), number);
    assert_int_equal(receive_number(pool, SECOND, number < 0 ? 0 : DEADLINE_MS), number);
}

static void test_a_sender_stopped_before_its_commit_has_sent_to_no_queue(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", FOUR_QUEUES);
    struct child slow = child_start("p");
    struct slotbag *pool = open_pool("p");
    stop_when(slow, step_fan_out, 7, has_claimed_its_references);
    let_daemon_sweep();
    expect_in_both(pool, -EAGAIN);

    let_finish(slow);
    expect_in_both(pool, 7);
    assert_whole("p", 1);
}

static void test_a_sender_stopped_after_its_commit_has_sent_to_every_queue_once(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", FOUR_QUEUES);
    struct child slow = child_start("p");
    struct child next = child_start("p");
    struct slotbag *pool = open_pool("p");
    stop_when(slow, step_fan_out, 7, has_committed);
    expect_in_both(pool, 7);

    /* It goes on when its buffer and its references have become another message's. */
    EXPECT_STEP(next, step_fan_out, 8);
    let_finish(slow);
    expect_in_both(pool, 8);
    expect_in_both(pool, -EAGAIN);
    assert_whole("p", 1);
}

static void test_a_stopped_reader_keeps_the_buffer_and_holds_up_no_other(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K", FOUR_QUEUES);
    struct child source = child_start("p");
    struct slotbag *pool = open_pool("p");
    EXPECT_STEP(source, step_fan_out, 7);
    struct child slow = receives(FIRST, 7, SLOTBAG_READ_ONLY);
    stop_process(slow.pid);
    assert_int_equal(receive_number(pool, SECOND, 0), 7);
    let_daemon_sweep();
    EXPECT_STEP(source, step_fan_out, 8);
    expect_in_both(pool, 8);
    assert_int_equal(pool_number("p", "free"), 1);

    continue_process(slow.pid);
    expect_whole_after(slow, "p", 2);
}

static void test_a_last_reader_stopped_in_its_return_keeps_the_buffer_from_nobody(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", FOUR_QUEUES);
    struct slotbag *pool = open_pool("p");
    EXPECT_STEP(child_start("p"), step_fan_out, 7);
    assert_int_equal(receive_number(pool, SECOND, 0), 7);
    struct child slow = receives(FIRST, 7, SLOTBAG_READ_ONLY);
    stop_when(slow, step_return, 0, has_given_up_the_last_reference);
    struct slotbag_lease lease = borrowed(pool);

    let_finish(slow);
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_whole("p", 1);
}

static void test_a_stopped_sender_does_not_keep_a_queues_last_place(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K", FOUR_QUEUES, "max_depth=first:1");
    struct child slow = child_start("p");
    struct slotbag *pool = open_pool("p");
    stop_when(slow, step_send_number, 2, has_taken_room);
    EXPECT_STEP(child_start("p"), step_send_number, 1);

    let_finish(slow);
    expect_only_numbers(pool, 1, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_holder_stopped_for_ten_seconds_keeps_its_buffer),
        TEST(test_a_stopped_waiter_loses_its_offer),
        TEST(test_a_stopped_waiter_swallows_no_wake_up_for_good),
        TEST(test_a_long_sleeper_is_served_from_behind_stopped_waiters),
        TEST(test_a_stopped_multi_slot_waiter_gives_up_its_offers),
        TEST(test_one_who_never_waits_gets_past_a_stopped_waiter),
        TEST(test_borrowing_goes_on_while_the_daemon_is_stopped),
        TEST(test_a_sender_stopped_before_its_commit_has_sent_to_no_queue),
        TEST(test_a_sender_stopped_after_its_commit_has_sent_to_every_queue_once),
        TEST(test_a_stopped_reader_keeps_the_buffer_and_holds_up_no_other),
        TEST(test_a_last_reader_stopped_in_its_return_keeps_the_buffer_from_nobody),
        TEST(test_a_stopped_sender_does_not_keep_a_queues_last_place),
    };
    return RUN_ONCE(tests);
}
