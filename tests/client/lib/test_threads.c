/* Threads that share a pool, keep a slot of their own, are cancelled, or vanish. */
#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "tests/support/expect.h"
#include "tests/support/threads.h"
#include "tests/support/workload.h"

/* One thread's task and what came of it. Only the main thread may assert. */
struct caller {
    struct slotbag *pool;
    struct workload *workload;
    pthread_barrier_t *together;
    struct slotbag_lease lease;
    _Atomic bool holding;
    int rc;
    pthread_t thread;
    pid_t tid;
};

static void caller_start(struct caller *caller, void *(*body)(void *))
{
    caller->thread = thread_running(body, caller);
}

static int caller_finish(struct caller *caller)
{
    thread_result(caller->thread);
    return caller->rc;
}

static int caller_run(struct caller *caller, void *(*body)(void *))
{
    caller_start(caller, body);
    return caller_finish(caller);
}

static void cancel(struct caller *caller)
{
    assert_int_equal(pthread_cancel(caller->thread), 0);
    assert_ptr_equal(thread_result(caller->thread), PTHREAD_CANCELED);
}

static void await_start(struct caller *caller)
{
    if (caller->together)
        pthread_barrier_wait(caller->together);
}

static void *runs_workload(void *argument)
{
    struct caller *caller = argument;
    caller->rc = workload_run(caller->workload, caller->pool);
    return NULL;
}

static void *borrows(void *argument)
{
    struct caller *caller = argument;
    await_start(caller);
    caller->rc = slotbag_borrow(caller->pool, -1, &caller->lease);
    return NULL;
}

static void *returns(void *argument)
{
    struct caller *caller = argument;
    await_start(caller);
    caller->rc = slotbag_return(caller->pool, &caller->lease);
    return NULL;
}

static void *takes_local(void *argument)
{
    struct caller *caller = argument;
    const struct slotbag_lease *local = NULL;
    caller->rc = slotbag_local(caller->pool, -1, &local);
    if (caller->rc == 0)
        caller->lease = *local;
    caller->tid = gettid();
    caller->holding = true;
    return NULL;
}

static void *takes_local_and_exits(void *caller)
{
    pthread_exit(takes_local(caller));
}

/* ThreadSanitizer sees no more locks in a thread that is cancelled inside pause() or the like. */
static _Noreturn void *takes_local_and_idles(void *caller)
{
    takes_local(caller);
    for (;;) {
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = SB_MS}, NULL);
        pthread_testcancel();
    }
}

static void start_local_holder(struct caller *caller)
{
    caller_start(caller, takes_local_and_idles);
    EVENTUALLY(caller->holding);
    assert_int_equal(caller->rc, 0);
}

static void test_threads_share_one_handle(void **state)
{
    (void)state;
    struct workload *workload = workload_prepare("eventual");
    struct slotbag *pool = open_pool("busy");
    struct caller workers[WORKLOAD_WORKERS];
    for (size_t i = 0; i < SB_LENGTH(workers); i++) {
        workers[i] = (struct caller){.pool = pool, .workload = workload};
        caller_start(&workers[i], runs_workload);
    }
    workload_await(workload, 1000);
    workload->over = true;
    for (size_t i = 0; i < SB_LENGTH(workers); i++)
        assert_int_equal(caller_finish(&workers[i]), 0);
    workload_check(workload);
    assert_int_equal(pool_number("busy", "rescues"), 0);
}

static void test_a_lease_outlives_its_thread_and_any_may_return_it(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64");
    daemon_pid();
    struct caller caller = {.pool = open_pool("p")};
    assert_int_equal(caller_run(&caller, borrows), 0);
    EXPECT_HOLDS("p", getpid(), 1);
    assert_int_equal(caller_run(&caller, returns), 0);
    assert_whole("p", 1);
}

