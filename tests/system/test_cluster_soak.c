/*
 * Five hosts share pools through an etcd of three members, while the network is cut and daemons,
 * helpers, members and etcd are killed and stopped, and operators change the pools. No value is
 * held twice, no total is exceeded, and afterwards each host can have every slot.
 *
 * SOAK_SECONDS in the environment sets for how long random faults go on. Only a long run reboots
 * and replaces hosts, since each of those takes a lease's time to sort out. TEST_SEED repeats the
 * random numbers, though not the timing.
 */
#include <stdio.h>

#include "tests/support/daemon.h"
#include "tests/support/fleet_checker.h"
#include "tests/support/fleet_faults.h"
#include "tests/support/fleet_hosts.h"

#define DEFAULT_SECONDS 6
#define LONG_RUN_SECONDS 30
#define RECOVERY_MS 100000 /* for every host to have had every slot, on a busy machine */
#define FOR_EVER_MS 1000000

static pid_t start_holder(size_t host, size_t pool, unsigned count, unsigned hold_ms,
                          _Atomic bool *is_held)
{
    fleet_enter_host(host);
    pid_t pid = fork_child();
    if (pid == 0)
        fleet_hold(pool, count, hold_ms, is_held);
    return pid;
}

static void hurry_workers(bool is_hurried)
{
    for (size_t host = 0; host < FLEET_HOSTS; host++)
        for (size_t i = 0; i < FLEET_WORKERS; i++)
            fleet.hosts[host].workers[i].is_hurried = is_hurried;
}

static void fail_if_late(int64_t since_ns, size_t host, size_t pool)
{
    if (sb_now_ns() - since_ns < RECOVERY_MS * SB_MS)
        return;
    fleet_enter_host(host);
    fputs(SLOTBAG("status", fleet_pools[pool].name).out, stderr);
    fleet_enter(FLEET_BRIDGE);
    fputs(
        ETCDCTL(fleet.etcd, "get", "--prefix", format("/slotbag/%s/", fleet_pools[pool].name)).out,
        stderr);
    fail_msg("a slot is lost: %s never got what it asked of %s", fleet.hosts[host].name,
             fleet_pools[pool].name);
}

/* These hosts all ask at once, beside the workers, for every slot of each of these pools. */
static void take_everything(size_t first_host, size_t last_host, size_t first_pool)
{
    pid_t takers[FLEET_HOSTS][FLEET_POOLS] = {0};
    bool is_done[FLEET_HOSTS][FLEET_POOLS] = {0};
    int64_t since_ns = sb_now_ns();
    for (size_t left = (last_host + 1 - first_host) * (FLEET_POOLS - first_pool); left > 0;) {
        fleet_look_after_hosts();
        for (size_t host = first_host; host <= last_host; host++)
            for (size_t pool = first_pool; pool < FLEET_POOLS; pool++) {
                pid_t *taker = &takers[host][pool];
                if (is_done[host][pool])
                    continue;
                fail_if_late(since_ns, host, pool);
                if (*taker && !has_exited(*taker))
                    continue;
                if (!*taker ||
                    fleet_was_killed_by_deadline(*taker, fleet_pools[pool].has_timeout)) {
                    *taker = start_holder(host, pool, fleet_pools[pool].slots, 1, NULL);
                    continue;
                }
                is_done[host][pool] = true;
                left--;
            }
    }
    fleet_note("every slot was had within %.1f s", (double)(sb_now_ns() - since_ns) / 1e9);
}

/* A short run may not bring this about: a host with holders is cut off, daemon and all. */
static void strand_holders(void)
{
    _Atomic bool *is_held = shared_memory(FLEET_POOLS * sizeof(*is_held));
    pid_t holders[FLEET_POOLS];
    for (size_t pool = 0; pool < FLEET_POOLS; pool++)
        holders[pool] = start_holder(0, pool, 1, FOR_EVER_MS, &is_held[pool]);
    for (size_t pool = 0; pool < FLEET_POOLS; pool++)
        for (int64_t since_ns = sb_now_ns(); !is_held[pool]; fleet_look_after_hosts())
            fail_if_late(since_ns, 0, pool);
    fleet_note("%s: cut, and kill the daemon", fleet.hosts[0].name);
    fleet_cut(0, FLEET_EVERYONE, FLEET_BOTH_WAYS);
    fleet_end_process(&fleet.hosts[0].daemon);

    take_everything(1, 1, FLEET_KINDS);
    for (size_t pool = 0; pool < FLEET_POOLS; pool++) {
        assert_true(fleet_pools[pool].has_timeout || !has_exited(holders[pool]));
        fleet_end_process(&holders[pool]);
    }
    fleet_start_daemon(0);
    fleet_reconnect(0);
}

