/* What a host lends and frees when etcd, its daemon, its helper or the whole machine fails. */
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "tests/support/cluster.h"
#include "tests/support/daemon.h"
#include "tests/support/host.h"
#include "tests/support/servers.h"
#include "tests/support/token_commands.h"

static struct etcd_servers *etcd;

static void two_hosts(const char *setting)
{
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b", etcd, setting);
    JOIN_CLUSTER("a", etcd, setting);
}

static void crash_daemon(void)
{
    pid_t helper = cluster_helper_pid();
    kill_process(daemon_pid());
    EVENTUALLY(has_exited(helper));
}

static size_t keys_in(const char *folder)
{
    const char *prefix = format("/slotbag/p/%s/", folder);
    return count_of(succeeded(ETCDCTL(etcd, "get", "--keys-only", "--prefix", prefix)).out, prefix);
}

/* As time would, without the wait. */
static void expire_leases(void)
{
    const char *script = "for id in $(etcdctl $0 lease list | tail -n +2); do "
                         "etcdctl $0 lease revoke $id || :; done";
    succeeded(RUN("sh", "-c", script, format("--endpoints=%s", etcd->endpoints[0])));
}

static void test_a_host_lends_what_it_has_while_etcd_is_down(void **state)
{
    (void)state;
    two_hosts("values=x,y");
    struct child member = holder("p", 2);
    EXPECT_STEP(member, step_return_all, 0);
    kill_process(etcd->pids[0]);
    restart_daemon();

    EXPECT_STEP(member, step_borrow_many, 2);
    EXPECT_STEP(member, step_return_all, 0);
    EXPECT_REFUSED(SLOTBAG("pause", "p"), "etcd");
    on_host("b");
    expect_timeout_for(open_pool("p"), "etcd");

    struct child next = waiter("p", 2);
    restart_etcd_member(etcd, 0);
    EXPECT_DONE(next);
}

static void test_a_new_daemon_keeps_what_is_held_and_lends_nothing_that_was_given_up(void **state)
{
    (void)state;
    two_hosts("values=x,x,y");
    struct child first = holder("p", 2);
    EXPECT_STEP(first, step_return, 0);
    on_host("b");
    holder("p", 1);
    holder("p", 1);
    struct child next = waiter("p", 1);

    on_host("a");
    restart_daemon();

    expect_timeout_for(open_pool("p"), "this host has 1 of the cluster's 3; b has 2");
    assert_false(child_is_done(next));
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(next);
}

static bool changes_file_or_tells_helper(pid_t daemon)
{
    struct __ptrace_syscall_info call = {0};
    ptrace(PTRACE_GET_SYSCALL_INFO, daemon, sizeof(call), &call);
    return call.op == PTRACE_SYSCALL_INFO_ENTRY &&
           (call.entry.nr == SYS_pwrite64 || call.entry.nr == SYS_ftruncate ||
            call.entry.nr == SYS_sendto);
}

/* Kills the daemon just before the Nth such call. False if the borrower was served first. */
static bool kill_during_move(struct child giver, struct child borrower, int nth)
{
    pid_t daemon = daemon_pid();
    assert_int_equal(ptrace(PTRACE_SEIZE, daemon, 0, PTRACE_O_TRACESYSGOOD), 0);
    assert_int_equal(ptrace(PTRACE_INTERRUPT, daemon, 0, 0), 0);
    int status = 0;
    assert_int_equal(waitpid(daemon, &status, __WALL), daemon);
    EXPECT_STEP(giver, step_return, 0);
    child_begin(borrower, step_borrow, -1);
    while (nth && !child_is_done(borrower)) {
        assert_int_equal(ptrace(PTRACE_SYSCALL, daemon, 0, 0), 0);
        assert_int_equal(waitpid(daemon, &status, __WALL), daemon);
        nth -= changes_file_or_tells_helper(daemon);
    }
    if (nth) {
        assert_int_equal(ptrace(PTRACE_DETACH, daemon, 0, 0), 0);
        return false;
    }
    kill(daemon, SIGKILL);
    assert_int_equal(waitpid(daemon, &status, __WALL), daemon);
    daemon_pid();
    return true;
}

/* The giver holds its other two slots meanwhile. */
static void check_kills_during_a_move(const char *victim)
{
    two_hosts("values=x,y,z");
    struct child giver = child_start("p");
    on_host("b");
    struct child receiver = child_start("p");
    int nth = 0;
    for (bool was_killed = true; was_killed;) {
        EXPECT_STEP(giver, step_borrow_many, 3);
        on_host(victim);

        was_killed = kill_during_move(giver, receiver, ++nth);

        EXPECT_DONE(receiver);
        assert_int_equal(child_do(giver, step_borrow, 0).rc, -EAGAIN);
        assert_int_equal(keys_in("claims"), 3);
        assert_null(strstr(daemon_log(), "has lost"));
        EXPECT_STEP(receiver, step_return, 0);
        EXPECT_STEP(giver, step_return_all, 0);
    }
    assert_true(nth > 2);
}

