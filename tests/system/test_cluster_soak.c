/*
 * Five hosts share pools through an etcd of three members, while the network is cut and daemons,
 * helpers, members and etcd are killed and stopped, and operators change the pools. No value is
 * held twice, no total is exceeded, and afterwards each host can have every slot.
 *
 * SOAK_SECONDS in the environment sets for how long random faults go on. Only a long run reboots
 * and replaces hosts, since each of those takes a lease's time to sort out. TEST_SEED repeats the
 * random numbers, though not the timing.
 */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "common/pidfd.h"
#include "tests/support/cluster.h"
#include "tests/support/daemon.h"
#include "tests/support/fleet_checker.h"
#include "tests/support/fleet_load.h"
#include "tests/support/fleet_network.h"

#define DEFAULT_SECONDS 6
#define LONG_RUN_SECONDS 30
#define WORKERS 5 /* of each host: the first two run jobs, and the odd ones have host_timeout */
#define LONGEST_GAP_MS 400
#define RECOVERY_MS 100000 /* for every host to have had every slot, on a busy machine */
#define FOR_EVER_MS 1000000

static struct host {
    const char *name;
    unsigned number; /* of machines that it has replaced, and of boots */
    const char *boot_id_file;
    pid_t daemon;
    pid_t changer; /* the latest command of an operator's */
    bool is_off;
    struct fleet_worker workers[WORKERS];
} * hosts;

static struct rng rng;
static struct etcd_servers *etcd;
static struct mock *servers[FLEET_POOLS];
static const char *addresses[FLEET_POOLS];
static int64_t began_ns;
static unsigned fault_count, deadline_kills;

#define NOTE(pattern, ...)                                                                         \
    dprintf(launch_log_fd, "SOAK %.3f: " pattern "\n", (double)(sb_now_ns() - began_ns) / 1e9,     \
            __VA_ARGS__)
static int launch_log_fd; /* so that the faults are among the daemons' lines */