static void test_one_of_two_racing_returns_wins(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = open_pool("p");
    pthread_barrier_t together;
    pthread_barrier_init(&together, NULL, 2);
    for (int round = 0; round < 100; round++) {
        struct caller other = {.pool = pool, .together = &together};
        ASSERT_OK(slotbag_borrow(pool, 0, &other.lease));
        struct caller own = {.pool = pool, .together = &together, .lease = other.lease};
        caller_start(&other, returns);
        returns(&own);
        assert_int_equal(caller_finish(&other) + own.rc, -ESTALE);
    }
    assert_whole("p", 1);
}

static void test_each_thread_has_its_own_last_error(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct caller caller = {.pool = open_pool("p")};
    EXPECT_ERROR(slotbag_borrow(caller.pool, -7, &caller.lease), -EINVAL, "-7");
    assert_int_equal(caller_run(&caller, returns), -ESTALE);
    ASSERT_CONTAINS(slotbag_errmsg(), "-7");
}

static void *creates_and_opens(void *argument)
{
    struct caller *caller = argument;
    await_start(caller);
    caller->rc = slotbag_create("p", (const char *const[]){"slots=8", NULL});
    if (caller->rc == 0)
        caller->rc = slotbag_open("p", NULL, &caller->pool);
    if (caller->rc == 0)
        caller->rc = slotbag_borrow(caller->pool, 0, &caller->lease);
    return NULL;
}

static void race(struct caller callers[], unsigned count, void *(*body)(void *),
                 struct slotbag *pool)
{
    pthread_barrier_t together;
    pthread_barrier_init(&together, NULL, count);
    for (unsigned i = 0; i < count; i++) {
        callers[i] = (struct caller){.pool = pool, .together = &together};
        caller_start(&callers[i], body);
    }
    for (unsigned i = 0; i < count; i++) {
        assert_int_equal(caller_finish(&callers[i]), 0);
        callers[i].together = NULL;
    }
}

static void test_threads_may_race_to_create_and_open(void **state)
{
    (void)state;
    struct caller callers[8];
    race(callers, SB_LENGTH(callers), creates_and_opens, NULL);
    EXPECT_HOLDS("p", getpid(), 8);
    for (size_t i = 0; i < SB_LENGTH(callers); i++)
        slotbag_close(callers[i].pool);
    assert_whole("p", 8);
}

static int step_race_to_borrow(struct child_state *state, long unused)
{
    (void)unused;
    struct caller callers[8];
    race(callers, SB_LENGTH(callers), borrows, state->pool);
    return 0;
}

static void test_a_childs_threads_join_once(void **state)
{
    (void)state;
    CREATE("p", "slots=8", "size=64");
    struct slotbag *pool = open_pool("p");
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    EXPECT_STEP(child, step_race_to_borrow, 0);
    EXPECT_HOLDS("p", child.pid, 8);
    assert_int_equal(pool_number("p", "members"), 2);
}

static void *opens_again_and_again(void *argument)
{
    struct caller *caller = argument;
    for (int i = 0; caller->rc == 0 && i < 8; i++)
        creates_and_opens(caller);
    caller->holding = true;
    return NULL;
}

static int step_fork_while_opening(struct child_state *state, long most)
{
    (void)state;
    struct caller opener = {0};
    caller_start(&opener, opens_again_and_again);
    for (long children = 0; !opener.holding && children < most; children++)
        if (fork() == 0)
            thread_idles(NULL);
    return caller_finish(&opener);
}

static void test_a_fork_during_an_open_inherits_no_membership(void **state)
{
    (void)state;
    CREATE("p", "slots=8");
    for (int round = 0; round < 3; round++) {
        struct child parent = child_start(NULL);
        EXPECT_STEP(parent, step_fork_while_opening, 30);
        kill_process(parent.pid);
        assert_whole("p", 8);
    }
}

