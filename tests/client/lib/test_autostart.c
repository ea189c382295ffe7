/* A client starts the daemon when there is none, or explains why it cannot. */
#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>

#include "common/proc.h"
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_clients_that_race_to_start_it_get_one_daemon),
        TEST(test_a_daemon_keeps_nothing_of_whoever_started_it),
        TEST(test_a_client_that_is_itself_a_daemon_can_start_it),
        TEST(test_a_daemon_that_cannot_start_is_explained),
        TEST(test_the_directory_may_be_too_long_for_a_socket_address),
        TEST(test_the_directory_may_be_relative),
    };
    return RUN_ONCE(tests);
}
