/* `slotbag run` on a real terminal, under an interactive shell or with none. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

#include "tests/support/expect.h"
#include "tests/support/mock_command.h"

#define CTRL_C "\003"
#define CTRL_D "\004"
#define CTRL_Z "\032"
#define CTRL_BACKSLASH "\034"
#define ERASE "\r\033[K"
#define PROMPT "ready> "

static struct {
    int master;
    char unread[1 << 16];
} terminal = {.master = -1};

static void hang_up(void *unused)
{
    (void)unused;
    sb_close(&terminal.master);
}

static void resize(unsigned short columns)
{
    struct winsize window = {.ws_row = 24, .ws_col = columns};
    assert_int_equal(ioctl(terminal.master, TIOCSWINSZ, &window), 0);
}

static void log_in(void)
{
    setsid();
    int slave = open(ptsname(terminal.master), O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(slave, fd);
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    setenv("PS1", PROMPT, true);
    setenv("HISTFILE", "", true);
    setenv("LC_ALL", "C", true);
    unsetenv("PROMPT_COMMAND");
}

/* Gives the PID of the session's leader. */
static pid_t start_session(const char *const arguments[])
{
    terminal.unread[0] = '\0';
    terminal.master = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (terminal.master < 0 || unlockpt(terminal.master) < 0)
        lacking("pseudo-terminals");
    at_test_end(hang_up, NULL);
    resize(200);
    return program_start(log_in, arguments).pid;
}

/* Reads on until the text has been shown, and gives what came before it. */
static char *see(const char *text)
{
    char *found = NULL;
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    while (!(found = strstr(terminal.unread, text))) {
        size_t used = strlen(terminal.unread);
        struct pollfd output = {.fd = terminal.master, .events = POLLIN};
        ssize_t length = 0;
        if (sb_now_ns() < give_up_ns && poll(&output, 1, DEADLINE_MS) > 0)
            length = read(output.fd, terminal.unread + used, sizeof(terminal.unread) - used - 1);
        if (length <= 0)
            fail_msg("\"%s\" never came, after:\n%.900s", text, terminal.unread);
        terminal.unread[used + (size_t)length] = '\0';
    }
    char *before = format("%.*s", (int)(found - terminal.unread), terminal.unread);
    found += strlen(text);
    memmove(terminal.unread, found, strlen(found) + 1);
    return before;
}

static void press(const char *keys)
{
    assert_int_equal(write(terminal.master, keys, strlen(keys)), strlen(keys));
}

/* Types a line, and reads past its echo. */
static void enter(const char *line)
{
    press(format("%s\n", line));
    see(format("%s\r\n", line));
}

static char *ask(const char *line)
{
    enter(line);
    return see(PROMPT);
}

static void expect_status(int status)
{
    ASSERT_CONTAINS(ask("echo status=$?."), format("status=%d.", status));
}

/* With a pool "p" of one slot. */
static pid_t start_shell(void)
{
    CREATE("p", "values=gpu");
    pid_t shell = start_session((const char *[]){"bash", "--norc", "--noediting", "-i", NULL});
    see(PROMPT);
    return shell;
}

static pid_t foreground(void)
{
    return tcgetpgrp(terminal.master);
}

static void test_each_key_signals_once_and_a_clean_up_keeps_its_token(void **state)
{
    (void)state;
    start_shell();
    enter("slotbag run p -- mock-command");
    struct mock_command job = mock_command_await();
    for (unsigned short round = 0; round < 10; round++) {
        press(CTRL_C);
        mock_command_expect(job, SIGINT);
        mock_command_expect_no_more(job, foreground());
        press(CTRL_BACKSLASH);
        mock_command_expect(job, SIGQUIT);
        resize(80 + round);
        mock_command_expect(job, SIGWINCH);
        mock_command_expect_no_more(job, foreground());
    }
    EXPECT_HOLDS("p", job.pid, 1);
    mock_command_exit(job, 7);
    see(PROMPT);
    expect_status(7);
    assert_whole("p", 1);
}

static void test_ctrl_c_signals_once_through_two_runs(void **state)
{
    (void)state;
    start_shell();
    enter("slotbag run p -- slotbag run q --slots 1 -- mock-command");
    struct mock_command job = mock_command_await();
    press(CTRL_C);
    mock_command_expect(job, SIGINT);
    mock_command_expect_no_more(job, foreground());
}

static void test_ctrl_c_ends_a_scripts_loop(void **state)
{
    (void)state;
    start_shell();
    enter("bash -c 'for i in 1 2; do slotbag run p -- sed -u s/^/$i:/; done'");
    press("line\n");
    see("1:line");
    press(CTRL_C);
    assert_null(strstr(see(PROMPT), "slotbag"));
    expect_status(128 + SIGINT);
    assert_int_equal(pool_number("p", "borrows"), 1);
    assert_whole("p", 1);
}

