/* Connections when the daemon dies, the pool is destroyed, or descriptors fail. */
#include <signal.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/rlimits.h"
#include "tests/support/servers.h"

static void test_a_known_connection_is_lent_with_no_daemon(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=1", pool_server.setting, PATIENT);
    supervise_daemon();
    struct child member = member_with_copies(1);
    struct child stranger = child_start("p");
    kill_process(daemon_pid());
    assert_int_equal(child_do(stranger, step_borrow, 20).rc, -ETIMEDOUT);
    EXPECT_STEP(member, step_borrow, 0);
    EXPECT_STEP(member, step_echo, 0);
}

static void replace_daemon_under_a_holder(int signal)
{
    struct mock *mock = echo_server();
    CREATE("p", "slots=2", pool_server.setting, PATIENT);
    member_with_copies(2);
    struct child user = holder("p", 1);
    pid_t old = daemon_pid();
    kill(old, signal);
    EVENTUALLY(has_exited(old));
    if (signal == SIGTERM)
        EVENTUALLY(mock->accepted == 2 && mock->live == 1);

    struct child next = holder("p", 1);

    EXPECT_STEP(next, step_echo, 0);
    EXPECT_STEP(user, step_echo, 0);
    assert_int_equal(mock->accepted, 3);
    assert_int_equal(mock->most_live, 2);
    EXPECT_STEP(user, step_return, 0);
    assert_int_equal(EXPECT_STEP(user, step_borrow, -1).flags, SLOTBAG_FRESH);
    EXPECT_STEP(user, step_echo, 0);
    EVENTUALLY(mock->live == 2);
}

static void test_a_killed_daemons_connections_are_replaced_the_held_on_return(void **state)
{
    (void)state;
    replace_daemon_under_a_holder(SIGKILL);
}

static void test_a_stopped_daemons_connections_are_replaced_the_held_on_return(void **state)
{
    (void)state;
    replace_daemon_under_a_holder(SIGTERM);
}

static void test_a_connection_lost_with_the_daemon_is_not_blamed_on_the_server(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=1", "min_idle=1", "fail_fast=yes", pool_server.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    EVENTUALLY(pool_number("p", "free") == 1);
    kill_process(daemon_pid());
    assert_true(echoes(borrowed(pool).fd));
    assert_null(strstr(daemon_log(), "the server closes"));
}

static void test_destroying_the_pool_ends_its_connections(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=2", pool_server.setting, PATIENT);
    EXPECT_STEP(member_with_copies(2), step_borrow, 0);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    EVENTUALLY(mock->accepted == 2 && mock->live == 0);
}

static void test_a_borrower_out_of_descriptors_is_told_so_and_loses_no_slot(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", "min_idle=1", pool_server.setting, PATIENT);
    for (int to_spare = 0; to_spare <= 1; to_spare++) {
        struct child poor = child_start("p");
        EXPECT_STEP(poor, step_spare_descriptors, to_spare);
        struct step_result refusal = child_do(poor, step_borrow, -1);
        assert_int_equal(refusal.rc, -EMFILE);
        ASSERT_CONTAINS(refusal.errmsg, "cannot get a connection");
        assert_whole("p", 1);
    }
    assert_true(mock->accepted <= 1);
}

static void test_three_hundred_connections_work(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    static struct slotbag_lease leases[300];
    CREATE("p", "slots=300", pool_server.setting, PATIENT);
    ASSERT_OK(slotbag_borrow_many(open_pool("p"), 300, DEADLINE_MS, leases));
    for (size_t i = 0; i < 300; i++)
        assert_true(echoes(leases[i].fd));
    assert_int_equal(mock->accepted, 300);
}

static void test_a_daemon_out_of_descriptors_says_so_and_goes_on(void **state)
{
    (void)state;
    launch_daemon(allow_few_descriptors);
    echo_server();
    CREATE("p", "slots=100", pool_server.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    succeeded(SLOTBAG("set", "p", "--min-idle", "100"));
    EXPECT_LOG("pool p: the daemon is out of descriptors");
    assert_true(echoes(borrowed(pool).fd));
}

static void test_a_descriptor_that_its_holder_closed_is_not_taken_for_another(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=2", pool_server.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease first;
    struct slotbag_lease second;
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &first));
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &second));
    assert_int_equal(dup2(second.fd, first.fd), first.fd); /* as if closed, and its number reused */
    ASSERT_OK(slotbag_return(pool, &first));

    struct slotbag_lease again;
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &again));
    assert_int_not_equal(again.fd, first.fd);
    assert_true(echoes(again.fd));
    assert_int_equal(close(first.fd), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_known_connection_is_lent_with_no_daemon),
        TEST(test_a_killed_daemons_connections_are_replaced_the_held_on_return),
        TEST(test_a_stopped_daemons_connections_are_replaced_the_held_on_return),
        TEST(test_a_connection_lost_with_the_daemon_is_not_blamed_on_the_server),
        TEST(test_destroying_the_pool_ends_its_connections),
        TEST(test_a_borrower_out_of_descriptors_is_told_so_and_loses_no_slot),
        TEST(test_three_hundred_connections_work),
        TEST(test_a_daemon_out_of_descriptors_says_so_and_goes_on),
        TEST(test_a_descriptor_that_its_holder_closed_is_not_taken_for_another),
    };
    return RUN_ONCE(tests);
}
