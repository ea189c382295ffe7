/* What the last release stored, and the jobs that it left running, under today's daemon. */
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/installed.h"

#define RELEASE "796d37c"

/* Sends each further argument as a message, or with none prints all that the queue has. */
static const char messenger_source[] =
    "#include <slotbag.h>\n#include <stdio.h>\n#include <string.h>\n"
    "int main(int argc, char **argv) {\n"
    "    struct slotbag *pool;\n"
    "    struct slotbag_lease lease;\n"
    "    struct slotbag_opts opts = {.size = sizeof(opts), .label = \"messenger\"};\n"
    "    if (slotbag_open(argv[1], &opts, &pool) < 0) return !!fputs(slotbag_errmsg(), stderr);\n"
    "    int queue = slotbag_queue(pool, \"ready\");\n"
    "    for (int i = 2; i < argc && slotbag_borrow(pool, -1, &lease) == 0; i++)\n"
    "        slotbag_send(pool, &lease, queue, strlen(strcpy(lease.data, argv[i])));\n"
    "    while (argc == 2 && slotbag_recv(pool, queue, 0, &lease) == 0) {\n"
    "        printf(\"%.*s \", (int)lease.size, (char *)lease.data);\n"
    "        slotbag_return(pool, &lease);\n"
    "    }\n"
    "    slotbag_close(pool);\n"
    "}\n";

static const char *old(const char *relative)
{
    return built(format("release-" RELEASE "/%s", relative));
}

/* It is kept with the build, and so made once. */
static void build_release(void)
{
    if (access(old("messenger"), X_OK) == 0)
        return;
    if (RUN("git", "cat-file", "-e", RELEASE).status != 0 || access(built(""), W_OK) < 0)
        lacking("the project's git history");
    if (RUN("pkgconf", "--exists", "inih").status != 0)
        lacking("libinih-dev, to build the last release");
    write_file(sandbox_path("messenger.c"), messenger_source);
    SHELL("mkdir -p '%s' && git archive " RELEASE " | tar -xC '%s' && cd '%s' && "
          "env -i PATH=\"$PATH\" make -s CFLAGS=-O0 build/bin/slotbag build/bin/slotbagd "
          "build/lib/libslotbag.so && "
          "%s -Iclient %s -Lbuild/lib -lslotbag -o messenger",
          old(""), old(""), old(""), matching_compiler(), sandbox_path("messenger.c"));
}

#define OLD_SLOTBAG(...) RUN(old("build/bin/slotbag"), __VA_ARGS__)
#define MESSENGER(library, ...)                                                                    \
    RUN("env", format("LD_LIBRARY_PATH=%s", library), old("messenger"), __VA_ARGS__)

static pid_t start_daemon(const char *program)
{
    struct program daemon = START(program, "--config", sandbox_path("conf"));
    AWAIT_TEXT(daemon.err_path, "is ready");
    return daemon.pid;
}

static void fill_with_the_release(void)
{
    write_file(sandbox_path("conf"), "[gpus]\nvalues = 0, 1,\n  2-3\nenv = GPU\n");
    start_daemon(old("build/bin/slotbagd"));
    succeeded(OLD_SLOTBAG("set", "gpus", "--values", "2"));
    succeeded(OLD_SLOTBAG("create", "odd", "--values", "two words,\"quoted\",a\nb,1 - 2"));
    succeeded(OLD_SLOTBAG("create", "frames", "slots=4", "size=8K", "queues=ready"));
    succeeded(MESSENGER(old("build/lib"), "frames", "one", "two", "three"));
    succeeded(OLD_SLOTBAG("create", "dbs", "slots=1", "create=mktemp $HERE/db.XXXXXX",
                          "destroy=rm $HERE/$(basename $SLOTBAG_VALUE)"));
    succeeded(OLD_SLOTBAG("run", "dbs", "--", "true"));
}

static const char *values_of(const char *pool, const char *take)
{
    return succeeded(SLOTBAG("run", pool, "--take", take, "-w", "20", "--", "sh", "-c",
                             "printf %s \"$SLOTBAG_VALUE\""))
        .out;
}

static void expect_all_is_there(void)
{
    assert_int_equal(pool_number("gpus", "slots"), 1);
    assert_string_equal(values_of("odd", "5"), "two words,\"quoted\",a\nb,1,2");
    assert_string_equal(succeeded(MESSENGER(built("lib"), "frames")).out, "one two three ");
    assert_int_equal(pool_number("frames", "free"), 4);
    assert_int_equal(count_paths(values_of("dbs", "1")), 1);
    assert_int_equal(pool_number("dbs", "made"), 0);
}

