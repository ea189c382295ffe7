/* `rescues` counts each wake-up that is lost, whatever makes up for it, and none that is late. */
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>

#include "client/lib/handle.h"
#include "shm/loop.h"
#include "shm/rescue.h"
#include "tests/support/expect.h"
#include "tests/support/idle.h"
#include "tests/support/messages.h"
#include "tests/support/seccomp.h"
#include "tests/support/stepper.h"
#include "tests/support/system_call.h"

#define TIMEOUT_MS 20
#define TICK_NS (5 * SB_US) /* so that a spin on the clock ends */
#define CROWD 12
#define ROUNDS 400

static char name[16];
static const struct sb_bag *bag;
static _Atomic int64_t *held_ns;
static bool has_held_clock;
static _Atomic int64_t *rounds_done;
static struct slotbag_request *request;

/* A waiter's clock is a day ahead of the kernel's, so its timers fire only when the test says. */
__attribute__((visibility("default"))) int clock_gettime(clockid_t clock, struct timespec *now)
{
    static _Atomic int64_t ticks_ns;
    if (!has_held_clock)
        return (int)make_system_call((struct system_call){SYS_clock_gettime, {clock, (long)now}});
    *now = sb_timespec(*held_ns + atomic_fetch_add(&ticks_ns, TICK_NS));
    return 0;
}

/* The thread that sleeps for requests asks the kernel, in case the program's clock is a fake. */
__attribute__((visibility("default"), no_sanitize_address)) long syscall(long number, ...)
{
    va_list arguments;
    va_start(arguments, number);
    struct system_call call = system_call_of(number, arguments);
    va_end(arguments);
    return number == SYS_clock_gettime && has_held_clock
               ? clock_gettime((clockid_t)call.given[0], (struct timespec *)call.given[1])
               : make_system_call(call);
}

static int step_open_with_held_clock(struct child_state *state, long flags)
{
    struct slotbag_opts opts = {.size = sizeof(opts), .flags = (uint64_t)flags};
    int rc = slotbag_open(name, &opts, &state->pool);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = empty_handler}, NULL);
    has_held_clock = true;
    return rc;
}

static int finish_when_readable(struct slotbag_request *pending, struct slotbag_lease leases[])
{
    int rc = -EAGAIN;
    while (rc == -EAGAIN) {
        poll(&(struct pollfd){slotbag_request_fd(pending), POLLIN, 0}, 1, -1);
        rc = slotbag_request_finish(pending, leases);
    }
    slotbag_request_close(pending);
    return rc;
}

static int step_request(struct child_state *state, long slots)
{
    return slotbag_request_borrow(state->pool, (size_t)slots, &request);
}

static int step_cancel(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    slotbag_request_close(request);
    return 0;
}

static int step_poll(struct child_state *state, long timeout_ms)
{
    (void)timeout_ms;
    int rc = step_request(state, 1);
    return rc < 0 ? rc : finish_when_readable(request, state->leases);
}

static int step_gather(struct child_state *state, long timeout_ms)
{
    return slotbag_borrow_many(state->pool, 2, (int)timeout_ms, state->leases);
}

static int step_collect(struct child_state *state, long timeout_ms)
{
    return slotbag_recv(state->pool, FIRST, (int)timeout_ms, state->leases);
}

static const struct kind {
    child_step *wait;
    child_step *wake;
} kinds[] = {
    {step_borrow, step_return},
    {step_gather, step_return_all},
    {step_collect, step_send},
    {step_poll, step_return},
};

/* Gives the holder of both its slots. */
static struct child new_pool(const char *fairness)
{
    static unsigned made;
    snprintf(name, sizeof(name), "p%u", made++);
    CREATE(name, "slots=2", "size=64", QUEUES, fairness);
    bag = &sb_handle_of(open_pool(name))->bag;
    held_ns = shared_memory(sizeof(*held_ns));
    *held_ns = sb_now_ns() + 86400 * SB_SECOND;
    return holder(name, 2);
}

static struct child with_held_clock(uint64_t flags)
{
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_open_with_held_clock, flags);
    return child;
}

static void fall_asleep(struct child child, child_step *wait, long timeout_ms)
{
    uint32_t before = waiters_in(bag);
    child_begin(child, wait, timeout_ms);
    EVENTUALLY(waiters_in(bag) > before);
    await_idle(&child.pid, 1, true);
    for (char *threads = names_in(format("/proc/%d/task", child.pid)); *threads; threads++)
        await_idle(&(pid_t){(pid_t)strtol(threads, &threads, 10)}, 1, true);
}

static uint64_t rescues(void)
{
    return sb_header(bag)->counters.rescues;
}

