/* What status, the metrics, doctor and completion say of a pool that spans hosts. */
#include "tests/support/cluster.h"
#include "tests/support/metrics.h"

#define ODD_NAME "x\"\\\n\033[2J\xff$(id)"

static struct etcd_servers *etcd;

static void two_hosts(const char *other, const char *setting)
{
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER(other, etcd, setting);
    JOIN_CLUSTER("a", etcd, setting);
}

static json_t *cluster_json(void)
{
    return json_object_get(pool_json("p"), "cluster");
}

static bool is_in_state(const char *state)
{
    return !strcmp(text_field(cluster_json(), "state"), state);
}

/* This host is the first. */
static json_t *host_json(size_t nth)
{
    return json_array_get(json_object_get(cluster_json(), "hosts"), nth);
}

static char *labels_of(const json_t *host)
{
    return format("host=\"%s\",host_id=\"%s\"", text_field(host, "name"), text_field(host, "id"));
}

static char *status(void)
{
    return succeeded(SLOTBAG("status")).out;
}

static void test_each_hosts_share_and_demand_are_shown(void **state)
{
    (void)state;
    two_hosts("b", "slots=4");
    assert_int_equal(pool_number("p", "unclaimed"), 4);
    START(built("bin/slotbag"), "run", "p", "--", "sleep", "600");
    on_host("b");
    START(built("bin/slotbag"), "run", "p", "--take", "2", "--", "sleep", "600");
    EVENTUALLY(pool_number("p", "held") == 2);
    on_host("a");
    EVENTUALLY(pool_number("p", "held") == 1 && pool_number("p", "elsewhere") == 2);
    assert_int_equal(pool_number("p", "free"), 0);
    ASSERT_CONTAINS(status(), "  2 with other hosts  1 unclaimed\n");
    ASSERT_CONTAINS(status(), format("cluster %s, joined\n", strchr(etcd->setting, '=') + 1));

    waiter("p", 3);
    EVENTUALLY(number_field(host_json(0), "demand") == 2);
    assert_null(strstr(status(), "held back"));
    ASSERT_CONTAINS(succeeded(SLOTBAG("doctor")).out, "none in trouble");
    on_host("b");
    EVENTUALLY(number_field(host_json(1), "share") == 2 &&
               number_field(host_json(1), "demand") == 2);
    const json_t *other = host_json(1);
    ASSERT_CONTAINS(status(), format("\n  a     %s      2       2\n", text_field(other, "id")));
    ASSERT_CONTAINS(status(), "      2       0  this host\n");
    char *text = metrics();
    ASSERT_SAMPLE(text, "host_share", labels_of(other), 2);
    ASSERT_SAMPLE(text, "host_demand", labels_of(other), 2);
    ASSERT_SAMPLE(text, "host_silent_seconds", labels_of(other), 0);
    ASSERT_SAMPLE(text, "slots", "state=\"elsewhere\"", 2);
    ASSERT_SAMPLE(text, "cluster_share", "", 2);
    ASSERT_SAMPLE(text, "cluster_state", "state=\"joined\"", 1);
}

static void test_slots_that_another_host_has_made_are_neither_unmade_nor_failing(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    const char *server = format("connect=tcp://%s", etcd->endpoints[0]);
    JOIN_CLUSTER("b", etcd, "slots=2", server, "fail_fast=yes");
    holder("p", 2);
    JOIN_CLUSTER("a", etcd, "slots=2", server, "fail_fast=yes");
    waiter("p", 2);

    EVENTUALLY(pool_number("p", "elsewhere") == 2);
    assert_int_equal(pool_number("p", "unmade") + pool_number("p", "free"), 0);
    ASSERT_SAMPLE(metrics(), "pool_condition", "condition=\"failing\"", 0);
    assert_null(strstr(status(), "held back"));
    ASSERT_CONTAINS(succeeded(SLOTBAG("doctor")).out, "none in trouble");
}

static void test_a_drained_slot_that_another_host_holds_is_not_called_idle(void **state)
{
    (void)state;
    two_hosts("b", "values=x,y");
    holder("p", 2);
    on_host("b");
    waiter("p", 2);

    succeeded(SLOTBAG("drain", "p", "x"));

    ASSERT_CONTAINS(status(), "  1 drained  1 with other hosts\n");
    ASSERT_CONTAINS(status(), "held back by drained");
}

/* The other host holds both slots, and dies. Its lease in etcd is ended, as time would end it. */
static void lose_host(const char *name)
{
    two_hosts(name, "slots=2");
    on_host(name);
    holder("p", 2);
    pid_t helper = cluster_helper_pid();
    kill_process(daemon_pid());
    EVENTUALLY(has_exited(helper));
    const char *script = "for id in $(etcdctl $0 lease list | tail -n +2); do "
                         "etcdctl $0 lease revoke $id || :; done";
    succeeded(RUN("sh", "-c", script, format("--endpoints=%s", etcd->endpoints[0])));
    on_host("a");
    EVENTUALLY(json_is_true(json_object_get(host_json(1), "silent")) && is_in_state("joined"));
}