static void test_a_giver_may_be_killed_at_each_step(void **state)
{
    (void)state;
    check_kills_during_a_move("a");
}

static void test_a_receiver_may_be_killed_at_each_step(void **state)
{
    (void)state;
    check_kills_during_a_move("b");
}

static void test_a_helper_is_replaced_if_killed_and_named_if_stopped(void **state)
{
    (void)state;
    two_hosts("slots=2");
    holder("p", 1);
    pid_t helper = cluster_helper_pid();
    stop_process(helper);
    struct child next = waiter("p", 1);
    expect_timeout_for(open_pool("p"), "slotbag-cluster has been stopped");

    kill_process(helper);

    EXPECT_DONE(next);
    EXPECT_LOG("slotbag-cluster was killed by signal 9");
}

static void test_a_stopped_daemon_keeps_its_slots_until_it_goes_on(void **state)
{
    (void)state;
    two_hosts("slots=1");
    struct child first = holder("p", 1);
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    on_host("b");
    struct child next = waiter("p", 1);

    EXPECT_STEP(first, step_return, 0);
    EXPECT_STEP(first, step_borrow, 0);
    EXPECT_STEP(first, step_return, 0);
    continue_process(daemon);

    EXPECT_DONE(next);
}

static void test_a_daemon_that_stops_gives_up_only_pools_without_members(void **state)
{
    (void)state;
    two_hosts("slots=1");
    struct child member = holder("p", 1);
    pid_t helper = cluster_helper_pid();
    succeeded(SLOTBAG("shutdown"));
    EVENTUALLY(has_exited(helper));
    assert_int_equal(keys_in("claims"), 1);

    kill_process(member.pid);
    EVENTUALLY(pool_number("p", "held") == 0);
    succeeded(SLOTBAG("resume", "p")); /* so it has joined */
    succeeded(SLOTBAG("shutdown"));

    on_host("b");
    holder("p", 1);
}

static void test_a_daemon_that_stops_right_after_a_job_gives_up_its_slot(void **state)
{
    (void)state;
    two_hosts("slots=1");
    for (int i = 0; i < 12; i++) {
        pid_t helper = cluster_helper_pid();
        succeeded(RUN("sh", "-c", "$0 run p -- true && $0 shutdown", built("bin/slotbag")));
        EVENTUALLY(has_exited(helper));
        assert_int_equal(keys_in("claims"), 0);
    }
}

static void test_a_host_that_is_given_another_etcd_by_mistake_writes_nothing_there(void **state)
{
    (void)state;
    two_hosts("values=x,y");
    holder("p", 1);
    on_host("b");
    struct child member = holder("p", 1);
    struct etcd_servers *other = start_etcd((struct etcd_server_options){0});

    EXPECT_REFUSED(SLOTBAG("set", "p", other->setting), "does not have this host's pool");
    restart_daemon();
    EXPECT_REFUSED(SLOTBAG("pause", "p"), "does not have this host's pool");

    assert_string_equal(succeeded(ETCDCTL(other, "get", "--prefix", "/")).out, "");
    EXPECT_STEP(member, step_return_all, 0);
    succeeded(SLOTBAG("set", "p", etcd->setting));
    on_host("a");
    holder("p", 1);
    assert_int_equal(count_of(ETCDCTL(etcd, "get", "/slotbag/p/recovery").out, "recovery"), 0);
}

static void test_a_host_refuses_another_etcd_after_a_reboot_too(void **state)
{
    (void)state;
    private_host();
    etcd = start_etcd((struct etcd_server_options){0});
    struct etcd_servers *other = start_etcd((struct etcd_server_options){0});
    CREATE("p", "slots=1", etcd->setting);
    EXPECT_REFUSED(SLOTBAG("set", "p", other->setting), "does not have this host's pool");
    crash_daemon();

    reboot_host();
    restart_etcd_member(other, 0);
    await_etcd(other);

    expect_timeout_for(open_pool("p"), "does not have this host's pool");
    assert_string_equal(succeeded(ETCDCTL(other, "get", "--prefix", "/")).out, "");
}

