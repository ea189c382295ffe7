/* What status, the metrics and the log say of users, ages, idle slots, queues and killed jobs. */

#include <signal.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/messages.h"
#include "tests/support/metrics.h"
#include "tests/support/users.h"

static const json_t *entry_of(const char *list, size_t index)
{
    return json_array_get(json_object_get(pool_json("p"), list), index);
}

static double seconds_of(const char *list)
{
    return json_number_value(json_object_get(entry_of(list, 0), "seconds"));
}

static void test_ages_survive_a_restart_of_the_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child second = waiter("p", 1);
    EVENTUALLY(seconds_of("waiters") > 0.2);
    double held = seconds_of("holders");
    double waited = seconds_of("waiters");
    restart_daemon();
    assert_true(seconds_of("holders") >= held);
    assert_true(seconds_of("waiters") >= waited);

    /* The next lease of the slot does not take on the stored age, nor is the last counted twice. */
    int64_t returned_ns = sb_now_ns();
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(second);
    ASSERT_SAMPLE(metrics(), "hold_seconds_count", "", 1);
    restart_daemon();
    held = seconds_of("holders");
    assert_true(held <= (double)(sb_now_ns() - returned_ns) / SB_SECOND);
    ASSERT_SAMPLE(metrics(), "hold_seconds_count", "", 1);
}

static void test_slots_that_are_set_aside_are_not_free(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c");
    holder("p", 1);
    struct child large = waiter("p", 3);
    EVENTUALLY(pool_number("p", "free") == 0);
    assert_int_equal(pool_number("p", "set_aside"), 2);
    assert_int_equal(number_field(entry_of("waiters", 0), "set_aside"), 2);
    assert_string_equal(text_field(entry_of("unavailable", 0), "state"), "set_aside");
    assert_int_equal(number_field(entry_of("unavailable", 0), "pid"), large.pid);
    ASSERT_CONTAINS(SLOTBAG("status").out, "2 set aside");
    ASSERT_SAMPLE(metrics(), "slots", "state=\"set_aside\"", 2);
    kill_process(large.pid);
    EVENTUALLY(pool_number("p", "free") == 2);
    assert_int_equal(pool_number("p", "set_aside"), 0);
}

static void test_a_token_that_failed_its_check_is_shown_as_failed(void **state)
{
    (void)state;
    const char *mended = bag_path("mended");
    CREATE("p", "values=good,bad", format("validate=[ $SLOTBAG_VALUE = good -o -e %s ]", mended));
    holder("p", 1);
    EVENTUALLY(strstr(SLOTBAG("status").out, "1 failed"));
    assert_int_equal(pool_number("p", "failed"), 1);
    assert_int_equal(pool_number("p", "unmade"), 0);
    assert_string_equal(text_field(entry_of("unavailable", 0), "state"), "failed");
    assert_string_equal(text_field(entry_of("unavailable", 0), "value"), "bad");
    ASSERT_SAMPLE(metrics(), "slots", "state=\"failed\"", 1);
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "'bad' of 'p' has failed its check");
    succeeded(RUN("touch", mended));
    EVENTUALLY(pool_number("p", "failed") == 0);
}

static long long reclaims_in_metrics(const char *label)
{
    long long sum = 0;
    for (const char *at = metrics(); (at = strstr(at, "\nslotbag_reclaims_total{")); at++)
        if (memmem(at, strcspn(at, "}"), label, strlen(label)))
            sum += strtoll(strchr(at, '}') + 1, NULL, 10);
    return sum;
}

static void kill_a_job(const char *signal)
{
    SLOTBAG("run", "p", "--take", "2", "--", "env", "--default-signal", "sh", "-c",
            format("kill -%s $$", signal));
}

static void test_status_and_the_metrics_count_the_same_reclaims(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    kill_a_job("KILL");
    kill_a_job("INT");
    assert_int_equal(pool_number("p", "reclaimed"), 4);
    assert_int_equal(reclaims_in_metrics(""), 4);
    ASSERT_SAMPLE(metrics(), "reclaims_total", "cause=\"signal\",detector=\"keeper\"", 2);
    ASSERT_SAMPLE(metrics(), "reclaims_total", "cause=\"interrupt\",detector=\"keeper\"", 2);

    kill(holder("p", 1).pid, SIGINT);
    EVENTUALLY(reclaims_in_metrics("") == 5);
    assert_int_equal(reclaims_in_metrics("cause=\"signal\""), 2);

    /* As a daemon leaves it that is killed between taking a slot back and finding out why. */
    struct sb_bag bag = map_segment("p");
    sb_header(&bag)->counters.reclaimed++;
    assert_int_equal(reclaims_in_metrics(""), 6);
}

