/* Thousands of pollable requests share one thread, and each keeps its own place in line. */
#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include "shm/scan.h"
#include "tests/support/daemon.h"
#include "tests/support/messages.h"
#include "tests/support/threads.h"

#define MANY 4000
#define SOME 300 /* at 100 ms each, they would outlast any test's deadline */

static struct slotbag_request *requests[MANY];
static struct slotbag_lease leases[2];

static struct slotbag *create_and_open(const char *slots, const char *fairness)
{
    CREATE("p", slots, "size=64", QUEUES, fairness);
    return open_pool("p");
}

static size_t thread_count(void)
{
    return count_paths("/proc/self/task/*");
}

/* `queue` is -1 to borrow. */
static int begin_waiting(struct slotbag *pool, size_t n, int queue,
                         struct slotbag_request **request)
{
    int rc = queue < 0 ? slotbag_request_borrow(pool, n, request)
                       : slotbag_request_recv(pool, queue, request);
    return rc < 0 ? rc : slotbag_request_finish(*request, leases) == -EAGAIN ? 0 : -EEXIST;
}

static int step_request_some(struct child_state *state, long queue)
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < SOME; i++)
        rc = begin_waiting(state->pool, 1, (int)queue, &requests[i]);
    return rc;
}

static bool is_readable(const struct slotbag_request *request, int timeout_ms)
{
    return poll(&(struct pollfd){slotbag_request_fd(request), POLLIN, 0}, 1, timeout_ms) == 1;
}

static int await(struct slotbag_request *request)
{
    int rc = -EAGAIN;
    while (rc == -EAGAIN && is_readable(request, DEADLINE_MS))
        rc = slotbag_request_finish(request, leases);
    slotbag_request_close(request);
    return rc;
}

/* A loop of all the requests, which passes the slot from each to the next. */
static int step_serve_some(struct child_state *state, long unused)
{
    (void)unused;
    SB_AUTO_CLOSE int loop = epoll_create1(EPOLL_CLOEXEC);
    for (size_t i = 0; i < SOME; i++)
        epoll_ctl(loop, EPOLL_CTL_ADD, slotbag_request_fd(requests[i]),
                  &(struct epoll_event){.events = EPOLLIN | EPOLLET, .data.ptr = requests[i]});
    struct epoll_event event;
    for (size_t served = 0; served < SOME;) {
        if (TEMP_FAILURE_RETRY(epoll_wait(loop, &event, 1, DEADLINE_MS)) != 1)
            return -ETIMEDOUT;
        if (slotbag_request_finish(event.data.ptr, leases) == 0)
            served += slotbag_return(state->pool, leases) == 0;
    }
    return 0;
}

static void test_thousands_of_requests_of_every_sort_wait_on_one_thread(void **state)
{
    (void)state;
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    if (limit.rlim_cur < MANY + 64 || setrlimit(RLIMIT_NOFILE, &limit) < 0)
        lacking("a higher limit on descriptors");
    struct slotbag *pool = create_and_open("slots=2", "fair=eventual");
    struct child first = holder("p", 2);
    size_t threads = thread_count();
    for (size_t i = 0; i < MANY; i++)
        ASSERT_OK(
            begin_waiting(pool, i % 4 == 1 ? 2 : 1, i % 4 < 2 ? -1 : (int)(i % 2), &requests[i]));

    assert_in_range(thread_count(), threads, threads + 1);
    assert_int_equal(pool_number("p", "waiting"), MANY);

    /* All but the youngest of each sort give up. */
    for (size_t i = 0; i < MANY - 4; i++)
        slotbag_request_close(requests[i]);
    EXPECT_STEP(first, step_send, SECOND);
    ASSERT_OK(await(requests[MANY - 1]));
    ASSERT_OK(slotbag_send(pool, leases, FIRST, 0));
    ASSERT_OK(await(requests[MANY - 2]));
    ASSERT_OK(slotbag_return(pool, leases));
    ASSERT_OK(await(requests[MANY - 4]));
    ASSERT_OK(slotbag_return(pool, leases));
    EXPECT_STEP(first, step_return, 0);
    ASSERT_OK(await(requests[MANY - 3]));
    assert_int_equal(pool_number("p", "rescues"), 0);
    EVENTUALLY(thread_count() <= threads);
}