static void test_a_new_helper_waits_for_a_host_that_only_its_daemon_remembers(void **state)
{
    (void)state;
    two_hosts("slots=1");
    on_host("b");
    struct child member = holder("p", 1);
    crash_daemon();
    on_host("a");
    expect_timeout_for(open_pool("p"), "b has 1");
    pid_t helper = cluster_helper_pid();
    stop_process(helper);

    succeeded(ETCDCTL(etcd, "del", "--prefix", "/slotbag/p/"));
    kill_process(helper);

    expect_timeout_for(open_pool("p"), "until host 'b'");
    struct child next = waiter("p", 1);
    on_host("b");
    daemon_pid();
    EVENTUALLY(keys_in("claims") == 1);
    assert_false(child_is_done(next));
    EXPECT_STEP(member, step_return, 0);
    EXPECT_DONE(next);
}

static void test_a_host_that_was_away_obeys_a_destroy_though_the_name_is_used_again(void **state)
{
    (void)state;
    two_hosts("slots=1");
    succeeded(SLOTBAG("run", "p", "--", "true"));
    crash_daemon();
    expire_leases();
    on_host("b");
    EVENTUALLY(SLOTBAG("forget-host", "p", "a").status == 0);
    succeeded(SLOTBAG("destroy", "p"));
    JOIN_CLUSTER("b", etcd, "values=x");

    on_host("a");
    daemon_pid();

    EVENTUALLY(SLOTBAG("show", "p").status != 0);
    assert_int_equal(keys_in("hosts"), 1);
    assert_int_equal(keys_in("claims"), 0);
}

static void test_a_host_that_cannot_take_the_settings_lends_no_slot_that_was_removed(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b", etcd, "slots=2", MAKE, DESTROY);
    JOIN_CLUSTER("a", etcd, "slots=2", MAKE, DESTROY);
    struct child member = holder("p", 2);
    on_host("b");
    succeeded(SLOTBAG("set", "p", "slots=1", "abandon_after=1h"));
    on_host("a");
    EXPECT_LOG("cannot take the cluster's settings");

    EXPECT_STEP(member, step_return_all, 0);

    EVENTUALLY(tokens_in_existence() == 1 && keys_in("claims") == 1);
    EXPECT_STEP(member, step_borrow, -1);
    assert_int_equal(child_do(member, step_borrow, 0).rc, -EAGAIN);
}

static void test_a_host_takes_a_new_address_for_the_same_etcd(void **state)
{
    (void)state;
    two_hosts("slots=1");
    holder("p", 1);

    succeeded(SLOTBAG("set", "p",
                      format("cluster=etcd://localhost%s", strrchr(etcd->endpoints[0], ':'))));

    succeeded(SLOTBAG("pause", "p"));
    assert_int_equal(keys_in("claims"), 1);
}

static void test_a_host_that_has_rebooted_frees_its_old_claims(void **state)
{
    (void)state;
    private_host();
    etcd = start_etcd((struct etcd_server_options){0});
    CREATE("p", "slots=1", etcd->setting);
    holder("p", 1);
    crash_daemon();
    expire_leases();

    reboot_host();
    restart_etcd_member(etcd, 0);
    await_etcd(etcd);
    daemon_pid();

    JOIN_CLUSTER("b", etcd, "slots=1");
    holder("p", 1);
    assert_int_equal(keys_in("hosts"), 2);
}

static void test_a_host_that_has_lost_its_claims_frees_none_that_is_held(void **state)
{
    (void)state;
    two_hosts("slots=1");
    struct child member = holder("p", 1);
    crash_daemon();
    assert_int_equal(unlink(bag_path("pools/p.claims")), 0);
    expire_leases();
    expect_timeout_for(open_pool("p"), "lost its list");
    on_host("b");
    struct child next = waiter("p", 1);
    let_daemon_sweep();
    assert_false(child_is_done(next));

    EXPECT_STEP(member, step_return, 0);

    EXPECT_DONE(next);
}

static void test_a_copy_of_a_host_is_a_new_host_with_no_claims(void **state)
{
    (void)state;
    two_hosts("slots=1");
    struct child member = holder("p", 1);
    EXPECT_STEP(member, step_return, 0);
    succeeded(
        RUN("sh", "-c", "mkdir -m 711 $0 && cp -a $SLOTBAG_DIR/pools $0", sandbox_path("host-c")));
    EXPECT_STEP(member, step_borrow, 0);

    on_host("c");
    expect_timeout_for(open_pool("p"), "this host has 0 of the cluster's 1; a has 1");

    EXPECT_LOG("joins its cluster as a new host");
    assert_int_equal(keys_in("hosts"), 3);
    struct child next = waiter("p", 1);
    EXPECT_STEP(member, step_return, 0);
    EXPECT_DONE(next);
}

