/* The daemon is killed, stopped or replaced: leases stay, the dead are reclaimed, nothing doubles.
 */
#include <signal.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/workload.h"

static void take_daemon_down(void)
{
    pid_t daemon = daemon_pid();
    supervise_daemon();
    kill_process(daemon);
}

static void test_the_living_keep_their_slots_and_the_dead_lose_theirs(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    struct child living = holder("p", 1);
    struct child victim = holder("p", 1);
    EXPECT_STEP(living, step_fill, 'l');
    uint32_t index = EXPECT_STEP(victim, step_fill, 'v').index;
    struct child dead_waiter = waiter("p", 1);
    struct child next = waiter("p", 1);

    take_daemon_down();
    kill_process(dead_waiter.pid);
    kill_process(victim.pid);
    await_exit(victim.pid);
    launch_daemon(NULL);

    struct step_result served = EXPECT_DONE(next);
    assert_int_equal(served.index, index);
    assert_int_equal(served.flags, SLOTBAG_OWNER_DIED);
    assert_int_equal(pool_number("p", "waiting"), 0);
    EXPECT_LOG("(pid %d)", victim.pid);
    EXPECT_STEP(living, step_is_filled, 'l');
    EXPECT_STEP(living, step_return, 0);
    expect_whole_after(next, "p", 2);
}

static void test_a_waiting_client_starts_it_again(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct child victim = holder("p", 1);
    struct child next = waiter("p", 1);
    kill_process(daemon_pid());
    kill_process(victim.pid);
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
    expect_whole_after(next, "p", 1);
}

static void test_a_client_that_never_waits_starts_it_again(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child victim = holder("p", 1);
    struct child poller = child_start("p");
    kill_process(daemon_pid());
    kill_process(victim.pid);
    EVENTUALLY(child_do(poller, step_borrow, 0).rc == 0);
}

static void test_a_forked_child_starts_it_again_to_join(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = open_pool("p");
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    kill_process(daemon_pid());
    EXPECT_STEP(child, step_borrow, -1);
    EXPECT_HOLDS("p", child.pid, 1);
}

static void test_an_open_waits_for_a_supervised_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child client = child_start(NULL);
    take_daemon_down();
    child_begin(client, step_open, (long)"p");
    pid_t daemon = launch_daemon(NULL);
    EXPECT_DONE(client);
    assert_int_equal(daemon_pid(), daemon);
}

static void test_a_new_daemon_sees_an_old_member_die(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct child victim = holder("p", 1);
    kill_process(daemon_pid());
    struct child newcomer = waiter("p", 1);
    EXPECT_HOLDS("p", victim.pid, 1);

    kill_process(victim.pid);

    assert_string_equal(EXPECT_DONE(newcomer).value, "gpu");
    EXPECT_LOG("(pid %d) was killed by SIGKILL", victim.pid);
}

static void test_a_close_while_it_is_down_is_no_death(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct child tidy = holder("p", 1);
    kill_process(daemon_pid());
    EXPECT_STEP(tidy, step_close, 0);
    EVENTUALLY(pool_number("p", "members") == 0);
    assert_null(strstr(daemon_log(), format("(pid %d)", tidy.pid)));
    assert_whole("p", 1);
}

static void test_settings_and_data_survive(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=5000", "fair=strict");
    CREATE("gone", "slots=1");
    struct child writer = holder("p", 1);
    EXPECT_STEP(writer, step_fill, 'w');
    EXPECT_STEP(writer, step_return, 0);
    succeeded(SLOTBAG("destroy", "gone"));

    kill_process(daemon_pid());

    EXPECT_STEP(holder("p", 1), step_is_filled, 'w');
    assert_int_equal(pool_number("p", "size"), 5000);
    assert_string_equal(text_field(pool_json("p"), "fair"), "strict");
    assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), 1);
}

static void test_borrowing_goes_on_while_it_is_replaced(void **state)
{
    (void)state;
    struct workload *workload = workload_prepare("eventual");
    workload_start_children(workload);
    take_daemon_down();
    static const int endings[] = {SIGKILL, SIGTERM, 0, SIGKILL};
    for (size_t i = 0; i < SB_LENGTH(endings); i++) {
        workload_await(workload, 100);
        pid_t daemon = launch_daemon(NULL);
        assert_int_equal(pool_number("busy", "members"), WORKLOAD_WORKERS);
        if (endings[i])
            kill(daemon, endings[i]);
        else
            succeeded(SLOTBAG("shutdown"));
        assert_int_equal(await_exit(daemon), endings[i] == SIGKILL ? SIGKILL : 0);
    }
    workload_stop_children(workload);
    launch_daemon(NULL);
    workload_check(workload);
}

static void test_busy_clients_keep_starting_it_again(void **state)
{
    (void)state;
    struct workload *workload = workload_prepare("strict");
    workload_start_children(workload);
    for (int round = 0; round < 5; round++) {
        kill_process(daemon_pid());
        workload_await(workload, 100);
    }
    workload_stop_children(workload);
    workload_check(workload);
}

static long long blocks_in(const char *directory)
{
    long long blocks = 0;
    char *names = names_in(directory);
    for (const char *name = NULL; *(name = strsep(&names, "\n"));) {
        struct stat status;
        assert_int_equal(stat(format("%s/%s", directory, name), &status), 0);
        blocks += status.st_blocks;
    }
    return blocks;
}

