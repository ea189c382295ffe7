/* Pollable requests, for event loops: the same place in line, and a cancel that loses nothing. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>

#include "shm/scan.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/messages.h"
#include "tests/support/threads.h"

#define CROWD (2 * SB_FRONT_WAITERS + 8) /* so that some of them sleep long */
#define MESSAGES 2000

static struct slotbag *create_and_open(const char *slots, const char *fairness)
{
    CREATE("p", slots, "size=64", QUEUES, fairness);
    return open_pool("p");
}

static struct slotbag_request *to_borrow(struct slotbag *pool, size_t n)
{
    struct slotbag_request *request = NULL;
    ASSERT_OK(slotbag_request_borrow(pool, n, &request));
    return request;
}

static struct slotbag_request *to_receive(struct slotbag *pool)
{
    struct slotbag_request *request = NULL;
    ASSERT_OK(slotbag_request_recv(pool, FIRST, &request));
    return request;
}

static struct slotbag_request *pending(struct slotbag_request *request)
{
    struct slotbag_lease leases[2];
    EXPECT_ERROR(slotbag_request_finish(request, leases), -EAGAIN, "still waiting");
    return request;
}

static bool is_readable(const struct slotbag_request *request, int timeout_ms)
{
    return poll(&(struct pollfd){slotbag_request_fd(request), POLLIN, 0}, 1, timeout_ms) == 1;
}

/* Edge-triggered, which asks the most of the descriptor. */
static void watch(int loop, struct slotbag_request *request)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = request};
    assert_int_equal(epoll_ctl(loop, EPOLL_CTL_ADD, slotbag_request_fd(request), &event), 0);
}

/* Runs the loop until a request ends, closes that, and gives its result. */
static int run_loop(int loop, struct slotbag_lease leases[])
{
    struct epoll_event event;
    int rc = -EAGAIN;
    while (rc == -EAGAIN) {
        assert_int_equal(TEMP_FAILURE_RETRY(epoll_wait(loop, &event, 1, DEADLINE_MS)), 1);
        rc = slotbag_request_finish(event.data.ptr, leases);
    }
    epoll_ctl(loop, EPOLL_CTL_DEL, slotbag_request_fd(event.data.ptr), NULL);
    slotbag_request_close(event.data.ptr);
    return rc;
}

static int await(struct slotbag_request *request, struct slotbag_lease leases[])
{
    SB_AUTO_CLOSE int loop = epoll_create1(EPOLL_CLOEXEC);
    watch(loop, request);
    return run_loop(loop, leases);
}

static void test_a_request_that_can_be_met_finishes_at_once_and_once_only(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=2", "fair=eventual");
    struct slotbag_request *request = to_borrow(pool, 2);
    assert_true(is_readable(request, 0));
    assert_int_equal(fcntl(slotbag_request_fd(request), F_GETFD), FD_CLOEXEC);

    struct slotbag_lease leases[2];
    ASSERT_OK(slotbag_request_finish(request, leases));
    assert_false(is_readable(request, 0));
    EXPECT_ERROR(slotbag_request_finish(request, leases), -ESTALE, "has finished");
    slotbag_request_close(request);

    EXPECT_HOLDS("p", getpid(), 2);
    ASSERT_OK(slotbag_return(pool, &leases[0]));
    ASSERT_OK(slotbag_return(pool, &leases[1]));
}

static void test_the_descriptor_is_quiet_until_a_return(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=eventual");
    struct child first = holder("p", 1);
    struct slotbag_request *request = pending(to_borrow(pool, 1));
    assert_false(is_readable(request, 3 * SB_RECHECK_NS / SB_MS));
    pending(request);

    EXPECT_STEP(first, step_return, 0);

    ASSERT_OK(await(request, &(struct slotbag_lease){0}));
}

static void test_a_request_gets_a_dead_holders_slot(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=eventual");
    struct child victim = holder("p", 1);
    struct slotbag_request *request = pending(to_borrow(pool, 1));
    kill_process(daemon_pid()); /* the request must see to a new one */
    kill_process(victim.pid);

    struct slotbag_lease lease;
    ASSERT_OK(await(request, &lease));
    assert_int_equal(lease.flags, SLOTBAG_OWNER_DIED);
}

