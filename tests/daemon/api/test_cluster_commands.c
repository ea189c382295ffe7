/* Creating, changing and destroying a pool that spans hosts, by command and by file. */
#include <sys/stat.h>

#include "tests/support/cluster.h"
#include "tests/support/daemon.h"
#include "tests/support/host.h"
#include "tests/support/servers.h"

static struct etcd_servers *etcd;

static void two_hosts(const char *setting)
{
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b", etcd, setting);
    JOIN_CLUSTER("a", etcd, setting);
}

static char *shown_on(const char *host)
{
    on_host(host);
    return succeeded(SLOTBAG("show", "p")).out;
}

static char *all_keys(void)
{
    return succeeded(ETCDCTL(etcd, "get", "--prefix", "/")).out;
}

static void expect_no_pool(void)
{
    EVENTUALLY(strstr(SLOTBAG("status", "p").err, "no pool"));
}

static void test_settings_that_cannot_work_are_refused(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"cluster=etcd://h", "size=1K", "cluster: does not apply to buffers"},
        {"cluster=http://h", "env=X", "does not begin with etcd://"},
        {"cluster=etcd://h:0", "env=X", "'h:0' is not a host"},
        {"cluster=etcd://h,", "env=X", "'' is not a host"},
        {"cluster=etcd://h?x", "env=X", "is not a host"},
        {"cluster=etcd://h,etcd://i", "env=X", "only the first endpoint"},
        {"cluster=etcd://h/a b", "env=X", "the prefix"},
        {"cluster=etcd://u:secret@h", "env=X", "a login belongs in cluster_username"},
        {"cluster=etcd://h", "cluster_username=u", "needs cluster_password_file"},
        {"cluster=etcd://h", "host_timeout=1s", "at least 2"},
        {"env=X", "host_timeout=9s", "host_timeout: needs cluster"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct result result = SLOTBAG("create", "p", "slots=1", cases[i][0], cases[i][1]);
        EXPECT_REFUSED(result, cases[i][2]);
        assert_null(strstr(result.err, "secret"));
    }
    EXPECT_REFUSED(SLOTBAG("create", "p", "slots=16385", "cluster=etcd://h"), "at most 16384");
    CREATE("p", "slots=1");
    EXPECT_REFUSED(SLOTBAG("set", "p", "cluster=etcd://h"), "exists cannot join");
    EXPECT_REFUSED(SLOTBAG("forget-host", "p", "a"), "is not in a cluster");
}

static void test_a_wrong_address_or_password_leaves_no_pool(void **state)
{
    (void)state;
    const char *nowhere = format("127.0.0.1:%u", reserve_address(AF_INET).port);
    EXPECT_REFUSED(SLOTBAG("create", "p", "slots=1", format("cluster=etcd://%s", nowhere)),
                   nowhere);
    expect_no_pool();

    etcd = start_etcd((struct etcd_server_options){.wants_login = true});
    const char *user = "cluster_username=" ETCD_USER;
    EXPECT_REFUSED(TRY_TO_JOIN("a", etcd, "slots=1", user, "cluster_password=wrong"), "password");
    expect_no_pool();

    JOIN_CLUSTER("a", etcd, "slots=1", user, "cluster_password=" ETCD_PASSWORD);
    holder("p", 1);
    assert_null(strstr(shown_on("a"), ETCD_PASSWORD));
}

static void test_a_host_that_disagrees_is_refused_and_leaves_nothing(void **state)
{
    (void)state;
    two_hosts("slots=2");

    EXPECT_REFUSED(TRY_TO_JOIN("c", etcd, "slots=3"), "in its cluster with slots=2, not 3");
    EXPECT_REFUSED(TRY_TO_JOIN("c", etcd, "values=x,y"), "the cluster has it as a count");
    EXPECT_REFUSED(TRY_TO_JOIN("c", etcd, "slots=2", "max_uses=9"), "no max_uses");

    expect_no_pool();
    assert_int_equal(count_of(all_keys(), "/hosts/"), 2);
    ASSERT_CONTAINS(JOIN_CLUSTER("c", etcd, "slots=2", "order=fifo").err, "order=lifo, not fifo");
}