static void test_the_log_has_killed_jobs_but_no_ctrl_c(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    kill_a_job("INT");
    kill_a_job("PIPE"); /* as by `slotbag run p -- yes | head` */
    struct child full = holder("p", 2);
    struct program queued = START(built("bin/slotbag"), "run", "p", "--", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);
    kill(queued.pid, SIGINT);
    program_finish(queued);
    EXPECT_STEP(full, step_return_all, 0);
    kill(full.pid, SIGINT);
    EVENTUALLY(pool_number("p", "members") == 0);
    assert_null(strstr(daemon_log(), "killed"));
    assert_null(entry_of("deaths", 0));

    kill_a_job("SEGV");
    EXPECT_LOG("was killed by SIGSEGV; the job returned 2 slots (");
    assert_true(strstr(daemon_log(), "(a, b); user ") || strstr(daemon_log(), "(b, a); user "));
}

static void test_a_job_with_many_slots_has_one_row_which_says_if_it_is_stopped(void **state)
{
    (void)state;
    CREATE("p", "slots=6");
    struct program job = START(built("bin/slotbag"), "run", "p", "--take", "6", "sleep", "1000");
    EVENTUALLY(entry_of("holders", 5) && number_field(entry_of("holders", 5), "pid") != job.pid);
    pid_t command = (pid_t)number_field(entry_of("holders", 5), "pid");
    ASSERT_CONTAINS(SLOTBAG("status").out, format(" %d  sleep 1000, 6 slots\n", command));
    succeeded(SLOTBAG("drain", "p", "2"));
    stop_process(command);
    ASSERT_CONTAINS(SLOTBAG("status").out, "  sleep 1000, 5 slots, stopped\n");
    ASSERT_CONTAINS(SLOTBAG("status").out, "  sleep 1000, stopped, drained\n");
    assert_true(json_is_true(json_object_get(entry_of("holders", 2), "stopped")));
    assert_true(json_is_true(json_object_get(entry_of("holders", 2), "drained")));
}

static void test_a_waiter_that_a_drain_holds_back_says_so(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    succeeded(SLOTBAG("drain", "p", "b"));
    holder("p", 1);
    waiter("p", 1);
    waiter("p", 2);
    START(built("bin/slotbag"), "run", "p", "--pick", "b", "true");
    EVENTUALLY(pool_number("p", "waiting") == 3);
    for (size_t i = 0; i < 3; i++)
        assert_int_equal(json_is_true(json_object_get(entry_of("waiters", i), "lacks_slots")),
                         i > 0);
    ASSERT_CONTAINS(SLOTBAG("status").out, "for 2 slots, held back by drained or failed slots");
}

static void test_withdrawn_shares_of_a_drained_value_are_not_counted(void **state)
{
    (void)state;
    CREATE("p", "values=0,0,0,1,1,1,2,2,2");
    succeeded(SLOTBAG("drain", "p", "2"));
    assert_int_equal(pool_number("p", "drained_idle"), 3);
    succeeded(SLOTBAG("set", "p", "--values", "0-3"));
    assert_int_equal(pool_number("p", "drained_idle"), 1);
}

static void test_with_fair_users_the_waiters_are_listed_as_they_will_be_served(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--slots", "1", "--fair", "users", "--mode", "666");
    const struct user *arrivals[] = {&alice, &alice, &alice, &bob, &bob};
    for (int i = 0; i < (int)SB_LENGTH(arrivals); i++) {
        slotbag_start_as(arrivals[i], (const char *const[]){"run", "p", "--label", format("%d", i),
                                                            "sleep", "1000", NULL});
        EVENTUALLY(pool_number("p", "held") + pool_number("p", "waiting") == i + 1);
    }
    const char *const order[] = {"3", "1", "4", "2"};
    for (size_t i = 0; i < SB_LENGTH(order); i++)
        assert_string_equal(text_field(entry_of("waiters", i), "label"), order[i]);
}

