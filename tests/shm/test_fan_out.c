/* One buffer in several queues, and the header that goes beside a message. */

#include <sys/resource.h>
#include <sys/wait.h>

#include "shm/spare.h"
#include "tests/support/daemon.h"
#include "tests/support/messages.h"
#include "tests/support/stepper.h"

#define SEND_TO(pool, lease, text, ...)                                                            \
    send_to(pool, lease, text, (int[]){__VA_ARGS__}, SB_LENGTH(((int[]){__VA_ARGS__})))

static int send_to(struct slotbag *pool, struct slotbag_lease *lease, const char *header,
                   const int queues[], size_t count)
{
    struct slotbag_message message = {.size = sizeof(message),
                                      .length = sizeof(int),
                                      .header = header,
                                      .header_size = header ? strlen(header) : 0};
    return slotbag_send_message(pool, lease, queues, count, &message, 0);
}

static struct slotbag_lease filled(struct slotbag *pool, int number)
{
    struct slotbag_lease lease = borrowed(pool);
    *(int *)lease.data = number;
    return lease;
}

static void send_to_both(struct slotbag *pool, int number)
{
    struct slotbag_lease lease = filled(pool, number);
    ASSERT_OK(SEND_TO(pool, &lease, NULL, FIRST, SECOND));
}

static struct slotbag_lease received(struct slotbag *pool, int queue, const char *header)
{
    struct slotbag_lease lease;
    struct slotbag_message message = {.size = sizeof(message)};
    ASSERT_OK(slotbag_recv(pool, queue, DEADLINE_MS, &lease));
    ASSERT_OK(slotbag_message_of(pool, &lease, &message));
    assert_int_equal(message.header_size, strlen(header));
    if (*header)
        assert_memory_equal(message.header, header, message.header_size);
    return lease;
}

static void expect_no_slot(struct slotbag *pool)
{
    assert_int_equal(slotbag_borrow(pool, 0, &(struct slotbag_lease){0}), -EAGAIN);
}

static void test_the_buffer_comes_back_after_its_last_receiver(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct child first = receiver("p", FIRST);
    send_to_both(pool, 7);
    expect_message(first, 7, SLOTBAG_READ_ONLY);
    struct child next = waiter("p", 1);
    assert_int_equal(receive_number(pool, SECOND, 0), 7);
    expect_no_slot(pool);

    EXPECT_STEP(first, step_return, 0);

    assert_int_equal(EXPECT_DONE(next).flags, 0);
    expect_whole_after(next, "p", 1);
}

static int step_write(struct child_state *state, long unused)
{
    (void)unused;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    signal(SIGSEGV, SIG_DFL);
    return *(volatile int *)state->leases[0].data = 0;
}

static void test_a_receiver_that_writes_harms_only_itself(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    send_to_both(pool, 7);
    struct child writer = receives(FIRST, 7, SLOTBAG_READ_ONLY);
    struct slotbag_lease reading = received(pool, SECOND, "");

    child_begin(writer, step_write, 0);

    struct child again = receives(FIRST, 7, SLOTBAG_READ_ONLY | SLOTBAG_REDELIVERED);
    assert_int_equal(slotbag_depth(pool, SECOND), 0);
    EXPECT_STEP(again, step_discard, 0);
    assert_int_equal(number_in(&reading), 7);
    ASSERT_OK(slotbag_return(pool, &reading));
    assert_whole("p", 1);
}

static void test_a_receiver_sends_on_to_one_queue_or_to_several(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", FOUR_QUEUES);
    struct slotbag *pool = open_pool("p");
    for (int number = 0; number < 100; number++) {
        struct slotbag_lease lease = filled(pool, number);
        ASSERT_OK(SEND_TO(pool, &lease, "camera", FIRST, SECOND));
        lease = received(pool, FIRST, "camera");
        ASSERT_OK(SEND_TO(pool, &lease, "faces", THIRD, FOURTH));
        lease = received(pool, SECOND, "camera");
        ASSERT_OK(slotbag_send(pool, &lease, FOURTH, lease.size));
        struct slotbag_lease ends[] = {received(pool, THIRD, "faces"),
                                       received(pool, FOURTH, "faces"),
                                       received(pool, FOURTH, "camera")};
        for (size_t i = 0; i < SB_LENGTH(ends); i++) {
            expect_no_slot(pool);
            assert_int_equal(number_in(&ends[i]), number);
            ASSERT_OK(slotbag_return(pool, &ends[i]));
        }
    }
    assert_whole("p", 1);
}

static void test_a_buffer_with_too_many_references_is_refused_whole(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    send_to_both(pool, 7);
    struct slotbag_lease lease = received(pool, FIRST, "");
    ASSERT_OK(SEND_TO(pool, &lease, NULL, FIRST, SECOND));
    lease = received(pool, FIRST, "");

    EXPECT_ERROR(SEND_TO(pool, &lease, NULL, FIRST, SECOND), -EMLINK, "at most 4 times");

    assert_int_equal(slotbag_depth(pool, FIRST), 0);
    assert_int_equal(slotbag_purge(pool, SECOND), 2);
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_whole("p", 1);
}