static void test_a_silent_host_is_named_until_it_is_forgotten(void **state)
{
    (void)state;
    lose_host("b");

    ASSERT_CONTAINS(status(), "      2       0  silent for ");
    assert_true(sample_in(metrics(), "host_silent_seconds", labels_of(host_json(1))) > 0);
    assert_string_equal(SLOTBAG("--words", "forget-host", "p").out, "b\n");
    ASSERT_CONTAINS(succeeded(SLOTBAG("doctor")).out, "the host 'b' has been silent for");
    struct child next = waiter("p", 1);
    struct result stuck = SLOTBAG("doctor");
    assert_int_equal(stuck.status, 1);
    ASSERT_CONTAINS(stuck.out, "`slotbag forget-host p b`");

    succeeded(SLOTBAG("forget-host", "p", "b"));
    EXPECT_DONE(next);
    assert_null(host_json(1));
    ASSERT_CONTAINS(succeeded(SLOTBAG("doctor")).out, "none in trouble");
}

static void test_a_hosts_name_stays_text(void **state)
{
    (void)state;
    lose_host(ODD_NAME);

    const char *id = text_field(host_json(1), "id");
    assert_string_equal(text_field(host_json(1), "name"), "x\"\\\n\033[2J\\xff$(id)");
    const char *shown = "x\"\\\\x0a\\x1b[2J\\xff$(id)";
    ASSERT_CONTAINS(status(), shown);
    char *advice = succeeded(SLOTBAG("doctor")).out;
    ASSERT_CONTAINS(advice, shown);
    ASSERT_CONTAINS(advice, format("`slotbag forget-host p %s`", id));
    assert_string_equal(SLOTBAG("--words", "forget-host", "p").out, format("%s\n", id));
    promtool_accepts(metrics());
    succeeded(SLOTBAG("forget-host", "p", id));
}

static void test_a_host_that_loses_etcd_says_so_and_reports_no_old_numbers(void **state)
{
    (void)state;
    two_hosts("b", "slots=3");
    EXPECT_STEP(holder("p", 1), step_return, 0);
    const char *labels = labels_of(host_json(1));

    kill_process(etcd->pids[0]);

    EVENTUALLY(is_in_state("unreachable"));
    ASSERT_CONTAINS(text_field(cluster_json(), "reason"), "etcd");
    assert_int_equal(pool_number("p", "free"), 1);
    ASSERT_CONTAINS(status(), "  2 out of reach\n");
    ASSERT_CONTAINS(status(), "Hosts of p, as last heard from etcd");
    ASSERT_SAMPLE(metrics(), "cluster_state", "state=\"unreachable\"", 1);
    ASSERT_SAMPLE(metrics(), "host_share", labels, ABSENT);
    struct result doctor = SLOTBAG("doctor");
    assert_int_equal(doctor.status, 1);
    ASSERT_CONTAINS(doctor.out, "'p': out of touch with etcd: ");
}

static void test_nothing_is_free_past_host_timeout(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("a", etcd, "slots=1", "host_timeout=2s");
    EXPECT_STEP(holder("p", 1), step_return, 0);

    kill_process(etcd->pids[0]);

    EVENTUALLY(json_is_true(json_object_get(cluster_json(), "past_timeout")));
    assert_int_equal(pool_number("p", "free"), 0);
    ASSERT_SAMPLE(metrics(), "cluster_past_timeout", "", 1);
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "past host_timeout");
}

static void test_a_refused_password_is_reported_and_never_shown(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){.wants_login = true});
    JOIN_CLUSTER("a", etcd, "slots=1", "cluster_username=" ETCD_USER,
                 "cluster_password=" ETCD_PASSWORD);

    EXPECT_REFUSED(SLOTBAG("set", "p", "cluster_password=hunter2"), "password");

    EVENTUALLY(is_in_state("refused"));
    ASSERT_SAMPLE(metrics(), "cluster_state", "state=\"refused\"", 1);
    struct result doctor = SLOTBAG("doctor");
    assert_int_equal(doctor.status, 1);
    ASSERT_CONTAINS(doctor.out, "password");
    const char *all =
        format("%s%s%s%s", doctor.out, status(), SLOTBAG("status", "--json").out, metrics());
    assert_null(strstr(all, "hunter2"));
}

static void test_a_missing_program_is_named(void **state)
{
    (void)state;
    etcd = start_etcd((struct etcd_server_options){0});
    succeeded(RUN("install", "-D", built("bin/slotbagd"), sandbox_path("bin/slotbagd")));
    write_file(sandbox_path("conf"), format("[p]\nslots = 1\n%s\n", etcd->setting));
    succeeded(RUN(sandbox_path("bin/slotbagd"), "--detach", "--config", sandbox_path("conf")));

    assert_true(is_in_state("no_program"));
    ASSERT_SAMPLE(metrics(), "cluster_state", "state=\"no_program\"", 1);
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "-> Install slotbag-cluster");

    succeeded(RUN("ln", "-s", built("libexec"), sandbox_path("libexec")));
    EVENTUALLY(is_in_state("joined"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_each_hosts_share_and_demand_are_shown),
        TEST(test_slots_that_another_host_has_made_are_neither_unmade_nor_failing),
        TEST(test_a_drained_slot_that_another_host_holds_is_not_called_idle),
        TEST(test_a_silent_host_is_named_until_it_is_forgotten),
        TEST(test_a_hosts_name_stays_text),
        TEST(test_a_host_that_loses_etcd_says_so_and_reports_no_old_numbers),
        TEST(test_nothing_is_free_past_host_timeout),
        TEST(test_a_refused_password_is_reported_and_never_shown),
        TEST(test_a_missing_program_is_named),
    };
    return RUN_ONCE(tests);
}
