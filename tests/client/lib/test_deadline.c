/*
 * What members and jobs do about a host's deadline by themselves. The test writes the deadline into
 * a local pool, whose daemon ignores it; test_host_timeout.c has the daemon's part, and etcd.
 */
#include <signal.h>
#include <sys/wait.h>

#include "shm/deadline.h"
#include "tests/support/biases.h"
#include "tests/support/connections.h"
#include "tests/support/container.h"
#include "tests/support/daemon.h"
#include "tests/support/installed.h"
#include "tests/support/mock_command.h"

#define REASON "has not reached etcd in time for host_timeout"
#define HOUR_NS (3600 * SB_SECOND)
#define FAMILY "setsid mock-command & wait"

static struct sb_bag bag;

/* The stages before this one are due now, and the rest in an hour. */
static void pass_stages_before(enum sb_deadline_stage first_to_come)
{
    int64_t stage_ns[SB_DEADLINE_STAGES];
    for (enum sb_deadline_stage stage = 0; stage < SB_DEADLINE_STAGES; stage++)
        stage_ns[stage] = sb_deadline_now_ns(&bag) + (stage < first_to_come ? 0 : HOUR_NS);
    sb_deadline_set(&bag, stage_ns);
}

static void renew(void)
{
    pass_stages_before(0);
}

/* A borrow may go by a check from earlier in the same tick, since real deadlines give notice. */
static void stop_lending(void)
{
    pass_stages_before(SB_STOP_LENDING + 1);
    struct timespec then;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &then);
    EVENTUALLY(clock_gettime(CLOCK_REALTIME_COARSE, &now) == 0 && now.tv_nsec != then.tv_nsec);
}

static void expire(void)
{
    pass_stages_before(SB_DEADLINE_STAGES);
}

static void put_in_cluster(const char *name)
{
    bag = map_segment(name);
    assert_true(sb_deadline_find_clock(&bag));
    renew();
    sb_deadline(&bag)->state = SB_WITHOUT_DEADLINE;
}

static void give_deadline(const char *name)
{
    put_in_cluster(name);
    sb_deadline(&bag)->state = SB_WITH_DEADLINE;
}

/* As the daemon does for `set host_timeout`. */
static void give_deadline_late(void)
{
    sb_header(&bag)->rules |= SB_RULES_DEADLINE_IS_NEW;
    sb_deadline(&bag)->state = SB_WITH_DEADLINE;
    for (uint32_t index = 0; index < sb_slot_count(&bag); index++)
        sb_slot_want(&bag, index);
}

static void expect_killed(pid_t pid)
{
    assert_int_equal(await_exit(pid), W_EXITCODE(0, SIGKILL));
}

static size_t threads_of(pid_t pid)
{
    return count_paths(format("/proc/%d/task/*", pid));
}

static void cycle(struct slotbag *pool, int times)
{
    struct slotbag_lease lease;
    while (times--) {
        ASSERT_OK(slotbag_borrow(pool, 0, &lease));
        ASSERT_OK(slotbag_return(pool, &lease));
    }
}

static void test_no_way_to_borrow_lends_past_the_deadline(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c,d,e");
    give_deadline("p");
    force_bias();
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[2];
    const struct slotbag_lease *local = NULL;
    struct slotbag_ticket ticket;
    const char *const picks[] = {"e", NULL};
    ASSERT_OK(slotbag_local(pool, 0, &local));
    leases[0] = borrowed(pool);
    ASSERT_OK(slotbag_export(pool, leases, &ticket));
    cycle(pool, 10000);

    stop_lending();

    EXPECT_ERROR(slotbag_borrow(pool, 0, leases), -EAGAIN, REASON);
    EXPECT_ERROR(slotbag_borrow(pool, 1, leases), -ETIMEDOUT, REASON);
    EXPECT_ERROR(slotbag_borrow_many(pool, 2, 0, leases), -EAGAIN, REASON);
    EXPECT_ERROR(slotbag_borrow_many(pool, 2, 1, leases), -ETIMEDOUT, REASON);
    EXPECT_ERROR(slotbag_borrow_values(pool, picks, 1, 0, leases), -EAGAIN, REASON);
    EXPECT_ERROR(slotbag_local(pool, 0, &local), -EAGAIN, REASON);
    EXPECT_ERROR(slotbag_local(pool, 1, &local), -ETIMEDOUT, REASON);
    EXPECT_ERROR(slotbag_import(pool, &ticket, leases), -EHOSTDOWN, REASON);
    expect_failure(RUN_JOB("p", "-n", "--", "true"), 75, REASON);
    struct slotbag_request *request = NULL;
    ASSERT_OK(slotbag_request_borrow(pool, 1, &request));
    assert_int_equal(slotbag_request_finish(request, leases), -EAGAIN);
    assert_int_equal(pool_number("p", "held"), 2);

    renew();

    EVENTUALLY(becomes_readable(slotbag_request_fd(request)) &&
               slotbag_request_finish(request, leases) == 0);
    slotbag_request_close(request);
    ASSERT_OK(slotbag_import(pool, &ticket, leases));
    ASSERT_OK(slotbag_local(pool, 0, &local));
    cycle(pool, 3);
}