/* Five references of each buffer are more than the 1,024 entries of this pool's rings. */
#define MERGED_SLOTS 256
#define BRANCHES 5
#define MERGED BRANCHES

static int step_merge(struct child_state *state, long count)
{
    int rc = 0;
    for (int turn = 0; rc == 0 && turn < count; turn++)
        rc = slotbag_recv(state->pool, turn % BRANCHES, 0, state->leases)
                 ?: slotbag_send(state->pool, state->leases, MERGED, sizeof(int));
    return rc;
}

static void test_branches_that_merge_into_one_queue_keep_their_order(void **state)
{
    (void)state;
    CREATE("p", format("slots=%d", MERGED_SLOTS), "size=64", "queues=a,b,c,d,e,merged");
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    for (int number = 0; number < MERGED_SLOTS; number++) {
        struct slotbag_lease lease = filled(pool, number);
        ASSERT_OK(SEND_TO(pool, &lease, NULL, 0, 1, 2, 3, 4));
    }
    struct child merger = child_start("p");
    child_begin(merger, step_merge, (long)MERGED_SLOTS * BRANCHES);
    EVENTUALLY(child_is_done(merger) || waiters_in(&bag));

    for (int turn = 0; turn < MERGED_SLOTS * BRANCHES; turn++)
        assert_int_equal(receive_number(pool, MERGED, DEADLINE_MS), turn / BRANCHES);
    EXPECT_DONE(merger);
    assert_whole("p", MERGED_SLOTS);
}

static void test_a_reader_cannot_send_on_more_than_it_received(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    send_to_both(pool, 7);
    struct slotbag_lease lease = received(pool, FIRST, "");
    EXPECT_ERROR(slotbag_send(pool, &lease, SECOND, sizeof(int) + 1), -EINVAL,
                 "read-only message of 4");
    ASSERT_OK(slotbag_send(pool, &lease, SECOND, sizeof(int)));
}

static struct sb_bag watched;

static bool is_fanned_out(void)
{
    return sb_word_is(sb_load_word(&watched, 0), SB_QUEUED, SB_FANNED_OUT);
}

static int step_send_to_both(struct child_state *state, long unused)
{
    (void)unused;
    return SEND_TO(state->pool, state->leases, NULL, FIRST, SECOND);
}

/* Before the commit, the buffer may have a new holder by the time that the daemon meets these. */
static void test_a_dead_senders_references_leave_the_buffers_pages_alone(void **state)
{
    (void)state;
    require_stepper();
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct child sender = holder("p", 1);
    watched = map_segment("p");
    struct stepper stepper;
    stepper_begin_until(&stepper, sender, step_send_to_both, 0, is_fanned_out);

    kill_process(sender.pid);

    received(pool, SECOND, "");
    assert_int_equal(sb_pages_of(&watched, 0), SB_PAGES_READY);
}

static void test_old_leases_of_a_fanned_out_buffer_are_stale(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease old[3] = {filled(pool, 7)};
    ASSERT_OK(SEND_TO(pool, &old[0], NULL, FIRST, SECOND));
    old[1] = received(pool, FIRST, "");
    old[2] = received(pool, SECOND, "");
    ASSERT_OK(slotbag_return(pool, &old[1]));
    assert_int_equal(slotbag_return(pool, &old[1]), -ESTALE);
    expect_no_slot(pool);
    ASSERT_OK(slotbag_return(pool, &old[2]));
    struct slotbag_lease next = borrowed(pool);
    for (size_t i = 0; i < SB_LENGTH(old); i++) {
        assert_int_equal(slotbag_check(pool, &old[i]), -ESTALE);
        assert_int_equal(slotbag_send(pool, &old[i], FIRST, 0), -ESTALE);
        assert_int_equal(slotbag_discard(pool, &old[i]), -ESTALE);
    }
    ASSERT_OK(slotbag_return(pool, &next));
}

static void test_a_wipe_waits_for_the_last_receiver_even_a_dead_one(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "wipe=yes", "redeliver=0", "dead_letters=drop");
    struct slotbag *pool = open_pool("p");
    for (int dies = 0; dies <= 1; dies++) {
        send_to_both(pool, 7);
        assert_int_equal(receive_number(pool, FIRST, 0), 7);
        struct child last = receives(SECOND, 7, SLOTBAG_READ_ONLY);
        if (dies)
            kill_process(last.pid);
        else
            EXPECT_STEP(last, step_return, 0);
        struct slotbag_lease lease = borrowed(pool);
        assert_true(is_all(&lease, 0));
        ASSERT_OK(slotbag_return(pool, &lease));
    }
}

