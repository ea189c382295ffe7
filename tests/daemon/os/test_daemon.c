/* How the daemon starts, idles, refuses and stops. */
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/personality.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "common/control.h"
#include "common/proc.h"
#include "common/run_dir.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"

static int step_create(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return slotbag_create("p", (const char *const[]){"slots=8", NULL});
}

static int step_race_to_create(struct child_state *state, long go)
{
    TEMP_FAILURE_RETRY(poll(&(struct pollfd){.fd = (int)go, .events = POLLIN}, 1, -1));
    int rc = step_create(state, 0);
    rc = rc < 0 ? rc : step_open(state, (long)"p");
    return rc < 0 ? rc : step_borrow(state, 0);
}

/* Detached daemons become children of the test, which is their subreaper. */
static size_t living_daemons(void)
{
    size_t count = 0;
    char *at = read_file(format("/proc/self/task/%d/children", getpid()));
    for (pid_t pid = 0; (pid = (pid_t)strtol(at, &at, 10)) > 0;) {
        struct sb_proc proc;
        count += sb_proc_read(pid, &proc) && !proc.zombie && !strcmp(proc.comm, "slotbagd");
    }
    return count;
}

static void test_clients_that_race_to_start_it_get_one_daemon(void **state)
{
    (void)state;
    int go[2];
    assert_int_equal(pipe2(go, O_CLOEXEC), 0);
    struct child racers[8];
    for (size_t i = 0; i < SB_LENGTH(racers); i++) {
        racers[i] = child_start(NULL);
        child_begin(racers[i], step_race_to_create, go[0]);
    }
    assert_int_equal(write(go[1], "", 1), 1);
    close(go[0]);
    close(go[1]);

    unsigned granted = 0;
    for (size_t i = 0; i < SB_LENGTH(racers); i++)
        granted |= 1u << EXPECT_DONE(racers[i]).index;
    assert_int_equal(granted, 0xff);
    EVENTUALLY(living_daemons() == 1);
    assert_int_equal(count_of(daemon_log(), "is ready"), 1);
    assert_int_equal(count_of(daemon_log(), "pool p: made"), 1);
}

static int step_start_it_entangled(struct child_state *state, long output)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGTERM, SIG_IGN);
    assert_true(setsid() > 0 && chdir(sandbox_root()) == 0);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2((int)output, fd);
    int rc = step_create(state, 0);
    return rc == 0 && waitpid(-1, NULL, WNOHANG) >= 0 ? -EEXIST : rc;
}

static void test_a_daemon_keeps_nothing_of_whoever_started_it(void **state)
{
    (void)state;
    int output[2];
    assert_int_equal(pipe(output), 0);
    SB_AUTO_CLOSE int reader = output[0];
    struct child starter = child_start(NULL);
    close(output[1]);
    EXPECT_STEP(starter, step_start_it_entangled, output[1]);
    pid_t daemon = daemon_pid();

    assert_int_not_equal(getsid(daemon), starter.pid);
    assert_int_not_equal(getpgid(daemon), starter.pid);
    char directory[PATH_MAX];
    assert_string_equal(realpath(format("/proc/%d/cwd", daemon), directory), "/");

    /* A shell that reads the starter's output must see its end, and nothing before. */
    kill_process(starter.pid);
    struct pollfd ended = {.fd = reader, .events = POLLIN};
    assert_int_equal(poll(&ended, 1, DEADLINE_MS), 1);
    assert_int_equal(ended.revents, POLLHUP);

    assert_int_equal(kill(daemon, SIGHUP), 0);
    assert_int_equal(daemon_pid(), daemon);
    assert_int_equal(kill(daemon, SIGTERM), 0);
    assert_int_equal(await_exit(daemon), 0);
}

static int step_close_standard_streams(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return close_range(STDIN_FILENO, STDERR_FILENO, 0);
}

static int step_ignore_children(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return signal(SIGCHLD, SIG_IGN) == SIG_ERR ? -errno : 0;
}

static void test_a_client_that_is_itself_a_daemon_can_start_it(void **state)
{
    (void)state;
    struct child starter = child_start(NULL);
    EXPECT_STEP(starter, step_close_standard_streams, 0);
    EXPECT_STEP(starter, step_ignore_children, 0);
    EXPECT_STEP(starter, step_create, 0);
    assert_whole("p", 8);
    EXPECT_LOG("pool p: made");
}

