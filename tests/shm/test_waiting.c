/* Waiting in line: timeouts, signals, fairness, and no lost wake-up. */
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>

#include "shm/cell.h"
#include "tests/support/expect.h"
#include "tests/support/workload.h"

#define WAIT_MS 200

struct clock_steps {
    _Atomic long wall_seconds;
    _Atomic long monotonic_seconds;
    _Atomic long readings;
};

static struct clock_steps *clock_steps;

/* The library's calls resolve to this, so a test can step a child's clocks and not the host's. */
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *now)
{
    int rc = (int)syscall(SYS_clock_gettime, clock, now);
    if (!clock_steps)
        return rc;
    clock_steps->readings++;
    bool is_wall = clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE || clock == CLOCK_TAI;
    now->tv_sec += is_wall ? clock_steps->wall_seconds : clock_steps->monotonic_seconds;
    return rc;
}

static int step_use_clock_steps(struct child_state *state, long steps)
{
    (void)state;
    clock_steps = (struct clock_steps *)steps;
    return 0;
}

static int step_handle_signals(struct child_state *state, long flags)
{
    (void)state;
    return sigaction(
        SIGUSR1, &(struct sigaction){.sa_handler = empty_handler, .sa_flags = (int)flags}, NULL);
}

static int step_open_with(struct child_state *state, long flags)
{
    struct slotbag_opts opts = {.size = sizeof(opts), .flags = (uint64_t)flags};
    return slotbag_open("p", &opts, &state->pool);
}

static bool is_done_or_signalled(struct child child)
{
    return child_is_done(child) || kill(child.pid, SIGUSR1) < 0;
}

static void assert_times_out_no_sooner(struct child child, int64_t began_ns)
{
    assert_int_equal(child_finish(child).rc, -ETIMEDOUT);
    assert_true(sb_now_ns() - began_ns >= WAIT_MS * SB_MS);
}

static void test_a_return_serves_the_waiter(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    struct child first = holder("p", 2);
    uint32_t index = EXPECT_STEP(first, step_fill, 'f').index;
    struct child next = waiter("p", 1);

    EXPECT_STEP(first, step_return, 0);

    struct step_result served = EXPECT_DONE(next);
    assert_int_equal(served.index, index);
    assert_int_equal(served.flags, 0);
    EXPECT_STEP(next, step_is_filled, 'f');
}

static void test_a_close_serves_every_waiter_that_it_can(void **state)
{
    (void)state;
    CREATE("p", "slots=3");
    struct child first = holder("p", 3);
    struct child line[] = {waiter("p", 1), waiter("p", 1), waiter("p", 1)};
    EXPECT_STEP(first, step_close, 0);
    for (size_t i = 0; i < SB_LENGTH(line); i++)
        assert_int_equal(EXPECT_DONE(line[i]).flags, SLOTBAG_FRESH);
}

static void test_a_timeout_is_never_early_and_leaves_the_line(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child late = child_start("p");
    int64_t began_ns = sb_now_ns();
    child_begin(late, step_borrow, WAIT_MS);
    assert_times_out_no_sooner(late, began_ns);
    assert_int_equal(pool_number("p", "waiting"), 0);
    assert_int_equal(pool_number("p", "timeouts"), 1);
    expect_whole_after(first, "p", 1);
}

static void test_signals_neither_end_nor_lengthen_a_wait(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    holder("p", 1);
    struct child interrupted = child_start("p");
    EXPECT_STEP(interrupted, step_handle_signals, 0);
    int64_t began_ns = sb_now_ns();
    child_begin(interrupted, step_borrow, WAIT_MS);
    /* If each signal began the wait anew, it would never end. */
    EVENTUALLY(is_done_or_signalled(interrupted));
    assert_times_out_no_sooner(interrupted, began_ns);
}

static void test_a_signal_ends_an_interruptible_wait(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_open_with, SLOTBAG_INTERRUPTIBLE);
    static const long handlers[] = {0, SA_RESTART};
    for (size_t i = 0; i < SB_LENGTH(handlers); i++) {
        EXPECT_STEP(child, step_handle_signals, handlers[i]);
        child_begin(child, step_borrow, -1);
        EVENTUALLY(is_done_or_signalled(child));
        struct step_result report = child_finish(child);
        assert_int_equal(report.rc, -EINTR);
        ASSERT_CONTAINS(report.errmsg, "signal");
    }
    assert_int_equal(pool_number("p", "waiting"), 0);
    expect_whole_after(first, "p", 1);
}

static void test_a_step_of_the_wall_clock_changes_no_wait(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    holder("p", 1);
    struct sb_bag bag = map_segment("p");
    struct clock_steps *clock = shared_memory(sizeof(*clock));
    struct child child = child_start("p");
    EXPECT_STEP(child, step_use_clock_steps, clock);
    static const long steps[] = {3600, -3600, -3600, 3600};
    for (size_t i = 0; i < SB_LENGTH(steps); i++) {
        int64_t began_ns = sb_now_ns();
        child_begin(child, step_borrow, WAIT_MS);
        EVENTUALLY(waiters_in(&bag) || child_is_done(child));
        clock->wall_seconds += steps[i];
        assert_times_out_no_sooner(child, began_ns);
    }
    assert_true(clock->readings > 0);
}

