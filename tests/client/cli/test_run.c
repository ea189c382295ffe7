/* `slotbag run` behaves as its command would, and holds its slots meanwhile. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "shm/bag_ops.h"
#include "tests/support/mock_command.h"

#define START_AFTER(prepare, ...) program_start(prepare, (const char *const[]){__VA_ARGS__, NULL})

static void test_settings_make_the_pool_on_first_use(void **state)
{
    (void)state;
    struct result first = succeeded(RUN_JOB("p", "--slots", "4", "-w", "30", "--", "echo", "hi"));
    assert_string_equal(first.out, "hi\n");
    assert_string_equal(first.err, "");
    assert_string_equal(succeeded(RUN_JOB("p", "--slots", "4", "true")).err, "");
    ASSERT_CONTAINS(succeeded(RUN_JOB("p", "--slots", "9", "true")).err, "slotbag set");
    expect_failure(RUN_JOB("p", "--values", "a", "echo"), 125, "'p'");
    assert_whole("p", 4);
}

static void test_a_job_leaves_a_buffers_flags_for_its_next_holder(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=8K");
    succeeded(RUN_JOB("p", "true"));
    struct child first = child_start("p");
    assert_int_equal(EXPECT_STEP(first, step_borrow, 0).flags, SLOTBAG_FRESH);
    kill_process(first.pid);
    succeeded(RUN_JOB("p", "true"));
    assert_int_equal(EXPECT_STEP(child_start("p"), step_borrow, 0).flags, SLOTBAG_OWNER_DIED);
}

static void test_first_uses_at_once_share_one_pool(void **state)
{
    (void)state;
    const char *alone = format("mkdir %1$s/in && rmdir %1$s/in", sandbox_root());
    struct program jobs[12];
    for (size_t i = 0; i < SB_LENGTH(jobs); i++)
        jobs[i] = START_RUN("p", "--slots", "1", "sh", "-c", alone);
    for (size_t i = 0; i < SB_LENGTH(jobs); i++)
        assert_string_equal(succeeded(program_finish(jobs[i])).err, "");
    assert_int_equal(pool_number("p", "borrows"), SB_LENGTH(jobs));
}

static void test_the_job_is_told_its_slots(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c", "env=DEVICES");
    struct child other = holder("p", 3);
    const char *show = "echo $DEVICES $SLOTBAG_VALUE $SLOTBAG_INDEX";
    EXPECT_STEP(other, step_return_all, 0);
    assert_string_equal(succeeded(RUN_JOB("p", "--take", "3", "sh", "-c", show)).out,
                        "a,b,c a,b,c 0,1,2\n");
    struct step_result kept = EXPECT_STEP(other, step_borrow, 0);
    const char *rest[] = {"b,c b,c 1,2\n", "a,c a,c 0,2\n", "a,b a,b 0,1\n"};
    assert_string_equal(succeeded(RUN_JOB("p", "--take", "2", "sh", "-c", show)).out,
                        rest[kept.index]);
}

static void test_arguments_and_values_pass_through_no_shell(void **state)
{
    (void)state;
    CREATE("p", "values='$(echo no) `x` \"q\" %s\\n é;*',");
    assert_string_equal(
        succeeded(RUN_JOB("p", "--", "printf", "[%s]", "a b", "", "$HOME", "*", "--", "-n", "\n"))
            .out,
        "[a b][][$HOME][*][--][-n][\n]");
    assert_string_equal(succeeded(RUN_JOB("p", "printf", "[%s]", "--take", "--help")).out,
                        "[--take][--help]");
    assert_string_equal(succeeded(RUN_JOB("p", "printenv", "SLOTBAG_VALUE")).out,
                        "$(echo no) `x` \"q\" %s\\n é;*\n");
}

static void test_it_exits_as_its_command_did(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    static const int statuses[] = {0, 1, 75, 125, 127, 130, 255};
    for (size_t i = 0; i < SB_LENGTH(statuses); i++) {
        struct program run = START_RUN("p", "sh", "-c", format("exit %d", statuses[i]));
        assert_int_equal(await_exit(run.pid), W_EXITCODE(statuses[i], 0));
        assert_string_equal(read_file(run.err_path), "");
    }
    /* A shell ends a loop only if its child died of SIGINT, not if that exited with 130. */
    const int signals[] = {SIGINT, SIGTERM, SIGKILL, SIGSEGV, SIGPIPE, SIGRTMIN};
    for (size_t i = 0; i < SB_LENGTH(signals); i++) {
        const char *script = format("ulimit -c 0; kill -%d $$", signals[i]);
        struct program run = START_RUN("p", "env", "--default-signal", "sh", "-c", script);
        assert_int_equal(await_exit(run.pid) & ~WCOREFLAG, signals[i]);
    }
}