/* The waker finds the line empty. */
static void lose_signal(struct child waker, child_step *wake)
{
    uint64_t line = atomic_exchange(&sb_header(bag)->wait_list[0], 0);
    EXPECT_STEP(waker, wake, FIRST);
    sb_header(bag)->wait_list[0] = line;
}

static int step_refuse_futex(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return refuse_system_call(SYS_futex, EPERM) ? 0 : -errno;
}

static void lose_call(struct child waker, child_step *wake)
{
    EXPECT_STEP(waker, step_refuse_futex, 0);
    EXPECT_STEP(waker, wake, FIRST);
}

/* To a waiter, a wake-up that has not changed its signal is the end of a bounded sleep. */
static void fire_timer(uint32_t cell, int64_t after_ns)
{
    *held_ns += after_ns;
    struct sb_cell *sleeper = sb_cell_at(bag, cell);
    assert_int_equal(sleeper->loop ? sb_loop_wake(bag, sleeper->loop)
                                   : syscall(SYS_futex, &sleeper->signal, FUTEX_WAKE, 1, 0, 0, 0),
                     1);
}

enum recovery {
    BY_PATIENCE,
    BY_DEADLINE,
    BY_RECHECK,
    BY_SIGNAL,
    BY_SWEEP,
    BY_REFUSED_BORROWER,
    BY_LEAVING_WAITER,
};

static void assert_counted(struct kind kind, void (*lose)(struct child, child_step *),
                           enum recovery recovery)
{
    struct child waker = new_pool(recovery == BY_PATIENCE ? "fair=eventual" : "fair=strict");
    struct child forgotten = with_held_clock(0);
    struct child other =
        recovery == BY_LEAVING_WAITER ? with_held_clock(SLOTBAG_INTERRUPTIBLE) : child_start(name);
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    fall_asleep(forgotten, kind.wait, recovery == BY_DEADLINE ? TIMEOUT_MS : -1);
    if (recovery == BY_LEAVING_WAITER)
        fall_asleep(other, kind.wait == step_poll ? step_borrow : kind.wait, -1);

    lose(waker, kind.wake);
    assert_int_equal(rescues(), 0);

    static const int64_t timers_ns[] = {
        [BY_PATIENCE] = SB_MS, [BY_DEADLINE] = TIMEOUT_MS * SB_MS, [BY_RECHECK] = SB_RECHECK_NS};
    if (recovery <= BY_RECHECK)
        fire_timer(0, timers_ns[recovery]);
    else if (recovery == BY_SWEEP)
        continue_process(daemon);
    else if (recovery == BY_REFUSED_BORROWER)
        EVENTUALLY(child_do(other, step_gather, 0).rc == -EAGAIN && rescues());
    else
        kill(recovery == BY_SIGNAL ? forgotten.pid : other.pid, SIGUSR1);
    if (recovery != BY_REFUSED_BORROWER)
        EXPECT_DONE(forgotten);
    continue_process(daemon);
    assert_int_equal(pool_number(name, "rescues"), 1);
}

static void assert_each_counted(enum recovery recovery)
{
    for (const struct kind *kind = kinds; kind < kinds + SB_LENGTH(kinds); kind++) {
        if ((recovery == BY_SIGNAL || recovery == BY_DEADLINE) && kind->wait == step_poll)
            continue; /* the thread that sleeps takes no signals, and a request has no deadline */
        assert_counted(*kind, lose_signal, recovery);
        if (recovery != BY_LEAVING_WAITER) /* which passes over a cell that is WOKEN */
            assert_counted(*kind, lose_call, recovery);
    }
}

static void test_a_loss_in_the_first_millisecond_is_counted(void **state)
{
    (void)state;
    assert_each_counted(BY_PATIENCE);
}

static void test_a_loss_that_a_deadline_ends_is_counted(void **state)
{
    (void)state;
    assert_each_counted(BY_DEADLINE);
}

static void test_a_loss_that_a_recheck_ends_is_counted(void **state)
{
    (void)state;
    assert_each_counted(BY_RECHECK);
}

static void test_a_loss_that_a_signal_ends_is_counted(void **state)
{
    (void)state;
    assert_each_counted(BY_SIGNAL);
}

static void test_a_loss_that_the_sweep_ends_is_counted(void **state)
{
    (void)state;
    assert_each_counted(BY_SWEEP);
}

static void test_a_loss_that_a_refused_borrower_ends_is_counted(void **state)
{
    (void)state;
    assert_each_counted(BY_REFUSED_BORROWER);
}

