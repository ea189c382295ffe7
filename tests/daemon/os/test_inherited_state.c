/* A daemon that starts by itself keeps nothing of whoever happened to start it. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/rlimits.h"

#define BIG (64 << 20)

/* Runs shell text in a directory of the sandbox, with $0 as the slotbag command. */
static struct result in_shell(const char *directory, const char *text)
{
    mkdir(sandbox_path(directory), 0755);
    return RUN("sh", "-c", format("cd %s && %s", sandbox_path(directory), text),
               built("bin/slotbag"));
}

static const char *value_of(const char *pool)
{
    return succeeded(SLOTBAG("run", pool, "--", "sh", "-c", "printf %s \"$SLOTBAG_VALUE\"")).out;
}

static void test_commands_run_as_whoever_set_them_left_things(void **state)
{
    (void)state;
    succeeded(in_shell("starter", "CI_TOKEN=secret PGHOST=wrong $0 status"));
    succeeded(in_shell("owner", "umask 027; PGHOST=right $0 create p --slots 1 --create "
                                "'echo \"$PGHOST,$CI_TOKEN,${PWD##*/},$(umask)\"'"));

    assert_string_equal(value_of("p"), "right,,owner,0027");
}

static void test_each_command_keeps_its_own_surroundings_through_a_restart(void **state)
{
    (void)state;
    succeeded(in_shell("a", "PGHOST=first $0 create p --values x --reset 'echo $PGHOST >> seen'"));
    succeeded(in_shell("b", "PGHOST=second $0 set p --validate-on-return "
                            "--validate 'echo $PGHOST >> seen'"));
    value_of("p");
    value_of("p");
    succeeded(SLOTBAG("shutdown"));
    size_t resets = count_of(read_file(sandbox_path("a/seen")), "\n");

    succeeded(in_shell("c", "PGHOST=third $0 run p -- true && $0 run p -- true"));

    const char *seen = read_file(sandbox_path("a/seen"));
    assert_true(count_of(seen, "\n") > resets);
    assert_int_equal(count_of(seen, "first\n"), count_of(seen, "\n"));
    seen = read_file(sandbox_path("b/seen"));
    assert_true(*seen);
    assert_int_equal(count_of(seen, "second\n"), count_of(seen, "\n"));
}

static void test_a_configured_command_keeps_the_environment_of_its_daemon(void **state)
{
    (void)state;
    write_file(sandbox_path("conf"), "[p]\nslots = 1\ncreate = echo $PGHOST:$PWD\n");
    succeeded(in_shell("a", "PGHOST=right ${0}d --config ../conf --detach && $0 shutdown"));
    succeeded(in_shell("b", "PGHOST=wrong $0 status"));

    assert_string_equal(value_of("p"), "right:/");
}

static void test_a_command_whose_directory_has_gone_runs_in_an_empty_one(void **state)
{
    (void)state;
    succeeded(in_shell("gone", "$0 create p --slots 1 --create 'echo [$(ls -A)]'"));
    assert_int_equal(rmdir(sandbox_path("gone")), 0);

    assert_string_equal(value_of("p"), "[]");
    ASSERT_CONTAINS(daemon_log(), "cannot enter");
}

static void test_an_environment_is_private_and_never_shown(void **state)
{
    (void)state;
    succeeded(in_shell("a", "TOKEN=hunter2 $0 create p --slots 1 --create 'echo v'"));
    value_of("p");

    const char *shown = succeeded(in_shell("a", "$0 status; $0 status --json; $0 metrics")).out;
    assert_null(strstr(shown, "hunter2"));
    const char *files = RUN("sh", "-c", "grep -rl hunter2 $0 /proc/$1/environ", bag_path(""),
                            format("%d", daemon_pid()))
                            .out;
    assert_int_equal(count_of(files, "\n"), 1);
    ASSERT_CONTAINS(files, "pools/p.pool");
    struct stat status;
    assert_int_equal(stat(bag_path("pools/p.pool"), &status), 0);
    assert_int_equal(status.st_mode & 077, 0);
}

static void test_an_environment_that_is_too_large_is_refused(void **state)
{
    (void)state;
    EXPECT_REFUSED(in_shell("a", "A=$(printf %70000s) $0 create p --slots 1 --create 'echo v'"),
                   "the environment takes");
    succeeded(in_shell("a", "A=$(printf %70000s) $0 create p --slots 1"));
}

static void confine(void)
{
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET((size_t)sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof(one), &one), 0);
    assert_int_equal(setpriority(PRIO_PROCESS, 0, 19), 0);
    assert_int_equal(sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){0}), 0);
    write_file("/proc/self/oom_score_adj", "900");
    set_soft_limit(0, RLIMIT_NPROC, 4000);
}

static void start_daemon_from(void (*prepare)(void))
{
    succeeded(program_finish(
        program_start(prepare, (const char *const[]){built("bin/slotbag"), "status", NULL})));
}