static void test_a_command_that_cannot_run_gives_126_or_127_and_its_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    const char *script = sandbox_path("not-executable");
    write_file(script, "echo ran\n");
    const char *closed = sandbox_path("closed");
    assert_int_equal(mkdir(closed, 0), 0);
    setenv("PATH", format("%s:%s", closed, getenv("PATH")), true);
    expect_failure(RUN_JOB("p", "-n", "not-executable"), 126, "Permission denied");
    expect_failure(RUN_JOB("p", "-n", "no-such-command"), 127, "'no-such-command'");
    expect_failure(RUN_JOB("p", "-n", ""), 127, "''");
    expect_failure(RUN_JOB("p", "-n", script), 126, "Permission denied");
    expect_failure(RUN_JOB("p", "-n", "/"), 126, "'/'");
    assert_whole("p", 1);
}

static void test_its_own_failures_give_125_and_run_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    expect_failure(RUN_JOB("p"), 125, "command is missing");
    expect_failure(RUN_JOB("--", "echo"), 125, "name is missing");
    expect_failure(RUN_JOB("absent", "echo"), 125, "no pool 'absent'");
    expect_failure(RUN_JOB("p", "--take", "3", "echo"), 125, "only 2 slots");
    expect_failure(RUN_JOB("p", "-n", "-w", "1", "echo"), 125, "-n");
    static const char *const mistakes[][2] = {
        {"--take", "0"}, {"--take", "-1"},       {"--take", "two"}, {"-w", "soon"},
        {"-w", "-1"},    {"-w", "99999999999"},  {"-E", "256"},     {"-E", ""},
        {"--tkae", "1"}, {"--leftovers", "eat"},
    };
    for (size_t i = 0; i < SB_LENGTH(mistakes); i++)
        expect_failure(RUN_JOB("p", mistakes[i][0], mistakes[i][1], "echo"), 125, mistakes[i][0]);
    assert_int_equal(pool_number("p", "borrows"), 0);
}

static void test_giving_up_gives_75_or_the_chosen_code(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child other = holder("p", 1);
    expect_failure(RUN_JOB("p", "--take", "2", "-n", "echo"), 75, "1 of 2 slots held");
    EXPECT_STEP(other, step_borrow, 0);
    expect_failure(RUN_JOB("p", "-w", "0", "echo"), 75, "'p'");
    expect_failure(RUN_JOB("p", "-n", "-E", "0", "echo"), 0, "'p'");
    int64_t start_ns = sb_now_ns();
    expect_failure(RUN_JOB("p", "-w", "0.15", "-E", "9", "echo"), 9, "timed out");
    assert_true(sb_now_ns() - start_ns >= 150 * SB_MS);
    expect_whole_after(other, "p", 2);
}

static void test_the_slot_is_free_when_run_returns(void **state)
{
    (void)state;
    CREATE("p", "values=only");
    struct sb_bag bag = map_segment("p");
    static const char *const endings[] = {"true", "kill -9 $$", "true & wait"};
    for (size_t round = 0; round < 30; round++) {
        const char *ending = endings[round % SB_LENGTH(endings)];
        assert_string_equal(RUN_JOB("p", "-n", "sh", "-c", ending).err, "");
        assert_int_equal(sb_count_usage(&bag).held, 0);
    }
}

static void test_a_job_that_would_wait_for_itself_fails_at_once(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    CREATE("q", "slots=1");
    succeeded(RUN_JOB("p", "slotbag", "run", "p", "true"));
    succeeded(RUN_JOB("q", "slotbag", "run", "p", "--take", "2", "true"));
    static const char *const scripts[] = {
        "slotbag run p --take 2 echo",
        "slotbag run p slotbag run p echo",
        "slotbag run q setsid -w slotbag run p --take 2 echo",
        "env -i SLOTBAG_DIR=$SLOTBAG_DIR $(command -v slotbag) run p --take 2 echo",
    };
    for (size_t i = 0; i < SB_LENGTH(scripts); i++)
        expect_failure(RUN_JOB("p", "sh", "-c", scripts[i]), 125, "inside a job");
    assert_whole("p", 2);
}

