/*
 * Turns. But for the tests under load, the workers are those of harness.h, whose clock moves only
 * when the test says so. The daemon is stopped meanwhile, since its sweep ends a watch.
 */
#include "shm/cell.h"
#include "tests/support/expect.h"
#include "tests/support/harness_clock.h"
#include "tests/support/turns.h"

#define THOUGHT_NS (200 * SB_US)

static struct worker *holding; /* or the one that has just returned the slot */
static struct worker *waiting;
static struct worker *behind;

static void open_with(uint32_t slots, const char *setting)
{
    harness_reset();
    harness_open((const char *const[]){format("slots=%u", slots), setting, NULL},
                 (struct expected_pool){.slots = slots});
    holding = harness_holder(0);
    waiting = harness_holder(0);
    behind = harness_holder(0);
}

static void expect_no_rescues(const struct sb_bag *bag)
{
    assert_int_equal(atomic_load(&sb_header(bag)->counters.rescues), 0);
}

static void close_and_check(void)
{
    harness_continue_daemon();
    harness_close();
    expect_no_rescues(&harness.bag);
}

/* Changes whenever a waiter is woken, or scans. */
static uint64_t sum_of_signals(void)
{
    uint64_t sum = 0;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&harness.bag); cell++)
        sum += atomic_load(&sb_cell_at(&harness.bag, cell)->signal);
    return sum;
}

static bool returns_quietly(int64_t hold_ns)
{
    harness_pass_time(hold_ns);
    uint64_t signals = sum_of_signals();
    harness_run(holding, tracked_return, 0);
    return sum_of_signals() == signals;
}

static void expect_one_served(void)
{
    EVENTUALLY((harness_await_idle(), !waiting->busy || !behind->busy));
}

/* Three pass the slot round, until a return wakes neither of the two that wait. */
static bool begin_taking_turns(int64_t thought_ns)
{
    harness_stop_daemon();
    harness_run(holding, tracked_borrow, 0);
    harness_run(waiting, tracked_borrow, -1);
    for (int round = 0; round < TURN_EARNING_ROUNDS; round++) {
        harness_run(behind, tracked_borrow, -1);
        if (returns_quietly(TURN_HOLD_NS))
            return true;
        expect_one_served();
        harness_pass_time(thought_ns);
        struct worker *served = waiting->busy ? behind : waiting;
        waiting = waiting->busy ? waiting : behind;
        behind = holding;
        holding = served;
    }
    return false;
}

static void expect_served(struct worker *worker)
{
    EVENTUALLY((harness_await_idle(), !worker->busy));
}

static void test_the_returns_of_a_turn_wake_nobody(void **state)
{
    (void)state;
    open_with(1, NULL);
    assert_true(begin_taking_turns(0));
    for (int request = 0; request < 10; request++) {
        harness_run(holding, tracked_borrow, 0);
        assert_true(returns_quietly(TURN_HOLD_NS));
    }
    assert_true(waiting->busy && behind->busy);
    close_and_check();
}

static void test_a_turn_ends_though_its_holder_keeps_coming_back(void **state)
{
    (void)state;
    open_with(1, NULL);
    assert_true(begin_taking_turns(0));
    int64_t passed_ns = 0;
    do {
        assert_true((passed_ns += HARNESS_TURN_NS / 16) <= HARNESS_TURN_NS);
        harness_run(holding, tracked_borrow, 0);
    } while (returns_quietly(HARNESS_TURN_NS / 16));
    expect_one_served();
    close_and_check();
}

/* Its patience is so long that only its watch can end its sleep. */
static void test_a_waiter_gets_the_slot_of_one_who_does_not_come_back(void **state)
{
    (void)state;
    open_with(1, "patience=10s");
    assert_true(begin_taking_turns(0));
    stop_process(holding->child.pid);
    harness_pass_time(HARNESS_TURN_NS);
    expect_one_served();
    continue_process(holding->child.pid);
    close_and_check();
}

static void test_one_who_stays_away_loses_its_turns(void **state)
{
    (void)state;
    open_with(1, NULL);
    assert_true(begin_taking_turns(0));
    int absences = 0;
    do {
        assert_true(++absences < 5);
        harness_pass_time(THOUGHT_NS);
        harness_run(holding, tracked_borrow, 0);
    } while (returns_quietly(TURN_HOLD_NS));
    expect_one_served();
    close_and_check();
}