static void test_set_changes_all_hosts_but_for_their_own_settings(void **state)
{
    (void)state;
    two_hosts("values=x,y");
    struct child old = holder("p", 2);
    on_host("b");

    struct result set = succeeded(
        SLOTBAG("set", "p", "values=y,z", "description=V", "env=BASH_ENV", "validate=true"));

    ASSERT_CONTAINS(set.err, "on this host only, since each has its own: env, validate");
    assert_string_equal(EXPECT_STEP(child_start("p"), step_borrow, -1).value, "z");
    EVENTUALLY(strstr(shown_on("a"), "values = y,z\ndescription = V\n"));
    assert_null(strstr(shown_on("a"), "validate"));
    assert_null(strstr(all_keys(), "validate"));
    assert_null(strstr(all_keys(), "BASH_ENV")); /* with which a value would be a command */
    EXPECT_STEP(old, step_return_all, 0);
    assert_string_equal(lendable_values(), "y");
    EVENTUALLY(count_of(all_keys(), "/claims/") == 2);

    succeeded(SLOTBAG("set", "p", "--unset", "description"));
    EVENTUALLY(!strstr(shown_on("b"), "description"));
}

static void test_a_command_in_etcd_is_not_taken(void **state)
{
    (void)state;
    two_hosts("slots=1");
    const char *key = "/slotbag/p/definition";
    json_t *definition =
        json_loads(succeeded(ETCDCTL(etcd, "get", "--print-value-only", key)).out, 0, NULL);
    json_object_set_new(json_object_get(definition, "settings"), "validate", json_string("true"));
    json_object_set_new(definition, "version", json_integer(9));
    SB_AUTO_FREE char *text = json_dumps(definition, 0);
    json_decref(definition);

    succeeded(ETCDCTL(etcd, "put", key, text));

    EXPECT_LOG("validate");
    assert_null(strstr(shown_on("a"), "validate"));
}

static void test_a_pause_and_a_drain_act_on_all_hosts(void **state)
{
    (void)state;
    two_hosts("values=x,y");
    struct child member = holder("p", 2);
    EXPECT_STEP(member, step_return_all, 0);
    struct sb_bag bag = map_segment("p");
    on_host("b");

    succeeded(SLOTBAG("pause", "p"));
    EVENTUALLY(sb_header(&bag)->paused);
    EVENTUALLY(strstr(child_do(member, step_borrow, 0).errmsg, "paused"));
    succeeded(SLOTBAG("drain", "p", "x", "--reason", "smoke"));
    succeeded(SLOTBAG("resume", "p"));

    assert_string_equal(EXPECT_STEP(member, step_borrow, -1).value, "y");
    ASSERT_CONTAINS(child_do(member, step_borrow, 0).errmsg, "x is drained (smoke)");
    struct child next = waiter("p", 1);
    succeeded(SLOTBAG("undrain", "p", "x"));
    assert_string_equal(EXPECT_DONE(next).value, "x");
}

static void test_a_destroyed_pools_name_is_taken_until_its_holders_have_gone(void **state)
{
    (void)state;
    two_hosts("slots=1");
    struct child member = holder("p", 1);
    on_host("b");
    EXPECT_REFUSED(SLOTBAG("destroy", "p"), "--force");

    succeeded(SLOTBAG("destroy", "p", "--force"));

    EXPECT_REFUSED(TRY_TO_JOIN("b", etcd, "slots=1"), "destroyed");
    kill_process(member.pid);
    on_host("a");
    expect_no_pool();
    EVENTUALLY(TRY_TO_JOIN("b", etcd, "slots=2").status == 0);
    holder("p", 2);
}

