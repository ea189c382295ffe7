/* Members and daemons in containers, which share the directory and nothing else. */
#include <linux/sched.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "tests/support/container.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/seccomp.h"

#define EVERY_NAMESPACE (CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWTIME)

static void require_namespaces(int kinds)
{
    kill_process(child_in(kinds).pid);
}

/* The directory under another name, and nothing else: no /proc, /tmp, /dev/shm or slotbagd. */
static int step_keep_only_the_directory(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    const char *root = sandbox_path("root");
    mkdir(root, 0755);
    assert_int_equal(mount("tmpfs", root, "tmpfs", 0, NULL), 0);
    assert_int_equal(chdir(root), 0);
    assert_int_equal(mkdir("shared", 0755), 0);
    assert_int_equal(mount(getenv("SLOTBAG_DIR"), "shared", NULL, MS_BIND, NULL), 0);
    assert_int_equal(chroot("."), 0);
    return setenv("SLOTBAG_DIR", "/shared", true);
}

static struct child member_in(int kinds, const char *pool)
{
    struct child child = child_in(kinds);
    if (kinds & CLONE_NEWNS)
        EXPECT_STEP(child, step_keep_only_the_directory, 0);
    EXPECT_STEP(child, step_open, pool);
    return child;
}

static struct child holder_in(int kinds, const char *pool)
{
    struct child child = member_in(kinds, pool);
    EXPECT_STEP(child, step_borrow, 0);
    return child;
}

static struct child waiter_in(int kinds, const char *pool)
{
    struct sb_bag bag = map_segment(pool);
    uint32_t before = waiters_in(&bag);
    struct child child = member_in(kinds, pool);
    child_begin(child, step_borrow, -1);
    EVENTUALLY(waiters_in(&bag) > before);
    return child;
}

static void assert_inherits(struct child next)
{
    struct step_result served = EXPECT_DONE(next);
    assert_int_equal(served.flags, SLOTBAG_OWNER_DIED);
}

static void assert_still_held(const char *pool, long long held)
{
    let_daemon_sweep();
    assert_int_equal(pool_number(pool, "held"), held);
}

static void test_killed_holder_in_any_namespace_frees_its_slot(void **state)
{
    (void)state;
    static const int kinds[] = {CLONE_NEWPID, CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWTIME,
                                EVERY_NAMESPACE};
    CREATE("p", "values=gpu0");
    daemon_pid();
    for (size_t i = 0; i < SB_LENGTH(kinds); i++) {
        struct child victim = holder_in(kinds[i], "p");
        struct child next = waiter_in(kinds[i], "p");
        assert_still_held("p", 1);

        kill_process(victim.pid);

        assert_inherits(next);
        EXPECT_STEP(next, step_return, 0);
    }
    assert_whole("p", 1);
}

static void test_containers_share_a_buffer(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    struct child writer = holder_in(EVERY_NAMESPACE, "p");
    struct child reader = waiter_in(EVERY_NAMESPACE, "p");

    EXPECT_STEP(writer, step_fill, 7);
    EXPECT_STEP(writer, step_return, 0);

    EXPECT_DONE(reader);
    EXPECT_STEP(reader, step_is_filled, 7);
}

static void test_members_that_are_both_pid_1_are_told_apart(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    struct child victim = holder_in(EVERY_NAMESPACE, "p");
    struct child survivor = holder_in(EVERY_NAMESPACE, "p");

    kill_process(victim.pid);

    EVENTUALLY(pool_number("p", "reclaimed") == 1);
    EXPECT_HOLDS("p", survivor.pid, 1);
    EXPECT_STEP(survivor, step_return, 0);
    assert_whole("p", 2);
}

static int step_take_local(struct child_state *state, long unused)
{
    (void)unused;
    const struct slotbag_lease *lease = NULL;
    return slotbag_local(state->pool, 0, &lease);
}

/* Its thread's number means another thread, or none, where the daemon is. */
static void test_thread_in_a_container_is_not_taken_for_dead(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child owner = member_in(EVERY_NAMESPACE, "p");
    EXPECT_STEP(owner, step_take_local, 0);
    struct child next = waiter_in(EVERY_NAMESPACE, "p");
    stop_process(next.pid);

    assert_still_held("p", 1);
    assert_int_equal(pool_number("p", "waiting"), 1);

    continue_process(next.pid);
    kill_process(owner.pid);
    assert_inherits(next);
}

