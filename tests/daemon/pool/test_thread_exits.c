/* Threads that end without running destructors: what the daemon reclaims, and what it leaves. */
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "tests/support/caller.h"
#include "tests/support/expect.h"
#include "tests/support/threads.h"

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
    signal(SIGUSR1, vanish); // NOLINT(bugprone-signal-handler,cert-sig30-c)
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
    let_daemon_sweep();
    long long held = pool_number("p", "held");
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