static void test_a_loss_that_a_leaving_waiter_ends_is_counted(void **state)
{
    (void)state;
    assert_each_counted(BY_LEAVING_WAITER);
}

static void test_a_loss_that_a_long_sleeper_ends_is_counted(void **state)
{
    (void)state;
    struct child waker = new_pool("fair=strict");
    struct child line[SB_FRONT_WAITERS + 1];
    for (size_t i = 0; i < SB_LENGTH(line); i++)
        fall_asleep(line[i] = with_held_clock(0), step_borrow, -1);
    stop_process(daemon_pid());
    fire_timer(SB_FRONT_WAITERS, SB_RECHECK_NS); /* a newcomer does not sleep long */
    EVENTUALLY(sb_signal_state(sb_cell_at(bag, SB_FRONT_WAITERS)->signal) == SB_SLEEPING_LONG);
    await_idle(&line[SB_FRONT_WAITERS].pid, 1, true);
    lose_signal(waker, step_return);
    fire_timer(SB_FRONT_WAITERS, (int64_t)SB_FRONT_WAITERS * SB_RECHECK_NS);
    EXPECT_DONE(line[0]);
    assert_int_equal(rescues(), 1);
}

static void test_the_scan_after_a_death_is_no_rescue(void **state)
{
    (void)state;
    struct child waker = new_pool("patience=1h");
    struct child victim = with_held_clock(0);
    struct child next = with_held_clock(0);
    fall_asleep(victim, step_borrow, -1);
    fall_asleep(next, step_borrow, -1);
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    stop_process(victim.pid);
    EXPECT_STEP(waker, step_return, 0);
    kill_process(victim.pid);
    continue_process(daemon);
    EXPECT_DONE(next);
    assert_int_equal(pool_number(name, "rescues"), 0);
}

static void test_a_request_that_is_finished_late_is_no_rescue(void **state)
{
    (void)state;
    struct child waker = new_pool("patience=1h");
    struct slotbag *pool = open_pool(name);
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_request_borrow(pool, 1, &request));
    assert_int_equal(slotbag_request_finish(request, &lease), -EAGAIN);
    EXPECT_STEP(waker, step_return, 0);
    struct pollfd ready = {slotbag_request_fd(request), POLLIN, 0};
    assert_int_equal(poll(&ready, 1, DEADLINE_MS), 1);

    /* Its event loop is busy with something else. */
    int64_t busy_until_ns = sb_now_ns() + SB_RECHECK_NS;
    EVENTUALLY(sb_now_ns() > busy_until_ns);

    ASSERT_OK(finish_when_readable(request, &lease));
    assert_int_equal(pool_number(name, "rescues"), 0);
}

static bool stay_asleep(void)
{
    return false;
}

static void do_nothing(void)
{
}

static struct stepper begin_stepping(struct child child, child_step *step)
{
    struct stepper stepper;
    stepper_attach(&stepper, child.pid, (struct stepper_hooks){stay_asleep, do_nothing});
    child_begin(child, step, FIRST);
    assert_true(stepper_run_to(&stepper, (uintptr_t)step));
    return stepper;
}

/* As if it were preempted at each instruction for long enough that every timer fired. */
static void assert_late_at_every_step(struct child slow, child_step *step, struct child sleeper)
{
    /* Its sweep is a second waker, which makes a count that stands until the first has ended. */
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    struct stepper stepper = begin_stepping(slow, step);
    uintptr_t end = stepper_return_address(&stepper);
    while (stepper.pc != end) {
        sb_count_missing_signal(bag, SB_NONE, SB_NONE);
        sb_count_missing_signal(bag, FIRST, SB_NONE);
        sb_count_missing_futex_wake(bag, 0);
        sb_count_missing_futex_wake(bag, 1);
        assert_int_equal(rescues(), 0);
        assert_true(stepper_step(&stepper));
    }
    stepper_detach(&stepper);
    continue_process(daemon);
    EXPECT_DONE(slow);
    EXPECT_DONE(sleeper);
    assert_int_equal(pool_number(name, "rescues"), 0);
}

static void test_a_waker_that_is_preempted_at_any_step_is_only_late(void **state)
{
    (void)state;
    require_stepper();
    for (size_t i = 0; i < 2 * SB_LENGTH(kinds); i++) {
        struct child waker = new_pool(i % 2 ? "fair=strict" : "patience=1h");
        struct child sleeper = with_held_clock(0);
        fall_asleep(sleeper, kinds[i / 2].wait, -1);
        assert_late_at_every_step(waker, kinds[i / 2].wake, sleeper);
    }
}