static void test_slots_that_come_back_together_go_to_the_oldest_requests(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=3", "fair=strict");
    struct sb_bag bag = map_segment("p");
    struct child first = holder("p", 3);
    for (size_t i = 0; i < 3; i++)
        ASSERT_OK(slotbag_request_borrow(pool, 1, &requests[i]));
    stop_process(waiter("p", 1).pid); /* so nobody passes over this loop, however slow it is */
    stop_process(daemon_pid());

    EXPECT_STEP(first, step_return_all, 0);

    for (uint32_t index = 0; index < 3; index++) {
        struct sb_word word = sb_read_word(&bag, index);
        assert_int_equal(word.state, SB_OFFERED);
        assert_in_range(word.owner, 0, 2);
    }
    for (size_t i = 0; i < 3; i++)
        ASSERT_OK(await(requests[i]));
}

static void assert_passed_over_once(int queue, bool is_stopped)
{
    CREATE("p", "slots=1", "size=64", QUEUES, "fair=strict");
    struct child first = queue < 0 ? holder("p", 1) : child_start("p");
    struct child loop = child_start("p");
    EXPECT_STEP(loop, step_request_some, queue);
    struct child behind = queue < 0 ? waiter("p", 1) : receiver("p", queue);
    if (is_stopped)
        stop_process(loop.pid);

    EXPECT_STEP(first, queue < 0 ? step_return : step_send_number, 0);

    EXPECT_DONE(behind);
    assert_in_range(pool_number("p", "stalls"), 1, SB_MAX_UNANSWERED);
    assert_int_equal(pool_number("p", "waiting"), SOME);
    if (queue >= 0)
        return;
    continue_process(loop.pid);
    child_begin(loop, step_serve_some, 0);
    EXPECT_STEP(behind, step_return, 0);
    EXPECT_DONE(loop);
}

static void test_a_loop_that_does_not_answer_is_passed_over_as_a_whole(void **state)
{
    (void)state;
    assert_passed_over_once(-1, false);
}

static void test_a_stopped_process_is_passed_over_as_a_whole(void **state)
{
    (void)state;
    assert_passed_over_once(-1, true);
}

static void test_a_loop_of_receivers_is_passed_over_as_a_whole(void **state)
{
    (void)state;
    assert_passed_over_once(FIRST, false);
}

static void test_a_request_that_is_ignored_does_not_silence_the_others(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=strict");
    struct child first = holder("p", 1);
    for (size_t i = 0; i < 2; i++)
        ASSERT_OK(begin_waiting(pool, 1, -1, &requests[i]));

    EXPECT_STEP(first, step_return, 0);

    ASSERT_OK(await(requests[1]));
    ASSERT_OK(slotbag_return(pool, leases));
    ASSERT_OK(await(requests[0]));
}

static void *request_in_another_loop(void *pool)
{
    return (void *)(intptr_t)begin_waiting(pool, 1, FIRST, &requests[1]);
}

static void test_another_threads_loop_is_not_passed_over_too(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=strict");
    struct child first = holder("p", 1);
    ASSERT_OK(begin_waiting(pool, 1, -1, &requests[0]));
    assert_null(thread_result(thread_running(request_in_another_loop, pool)));
    struct child behind = waiter("p", 1);

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(behind);

    assert_false(is_readable(requests[1], 0));
    slotbag_request_close(requests[0]);
    slotbag_request_close(requests[1]);
}

/* Each is cancelled before it could recheck, and only a recheck starts a daemon. */
static bool renew_oldest(struct slotbag *pool)
{
    slotbag_request_close(requests[0]);
    requests[0] = requests[1];
    return begin_waiting(pool, 1, -1, &requests[1]) == -EEXIST ||
           slotbag_request_finish(requests[0], leases) == 0;
}