static void test_each_thread_keeps_its_own_local_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    CREATE("q", "values=other");
    struct slotbag *pool = open_pool("p");
    struct caller other = {.pool = pool};
    start_local_holder(&other);

    const struct slotbag_lease *first = NULL;
    const struct slotbag_lease *elsewhere = NULL;
    const struct slotbag_lease *again = NULL;
    ASSERT_OK(slotbag_local(pool, 0, &first));
    ASSERT_OK(slotbag_local(open_pool("q"), 0, &elsewhere));
    ASSERT_OK(slotbag_local(pool, 0, &again));

    assert_ptr_equal(again, first);
    assert_ptr_not_equal(first->data, other.lease.data);
    assert_string_equal(elsewhere->value, "other");
    assert_int_equal(pool_number("p", "borrows"), 2);
    cancel(&other);
}

static void test_a_local_slot_goes_back_however_its_thread_ends(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = open_pool("p");
    assert_int_equal(caller_run(&(struct caller){.pool = pool}, takes_local), 0);
    assert_whole("p", 1);
    assert_int_equal(caller_run(&(struct caller){.pool = pool}, takes_local_and_exits), 0);
    assert_whole("p", 1);
    struct caller cancelled = {.pool = pool};
    start_local_holder(&cancelled);
    cancel(&cancelled);
    assert_whole("p", 1);
    assert_int_equal(pool_number("p", "reclaimed"), 0);
}

static void test_a_local_slot_is_asked_for_again_until_it_is_held(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child other = holder("p", 1);
    struct slotbag *pool = open_pool("p");
    const struct slotbag_lease *local = NULL;
    assert_int_equal(slotbag_local(pool, 0, &local), -EAGAIN);
    assert_null(local);
    EXPECT_STEP(other, step_return, 0);
    ASSERT_OK(slotbag_local(pool, 0, &local));

    struct slotbag_lease copy = *local;
    ASSERT_OK(slotbag_return(pool, &copy));
    EXPECT_STEP(other, step_borrow, 0);
    assert_int_equal(slotbag_local(pool, 0, &local), -EAGAIN);
}

static void test_a_thread_may_outlive_the_pool_of_its_local_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct caller caller = {0};
    ASSERT_OK(slotbag_open("p", NULL, &caller.pool));
    start_local_holder(&caller);
    slotbag_close(caller.pool);

    const struct slotbag_lease *own = NULL;
    ASSERT_OK(slotbag_local(open_pool("p"), DEADLINE_MS, &own));
    cancel(&caller);
    EXPECT_HOLDS("p", getpid(), 1);
}

static void test_a_cancelled_waiter_leaves_the_line(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child first = holder("p", 1);
    struct child next = child_start("p");
    struct sb_bag bag = map_segment("p");
    struct caller caller = {.pool = open_pool("p")};
    caller_start(&caller, borrows);
    EVENTUALLY(waiters_in(&bag) == 1);
    child_begin(next, step_borrow, -1);
    EVENTUALLY(waiters_in(&bag) == 2);

    cancel(&caller);

    assert_int_equal(waiters_in(&bag), 1);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(next);
    expect_whole_after(next, "p", 1);
}

static void test_a_cancellation_at_the_hand_off_loses_no_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct slotbag *pool = open_pool("p");
    struct sb_bag bag = map_segment("p");
    for (int round = 0; round < 100; round++) {
        struct slotbag_lease lease;
        ASSERT_OK(slotbag_borrow(pool, 0, &lease));
        struct caller caller = {.pool = pool, .rc = -ECANCELED};
        caller_start(&caller, borrows);
        EVENTUALLY(waiters_in(&bag));
        if (round % 2)
            pthread_cancel(caller.thread);
        ASSERT_OK(slotbag_return(pool, &lease));
        pthread_cancel(caller.thread);
        if (caller_finish(&caller) != -ECANCELED)
            ASSERT_OK(slotbag_return(pool, &caller.lease));
        assert_int_equal(waiters_in(&bag), 0);
    }
    assert_whole("p", 1);
}

static void *takes_both_kinds_and_vanishes(void *caller)
{
    borrows(caller);
    takes_local(caller);
    vanish(0);
    return NULL;
}

