/* A job's lease follows its whole process tree, whoever in it or around it is killed. */
#include <signal.h>
#include <string.h>
#include <sys/wait.h>

#include "common/job_tree.h"
#include "shm/bag_ops.h"
#include "tests/support/mock_command.h"

/* Scripts that leave the command in $0 behind. */
static const char *const escapes[] = {
    "$0 & exit 3",
    "setsid $0 & exit 3",
    "(setsid sh -c \"env -u SLOTBAG_DIR $0 &\" &); exit 3",
};

static void expect_held(void)
{
    assert_int_equal(pool_number("p", "held"), 1);
    assert_int_equal(RUN_JOB("p", "-n", "true").status, 75);
}

/* The pool's one slot is held now, and goes to a waiting job once this process is killed. */
static void expect_held_until_the_end_of(pid_t last)
{
    expect_held();
    struct program next = START_RUN("p", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    kill_process(last);
    succeeded(program_finish(next));
    assert_whole("p", 1);
}

/* As pkill -9 slotbag, among the test's own descendants. */
static void kill_all_named_slotbag(void)
{
    pid_t daemon = daemon_pid();
    struct sb_descendant found[64];
    for (size_t i = 0, count = sb_job_tree_list(&(struct sb_job_tree){0}, found, SB_LENGTH(found));
         i < count; i++)
        if (strstr(found[i].comm, "slotbag"))
            kill_process(found[i].pid);
    kill_process(daemon);
}

static json_t *only_entry(const char *list)
{
    json_t *entries = json_object_get(pool_json("p"), list);
    assert_int_equal(json_array_size(entries), 1);
    return json_array_get(entries, 0);
}

/* Gives a job of two mock commands, of which the worker is the command's child. */
static struct program start_family(const char *leftovers, struct mock_command *command,
                                   struct mock_command *worker)
{
    struct program run = START_RUN("p", "--leftovers", leftovers, "sh", "-c",
                                   "setsid mock-command & exec mock-command");
    struct mock_command first = mock_command_await();
    struct mock_command second = mock_command_await();
    *command = second.parent == first.pid ? first : second;
    *worker = second.parent == first.pid ? second : first;
    return run;
}

static void test_status_shows_the_command_not_the_wrapper(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    START_RUN("p", "mock-command", "train.py");
    struct mock_command job = mock_command_await();
    assert_int_equal(number_field(only_entry("holders"), "pid"), job.pid);
    assert_string_equal(text_field(only_entry("holders"), "comm"), "mock-command");
    ASSERT_CONTAINS(SLOTBAG("status").out, format("%d  mock-command train.py", job.pid));
    assert_int_equal(json_array_size(json_object_get(pool_json("p"), "leftovers")), 0);
}

static void test_leftovers_keep_the_slot_and_run_says_so(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    for (size_t i = 0; i < SB_LENGTH(escapes); i++) {
        struct result result = RUN_JOB("p", "sh", "-c", escapes[i], "mock-command");
        assert_int_equal(result.status, 3);
        ASSERT_CONTAINS(result.err, "stays held");
        assert_int_equal(count_of(result.err, "\n"), 1);
        expect_held_until_the_end_of(mock_command_await().pid);
    }
}

static void test_status_and_the_message_name_the_leftovers(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct mock_command command;
    struct mock_command worker;
    struct program run = start_family("wait", &command, &worker);
    mock_command_exit(command, 0);
    ASSERT_CONTAINS(succeeded(program_finish(run)).err,
                    format("1 process behind (mock-command, pid %d)", worker.pid));
    assert_int_equal(number_field(only_entry("leftovers"), "pid"), worker.pid);
    assert_int_equal(number_field(only_entry("leftovers"), "job_pid"), command.pid);
    ASSERT_CONTAINS(SLOTBAG("status").out, format("%d  mock-command, left behind", worker.pid));
}

static void test_the_slot_waits_for_the_last_leftover(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    succeeded(RUN_JOB("p", "sh", "-c", "mock-command & setsid mock-command & mock-command &"));
    struct mock_command left[] = {mock_command_await(), mock_command_await(), mock_command_await()};
    mock_command_exit(left[0], 0);
    mock_command_exit(left[2], 1);
    expect_held_until_the_end_of(left[1].pid);
}

static void test_leftovers_that_let_go_of_a_pipe_end_it(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    ASSERT_CONTAINS(RUN("sh", "-c", "slotbag run p sh -c 'mock-command &' 2>&1 | cat").out,
                    "stays held");
    expect_held_until_the_end_of(mock_command_await().pid);
}

static void test_leftovers_kill_ends_them_before_run_returns(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct sb_bag bag = map_segment("p");
    struct child bystander = child_start(NULL);
    for (size_t i = 0; i < SB_LENGTH(escapes); i++) {
        struct result result =
            RUN_JOB("p", "--leftovers", "kill", "sh", "-c", escapes[i], "sleep 600");
        assert_int_equal(result.status, 3);
        assert_int_equal(sb_count_usage(&bag).held, 0);
        struct sb_descendant alive[2];
        assert_int_equal(sb_job_tree_list(&(struct sb_job_tree){0}, alive, SB_LENGTH(alive)), 1);
        assert_int_equal(alive[0].pid, bystander.pid);
    }
}

static void test_leftovers_kill_asks_first_and_then_insists(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct mock_command command;
    struct mock_command worker;
    struct program run = start_family("kill", &command, &worker);
    stop_process(worker.pid);
    mock_command_exit(command, 0);
    mock_command_expect(worker, SIGTERM);
    succeeded(program_finish(run));
    assert_true(has_exited(worker.pid));
    succeeded(RUN_JOB("p", "-n", "true"));
}

static void test_leftovers_ignore_lets_go(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct result result = RUN_JOB("p", "--leftovers", "ignore", "sh", "-c", "sleep 600 & echo $!");
    assert_string_equal(succeeded(result).err, "");
    succeeded(RUN_JOB("p", "-n", "true"));
    EVENTUALLY(pool_number("p", "members") == 0);
    assert_false(has_exited((pid_t)strtol(result.out, NULL, 10)));
}

static void test_a_killed_wrapper_leaves_the_slot_with_the_job(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct mock_command command;
    struct mock_command worker;
    kill_process(start_family("wait", &command, &worker).pid);
    EXPECT_HOLDS("p", command.pid, 1);
    mock_command_exit(command, 0);
    expect_held_until_the_end_of(worker.pid);
}

static void test_a_killed_command_leaves_the_slot_with_its_worker(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct mock_command command;
    struct mock_command worker;
    struct program run = start_family("wait", &command, &worker);
    kill_process(command.pid);
    assert_int_equal(await_exit(run.pid), SIGKILL);
    expect_held_until_the_end_of(worker.pid);
}

static void test_the_next_holder_learns_that_a_job_was_killed(void **state)
{
    (void)state;
    CREATE("p", "values=database");
    START_RUN("p", "mock-command");
    struct mock_command job = mock_command_await();
    struct child next = waiter("p", 1);
    kill_process(job.pid);
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
    EVENTUALLY(pool_number("p", "reclaimed") == 1);
}

static void test_a_killed_process_group_leaves_the_slot_with_who_escaped(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct program run =
        START("setsid", "slotbag", "run", "p", "sh", "-c", "setsid mock-command & wait");
    struct mock_command worker = mock_command_await();
    assert_int_equal(kill(-run.pid, SIGKILL), 0);
    EVENTUALLY(has_exited(worker.parent));
    expect_held_until_the_end_of(worker.pid);
}

static void test_killing_all_named_slotbag_frees_nothing(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct mock_command command;
    struct mock_command worker;
    struct program run = start_family("wait", &command, &worker);
    kill_all_named_slotbag();
    assert_true(has_exited(run.pid));
    EXPECT_HOLDS("p", command.pid, 1);
    mock_command_exit(command, 0);
    expect_held_until_the_end_of(worker.pid);
}

static void test_killing_by_command_line_frees_nothing_that_lives(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    static const char *const patterns[] = {"slotbag", "train.py"};
    for (size_t i = 0; i < SB_LENGTH(patterns); i++) {
        struct program run = START_RUN("p", "sh", "-c", "mock-command & wait", "train.py");
        struct mock_command worker = mock_command_await();
        EVENTUALLY(signal_descendants_matching("slotbag run", 0) == 1);
        signal_descendants_matching(patterns[i], SIGKILL);
        await_exit(run.pid);
        if (!strcmp(patterns[i], "slotbag"))
            kill_process(worker.parent);
        EVENTUALLY(has_exited(worker.parent));
        expect_held_until_the_end_of(worker.pid);
    }
}

static void test_a_command_with_no_helper_left_keeps_its_slot(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    START_RUN("p", "mock-command");
    struct mock_command job = mock_command_await();
    kill_all_named_slotbag();
    kill_process(job.parent);
    EXPECT_HOLDS("p", job.pid, 1);
    expect_held_until_the_end_of(job.pid);
}

static void test_a_worker_with_no_helper_left_keeps_it_by_its_descriptor(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct program run = START_RUN("p", "sh", "-c", "sleep 600 & echo $!; exec mock-command");
    struct mock_command job = mock_command_await();
    kill_all_named_slotbag();
    kill_process(job.parent);
    kill_process(job.pid);
    expect_held_until_the_end_of((pid_t)strtol(read_file(run.out_path), NULL, 10));
}

static void test_the_wrapper_stands_in_for_a_killed_keeper(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct mock_command command;
    struct mock_command worker;
    struct program run = start_family("wait", &command, &worker);
    kill_process(command.parent);
    kill(run.pid, SIGUSR1);
    mock_command_expect(command, SIGUSR1);
    mock_command_exit(command, 6);
    AWAIT_TEXT(run.err_path, "stays held");
    expect_held_until_the_end_of(worker.pid);
    assert_int_equal(program_finish(run).status, 6);
}

static void test_a_wrapper_killed_as_it_starts_loses_nothing(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct sb_bag bag = map_segment("p");
    const char *alone = format("mkdir %1$s/in && rmdir %1$s/in || echo >%1$s/two", sandbox_root());
    for (useconds_t delay_us = 0; delay_us < 1500; delay_us += 50) {
        struct child before = holder("p", 1);
        struct program run = START_RUN("p", "sh", "-c", alone);
        EVENTUALLY(waiters_in(&bag));
        child_begin(before, step_close, 0);
        usleep(delay_us);
        kill_process(run.pid);
        succeeded(RUN_JOB("p", "sh", "-c", alone));
        kill_process(before.pid);
        EVENTUALLY(pool_number("p", "members") == 0);
    }
    assert_string_equal(read_file(sandbox_path("two")), "");
    assert_whole("p", 1);
}

static void test_a_job_ends_and_the_next_starts_with_the_daemon_killed(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct program first = START_RUN("p", "mock-command");
    struct mock_command job = mock_command_await();
    struct program second = START_RUN("p", "printenv", "SLOTBAG_VALUE");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    kill_process(daemon_pid());
    mock_command_exit(job, 0);
    assert_string_equal(succeeded(program_finish(first)).err, "");
    struct result result = succeeded(program_finish(second));
    assert_string_equal(result.out, "gpu\n");
    assert_string_equal(result.err, "");
    assert_whole("p", 1);
}

static void test_a_daemon_that_a_job_started_is_no_leftover(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    static const char *const policies[] = {"wait", "kill"};
    for (size_t i = 0; i < SB_LENGTH(policies); i++) {
        struct result result = RUN_JOB("p", "--leftovers", policies[i], "sh", "-c",
                                       "slotbag shutdown && slotbag status --json");
        assert_string_equal(succeeded(result).err, "");
        succeeded(RUN_JOB("p", "-n", "true"));
        ASSERT_CONTAINS(result.out, format("{\"daemon\": {\"pid\": %d,", daemon_pid()));
        EVENTUALLY(pool_number("p", "members") == 0);
    }
}

static void test_an_inner_jobs_leftover_keeps_both_slots(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    CREATE("inner", "values=port");
    succeeded(RUN_JOB("p", "slotbag", "run", "inner", "sh", "-c", "mock-command &"));
    struct mock_command left = mock_command_await();
    assert_string_equal(left.value, "port");
    assert_int_equal(pool_number("inner", "held"), 1);
    expect_held_until_the_end_of(left.pid);
    assert_whole("inner", 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_status_shows_the_command_not_the_wrapper),
        JOB_TEST(test_leftovers_keep_the_slot_and_run_says_so),
        JOB_TEST(test_status_and_the_message_name_the_leftovers),
        JOB_TEST(test_the_slot_waits_for_the_last_leftover),
        JOB_TEST(test_leftovers_that_let_go_of_a_pipe_end_it),
        JOB_TEST(test_leftovers_kill_ends_them_before_run_returns),
        JOB_TEST(test_leftovers_kill_asks_first_and_then_insists),
        JOB_TEST(test_leftovers_ignore_lets_go),
        JOB_TEST(test_a_killed_wrapper_leaves_the_slot_with_the_job),
        JOB_TEST(test_a_killed_command_leaves_the_slot_with_its_worker),
        JOB_TEST(test_the_next_holder_learns_that_a_job_was_killed),
        JOB_TEST(test_a_killed_process_group_leaves_the_slot_with_who_escaped),
        JOB_TEST(test_killing_all_named_slotbag_frees_nothing),
        JOB_TEST(test_killing_by_command_line_frees_nothing_that_lives),
        JOB_TEST(test_a_command_with_no_helper_left_keeps_its_slot),
        JOB_TEST(test_a_worker_with_no_helper_left_keeps_it_by_its_descriptor),
        JOB_TEST(test_the_wrapper_stands_in_for_a_killed_keeper),
        JOB_TEST(test_a_wrapper_killed_as_it_starts_loses_nothing),
        JOB_TEST(test_a_job_ends_and_the_next_starts_with_the_daemon_killed),
        JOB_TEST(test_a_daemon_that_a_job_started_is_no_leftover),
        JOB_TEST(test_an_inner_jobs_leftover_keeps_both_slots),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