static void enter_host(size_t host)
{
    fleet_enter(host);
    on_host(hosts[host].name);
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

static void start_daemon(size_t host)
{
    enter_host(host);
    next_boot_id_file = hosts[host].boot_id_file;
    hosts[host].daemon = launch_daemon(use_boot_id);
}

static void boot(size_t host)
{
    hosts[host].boot_id_file = sandbox_path(format("boot-%zu-%u", host, ++hosts[host].number));
    write_file(hosts[host].boot_id_file, read_file("/proc/sys/kernel/random/uuid"));
    start_daemon(host);
    hosts[host].is_off = false;
}

static void set_up_host(size_t host)
{
    hosts[host].name = format("h%zu.%u", host, hosts[host].number);
    enter_host(host);
    assert_int_equal(mkdir(bag_path(""), 0711), 0);
    supervise_daemon();
    boot(host);
    for (size_t i = 0; i < FLEET_POOLS; i++) {
        const char *arguments[10] = {built("bin/slotbag"), "create", fleet_pools[i].name,
                                     etcd->setting};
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
    enter_host(host);
    struct rng own = rng_split(&rng);
    pid_t pid = fork_child();
    if (pid == 0) {
        dup2(launch_log_fd, STDERR_FILENO);
        fleet_work(worker, own);
    }
    worker->pid = pid;
}

static void end_process(pid_t *pid)
{
    kill_process(*pid);
    await_exit(*pid);
    *pid = 0;
}

static void check_verdict(void)
{
    const char *verdict = checker_verdict();
    if (*verdict)
        fail_msg("%.900s", verdict);
    /* With host_timeout, a host without a daemon cannot close the connections that lie idle. */
    if (servers[FLEET_CONNECTIONS]->most_live > (int)fleet_pools[FLEET_CONNECTIONS].slots)
        fail_msg("the server had %d connections", servers[FLEET_CONNECTIONS]->most_live);
}

/* Only a deadline may end a process of the test's. Gives true if it did. */
static bool was_killed_by_deadline(pid_t pid, bool has_timeout)
{
    int status = await_exit(pid);
    check_verdict();
    if (status != 0 && !(has_timeout && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL))
        fail_msg("process %d ended with status %#x", pid, status);
    deadline_kills += status != 0;
    return status != 0;
}

static void look_after_hosts(void)
{
    usleep(20000);
    check_verdict();
    for (size_t host = 0; host < FLEET_HOSTS; host++) {
        if (hosts[host].daemon && has_exited(hosts[host].daemon))
            fail_msg("the daemon of %s ended with status %#x", hosts[host].name,
                     await_exit(hosts[host].daemon));
        for (size_t i = 0; i < WORKERS && !hosts[host].is_off; i++) {
            struct fleet_worker *worker = &hosts[host].workers[i];
            if (!worker->pid || (has_exited(worker->pid) &&
                                 was_killed_by_deadline(worker->pid, worker->has_timeout)))
                start_worker(host, worker);
        }
    }
}

/* A fault that has been injected, and not yet undone. */
struct injury {
    const struct fault *fault;
    size_t host;
    size_t member; /* of etcd */
    int stopped;   /* a pidfd, since its process may be reaped meanwhile */
    int64_t until_ns;
};

static void cut_host(struct injury *injury)
{
    size_t other = rng_below(&rng, 4) ? FLEET_EVERYONE : FLEET_HOSTS + rng_below(&rng, etcd->count);
    fleet_cut(injury->host, other, 1 + rng_below(&rng, FLEET_BOTH_WAYS));
}

static void reconnect_host(struct injury *injury)
{
    fleet_reconnect(injury->host);
}

static void kill_daemon(struct injury *injury)
{
    end_process(&hosts[injury->host].daemon);
}

static void restart_killed_daemon(struct injury *injury)
{
    start_daemon(injury->host);
}

static void stop(struct injury *injury, pid_t pid)
{
    injury->stopped = pid > 1 ? pidfd_open(pid, 0) : -1;
    pidfd_send_signal(injury->stopped, SIGSTOP, NULL, 0);
}

static void continue_stopped(struct injury *injury)
{
    pidfd_send_signal(injury->stopped, SIGCONT, NULL, 0);
    close(injury->stopped);
}

static void stop_daemon(struct injury *injury)
{
    stop(injury, hosts[injury->host].daemon);
}

/* One of the daemon's own children, or 0. */
static pid_t random_helper(size_t host)
{
    pid_t pid = hosts[host].daemon
                    ? child_of(hosts[host].daemon, (int)rng_below(&rng, FLEET_POOLS + 1))
                    : 0;
    return strcmp(read_file(format("/proc/%d/comm", pid)), "slotbag-cluster\n") ? 0 : pid;
}

static void kill_if_any(pid_t pid)
{
    if (pid > 1)
        kill(pid, SIGKILL);
}

static void kill_helper(struct injury *injury)
{
    kill_if_any(random_helper(injury->host));
}

static void stop_helper(struct injury *injury)
{
    stop(injury, random_helper(injury->host));
}

static void kill_worker(struct injury *injury)
{
    end_process(&hosts[injury->host].workers[rng_below(&rng, WORKERS)].pid);
}

static void stop_member(struct injury *injury)
{
    stop(injury, hosts[injury->host].workers[rng_below(&rng, 2) ? 2 : 4].pid);
}

/* It counts as the daemon's injury, since only a running daemon can end a stopped holder. */
static void stop_timed_member(struct injury *injury)
{
    stop(injury, hosts[injury->host].workers[3].pid);
}

/* Of a pool without host_timeout: a job that has lost both keeper and daemon has no deadline. */
static void kill_keeper(struct injury *injury)
{
    pid_t run = child_of(hosts[injury->host].workers[0].pid, 0);
    kill_if_any(run ? child_of(run, 0) : 0);
}

static size_t pick_member(struct injury *injury)
{
    fleet_enter(FLEET_BRIDGE);
    injury->member = rng_below(&rng, 4) ? etcd_leader(etcd) : rng_below(&rng, etcd->count);
    return injury->member;
}

static void kill_etcd(struct injury *injury)
{
    end_process(&etcd->pids[pick_member(injury)]);
}

static void restart_etcd(struct injury *injury)
{
    fleet_start_etcd_member(etcd, injury->member);
}

static void stop_etcd(struct injury *injury)
{
    stop(injury, etcd->pids[pick_member(injury)]);
}

/* From its peers alone, so that hosts go on talking to a deposed leader. */
static void cut_etcd(struct injury *injury)
{
    size_t member = pick_member(injury);
    for (size_t i = 1; i < etcd->count; i++)
        fleet_cut(FLEET_HOSTS + member, FLEET_HOSTS + (member + i) % etcd->count, FLEET_BOTH_WAYS);
}

static void reconnect_etcd(struct injury *injury)
{
    fleet_reconnect(FLEET_HOSTS + injury->member);
}

static void power_off(struct injury *injury)
{
    struct host *host = &hosts[injury->host];
    host->is_off = true;
    fleet_power_off(injury->host);
    await_exit(host->daemon);
    host->daemon = 0;
    for (size_t i = 0; i < WORKERS; i++) {
        await_exit(host->workers[i].pid);
        host->workers[i].pid = 0;
    }
}

static void power_on(struct injury *injury)
{
    boot(injury->host);
}

/* What an operator does, and what undoes it. None raises a limit that the checker has. */
static const struct change {
    const char *pool;
    const char *commands[2][2];
} changes[] = {
    {"count", {{"set", "slots=4"}, {"set", "slots=6"}}},
    {"count", {{"drain", "1"}, {"undrain", "1"}}},
    {"tokens", {{"set", "values=e,b,c"}, {"set", "values=a,b,c,d,e,f"}}},
    {"tokens", {{"drain", "b"}, {"undrain", "b"}}},
    {"timed-tokens", {{"set", "values=a,b,c"}, {"set", "values=a,a,b,c,d,e"}}},
    {"timed-count", {{"pause"}, {"resume"}}},
    {"made", {{"refresh"}, {"resume"}}},
    {"connections", {{"drain", "0"}, {"undrain", "0"}}},
    {"connections", {{"refresh"}, {"resume"}}},
};

/* It may fail, since its host may be injured. */
static void change_pool(size_t number)
{
    const struct change *change = &changes[rng_below(&rng, SB_LENGTH(changes))];
    const char *const *command = change->commands[!rng_below(&rng, 3)];
    struct host *host = &hosts[number];
    if (host->is_off || (host->changer && !has_exited(host->changer)))
        return;
    if (host->changer)
        await_exit(host->changer);
    NOTE("%s %s %s", command[0], change->pool, command[1] ?: "");
    enter_host(number);
    host->changer = START(built("bin/slotbag"), command[0], change->pool, command[1]).pid;
}

static bool manages(const char *pool, const char *const command[2])
{
    look_after_hosts();
    enter_host(0);
    return SLOTBAG(command[0], pool, command[1]).status == 0;
}

/* Each is done again first, since a host that has not heard of a drain would not undo it. */
static void undo_changes(void)
{
    for (struct host *host = hosts; host < hosts + FLEET_HOSTS; host++)
        if (host->changer) {
            await_exit(host->changer);
            host->changer = 0;
        }
    for (size_t i = 0; i < SB_LENGTH(changes); i++)
        for (size_t step = 0; step < 2; step++)
            EVENTUALLY(manages(changes[i].pool, changes[i].commands[step]));
}

static const struct fault {
    const char *name;
    void (*strike)(struct injury *);
    void (*undo)(struct injury *);
    /* What it injures. Each of these has one injury at a time. */
    enum {
        LINK,
        DAEMON,
        HELPER,
        WORKER,
        ETCD,
    } part;
    unsigned weight;
} faults[] = {
    {"cut", cut_host, reconnect_host, LINK, 8},
    {"kill the daemon", kill_daemon, restart_killed_daemon, DAEMON, 5},
    {"stop the daemon", stop_daemon, continue_stopped, DAEMON, 3},
    {"kill a helper", kill_helper, NULL, HELPER, 10},
    {"stop a helper", stop_helper, continue_stopped, HELPER, 6},
    {"kill a worker", kill_worker, NULL, WORKER, 5},
    {"stop a member", stop_member, continue_stopped, WORKER, 3},
    {"stop a member with a deadline", stop_timed_member, continue_stopped, DAEMON, 2},
    {"kill a keeper", kill_keeper, NULL, WORKER, 3},
    {"kill etcd", kill_etcd, restart_etcd, ETCD, 2},
    {"stop etcd", stop_etcd, continue_stopped, ETCD, 2},
    {"cut etcd", cut_etcd, reconnect_etcd, ETCD, 2},
    {"reboot", power_off, power_on, DAEMON, 1},
};

static struct injury injuries[FLEET_HOSTS][ETCD + 1];

static void heal_until(int64_t now_ns)
{
    for (size_t host = 0; host < FLEET_HOSTS; host++)
        for (struct injury *injury = injuries[host]; injury <= &injuries[host][ETCD]; injury++)
            if (injury->fault && injury->until_ns <= now_ns) {
                NOTE("%s: undo '%s'", hosts[host].name, injury->fault->name);
                injury->fault->undo(injury);
                injury->fault = NULL;
            }
}

static void inject_fault(bool is_long_run)
{
    const struct fault *fault = RNG_PICK(&rng, faults);
    size_t host = fault->part == ETCD ? 0 : rng_below(&rng, FLEET_HOSTS);
    uint32_t lasts_ms = rng_below(&rng, rng_below(&rng, 4) ? 1000 : 2 * FLEET_TIMEOUT_MS);
    struct injury *injury = &injuries[host][fault->part];
    if (injury->fault || hosts[host].is_off || (fault->strike == power_off && !is_long_run))
        return;
    NOTE("%s: %s", fault->part == ETCD ? "leader or member" : hosts[host].name, fault->name);
    *injury = (struct injury){.fault = fault->undo ? fault : NULL, .host = host};
    fault->strike(injury);
    injury->until_ns = sb_now_ns() + lasts_ms * SB_MS;
    fault_count++;
}

static void inject_faults(int64_t duration_ns, bool is_long_run)
{
    for (int64_t end_ns = sb_now_ns() + duration_ns, next_ns = 0; sb_now_ns() < end_ns;) {
        look_after_hosts();
        if (sb_now_ns() >= next_ns) {
            inject_fault(is_long_run);
            if (!rng_below(&rng, 2))
                change_pool(rng_below(&rng, FLEET_HOSTS));
            next_ns = sb_now_ns() + rng_below(&rng, LONGEST_GAP_MS) * SB_MS;
        }
        heal_until(sb_now_ns());
    }
    heal_until(INT64_MAX);
    undo_changes();
}

static pid_t start_holder(size_t host, size_t pool, unsigned count, unsigned hold_ms,
                          _Atomic bool *is_held)
{
    enter_host(host);
    pid_t pid = fork_child();
    if (pid == 0)
        fleet_hold(pool, count, hold_ms, is_held);
    return pid;
}

static void hurry_workers(bool is_hurried)
{
    for (size_t host = 0; host < FLEET_HOSTS; host++)
        for (size_t i = 0; i < WORKERS; i++)
            hosts[host].workers[i].is_hurried = is_hurried;
}

static void fail_if_late(int64_t since_ns, size_t host, size_t pool)
{
    if (sb_now_ns() - since_ns < RECOVERY_MS * SB_MS)
        return;
    enter_host(host);
    fputs(SLOTBAG("status", fleet_pools[pool].name).out, stderr);
    fleet_enter(FLEET_BRIDGE);
    fputs(ETCDCTL(etcd, "get", "--prefix", format("/slotbag/%s/", fleet_pools[pool].name)).out,
          stderr);
    fail_msg("a slot is lost: %s never got what it asked of %s", hosts[host].name,
             fleet_pools[pool].name);
}

/* These hosts all ask at once, beside the workers, for every slot of each of these pools. */
static void take_everything(size_t first_host, size_t last_host, size_t first_pool)
{
    pid_t takers[FLEET_HOSTS][FLEET_POOLS] = {0};
    bool is_done[FLEET_HOSTS][FLEET_POOLS] = {0};
    int64_t since_ns = sb_now_ns();
    for (size_t left = (last_host + 1 - first_host) * (FLEET_POOLS - first_pool); left > 0;) {
        look_after_hosts();
        for (size_t host = first_host; host <= last_host; host++)
            for (size_t pool = first_pool; pool < FLEET_POOLS; pool++) {
                pid_t *taker = &takers[host][pool];
                if (is_done[host][pool])
                    continue;
                fail_if_late(since_ns, host, pool);
                if (*taker && !has_exited(*taker))
                    continue;
                if (!*taker || was_killed_by_deadline(*taker, fleet_pools[pool].has_timeout)) {
                    *taker = start_holder(host, pool, fleet_pools[pool].slots, 1, NULL);
                    continue;
                }
                is_done[host][pool] = true;
                left--;
            }
    }
    NOTE("every slot was had within %.1f s", (double)(sb_now_ns() - since_ns) / 1e9);
}

/* Chance may not bring this about in a short run: a host with holders is cut off, daemon and all.
 */
static void strand_holders(void)
{
    _Atomic bool *is_held = shared_memory(FLEET_POOLS * sizeof(*is_held));
    pid_t holders[FLEET_POOLS];
    for (size_t pool = 0; pool < FLEET_POOLS; pool++)
        holders[pool] = start_holder(0, pool, 1, FOR_EVER_MS, &is_held[pool]);
    for (size_t pool = 0; pool < FLEET_POOLS; pool++)
        for (int64_t since_ns = sb_now_ns(); !is_held[pool]; look_after_hosts())
            fail_if_late(since_ns, 0, pool);
    NOTE("%s: cut, and kill the daemon", hosts[0].name);
    fleet_cut(0, FLEET_EVERYONE, FLEET_BOTH_WAYS);
    end_process(&hosts[0].daemon);

    take_everything(1, 1, FLEET_KINDS);
    for (size_t pool = 0; pool < FLEET_POOLS; pool++) {
        assert_true(fleet_pools[pool].has_timeout || !has_exited(holders[pool]));
        end_process(&holders[pool]);
    }
    start_daemon(0);
    fleet_reconnect(0);
}

static bool has_biased_slot(const struct sb_bag *bag)
{
    look_after_hosts();
    for (uint32_t index = 0; index < fleet_pools[FLEET_COUNT].slots; index++)
        if (sb_word_state(*sb_word_at(bag, index)) == SB_BIASED)
            return true;
    return false;
}

/* Nor this: another host takes a slot from the thread that it is biased to, as that goes on. */
static void take_biased_slot(void)
{
    enter_host(1);
    struct sb_bag bag = map_segment(fleet_pools[FLEET_COUNT].name);
    pid_t owner = fork_child();
    if (owner == 0)
        fleet_cycle(FLEET_COUNT);
    EVENTUALLY(has_biased_slot(&bag));
    pid_t taker = start_holder(2, FLEET_COUNT, fleet_pools[FLEET_COUNT].slots, 20, NULL);
    for (int64_t since_ns = sb_now_ns(); !has_exited(taker); look_after_hosts())
        fail_if_late(since_ns, 2, FLEET_COUNT);
    was_killed_by_deadline(taker, false);
    end_process(&owner);
}

static bool forgets(size_t host, size_t pool, const char *name)
{
    look_after_hosts();
    enter_host(host);
    return SLOTBAG("forget-host", fleet_pools[pool].name, name).status == 0;
}

/* The pools with host_timeout forget the old machine by themselves. */
static void replace_host(void)
{
    size_t host = rng_below(&rng, FLEET_HOSTS);
    const char *old_name = hosts[host].name;
    NOTE("%s: replace", old_name);
    power_off(&(struct injury){.host = host});
    set_up_host(host);
    for (size_t pool = 0; pool < FLEET_KINDS; pool++)
        EVENTUALLY(forgets(host, pool, old_name));
}

static void set_up_fleet(void)
{
    rng = rng_for_test();
    etcd = fleet_start();
    checker_open();
    fleet_set_limits();
    launch_log_fd = open_launch_log();
    began_ns = sb_now_ns();
    for (size_t pool = FLEET_CONNECTIONS; pool < FLEET_POOLS; pool += FLEET_KINDS) {
        struct server_address address = fleet_address(7000 + (unsigned)pool);
        servers[pool] = start_mock(&address, "", "!");
        addresses[pool] = address.setting;
    }
    hosts = shared_memory(FLEET_HOSTS * sizeof(*hosts));
    for (size_t host = 0; host < FLEET_HOSTS; host++) {
        set_up_host(host);
        for (size_t i = 0; i < WORKERS; i++)
            hosts[host].workers[i] =
                (struct fleet_worker){.has_timeout = i % 2, .runs_jobs = i < 2};
    }
}

static void test_no_slot_is_doubled_or_lost_across_hosts(void **state)
{
    (void)state;
    const char *asked = getenv("SOAK_SECONDS");
    long seconds = asked ? strtol(asked, NULL, 10) : DEFAULT_SECONDS;
    bool is_long_run = seconds >= LONG_RUN_SECONDS;
    set_up_fleet();
    hurry_workers(true);
    take_biased_slot();
    strand_holders();
    for (long left = seconds; left > 0; left -= LONG_RUN_SECONDS) {
        alarm(10 * RECOVERY_MS / 1000);
        hurry_workers(false);
        inject_faults((left < LONG_RUN_SECONDS ? left : LONG_RUN_SECONDS) * SB_SECOND, is_long_run);
        hurry_workers(true);
        take_everything(0, FLEET_HOSTS - 1, 0);
        if (is_long_run && left == seconds) {
            replace_host();
            take_everything(0, FLEET_HOSTS - 1, 0);
        }
    }

    uint64_t leases[2] = {0};
    for (size_t host = 0; host < FLEET_HOSTS; host++)
        for (size_t i = 0; i < WORKERS; i++)
            leases[hosts[host].workers[i].runs_jobs] += hosts[host].workers[i].leases;
    print_message("%u faults among %llu borrows and %llu jobs; deadlines ended %u members\n",
                  fault_count, (unsigned long long)leases[0], (unsigned long long)leases[1],
                  deadline_kills);
    assert_true(leases[0] > 0 && leases[1] > 0);
    check_verdict();
    assert_int_equal(servers[FLEET_CONNECTIONS]->most_live, fleet_pools[FLEET_CONNECTIONS].slots);
    assert_int_equal(checker_most_uses_at_once(), fleet_pools[FLEET_POOLS - 1].slots);
}

int main(int count, char *arguments[])
{
    const struct CMUnitTest tests[] = {TEST(test_no_slot_is_doubled_or_lost_across_hosts)};
    return count > 1 ? fleet_job_main(arguments) : RUN_ONCE(tests);
}