static void test_waiters_with_different_clocks_are_served_in_order(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child line[] = {holder("p", 1), {0}, {0}, {0}};
    line[1] = waiter_in(CLONE_NEWTIME, "p");
    line[2] = waiter("p", 1);
    line[3] = waiter_in(CLONE_NEWTIME, "p");

    for (size_t i = 1; i < SB_LENGTH(line); i++) {
        EXPECT_STEP(line[i - 1], step_return, 0);
        EXPECT_DONE(line[i]);
    }
}

static void test_timeout_is_the_same_under_a_shifted_clock(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    holder("p", 1);
    struct child shifted = member_in(CLONE_NEWTIME, "p");

    int64_t began_ns = sb_now_ns();
    assert_int_equal(child_do(shifted, step_borrow, 150).rc, -ETIMEDOUT);
    assert_true(sb_now_ns() - began_ns >= 150 * SB_MS);
}

static int daemon_kinds;

static void contain_daemon(void)
{
    assert_true(enter_namespaces(daemon_kinds) > 0);
}

static pid_t daemon_in(int kinds)
{
    if (!kinds)
        return launch_daemon(NULL);
    require_namespaces(kinds);
    daemon_kinds = kinds;
    return launch_daemon(contain_daemon);
}

/* Stopped, since a waiter starts a daemon of its own as soon as there is none. */
static void replace_daemon(pid_t old, int kinds, struct child waiting, struct child victim)
{
    stop_process(waiting.pid);
    kill_process(old);
    kill_process(victim.pid);
    daemon_in(kinds);
    continue_process(waiting.pid);
}

static void check_restart(int old_kinds, int new_kinds, int member_kinds)
{
    pid_t old = daemon_in(old_kinds);
    CREATE("p", "values=a,b");
    struct child survivor = holder_in(member_kinds, "p");
    struct child victim = holder_in(member_kinds, "p");
    struct child next = waiter_in(member_kinds, "p");

    replace_daemon(old, new_kinds, next, victim);

    assert_inherits(next);
    assert_still_held("p", 2);
    assert_int_equal(pool_number("p", "reclaimed"), 1);
    struct child last = waiter("p", 1);
    kill_process(survivor.pid);
    assert_inherits(last);
}

static void test_new_daemon_adopts_members_in_containers(void **state)
{
    (void)state;
    check_restart(0, 0, EVERY_NAMESPACE);
}

static void test_new_daemon_in_a_container_adopts_members_it_cannot_see(void **state)
{
    (void)state;
    check_restart(0, CLONE_NEWPID | CLONE_NEWNS, 0);
}

static void test_new_daemon_adopts_members_that_the_old_could_not_see(void **state)
{
    (void)state;
    check_restart(CLONE_NEWPID | CLONE_NEWNS, 0, 0);
}

/* A time namespace shifts the start times in /proc, by which a PID is recognised. */
static void test_new_daemon_with_another_clock_adopts_members(void **state)
{
    (void)state;
    check_restart(0, CLONE_NEWTIME, 0);
}

static void test_daemon_reclaims_from_members_it_cannot_see(void **state)
{
    (void)state;
    daemon_in(EVERY_NAMESPACE);
    CREATE("tokens", "values=gpu0");
    CREATE("buffers", "slots=1", "size=4K");
    CREATE("kept", "slots=1");
    struct child sleeper = holder("kept", 1);
    stop_process(sleeper.pid);

    assert_reclaims("tokens");
    assert_reclaims("buffers");

    assert_still_held("kept", 1);
    continue_process(sleeper.pid);
    EXPECT_STEP(sleeper, step_return, 0);
}

/* Carries on in a child that has this PID. */
static int step_take_pid(struct child_state *state, long wanted)
{
    (void)state;
    pid_t pid = (pid_t)wanted;
    struct clone_args arguments = {
        .exit_signal = SIGCHLD, .set_tid = (uintptr_t)&pid, .set_tid_size = 1};
    long child = syscall(SYS_clone3, &arguments, sizeof(arguments));
    if (child > 0)
        _exit(0);
    return child < 0 ? -errno : getpid();
}