static void test_a_pool_grows_and_shrinks_under_fan_out(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    send_to_both(pool, 1);
    struct slotbag_lease early = received(pool, SECOND, "");
    succeeded(SLOTBAG("set", "p", "--slots", "100"));
    for (int number = 2; number <= 100; number++)
        send_to_both(pool, number);
    succeeded(SLOTBAG("set", "p", "--slots", "2"));
    restart_daemon();

    expect_only_numbers(pool, 1, 100);
    assert_int_equal(slotbag_purge(pool, SECOND), 99);
    assert_int_equal(number_in(&early), 1);
    ASSERT_OK(slotbag_return(pool, &early));
    assert_whole("p", 2);
}

static void test_only_the_overlong_receiver_is_abandoned(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1", "abandon_after=100ms", "leak_after=50ms");
    struct slotbag *pool = open_pool("p");
    send_to_both(pool, 7);
    struct child slow = receives(FIRST, 7, SLOTBAG_READ_ONLY);
    EVENTUALLY(has_exited(slow.pid));
    assert_int_equal(receive_number(pool, FIRST, DEADLINE_MS), 7);
    assert_int_equal(receive_number(pool, SECOND, 0), 7);
    assert_whole("p", 1);
}

static int step_relay_and_send_new_header(struct child_state *state, long queue)
{
    return SEND_TO(state->pool, &state->leases[--state->held], "changed", (int)queue);
}

static void test_a_header_stays_with_its_message_and_no_longer(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = filled(pool, 7);
    ASSERT_OK(SEND_TO(pool, &lease, "sent", FIRST));
    kill_process(receives(FIRST, 7, 0).pid);
    lease = received(pool, FIRST, "sent");
    ASSERT_OK(slotbag_send(pool, &lease, SECOND, lease.size));
    lease = received(pool, SECOND, "sent");
    ASSERT_OK(slotbag_put_back(pool, &lease, 0));
    EXPECT_STEP(receives(SECOND, 7, 0), step_relay_and_send_new_header, FIRST);
    lease = received(pool, FIRST, "changed");
    ASSERT_OK(slotbag_return(pool, &lease));

    ASSERT_OK(send_number(pool, FIRST, 8));
    received(pool, FIRST, "");
}

static void test_a_header_and_a_format_are_whole_up_to_their_limits(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    char text[SLOTBAG_HEADER_MAX + 2] = "";
    memset(text, 'x', sizeof(text) - 1);
    const char *longest_format = text + sizeof(text) - 1 - SLOTBAG_FORMAT_MAX;
    struct slotbag_message message = {sizeof(message), 0, text, SLOTBAG_HEADER_MAX + 1, NULL};
    int first = FIRST;
    EXPECT_ERROR(slotbag_send_message(pool, &lease, &first, 1, &message, 0), -EINVAL, "256 bytes");
    message.header_size--;
    message.header = NULL;
    EXPECT_ERROR(slotbag_send_message(pool, &lease, &first, 1, &message, 0), -EINVAL,
                 "header is NULL");
    message.header = text;
    message.format = longest_format - 1;
    EXPECT_ERROR(slotbag_send_message(pool, &lease, &first, 1, &message, 0), -EINVAL, "247 bytes");
    message.format++;
    EXPECT_ERROR(slotbag_send_message(pool, &lease, &first, 0, &message, 0), -EINVAL,
                 "needs a queue");
    EXPECT_ERROR(SEND_TO(pool, &lease, NULL, FIRST, SECOND, FIRST), -EINVAL, "'first' twice");

    ASSERT_OK(slotbag_send_message(pool, &lease, &first, 1, &message, 0));

    lease = received(pool, FIRST, text + 1);
    ASSERT_OK(slotbag_message_of(pool, &lease, &message));
    assert_string_equal(message.format, longest_format);
}

static void test_a_drain_names_a_reader_of_a_shared_buffer(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=1");
    struct slotbag *pool = open_pool("p");
    send_to_both(pool, 1);
    ASSERT_CONTAINS(SLOTBAG("drain", "p", "0").err, "0 is still held by a message");
    received(pool, SECOND, "");
    ASSERT_CONTAINS(SLOTBAG("drain", "p", "0").err, format("(pid %d)", getpid()));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_drain_names_a_reader_of_a_shared_buffer),
        TEST(test_the_buffer_comes_back_after_its_last_receiver),
        TEST(test_a_receiver_that_writes_harms_only_itself),
        TEST(test_a_receiver_sends_on_to_one_queue_or_to_several),
        TEST(test_a_buffer_with_too_many_references_is_refused_whole),
        TEST(test_branches_that_merge_into_one_queue_keep_their_order),
        TEST(test_a_reader_cannot_send_on_more_than_it_received),
        TEST(test_a_dead_senders_references_leave_the_buffers_pages_alone),
        TEST(test_old_leases_of_a_fanned_out_buffer_are_stale),
        TEST(test_a_wipe_waits_for_the_last_receiver_even_a_dead_one),
        TEST(test_a_pool_grows_and_shrinks_under_fan_out),
        TEST(test_only_the_overlong_receiver_is_abandoned),
        TEST(test_a_header_stays_with_its_message_and_no_longer),
        TEST(test_a_header_and_a_format_are_whole_up_to_their_limits),
    };
    return RUN_ONCE(tests);
}
