/* What the metrics count. Run it from the top of the source tree, for the alert rules. */

#include "tests/support/cluster.h"
#include "tests/support/metrics.h"
#include "tests/support/threads.h"
#include "tests/support/tools.h"

#define RULES "daemon/alerts.yml"
#define ODD_NAME "a\"b\\c\n\033[2J\xff"

static double sample(const char *name, const char *labels)
{
    return sample_in(metrics(), name, labels);
}

static int step_open_with_odd_label(struct child_state *state, long name)
{
    const struct slotbag_opts opts = {.size = sizeof(opts), .label = ODD_NAME};
    return slotbag_open((const char *)name, &opts, &state->pool);
}

static void test_slots_waiters_and_borrows_are_counted(void **state)
{
    (void)state;
    CREATE("p", "slots=3");
    struct child first = holder("p", 2);
    ASSERT_SAMPLE(metrics(), "slots", "state=\"free\"", 1);
    struct child second = waiter("p", 2);
    char *text = metrics();
    ASSERT_SAMPLE(text, "slots_limit", "", 3);
    ASSERT_SAMPLE(text, "slots", "state=\"held\"", 2);
    ASSERT_SAMPLE(text, "slots", "state=\"set_aside\"", 1);
    ASSERT_SAMPLE(text, "waiters", "", 1);
    ASSERT_SAMPLE(text, "members", "", 2);
    ASSERT_SAMPLE(text, "borrows_total", "", 2);
    EVENTUALLY(sample("oldest_wait_seconds", "") > 0);

    EXPECT_STEP(first, step_return_all, 0);
    EXPECT_DONE(second);
    succeeded(SLOTBAG("pause", "p"));
    text = metrics();
    ASSERT_SAMPLE(text, "waiters", "", 0);
    ASSERT_SAMPLE(text, "borrows_total", "", 4);
    ASSERT_SAMPLE(text, "wait_seconds_count", "", 1);
    ASSERT_SAMPLE(text, "pool_condition", "condition=\"paused\"", 1);
}

static void test_counts_outlive_members_and_the_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child second = child_start("p");
    assert_int_equal(child_do(second, step_borrow, 40).rc, -ETIMEDOUT);
    const char *signalled =
        format("cause=\"signal\",detector=\"%s\"", daemon_has_probes() ? "ebpf" : "pidfd");
    kill_process(first.pid);
    kill_process(second.pid);
    EVENTUALLY(pool_number("p", "members") == 0);
    kill_process(daemon_pid());

    char *text = metrics();
    ASSERT_SAMPLE(text, "borrows_total", "", 1);
    ASSERT_SAMPLE(text, "timeouts_total", "", 1);
    ASSERT_SAMPLE(text, "wait_seconds_bucket", "le=\"0.032768\"", 0);
    ASSERT_SAMPLE(text, "wait_seconds_bucket", "le=\"67.108864\"", 1);
    ASSERT_SAMPLE(text, "wait_seconds_bucket", "le=\"+Inf\"", 1);
    assert_true(sample_in(text, "wait_seconds_sum", "") >= 0.04);
    ASSERT_SAMPLE(text, "hold_seconds_count", "", 1);
    ASSERT_SAMPLE(text, "reclaims_total", signalled, 1);
}

static void test_hold_times_tell_long_leases_from_short(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child slow = holder("p", 1);
    struct slotbag *pool = open_pool("p");
    for (int round = 0; round < 1000; round++) {
        struct slotbag_lease lease;
        ASSERT_OK(slotbag_borrow(pool, 0, &lease));
        ASSERT_OK(slotbag_return(pool, &lease));
    }
    EVENTUALLY(sample("oldest_lease_seconds", "") > 0.6);
    assert_int_equal((long)sample("hold_seconds_count", ""), 1000);
    EXPECT_STEP(slow, step_return, 0);

    char *text = metrics();
    ASSERT_SAMPLE(text, "hold_seconds_count", "", 1001);
    assert_in_range((long)sample_in(text, "hold_seconds_bucket", "le=\"0.5\""), 990, 1000);
    assert_true(sample_in(text, "hold_seconds_sum", "") > 0.6);
}

static double reclaims(const char *cause)
{
    static const char *const detectors[] = {"ebpf", "pidfd", "lock", "sweep"};
    const char *text = metrics();
    double sum = 0;
    for (size_t i = 0; i < SB_LENGTH(detectors); i++)
        sum += sample_in(text, "reclaims_total",
                         format("cause=\"%s\",detector=\"%s\"", cause, detectors[i]));
    return sum;
}