/* Kills the victim, and gives a new child with its PID; or one with a negative errno for a PID. */
static struct child reuse_pid_of(struct child victim)
{
    /* Start times count in ticks. Left to itself, the kernel never reuses a PID within one. */
    int64_t next_tick_ns = sb_now_ns() + 2 * SB_SECOND / sysconf(_SC_CLK_TCK);
    EVENTUALLY(sb_now_ns() > next_tick_ns);
    struct child newcomer = child_start(NULL);
    kill_process(victim.pid);
    await_exit(victim.pid);
    newcomer.pid = child_do(newcomer, step_take_pid, victim.pid).rc;
    return newcomer;
}

/* The whole test is one step of a private PID namespace's first process. */
static int step_reuse_pid(struct child_state *state, long daemon_is_killed)
{
    (void)state;
    pid_t daemon = launch_daemon(NULL);
    CREATE("p", "values=gpu0");
    struct child victim = holder("p", 1);
    (daemon_is_killed ? kill_process : stop_process)(daemon);
    struct child newcomer = reuse_pid_of(victim);
    if (newcomer.pid < 0)
        return newcomer.pid;
    assert_int_equal(newcomer.pid, victim.pid);

    child_begin(newcomer, step_open, (long)"p");
    if (!daemon_is_killed)
        continue_process(daemon);
    EXPECT_DONE(newcomer);

    child_begin(newcomer, step_borrow, -1);
    assert_inherits(newcomer);
    assert_still_held("p", 1);
    struct child next = waiter("p", 1);
    kill_process(newcomer.pid);
    assert_inherits(next);
    return 0;
}

static void check_pid_reuse(bool daemon_is_killed)
{
    struct child init = child_in(CLONE_NEWPID | CLONE_NEWNS);
    struct step_result report = child_do(init, step_reuse_pid, daemon_is_killed);
    if (report.rc == -ENOSYS || report.rc == -EPERM)
        lacking("clone3 with set_tid");
    EXPECT_SUCCESS(report);
}

static void test_pid_reused_while_the_daemon_is_down_fools_nobody(void **state)
{
    (void)state;
    check_pid_reuse(true);
}

static void test_pid_reused_while_the_daemon_is_stopped_fools_nobody(void **state)
{
    (void)state;
    check_pid_reuse(false);
}

static const struct refusal {
    uint32_t call;
    uint32_t error;
} * refusal;

static void filter_daemon(void)
{
    assert_true(refuse_system_call(refusal->call, refusal->error));
}

static void test_daemon_runs_where_io_uring_is_refused(void **state)
{
    (void)state;
    static const struct refusal refusals[] = {
        {SYS_io_uring_setup, EPERM}, {SYS_io_uring_setup, ENOSYS}, {SYS_io_uring_enter, EPERM}};
    for (refusal = refusals; refusal < refusals + SB_LENGTH(refusals); refusal++) {
        pid_t daemon = launch_daemon(filter_daemon);
        CREATE("p", "slots=1");

        json_t *loop = json_object_get(json_object_get(status_json(), "daemon"), "loop");
        assert_string_equal(json_string_value(loop), "epoll");
        assert_reclaims("p");

        succeeded(SLOTBAG("shutdown"));
        assert_int_equal(await_exit(daemon), 0);
    }
}

static void test_daemon_runs_where_bpf_is_refused(void **state)
{
    (void)state;
    static const struct refusal bpf = {SYS_bpf, EPERM};
    refusal = &bpf;
    launch_daemon(filter_daemon);
    CREATE("p", "slots=1");

    assert_false(daemon_has_probes());
    assert_reclaims("p");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_killed_holder_in_any_namespace_frees_its_slot),
        TEST(test_containers_share_a_buffer),
        TEST(test_members_that_are_both_pid_1_are_told_apart),
        TEST(test_thread_in_a_container_is_not_taken_for_dead),
        TEST(test_waiters_with_different_clocks_are_served_in_order),
        TEST(test_timeout_is_the_same_under_a_shifted_clock),
        TEST(test_new_daemon_adopts_members_in_containers),
        TEST(test_new_daemon_in_a_container_adopts_members_it_cannot_see),
        TEST(test_new_daemon_adopts_members_that_the_old_could_not_see),
        TEST(test_new_daemon_with_another_clock_adopts_members),
        TEST(test_daemon_reclaims_from_members_it_cannot_see),
        TEST(test_pid_reused_while_the_daemon_is_down_fools_nobody),
        TEST(test_pid_reused_while_the_daemon_is_stopped_fools_nobody),
        TEST(test_daemon_runs_where_io_uring_is_refused),
        TEST(test_daemon_runs_where_bpf_is_refused),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