/* A child's threads outlive its steps. */
static struct caller lasting;

static int step_start_thread(struct child_state *state, long body)
{
    signal(SIGUSR1, vanish);
    lasting.pool = state->pool;
    caller_start(&lasting, (void *(*)(void *))body);
    return 0;
}

/* Gives its number, once it holds its slot. */
static int step_find_thread(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    EVENTUALLY(lasting.holding);
    return lasting.tid;
}

static int step_make_thread_vanish(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return -pthread_kill(lasting.thread, SIGUSR1);
}

static void test_a_vanished_thread_loses_its_local_slot_only(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    daemon_pid();
    struct child process = child_start("p");
    EXPECT_STEP(process, step_start_thread, takes_both_kinds_and_vanishes);

    EXPECT_LOG("(pid %d) died holding 1 slot", process.pid);

    EXPECT_HOLDS("p", process.pid, 1);
    assert_int_equal(EXPECT_STEP(process, step_borrow, 0).flags, SLOTBAG_OWNER_DIED);
}

static void *takes_local_and_vanishes(void *caller)
{
    takes_local(caller);
    vanish(0);
    return NULL;
}

static int step_lose_a_thread_and_spin(struct child_state *state, long unused)
{
    (void)unused;
    step_start_thread(state, (long)takes_local_and_vanishes);
    for (int64_t until_ns = sb_now_ns() + DEADLINE_MS * SB_MS * 2; sb_now_ns() < until_ns;) {
    }
    return 0;
}

static void test_a_vanished_threads_token_comes_back_from_a_process_that_never_sleeps(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    daemon_pid();
    struct child process = child_start("p");
    child_begin(process, step_lose_a_thread_and_spin, 0);
    EXPECT_LOG("(pid %d) died holding 1 slot", process.pid);
    assert_false(has_exited(process.pid));
    assert_whole("p", 1);
}

static pid_t find_third_thread(pid_t first, pid_t second)
{
    char *names = names_in(format("/proc/%d/task", first));
    pid_t tid = 0;
    do
        tid = (pid_t)strtol(names, &names, 10);
    while (tid == first || tid == second);
    return tid;
}

/* An exec waits, still in the old address space, until a tracer has reaped the thread it traces. */
static void test_a_slow_exec_keeps_the_tokens_of_the_threads_that_it_ends(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    daemon_pid();
    struct child process = child_start("p");
    EXPECT_STEP(process, step_start_thread, takes_local_and_idles);
    pid_t holding = EXPECT_STEP(process, step_find_thread, 0).rc;
    EXPECT_STEP(process, step_add_threads, 1);
    pid_t traced = find_third_thread(process.pid, holding);
    if (ptrace(PTRACE_SEIZE, traced, 0, 0) < 0)
        lacking("ptrace");

    child_begin(process, step_exec_sleep, 0);
    EVENTUALLY(tgkill(process.pid, holding, 0) < 0);
    long long held = 0;
    for (int sweeps = 0; sweeps < 3; sweeps++)
        held = pool_number("p", "held");
    assert_int_equal(waitpid(traced, NULL, __WALL), traced);

    assert_int_equal(held, 1);
    EVENTUALLY(!strcmp(read_file(format("/proc/%d/comm", process.pid)), "sleep\n"));
    EXPECT_HOLDS("p", process.pid, 1);
}

#define OUTLIVE_FIRST_THREAD "--outlive-first-thread"

static int step_take_local_and_exec_this(struct child_state *state, long unused)
{
    (void)unused;
    takes_local(&(struct caller){.pool = state->pool});
    return execl("/proc/self/exe", "test_threads", OUTLIVE_FIRST_THREAD, NULL);
}

static void test_a_thread_of_the_next_program_does_not_end_the_last_ones_lease(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    daemon_pid();
    struct child process = child_start("p");
    child_begin(process, step_take_local_and_exec_this, 0);
    AWAIT_TEXT(format("/proc/%d/stat", process.pid), ") Z ");
    EXPECT_HOLDS("p", process.pid, 1);
}