/* The time comes by itself, to a thread that is on the fast path. */
static void test_a_busy_borrower_gets_nothing_after_the_very_moment(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    give_deadline("p");
    struct slotbag *pool = open_pool("p");
    int64_t until_ns = sb_deadline_now_ns(&bag) + 60 * SB_MS;
    sb_deadline(&bag)->stage_ns[SB_STOP_LENDING] = until_ns;
    struct slotbag_lease lease;
    for (int64_t now = 0; slotbag_borrow(pool, 0, &lease) == 0; now = sb_deadline_now_ns(&bag)) {
        assert_true(now < until_ns);
        ASSERT_OK(slotbag_return(pool, &lease));
    }
    assert_true(sb_deadline_now_ns(&bag) >= until_ns);
}

static void test_waiters_go_on_when_the_host_is_back(void **state)
{
    (void)state;
    CREATE("p", "slots=4");
    give_deadline("p");
    stop_lending();
    struct child line[] = {waiter("p", 1), waiter("p", 2)};
    struct program job = START_RUN("p", "--", "true");
    EVENTUALLY(waiters_in(&bag) == 3);
    expire();
    let_daemon_sweep();
    assert_int_equal(pool_number("p", "held"), 0);

    renew();

    EXPECT_DONE(line[0]);
    EXPECT_DONE(line[1]);
    succeeded(program_finish(job));
    assert_int_equal(pool_number("p", "rescues"), 0);
}

static void test_fail_fast_does_not_wait_for_the_host(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", pool_server.setting, "slots=1", "fail_fast=yes", PATIENT);
    give_deadline("p");
    stop_lending();
    EXPECT_ERROR(slotbag_borrow(open_pool("p"), -1, &(struct slotbag_lease){0}), -EHOSTDOWN,
                 REASON);
}

static void test_a_holder_ends_itself_and_no_other_member_is_harmed(void **state)
{
    (void)state;
    CREATE("p", "slots=3");
    give_deadline("p");
    struct child idle = holder("p", 1);
    EXPECT_STEP(idle, step_return, 0);
    struct child victim = holder("p", 1);
    pass_stages_before(SB_MEMBERS_END_LEASES);
    let_daemon_sweep();
    EXPECT_HOLDS("p", victim.pid, 1);
    EXPECT_STEP(idle, step_rename, "idle");

    expire();

    expect_killed(victim.pid);
    EVENTUALLY(threads_of(idle.pid) == 1);
    renew();
    EXPECT_STEP(idle, step_borrow, 0);
    expire();
    expect_killed(idle.pid);
}

static void test_a_stopped_holder_ends_itself_when_it_runs(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    give_deadline("p");
    struct child victim = holder("p", 1);
    stop_process(victim.pid);
    expire();
    kill(victim.pid, SIGCONT);
    expect_killed(victim.pid);
}

static void test_a_forked_child_has_its_own_thread_and_closing_ends_it(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    give_deadline("p");
    size_t threads = threads_of(getpid());
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    struct slotbag_lease lease = borrowed(pool);
    assert_int_equal(threads_of(getpid()), threads + 1);
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    EXPECT_STEP(child, step_borrow, 0);
    ASSERT_OK(slotbag_return(pool, &lease));

    expire();

    expect_killed(child.pid);
    slotbag_close(pool);
    EVENTUALLY(threads_of(getpid()) == threads);
}