static void test_ctrl_z_bg_and_fg_move_the_whole_job(void **state)
{
    (void)state;
    start_shell();
    enter("slotbag run p -- mock-command");
    struct mock_command job = mock_command_await();
    pid_t run = foreground();
    for (int round = 0; round < 5; round++) {
        press(CTRL_Z);
        ASSERT_CONTAINS(see(PROMPT), "Stopped");
        assert_true(is_stopped(job.pid));
        expect_status(128 + SIGTSTP);
        EXPECT_HOLDS("p", job.pid, 1);
        if (round % 2) {
            ask("bg");
            mock_command_expect_no_more(job, run);
            ASSERT_CONTAINS(ask("jobs"), "Running");
        }
        enter("fg");
        EVENTUALLY(foreground() == run);
        mock_command_expect_no_more(job, run);
    }
    mock_command_exit(job, 5);
    see(PROMPT);
    expect_status(5);
}

static void test_a_background_job_that_reads_stops_until_fg(void **state)
{
    (void)state;
    start_shell();
    ask("slotbag run p -- sed -u s/^/got:/ &");
    EVENTUALLY(strstr(ask("jobs -l"), "Stopped (tty input)"));
    enter("fg");
    press("line\n");
    see("got:line");
    press(CTRL_D);
    see(PROMPT);
    expect_status(0);
}

static void test_the_shells_kill_reaches_a_stopped_job_once(void **state)
{
    (void)state;
    start_shell();
    enter("slotbag run p -- mock-command");
    struct mock_command job = mock_command_await();
    pid_t run = foreground();
    press(CTRL_Z);
    see(PROMPT);
    ask("kill %1");
    mock_command_expect(job, SIGTERM);
    mock_command_expect_no_more(job, run);
    ask("kill -9 %1");
    assert_whole("p", 1);
    assert_true(has_exited(job.pid));
}

static void test_the_rest_of_a_pipeline_keeps_the_terminal(void **state)
{
    (void)state;
    start_shell();
    enter("slotbag run p -- mock-command | sed -u s/^/got:/ /dev/tty");
    mock_command_await();
    press("line\n");
    see("got:line");
}

static void test_a_shell_as_the_job_has_job_control(void **state)
{
    (void)state;
    start_shell();
    ask("slotbag run p -- bash --norc --noediting");
    enter("mock-command");
    struct mock_command inner = mock_command_await();
    assert_string_equal(inner.value, "gpu");
    press(CTRL_Z);
    ASSERT_CONTAINS(see(PROMPT), "Stopped");
    enter("fg");
    mock_command_exit(inner, 0);
    see(PROMPT);
    ask("exit 9");
    expect_status(9);
    assert_whole("p", 1);
}

static void test_the_keys_reach_a_command_that_makes_its_own_group(void **state)
{
    (void)state;
    start_shell();
    enter("slotbag run p -- timeout 600 mock-command");
    struct mock_command job = mock_command_await();
    press(CTRL_Z);
    ASSERT_CONTAINS(see(PROMPT), "Stopped");
    EVENTUALLY(is_stopped(job.pid));
    enter("fg");
    EVENTUALLY(!is_stopped(job.pid));
    press(CTRL_C);
    mock_command_expect(job, SIGINT);
}

static void test_a_hang_up_reaches_a_job_with_no_shell_once(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    pid_t run = start_session((const char *[]){"slotbag", "run", "p", "mock-command", NULL});
    struct mock_command job = mock_command_await();
    press(CTRL_Z CTRL_C); /* with no shell to continue it, nothing stops */
    mock_command_expect(job, SIGINT);
    hang_up(NULL);
    mock_command_expect(job, SIGHUP);
    mock_command_expect_no_more(job, run);
    EXPECT_HOLDS("p", job.pid, 1);
    mock_command_exit(job, 2);
    assert_int_equal(await_exit(run), W_EXITCODE(2, 0));
}

static void test_a_hang_up_ends_jobs_and_waits_but_not_under_nohup(void **state)
{
    (void)state;
    pid_t shell = start_shell();
    CREATE("q", "slots=1");
    ask("nohup slotbag run q -- sh -c 'mock-command; exec sleep 600' >/dev/null 2>&1 &");
    struct mock_command immune = mock_command_await();
    mock_command_exit(immune, 0);
    ask("slotbag run q -- true &");
    EVENTUALLY(pool_number("q", "waiting") == 1);
    enter("slotbag run p -- sh -c 'echo $SLOTBAG_VALUE; exec sleep 600'");
    see("gpu");

    hang_up(NULL);

    await_exit(shell);
    assert_whole("p", 1);
    EVENTUALLY(pool_number("q", "waiting") == 0);
    EXPECT_HOLDS("q", immune.parent, 1);
}