static bool has_biased_slot(const struct sb_bag *bag)
{
    fleet_look_after_hosts();
    for (uint32_t index = 0; index < fleet_pools[FLEET_COUNT].slots; index++)
        if (sb_word_state(*sb_word_at(bag, index)) == SB_BIASED)
            return true;
    return false;
}

/* Nor this: another host takes a slot from the thread that it is biased to, as that goes on. */
static void take_biased_slot(void)
{
    fleet_enter_host(1);
    struct sb_bag bag = map_segment(fleet_pools[FLEET_COUNT].name);
    pid_t owner = fork_child();
    if (owner == 0)
        fleet_cycle(FLEET_COUNT);
    EVENTUALLY(has_biased_slot(&bag));
    pid_t taker = start_holder(2, FLEET_COUNT, fleet_pools[FLEET_COUNT].slots, 20, NULL);
    for (int64_t since_ns = sb_now_ns(); !has_exited(taker); fleet_look_after_hosts())
        fail_if_late(since_ns, 2, FLEET_COUNT);
    fleet_was_killed_by_deadline(taker, false);
    fleet_end_process(&owner);
}

static bool forgets(size_t host, size_t pool, const char *name)
{
    fleet_look_after_hosts();
    fleet_enter_host(host);
    return SLOTBAG("forget-host", fleet_pools[pool].name, name).status == 0;
}

/* The pools with host_timeout forget the old machine by themselves. */
static void replace_host(void)
{
    size_t host = rng_below(&fleet.rng, FLEET_HOSTS);
    const char *old_name = fleet.hosts[host].name;
    fleet_note("%s: replace", old_name);
    fleet_shut_down(host);
    fleet_set_up_host(host);
    for (size_t pool = 0; pool < FLEET_KINDS; pool++)
        EVENTUALLY(forgets(host, pool, old_name));
}

static void test_no_slot_is_doubled_or_lost_across_hosts(void **state)
{
    (void)state;
    const char *asked = getenv("SOAK_SECONDS");
    long seconds = asked ? strtol(asked, NULL, 10) : DEFAULT_SECONDS;
    bool is_long_run = seconds >= LONG_RUN_SECONDS;
    fleet_set_up();
    hurry_workers(true);
    take_biased_slot();
    strand_holders();
    for (long left = seconds; left > 0; left -= LONG_RUN_SECONDS) {
        alarm(10 * RECOVERY_MS / 1000);
        hurry_workers(false);
        fleet_inject_faults((left < LONG_RUN_SECONDS ? left : LONG_RUN_SECONDS) * SB_SECOND,
                            is_long_run);
        hurry_workers(true);
        take_everything(0, FLEET_HOSTS - 1, 0);
        if (is_long_run && left == seconds) {
            replace_host();
            take_everything(0, FLEET_HOSTS - 1, 0);
        }
    }

    uint64_t leases[2] = {0};
    for (size_t host = 0; host < FLEET_HOSTS; host++)
        for (size_t i = 0; i < FLEET_WORKERS; i++)
            leases[fleet.hosts[host].workers[i].runs_jobs] += fleet.hosts[host].workers[i].leases;
    print_message("%u faults among %llu borrows and %llu jobs; deadlines ended %u members\n",
                  fleet.fault_count, (unsigned long long)leases[0], (unsigned long long)leases[1],
                  fleet.deadline_kills);
    assert_true(leases[0] > 0 && leases[1] > 0);
    fleet_check_verdict();
    assert_int_equal(fleet.servers[FLEET_CONNECTIONS]->most_live,
                     fleet_pools[FLEET_CONNECTIONS].slots);
    assert_int_equal(checker_most_uses_at_once(), fleet_pools[FLEET_POOLS - 1].slots);
}

int main(int count, char *arguments[])
{
    const struct CMUnitTest tests[] = {TEST(test_no_slot_is_doubled_or_lost_across_hosts)};
    return count > 1 ? fleet_job_main(arguments) : RUN_ONCE(tests);
}