static void test_by_hand_it_stays_in_the_foreground_and_alone(void **state)
{
    (void)state;
    struct program daemon = START(built("bin/slotbagd"));
    AWAIT_TEXT(daemon.err_path, "is ready");
    assert_int_equal(daemon_pid(), daemon.pid);

    struct result second = RUN(built("bin/slotbagd"));
    assert_int_equal(second.status, 1);
    ASSERT_CONTAINS(second.err, "already running");
    assert_int_equal(daemon_pid(), daemon.pid);

    kill(daemon.pid, SIGINT);
    ASSERT_CONTAINS(succeeded(program_finish(daemon)).err, "stopping, on SIGINT");
    assert_null(strstr(names_in(bag_path("")), SB_SOCKET_FILE));
}

static void test_its_options_are_explained_and_checked(void **state)
{
    (void)state;
    const char *daemon = built("bin/slotbagd");
    ASSERT_CONTAINS(succeeded(RUN(daemon, "--help")).out, "Usage: slotbagd");
    assert_string_equal(succeeded(RUN(daemon, "--version")).out, "slotbagd " SLOTBAG_VERSION "\n");
    assert_int_equal(RUN(daemon, "--colour").status, 2);
    assert_int_equal(RUN(daemon, "start").status, 2);
    assert_string_equal(names_in(sandbox_root()), "");
}

static long wake_ups(pid_t pid)
{
    static const char field[] = "\nvoluntary_ctxt_switches:";
    const char *line = strstr(read_file(format("/proc/%d/status", pid)), field);
    assert_non_null(line);
    return line ? strtol(line + strlen(field), NULL, 10) : 0;
}

static int64_t cpu_used_ns(pid_t pid)
{
    clockid_t clock = 0;
    struct timespec used = {0};
    assert_int_equal(clock_getcpuclockid(pid, &clock), 0);
    assert_int_equal(clock_gettime(clock, &used), 0);
    return used.tv_sec * SB_SECOND + used.tv_nsec;
}

/* By rates, so that a slow machine only widens the allowance. */
static void assert_idle(long wake_ups_a_second)
{
    pid_t daemon = daemon_pid();
    int64_t began_ns = sb_now_ns();
    long woken = wake_ups(daemon);
    int64_t used_ns = cpu_used_ns(daemon);
    sleep(1);
    woken = wake_ups(daemon) - woken;
    used_ns = cpu_used_ns(daemon) - used_ns;
    int64_t elapsed_ns = sb_now_ns() - began_ns;
    assert_in_range(woken, 0, 4 + wake_ups_a_second * elapsed_ns / SB_SECOND);
    assert_in_range(used_ns, 0, elapsed_ns / 4); /* one that spins never sleeps at all */
}

static void test_an_idle_daemon_seldom_wakes(void **state)
{
    (void)state;
    CREATE("p", "slots=8");
    assert_idle(1);
    holder("p", 8);
    waiter("p", 1);
    assert_idle(10);
}

static void pretend_to_be_linux_2_6(void)
{
    if (personality(UNAME26) < 0)
        _exit(77);
}

static void test_an_old_kernel_is_refused_in_words(void **state)
{
    (void)state;
    const char *const *commands[] = {
        (const char *const[]){built("bin/slotbagd"), NULL},
        (const char *const[]){built("bin/slotbag"), "create", "p", "slots=1", NULL},
    };
    for (size_t i = 0; i < SB_LENGTH(commands); i++) {
        struct result result = program_finish(program_start(pretend_to_be_linux_2_6, commands[i]));
        if (result.status == 77)
            lacking("personality(UNAME26)");
        assert_int_equal(result.status, 1);
        ASSERT_CONTAINS(result.err, "Linux 2.6.");
        ASSERT_CONTAINS(result.err, "too old; slotbag needs 5.14");
    }
    assert_string_equal(names_in(sandbox_root()), "");
}

static void forget_variable(void *name)
{
    unsetenv(name);
}

static void test_a_daemon_that_cannot_start_is_explained(void **state)
{
    (void)state;
    const char *const settings[] = {"slots=1", NULL};
    setenv("SLOTBAG_DIR", sandbox_path("no/parent"), true);
    EXPECT_ERROR(slotbag_create("p", settings), -ECONNREFUSED, "no/parent: No such file");

    at_test_end(forget_variable, "SLOTBAGD");
    setenv("SLOTBAGD", sandbox_path("missing"), true);
    EXPECT_ERROR(slotbag_create("p", settings), -ECONNREFUSED, "missing: No such file");
    assert_string_equal(names_in(sandbox_root()), "");
}

static void test_the_directory_may_be_too_long_for_a_socket_address(void **state)
{
    (void)state;
    setenv("SLOTBAG_DIR", format("%s/%0200d", sandbox_root(), 0), true);
    CREATE("p", "slots=1");
    kill_process(holder("p", 1).pid);
    assert_whole("p", 1);
}

