/* The exit probe: early when that is safe, never when in doubt, and not needed when it fails. */
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <string.h>
#include <sys/syscall.h>

#include "tests/support/expect.h"
#include "tests/support/threads.h"

#define MORE_THAN_THE_RING_HOLDS 3000
#define TRIES                                                                                      \
    4 /* whatever touches a process's memory as it dies, as ps does, makes the probe unsure        \
       */

static json_t *daemon_json(void)
{
    return json_object_get(status_json(), "daemon");
}

static void require_early_hook(void)
{
    require_probes();
    if (strstr(text_field(daemon_json(), "hook"), "late"))
        lacking("a hook that runs before a process's memory is freed");
}

static void test_status_names_the_hook(void **state)
{
    (void)state;
    require_probes();
    const char *hook = text_field(daemon_json(), "hook");
    assert_true(strstr(hook, "sched_process_exit") || strstr(hook, "taskstats_exit"));
    ASSERT_CONTAINS(succeeded(SLOTBAG("status")).out, format("seen by eBPF: %s", hook));
}

static void test_status_says_why_there_are_no_probes(void **state)
{
    (void)state;
    if (!daemon_has_probes())
        assert_string_not_equal(text_field(daemon_json(), "reason"), "");
    succeeded(SLOTBAG("shutdown"));
    setenv("SLOTBAG_BPF", "off", true);
    assert_true(json_is_false(json_object_get(daemon_json(), "bpf")));
    ASSERT_CONTAINS(text_field(daemon_json(), "reason"), "SLOTBAG_BPF=off");
    ASSERT_CONTAINS(succeeded(SLOTBAG("status")).out, "pidfd, without eBPF: SLOTBAG_BPF=off");
}

/* While a member's lock cannot come free, only the probe can say that its buffer is safe. */
static bool is_reclaimed_early(struct child victim, void (*end)(pid_t))
{
    long long before = pool_number("p", "reclaimed");
    int locks = prolong_member_locks("p");
    end(victim.pid);
    struct child next = child_start("p"); /* before it admits anyone, the daemon reads its events */
    bool early = pool_number("p", "reclaimed") > before;
    if (early)
        EXPECT_STEP(next, step_borrow, 0);

    release_member_locks(locks);
    if (!early)
        EXPECT_STEP(next, step_borrow, -1);
    EVENTUALLY(pool_number("p", "members") == 1);
    EXPECT_HOLDS("p", next.pid, 1);
    assert_int_equal(pool_number("p", "reclaimed"), before + 1);
    EXPECT_STEP(next, step_close, 0);
    return early;
}

static void assert_reclaimed_early(void (*end)(pid_t))
{
    require_early_hook();
    CREATE("p", "slots=1", "size=4K");
    bool early = false;
    for (int tries = 0; !early && tries < TRIES; tries++)
        early = is_reclaimed_early(holder("p", 1), end);
    assert_true(early);
    ASSERT_CONTAINS(daemon_log(), "reclaimed, seen by eBPF");
}

static void test_a_buffer_comes_back_before_the_full_exit(void **state)
{
    (void)state;
    assert_reclaimed_early(kill_process);
}

static void kill_while_the_daemon_is_stopped(pid_t victim)
{
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    kill_process(victim);
    continue_process(daemon);
}

static void test_the_probe_counts_when_the_pidfd_has_fired_too(void **state)
{
    (void)state;
    assert_reclaimed_early(kill_while_the_daemon_is_stopped);
}

static void kill_under_a_new_daemon(pid_t victim)
{
    kill_process(daemon_pid());
    daemon_pid();
    kill_process(victim);
}

static void test_a_new_daemon_probes_the_old_ones_members(void **state)
{
    (void)state;
    assert_reclaimed_early(kill_under_a_new_daemon);
}

static int step_use_io_uring(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    long ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0});
    return (int)(ring < 0 ? ring : syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0));
}

static int step_use_aio(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return (int)syscall(SYS_io_setup, 1, &(aio_context_t){0});
}