static void kill_both(bool daemon_first)
{
    struct child victim = holder("p", 2);
    pid_t daemon = daemon_pid();
    kill_process(daemon_first ? daemon : victim.pid);
    kill_process(daemon_first ? victim.pid : daemon);
    await_exit(daemon);
    await_exit(victim.pid);
}

/* The file of ages is made only once a lease or a wait lasts for two sweeps. */
static void remove_small_ages_file(void)
{
    struct stat ages = {0};
    stat(bag_path("pools/p.ages"), &ages);
    assert_in_range(ages.st_blocks * 512, 0, 2 * getpagesize());
    unlink(bag_path("pools/p.ages"));
}

static void test_nothing_piles_up_over_a_hundred_crashes(void **state)
{
    (void)state;
    setenv("SLOTBAG_BPF", "off", true); /* loading the probes would take nearly all the time */
    CREATE("p", "slots=2", "size=4K");
    kill_both(true);
    remove_small_ages_file();
    const char *files = names_in(bag_path(""));
    const char *pool_files = names_in(bag_path("pools"));
    long long blocks = blocks_in(bag_path("pools"));

    for (int round = 0; round < 100; round++)
        kill_both(round % 2);

    remove_small_ages_file();
    assert_string_equal(names_in(bag_path("")), files);
    assert_string_equal(names_in(bag_path("pools")), pool_files);
    assert_int_equal(blocks_in(bag_path("pools")), blocks);
    assert_int_equal(pool_number("p", "members"), 0);
    assert_whole("p", 2);
}

static void unlink_segments(void)
{
    assert_int_equal(unlink(bag_path("pools/p.segment")), 0);
    assert_int_equal(unlink(bag_path("pools/p.data")), 0);
}

static void test_unlinked_segments_go_on_working(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    struct child victim = holder("p", 1);
    unlink_segments();

    CREATE("p", "values=gpu");
    struct child newcomer = child_start("p");
    assert_int_equal(child_do(newcomer, step_borrow, 0).rc, -EAGAIN);
    kill_process(victim.pid);
    assert_string_equal(EXPECT_STEP(newcomer, step_borrow, -1).value, "gpu");
}

static void assert_shut_until_its_members_have_gone(void (*while_down)(void))
{
    CREATE("p", "values=gpu");
    struct child old = holder("p", 1);
    kill_process(daemon_pid());
    while_down();

    struct slotbag *pool = NULL;
    EXPECT_ERROR(slotbag_open("p", NULL, &pool), -EUCLEAN, "the 1 process");
    EXPECT_ERROR(slotbag_create("p", (const char *const[]){"values=gpu", NULL}), -EUCLEAN, "shut");
    ASSERT_CONTAINS(succeeded(SLOTBAG("status")).out, "shut");

    kill_process(old.pid);
    EVENTUALLY(pool_number("p", "members") == 0);
    assert_string_equal(EXPECT_STEP(child_start("p"), step_borrow, 0).value, "gpu");
}

static void test_segments_lost_with_the_daemon_make_no_second_pool(void **state)
{
    (void)state;
    assert_shut_until_its_members_have_gone(unlink_segments);
}

static void age_the_layout(void)
{
    map_segment("p").segment->header.layout_version--;
}

static void test_an_upgrade_to_another_layout_makes_no_second_pool(void **state)
{
    (void)state;
    assert_shut_until_its_members_have_gone(age_the_layout);
}

static void test_the_waiters_of_a_lost_segment_get_an_error(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child victim = holder("p", 1);
    struct child other = holder("p", 1);
    struct child first = waiter("p", 1);
    struct child second = waiter("p", 1);
    assert_int_equal(unlink(format("%s/pools/p.segment", getenv("SLOTBAG_DIR"))), 0);
    kill_process(daemon_pid());
    EVENTUALLY(json_object_get(pool_json("p"), "shut"));

    assert_int_equal(child_finish(first).rc, -ESHUTDOWN);
    assert_int_equal(child_finish(second).rc, -ESHUTDOWN);
    ASSERT_OK(child_do(other, step_return, 0).rc);
    kill_process(victim.pid);
    kill_process(other.pid);
    kill_process(first.pid);
    kill_process(second.pid);
    EVENTUALLY(!json_object_get(pool_json("p"), "shut"));
    assert_whole("p", 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_living_keep_their_slots_and_the_dead_lose_theirs),
        TEST(test_a_waiting_client_starts_it_again),
        TEST(test_a_client_that_never_waits_starts_it_again),
        TEST(test_a_forked_child_starts_it_again_to_join),
        TEST(test_an_open_waits_for_a_supervised_daemon),
        TEST(test_a_new_daemon_sees_an_old_member_die),
        TEST(test_a_close_while_it_is_down_is_no_death),
        TEST(test_settings_and_data_survive),
        TEST(test_borrowing_goes_on_while_it_is_replaced),
        TEST(test_busy_clients_keep_starting_it_again),
        TEST(test_nothing_piles_up_over_a_hundred_crashes),
        TEST(test_unlinked_segments_go_on_working),
        TEST(test_segments_lost_with_the_daemon_make_no_second_pool),
        TEST(test_an_upgrade_to_another_layout_makes_no_second_pool),
        TEST(test_the_waiters_of_a_lost_segment_get_an_error),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