static void test_a_host_that_leaves_gives_its_slots_to_the_others(void **state)
{
    (void)state;
    two_hosts("slots=1");
    succeeded(SLOTBAG("run", "p", "--", "true"));
    succeeded(SLOTBAG("destroy", "p", "--local"));
    assert_int_equal(count_of(all_keys(), "/hosts/"), 1);

    on_host("c");
    succeeded(SLOTBAG("run", "p", format("--%s", etcd->setting), "--slots=1", "--temporary", "--",
                      "true"));
    EVENTUALLY(count_of(all_keys(), "/hosts/") == 1);

    on_host("b");
    succeeded(SLOTBAG("run", "p", "--", "true"));
    succeeded(SLOTBAG("destroy", "p"));
    JOIN_CLUSTER("b", etcd, "slots=3");
}

static void test_leaving_without_etcd_takes_force(void **state)
{
    (void)state;
    two_hosts("slots=1");
    kill_process(etcd->pids[0]);

    EXPECT_REFUSED(SLOTBAG("destroy", "p"), "--local");
    ASSERT_CONTAINS(succeeded(SLOTBAG("destroy", "p", "--local", "--force")).err, "forget-host");

    expect_no_pool();
}

static const char *write_config(const char *lines)
{
    write_file(sandbox_path("conf"), format("[p]\n%s\n%s\n", etcd->setting, lines));
    return sandbox_path("conf");
}

static void test_a_changed_file_acts_as_set_and_a_stale_one_undoes_nothing(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    kill_process(etcd->pids[0]);
    on_host("a");
    succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", write_config("slots = 1")));
    expect_timeout_for(open_pool("p"), "etcd");
    restart_etcd_member(etcd, 0);
    holder("p", 1);
    JOIN_CLUSTER("b", etcd, "slots=1");
    succeeded(SLOTBAG("set", "p", "slots=2"));
    EVENTUALLY(strstr(shown_on("a"), "slots = 2"));

    succeeded(RUN(built("bin/slotbagd"), "--check", "--config",
                  write_config("slots = 1\nexpire_after = 1h")));
    succeeded(SLOTBAG("reload"));
    ASSERT_CONTAINS(shown_on("a"), "slots = 2\nexpire_after = 1h");
    EXPECT_LOG("disagrees with the cluster about slots");

    write_config("slots = 3");
    succeeded(SLOTBAG("reload"));
    EVENTUALLY(strstr(shown_on("b"), "slots = 3"));

    on_host("c");
    succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", write_config("slots = 9")));
    EXPECT_LOG("disagrees with the cluster about its slots");
    ASSERT_CONTAINS(shown_on("c"), "slots = 3");
}

static void test_a_file_that_changed_before_a_start_is_applied_once_etcd_answers(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    on_host("a");
    succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", write_config("slots = 1")));
    EXPECT_STEP(holder("p", 1), step_return, 0);
    kill_process(etcd->pids[0]);
    kill_process(daemon_pid());

    succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", write_config("slots = 2")));
    EXPECT_LOG("once this host has joined");
    restart_etcd_member(etcd, 0);

    EVENTUALLY(strstr(shown_on("a"), "slots = 2"));
}

static void test_set_says_if_the_host_cannot_join_with_its_new_settings(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){.wants_login = true});
    JOIN_CLUSTER("a", etcd, "slots=1", "cluster_username=" ETCD_USER,
                 "cluster_password=" ETCD_PASSWORD);

    EXPECT_REFUSED(SLOTBAG("set", "p", "cluster_password=wrong"), "password");

    succeeded(SLOTBAG("set", "p", ("cluster_password=" ETCD_PASSWORD), "slots=2"));
    holder("p", 2);
}

static void test_a_drain_waits_for_a_holder_on_another_host(void **state)
{
    (void)state;
    two_hosts("values=x,y");
    struct child member = holder("p", 2);
    const char *last = format("%s", child_do(member, step_borrow, 0).value);
    const char *first = strcmp(last, "x") ? "x" : "y";
    on_host("b");
    ASSERT_CONTAINS(succeeded(SLOTBAG("drain", "p", first)).err, "host 'a'");
    struct program drain = START(built("bin/slotbag"), "drain", "p", last, "--wait");
    let_daemon_sweep();
    assert_false(has_exited(drain.pid));

    EXPECT_STEP(member, step_return, 0);

    succeeded(program_finish(drain));
}