static void test_a_stopped_watcher_is_relied_on_only_until_a_recheck(void **state)
{
    (void)state;
    open_with(1, "patience=10s");
    assert_true(begin_taking_turns(0));
    harness_run(holding, tracked_borrow, 0);
    assert_true(sb_cells_are_watched(&harness.bag));
    struct sb_cell_owner who;
    sb_cell_read_owner(&harness.bag, (uint32_t)(sb_header(&harness.bag)->watcher >> 32), &who);
    struct worker *watcher = (pid_t)who.tid == waiting->child.pid ? waiting : behind;
    stop_process(watcher->child.pid);
    watcher->stopped = true;

    harness_recheck();

    harness_run(holding, tracked_return, 0);
    harness_pass_time(HARNESS_TURN_NS); /* the other may be watching by now */
    expect_one_served();
    continue_process(watcher->child.pid);
    watcher->stopped = false;
    harness_await_idle();
    close_and_check();
}

static void test_a_strict_pool_has_no_turns(void **state)
{
    (void)state;
    open_with(1, "fair=strict");
    assert_false(begin_taking_turns(0));
    close_and_check();
}

static void test_those_who_think_between_borrows_get_no_turns(void **state)
{
    (void)state;
    open_with(1, NULL);
    assert_false(begin_taking_turns(THOUGHT_NS));
    close_and_check();
}

static int step_reopen_in_order(struct child_state *state, long unused)
{
    step_close(state, unused);
    struct slotbag_opts opts = {.size = sizeof(opts), .flags = SLOTBAG_IN_ORDER};
    return slotbag_open(harness.pool, &opts, &state->pool);
}

static struct worker *in_order(struct worker *worker)
{
    EXPECT_STEP(worker->child, step_reopen_in_order, 0);
    return worker;
}

static void test_those_who_wait_in_order_get_no_turns(void **state)
{
    (void)state;
    open_with(1, NULL);
    in_order(holding);
    in_order(waiting);
    in_order(behind);
    assert_false(begin_taking_turns(0));
    close_and_check();
}

/* One takes every slot, in a turn. The caller is then to put somebody first in line. */
static void hold_all_in_a_turn(void)
{
    earn_turns_quickly(holding);
    earn_turns_quickly(waiting);
    harness_run(waiting, tracked_borrow_all, 0);
    for (uint32_t i = 0; i < harness.expected.slots; i++) {
        harness_run(holding, tracked_borrow, -1);
        harness_run(waiting, tracked_return, 0);
        harness_pass_time(holding->busy ? HARNESS_TURN_NS : 0);
        expect_served(holding);
    }
}

static bool is_first_in_line_passed_over(void)
{
    harness_run(waiting, tracked_borrow, -1);
    assert_true(sb_cells_are_watched(&harness.bag));
    return returns_quietly(TURN_HOLD_NS);
}

static bool is_passed_over(struct worker *first, long need)
{
    harness_stop_daemon();
    hold_all_in_a_turn();
    harness_run(first, tracked_borrow_many, need);
    bool passed_over = is_first_in_line_passed_over();
    close_and_check();
    return passed_over;
}

static void test_a_turn_passes_over_only_an_ordinary_waiter(void **state)
{
    (void)state;
    open_with(2, NULL);
    assert_true(is_passed_over(behind, 1));
    succeeded(SLOTBAG("destroy", harness.pool, "--force"));
    open_with(2, NULL);
    assert_false(is_passed_over(in_order(behind), 1));
    succeeded(SLOTBAG("destroy", harness.pool, "--force"));
    open_with(2, NULL);
    assert_false(is_passed_over(behind, 2));
}

static void test_a_turn_does_not_pass_over_a_job(void **state)
{
    (void)state;
    open_with(1, NULL);
    harness_stop_daemon();
    hold_all_in_a_turn();
    harness_continue_daemon();
    struct program job = START(built("bin/slotbag"), "run", harness.pool, "--", "sleep", "600");
    EVENTUALLY(waiters_in(&harness.bag) == 1);
    harness_run(waiting, tracked_borrow, -1);
    harness_pass_time(TURN_HOLD_NS);

    harness_run(holding, tracked_return, 0);

    assert_int_equal(harness_count_words(SB_FREE), 0);
    assert_false(has_exited(job.pid));
}