static void test_jobs_start_in_the_order_in_which_they_asked(void **state)
{
    (void)state;
    CREATE("p", "slots=3");
    struct child first = holder("p", 2);
    /* The singles would fit beside the holder, and must wait all the same. */
    static const char *const takes[] = {"3", "1", "3", "2", "2", "3", "1", "3"};
    const char *order = sandbox_path("order");
    struct program jobs[SB_LENGTH(takes)];
    for (size_t i = 0; i < SB_LENGTH(takes); i++) {
        jobs[i] = START_RUN("p", "--take", takes[i], "sh", "-c", format("echo %zu >>%s", i, order));
        EVENTUALLY(pool_number("p", "waiting") == (long long)i + 1);
    }
    assert_int_equal(RUN_JOB("p", "-n", "true").status, 75);
    EXPECT_STEP(first, step_return_all, 0);
    for (size_t i = 0; i < SB_LENGTH(jobs); i++)
        succeeded(program_finish(jobs[i]));
    assert_string_equal(read_file(order), "0\n1\n2\n3\n4\n5\n6\n7\n");
}

static void test_a_signal_ends_a_wait_and_the_command_never_runs(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child other = holder("p", 1);
    struct program run = START_RUN("p", "echo", "ran");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    kill(run.pid, SIGTERM);
    assert_int_equal(await_exit(run.pid), SIGTERM);
    expect_whole_after(other, "p", 1);
    assert_string_equal(read_file(run.out_path), "");
}

static void test_a_waiting_job_hears_that_its_pool_is_gone(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program running = START_RUN("p", "mock-command");
    struct mock_command job = mock_command_await();
    struct program queued = START_RUN("p", "echo");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    expect_failure(program_finish(queued), 125, "destroyed");
    mock_command_exit(job, 4);
    assert_int_equal(program_finish(running).status, 4);
}

static void be_unusual(void)
{
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGHUP, SIG_IGN);
    signal(SIGCHLD, SIG_IGN);
    umask(027);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, 64});
    dup2(open("/dev/zero", O_RDONLY | O_CLOEXEC), 9);
    assert_int_equal(chdir("/dev"), 0);
}

static void test_the_command_inherits_what_run_did(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    static const char *const questions[][4] = {
        {"grep", "-E", "^(Umask|SigBlk|SigIgn|ShdPnd|NSpgid|NSsid|NoNewPrivs)",
         "/proc/self/status"},
        {"readlink", "/proc/self/cwd", "/proc/self/fd/0", "/proc/self/fd/9"},
        {"grep", "-v", "file locks", "/proc/self/limits"},
        {"sh", "-c", "env | grep -Ev '^SLOTBAG_(VALUE=|INDEX=|HELD_)'"},
    };
    for (size_t i = 0; i < SB_LENGTH(questions); i++) {
        const char *const *words = questions[i];
        struct program direct = START_AFTER(be_unusual, words[0], words[1], words[2], words[3]);
        struct program job =
            START_AFTER(be_unusual, "slotbag", "run", "p", words[0], words[1], words[2], words[3]);
        assert_string_equal(succeeded(program_finish(job)).out,
                            succeeded(program_finish(direct)).out);
    }
}

static void test_the_standard_streams_are_the_commands(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct result result = RUN("sh", "-c", "echo in | slotbag run p sh -c 'cat; echo err >&2'");
    assert_string_equal(result.out, "in\n");
    assert_string_equal(result.err, "err\n");
    result = RUN("env", "--default-signal", "bash", "-c",
                 "slotbag run p yes | head -1; echo ${PIPESTATUS[0]}");
    assert_string_equal(result.out, format("y\n%d\n", 128 + SIGPIPE));
}

static void test_a_pipe_ends_when_the_command_closes_it(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    START("bash", "-c", format("exec slotbag run p mock-command >&%d", ends[1]));
    close(ends[1]);
    SB_AUTO_CLOSE int reading = ends[0];
    struct mock_command job = mock_command_await();
    struct pollfd ended = {.fd = reading};
    assert_int_equal(poll(&ended, 1, DEADLINE_MS), 1);
    EXPECT_HOLDS("p", job.pid, 1);
}