static void test_a_refresh_says_that_it_is_of_one_host(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("a", etcd, "slots=1", "create=echo made");
    ASSERT_CONTAINS(succeeded(SLOTBAG("refresh", "p")).err, "on this host only");
}

/* It could not leave its cluster, and so could not be made again either. */
static void test_a_pool_does_not_expire_while_etcd_is_down(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("a", etcd, "slots=2");
    struct child member = holder("p", 1);
    succeeded(SLOTBAG("set", "p", "expire_after=1ms"));
    kill_process(etcd->pids[0]);
    EVENTUALLY(strstr(child_do(member, step_borrow, 0).errmsg, "etcd"));

    kill_process(member.pid);

    EXPECT_LOG("expires only once");
    succeeded(SLOTBAG("run", "p", "--", "true"));
    restart_etcd_member(etcd, 0);
    expect_no_pool();
}

static void test_a_user_of_the_systems_daemon_gains_nothing_through_a_cluster(void **state)
{
    (void)state;
    static const struct user user = {.uid = 61001, .gid = 61001};
    private_host();
    etcd = start_etcd((struct etcd_server_options){.wants_login = true});
    launch_daemon(NULL);
    const char *login = "cluster_username=" ETCD_USER;
    write_file(sandbox_path("secret"), ETCD_PASSWORD);
    assert_int_equal(chmod(sandbox_path("secret"), 0600), 0);
    const char *secret = format("cluster_password_file=%s", sandbox_path("secret"));
#define CREATE_FOR_USER "create", "p", "--system", "slots=1", "user=61001", etcd->setting, login

    EXPECT_REFUSED(SLOTBAG_AS(&user, CREATE_FOR_USER, secret), "only the owner");
    EXPECT_REFUSED(SLOTBAG(CREATE_FOR_USER, secret), "cannot read");
    EVENTUALLY(SLOTBAG(CREATE_FOR_USER, ("cluster_password=" ETCD_PASSWORD)).status == 0);

    succeeded(SLOTBAG_AS(&user, "run", "p", "--", "true"));
    assert_null(strstr(succeeded(SLOTBAG_AS(&user, "show", "p")).out, ETCD_PASSWORD));
    EXPECT_REFUSED(SLOTBAG_AS(&user, CREATE_FOR_USER, secret), "cluster_password_file");
    EXPECT_REFUSED(SLOTBAG_AS(&user, "set", "p", secret), "only the owner");
    EXPECT_REFUSED(SLOTBAG_AS(&user, "forget-host", "p", "a"), "only the owner");
    EXPECT_REFUSED(SLOTBAG_AS(&user, "destroy", "p", "--local"), "only the owner");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_settings_that_cannot_work_are_refused),
        TEST(test_a_wrong_address_or_password_leaves_no_pool),
        TEST(test_a_host_that_disagrees_is_refused_and_leaves_nothing),
        TEST(test_set_changes_all_hosts_but_for_their_own_settings),
        TEST(test_a_command_in_etcd_is_not_taken),
        TEST(test_a_pause_and_a_drain_act_on_all_hosts),
        TEST(test_a_destroyed_pools_name_is_taken_until_its_holders_have_gone),
        TEST(test_a_host_that_leaves_gives_its_slots_to_the_others),
        TEST(test_leaving_without_etcd_takes_force),
        TEST(test_a_changed_file_acts_as_set_and_a_stale_one_undoes_nothing),
        TEST(test_a_file_that_changed_before_a_start_is_applied_once_etcd_answers),
        TEST(test_set_says_if_the_host_cannot_join_with_its_new_settings),
        TEST(test_a_drain_waits_for_a_holder_on_another_host),
        TEST(test_a_refresh_says_that_it_is_of_one_host),
        TEST(test_a_pool_does_not_expire_while_etcd_is_down),
        TEST(test_a_user_of_the_systems_daemon_gains_nothing_through_a_cluster),
    };
    return RUN_ONCE(tests);
}