static void test_a_pool_without_a_deadline_has_no_thread(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    put_in_cluster("p");
    assert_int_equal(threads_of(holder("p", 1).pid), 1);
}

static void test_a_plugin_is_unloaded_with_its_thread(void **state)
{
    (void)state;
#ifndef __GLIBC__
    lacking("a dlclose() that unloads");
#endif
    require_source_tree();
    const char *scratch = scratch_directory();
    SHELL("%s -Iclient/lib -fPIC -shared tests/system/plugins/plugin.c %s -o %s/plugin.so",
          matching_compiler(), built("lib/libslotbag.a"), scratch);
    SHELL("%s tests/system/plugins/unloader.c -ldl -o %s/unloader", matching_compiler(), scratch);
    CREATE("own", "slots=1");
    give_deadline("own");
    SHELL("ASAN_OPTIONS=detect_leaks=0 %s/unloader %s/plugin.so", scratch, scratch);
}

static void test_a_member_cuts_its_connection_and_lives(void **state)
{
    (void)state;
    struct mock *server = echo_server();
    CREATE("p", pool_server.setting, "slots=1", PATIENT);
    give_deadline("p");
    struct child user = holder("p", 1);
    EXPECT_STEP(user, step_echo, 0);
    stop_process(daemon_pid());

    expire();

    EVENTUALLY(server->live == 0);
    assert_int_not_equal(child_do(user, step_echo, 0).rc, 0);
}

static void test_a_member_in_a_time_namespace_keeps_the_same_deadline(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    give_deadline("p");
    struct child shifted = child_in(CLONE_NEWTIME | CLONE_NEWPID);
    EXPECT_STEP(shifted, step_open, "p");
    EXPECT_STEP(shifted, step_borrow, 0);
    stop_lending();
    ASSERT_CONTAINS(child_do(shifted, step_borrow, 0).errmsg, REASON);
    expire();
    EVENTUALLY(has_exited(shifted.pid));
}

static int step_unshare_time(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return unshare(CLONE_NEWTIME | (geteuid() ? CLONE_NEWUSER : 0));
}

static void test_a_member_that_cannot_learn_its_clock_is_refused(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    give_deadline("p");
    struct child member = child_start("p");
    if (child_do(member, step_unshare_time, 0).rc < 0)
        lacking("time namespaces");
    struct step_result result = child_do(member, step_borrow, -1);
    assert_int_equal(result.rc, -ENOTSUP);
    ASSERT_CONTAINS(result.errmsg, "time namespace");
    assert_whole("p", 1);
}

static void test_a_member_from_before_the_deadline_notices_at_its_next_borrow(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    put_in_cluster("p");
    force_bias();
    struct child old = bias_owner("p", 1, 0);
    give_deadline_late();
    stop_lending();
    ASSERT_CONTAINS(child_do(old, step_borrow, 0).errmsg, REASON);
    renew();
    EXPECT_STEP(old, step_borrow, 0);
    assert_true(bag.segment->member_flags[0] & SB_MEMBER_KEEPS_DEADLINE);
    sb_header(&bag)->rules &= ~SB_RULES_DEADLINE_IS_NEW;
    for (int i = 0; i < 3; i++) {
        EXPECT_STEP(old, step_return, 0);
        EXPECT_STEP(old, step_borrow, 0);
    }
    assert_int_equal(count_biased(&bag), 0);
    expire();
    expect_killed(old.pid);
}

static void expect_daemon_restarted_near_the_deadline(void)
{
    kill_process(daemon_pid());
    pass_stages_before(SB_START_DAEMON + 1);
    SB_AUTO_CLOSE int daemon = -1;
    EVENTUALLY((daemon = dial_daemon()) >= 0);
}

static void test_a_holder_starts_a_daemon_as_the_deadline_nears(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    give_deadline("p");
    struct child member = holder("p", 1);
    expect_daemon_restarted_near_the_deadline();
    EXPECT_HOLDS("p", member.pid, 1);
}