static void test_a_stopped_job_does_not_outlast_a_killed_shell(void **state)
{
    (void)state;
    pid_t shell = start_shell();
    enter("slotbag run p -- sh -c 'echo $SLOTBAG_VALUE; exec sleep 600'");
    see("gpu");
    press(CTRL_Z);
    see(PROMPT);
    kill_process(shell);
    assert_whole("p", 1);
}

static void test_a_long_wait_shows_one_updating_line(void **state)
{
    (void)state;
    start_shell();
    struct child owner = holder("p", 1);
    EXPECT_STEP(owner, step_rename, "train\033[2J\n");
    struct child ahead = waiter("p", 1);
    int64_t start_ns = sb_now_ns();
    enter("slotbag run p -- echo started");

    assert_string_equal(see(ERASE), "");
    assert_true(sb_now_ns() - start_ns >= SB_SECOND);
    char *shown = see(format("2 of 2 in line; held by train\\x1b[2J\\x0a (%d)", owner.pid));
    kill_process(ahead.pid);
    shown = format("%s%s", shown, see("1 of 1 in line"));
    EXPECT_STEP(owner, step_return, 0);
    shown = format("%s%s", shown, see(ERASE "started\r\n"));
    assert_null(strchr(shown, '\n'));
}

static void test_the_line_fits_the_window_and_ctrl_c_erases_it(void **state)
{
    (void)state;
    start_shell();
    holder("p", 1);
    resize(30);
    enter("slotbag run p -- true");
    see(ERASE);
    assert_in_range(strlen(see(ERASE)), 10, 29);
    press(CTRL_C);
    char *last = see(PROMPT);
    ASSERT_CONTAINS(last, ERASE);
    assert_null(strstr(strrchr(last, '\033'), "waiting"));
    expect_status(128 + SIGINT);
}

static void test_a_wait_is_silent_in_a_pipe_or_the_background(void **state)
{
    (void)state;
    start_shell();
    struct child owner = holder("p", 1);
    const char *log = sandbox_path("log");
    ask("slotbag run p true &");
    enter(format("slotbag run p true | slotbag run p true 2>%s", log));
    EVENTUALLY(pool_number("p", "waiting") == 3);
    assert_int_equal(RUN_JOB("p", "-w", "1.5", "true").status, 75); /* time enough to speak */
    EXPECT_STEP(owner, step_return, 0);
    assert_null(strstr(see(PROMPT), "waiting"));
    assert_string_equal(read_file(log), "");
}

static void test_a_suspended_wait_holds_up_nobody_and_goes_on(void **state)
{
    (void)state;
    start_shell();
    struct child owner = holder("p", 1);
    enter("slotbag run p -- printenv SLOTBAG_VALUE");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    press(CTRL_Z);
    ASSERT_CONTAINS(see(PROMPT), "Stopped");
    EXPECT_STEP(owner, step_return, 0);
    succeeded(RUN_JOB("p", "true"));
    ASSERT_CONTAINS(ask("fg"), "gpu\r\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        JOB_TEST(test_each_key_signals_once_and_a_clean_up_keeps_its_token),
        JOB_TEST(test_ctrl_c_signals_once_through_two_runs),
        JOB_TEST(test_ctrl_c_ends_a_scripts_loop),
        JOB_TEST(test_ctrl_z_bg_and_fg_move_the_whole_job),
        JOB_TEST(test_a_background_job_that_reads_stops_until_fg),
        JOB_TEST(test_the_shells_kill_reaches_a_stopped_job_once),
        JOB_TEST(test_the_rest_of_a_pipeline_keeps_the_terminal),
        JOB_TEST(test_a_shell_as_the_job_has_job_control),
        JOB_TEST(test_the_keys_reach_a_command_that_makes_its_own_group),
        JOB_TEST(test_a_hang_up_reaches_a_job_with_no_shell_once),
        JOB_TEST(test_a_hang_up_ends_jobs_and_waits_but_not_under_nohup),
        JOB_TEST(test_a_stopped_job_does_not_outlast_a_killed_shell),
        JOB_TEST(test_a_long_wait_shows_one_updating_line),
        JOB_TEST(test_the_line_fits_the_window_and_ctrl_c_erases_it),
        JOB_TEST(test_a_wait_is_silent_in_a_pipe_or_the_background),
        JOB_TEST(test_a_suspended_wait_holds_up_nobody_and_goes_on),
    };
    return RUN_ONCE(tests);
}