static void *bind_a_slot_and_vanish(void *pool)
{
    const struct slotbag_lease *lease = NULL;
    slotbag_local(pool, 0, &lease);
    vanish(0);
    return NULL;
}

static int step_lose_a_thread(struct child_state *state, long unused)
{
    (void)unused;
    thread_running(bind_a_slot_and_vanish, state->pool);
    return 0;
}

static void test_reclaims_are_told_apart_by_cause(void **state)
{
    (void)state;
    CREATE("p", "slots=8", "size=4K");
    daemon_pid();
    child_begin(holder("p", 3), step_exit, 7);
    EVENTUALLY(reclaims("exit") == 3);
    child_begin(holder("p", 2), step_exec_sleep, 0);
    EVENTUALLY(sample("reclaims_total", "cause=\"exec\",detector=\"lock\"") == 2);
    EXPECT_STEP(child_start("p"), step_lose_a_thread, 0);
    EVENTUALLY(reclaims("thread") == 1);
    assert_true(reclaims("signal") == 0);
    assert_int_equal(pool_number("p", "reclaimed"), 6);
    const json_t *deaths = json_object_get(pool_json("p"), "deaths");
    assert_int_equal(json_array_size(deaths), 3);
    ASSERT_CONTAINS(text_field(json_array_get(deaths, 2), "how"),
                    "exited with status 7, holding 3");
}

static void test_queues_and_the_lifecycle_are_counted(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K", "queues=ready");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_borrow(pool, 0, &lease));
    ASSERT_OK(slotbag_send(pool, &lease, slotbag_queue(pool, "ready"), 1));
    char *text = metrics();
    ASSERT_SAMPLE(text, "queue_depth", "queue=\"ready\"", 1);
    ASSERT_SAMPLE(text, "queue_sent_total", "queue=\"ready\"", 1);
    ASSERT_SAMPLE(text, "slots", "state=\"queued\"", 1);
    succeeded(SLOTBAG("destroy", "p", "--force"));

    CREATE("p", "slots=1", "create=echo token");
    pool = open_pool("p");
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &lease));
    ASSERT_OK(slotbag_discard(pool, &lease));
    EVENTUALLY(sample("slots_made_total", "") == 2);
    ASSERT_SAMPLE(metrics(), "slots_destroyed_total", "reason=\"discarded\"", 1);
}

static void test_names_stay_text_and_promtool_accepts_it_all(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K", "queues=ready");
    CREATE("made", "slots=1", "create=echo token");
    START(built("bin/slotbag"), "run", "made", "--", "sh", "-c", "sleep 1000; : secret");
    struct child odd = child_start(NULL);
    EXPECT_STEP(odd, step_open_with_odd_label, "p");
    EXPECT_STEP(odd, step_rename, ODD_NAME);
    EXPECT_STEP(odd, step_borrow, 0);
    const char *escaped = "a\\\"b\\\\c\\\\x0a\\\\x1b[2J\\\\xff";
    EVENTUALLY(sample("oldest_lease_info", format("comm=\"%s\",label=\"%s\"", escaped, escaped)) ==
               1);
    EVENTUALLY(strstr(metrics(), "pool=\"made\",comm=\"sh\",label=\"\""));
    promtool_accepts(metrics());
}

static void test_the_alert_rules_fire_when_they_should(void **state)
{
    (void)state;
    if (access(RULES, R_OK) < 0)
        lacking("the source tree as its working directory");
    CREATE("p", "slots=1", "size=4K", "queues=ready");
    CREATE("fleet", "slots=1", start_etcd((struct etcd_server_options){0})->setting);
    const char *text = metrics();
    for (const char *name = read_file(RULES); (name = strstr(name, "slotbag_")); name++)
        ASSERT_CONTAINS(text,
                        format("\n%.*s{", (int)strspn(name, "abcdefghijklmnopqrstuvwxyz_"), name));
    require_tool("promtool");
    succeeded(RUN("promtool", "check", "rules", RULES));
    succeeded(RUN("promtool", "test", "rules", "tests/support/alerts_test.yml"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_slots_waiters_and_borrows_are_counted),
        TEST(test_counts_outlive_members_and_the_daemon),
        TEST(test_hold_times_tell_long_leases_from_short),
        TEST(test_reclaims_are_told_apart_by_cause),
        TEST(test_queues_and_the_lifecycle_are_counted),
        TEST(test_names_stay_text_and_promtool_accepts_it_all),
        TEST(test_the_alert_rules_fire_when_they_should),
    };
    return RUN_ONCE(tests);
}