static void test_a_vanished_waiter_leaves_the_line(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    daemon_pid();
    struct sb_bag bag = map_segment("p");
    struct child process = holder("p", 1);
    EXPECT_STEP(process, step_start_thread, borrows);
    EVENTUALLY(waiters_in(&bag) == 1);
    struct child next = waiter("p", 1);

    EXPECT_STEP(process, step_make_thread_vanish, 0);

    EVENTUALLY(waiters_in(&bag) == 1);
    EXPECT_LOG("(pid %d) died while waiting", process.pid);
    EXPECT_STEP(process, step_return, 0);
    EXPECT_DONE(next);
}

static int step_take_local_and_vanish(struct child_state *state, long unused)
{
    takes_local(&(struct caller){.pool = state->pool});
    vanish((int)unused);
    return 0;
}

static void test_the_first_threads_exit_does_not_end_the_member(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    daemon_pid();
    struct child process = holder("p", 1);
    EXPECT_STEP(process, step_add_threads, 1);

    child_begin(process, step_take_local_and_vanish, 0);

    EXPECT_LOG("thread %d of", process.pid);
    EXPECT_HOLDS("p", process.pid, 1);
    kill_process(daemon_pid());
    EXPECT_HOLDS("p", process.pid, 1);
    kill_process(process.pid);
    assert_whole("p", 2);
}

static void test_64_threads_that_exit_together_are_one_death(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64");
    daemon_pid();
    for (int killed = 0; killed < 2; killed++) {
        struct child victim = holder("p", 1);
        EXPECT_STEP(victim, step_add_threads, 63);
        struct child next = waiter("p", 1);
        if (killed)
            kill_process(victim.pid);
        else
            child_begin(victim, step_exit, 0);

        EXPECT_DONE(next);
        await_exit(victim.pid);
        EVENTUALLY(pool_number("p", "members") == 1);
        assert_int_equal(pool_number("p", "reclaimed"), killed + 1);
        assert_int_equal(count_of(daemon_log(), format("(pid %d)", victim.pid)), 1);
        EXPECT_STEP(next, step_return, 0);
        EXPECT_STEP(next, step_close, 0);
    }
}

int main(int argc, char **argv)
{
    if (argc == 2 && !strcmp(argv[1], OUTLIVE_FIRST_THREAD)) {
        thread_running(thread_idles, NULL);
        vanish(0);
    }
    const struct CMUnitTest tests[] = {
        TEST(test_threads_share_one_handle),
        TEST(test_a_lease_outlives_its_thread_and_any_may_return_it),
        TEST(test_one_of_two_racing_returns_wins),
        TEST(test_each_thread_has_its_own_last_error),
        TEST(test_threads_may_race_to_create_and_open),
        TEST(test_a_childs_threads_join_once),
        TEST(test_a_fork_during_an_open_inherits_no_membership),
        TEST(test_each_thread_keeps_its_own_local_slot),
        TEST(test_a_local_slot_goes_back_however_its_thread_ends),
        TEST(test_a_local_slot_is_asked_for_again_until_it_is_held),
        TEST(test_a_thread_may_outlive_the_pool_of_its_local_slot),
        TEST(test_a_cancelled_waiter_leaves_the_line),
        TEST(test_a_cancellation_at_the_hand_off_loses_no_slot),
        TEST(test_a_vanished_thread_loses_its_local_slot_only),
        TEST(test_a_vanished_threads_token_comes_back_from_a_process_that_never_sleeps),
        TEST(test_a_slow_exec_keeps_the_tokens_of_the_threads_that_it_ends),
        TEST(test_a_thread_of_the_next_program_does_not_end_the_last_ones_lease),
        TEST(test_a_vanished_waiter_leaves_the_line),
        TEST(test_the_first_threads_exit_does_not_end_the_member),
        TEST(test_64_threads_that_exit_together_are_one_death),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
