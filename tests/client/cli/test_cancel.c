/* `slotbag cancel`. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "tests/support/daemon.h"
#include "tests/support/mock_command.h"
#include "tests/support/tools.h"
#include "tests/support/users.h"

#define STUBBORN "trap '' TERM; setsid sleep 1000 & echo $$ $!; wait"
#define POLITE "setsid sleep 1000 & echo $$ $!; wait"
#define PID(pid) format("%d", pid)

struct job {
    struct program run;
    pid_t keeper;
    pid_t command;
    pid_t descendant;
};

static struct job started(struct program run)
{
    AWAIT_TEXT(run.out_path, "\n");
    char *rest = read_file(run.out_path);
    struct job job = {.run = run, .keeper = child_of(run.pid, 0)};
    job.command = (pid_t)strtol(rest, &rest, 10);
    job.descendant = (pid_t)strtol(rest, NULL, 10);
    return job;
}

static bool is_gone(pid_t pid)
{
    const char *stat = read_file(format("/proc/%d/stat", pid));
    return !*stat || strstr(stat, ") Z ");
}

static void assert_gone(struct job job)
{
    assert_true(is_gone(job.command));
    assert_true(is_gone(job.descendant));
}

static void assert_says_who(struct program run, int status, uid_t canceller)
{
    struct result result = program_finish(run);
    assert_int_equal(result.status, status);
    assert_int_equal(count_of(result.err, "was cancelled by"), 1);
    ASSERT_CONTAINS(result.err, format("uid %u", canceller));
}

static void test_any_process_of_a_job_names_it(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    for (int which = 0; which < 4; which++) {
        struct job job = started(START_RUN("p", "sh", "-c", POLITE));
        const pid_t pids[] = {job.run.pid, job.keeper, job.command, job.descendant};
        succeeded(SLOTBAG("cancel", "p", PID(pids[which]), "--grace", "1h"));
        assert_gone(job);
        assert_int_equal(pool_number("p", "free"), 1);
        assert_says_who(job.run, 128 + SIGTERM, getuid());
    }
}

static void test_a_job_gets_one_sigterm_and_its_time_of_grace(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program run = START_RUN("p", "mock-command");
    struct mock_command command = mock_command_await();
    struct program cancel = START("slotbag", "cancel", "p", PID(run.pid), "--grace", "1h");
    mock_command_expect(command, SIGTERM);
    restart_daemon();
    EXPECT_HOLDS("p", command.pid, 1);
    assert_false(has_exited(cancel.pid));
    mock_command_exit(command, 3);
    succeeded(program_finish(cancel));
    assert_says_who(run, 3, getuid());
}

static void test_a_waiting_job_never_starts(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child first = holder("p", 1);
    for (int stopped = 0; stopped <= 2; stopped++) {
        struct program run = START_RUN("p", "--take", "2", "mock-command");
        EVENTUALLY(pool_number("p", "waiting") == 1);
        if (stopped)
            stop_process(run.pid);
        if (stopped == 2)
            stop_process(child_of(run.pid, 0));
        succeeded(SLOTBAG("cancel", "p", PID(run.pid), "--grace", "1h"));
        assert_says_who(run, 128 + SIGTERM, getuid());
        assert_int_equal(pool_number("p", "waiting"), 0);
    }
    assert_false(mock_command_has_started());
    expect_whole_after(first, "p", 2);
}

enum condition {
    RUNNING,
    STOPPED,
    DEAD,
    CONDITIONS
};

static void bring_into(enum condition condition, pid_t pid)
{
    if (condition == STOPPED)
        stop_process(pid);
    if (condition == DEAD)
        kill_process(pid);
}

static void test_a_job_ends_whatever_became_of_its_keeper_and_wrapper(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    for (unsigned i = 0; i < 2 * CONDITIONS * CONDITIONS; i++) {
        bool stubborn = i % 2;
        enum condition wrapper = i / 2 % CONDITIONS;
        struct job job = started(START_RUN("p", "sh", "-c", stubborn ? STUBBORN : POLITE));
        stop_process(job.descendant);
        bring_into(wrapper, job.run.pid);
        bring_into(i / 2 / CONDITIONS, job.keeper);
        succeeded(SLOTBAG("cancel", "p", PID(job.run.pid), "--grace", stubborn ? "10ms" : "1h"));
        assert_gone(job);
        assert_int_equal(pool_number("p", "free"), 1);
        if (wrapper != DEAD)
            assert_says_who(job.run, 128 + (stubborn ? SIGKILL : SIGTERM), getuid());
    }
}

static void test_what_outlives_the_command_is_ended_too(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct job job = started(START_RUN("p", "sh", "-c", "trap '' TERM; sleep 1000 & echo $$ $!"));
    succeeded(program_finish(job.run));
    succeeded(SLOTBAG("cancel", "p", PID(job.command), "--grace", "0"));
    assert_gone(job);

    const char *script = "trap '' TERM; sleep 1000 & trap - TERM; echo $$ $!; wait";
    job = started(START_RUN("p", "--leftovers", "ignore", "sh", "-c", script));
    succeeded(SLOTBAG("cancel", "p", PID(job.command), "--grace", "100ms"));
    assert_gone(job);
}

static void test_what_is_no_job_is_refused(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child member = holder("p", 1);
    expect_failure(SLOTBAG("cancel", "p", PID(member.pid)), 1, "is not a job");
    expect_failure(SLOTBAG("cancel", "p", PID(getpid())), 1, "has no job with pid");
    expect_failure(SLOTBAG("cancel", "p", "0"), 2, "not a PID");
    expect_failure(SLOTBAG("cancel", "p", "1", "--grace", "2d"), 2, "--grace");
    EXPECT_HOLDS("p", member.pid, 1);
}

static struct job alices_job(const char *script)
{
    return started(
        slotbag_start_as(&alice, (const char *const[]){"run", "p", "sh", "-c", script, NULL}));
}

static void test_a_daemon_without_privilege_cancels_other_users_jobs(void **state)
{
    (void)state;
    static const struct user owner = {61003, 61003, 0};
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--slots=1", "--mode=666", "--user=61003");

    struct job job = alices_job(POLITE);
    EXPECT_REFUSED(SLOTBAG_AS(&bob, "cancel", "p", PID(job.command)), "only that user");
    succeeded(SLOTBAG_AS(&owner, "cancel", "p", PID(job.command), "--grace", "1h"));
    assert_gone(job);
    assert_says_who(job.run, 128 + SIGTERM, owner.uid);

    job = alices_job(STUBBORN);
    stop_process(job.run.pid);
    stop_process(job.keeper);
    succeeded(SLOTBAG_AS(&alice, "cancel", "p", PID(job.command), "--grace", "10ms"));
    assert_gone(job);
    assert_says_who(job.run, 128 + SIGKILL, alice.uid);

    job = alices_job(STUBBORN);
    kill_process(job.run.pid);
    kill_process(job.keeper);
    succeeded(SLOTBAG("cancel", "p", PID(job.descendant), "--grace", "10ms"));
    assert_gone(job);
}

static void test_root_ends_a_process_that_has_become_another_user(void **state)
{
    (void)state;
    private_host();
    require_tool("setpriv");
    system_daemon();
    ADMINISTER("create", "p", "--slots=1", "--mode=666");
    const char *script =
        "setpriv --reuid 61002 --inh-caps -setuid sh -c 'echo $PPID $$; exec sleep 1000'; :";
    struct job job =
        started(START("setpriv", "--reuid", ALICE, "--inh-caps", "+setuid", "--ambient-caps",
                      "+setuid", built("bin/slotbag"), "run", "p", "sh", "-c", script));
    succeeded(SLOTBAG("cancel", "p", PID(job.run.pid), "--grace", "10ms"));
    assert_gone(job);
}

static int step_take_mark(struct child_state *state, long limit)
{
    (void)state;
    return setrlimit(RLIMIT_LOCKS, &(struct rlimit){(rlim_t)limit, RLIM_INFINITY});
}

static void test_root_spares_another_users_process_that_has_the_jobs_mark(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--slots=1", "--mode=666");
    struct job job = started(
        slotbag_start_as(&alice, (const char *const[]){"run", "p", "sh", "-c", STUBBORN, NULL}));
    const char *limits = strstr(read_file(format("/proc/%d/limits", job.command)), "file locks");
    long mark = strtol(limits + strlen("file locks"), NULL, 10);
    struct child bystander = child_as(&bob);
    EXPECT_STEP(bystander, step_take_mark, mark);
    succeeded(SLOTBAG("cancel", "p", PID(job.run.pid), "--grace", "0"));
    assert_gone(job);
    EXPECT_STEP(bystander, step_take_mark, mark);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_any_process_of_a_job_names_it),
        JOB_TEST(test_a_job_gets_one_sigterm_and_its_time_of_grace),
        JOB_TEST(test_a_waiting_job_never_starts),
        JOB_TEST(test_a_job_ends_whatever_became_of_its_keeper_and_wrapper),
        JOB_TEST(test_what_outlives_the_command_is_ended_too),
        JOB_TEST(test_what_is_no_job_is_refused),
        TEST(test_a_daemon_without_privilege_cancels_other_users_jobs),
        TEST(test_root_spares_another_users_process_that_has_the_jobs_mark),
        TEST(test_root_ends_a_process_that_has_become_another_user),
    };
    return RUN_ONCE(tests);
}
