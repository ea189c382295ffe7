/* A daemon that is started by hand: whom it trusts, when it is ready, and what its outage does. */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "common/run_dir.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/seccomp.h"
#include "tests/support/tools.h"
#include "tests/support/users.h"

#define SOMEBODY 61001

static const char *config_with(const char *text)
{
    const char *path = sandbox_path("conf");
    write_file(path, text);
    return path;
}

static void test_detach_returns_when_the_daemon_is_ready(void **state)
{
    (void)state;
    const char *config = config_with("[p]\nslots = 16\nsize = 8M\n");

    struct result result = succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", config));

    assert_string_equal(result.err, "");
    SB_AUTO_CLOSE int socket = dial_daemon();
    assert_true(socket >= 0);
    assert_int_equal(pool_number("p", "free"), 16);
}

static void test_detach_fails_when_the_daemon_does(void **state)
{
    (void)state;
    const char *config = config_with("[p]\nslots=1\n");
    succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", config));
    EXPECT_REFUSED(RUN(built("bin/slotbagd"), "--detach", "--config", config), "already running");
    EXPECT_REFUSED(RUN(built("bin/slotbagd"), "--detach", "--dir", "/proc/no/such"),
                   "/proc/no/such");
}

static void test_detach_fails_when_the_file_cannot_be_applied(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    succeeded(SLOTBAG("shutdown"));

    EXPECT_REFUSED(RUN(built("bin/slotbagd"), "--detach", "--config",
                       config_with("[p]\nslots = 1\nsize = 1K\n")),
                   "nothing was changed");

    SB_AUTO_CLOSE int socket = dial_daemon();
    assert_true(socket >= 0); /* the live pools still need it */
}

static void test_a_directory_or_a_lock_of_another_user_is_refused(void **state)
{
    (void)state;
    require_root();
    assert_int_equal(mkdir(bag_path(""), 0755), 0);
    assert_int_equal(chown(bag_path(""), SOMEBODY, SOMEBODY), 0);
    EXPECT_REFUSED(RUN(built("bin/slotbagd"), "--detach"), "belongs to uid 61001");
    assert_string_equal(names_in(bag_path("")), "");

    assert_int_equal(chown(bag_path(""), 0, 0), 0);
    write_file(bag_path(SB_LOCK_FILE), "");
    assert_int_equal(chown(bag_path(SB_LOCK_FILE), SOMEBODY, SOMEBODY), 0);
    EXPECT_REFUSED(RUN(built("bin/slotbagd"), "--detach"), "not the daemon's own file");
}

static void refuse_chmod_by_path(void)
{
    assert_true(refuse_system_call(SYS_fchmodat, EPERM));
}

/* A path may have become a symlink by then. */
static void test_the_socket_gets_its_mode_without_a_chmod_by_path(void **state)
{
    (void)state;
    succeeded(program_finish(program_start(
        refuse_chmod_by_path, (const char *const[]){built("bin/slotbag"), "status", NULL})));

    struct stat status;
    assert_int_equal(stat(bag_path(SB_SOCKET_FILE), &status), 0);
    assert_int_equal(status.st_mode & 0777, 0666);
}

#define IN_CONTAINER(...) RUN("unshare", "-pf", built("bin/slotbag"), __VA_ARGS__)

static void test_root_in_a_container_may_use_pools_but_not_change_them(void **state)
{
    (void)state;
    private_host();
    require_tool("unshare");
    launch_daemon(NULL);
    succeeded(SLOTBAG("create", "p", "--system", "--slots", "1"));
    const char *why = "another PID namespace";

    EXPECT_REFUSED(IN_CONTAINER("create", "q", "--system", "slots=1", "create=id"), why);
    EXPECT_REFUSED(IN_CONTAINER("run", "q", "--system", "--slots=1", "--", "true"), why);
    EXPECT_REFUSED(IN_CONTAINER("set", "p", "--reset", "id"), why);
    EXPECT_REFUSED(IN_CONTAINER("pause", "p"), why);
    EXPECT_REFUSED(IN_CONTAINER("destroy", "p"), why);
    EXPECT_REFUSED(IN_CONTAINER("shutdown", "--system"), why);

    succeeded(IN_CONTAINER("run", "p", "--", "true"));
    succeeded(IN_CONTAINER("create", "p", "--system", "--slots", "1"));
    succeeded(SLOTBAG("shutdown", "--system"));
}

/* Opening a FIFO blocks, as asking a directory server that is down does. */
static void hang_group_look_ups(void)
{
    const char *fifo = sandbox_path("group");
    assert_int_equal(mkfifo(fifo, 0644), 0);
    assert_int_equal(mount(fifo, "/etc/group", NULL, MS_BIND, NULL), 0);
}

static void test_a_look_up_that_hangs_holds_up_nobody_else(void **state)
{
    (void)state;
    private_mounts();
    const char *config = config_with("[p]\nslots = 1\n");
    succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", config));
    pid_t daemon = daemon_pid();
    hang_group_look_ups();

    struct program asking = START(built("bin/slotbag"), "create", "q", "slots=1", "group=team");
    config_with("[p]\nslots = 1\ngroup = team\n");
    assert_int_equal(kill(daemon, SIGHUP), 0);

    assert_reclaims("p");
    EXPECT_REFUSED(program_finish(asking), "took too long");
    EVENTUALLY(strstr(daemon_log(), "nothing was changed"));
    succeeded(SLOTBAG("shutdown"));
}