static void test_closed_streams_stay_closed_and_harm_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    const char *add_up_the_closed =
        "n=0; for fd in 0 1 2; do [ -e /proc/$$/fd/$fd ] || n=$((n + (1 << fd))); done; exit $n";
    for (int closed = 1; closed < 8; closed++) {
        const char *script = format("exec slotbag run p \"$@\" %s %s %s", closed & 1 ? "<&-" : "",
                                    closed & 2 ? ">&-" : "", closed & 4 ? "2>&-" : "");
        assert_int_equal(RUN("sh", "-c", script, "sh", "sh", "-c", add_up_the_closed).status,
                         closed);
        assert_int_equal(RUN("sh", "-c", script, "sh", "no-such-command").status, 127);
    }
    assert_whole("p", 1);
}

static void lead_a_group(void)
{
    setpgid(0, 0);
    signal(SIGTSTP, SIG_DFL);
}

static void test_each_signal_reaches_the_command_once(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program run = START_AFTER(lead_a_group, "slotbag", "run", "p", "mock-command");
    struct mock_command job = mock_command_await();
    const int signals[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGUSR1,  SIGUSR2,
                           SIGPIPE, SIGALRM, SIGTERM, SIGWINCH, SIGRTMIN};
    const pid_t targets[] = {run.pid, -run.pid, run.pid, job.pid};
    for (size_t i = 0; i < SB_LENGTH(signals); i++) {
        for (size_t target = 0; target < SB_LENGTH(targets); target++) {
            kill(targets[target], signals[i]);
            mock_command_expect(job, signals[i]);
            mock_command_expect_no_more(job, run.pid);
        }
    }
    EXPECT_HOLDS("p", job.pid, 1);
    mock_command_exit(job, 3);
    assert_int_equal(program_finish(run).status, 3);
}

static void test_a_queued_signal_keeps_its_value(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program run = START_RUN("p", "mock-command");
    struct mock_command job = mock_command_await();
    for (int value = 1; value <= 3; value++)
        sigqueue(run.pid, SIGRTMIN, (union sigval){.sival_int = value});
    for (int value = 1; value <= 3; value++)
        assert_int_equal(mock_command_expect(job, SIGRTMIN), value);
}

static void test_a_signal_sent_by_command_line_arrives_once(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program run = START_RUN("p", "--", "mock-command", "train.py");
    struct mock_command job = mock_command_await();
    EVENTUALLY(signal_descendants_matching("slotbag run", 0) == 1);
    static const char *const patterns[] = {"train.py", "slotbag run p", "slotbag"};
    for (size_t i = 0; i < SB_LENGTH(patterns); i++) {
        signal_descendants_matching(patterns[i], SIGTERM);
        mock_command_expect(job, SIGTERM);
        mock_command_expect_no_more(job, run.pid);
    }
}

static void test_it_stops_and_continues_with_its_command(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program run = START_AFTER(lead_a_group, "slotbag", "run", "p", "mock-command");
    struct mock_command job = mock_command_await();
    const struct {
        int signal;
        pid_t to;
    } stops[] = {{SIGTSTP, run.pid},
                 {SIGTSTP, job.pid},
                 {SIGSTOP, job.pid},
                 {SIGSTOP, -run.pid},
                 {SIGTSTP, -run.pid}};
    for (size_t i = 0; i < SB_LENGTH(stops); i++) {
        int status = 0;
        kill(stops[i].to, stops[i].signal);
        EVENTUALLY(waitpid(run.pid, &status, WNOHANG | WUNTRACED) == run.pid);
        assert_int_equal(status, W_STOPCODE(stops[i].signal));
        EVENTUALLY(is_stopped(job.pid));
        EXPECT_HOLDS("p", job.pid, 1);
        kill(stops[i].to, SIGCONT);
        mock_command_expect_no_more(job, run.pid);
    }
    mock_command_exit(job, 0);
    succeeded(program_finish(run));
}

