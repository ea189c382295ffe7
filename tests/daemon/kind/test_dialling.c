/* Dialling a server and greeting it, against a mock that misbehaves on request. */

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/rlimits.h"
#include "tests/support/servers.h"

static void assert_dials(const char *setting, struct mock *mock)
{
    mock->echoes = true;
    CREATE("p", "slots=1", setting, PATIENT);
    assert_true(echoes(borrowed(open_pool("p")).fd));
}

static void test_a_server_is_dialled_by_ipv6(void **state)
{
    (void)state;
    pool_server = reserve_address(AF_INET6);
    assert_dials(pool_server.setting, start_mock(&pool_server, "", ""));
}

static void test_a_server_is_dialled_by_its_path(void **state)
{
    (void)state;
    pool_server = reserve_address(AF_UNIX);
    CREATE("early", "slots=1", pool_server.setting);
    expect_timeout_for(open_pool("early"), "server.socket: No such file");
    assert_dials(pool_server.setting, start_mock(&pool_server, "", ""));
}

static void test_a_server_is_dialled_by_name(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    assert_dials(format("connect=tcp://localhost:%u", pool_server.port), mock);
}

static void test_a_server_is_dialled_without_io_uring(void **state)
{
    (void)state;
    launch_daemon(refuse_io_uring);
    struct mock *mock = echo_server();
    assert_dials(pool_server.setting, mock);
}

static void test_a_reply_may_come_a_byte_at_a_time(void **state)
{
    (void)state;
    struct mock *mock = mock_server("220 any name\r\n", "VERSION 1.6.18\r\n");
    mock->dribbles = true;
    mock->delay_ms = 1;
    CREATE("p", "slots=1", pool_server.setting, "handshake_expect=220 *", "protocol=memcached",
           PATIENT);
    borrowed(open_pool("p"));
    assert_string_equal(mock->heard, "version\r\n");
    assert_int_equal(mock->accepted, 1);
}

static void test_a_reply_that_is_wrong_or_too_long_is_quoted_safely(void **state)
{
    (void)state;
    static const char *const cases[][2] = {{"-ERR busy\r\n", "wrong reply: -ERR busy"},
                                           {"+PONG\r\nmore", "wrong reply: +PONG"},
                                           {"\033[2J\377\n2000 forged", "wrong reply: "}};
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        const char *name = format("p%zu", i);
        mock_server("", cases[i][0]);
        CREATE(name, "slots=1", pool_server.setting, "protocol=redis", PATIENT);
        expect_timeout_for(open_pool(name), cases[i][1]);
        assert_null(strpbrk(slotbag_errmsg(), "\033\r\n"));
        ASSERT_CONTAINS(text_field(pool_json(name), "failing"), cases[i][1]);
    }
}

static void test_a_silent_server_times_out_and_other_pools_do_not_notice(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "");
    CREATE("stuck", "slots=1", "min_idle=1", pool_server.setting, "protocol=redis",
           "connect_timeout=1h");
    EVENTUALLY(mock->requests);
    struct slotbag_lease lease;
    assert_int_equal(slotbag_borrow(open_pool("stuck"), 20, &lease), -ETIMEDOUT);
    CREATE("other", "slots=1");
    assert_reclaims("other");

    CREATE("p", "slots=1", pool_server.setting, "protocol=redis", "connect_timeout=50ms");
    expect_timeout_for(open_pool("p"), "did not answer within 50");
}

static void test_a_server_that_hangs_up_is_the_borrowers_error(void **state)
{
    (void)state;
    mock_server("", "")->hangs_up = true;
    CREATE("p", "slots=1", pool_server.setting, "handshake_expect=hello", PATIENT);
    expect_timeout_for(open_pool("p"), "the handshake failed: the server closed the connection");
}

static void test_a_waiter_is_served_when_the_server_comes_back(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", pool_server.setting, PATIENT);
    struct child first = holder("p", 1);
    struct child next = waiter("p", 1);
    kill_process(mock->pid);

    EXPECT_STEP(first, step_discard, 0);

    expect_timeout_for(open_pool("p"), "Connection refused");
    start_mock(&pool_server, "", "")->echoes = true;
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_FRESH);
    EXPECT_STEP(next, step_echo, 0);
    EXPECT_LOG("pool p: making slots works again");
    assert_null(json_object_get(pool_json("p"), "failing"));
}

static void test_fail_fast_refuses_everyone_until_the_server_is_up(void **state)
{
    (void)state;
    pool_server = reserve_address(AF_INET);
    CREATE("p", "slots=2", pool_server.setting, "fail_fast=yes", PATIENT);
    for (int member = 0; member < 2; member++) {
        struct step_result refusal = child_do(child_start("p"), step_borrow, -1);
        assert_int_equal(refusal.rc, -EHOSTDOWN);
        ASSERT_CONTAINS(refusal.errmsg, "Connection refused");
    }
    start_mock(&pool_server, "", "");
    EVENTUALLY(pool_number("p", "free") == 1);
    assert_whole("p", 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_server_is_dialled_by_ipv6),
        TEST(test_a_server_is_dialled_by_its_path),
        TEST(test_a_server_is_dialled_by_name),
        TEST(test_a_server_is_dialled_without_io_uring),
        TEST(test_a_reply_may_come_a_byte_at_a_time),
        TEST(test_a_reply_that_is_wrong_or_too_long_is_quoted_safely),
        TEST(test_a_silent_server_times_out_and_other_pools_do_not_notice),
        TEST(test_a_server_that_hangs_up_is_the_borrowers_error),
        TEST(test_a_waiter_is_served_when_the_server_comes_back),
        TEST(test_fail_fast_refuses_everyone_until_the_server_is_up),
    };
    return RUN_ONCE(tests);
}