#define LOAD_WORKERS 6
#define LOAD_SLOTS 2

static struct load {
    struct sb_bag bag;
    _Atomic bool over;
    _Atomic uint64_t quiet_returns;
    _Atomic uint64_t requests[LOAD_WORKERS];
    struct child workers[LOAD_WORKERS];
} * load;

static int step_request_back_to_back(struct child_state *state, long worker)
{
    int rc = 0;
    while (rc == 0 && !load->over && (rc = step_borrow(state, -1)) == 0) {
        uint32_t index = state->leases[0].index;
        usleep(1); /* as for a server's reply */
        rc = step_return(state, 0);
        /* Any other return clears WANTED. */
        uint64_t word = atomic_load(sb_word_at(&load->bag, index));
        load->quiet_returns += sb_word_state(word) == SB_FREE && word & SB_WANTED;
        load->requests[worker]++;
    }
    return rc;
}

static void await_turns(void)
{
    uint64_t before = load->quiet_returns;
    EVENTUALLY(load->quiet_returns > before + 50);
}

static void test_under_load_everyone_is_served_and_no_wake_up_is_lost(void **state)
{
    (void)state;
    CREATE("p", format("slots=%d", LOAD_SLOTS));
    load = shared_memory(sizeof(*load));
    load->bag = map_segment("p");
    struct slotbag *pool = open_pool("p");
    for (long i = 0; i < LOAD_WORKERS; i++)
        child_begin(load->workers[i] = child_start("p"), step_request_back_to_back, i);

    for (int round = 0; round < 10; round++) {
        await_turns();
        for (size_t i = 0; i < LOAD_WORKERS; i++) {
            uint64_t before = load->requests[i];
            EVENTUALLY(load->requests[i] > before + 20);
        }
        struct slotbag_lease leases[LOAD_SLOTS];
        ASSERT_OK(slotbag_borrow_many(pool, LOAD_SLOTS, DEADLINE_MS, leases));
        for (size_t i = 0; i < LOAD_SLOTS; i++)
            ASSERT_OK(slotbag_return(pool, &leases[i]));
        await_turns();
        succeeded(SLOTBAG("run", "p", "--", "true"));
    }

    load->over = true;
    for (size_t i = 0; i < LOAD_WORKERS; i++)
        EXPECT_DONE(load->workers[i]);
    expect_no_rescues(&load->bag);
    assert_whole("p", LOAD_SLOTS);
}

static struct slotbag_request *own_request; /* of a worker */

static int step_request(struct child_state *state, long unused)
{
    (void)unused;
    return slotbag_request_borrow(state->pool, 1, &own_request);
}

static int step_finish_request(struct child_state *state, long unused)
{
    (void)unused;
    return slotbag_request_finish(own_request, state->leases);
}

static int step_await_request(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return becomes_readable(slotbag_request_fd(own_request)) ? 0 : -ETIMEDOUT;
}

static int step_close_request(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    slotbag_request_close(own_request);
    return 0;
}

static void hold_patient_pool_in_a_turn(void)
{
    open_with(1, "patience=10s");
    harness_stop_daemon();
    hold_all_in_a_turn();
}

static void return_while_sleeper_watches(void)
{
    assert_int_equal(child_do(waiting->child, step_finish_request, 0).rc, -EAGAIN);
    assert_true(returns_quietly(TURN_HOLD_NS));
    harness_pass_time(HARNESS_TURN_NS);
}

static void expect_loop_told_and_no_watcher(void)
{
    EXPECT_STEP(waiting->child, step_await_request, 0);
    assert_false(sb_cells_are_watched(&harness.bag));
}

static void close_request_and_check(void)
{
    EXPECT_STEP(waiting->child, step_close_request, 0);
    close_and_check();
}

/* The workers' clock is not the kernel's, and comes to no recheck here. */
static void test_a_request_watches_until_its_loop_is_told(void **state)
{
    (void)state;
    hold_patient_pool_in_a_turn();
    EXPECT_STEP(waiting->child, step_request, 0);
    return_while_sleeper_watches();
    expect_loop_told_and_no_watcher();
    close_request_and_check();
}

static void test_no_return_relies_on_a_request_that_is_with_its_loop(void **state)
{
    (void)state;
    hold_patient_pool_in_a_turn();
    harness_run(behind, tracked_borrow, -1);
    EXPECT_STEP(waiting->child, step_request, 0);

    assert_false(returns_quietly(TURN_HOLD_NS));

    expect_served(behind);
    close_request_and_check();
}