static void test_a_waiter_that_is_preempted_as_it_leaves_is_only_late(void **state)
{
    (void)state;
    require_stepper();
    struct child waker = new_pool("patience=1h");
    struct child leaver = with_held_clock(0);
    struct child sleeper = with_held_clock(0);
    EXPECT_STEP(leaver, step_request, 1);
    fall_asleep(sleeper, step_borrow, -1);
    EXPECT_STEP(waker, step_return, 0);
    assert_late_at_every_step(leaver, step_cancel, sleeper);
}

static void step_to_atomic(struct stepper *stepper)
{
    do
        assert_true(stepper_step(stepper));
    while (stepper_next_instruction(stepper) != INSTRUCTION_ATOMIC);
}

static void test_a_late_waker_that_had_seen_nobody_takes_the_count_back(void **state)
{
    (void)state;
    require_stepper();
    struct child waker = new_pool("patience=1h");
    struct child sleeper = with_held_clock(0);
    assert_int_equal(child_do(sleeper, step_borrow, 0).rc, -EAGAIN); /* makes the return slow */
    struct stepper stepper = begin_stepping(waker, step_return);
    step_to_atomic(&stepper); /* the fast path's, which fails */
    step_to_atomic(&stepper);
    fall_asleep(sleeper, step_borrow, -1);
    assert_true(stepper_step(&stepper));
    EXPECT_DONE(sleeper); /* by the sweep */
    assert_int_equal(rescues(), 1);

    stepper_detach(&stepper);
    EXPECT_DONE(waker);
    assert_int_equal(rescues(), 0);
}

/* Borrows and sends, or receives and returns, by requests of which a few are slow or cancelled. */
static int step_churn(struct child_state *state, long number)
{
    unsigned seed = (unsigned)number;
    bool receives = number % 3 == 0;
    bool sends = number % 3 == 1;
    for (int round = 0; round < ROUNDS;) {
        size_t count = !receives && !sends && round % 8 == 0 ? 2 : 1;
        int rc = receives ? slotbag_request_recv(state->pool, FIRST, &request)
                          : slotbag_request_borrow(state->pool, count, &request);
        if (rc < 0)
            return rc;
        if (rand_r(&seed) % ROUNDS == 0)
            usleep(SB_RECHECK_NS / SB_US);
        if (rand_r(&seed) % 16 == 0) {
            step_cancel(state, 0);
            continue;
        }
        rc = finish_when_readable(request, state->leases);
        state->held = count;
        sched_yield();
        if (rc < 0 || (rc = (sends ? step_send : step_return_all)(state, FIRST)) < 0)
            return rc;
        round++;
        ++*rounds_done;
    }
    return 0;
}

static void test_pollable_requests_under_load_need_no_rescue(void **state)
{
    (void)state;
    static const char *const settings[] = {"fair=eventual", "fair=strict"};
    for (size_t which = 0; which < SB_LENGTH(settings); which++) {
        EXPECT_STEP(new_pool(settings[which]), step_return_all, 0);
        rounds_done = shared_memory(sizeof(*rounds_done));
        struct child crowd[CROWD];
        for (size_t i = 0; i < CROWD; i++)
            child_begin(crowd[i] = child_start(name), step_churn, (long)i);
        /* The deadline is for each step of progress, since the machine may be slow. */
        for (int64_t seen = 0; (seen = *rounds_done) < (int64_t)CROWD * ROUNDS;)
            EVENTUALLY(*rounds_done > seen);
        for (size_t i = 0; i < CROWD; i++)
            EXPECT_DONE(crowd[i]);
        assert_int_equal(pool_number(name, "rescues"), 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_loss_in_the_first_millisecond_is_counted),
        TEST(test_a_loss_that_a_deadline_ends_is_counted),
        TEST(test_a_loss_that_a_recheck_ends_is_counted),
        TEST(test_a_loss_that_a_signal_ends_is_counted),
        TEST(test_a_loss_that_the_sweep_ends_is_counted),
        TEST(test_a_loss_that_a_refused_borrower_ends_is_counted),
        TEST(test_a_loss_that_a_leaving_waiter_ends_is_counted),
        TEST(test_a_loss_that_a_long_sleeper_ends_is_counted),
        TEST(test_the_scan_after_a_death_is_no_rescue),
        TEST(test_a_request_that_is_finished_late_is_no_rescue),
        TEST(test_a_waker_that_is_preempted_at_any_step_is_only_late),
        TEST(test_a_waiter_that_is_preempted_as_it_leaves_is_only_late),
        TEST(test_a_late_waker_that_had_seen_nobody_takes_the_count_back),
        TEST(test_pollable_requests_under_load_need_no_rescue),
    };
    return RUN_ONCE(tests);
}
