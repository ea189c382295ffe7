/* `slotbag doctor`, on hosts with something wrong, and on circles that are and are not deadlocks.
 */
#include <string.h>
#include <sys/mount.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/messages.h"
#include "tests/support/rlimits.h"
#include "tests/support/seccomp.h"
#include "tests/support/threads.h"

#define NO_CIRCLE "ok    deadlock   nobody waits in a circle"

/* Whatever it finds wrong, it says what to do about. */
static char *doctor(int status)
{
    struct result result = SLOTBAG("doctor");
    if (result.status != status)
        fail_msg("exit status %d: %.900s", result.status, result.out);
    assert_true(count_of(result.out, " -> ") >=
                count_of(result.out, "\nwarn ") + (count_of(result.out, "\nFAIL ") > 0));
    return result.out;
}

static void test_a_sound_host_passes_every_check(void **state)
{
    (void)state;
    static const char *const topics[] = {"ok    kernel ", "ok    directory ", "ok    daemon ",
                                         " probes ",      " io_uring ",       " room ",
                                         " limits ",      "ok    pools ",     NO_CIRCLE};
    const char *text = doctor(0);
    for (size_t i = 0; i < SB_LENGTH(topics); i++)
        ASSERT_CONTAINS(text, topics[i]);
    ASSERT_CONTAINS(text, format("(pid %d)", daemon_pid()));
    ASSERT_CONTAINS(text, daemon_has_probes() ? "eBPF sees deaths" : "without eBPF");
}

static void confine(void)
{
    setenv("SLOTBAG_BPF", "off", true);
    allow_few_descriptors();
    refuse_io_uring();
}

static void test_it_tells_of_the_daemons_confinement_not_its_own(void **state)
{
    (void)state;
    launch_daemon(confine);
    const char *text = doctor(0);
    ASSERT_CONTAINS(text, "warn  probes     pidfd sees deaths, without eBPF: SLOTBAG_BPF=off");
    ASSERT_CONTAINS(text, "warn  io_uring   refused, so the daemon runs on epoll");
    ASSERT_CONTAINS(text, format("of its %d descriptors", FEW_DESCRIPTORS));
    ASSERT_CONTAINS(text, "LimitNOFILE=");
}

static void test_a_bad_directory_fails(void **state)
{
    (void)state;
    write_file(getenv("SLOTBAG_DIR"), "");
    ASSERT_CONTAINS(doctor(1), "FAIL  directory  cannot open the directory");
    setenv("SLOTBAG_DIR", sandbox_path("no/parent"), true);
    ASSERT_CONTAINS(doctor(1), "cannot make the directory");
}

static void test_a_small_or_full_tmpfs_is_noticed(void **state)
{
    (void)state;
    private_host();
    assert_int_equal(mount(NULL, "/dev/shm", NULL, MS_REMOUNT, "size=8m"), 0);
    ASSERT_CONTAINS(doctor(0), "warn  room       /dev/shm has 8 MiB free of 8 MiB");
    CREATE("p", "slots=7", "size=1M");
    ASSERT_CONTAINS(doctor(1), "FAIL  room ");
}

static void test_pools_in_trouble_are_named(void **state)
{
    (void)state;
    CREATE("resting", "slots=1");
    succeeded(SLOTBAG("pause", "resting"));
    ASSERT_CONTAINS(doctor(0), "`slotbag resume resting`");
    CREATE("broken", "slots=1", "min_idle=1", "create=exit 3");
    EVENTUALLY(json_object_get(pool_json("broken"), "failing"));
    ASSERT_CONTAINS(doctor(1), "FAIL  pools      'broken' cannot make slots");
}

/* Holds a slot of one pool, and has the other open. */
static struct child between(const char *held, const char *wanted)
{
    struct child child = holder(held, 1);
    EXPECT_STEP(child, step_open, wanted);
    return child;
}

static void begin_waiting(struct child child, const char *pool)
{
    long long before = pool_number(pool, "waiting");
    child_begin(child, step_borrow, -1);
    EVENTUALLY(pool_number(pool, "waiting") > before);
}

static char *link_of(struct child from, const char *pool, struct child to)
{
    return format("(pid %d) waits for '%s', held by test_doctor (pid %d)\n", from.pid, pool,
                  to.pid);
}