static int step_use_relative_directory(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    setenv("SLOTBAG_DIR", "bag", true);
    return chdir(sandbox_root());
}

static void test_the_directory_may_be_relative(void **state)
{
    (void)state;
    struct child starter = child_start(NULL);
    EXPECT_STEP(starter, step_use_relative_directory, 0);
    EXPECT_STEP(starter, step_create, 0);
    assert_whole("p", 8);
}

static void test_a_removed_socket_is_put_back(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    pid_t daemon = daemon_pid();
    assert_int_equal(unlink(bag_path(SB_SOCKET_FILE)), 0);
    assert_int_equal(daemon_pid(), daemon);
}

static int listen_as_the_daemon(void)
{
    struct sb_run_dir place;
    assert_int_equal(sb_run_dir_own(&place, &(struct sb_error){""}), 0);
    struct sockaddr_un address = sb_run_dir_socket(&place, -1);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    assert_int_equal(bind(fd, (struct sockaddr *)&address, sizeof(address)), 0);
    assert_int_equal(listen(fd, 1), 0);
    return fd;
}

static int readable(int fd)
{
    assert_true(becomes_readable(fd));
    return fd;
}

static void test_a_client_of_another_layout_is_refused_and_given_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    SB_AUTO_CLOSE int daemon = dial_daemon();
    struct sb_control_request join = {.protocol = SB_PROTOCOL + 1, .op = SB_OP_JOIN, .name = "p"};
    assert_int_equal(send(daemon, &join, sizeof(join), 0), sizeof(join));

    struct sb_control_reply reply;
    int fds[SB_MAX_FDS];
    assert_int_equal(sb_receive_reply(readable(daemon), &reply, fds), sizeof(reply));
    assert_int_equal(reply.status, -EPROTO);
    ASSERT_CONTAINS(reply.message.text, format("layout version %u", SB_LAYOUT_VERSION + 1));
    assert_int_equal(fds[0], -1);
    assert_int_equal(pool_number("p", "members"), 0);
}

static void test_a_daemon_of_another_layout_is_refused(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    succeeded(SLOTBAG("shutdown"));
    struct child client = child_start(NULL);
    SB_AUTO_CLOSE int listener = listen_as_the_daemon();

    child_begin(client, step_open, (long)"p");
    SB_AUTO_CLOSE int connection = accept(readable(listener), NULL, NULL);
    struct sb_control_reply welcome = {.protocol = SB_PROTOCOL + 1};
    assert_int_equal(sb_send_reply(readable(connection), &welcome, NULL), 0);

    struct step_result refused = child_finish(client);
    assert_int_equal(refused.rc, -EPROTO);
    ASSERT_CONTAINS(refused.errmsg, format("layout version %u", SB_LAYOUT_VERSION + 1));
}

static void log_into_a_small_pipe_that_nobody_reads(void)
{
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    fcntl(ends[1], F_SETPIPE_SZ, 4096);
    dup2(ends[1], STDERR_FILENO);
}

static void test_a_log_that_nobody_reads_does_not_stall_the_daemon(void **state)
{
    (void)state;
    program_start(log_into_a_small_pipe_that_nobody_reads,
                  (const char *[]){built("bin/slotbagd"), NULL});
    EVENTUALLY(access(format("%s/socket", getenv("SLOTBAG_DIR")), F_OK) == 0);
    CREATE("p", "slots=1");
    for (int deaths = 0; deaths < 64; deaths++)
        kill_process(holder("p", 1).pid);
    assert_whole("p", 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_clients_that_race_to_start_it_get_one_daemon),
        TEST(test_a_daemon_keeps_nothing_of_whoever_started_it),
        TEST(test_a_client_that_is_itself_a_daemon_can_start_it),
        TEST(test_by_hand_it_stays_in_the_foreground_and_alone),
        TEST(test_its_options_are_explained_and_checked),
        TEST(test_an_idle_daemon_seldom_wakes),
        TEST(test_an_old_kernel_is_refused_in_words),
        TEST(test_a_daemon_that_cannot_start_is_explained),
        TEST(test_the_directory_may_be_too_long_for_a_socket_address),
        TEST(test_the_directory_may_be_relative),
        TEST(test_a_removed_socket_is_put_back),
        TEST(test_a_client_of_another_layout_is_refused_and_given_nothing),
        TEST(test_a_daemon_of_another_layout_is_refused),
        TEST(test_a_log_that_nobody_reads_does_not_stall_the_daemon),
    };
    return RUN_ONCE(tests);
}