static void test_requests_that_come_and_go_still_recheck(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "patience=1h");
    struct child victim = holder("p", 1);
    kill_process(daemon_pid());
    kill_process(victim.pid);
    for (size_t i = 0; i < 2; i++)
        ASSERT_OK(begin_waiting(pool, 1, -1, &requests[i]));

    EVENTUALLY(renew_oldest(pool));

    slotbag_request_close(requests[0]);
    slotbag_request_close(requests[1]);
}

static void test_the_thread_ends_with_its_pool(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64", QUEUES);
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    size_t threads = thread_count();
    ASSERT_OK(begin_waiting(pool, 1, FIRST, &requests[0]));
    ASSERT_OK(send_number(pool, FIRST, 1));
    ASSERT_OK(await(requests[0]));

    slotbag_close(pool); /* a thread that went on would touch what this unmaps */

    EVENTUALLY(thread_count() <= threads);
}

static int send_now(struct slotbag *pool, struct slotbag_lease *lease)
{
    struct slotbag_message message = {.size = sizeof(message), .length = sizeof(int)};
    return slotbag_send_message(pool, lease, (int[]){SECOND, FIRST}, 2, &message, 0);
}

static int await_room(struct slotbag_request *request)
{
    int rc = -EAGAIN;
    while (rc == -EAGAIN && is_readable(request, DEADLINE_MS))
        rc = slotbag_request_finish(request, NULL);
    return rc;
}

static void test_each_request_for_room_lets_one_send_pass_the_senders_behind_it(void **state)
{
    (void)state;
    CREATE("p", "slots=8", "size=64", QUEUES, "max_depth=first:1", "fair=strict");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 0));
    for (size_t i = 0; i < 4; i++) {
        ASSERT_OK(slotbag_request_send(pool, (int[]){SECOND, FIRST}, 2, &requests[i]));
        EXPECT_ERROR(slotbag_request_finish(requests[i], NULL), -EAGAIN, "still waiting");
    }
    for (int number = 0; number < 3; number++) {
        struct slotbag_lease lease = borrowed(pool);
        *(int *)lease.data = number + 1;
        assert_int_equal(receive_number(pool, FIRST, 0), number);
        ASSERT_OK(await_room(requests[number]));
        EXPECT_ERROR(slotbag_request_finish(requests[number], NULL), -ESTALE, "has finished");
        ASSERT_OK(send_now(pool, &lease));
        slotbag_request_close(requests[number]);
    }

    ASSERT_OK(slotbag_finish(pool, FIRST));

    int rc = await_room(requests[3]);
    struct slotbag_lease late = borrowed(pool);
    EXPECT_ERROR(rc ?: send_now(pool, &late), -EPIPE, "finished");
    slotbag_request_close(requests[3]);
    assert_int_equal(pool_number("p", "waiting"), 0);
    EXPECT_ERROR(slotbag_request_send(pool, NULL, 1, requests), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_request_send(pool, (int[]){7}, 1, requests), -EINVAL, "no queue");
}

static void test_every_request_to_receive_hears_of_the_end(void **state)
{
    (void)state;
    struct slotbag *pool = create_and_open("slots=1", "fair=eventual");
    ASSERT_OK(step_request_some(&(struct child_state){.pool = pool}, FIRST));

    ASSERT_OK(slotbag_finish(pool, FIRST));

    for (size_t i = SOME; i--;)
        assert_int_equal(await(requests[i]), -EPIPE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_thousands_of_requests_of_every_sort_wait_on_one_thread),
        TEST(test_slots_that_come_back_together_go_to_the_oldest_requests),
        TEST(test_a_loop_that_does_not_answer_is_passed_over_as_a_whole),
        TEST(test_a_stopped_process_is_passed_over_as_a_whole),
        TEST(test_a_loop_of_receivers_is_passed_over_as_a_whole),
        TEST(test_a_request_that_is_ignored_does_not_silence_the_others),
        TEST(test_another_threads_loop_is_not_passed_over_too),
        TEST(test_requests_that_come_and_go_still_recheck),
        TEST(test_the_thread_ends_with_its_pool),
        TEST(test_each_request_for_room_lets_one_send_pass_the_senders_behind_it),
        TEST(test_every_request_to_receive_hears_of_the_end),
    };
    return RUN_ONCE(tests);
}