static void test_a_circle_of_three_is_found_and_a_chain_is_not(void **state)
{
    (void)state;
    CREATE("a", "slots=1");
    CREATE("b", "slots=1");
    CREATE("c", "slots=1");
    struct child first = between("a", "b");
    struct child second = between("b", "c");
    struct child third = between("c", "a");
    struct child bystander = waiter("a", 1);
    begin_waiting(first, "b");
    begin_waiting(second, "c");
    ASSERT_CONTAINS(doctor(0), NO_CIRCLE);

    begin_waiting(third, "a");
    const char *text = doctor(1);
    assert_int_equal(count_of(text, "FAIL  deadlock"), 1);
    ASSERT_CONTAINS(text, link_of(first, "b", second));
    ASSERT_CONTAINS(text, link_of(second, "c", third));
    ASSERT_CONTAINS(text, link_of(third, "a", first));
    ASSERT_CONTAINS(text, "4 waiters are stuck");
    assert_null(strstr(text, format("(pid %d)", bystander.pid)));

    kill_process(third.pid);
    EXPECT_DONE(second);
    ASSERT_CONTAINS(doctor(0), NO_CIRCLE);
}

static void test_a_circle_with_a_way_out_is_no_deadlock(void **state)
{
    (void)state;
    CREATE("a", "slots=2");
    CREATE("b", "slots=1");
    struct child running = holder("a", 1);
    struct child first = between("a", "b");
    struct child second = between("b", "a");
    begin_waiting(first, "b");
    begin_waiting(second, "a");
    ASSERT_CONTAINS(doctor(0), NO_CIRCLE);
    begin_waiting(running, "a");
    ASSERT_CONTAINS(doctor(1), "3 waiters are stuck");
}

static void test_a_request_for_several_can_close_a_circle(void **state)
{
    (void)state;
    CREATE("a", "slots=3");
    struct child greedy = child_start("a");
    EXPECT_STEP(greedy, step_rename, "\033[2J\n");
    EXPECT_STEP(greedy, step_borrow, 0);
    child_begin(greedy, step_borrow_many, 3);
    EVENTUALLY(pool_number("a", "waiting") == 1);
    ASSERT_CONTAINS(doctor(1), format("waits for 'a', held by \\x1b[2J\\x0a (pid %d)", greedy.pid));
}

static void test_other_threads_make_a_circle_uncertain(void **state)
{
    (void)state;
    CREATE("a", "slots=1");
    CREATE("b", "slots=1");
    CREATE("busy", "slots=1");
    struct child server = holder("busy", 1);
    EXPECT_STEP(server, step_add_threads, 1);
    begin_waiting(server, "busy");
    ASSERT_CONTAINS(doctor(0), NO_CIRCLE);

    struct child first = between("a", "b");
    struct child second = between("b", "a");
    EXPECT_STEP(first, step_add_threads, 1);
    begin_waiting(first, "b");
    begin_waiting(second, "a");
    ASSERT_CONTAINS(doctor(0),
                    "warn  deadlock   these wait in a circle, unless their other threads");
}

static void start_nested_job(const char *outer, const char *inner, const char *gate)
{
    START(built("bin/slotbag"), "run", outer, "--", "sh", "-c",
          "until [ -e \"$2\" ]; do sleep 0.01; done; \"$0\" run \"$1\" -- true; true",
          built("bin/slotbag"), inner, gate);
    EVENTUALLY(pool_number(outer, "held") == 1);
}

static void test_nested_jobs_in_a_circle_are_found(void **state)
{
    (void)state;
    CREATE("a", "slots=1");
    CREATE("b", "slots=1");
    const char *gate = sandbox_path("gate");
    start_nested_job("a", "b", gate);
    start_nested_job("b", "a", gate);
    write_file(gate, "");
    EVENTUALLY(pool_number("a", "waiting") + pool_number("b", "waiting") == 2);
    assert_int_equal(count_of(doctor(1), ", a job that includes pid "), 2);
}

static void test_a_pipeline_whose_stages_all_wait_is_named(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=2");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 1));
    ASSERT_OK(send_number(pool, FIRST, 2));
    struct child stage = receives(FIRST, 1, 0);
    waiter("p", 1);
    assert_null(strstr(doctor(0), "has stopped"));

    child_begin(stage, step_borrow, -1);

    EVENTUALLY(strstr(doctor(0), "Queued: 1. Dead letters: 0. Held by processes that wait: 1."));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_sound_host_passes_every_check),
        TEST(test_it_tells_of_the_daemons_confinement_not_its_own),
        TEST(test_a_bad_directory_fails),
        TEST(test_a_small_or_full_tmpfs_is_noticed),
        TEST(test_pools_in_trouble_are_named),
        TEST(test_a_circle_of_three_is_found_and_a_chain_is_not),
        TEST(test_a_circle_with_a_way_out_is_no_deadlock),
        TEST(test_a_request_for_several_can_close_a_circle),
        TEST(test_other_threads_make_a_circle_uncertain),
        TEST(test_nested_jobs_in_a_circle_are_found),
        TEST(test_a_pipeline_whose_stages_all_wait_is_named),
    };
    return RUN_ONCE(tests);
}