static void test_it_sheds_its_starters_limits_and_doctor_names_the_rest(void **state)
{
    (void)state;
    start_daemon_from(confine);
    pid_t daemon = daemon_pid();

    cpu_set_t ours;
    cpu_set_t its;
    assert_int_equal(sched_getaffinity(0, sizeof(ours), &ours), 0);
    assert_int_equal(sched_getaffinity(daemon, sizeof(its), &its), 0);
    assert_true(CPU_COUNT(&its) >= CPU_COUNT(&ours));
    assert_int_equal(sched_getscheduler(daemon), SCHED_OTHER);
    assert_string_not_equal(read_file(format("/proc/%d/oom_score_adj", daemon)), "900\n");
    struct rlimit processes;
    assert_int_equal(prlimit(daemon, RLIMIT_NPROC, NULL, &processes), 0);
    assert_int_equal(processes.rlim_cur, processes.rlim_max);
    /* Only privilege lowers a nice value. */
    bool still_nice = getpriority(PRIO_PROCESS, (id_t)daemon) == 19;
    assert_false(still_nice && geteuid() == 0);
    assert_int_equal(strstr(SLOTBAG("doctor").out, "nice 19") != NULL, still_nice);
}

static void enter_own_mounts(void)
{
    assert_int_equal(unshare(CLONE_NEWNS), 0);
}

static void test_doctor_names_a_namespace_of_its_starter(void **state)
{
    (void)state;
    require_root();
    start_daemon_from(enter_own_mounts);

    ASSERT_CONTAINS(SLOTBAG("doctor").out, "mnt namespace");
}

static const char *cgroup;

static void remove_cgroup(void *unused)
{
    (void)unused;
    end_descendants();
    EVENTUALLY(rmdir(cgroup) == 0);
}

static void enter_cgroup(void)
{
    write_file(format("%s/cgroup.procs", cgroup), "0");
}

/* A child of the test's own memory cgroup. Gives the name of the file that has its usage. */
static const char *make_memory_cgroup(void)
{
    require_root();
    const char *own = strstr(read_file("/proc/self/cgroup"), ":memory:");
    const char *path =
        own ? own + strlen(":memory:") : strstr(read_file("/proc/self/cgroup"), "0::") + 3;
    cgroup = format("/sys/fs/cgroup%s%.*s/slotbag-test-%d", own ? "/memory" : "",
                    (int)strcspn(path, "\n"), path, getpid());
    if (mkdir(cgroup, 0755) == 0)
        at_test_end(remove_cgroup, NULL);
    const char *limit = format("%s/memory.%s", cgroup, own ? "limit_in_bytes" : "max");
    if (access(limit, W_OK) < 0)
        lacking("a memory cgroup of its own");
    write_file(limit, "1G");
    return format("%s/memory.%s", cgroup, own ? "usage_in_bytes" : "current");
}

static void test_its_starter_is_not_charged_for_buffers(void **state)
{
    (void)state;
    setenv("SLOTBAG_BPF", "off", true); /* loading the probes takes memory too */
    const char *usage = make_memory_cgroup();
    start_daemon_from(enter_cgroup);

    CREATE("p", "slots=1", format("size=%d", BIG));
    succeeded(SLOTBAG("set", "p", "--slots", "2"));

    struct stat status;
    assert_int_equal(stat(bag_path("pools/p.data"), &status), 0);
    assert_true(status.st_blocks * 512 >= 2LL * BIG);
    assert_in_range(strtoll(read_file(usage), NULL, 10), 1, BIG / 2);
    ASSERT_CONTAINS(SLOTBAG("doctor").out, format("slotbag-test-%d", getpid()));

    /* Nor when it makes the pool anew, which no client has asked for. */
    succeeded(SLOTBAG("shutdown"));
    assert_int_equal(unlink(bag_path("pools/p.segment")), 0);
    start_daemon_from(enter_cgroup);
    memset(borrowed(open_pool("p")).data, 1, BIG);
    assert_in_range(strtoll(read_file(usage), NULL, 10), 1, BIG / 2);
}

static void test_a_server_left_by_create_is_no_part_of_the_job_that_started_the_daemon(void **state)
{
    (void)state;
    const char *inner = format("SLOTBAG_DIR=%s/inner", sandbox_root());
    succeeded(in_shell("a", format("$0 run gpus --values 0 -- env %s $0 run dbs --slots 1 "
                                   "--create 'sleep 600 > /dev/null 2>&1 & echo $!' -- true",
                                   inner)));

    succeeded(SLOTBAG("run", "gpus", "-w", "20", "--", "true"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_commands_run_as_whoever_set_them_left_things),
        TEST(test_each_command_keeps_its_own_surroundings_through_a_restart),
        TEST(test_a_configured_command_keeps_the_environment_of_its_daemon),
        TEST(test_a_command_whose_directory_has_gone_runs_in_an_empty_one),
        TEST(test_an_environment_is_private_and_never_shown),
        TEST(test_an_environment_that_is_too_large_is_refused),
        TEST(test_it_sheds_its_starters_limits_and_doctor_names_the_rest),
        TEST(test_doctor_names_a_namespace_of_its_starter),
        TEST(test_its_starter_is_not_charged_for_buffers),
        TEST(test_a_server_left_by_create_is_no_part_of_the_job_that_started_the_daemon),
    };
    return RUN_ONCE(tests);
}
