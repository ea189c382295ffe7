/* When a connection is lent again, and when it is closed and replaced. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>

#include "tests/support/connections.h"
#include "tests/support/expect.h"
#include "tests/support/servers.h"
#include "tests/support/threads.h"

static int step_send_text(struct child_state *state, long words)
{
    return send_text(newest_fd(state), (const char *)words) ? 0 : -EPIPE;
}

static int step_die(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return raise(SIGKILL);
}

static void test_only_a_clean_return_lets_a_connection_be_reused(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "");
    CREATE("p", "slots=1", pool_server.setting, PATIENT);
    child_step *endings[] = {step_discard, step_close, step_exit, step_die};
    for (int i = 0; i < (int)SB_LENGTH(endings); i++) {
        member_with_copies(1); /* whose copy must not keep it open */
        struct child user = holder("p", 1);
        EXPECT_STEP(user, step_send_text, "half a requ");
        struct child next = waiter("p", 1);
        child_begin(user, endings[i], 0);
        assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_FRESH);
        EVENTUALLY(mock->accepted >= i + 2);
        assert_int_equal(mock->accepted, i + 2);
        EXPECT_STEP(next, step_return, 0);
    }
    assert_int_equal(mock->most_live, 1);
}

static void test_a_connection_with_unread_bytes_or_shut_down_is_not_lent(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=1", pool_server.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    static const int shutdowns[] = {-1, SHUT_RDWR, SHUT_RD, SHUT_WR};
    for (size_t i = 0; i < SB_LENGTH(shutdowns); i++) {
        member_with_copies(1);
        struct slotbag_lease lease = borrowed(pool);
        assert_true(shutdowns[i] < 0 ? send_text(lease.fd, "unread")
                                     : !shutdown(lease.fd, shutdowns[i]));
        assert_true(await_poll_event(lease.fd, POLLIN));
        ASSERT_OK(slotbag_return(pool, &lease));

        lease = borrowed(pool);
        assert_int_equal(lease.flags, SLOTBAG_FRESH);
        assert_true(echoes(lease.fd));
        ASSERT_OK(slotbag_return(pool, &lease));
    }
}

static void test_connections_that_the_server_closed_are_not_lent(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=3", pool_server.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[3];
    ASSERT_OK(slotbag_borrow_many(pool, 3, DEADLINE_MS, leases));
    kill_process(mock->pid);
    start_mock(&pool_server, "", "")->echoes = true;
    for (int i = 0; i < 3; i++) {
        assert_true(await_poll_event(leases[i].fd, POLLRDHUP));
        ASSERT_OK(slotbag_return(pool, &leases[i]));
    }
    ASSERT_OK(slotbag_borrow_many(pool, 3, DEADLINE_MS, leases));
    for (int i = 0; i < 3; i++)
        assert_true(echoes(leases[i].fd));
}

static void test_keepalive_pings_and_replaces_what_answers_wrongly(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "+PONG\r\n");
    CREATE("p", "slots=1", "min_idle=1", pool_server.setting, "protocol=redis", "keepalive=20ms",
           PATIENT);
    EVENTUALLY(mock->requests > 3);
    assert_int_equal(mock->accepted, 1);
    mock->echoes = true;
    EVENTUALLY(mock->accepted > 1);
}

static void test_each_borrower_finds_it_blocking_and_without_timeouts(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=1", pool_server.setting, PATIENT);
    struct slotbag *members[] = {open_pool("p"), open_pool("p")};
    static const int options[] = {SO_RCVTIMEO, SO_SNDTIMEO};
    for (int round = 0; round < 4; round++) {
        struct slotbag_lease lease = borrowed(members[round % 2]);
        assert_int_equal(lease.flags, round ? 0 : SLOTBAG_FRESH);
        assert_false(fcntl(lease.fd, F_GETFL) & O_NONBLOCK);
        assert_int_equal(fcntl(lease.fd, F_SETFL, O_NONBLOCK), 0);
        for (size_t i = 0; i < SB_LENGTH(options); i++) {
            struct timeval limit = {1, 1};
            getsockopt(lease.fd, SOL_SOCKET, options[i], &limit, &(socklen_t){sizeof(limit)});
            assert_true(!limit.tv_sec && !limit.tv_usec);
            limit.tv_sec = 1;
            assert_int_equal(setsockopt(lease.fd, SOL_SOCKET, options[i], &limit, sizeof(limit)),
                             0);
        }
        ASSERT_OK(slotbag_return(members[round % 2], &lease));
    }
}

static void test_members_drop_their_copies_of_dead_connections(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=4", pool_server.setting, PATIENT);
    struct child member = child_start("p");
    const char *descriptors = format("/proc/%d/fd/*", member.pid);
    size_t before = count_paths(descriptors);
    EXPECT_STEP(member, step_borrow_many, 4);
    EXPECT_STEP(member, step_return_all, 0);
    assert_int_equal(count_paths(descriptors), before + 4);

    EXPECT_STEP(holder("p", 4), step_close, 0);
    EVENTUALLY(pool_number("p", "made") == 8);
    EXPECT_STEP(member, step_borrow, -1);
    assert_int_equal(count_paths(descriptors), before + 1);
    EXPECT_STEP(member, step_close, 0);
    assert_int_equal(count_paths(descriptors), before);
}

