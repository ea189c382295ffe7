#include "tests/support/fleet_hosts.h"

#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/support/daemon.h"
#include "tests/support/fleet_checker.h"

struct fleet fleet;

static const char *addresses[FLEET_POOLS];
static int64_t began_ns;
static int launch_log_fd;

void fleet_note(const char *pattern, ...)
{
    char text[256];
    va_list arguments;
    va_start(arguments, pattern);
    vsnprintf(text, sizeof(text), pattern, arguments);
    va_end(arguments);
    dprintf(launch_log_fd, "SOAK %.3f: %s\n", (double)(sb_now_ns() - began_ns) / 1e9, text);
}

void fleet_enter_host(size_t host)
{
    fleet_enter(host);
    on_host(fleet.hosts[host].name);
    if (host % 2)
        setenv("SLOTBAG_BIAS", "always", true);
    else
        unsetenv("SLOTBAG_BIAS");
}

static const char *next_boot_id_file;

static void use_boot_id(void)
{
    assert_int_equal(unshare(CLONE_NEWNS), 0);
    assert_int_equal(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
    assert_int_equal(
        mount(next_boot_id_file, "/proc/sys/kernel/random/boot_id", NULL, MS_BIND, NULL), 0);
}

void fleet_start_daemon(size_t host)
{
    fleet_enter_host(host);
    next_boot_id_file = fleet.hosts[host].boot_id_file;
    fleet.hosts[host].daemon = launch_daemon(use_boot_id);
}

void fleet_boot(size_t host)
{
    fleet.hosts[host].boot_id_file =
        sandbox_path(format("boot-%zu-%u", host, ++fleet.hosts[host].number));
    write_file(fleet.hosts[host].boot_id_file, read_file("/proc/sys/kernel/random/uuid"));
    fleet_start_daemon(host);
    fleet.hosts[host].is_off = false;
}

void fleet_set_up_host(size_t host)
{
    fleet.hosts[host].name = format("h%zu.%u", host, fleet.hosts[host].number);
    fleet_enter_host(host);
    assert_int_equal(mkdir(bag_path(""), 0711), 0);
    supervise_daemon();
    fleet_boot(host);
    for (size_t i = 0; i < FLEET_POOLS; i++) {
        const char *arguments[10] = {built("bin/slotbag"), "create", fleet_pools[i].name,
                                     fleet.etcd->setting};
        size_t count = 4;
        for (size_t j = 0; j < SB_LENGTH(fleet_pools[i].settings) && fleet_pools[i].settings[j];
             j++)
            arguments[count++] = fleet_pools[i].settings[j];
        if (addresses[i])
            arguments[count++] = addresses[i];
        if (fleet_pools[i].has_timeout)
            arguments[count] = FLEET_TIMEOUT_SETTING;
        succeeded(program_finish(program_start(NULL, arguments)));
    }
}

static void start_worker(size_t host, struct fleet_worker *worker)
{
    fleet_enter_host(host);
    struct rng own = rng_split(&fleet.rng);
    pid_t pid = fork_child();
    if (pid == 0) {
        dup2(launch_log_fd, STDERR_FILENO);
        fleet_work(worker, own);
    }
    worker->pid = pid;
}

void fleet_end_process(pid_t *pid)
{
    kill_process(*pid);
    await_exit(*pid);
    *pid = 0;
}

void fleet_check_verdict(void)
{
    const char *verdict = checker_verdict();
    if (*verdict)
        fail_msg("%.900s", verdict);
    /* With host_timeout, a host without a daemon cannot close the connections that lie idle. */
    if (fleet.servers[FLEET_CONNECTIONS]->most_live > (int)fleet_pools[FLEET_CONNECTIONS].slots)
        fail_msg("the server had %d connections", fleet.servers[FLEET_CONNECTIONS]->most_live);
}

bool fleet_was_killed_by_deadline(pid_t pid, bool has_timeout)
{
    int status = await_exit(pid);
    fleet_check_verdict();
    if (status != 0 && !(has_timeout && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
        fail_msg("process %d ended with status %#x", pid, status);
    fleet.deadline_kills += status != 0;
    return status != 0;
}

void fleet_look_after_hosts(void)
{
    usleep(20000);
    fleet_check_verdict();
    for (size_t host = 0; host < FLEET_HOSTS; host++) {
        if (fleet.hosts[host].daemon && has_exited(fleet.hosts[host].daemon))
            fail_msg("the daemon of %s ended with status %#x", fleet.hosts[host].name,
                     await_exit(fleet.hosts[host].daemon));
        for (size_t i = 0; i < FLEET_WORKERS && !fleet.hosts[host].is_off; i++) {
            struct fleet_worker *worker = &fleet.hosts[host].workers[i];
            if (!worker->pid || (has_exited(worker->pid) &&
                                 fleet_was_killed_by_deadline(worker->pid, worker->has_timeout)))
                start_worker(host, worker);
        }
    }
}

void fleet_shut_down(size_t number)
{
    struct fleet_host *host = &fleet.hosts[number];
    host->is_off = true;
    fleet_power_off(number);
    await_exit(host->daemon);
    host->daemon = 0;
    for (size_t i = 0; i < FLEET_WORKERS; i++) {
        await_exit(host->workers[i].pid);
        host->workers[i].pid = 0;
    }
}

void fleet_set_up(void)
{
    fleet.rng = rng_for_test();
    fleet.etcd = fleet_start();
    checker_open();
    fleet_set_limits();
    launch_log_fd = open_launch_log();
    began_ns = sb_now_ns();
    for (size_t pool = FLEET_CONNECTIONS; pool < FLEET_POOLS; pool += FLEET_KINDS) {
        struct server_address address = fleet_address(7000 + (unsigned)pool);
        fleet.servers[pool] = start_mock(&address, "", "!");
        addresses[pool] = address.setting;
    }
    fleet.hosts = shared_memory(FLEET_HOSTS * sizeof(*fleet.hosts));
    for (size_t host = 0; host < FLEET_HOSTS; host++) {
        fleet_set_up_host(host);
        for (size_t i = 0; i < FLEET_WORKERS; i++)
            fleet.hosts[host].workers[i] =
                (struct fleet_worker){.has_timeout = i % 2, .runs_jobs = i < 2};
    }
}