static int step_return_and_borrow(struct child_state *state, long timeout_ms)
{
    int rc = step_return(state, 0);
    return rc < 0 ? rc : step_borrow(state, timeout_ms);
}

/* A waiter that the machine starves for a whole recheck is rightly passed over. */
static void assert_in_turn(bool in_turn)
{
    assert_true(in_turn || pool_number("p", "stalls") > 0);
}

static void assert_not_overtaken(struct child runner, struct child next)
{
    int rc = child_do(runner, step_return_and_borrow, 0).rc;
    assert_in_turn(rc == -EAGAIN);
    EXPECT_STEP(runner, step_return_all, 0);
    EXPECT_DONE(next);
}

static void test_a_waiter_past_its_patience_is_not_overtaken(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child runner = holder("p", 1);
    struct child next = waiter("p", 1);
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(sb_next_borrower(&bag, SB_NONE).overdue);
    assert_not_overtaken(runner, next);
}

static void test_nobody_overtakes_in_a_strict_pool(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict", "patience=1h");
    struct child runner = holder("p", 1);
    assert_not_overtaken(runner, waiter("p", 1));
}

static void test_nobody_overtakes_one_who_waits_in_order(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "patience=1h");
    struct child runner = holder("p", 1);
    struct child next = child_start(NULL);
    EXPECT_STEP(next, step_open_with, SLOTBAG_IN_ORDER);
    child_begin(next, step_borrow, -1);
    EVENTUALLY(pool_number("p", "waiting") == 1);
    assert_not_overtaken(runner, next);
}

static void test_a_waiter_within_its_patience_may_be_overtaken(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "patience=1h");
    struct child runner = holder("p", 1);
    struct child next = waiter("p", 1);
    stop_process(next.pid); /* so that it cannot win the race */
    EXPECT_STEP(runner, step_return_and_borrow, 0);
    continue_process(next.pid);
    EXPECT_STEP(runner, step_return, 0);
    EXPECT_DONE(next);
}

static int step_hog(struct child_state *state, long timeout_ms)
{
    int rc = 0;
    while (rc == 0) {
        usleep(100);
        rc = step_return_and_borrow(state, timeout_ms);
    }
    return rc;
}

static void test_a_tight_loop_starves_nobody(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child hog = holder("p", 1);
    struct child other = child_start("p");
    child_begin(hog, step_hog, -1);
    for (int round = 0; round < 50; round++) {
        EXPECT_STEP(other, step_borrow, -1);
        EXPECT_STEP(other, step_return, 0);
    }
    assert_false(child_is_done(hog));
}

static size_t first_done(const struct child line[], size_t count)
{
    size_t first = 0;
    while (first < count && !child_is_done(line[first]))
        first++;
    return first;
}

static void test_a_long_line_is_served_in_order(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child last = holder("p", 1);
    struct child line[SB_FRONT_WAITERS + 8];
    for (size_t i = 0; i < SB_LENGTH(line); i++)
        line[i] = waiter("p", 1);

    for (size_t turn = 0; turn < SB_LENGTH(line); turn++) {
        EXPECT_STEP(last, step_return, 0);
        size_t served = 0;
        EVENTUALLY((served = first_done(line, SB_LENGTH(line))) < SB_LENGTH(line));
        assert_in_turn(served == turn);
        last = line[served];
        EXPECT_DONE(last);
    }
    assert_int_equal(pool_number("p", "rescues"), 0);
}

static void test_a_request_for_several_is_not_starved_by_singles(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child hogs[] = {holder("p", 1), holder("p", 1)};
    struct child greedy = waiter("p", 2);
    for (size_t i = 0; i < SB_LENGTH(hogs); i++)
        child_begin(hogs[i], step_hog, -1);
    EXPECT_DONE(greedy);
    EXPECT_HOLDS("p", greedy.pid, 2);
}

static void test_a_timeout_at_the_hand_off_passes_the_slot_on(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    struct child brief = child_start("p");
    struct child patient = child_start("p");
    for (useconds_t delay_us = 0; delay_us < 4000; delay_us += 40) {
        struct slotbag_lease lease;
        ASSERT_OK(slotbag_borrow(pool, 0, &lease));
        child_begin(brief, step_borrow, 3);
        EVENTUALLY(waiters_in(&bag) || child_is_done(brief));
        child_begin(patient, step_borrow, -1);
        usleep(delay_us);
        ASSERT_OK(slotbag_return(pool, &lease));

        int rc = child_finish(brief).rc;
        assert_true(rc == 0 || rc == -ETIMEDOUT);
        EXPECT_STEP(brief, step_return_all, 0);
        EXPECT_DONE(patient);
        EXPECT_STEP(patient, step_return, 0);
    }
    assert_whole("p", 1);
    assert_int_equal(pool_number("p", "rescues"), 0);
}

