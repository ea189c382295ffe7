/* Whatever is killed, a job's slots last as long as its processes, and nobody else is harmed. */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "common/job_tree.h"
#include "shm/bag_ops.h"
#include "tests/support/container.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/mock_command.h"

#define FAMILY "setsid mock-command & wait"
#define SLOW_TO_EXIT_BYTES ((size_t)256 << 20)

/* The kernel frees a process's memory before it closes its files, and its ports and devices. */
static void be_slow_to_exit(const char *lock_path)
{
    closefrom(0);
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    void *memory = mmap(NULL, SLOW_TO_EXIT_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    int lock = open(lock_path, O_WRONLY | O_CREAT, 0600);
    if (memory != MAP_FAILED && flock(lock, LOCK_EX) == 0 && write(lock, "x", 1) == 1)
        pause();
}

/* No process lives long, but there is always one, until the file is removed. */
static void keep_forking(const char *path)
{
    closefrom(0);
    close(open(path, O_WRONLY | O_CREAT, 0600));
    for (int64_t until_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
         access(path, F_OK) == 0 && sb_now_ns() < until_ns;)
        if (fork() > 0)
            _exit(0);
}

static char *this_program(void)
{
    return built("tests/test_run_kills");
}

/* The top two are stopped first, so that neither can act on the other's death. */
static void kill_wrapper_keeper_and_command(pid_t run)
{
    pid_t keeper = child_of(run, 0);
    pid_t command = child_of(keeper, 0);
    stop_process(run);
    stop_process(keeper);
    kill_process(command);
    kill_process(keeper);
    kill_process(run);
}

static void expect_held(const char *pool)
{
    let_daemon_sweep();
    assert_int_equal(pool_number(pool, "held"), 1);
}

/* The daemon answers a status request only after it has acted on the deaths so far. */
static void expect_held_until_the_end_of(pid_t last)
{
    assert_int_equal(pool_number("p", "held"), 1);
    struct child next = waiter("p", 1);
    kill_process(last);
    EXPECT_DONE(next);
    expect_whole_after(next, "p", 1);
}

/* Gives a job that holds the slot, and whose command is asking the stopped daemon to attach it. */
static struct program start_as_the_daemon_stops(pid_t daemon, const char *const arguments[])
{
    struct child first = holder("p", 1);
    struct program run = program_start(NULL, arguments);
    EVENTUALLY(pool_number("p", "waiting") == 1);
    stop_process(daemon);
    EXPECT_STEP(first, step_return, 0);
    return run;
}

static int step_orphan_a_starting_command(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    pid_t bystander = START("sleep", "600").pid;
    CREATE("p", "values=gpu", "abandon_after=500ms");
    pid_t daemon = daemon_pid();
    struct program run =
        start_as_the_daemon_stops(daemon, (const char *[]){"slotbag", "run", "p", "true", NULL});
    pid_t keeper = 0;
    EVENTUALLY((keeper = child_of(run.pid, 0)) && child_of(keeper, 0));
    kill(run.pid, SIGKILL);
    kill(keeper, SIGKILL);
    EVENTUALLY(has_exited(keeper));
    continue_process(daemon);

    EVENTUALLY(has_exited(bystander) || pool_number("p", "held") == 0);
    assert_false(has_exited(bystander));
    assert_string_equal(succeeded(RUN_JOB("p", "true")).err, "");
    return 0;
}

static void test_init_is_never_taken_for_a_keeper(void **state)
{
    (void)state;
    run_as_init(step_orphan_a_starting_command, 0);
}

static int step_overstay(struct child_state *state, long leftovers)
{
    (void)state;
    pid_t bystander = START("sleep", "600").pid;
    CREATE("p", "values=gpu");
    for (int round = 0; round < 3; round++) {
        succeeded(SLOTBAG("set", "p", "--abandon-after", "1h"));
        struct program run =
            START_RUN("p", "--leftovers", (const char *)leftovers, "sh", "-c", FAMILY);
        struct mock_command worker = mock_command_await();
        if (round == 1)
            stop_process(child_of(run.pid, 0));
        if (round == 2 && !strcmp((const char *)leftovers, "wait")) {
            kill_process(worker.parent);
            await_exit(run.pid);
        }
        succeeded(SLOTBAG("set", "p", "--abandon-after", "20ms"));
        EVENTUALLY(pool_number("p", "held") == 0);
        assert_true(has_exited(worker.pid) && has_exited(worker.parent));
    }
    assert_false(has_exited(bystander));
    return 0;
}

static void test_an_abandoned_job_is_killed_whole_and_alone(void **state)
{
    (void)state;
    run_as_init(step_overstay, (long)"wait");
}

static void test_an_abandoned_job_is_killed_whole_though_it_ignores_leftovers(void **state)
{
    (void)state;
    run_as_init(step_overstay, (long)"ignore");
}

static int step_overstay_without_keeper(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    CREATE("p", "slots=1");
    struct program job = START(built("bin/slotbag"), "run", "p", "--", "sh", "-c",
                               "setsid sleep 600 & echo $PPID; wait");
    EVENTUALLY(strchr(read_file(job.out_path), '\n'));
    kill_process((pid_t)strtol(read_file(job.out_path), NULL, 10));
    struct program bystander = START("sleep", "600");

    succeeded(SLOTBAG("set", "p", "--abandon-after", "2s"));

    succeeded(SLOTBAG("run", "p", "-w", "20", "--", "true"));
    assert_false(has_exited(bystander.pid));
    return 0;
}

static void test_an_abandoned_job_is_killed_whole_though_its_keeper_is_dead(void **state)
{
    (void)state;
    run_as_init(step_overstay_without_keeper, 0);
}

static int step_act_as(struct child_state *state, long uid)
{
    (void)state;
    return seteuid((uid_t)uid);
}

static void test_a_holder_that_has_become_another_user_is_not_killed(void **state)
{
    (void)state;
    require_root();
    launch_daemon(NULL);
    CREATE("p", "slots=1", "mode=0666", "abandon_after=50ms");
    struct child changed = child_start(NULL);
    EXPECT_STEP(changed, step_act_as, 61001);
    EXPECT_STEP(changed, step_open, "p");
    EXPECT_STEP(changed, step_act_as, 0);
    EXPECT_STEP(changed, step_borrow, 0);
    EXPECT_LOG("past abandon_after, ");
    ASSERT_CONTAINS(daemon_log(), "cannot be killed");
    EXPECT_STEP(changed, step_return, 0);
}

static int step_start_a_large_job(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return START_RUN("p", "sh", "-c", "\"$0\" slow-to-exit \"$1\" & wait", this_program(),
                     sandbox_path("lock"))
        .pid;
}

static struct program start_next_large_job(void)
{
    EVENTUALLY(*read_file(sandbox_path("lock")));
    struct program next = START_RUN("p", "flock", "-n", sandbox_path("lock"), "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    return next;
}

static void test_a_killed_container_keeps_its_token_until_all_of_it_has_gone(void **state)
{
    (void)state;
    CREATE("p", "values=port");
    struct child init = child_in(CLONE_NEWPID | CLONE_NEWNS);
    EXPECT_STEP(init, step_start_a_large_job, 0);
    struct program next = start_next_large_job();
    kill(init.pid, SIGKILL);
    succeeded(program_finish(next));
}

/* As cgroup.kill does it. */
static void test_a_job_killed_all_at_once_keeps_its_token_until_all_of_it_has_gone(void **state)
{
    (void)state;
    CREATE("p", "values=port");
    pid_t run = step_start_a_large_job(NULL, 0);
    struct program next = start_next_large_job();
    struct sb_descendant all[8];
    size_t count = sb_job_tree_list(&(struct sb_job_tree){.root = run}, all, SB_LENGTH(all));
    kill(run, SIGKILL);
    for (size_t i = 0; i < count; i++)
        sb_descendant_signal(&all[i], SIGKILL);
    succeeded(program_finish(next));
}

static void test_a_worker_that_alone_survives_keeps_the_slot_and_is_shown(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    struct program run = START_RUN("p", "sh", "-c", FAMILY);
    struct mock_command worker = mock_command_await();
    kill_wrapper_keeper_and_command(run.pid);
    EVENTUALLY(strstr(SLOTBAG("status").out, format("%d  mock-command, left behind", worker.pid)));
    ASSERT_CONTAINS(RUN_JOB("p", "-n", "true").err, "1 of 1 slots held");
    expect_held_until_the_end_of(worker.pid);
}

static void test_a_new_daemon_finds_the_workers_of_a_killed_job(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct program run = START_RUN("p", "sh", "-c", format("setsid mock-command & %s", FAMILY));
    struct mock_command workers[] = {mock_command_await(), mock_command_await()};
    kill_process(daemon_pid());
    kill_wrapper_keeper_and_command(run.pid);
    expect_held("p");
    kill_process(workers[0].pid);
    expect_held("p");
    kill_process(daemon_pid());
    expect_held_until_the_end_of(workers[1].pid);
}

static void test_a_worker_that_keeps_forking_keeps_the_slot(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct sb_bag bag = map_segment("p");
    const char *flag = sandbox_path("flag");
    struct program run =
        START_RUN("p", "sh", "-c", "{ mock-command; exec \"$0\" keep-forking \"$1\"; } & wait",
                  this_program(), flag);
    struct mock_command pause = mock_command_await();
    kill_wrapper_keeper_and_command(run.pid);
    mock_command_exit(pause, 0);
    EVENTUALLY(access(flag, F_OK) == 0);
    for (int searches = 0; searches < 50; searches++) {
        assert_int_equal(pool_number("p", "held"), 1);
        while (waitpid(-1, NULL, WNOHANG) > 0)
            continue;
    }
    unlink(flag);
    EVENTUALLY(sb_count_usage(&bag).held == 0);
}

static void test_a_killed_outer_job_is_kept_by_an_inner_jobs_worker(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    CREATE("inner", "slots=2");
    struct program outer =
        START_RUN("p", "sh", "-c", "slotbag run inner sh -c \"$0\" & wait", FAMILY);
    struct mock_command worker = mock_command_await();
    pid_t inner = child_of(child_of(child_of(outer.pid, 0), 0), 0);
    kill_wrapper_keeper_and_command(outer.pid);
    kill_wrapper_keeper_and_command(inner);
    expect_held("inner");
    expect_held_until_the_end_of(worker.pid);
    assert_whole("inner", 2);
}

static void test_a_killed_inner_job_is_not_kept_by_the_job_around_it(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    CREATE("outer", "slots=9");
    const char *script =
        "slotbag run p sh -c '" FAMILY "' & mock-command; slotbag run outer mock-command";
    for (int depth = 1; depth <= 4; depth++) {
        write_file(sandbox_path(format("%d", depth)), script);
        START_RUN("outer", "sh", sandbox_path(format("%d", depth)));
        struct mock_command both[] = {mock_command_await(), mock_command_await()};
        bool worker_is_first = getsid(both[0].pid) == both[0].pid;
        struct mock_command pause = both[worker_is_first];
        pid_t inner = child_of(pause.parent, 0);
        mock_command_exit(pause, 0);
        struct mock_command sibling = mock_command_await();
        kill_wrapper_keeper_and_command(inner);
        expect_held_until_the_end_of(both[!worker_is_first].pid);
        mock_command_exit(sibling, 0);
        script = format("slotbag run outer sh %s", sandbox_path(format("%d", depth)));
    }
}

static void test_ignored_leftovers_do_not_keep_a_killed_jobs_slot(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct program run = START_RUN("p", "--leftovers", "ignore", "sh", "-c", FAMILY);
    struct mock_command worker = mock_command_await();
    kill_wrapper_keeper_and_command(run.pid);
    assert_whole("p", 1);
    assert_false(has_exited(worker.pid));
}

static void test_a_leftover_counts_whatever_its_name_and_limits(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    assert_int_equal(symlink("/bin/sh", sandbox_path("slotbagd")), 0);
    const char *const scripts[] = {
        format("%s -c 'mock-command; :' &", sandbox_path("slotbagd")),
        "ulimit -Sx unlimited; mock-command &",
    };
    for (size_t i = 0; i < SB_LENGTH(scripts); i++) {
        struct program run =
            START_RUN("p", "bash", "-c", format("%s exec mock-command", scripts[i]));
        struct mock_command both[] = {mock_command_await(), mock_command_await()};
        bool command_is_first = both[0].parent == child_of(run.pid, 0);
        mock_command_exit(both[!command_is_first], 0);
        ASSERT_CONTAINS(succeeded(program_finish(run)).err, "stays held");
        expect_held_until_the_end_of(both[command_is_first].pid);
    }
}

static void check_what_a_daemon_starts(const char *prelude, const char *server)
{
    CREATE("p", "values=gpu");
    CREATE("other", "slots=1");
    const char *script =
        format("slotbag shutdown && slotbag run made --slots 1 --create "
               "'setsid %s >/dev/null 2>&1 & until [ -e %s ]; do sleep 0.01; done; "
               "echo token' true",
               server, sandbox_path("up"));
    struct program run =
        START("bash", "-c", format("%s exec slotbag run p --leftovers kill sh -c \"$0\"", prelude),
              script);
    struct mock_command left = mock_command_await();
    write_file(sandbox_path("up"), "");
    assert_string_equal(succeeded(program_finish(run)).err, "");
    assert_whole("p", 1);
    assert_false(has_exited(left.pid));
}

static void test_a_server_that_a_daemon_left_is_no_leftover(void **state)
{
    (void)state;
    check_what_a_daemon_starts("", "mock-command");
}

static void test_nor_is_a_job_that_a_daemon_ran(void **state)
{
    (void)state;
    check_what_a_daemon_starts("", "slotbag run other mock-command");
}

static void test_nor_are_they_under_a_hard_limit_on_locks(void **state)
{
    (void)state;
    check_what_a_daemon_starts("ulimit -x 100;", "mock-command");
}

static void test_a_wrapper_that_stands_in_spares_the_children_that_it_inherited(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct program run = START(
        "sh", "-c",
        "sleep 600 & exec slotbag run p --leftovers kill sh -c 'sleep 600 & exec mock-command'");
    struct mock_command command = mock_command_await();
    pid_t inherited = child_of(run.pid, 0);
    pid_t worker = child_of(command.pid, 0);
    kill_process(command.parent);
    mock_command_exit(command, 0);
    assert_string_equal(succeeded(program_finish(run)).err, "");
    assert_true(has_exited(worker));
    assert_false(has_exited(inherited));
}

static void test_a_job_that_has_its_slot_runs_without_the_daemon(void **state)
{
    (void)state;
    CREATE("p", "values=gpu", "env=DEVICE");
    pid_t daemon = daemon_pid();
    struct program run = start_as_the_daemon_stops(
        daemon, (const char *[]){"slotbag", "run", "p", "-w", "20", "printenv", "DEVICE", NULL});
    assert_string_equal(succeeded(program_finish(run)).out, "gpu\n");
    continue_process(daemon);
    assert_whole("p", 1);
}

static void test_a_command_that_dies_before_its_exec_is_not_lost_track_of(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    pid_t daemon = daemon_pid();
    struct program run = start_as_the_daemon_stops(
        daemon, (const char *[]){"slotbag", "run", "p", "mock-command", NULL});
    EVENTUALLY(child_of(run.pid, 1));
    stop_process(run.pid);
    pid_t keeper = child_of(run.pid, 0);
    kill_process(child_of(keeper, 0));
    EVENTUALLY(has_exited(keeper));
    continue_process(run.pid);
    continue_process(daemon);
    assert_int_equal(await_exit(run.pid), SIGKILL);
    assert_string_equal(read_file(run.err_path), "");
}

static void test_only_a_job_without_a_limit_outwaits_an_absent_daemon(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    pid_t daemon = daemon_pid();
    supervise_daemon();
    kill_process(daemon);
    struct program patient = START_RUN("p", "printenv", "SLOTBAG_VALUE");
    struct program interrupted = START_RUN("p", "true");
    assert_int_equal(RUN_JOB("p", "-n", "true").status, 75);
    assert_int_equal(RUN_JOB("p", "-w", "0.1", "true").status, 75);
    AWAIT_TEXT(patient.err_path, "waiting for the daemon");

    pid_t keeper = child_of(interrupted.pid, 0);
    kill(interrupted.pid, SIGTERM);
    assert_int_equal(await_exit(interrupted.pid), SIGTERM);
    EVENTUALLY(has_exited(keeper));

    launch_daemon(NULL);
    struct result result = succeeded(program_finish(patient));
    assert_string_equal(result.out, "gpu\n");
    assert_int_equal(count_of(result.err, "\n"), 1);
}

static void test_a_waiting_job_is_shown_as_run_and_passed_over_while_stopped(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct child first = holder("p", 1);
    struct program run = START_RUN("p", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    json_t *shown = json_array_get(json_object_get(pool_json("p"), "waiters"), 0);
    assert_int_equal(number_field(shown, "pid"), run.pid);
    assert_string_equal(text_field(shown, "comm"), "true");
    stop_process(run.pid);
    struct child behind = waiter("p", 1);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(behind);
    continue_process(run.pid);
    EXPECT_STEP(behind, step_return, 0);
    succeeded(program_finish(run));
}

static void test_a_stopped_job_that_wants_several_gives_up_those_it_has_gathered(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child first = holder("p", 1);
    struct program run = START_RUN("p", "--take", "2", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    stop_process(run.pid);
    succeeded(RUN_JOB("p", "true"));
    continue_process(run.pid);
    EXPECT_STEP(first, step_return, 0);
    succeeded(program_finish(run));
}

static void test_continuing_run_alone_continues_a_wait_that_was_stopped_whole(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct program run = START("setsid", "slotbag", "run", "p", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    kill(-run.pid, SIGSTOP);
    EVENTUALLY(is_stopped(run.pid) && is_stopped(child_of(run.pid, 0)));
    continue_process(run.pid);
    EXPECT_STEP(first, step_return, 0);
    succeeded(program_finish(run));
}

int main(int argc, char **argv)
{
    if (argc == 3) {
        (strcmp(argv[1], "slow-to-exit") ? keep_forking : be_slow_to_exit)(argv[2]);
        _exit(0);
    }
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_init_is_never_taken_for_a_keeper),
        JOB_TEST(test_an_abandoned_job_is_killed_whole_and_alone),
        JOB_TEST(test_an_abandoned_job_is_killed_whole_though_its_keeper_is_dead),
        JOB_TEST(test_an_abandoned_job_is_killed_whole_though_it_ignores_leftovers),
        JOB_TEST(test_a_holder_that_has_become_another_user_is_not_killed),
        JOB_TEST(test_a_killed_container_keeps_its_token_until_all_of_it_has_gone),
        JOB_TEST(test_a_job_killed_all_at_once_keeps_its_token_until_all_of_it_has_gone),
        JOB_TEST(test_a_worker_that_alone_survives_keeps_the_slot_and_is_shown),
        JOB_TEST(test_a_new_daemon_finds_the_workers_of_a_killed_job),
        JOB_TEST(test_a_worker_that_keeps_forking_keeps_the_slot),
        JOB_TEST(test_a_killed_outer_job_is_kept_by_an_inner_jobs_worker),
        JOB_TEST(test_a_killed_inner_job_is_not_kept_by_the_job_around_it),
        JOB_TEST(test_ignored_leftovers_do_not_keep_a_killed_jobs_slot),
        JOB_TEST(test_a_leftover_counts_whatever_its_name_and_limits),
        JOB_TEST(test_a_server_that_a_daemon_left_is_no_leftover),
        JOB_TEST(test_nor_is_a_job_that_a_daemon_ran),
        JOB_TEST(test_nor_are_they_under_a_hard_limit_on_locks),
        JOB_TEST(test_a_wrapper_that_stands_in_spares_the_children_that_it_inherited),
        JOB_TEST(test_a_job_that_has_its_slot_runs_without_the_daemon),
        JOB_TEST(test_a_command_that_dies_before_its_exec_is_not_lost_track_of),
        JOB_TEST(test_only_a_job_without_a_limit_outwaits_an_absent_daemon),
        JOB_TEST(test_a_waiting_job_is_shown_as_run_and_passed_over_while_stopped),
        JOB_TEST(test_a_stopped_job_that_wants_several_gives_up_those_it_has_gathered),
        JOB_TEST(test_continuing_run_alone_continues_a_wait_that_was_stopped_whole),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