static int step_export(struct child_state *state, long unused)
{
    (void)unused;
    return slotbag_export(state->pool, &state->leases[0], &(struct slotbag_ticket){0});
}

static void expect_slots(const char *field, const char *metric_state, const char *words)
{
    assert_int_equal(pool_number("p", field), 1);
    ASSERT_SAMPLE(metrics(), "slots", format("state=\"%s\"", metric_state), 1);
    ASSERT_CONTAINS(SLOTBAG("status").out, words);
}

static void test_each_buffer_of_a_pipeline_is_counted_once(void **state)
{
    (void)state;
    CREATE_QUEUES("slots=6", "redeliver=0", "handoff_timeout=1h");
    struct slotbag *pool = open_pool("p");
    ASSERT_OK(send_number(pool, FIRST, 1));
    kill_process(receives(FIRST, 1, 0).pid);
    EVENTUALLY(queue_number("p", FIRST, "dead_letters") == 1);
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_borrow(pool, 0, &lease));
    ASSERT_OK(
        slotbag_send_message(pool, &lease, (int[]){FIRST, SECOND}, 2,
                             &(struct slotbag_message){.size = sizeof(struct slotbag_message)}, 0));
    ASSERT_OK(slotbag_recv(pool, SECOND, 0, &lease));
    ASSERT_OK(send_number(pool, FIRST, 2));
    struct child exporter = holder("p", 1);
    EXPECT_STEP(exporter, step_export, 0);
    expect_slots("held", "held", ", handing it over");
    kill_process(exporter.pid);
    EVENTUALLY(pool_number("p", "held") == 0);

    assert_int_equal(pool_number("p", "free"), 2);
    expect_slots("dead_letters", "dead_letter", "1 with dead letters");
    expect_slots("fanned_out", "fanned_out", "1 fanned out");
    expect_slots("handed_over", "handed_over", "1 being handed over");
    expect_slots("queued", "queued", "queue first: 2 deep");
    assert_true(json_is_true(json_object_get(entry_of("holders", 0), "read_only")));
    ASSERT_SAMPLE(metrics(), "queue_depth", "queue=\"first\"", 2);
    ASSERT_SAMPLE(metrics(), "queue_dead_letters", "queue=\"first\"", 1);
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "'first' of 'p' has 1 dead letter");
}

static void test_a_temporary_pool_is_shown_as_one(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "temporary=yes");
    open_pool("p");
    assert_true(json_is_true(json_object_get(pool_json("p"), "temporary")));
    ASSERT_CONTAINS(SLOTBAG("status").out, "  temporary");
    ASSERT_SAMPLE(metrics(), "pool_condition", "condition=\"temporary\"", 1);
}

static void test_histograms_reach_a_day(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    const char *text = metrics();
    ASSERT_SAMPLE(text, "wait_seconds_bucket", "le=\"67.108864\"", 0);
    ASSERT_SAMPLE(text, "wait_seconds_bucket", "le=\"137438.953\"", 0);
    ASSERT_SAMPLE(text, "hold_seconds_bucket", "le=\"131072\"", 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_ages_survive_a_restart_of_the_daemon),
        TEST(test_slots_that_are_set_aside_are_not_free),
        TEST(test_a_token_that_failed_its_check_is_shown_as_failed),
        TEST(test_status_and_the_metrics_count_the_same_reclaims),
        TEST(test_the_log_has_killed_jobs_but_no_ctrl_c),
        TEST(test_a_job_with_many_slots_has_one_row_which_says_if_it_is_stopped),
        TEST(test_a_waiter_that_a_drain_holds_back_says_so),
        TEST(test_withdrawn_shares_of_a_drained_value_are_not_counted),
        TEST(test_with_fair_users_the_waiters_are_listed_as_they_will_be_served),
        TEST(test_each_buffer_of_a_pipeline_is_counted_once),
        TEST(test_a_temporary_pool_is_shown_as_one),
        TEST(test_histograms_reach_a_day),
    };
    return RUN_ONCE(tests);
}