static void test_two_who_arrive_together_both_get_one_of_two(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child pair[] = {child_start("p"), child_start("p")};
    for (int round = 0; round < 200; round++) {
        for (size_t i = 0; i < SB_LENGTH(pair); i++)
            child_begin(pair[i], step_borrow, 0);
        assert_int_not_equal(EXPECT_DONE(pair[0]).index, EXPECT_DONE(pair[1]).index);
        for (size_t i = 0; i < SB_LENGTH(pair); i++)
            EXPECT_STEP(pair[i], step_return, 0);
    }
}

static void assert_no_wake_up_is_lost(const char *fairness)
{
    struct workload *workload = workload_prepare(fairness);
    workload_start_children(workload);
    workload_await(workload, 2000);
    workload_stop_children(workload);
    workload_check(workload);
    assert_true(pool_number("busy", "waits") > 0);
    assert_int_equal(pool_number("busy", "rescues"), 0);
}

static void test_no_wake_up_is_lost(void **state)
{
    (void)state;
    assert_no_wake_up_is_lost("eventual");
}

static void test_no_wake_up_is_lost_in_a_strict_pool(void **state)
{
    (void)state;
    assert_no_wake_up_is_lost("strict");
}

static int step_take_turns(struct child_state *state, long slots)
{
    int rc = 0;
    for (int turn = 0; rc == 0 && turn < 10; turn++) {
        rc = step_borrow_many(state, slots);
        sched_yield();
        rc = rc < 0 ? rc : step_return_all(state, 0);
    }
    return rc;
}

/* A clock an hour ahead of the kernel's puts off every recheck, so a lost wake-up is a hang. */
static void test_wake_ups_alone_serve_everyone(void **state)
{
    (void)state;
    CREATE("eventual", "slots=2");
    CREATE("patient", "slots=2", "patience=1h");
    CREATE("strict", "slots=2", "fair=strict");
    struct clock_steps *ahead = shared_memory(sizeof(*ahead));
    ahead->monotonic_seconds = 3600;
    pid_t daemon = daemon_pid();
    static const char *const names[] = {"eventual", "patient", "strict"};
    for (size_t pool = 0; pool < SB_LENGTH(names); pool++) {
        struct child first = holder(names[pool], 2);
        struct child line[SB_FRONT_WAITERS + 4];
        for (size_t i = 0; i < SB_LENGTH(line); i++) {
            line[i] = child_start(names[pool]);
            EXPECT_STEP(line[i], step_use_clock_steps, ahead);
            child_begin(line[i], step_take_turns, i % 8 == 7 ? 2 : 1);
        }
        struct sb_bag bag = map_segment(names[pool]);
        EVENTUALLY(waiters_in(&bag) == SB_LENGTH(line));
        stop_process(daemon); /* it scans for waiters too */

        EXPECT_STEP(first, step_return_all, 0);
        for (size_t i = 0; i < SB_LENGTH(line); i++)
            EXPECT_DONE(line[i]);
        continue_process(daemon);
    }
}

static void test_a_lost_wake_up_is_rescued_and_counted(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict"); /* or it would scan again on becoming overdue */
    holder("p", 1);
    struct child forgotten = waiter("p", 1);
    struct sb_bag bag = map_segment("p");
    stop_process(daemon_pid()); /* or its scan for waiters might come first */
    _Atomic uint64_t *word = sb_word_at(&bag, 0);
    _Atomic uint32_t *signal = &sb_cell_at(&bag, 0)->signal;
    EVENTUALLY(sb_signal_state(*signal) == SB_ARMED);
    uint32_t armed = *signal;
    EVENTUALLY(*signal != armed); /* from here on, each of its scans is a recheck */

    /* What a returner would leave if it forgot to wake anybody. */
    *word = sb_word_moved(*word, SB_FREE, 0);

    EXPECT_DONE(forgotten);
    assert_int_equal(sb_header(&bag)->counters.rescues, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_return_serves_the_waiter),
        TEST(test_a_close_serves_every_waiter_that_it_can),
        TEST(test_a_timeout_is_never_early_and_leaves_the_line),
        TEST(test_signals_neither_end_nor_lengthen_a_wait),
        TEST(test_a_signal_ends_an_interruptible_wait),
        TEST(test_a_step_of_the_wall_clock_changes_no_wait),
        TEST(test_a_waiter_past_its_patience_is_not_overtaken),
        TEST(test_nobody_overtakes_in_a_strict_pool),
        TEST(test_nobody_overtakes_one_who_waits_in_order),
        TEST(test_a_waiter_within_its_patience_may_be_overtaken),
        TEST(test_a_tight_loop_starves_nobody),
        TEST(test_a_long_line_is_served_in_order),
        TEST(test_a_request_for_several_is_not_starved_by_singles),
        TEST(test_a_timeout_at_the_hand_off_passes_the_slot_on),
        TEST(test_two_who_arrive_together_both_get_one_of_two),
        TEST(test_no_wake_up_is_lost),
        TEST(test_no_wake_up_is_lost_in_a_strict_pool),
        TEST(test_wake_ups_alone_serve_everyone),
        TEST(test_a_lost_wake_up_is_rescued_and_counted),
    };
    return RUN_ONCE(tests);
}