static void check_upgrade(void)
{
    setenv("HERE", sandbox_root(), true);
    fill_with_the_release();
    assert_int_equal(mkfifo(sandbox_path("stop"), 0600), 0);
    struct program job = START(old("build/bin/slotbag"), "run", "gpus", "--", "sh", "-c",
                               "echo $$; read line < $HERE/stop");
    EVENTUALLY(strchr(read_file(job.out_path), '\n'));

    setenv("HERE", "/nowhere", true); /* the commands must keep the old daemon's */
    succeeded(SLOTBAG("shutdown"));
    start_daemon(built("bin/slotbagd"));

    expect_all_is_there();
    EXPECT_HOLDS("gpus", (pid_t)strtol(read_file(job.out_path), NULL, 10), 1);
    assert_int_equal(SLOTBAG("run", "gpus", "-n", "--", "true").status, 75);
    EXPECT_REFUSED(OLD_SLOTBAG("run", "gpus", "--", "true"), "upgrade");
    EXPECT_REFUSED(MESSENGER(old("build/lib"), "frames"), "upgrade");
    struct program next = START(built("bin/slotbag"), "run", "gpus", "--", "sh", "-c", "echo $GPU");
    EVENTUALLY(pool_number("gpus", "waiting") == 1);
    write_file(sandbox_path("stop"), "\n");
    succeeded(program_finish(job));
    assert_string_equal(succeeded(program_finish(next)).out, "2\n");

    unsetenv("HERE");
    restart_daemon();
    succeeded(SLOTBAG("destroy", "dbs"));
    assert_int_equal(count_paths(sandbox_path("db.*")), 0);
}

static void test_a_named_directory_opens_whole(void **state)
{
    (void)state;
    build_release();
    check_upgrade();
}

static void test_a_users_own_pools_open_whole(void **state)
{
    (void)state;
    build_release();
    private_host();
    check_upgrade();
    assert_int_equal(count_paths("/dev/shm/slotbag-0-*"), 2 * 3);
}

static void test_a_job_that_waits_with_the_old_code_gets_an_error(void **state)
{
    (void)state;
    build_release();
    succeeded(OLD_SLOTBAG("create", "p", "--slots", "1"));
    succeeded(OLD_SLOTBAG("pause", "p"));
    struct program waiting = START(old("build/bin/slotbag"), "run", "p", "--", "echo", "ran");
    EVENTUALLY(strstr(OLD_SLOTBAG("status", "p").out, "waits"));
    stop_process(waiting.pid); /* or it would start its own daemon again */
    succeeded(SLOTBAG("shutdown"));
    succeeded(SLOTBAG("resume", "p"));

    continue_process(waiting.pid);

    struct result result = program_finish(waiting);
    assert_string_equal(result.out, "");
    EXPECT_REFUSED(result, "slotbag was upgraded");
    assert_whole("p", 1);
}

static void test_idle_connections_are_replaced_at_once(void **state)
{
    (void)state;
    build_release();
    struct mock *mock = echo_server();
    succeeded(OLD_SLOTBAG("create", "p", "slots=1", "min_idle=1", pool_server.setting, PATIENT));
    EVENTUALLY(mock->accepted == 1 && *read_file(bag_path("pools/p.ledger")));
    succeeded(SLOTBAG("shutdown"));
    assert_true(echoes(borrowed(open_pool("p")).fd));
}

static bool is_converted(const char *pool)
{
    uint32_t format_number = 0;
    SB_AUTO_CLOSE int record = open(bag_path(format("pools/%s.pool", pool)), O_RDONLY | O_CLOEXEC);
    return pread(record, &format_number, sizeof(format_number), 8) > 0 && format_number != 1;
}

/* Counts from when it has its lock file. False if by then the last pool was converted. */
static bool kill_daemon_at_system_call(int number)
{
    const char *program = built("bin/slotbagd");
    pid_t daemon = fork_child();
    if (daemon == 0) {
        close(STDERR_FILENO);
        open("/dev/null", O_WRONLY);
        ptrace(PTRACE_TRACEME, 0, NULL, NULL);
        execl(program, "slotbagd", NULL);
        _exit(127);
    }
    for (int stops = 0, status = 0; stops < 2 * number;) {
        assert_int_equal(waitpid(daemon, &status, 0), daemon);
        assert_true(WIFSTOPPED(status));
        stops += stops || access(bag_path("daemon.lock"), F_OK) == 0;
        if (stops < 2 * number)
            assert_int_equal(ptrace(PTRACE_SYSCALL, daemon, NULL, NULL), 0);
    }
    kill_process(daemon);
    await_exit(daemon);
    return !is_converted("frames");
}

static void test_the_daemon_may_be_killed_while_it_converts(void **state)
{
    (void)state;
    build_release();
    setenv("SLOTBAG_BPF", "off", true);
    succeeded(OLD_SLOTBAG("create", "frames", "slots=4", "size=8K", "queues=ready"));
    succeeded(MESSENGER(old("build/lib"), "frames", "one", "two", "three"));
    succeeded(SLOTBAG("shutdown"));
    SHELL("rm %s && cp -a %s %s", bag_path("daemon.lock"), bag_path(""), sandbox_path("stored"));

    int number = 0;
    for (bool more = true; more;) {
        more = kill_daemon_at_system_call(++number);
        assert_string_equal(succeeded(MESSENGER(built("lib"), "frames")).out, "one two three ");
        succeeded(SLOTBAG("shutdown"));
        SHELL("rm -r %s && cp -a %s %s", bag_path(""), sandbox_path("stored"), bag_path(""));
    }
    assert_true(number > 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_named_directory_opens_whole),
        TEST(test_a_users_own_pools_open_whole),
        TEST(test_a_job_that_waits_with_the_old_code_gets_an_error),
        TEST(test_idle_connections_are_replaced_at_once),
        TEST(test_the_daemon_may_be_killed_while_it_converts),
    };
    return RUN_ONCE(tests);
}