static void test_a_forgotten_host_that_comes_back_stops_lending_what_it_lost(void **state)
{
    (void)state;
    two_hosts("slots=1");
    struct child member = holder("p", 1);
    on_host("b");
    EXPECT_REFUSED(SLOTBAG("forget-host", "p", "a"), "alive");
    EXPECT_REFUSED(SLOTBAG("forget-host", "p", "nobody"), "nobody");
    on_host("a");
    crash_daemon();
    expire_leases();
    on_host("b");
    expect_timeout_for(open_pool("p"), "a has 1 and is silent");

    EVENTUALLY(SLOTBAG("forget-host", "p", "a").status == 0);
    holder("p", 1);

    on_host("a");
    daemon_pid();
    EXPECT_LOG("may have two holders");
    EXPECT_STEP(member, step_return, 0);
    assert_int_equal(child_do(member, step_borrow, 0).rc, -EAGAIN);
}

static void test_a_token_that_another_host_has_now_is_not_reset(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b", etcd, "values=x", RESET);
    JOIN_CLUSTER("a", etcd, "values=x", RESET);
    struct child member = holder("p", 1);
    crash_daemon();
    expire_leases();
    on_host("b");
    EVENTUALLY(SLOTBAG("forget-host", "p", "a").status == 0);
    holder("p", 1);
    on_host("a");
    daemon_pid();
    EXPECT_LOG("may have two holders");

    EXPECT_STEP(member, step_return, 0);

    let_daemon_sweep();
    assert_int_equal(runs_of("reset"), 2);
}

static void test_a_temporary_pools_claims_are_freed_after_a_reboot(void **state)
{
    (void)state;
    private_host();
    etcd = start_etcd((struct etcd_server_options){0});
    CREATE("p", "slots=1", "temporary=yes", etcd->setting);
    holder("p", 1);
    crash_daemon();
    expire_leases();

    reboot_host();
    restart_etcd_member(etcd, 0);
    await_etcd(etcd);
    CREATE("other", "slots=1");

    EVENTUALLY(keys_in("hosts") == 0);
    JOIN_CLUSTER("b", etcd, "slots=1");
    holder("p", 1);
}

static void test_a_borrower_that_needs_the_daemon_is_told_that_it_is_missing(void **state)
{
    (void)state;
    two_hosts("slots=1");
    CREATE("local", "slots=1", reserve_address(AF_INET).setting);
    struct slotbag *pools[] = {open_pool("p"), open_pool("local")};
    supervise_daemon();

    crash_daemon();

    for (size_t i = 0; i < SB_LENGTH(pools); i++)
        EXPECT_ERROR(slotbag_borrow(pools[i], 0, &(struct slotbag_lease){0}), -EAGAIN,
                     "the daemon is not running");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_host_lends_what_it_has_while_etcd_is_down),
        TEST(test_a_new_daemon_keeps_what_is_held_and_lends_nothing_that_was_given_up),
        TEST(test_a_giver_may_be_killed_at_each_step),
        TEST(test_a_receiver_may_be_killed_at_each_step),
        TEST(test_a_helper_is_replaced_if_killed_and_named_if_stopped),
        TEST(test_a_stopped_daemon_keeps_its_slots_until_it_goes_on),
        TEST(test_a_daemon_that_stops_gives_up_only_pools_without_members),
        TEST(test_a_daemon_that_stops_right_after_a_job_gives_up_its_slot),
        TEST(test_a_host_that_is_given_another_etcd_by_mistake_writes_nothing_there),
        TEST(test_a_host_refuses_another_etcd_after_a_reboot_too),
        TEST(test_a_new_helper_waits_for_a_host_that_only_its_daemon_remembers),
        TEST(test_a_host_that_was_away_obeys_a_destroy_though_the_name_is_used_again),
        TOKEN_TEST(test_a_host_that_cannot_take_the_settings_lends_no_slot_that_was_removed),
        TEST(test_a_host_takes_a_new_address_for_the_same_etcd),
        TEST(test_a_host_that_has_rebooted_frees_its_old_claims),
        TEST(test_a_host_that_has_lost_its_claims_frees_none_that_is_held),
        TEST(test_a_copy_of_a_host_is_a_new_host_with_no_claims),
        TEST(test_a_forgotten_host_that_comes_back_stops_lending_what_it_lost),
        TOKEN_TEST(test_a_token_that_another_host_has_now_is_not_reset),
        TEST(test_a_temporary_pools_claims_are_freed_after_a_reboot),
        TEST(test_a_borrower_that_needs_the_daemon_is_told_that_it_is_missing),
    };
    return RUN_ONCE(tests);
}
