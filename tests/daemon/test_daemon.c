/* How the daemon starts by hand, idles, refuses and stops. */
#include <fcntl.h>
#include <sys/personality.h>
#include <sys/wait.h>

#include "common/run_dir.h"
#include "tests/support/child.h"
#include "tests/support/pools.h"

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

static void test_a_removed_socket_is_put_back(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    pid_t daemon = daemon_pid();
    assert_int_equal(unlink(bag_path(SB_SOCKET_FILE)), 0);
    assert_int_equal(daemon_pid(), daemon);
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
        TEST(test_by_hand_it_stays_in_the_foreground_and_alone),
        TEST(test_its_options_are_explained_and_checked),
        TEST(test_an_idle_daemon_seldom_wakes),
        TEST(test_an_old_kernel_is_refused_in_words),
        TEST(test_a_removed_socket_is_put_back),
        TEST(test_a_log_that_nobody_reads_does_not_stall_the_daemon),
    };
    return RUN_ONCE(tests);
}