static void test_a_request_has_a_slot_made_for_it(void **state)
{
    (void)state;
    struct slotbag_lease lease;
    ASSERT_OK(await(to_borrow(create_and_open("slots=1", "max_idle=1"), 1), &lease));
    assert_int_equal(lease.flags, SLOTBAG_FRESH);
}

/* A loop that a loaded machine keeps waiting is rightly passed over, so this reads the line. */
static void test_a_request_stands_in_the_same_line_as_blocked_waiters(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=strict");
    struct child first = holder("p", 1);
    struct child ahead = waiter("p", 1);
    struct slotbag_request *request = to_borrow(pool, 1);
    struct child behind = waiter("p", 1);
    pid_t line[] = {ahead.pid, getpid(), behind.pid};
    let_daemon_sweep(); /* which must not take it for a dead thread */
    json_t *waiters = json_object_get(pool_json("p"), "waiters");
    for (size_t i = 0; i < SB_LENGTH(line); i++)
        assert_int_equal(number_field(json_array_get(waiters, i), "pid"), line[i]);
    stop_process(behind.pid);
    stop_process(daemon_pid());

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(ahead);
    EXPECT_STEP(ahead, step_return, 0);

    assert_int_equal(child_do(first, step_borrow, 0).rc, -EAGAIN);
    ASSERT_OK(await(request, &(struct slotbag_lease){0}));
}

static void test_a_request_for_several_gets_all_together(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=2", "fair=eventual");
    struct child first = holder("p", 2);
    struct slotbag_request *request = pending(to_borrow(pool, 2));
    EXPECT_STEP(first, step_return, 0);
    pending(request);
    EXPECT_HOLDS("p", first.pid, 1);

    EXPECT_STEP(first, step_return, 0);

    ASSERT_OK(await(request, (struct slotbag_lease[2]){0}));
    EXPECT_HOLDS("p", getpid(), 2);
}

static void test_a_request_that_was_overtaken_goes_on_waiting(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "patience=1h");
    struct slotbag_request *request = pending(to_receive(pool));
    ASSERT_OK(send_number(pool, FIRST, 1));
    assert_true(is_readable(request, DEADLINE_MS));
    assert_int_equal(receive_number(pool, FIRST, 0), 1);

    assert_false(is_readable(pending(request), 0));

    ASSERT_OK(send_number(pool, FIRST, 2));
    struct slotbag_lease lease;
    ASSERT_OK(await(request, &lease));
    assert_int_equal(number_in(&lease), 2);
}

static void test_a_loop_that_does_not_answer_is_passed_over_but_not_forgotten(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=strict");
    struct child first = holder("p", 1);
    struct slotbag_request *request = to_borrow(pool, 1);
    struct child behind = waiter("p", 1);
    pending(request);

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(behind);

    EXPECT_STEP(behind, step_return, 0);
    ASSERT_OK(await(request, &(struct slotbag_lease){0}));
}

static void test_a_cancel_passes_on_the_slots_that_were_offered(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=2", "fair=strict");
    struct sb_bag bag = map_segment("p");
    struct child first = holder("p", 2);
    struct slotbag_request *request = pending(to_borrow(pool, 2));
    EXPECT_STEP(first, step_return_all, 0);
    assert_true(is_readable(request, DEADLINE_MS));

    slotbag_request_close(request);

    assert_int_equal(waiters_in(&bag), 0);
    for (uint32_t index = 0; index < 2; index++)
        assert_int_equal(sb_word_state(*sb_word_at(&bag, index)), SB_FREE);
}

static void test_a_cancel_leaves_the_message_at_the_head_of_its_queue(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=2", "fair=strict");
    struct slotbag_request *request = pending(to_receive(pool));
    ASSERT_OK(send_number(pool, FIRST, 1));
    ASSERT_OK(send_number(pool, FIRST, 2));
    assert_true(is_readable(request, DEADLINE_MS));

    slotbag_request_close(request);

    struct slotbag_lease lease;
    ASSERT_OK(slotbag_recv(pool, FIRST, 0, &lease));
    assert_int_equal(number_in(&lease), 1);
    assert_int_equal(lease.flags, 0);
}