static void test_an_abandoned_connection_is_cut_and_its_number_not_reused(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", pool_server.setting, "abandon_after=20ms", PATIENT);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease revoked = borrowed(pool);
    EVENTUALLY(mock->accepted == 2);
    succeeded(SLOTBAG("set", "p", "--abandon-after", "1h"));

    struct slotbag_lease lease = borrowed(pool);
    assert_int_not_equal(lease.fd, revoked.fd);
    assert_false(send_text(revoked.fd, "too late"));
    assert_int_equal(slotbag_discard(pool, &revoked), -ESTALE);
    assert_int_equal(fcntl(revoked.fd, F_GETFD), -1);
    assert_true(echoes(lease.fd));
    assert_int_equal(mock->most_live, 1);
}

/* If the daemon read beside a living holder, that one would get a reply with holes in it. */
static void test_cutting_a_connection_steals_nothing_from_its_holder(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", pool_server.setting, PATIENT);
    struct slotbag_lease lease = borrowed(open_pool("p"));
    assert_true(send_text(lease.fd, "mine") && await_poll_event(lease.fd, POLLIN));
    succeeded(SLOTBAG("set", "p", "--abandon-after", "20ms"));
    EVENTUALLY(mock->accepted == 2);
    char reply[8] = "";
    assert_int_equal(recv(lease.fd, reply, sizeof(reply), 0), 4);
}

static void *borrow_again_and_again(void *pool)
{
    for (int round = 0; round < 3; round++) {
        struct slotbag_lease lease;
        if (slotbag_borrow(pool, DEADLINE_MS, &lease) < 0 || usleep(1000) < 0 ||
            slotbag_return(pool, &lease) < 0)
            return pool;
    }
    return NULL;
}

static void test_a_slow_server_never_sees_a_fifth_connection(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "+PONG\r\n");
    mock->delay_ms = 20;
    CREATE("p", "slots=4", pool_server.setting, "protocol=redis", "keepalive=10ms", "max_uses=12",
           PATIENT);
    struct slotbag *members[] = {open_pool("p"), open_pool("p")};
    pthread_t borrowers[64];
    for (size_t i = 0; i < SB_LENGTH(borrowers); i++)
        borrowers[i] = thread_running(borrow_again_and_again, members[i % 2]);
    for (size_t i = 0; i < SB_LENGTH(borrowers); i++)
        assert_null(thread_result(borrowers[i]));
    assert_true(mock->accepted >= 16);
    assert_in_range(mock->most_live, 1, 4);
}

static void test_a_replacement_waits_for_the_server_to_close_whatever_members_do(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=2", pool_server.setting, PATIENT);
    struct sb_bag bag = map_segment("p");
    struct child member = member_with_copies(2);
    EXPECT_STEP(member, step_borrow, -1);
    struct child discarder = holder("p", 1);
    EVENTUALLY(mock->accepted == 2);
    mock->delay_ms = 1200;
    EXPECT_STEP(discarder, step_discard, 0);
    EVENTUALLY(atomic_load(&sb_header(&bag)->closures));
    EXPECT_STEP(member, step_return, 0); /* and drops its copy of the other */
    EVENTUALLY(mock->accepted == 3);
    mock->delay_ms = 0;
    assert_int_equal(mock->most_live, 2);
}

static void *keep_until_exit(void *pool)
{
    const struct slotbag_lease *lease = NULL;
    return slotbag_local(pool, DEADLINE_MS, &lease) < 0 ? pool : NULL;
}

static void *start_short_lived_threads(void *pool)
{
    void *failed = NULL;
    for (int round = 0; !failed && round < 300; round++)
        failed = thread_result(thread_running(keep_until_exit, pool));
    return failed;
}

static int step_churn_threads(struct child_state *state, long unused)
{
    (void)unused;
    pthread_t starters[4];
    for (size_t i = 0; i < SB_LENGTH(starters); i++)
        starters[i] = thread_running(start_short_lived_threads, state->pool);
    int failures = 0;
    for (size_t i = 0; i < SB_LENGTH(starters); i++)
        failures += thread_result(starters[i]) != NULL;
    return -failures;
}

static void test_threads_end_with_their_own_connections_while_others_fetch_theirs(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=4", pool_server.setting, "max_uses=2", PATIENT);
    EXPECT_STEP(child_start("p"), step_churn_threads, 0);
    assert_whole("p", 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_only_a_clean_return_lets_a_connection_be_reused),
        TEST(test_a_connection_with_unread_bytes_or_shut_down_is_not_lent),
        TEST(test_connections_that_the_server_closed_are_not_lent),
        TEST(test_keepalive_pings_and_replaces_what_answers_wrongly),
        TEST(test_each_borrower_finds_it_blocking_and_without_timeouts),
        TEST(test_members_drop_their_copies_of_dead_connections),
        TEST(test_an_abandoned_connection_is_cut_and_its_number_not_reused),
        TEST(test_cutting_a_connection_steals_nothing_from_its_holder),
        TEST(test_a_slow_server_never_sees_a_fifth_connection),
        TEST(test_a_replacement_waits_for_the_server_to_close_whatever_members_do),
        TEST(test_threads_end_with_their_own_connections_while_others_fetch_theirs),
    };
    return RUN_ONCE(tests);
}