/* A watch is its last if no slot has changed since the scan before. */
static void stop_watching_behind_an_older_waiter(bool is_last_watch)
{
    hold_patient_pool_in_a_turn();
    harness_run(behind, tracked_borrow, -1);
    EXPECT_STEP(waiting->child, step_request, 0);
    if (!is_last_watch) {
        stop_process(behind->child.pid);
        behind->stopped = true;
        harness_run(holding, tracked_return, 0);
        harness_run(holding, tracked_borrow, 0);
        continue_process(behind->child.pid);
        behind->stopped = false;
        harness_await_idle();
    }
    return_while_sleeper_watches();
    expect_served(behind);
    expect_loop_told_and_no_watcher();
    close_request_and_check();
}

static void test_a_request_that_stops_watching_wakes_an_older_waiter(void **state)
{
    (void)state;
    stop_watching_behind_an_older_waiter(false);
    succeeded(SLOTBAG("destroy", harness.pool, "--force"));
    stop_watching_behind_an_older_waiter(true);
}

#define LOOP_TASKS 8

struct loop_task {
    struct slotbag_request *request; /* or NULL */
    struct slotbag_lease lease;
    int rounds_left;
    bool holds;
};

/* As a coroutine would: it returns its slot, and comes straight back. True for a quiet return. */
static bool run_task(struct slotbag *pool, const struct sb_bag *bag, struct loop_task *task)
{
    bool was_quiet = false;
    if (task->holds) {
        ASSERT_OK(slotbag_return(pool, &task->lease));
        uint64_t word = atomic_load(sb_word_at(bag, task->lease.index));
        was_quiet = sb_word_state(word) == SB_FREE && word & SB_WANTED;
        task->holds = false;
        task->rounds_left--;
    }
    if (task->rounds_left && !task->request &&
        !(task->holds = slotbag_borrow(pool, 0, &task->lease) == 0))
        ASSERT_OK(slotbag_request_borrow(pool, 1, &task->request));
    if (task->request && (task->holds = slotbag_request_finish(task->request, &task->lease) == 0)) {
        slotbag_request_close(task->request);
        task->request = NULL;
    }
    return was_quiet;
}

static void test_an_event_loops_tasks_take_turns_and_lose_no_wake_up(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct sb_bag bag = map_segment("p");
    struct slotbag *pool = open_pool("p");
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    for (int quiet_returns = 0; quiet_returns < 500;) {
        struct loop_task tasks[LOOP_TASKS] = {0};
        for (int i = 0; i < LOOP_TASKS; i++)
            tasks[i].rounds_left = 40;
        for (bool any_is_left = true; any_is_left; usleep(1)) {
            assert_true(sb_now_ns() < give_up_ns);
            any_is_left = false;
            for (int i = 0; i < LOOP_TASKS; i++) {
                quiet_returns += run_task(pool, &bag, &tasks[i]);
                any_is_left |= tasks[i].rounds_left;
            }
        }
    }
    continue_process(daemon);
    expect_no_rescues(&bag);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_returns_of_a_turn_wake_nobody),
        TEST(test_a_turn_ends_though_its_holder_keeps_coming_back),
        TEST(test_a_waiter_gets_the_slot_of_one_who_does_not_come_back),
        TEST(test_one_who_stays_away_loses_its_turns),
        TEST(test_a_stopped_watcher_is_relied_on_only_until_a_recheck),
        TEST(test_a_strict_pool_has_no_turns),
        TEST(test_those_who_think_between_borrows_get_no_turns),
        TEST(test_those_who_wait_in_order_get_no_turns),
        TEST(test_a_turn_passes_over_only_an_ordinary_waiter),
        TEST(test_a_turn_does_not_pass_over_a_job),
        TEST(test_a_request_watches_until_its_loop_is_told),
        TEST(test_no_return_relies_on_a_request_that_is_with_its_loop),
        TEST(test_a_request_that_stops_watching_wakes_an_older_waiter),
        TEST(test_an_event_loops_tasks_take_turns_and_lose_no_wake_up),
        TEST(test_under_load_everyone_is_served_and_no_wake_up_is_lost),
    };
    return RUN_ONCE(tests);
}