static void test_a_job_starts_a_daemon_that_is_no_part_of_it(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    give_deadline("p");
    struct program job = START_RUN("p", "--", "mock-command");
    mock_command_await();
    expect_daemon_restarted_near_the_deadline();
    pid_t daemon = daemon_pid();
    expire();
    assert_int_equal(program_finish(job).status, 128 + SIGKILL);
    assert_int_equal(daemon_pid(), daemon);
    renew();
    assert_whole("p", 1);
}

enum part {
    NEITHER,
    WRAPPER,
    KEEPER
};

/* The job is older than the deadline, and has a process outside its group and session. */
static void expect_job_ends_without(enum part part, void (*disable)(pid_t))
{
    CREATE("p", "slots=1");
    put_in_cluster("p");
    struct program job = START_RUN("p", "--", "sh", "-c", FAMILY);
    struct mock_command grandchild = mock_command_await();
    if (part != NEITHER)
        disable(part == WRAPPER ? job.pid : child_of(job.pid, 0));
    give_deadline_late();
    pass_stages_before(SB_MEMBERS_END_LEASES);
    let_daemon_sweep();
    assert_false(has_exited(grandchild.pid));

    expire();

    EVENTUALLY(has_exited(grandchild.pid) && has_exited(grandchild.parent));
    if (part != WRAPPER) {
        struct result result = program_finish(job);
        assert_int_equal(result.status, 128 + SIGKILL);
        ASSERT_CONTAINS(result.err, REASON);
    }
    renew();
    assert_whole("p", 1);
}

static void test_a_job_ends_its_whole_tree(void **state)
{
    (void)state;
    expect_job_ends_without(NEITHER, NULL);
}

static void test_the_keeper_ends_the_job_of_a_stopped_wrapper(void **state)
{
    (void)state;
    expect_job_ends_without(WRAPPER, stop_process);
}

static void test_the_keeper_ends_the_job_of_a_killed_wrapper(void **state)
{
    (void)state;
    expect_job_ends_without(WRAPPER, kill_process);
}

static void test_the_wrapper_ends_the_job_of_a_stopped_keeper(void **state)
{
    (void)state;
    expect_job_ends_without(KEEPER, stop_process);
}

static void test_the_wrapper_ends_the_job_of_a_killed_keeper(void **state)
{
    (void)state;
    expect_job_ends_without(KEEPER, kill_process);
}

static void test_the_keeper_ends_what_a_job_left_behind(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    give_deadline("p");
    struct program job = START_RUN("p", "--jobserver", "--", "sh", "-c", "setsid mock-command &");
    struct mock_command leftover = mock_command_await();
    succeeded(program_finish(job));
    expire();
    EVENTUALLY(has_exited(leftover.pid));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_no_way_to_borrow_lends_past_the_deadline),
        TEST(test_a_busy_borrower_gets_nothing_after_the_very_moment),
        JOB_TEST(test_waiters_go_on_when_the_host_is_back),
        TEST(test_fail_fast_does_not_wait_for_the_host),
        TEST(test_a_holder_ends_itself_and_no_other_member_is_harmed),
        TEST(test_a_stopped_holder_ends_itself_when_it_runs),
        TEST(test_a_forked_child_has_its_own_thread_and_closing_ends_it),
        TEST(test_a_pool_without_a_deadline_has_no_thread),
        TEST(test_a_plugin_is_unloaded_with_its_thread),
        TEST(test_a_member_cuts_its_connection_and_lives),
        TEST(test_a_member_in_a_time_namespace_keeps_the_same_deadline),
        TEST(test_a_member_that_cannot_learn_its_clock_is_refused),
        TEST(test_a_member_from_before_the_deadline_notices_at_its_next_borrow),
        TEST(test_a_holder_starts_a_daemon_as_the_deadline_nears),
        JOB_TEST(test_a_job_starts_a_daemon_that_is_no_part_of_it),
        JOB_TEST(test_a_job_ends_its_whole_tree),
        JOB_TEST(test_the_keeper_ends_the_job_of_a_stopped_wrapper),
        JOB_TEST(test_the_keeper_ends_the_job_of_a_killed_wrapper),
        JOB_TEST(test_the_wrapper_ends_the_job_of_a_stopped_keeper),
        JOB_TEST(test_the_wrapper_ends_the_job_of_a_killed_keeper),
        JOB_TEST(test_the_keeper_ends_what_a_job_left_behind),
    };
    return RUN_ONCE(tests);
}
