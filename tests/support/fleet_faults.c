#include "tests/support/fleet_faults.h"

#include <signal.h>

#include "common/pidfd.h"
#include "tests/support/daemon.h"
#include "tests/support/fleet_hosts.h"

#define LONGEST_GAP_MS 400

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
    size_t other = rng_below(&fleet.rng, 4)
                       ? FLEET_EVERYONE
                       : FLEET_HOSTS + rng_below(&fleet.rng, fleet.etcd->count);
    fleet_cut(injury->host, other, 1 + rng_below(&fleet.rng, FLEET_BOTH_WAYS));
}

static void reconnect_host(struct injury *injury)
{
    fleet_reconnect(injury->host);
}

static void kill_daemon(struct injury *injury)
{
    fleet_end_process(&fleet.hosts[injury->host].daemon);
}

static void restart_killed_daemon(struct injury *injury)
{
    fleet_start_daemon(injury->host);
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
    stop(injury, fleet.hosts[injury->host].daemon);
}

/* One of the daemon's own children, or 0. */
static pid_t random_helper(size_t host)
{
    pid_t pid = fleet.hosts[host].daemon ? child_of(fleet.hosts[host].daemon,
                                                    (int)rng_below(&fleet.rng, FLEET_POOLS + 1))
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
    fleet_end_process(&fleet.hosts[injury->host].workers[rng_below(&fleet.rng, FLEET_WORKERS)].pid);
}

static void stop_member(struct injury *injury)
{
    stop(injury, fleet.hosts[injury->host].workers[rng_below(&fleet.rng, 2) ? 2 : 4].pid);
}

/* It counts as the daemon's injury, since only a running daemon can end a stopped holder. */
static void stop_timed_member(struct injury *injury)
{
    stop(injury, fleet.hosts[injury->host].workers[3].pid);
}

/* Of a pool without host_timeout: a job that has lost both keeper and daemon has no deadline. */
static void kill_keeper(struct injury *injury)
{
    pid_t run = child_of(fleet.hosts[injury->host].workers[0].pid, 0);
    kill_if_any(run ? child_of(run, 0) : 0);
}

static size_t pick_member(struct injury *injury)
{
    fleet_enter(FLEET_BRIDGE);
    injury->member = rng_below(&fleet.rng, 4) ? etcd_leader(fleet.etcd)
                                              : rng_below(&fleet.rng, fleet.etcd->count);
    return injury->member;
}

static void kill_etcd(struct injury *injury)
{
    fleet_end_process(&fleet.etcd->pids[pick_member(injury)]);
}

static void restart_etcd(struct injury *injury)
{
    fleet_start_etcd_member(fleet.etcd, injury->member);
}

static void stop_etcd(struct injury *injury)
{
    stop(injury, fleet.etcd->pids[pick_member(injury)]);
}

/* From its peers alone, so that hosts go on talking to a deposed leader. */
static void cut_etcd(struct injury *injury)
{
    size_t member = pick_member(injury);
    for (size_t i = 1; i < fleet.etcd->count; i++)
        fleet_cut(FLEET_HOSTS + member, FLEET_HOSTS + (member + i) % fleet.etcd->count,
                  FLEET_BOTH_WAYS);
}

static void reconnect_etcd(struct injury *injury)
{
    fleet_reconnect(FLEET_HOSTS + injury->member);
}

static void power_off(struct injury *injury)
{
    fleet_shut_down(injury->host);
}

static void power_on(struct injury *injury)
{
    fleet_boot(injury->host);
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
    const struct change *change = &changes[rng_below(&fleet.rng, SB_LENGTH(changes))];
    const char *const *command = change->commands[!rng_below(&fleet.rng, 3)];
    struct fleet_host *host = &fleet.hosts[number];
    if (host->is_off || (host->changer && !has_exited(host->changer)))
        return;
    if (host->changer)
        await_exit(host->changer);
    fleet_note("%s %s %s", command[0], change->pool, command[1] ?: "");
    fleet_enter_host(number);
    host->changer = START(built("bin/slotbag"), command[0], change->pool, command[1]).pid;
}

static bool manages(const char *pool, const char *const command[2])
{
    fleet_look_after_hosts();
    fleet_enter_host(0);
    return SLOTBAG(command[0], pool, command[1]).status == 0;
}

/* Each is done again first, since a host that has not heard of a drain would not undo it. */
static void undo_changes(void)
{
    for (struct fleet_host *host = fleet.hosts; host < fleet.hosts + FLEET_HOSTS; host++)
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
                fleet_note("%s: undo '%s'", fleet.hosts[host].name, injury->fault->name);
                injury->fault->undo(injury);
                injury->fault = NULL;
            }
}

static void inject_fault(bool is_long_run)
{
    const struct fault *fault = RNG_PICK(&fleet.rng, faults);
    size_t host = fault->part == ETCD ? 0 : rng_below(&fleet.rng, FLEET_HOSTS);
    uint32_t lasts_ms =
        rng_below(&fleet.rng, rng_below(&fleet.rng, 4) ? 1000 : 2 * FLEET_TIMEOUT_MS);
    struct injury *injury = &injuries[host][fault->part];
    if (injury->fault || fleet.hosts[host].is_off || (fault->strike == power_off && !is_long_run))
        return;
    fleet_note("%s: %s", fault->part == ETCD ? "leader or member" : fleet.hosts[host].name,
               fault->name);
    *injury = (struct injury){.fault = fault->undo ? fault : NULL, .host = host};
    fault->strike(injury);
    injury->until_ns = sb_now_ns() + lasts_ms * SB_MS;
    fleet.fault_count++;
}

void fleet_inject_faults(int64_t duration_ns, bool is_long_run)
{
    for (int64_t end_ns = sb_now_ns() + duration_ns, next_ns = 0; sb_now_ns() < end_ns;) {
        fleet_look_after_hosts();
        if (sb_now_ns() >= next_ns) {
            inject_fault(is_long_run);
            if (!rng_below(&fleet.rng, 2))
                change_pool(rng_below(&fleet.rng, FLEET_HOSTS));
            next_ns = sb_now_ns() + rng_below(&fleet.rng, LONGEST_GAP_MS) * SB_MS;
        }
        heal_until(sb_now_ns());
    }
    heal_until(INT64_MAX);
    undo_changes();
}