static void test_asynchronous_io_does_not_delay_a_buffer(void **state)
{
    (void)state;
    require_early_hook();
    CREATE("p", "slots=1", "size=4K");
    bool early = false;
    for (int tries = 0; !early && tries < TRIES; tries++) {
        struct child victim = holder("p", 1);
        if (child_do(victim, step_use_io_uring, 0).rc < 0 ||
            child_do(victim, step_use_aio, 0).rc < 0)
            lacking("io_uring and AIO");
        early = is_reclaimed_early(victim, kill_process);
    }
    assert_true(early);
}

static void test_a_buffer_that_shares_its_page_waits_for_the_lock(void **state)
{
    (void)state;
    require_early_hook();
    CREATE("p", "slots=1", "size=512");
    assert_false(is_reclaimed_early(holder("p", 1), kill_process));
}

static int announce_and_idle(void *pid)
{
    *(_Atomic pid_t *)pid = (pid_t)syscall(SYS_getpid);
    thread_idles(NULL);
    return 0;
}

/* As vfork(), with a child that never gets as far as exec. */
static int step_vfork_and_hang(struct child_state *state, long pid)
{
    (void)state;
    static alignas(16) char stack[65536];
    return clone(announce_and_idle, stack + sizeof(stack), CLONE_VM | CLONE_VFORK | SIGCHLD,
                 (void *)pid);
}

static void test_a_vfork_child_could_still_write_to_a_buffer(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    daemon_pid();
    _Atomic pid_t *child = shared_memory(sizeof(*child));
    struct child parent = holder("p", 1);
    struct child quiet = holder("p", 1);
    child_begin(parent, step_vfork_and_hang, (long)child);
    EVENTUALLY(*child);

    kill_process(parent.pid);
    kill_process(quiet.pid);
    EXPECT_LOG("(pid %d) was killed", quiet.pid);

    EXPECT_HOLDS("p", parent.pid, 1);
    kill_process(*child);
    assert_whole("p", 2);
}

static void *ends(void *unused)
{
    return unused;
}

static int step_end_threads(struct child_state *state, long count)
{
    (void)state;
    while (count--)
        thread_result(thread_running(ends, NULL));
    return 0;
}

static void overfill_the_ring(struct child child)
{
    for (int done = 0; done < MORE_THAN_THE_RING_HOLDS; done += 100)
        EXPECT_STEP(child, step_end_threads, 100);
}

static void test_a_death_whose_event_was_dropped_is_reclaimed_once(void **state)
{
    (void)state;
    require_probes();
    CREATE("p", "slots=1", "size=4K");
    struct child victim = holder("p", 1);
    struct child next = waiter("p", 1);
    pid_t daemon = daemon_pid();

    stop_process(daemon);
    overfill_the_ring(victim);
    kill_process(victim.pid);
    continue_process(daemon);

    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
    EXPECT_LOG("(pid %d) was killed", victim.pid);
    assert_null(strstr(daemon_log(), "reclaimed, seen by eBPF"));
    assert_true(number_field(daemon_json(), "dropped_events") > 0);
    assert_int_equal(pool_number("p", "reclaimed"), 1);
    expect_whole_after(next, "p", 1);
}

static void test_the_probe_reports_only_members(void **state)
{
    (void)state;
    require_probes();
    CREATE("p", "slots=1");
    struct child former = child_start("p");
    EXPECT_STEP(former, step_close, 0);
    EVENTUALLY(pool_number("p", "members") == 0);
    open_pool("p");
    struct child members_child = child_start(NULL);
    pid_t daemon = daemon_pid();

    stop_process(daemon);
    overfill_the_ring(former);
    overfill_the_ring(members_child);
    continue_process(daemon);

    assert_int_equal(number_field(daemon_json(), "dropped_events"), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_status_names_the_hook),
        TEST(test_status_says_why_there_are_no_probes),
        TEST(test_a_buffer_comes_back_before_the_full_exit),
        TEST(test_the_probe_counts_when_the_pidfd_has_fired_too),
        TEST(test_a_new_daemon_probes_the_old_ones_members),
        TEST(test_asynchronous_io_does_not_delay_a_buffer),
        TEST(test_a_buffer_that_shares_its_page_waits_for_the_lock),
        TEST(test_a_vfork_child_could_still_write_to_a_buffer),
        TEST(test_a_death_whose_event_was_dropped_is_reclaimed_once),
        TEST(test_the_probe_reports_only_members),
    };
    return RUN_ONCE(tests);
}