static void *send_all(void *pool)
{
    int rc = 0;
    for (int number = 0; rc == 0 && number < MESSAGES; number++)
        rc = send_number(pool, FIRST, number);
    return (void *)(intptr_t)rc;
}

static void test_cancels_that_race_with_sends_lose_nothing_and_leak_nothing(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=eventual");
    size_t descriptors = count_paths("/proc/self/fd/*");
    pthread_t sender = thread_running(send_all, pool);
    for (int number = 0; number < MESSAGES; number++) {
        struct slotbag_lease lease;
        struct slotbag_request *request = to_receive(pool);
        int rc = slotbag_request_finish(request, &lease);
        slotbag_request_close(request);
        ASSERT_OK(rc == -EAGAIN ? await(to_receive(pool), &lease) : rc);
        assert_int_equal(number_in(&lease), number);
        ASSERT_OK(slotbag_return(pool, &lease));
    }
    assert_null(thread_result(sender));
    assert_int_equal(count_paths("/proc/self/fd/*"), descriptors);
    assert_int_equal(pool_number("p", "waiting"), 0);
    assert_whole("p", 1);
}

static void test_one_loop_serves_a_crowd_of_requests(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=strict");
    SB_AUTO_CLOSE int loop = epoll_create1(EPOLL_CLOEXEC);
    struct slotbag_lease lease = borrowed(pool);
    for (size_t i = 0; i < CROWD; i++)
        watch(loop, pending(i % 2 ? to_receive(pool) : to_borrow(pool, 1)));
    ASSERT_OK(slotbag_return(pool, &lease));

    /* The one slot goes from a borrower to a receiver, and back. */
    for (int number = 0; number < (int)CROWD / 2; number++) {
        ASSERT_OK(run_loop(loop, &lease));
        assert_int_equal(lease.size, 64);
        *(int *)lease.data = number;
        ASSERT_OK(slotbag_send(pool, &lease, FIRST, sizeof(number)));
        ASSERT_OK(run_loop(loop, &lease));
        assert_int_equal(number_in(&lease), number);
        ASSERT_OK(slotbag_return(pool, &lease));
    }
    assert_int_equal(pool_number("p", "waiting"), 0);
}

static void test_a_request_hears_why_it_can_never_be_met(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=2", "fair=eventual");
    holder("p", 1);
    struct slotbag_request *for_two = pending(to_borrow(pool, 2));
    struct slotbag_request *for_message = pending(to_receive(pool));
    struct slotbag_lease leases[2];

    succeeded(SLOTBAG("set", "p", "--slots", "1"));
    EXPECT_ERROR(await(for_two, leases), -EINVAL, "can never give 2");
    succeeded(SLOTBAG("destroy", "p", "--force"));
    EXPECT_ERROR(await(for_message, leases), -ESHUTDOWN, "destroyed");
}