static void test_its_outage_is_said_and_not_sat_out(void **state)
{
    (void)state;
    private_host();
    pid_t daemon = launch_daemon(NULL);
    succeeded(SLOTBAG("create", "p", "--system", "--slots", "1"));
    kill_process(daemon);
    const char *why = "the system's daemon is not running";

    struct program commands[] = {START(built("bin/slotbag"), "set", "p", "--slots", "2"),
                                 START(built("bin/slotbag"), "destroy", "p"),
                                 START(built("bin/slotbag"), "pause", "p"),
                                 START(built("bin/slotbag"), "status", "p"),
                                 START(built("bin/slotbag"), "create", "q", "--system", "slots=1")};
    for (size_t i = 0; i < SB_LENGTH(commands); i++)
        EXPECT_REFUSED(program_finish(commands[i]), why);
    const struct result reports[] = {SLOTBAG_AS(&alice, "status"), SLOTBAG_AS(&alice, "history"),
                                     SLOTBAG_AS(&alice, "history", "p")};
    for (size_t i = 0; i < SB_LENGTH(reports); i++) {
        EXPECT_REFUSED(reports[i], why);
        assert_string_equal(reports[i].out, "");
        assert_null(strstr(reports[i].err, "no pool"));
    }
    assert_int_equal(count_paths(format("/tmp/slotbag-%u", alice.uid)), 0);
    struct result doctor = SLOTBAG("doctor");
    assert_int_equal(doctor.status, 1);
    ASSERT_CONTAINS(doctor.out, why);
}

static void test_users_who_cannot_open_its_lock_know_whether_it_runs(void **state)
{
    (void)state;
    private_host();
    pid_t daemon = system_daemon();
    ADMINISTER("create", "p", "mode=666", "slots=2", "create=exec sleep 30");
    struct child waiter = child_as(&alice);
    assert_int_equal(child_do(waiter, step_open, (long)"p").rc, 0);

    assert_null(strstr(child_do(waiter, step_borrow, 150).errmsg, "not running"));
    kill_process(daemon);
    ASSERT_CONTAINS(child_do(waiter, step_borrow, 150).errmsg, "the daemon is not running");
}

static void test_show_finds_its_pools_and_starts_no_daemon_of_the_users_own(void **state)
{
    (void)state;
    private_host();
    pid_t daemon = system_daemon();
    assert_string_equal(succeeded(SLOTBAG_AS(&alice, "show")).out, "");
    ADMINISTER("create", "p", "slots=2", "mode=666");
    ASSERT_CONTAINS(succeeded(SLOTBAG_AS(&alice, "show")).out, "[p]\nslots = 2\n");
    assert_int_equal(count_paths(ALICES_DIR), 0);

    succeeded(SLOTBAG_AS(&bob, "create", "own", "slots=1"));
    struct result both = succeeded(SLOTBAG_AS(&bob, "show"));
    assert_string_equal(both.out, "[own]\nslots = 1\n"); /* a file is for one daemon */
    ASSERT_CONTAINS(both.err, "slotbag show --system");
    succeeded(SLOTBAG_AS(&bob, "destroy", "own"));
    ASSERT_CONTAINS(succeeded(SLOTBAG_AS(&bob, "show")).out, "[p]\n");

    kill_process(daemon);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "show"), "the system's daemon is not running");
}

static void test_shutdown_says_that_it_has_left_it_running(void **state)
{
    (void)state;
    private_host();
    assert_string_equal(succeeded(SLOTBAG("shutdown")).err, "");
    pid_t daemon = system_daemon();
    ASSERT_CONTAINS(succeeded(SLOTBAG("shutdown")).err, "slotbag shutdown --system");
    ASSERT_CONTAINS(succeeded(SLOTBAG_AS(&alice, "shutdown")).err, "slotbag shutdown --system");
    succeeded(SLOTBAG_AS(&alice, "create", "own", "slots=1"));
    assert_string_equal(succeeded(SLOTBAG_AS(&alice, "shutdown")).err, "");
    assert_false(has_exited(daemon));
    assert_string_equal(succeeded(SLOTBAG("shutdown", "--system")).err, "");
    assert_true(has_exited(daemon));
}

static void test_a_command_says_that_it_waits_for_a_stopped_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    pid_t daemon = daemon_pid();
    stop_process(daemon);

    struct program destroy = START(built("bin/slotbag"), "destroy", "p");

    AWAIT_TEXT(destroy.err_path, "still waiting");
    continue_process(daemon);
    succeeded(program_finish(destroy));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_detach_returns_when_the_daemon_is_ready),
        TEST(test_detach_fails_when_the_daemon_does),
        TEST(test_detach_fails_when_the_file_cannot_be_applied),
        TEST(test_a_directory_or_a_lock_of_another_user_is_refused),
        TEST(test_the_socket_gets_its_mode_without_a_chmod_by_path),
        TEST(test_root_in_a_container_may_use_pools_but_not_change_them),
        TEST(test_a_look_up_that_hangs_holds_up_nobody_else),
        TEST(test_its_outage_is_said_and_not_sat_out),
        TEST(test_users_who_cannot_open_its_lock_know_whether_it_runs),
        TEST(test_show_finds_its_pools_and_starts_no_daemon_of_the_users_own),
        TEST(test_shutdown_says_that_it_has_left_it_running),
        TEST(test_a_command_says_that_it_waits_for_a_stopped_daemon),
    };
    return RUN_ONCE(tests);
}