static void test_a_command_that_is_killed_while_stopped_ends_run(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program run = START_AFTER(lead_a_group, "slotbag", "run", "p", "mock-command");
    struct mock_command job = mock_command_await();
    stop_process(job.pid);
    EVENTUALLY(is_stopped(run.pid));
    kill_process(job.pid);
    assert_int_equal(await_exit(run.pid), SIGKILL);
    assert_whole("p", 1);
}

static void test_not_waiting_still_gets_a_slot_that_has_to_be_made(void **state)
{
    (void)state;
    CREATE("made", "slots=1", "create=echo thing", "reset=true");
    for (int round = 0; round < 2; round++)
        assert_string_equal(succeeded(RUN_JOB("made", "-n", "printenv", "SLOTBAG_VALUE")).out,
                            "thing\n");
    holder("made", 1);
    assert_int_equal(RUN_JOB("made", "-n", "true").status, 75);

    CREATE("broken", "slots=1", "create=echo no room >&2; false");
    struct result refused = RUN_JOB("broken", "-n", "true");
    assert_int_equal(refused.status, 75);
    ASSERT_CONTAINS(refused.err, "no room");
}

static void test_a_command_that_left_the_group_still_gets_a_timeouts_signal(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct program timeout =
        START("timeout", "600", "slotbag", "run", "p", "setsid", "mock-command");
    struct mock_command job = mock_command_await();
    kill(-timeout.pid, SIGUSR1);
    mock_command_expect(job, SIGUSR1);
}

static void test_a_nested_job_goes_before_those_that_wait_for_its_parent(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct program outer = START_RUN("p", "sh", "-c", "mock-command && slotbag run p true");
    struct mock_command pause = mock_command_await();
    struct child both = waiter("p", 2);
    mock_command_exit(pause, 0);
    succeeded(program_finish(outer));
    ASSERT_OK(child_finish(both).rc);
}

static void test_a_queued_job_outwaits_a_stopped_daemon_and_a_timed_one_gives_up(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct program queued = START_RUN("p", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    ASSERT_OK(child_do(first, step_return, 0).rc);

    assert_int_equal(RUN_JOB("p", "-w", "1.5", "true").status, 75);
    continue_process(daemon);
    succeeded(program_finish(queued));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_settings_make_the_pool_on_first_use),
        JOB_TEST(test_first_uses_at_once_share_one_pool),
        JOB_TEST(test_a_job_leaves_a_buffers_flags_for_its_next_holder),
        JOB_TEST(test_the_job_is_told_its_slots),
        JOB_TEST(test_arguments_and_values_pass_through_no_shell),
        JOB_TEST(test_it_exits_as_its_command_did),
        JOB_TEST(test_a_command_that_cannot_run_gives_126_or_127_and_its_slot),
        JOB_TEST(test_its_own_failures_give_125_and_run_nothing),
        JOB_TEST(test_giving_up_gives_75_or_the_chosen_code),
        JOB_TEST(test_the_slot_is_free_when_run_returns),
        JOB_TEST(test_a_job_that_would_wait_for_itself_fails_at_once),
        JOB_TEST(test_jobs_start_in_the_order_in_which_they_asked),
        JOB_TEST(test_a_signal_ends_a_wait_and_the_command_never_runs),
        JOB_TEST(test_a_waiting_job_hears_that_its_pool_is_gone),
        JOB_TEST(test_the_command_inherits_what_run_did),
        JOB_TEST(test_the_standard_streams_are_the_commands),
        JOB_TEST(test_a_pipe_ends_when_the_command_closes_it),
        JOB_TEST(test_closed_streams_stay_closed_and_harm_nothing),
        JOB_TEST(test_each_signal_reaches_the_command_once),
        JOB_TEST(test_a_queued_signal_keeps_its_value),
        JOB_TEST(test_a_signal_sent_by_command_line_arrives_once),
        JOB_TEST(test_it_stops_and_continues_with_its_command),
        JOB_TEST(test_a_command_that_is_killed_while_stopped_ends_run),
        JOB_TEST(test_not_waiting_still_gets_a_slot_that_has_to_be_made),
        JOB_TEST(test_a_command_that_left_the_group_still_gets_a_timeouts_signal),
        JOB_TEST(test_a_nested_job_goes_before_those_that_wait_for_its_parent),
        JOB_TEST(test_a_queued_job_outwaits_a_stopped_daemon_and_a_timed_one_gives_up),
    };
    return RUN_ONCE(tests);
}