static void test_mistakes_are_errors(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "max_waiters=1");
    struct slotbag_request *request = NULL;
    EXPECT_ERROR(slotbag_request_borrow(NULL, 1, &request), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_request_borrow(pool, 0, &request), -EINVAL, "0 slots");
    EXPECT_ERROR(slotbag_request_recv(pool, FIRST, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_request_recv(pool, -1, &request), -EINVAL, "no queue number");
    EXPECT_ERROR(slotbag_request_fd(NULL), -EINVAL, "NULL");
    slotbag_request_close(NULL);

    struct slotbag_request *only = to_borrow(pool, 1);
    EXPECT_ERROR(slotbag_request_finish(only, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_request_borrow(pool, 1, &request), -EBUSY, "the limit");
    assert_null(request);
    slotbag_request_close(only);
}

static void test_signals_stay_with_the_programs_own_threads(void **state)
{
    (void)state;
    struct slotbag_request *request = pending(to_receive(create_and_open("slots=1", NULL)));
    sigset_t fatal;
    sigemptyset(&fatal);
    sigaddset(&fatal, SIGUSR2);
    pthread_sigmask(SIG_BLOCK, &fatal, NULL);

    kill(getpid(), SIGUSR2);
    slotbag_request_close(request); /* its thread has run by now, and would have taken it */

    assert_int_equal(sigtimedwait(&fatal, NULL, &(struct timespec){0}), SIGUSR2);
    pthread_sigmask(SIG_UNBLOCK, &fatal, NULL);
}

static struct slotbag_request *inherited;

static int step_request(struct child_state *state, long unused)
{
    (void)unused;
    return slotbag_request_recv(state->pool, FIRST, &inherited);
}

static int step_finish_and_close(struct child_state *state, long unused)
{
    (void)unused;
    int rc = slotbag_request_finish(inherited, state->leases);
    slotbag_request_close(inherited);
    return rc;
}

static void test_a_killed_loop_leaves_the_line(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=strict");
    kill_process(child_in_line("p", step_request, 0).pid);
    EVENTUALLY(pool_number("p", "waiting") == 0);
    ASSERT_OK(send_number(pool, FIRST, 1));
    assert_int_equal(receive_number(pool, FIRST, 0), 1);
}

static void test_a_forked_child_cannot_disturb_its_parents_request(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=strict");
    inherited = pending(to_receive(pool));
    ASSERT_OK(send_number(pool, FIRST, 1));
    assert_true(is_readable(inherited, DEADLINE_MS));

    assert_int_equal(child_do(child_start(NULL), step_finish_and_close, 0).rc, -ESTALE);

    assert_int_equal(pool_number("p", "waiting"), 1);
    ASSERT_OK(await(inherited, &(struct slotbag_lease){0}));
}

/* As a program that makes itself a daemon: the new process takes over its parent's channel. */
static int step_fork_and_exit(struct child_state *state, long unused)
{
    if (fork_child() != 0)
        step_exit(state, unused);
    return 0;
}

static void test_a_child_that_gets_its_dead_parents_index_does_not_get_its_request(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64", QUEUES);
    struct child forking = child_start("p");
    EXPECT_STEP(forking, step_request, 0);
    EXPECT_STEP(forking, step_fork_and_exit, 0);
    await_exit(forking.pid);
    EVENTUALLY(pool_number("p", "members") == 0);
    EXPECT_STEP(forking, step_borrow, 0);
    receiver("p", SECOND); /* in the cell that the request had */

    assert_int_equal(child_do(forking, step_finish_and_close, 0).rc, -ESTALE);

    assert_int_equal(pool_number("p", "waiting"), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_request_that_can_be_met_finishes_at_once_and_once_only),
        TEST(test_the_descriptor_is_quiet_until_a_return),
        TEST(test_a_request_gets_a_dead_holders_slot),
        TEST(test_a_request_has_a_slot_made_for_it),
        TEST(test_a_request_stands_in_the_same_line_as_blocked_waiters),
        TEST(test_a_request_for_several_gets_all_together),
        TEST(test_a_request_that_was_overtaken_goes_on_waiting),
        TEST(test_a_loop_that_does_not_answer_is_passed_over_but_not_forgotten),
        TEST(test_a_cancel_passes_on_the_slots_that_were_offered),
        TEST(test_a_cancel_leaves_the_message_at_the_head_of_its_queue),
        TEST(test_cancels_that_race_with_sends_lose_nothing_and_leak_nothing),
        TEST(test_one_loop_serves_a_crowd_of_requests),
        TEST(test_a_request_hears_why_it_can_never_be_met),
        TEST(test_mistakes_are_errors),
        TEST(test_signals_stay_with_the_programs_own_threads),
        TEST(test_a_killed_loop_leaves_the_line),
        TEST(test_a_forked_child_cannot_disturb_its_parents_request),
        TEST(test_a_child_that_gets_its_dead_parents_index_does_not_get_its_request),
    };
    return RUN_ONCE(tests);
}
