/* A server never counts more connections than the pool has slots, however slow it is to close. */
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/seccomp.h"
#include "tests/support/servers.h"

#define HASTY "connect_timeout=200ms" /* after which the daemon says why a slot is out of use */
#define SLOW_SERVER "until the server closes its old connection"
#define OLD_CONNECTION "until an earlier daemon's connection is closed"

#define TEST_ON(function, family)                                                                  \
    {                                                                                              \
#function " " #family, function, sandbox_enter, sandbox_leave, &(int)                      \
        {                                                                                          \
            family                                                                                 \
        }                                                                                          \
    }
#define TEST_ON_BOTH(function) TEST_ON(function, AF_INET), TEST_ON(function, AF_UNIX)

static struct server_address address;

static struct mock *lingering_server(int family)
{
    address = reserve_address(family);
    struct mock *mock = start_mock(&address, "", "");
    mock->lingers = true;
    return mock;
}

/* A pool of one connection, which the server has accepted and the member holds. */
static struct child sole_holder(struct mock *mock)
{
    CREATE("p", "slots=1", address.setting, HASTY);
    struct child member = holder("p", 1);
    EVENTUALLY(mock->accepted == 1);
    return member;
}

static void expect_wait_for(struct mock *mock, const char *why)
{
    EVENTUALLY(strstr(daemon_log(), why) || strstr(launch_log(), why) || mock->most_live > 1);
    assert_int_equal(mock->most_live, 1);
}

static void expect_replacement(struct mock *mock, struct child next)
{
    mock->lingers = false;
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_FRESH);
    EVENTUALLY(mock->accepted >= 2);
    assert_int_equal(mock->most_live, 1);
}

/* As under Yama, which lets a daemon take no descriptor from a member. */
static void forbid_copying(void)
{
    assert_true(refuse_system_call(SYS_pidfd_getfd, EPERM));
}

static void lose_socket_store(void)
{
    assert_int_equal(unlink(bag_path("sockets.sock")), 0);
}

static void end_daemon(int signal)
{
    pid_t old = daemon_pid();
    supervise_daemon();
    kill(old, signal);
    EVENTUALLY(has_exited(old));
}

static int step_shut_down(struct child_state *state, long unused)
{
    (void)unused;
    return shutdown(state->leases[0].fd, SHUT_RDWR);
}

static int step_ask(struct child_state *state, long unused)
{
    (void)unused;
    struct pollfd reply = {.fd = state->leases[0].fd, .events = POLLIN};
    return send(reply.fd, "?", 1, MSG_NOSIGNAL) == 1 && poll(&reply, 1, DEADLINE_MS) == 1 ? 0 : -1;
}

static void test_a_slot_is_out_of_use_until_the_server_closes(void **family)
{
    struct mock *mock = lingering_server(*(int *)*family);
    EXPECT_STEP(sole_holder(mock), step_discard, 0);
    struct child next = waiter("p", 1);
    expect_wait_for(mock, SLOW_SERVER);
    expect_replacement(mock, next);
}

static void test_a_holders_shutdown_is_not_taken_for_the_servers_close(void **family)
{
    struct mock *mock = lingering_server(*(int *)*family);
    struct child member = sole_holder(mock);
    EXPECT_STEP(member, step_shut_down, 0);
    EXPECT_STEP(member, step_discard, 0);
    struct child next = waiter("p", 1);
    expect_wait_for(mock, SLOW_SERVER);
    expect_replacement(mock, next);
}

static void test_a_failed_handshake_is_not_tried_again_until_the_server_closes(void **state)
{
    (void)state;
    struct mock *mock = lingering_server(AF_INET);
    CREATE("p", "slots=1", "min_idle=1", address.setting, "handshake_expect=hello", HASTY);
    EVENTUALLY(mock->accepted);
    expect_wait_for(mock, SLOW_SERVER);
    expect_timeout_for(open_pool("p"), SLOW_SERVER);
    mock->lingers = false;
    EVENTUALLY(mock->accepted >= 2);
    assert_int_equal(mock->most_live, 1);
}

/* The server cannot close until its reply has been read, and the daemon may not read it yet. */
static void test_an_abandoned_connection_is_drained_once_its_holder_is_done(void **state)
{
    (void)state;
    for (int killed = 0; killed <= 1; killed++) {
        struct mock *mock = lingering_server(AF_INET);
        mock->flood_mib = 64;
        struct child member = sole_holder(mock);
        EXPECT_STEP(member, step_ask, 0);
        struct child next = waiter("p", 1);
        size_t explained = count_of(daemon_log(), SLOW_SERVER);
        succeeded(SLOTBAG("set", "p", "--abandon-after", "20ms"));
        EVENTUALLY(count_of(daemon_log(), SLOW_SERVER) > explained || mock->most_live > 1);
        succeeded(SLOTBAG("set", "p", "--abandon-after", "1h"));
        assert_int_equal(mock->lingering, 0);
        if (killed)
            kill_process(member.pid);
        else
            assert_int_equal(child_do(member, step_return, 0).rc, -ESTALE);
        expect_replacement(mock, next);
        succeeded(SLOTBAG("destroy", "p", "--force"));
    }
}

static void test_close_timeout_ends_the_wait_for_a_server_that_never_closes(void **state)
{
    (void)state;
    struct mock *mock = lingering_server(AF_INET);
    EXPECT_STEP(sole_holder(mock), step_discard, 0);
    struct child next = waiter("p", 1);
    expect_wait_for(mock, SLOW_SERVER);
    succeeded(SLOTBAG("set", "p", "--close-timeout", "50ms"));
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_FRESH);
    EXPECT_LOG("a connection that the server may still count");
}

static void test_destroy_ends_though_the_server_never_closes(void **state)
{
    (void)state;
    struct mock *mock = lingering_server(AF_INET);
    CREATE("p", "slots=2", address.setting, HASTY);
    EXPECT_STEP(holder("p", 2), step_discard, 0);
    EVENTUALLY(mock->lingering == 1);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    EVENTUALLY(mock->lingering == 2);
}

static void return_to_namespace(void *own)
{
    SB_AUTO_CLOSE int fd = (int)(intptr_t)own;
    assert_int_equal(setns(fd, CLONE_NEWNET), 0);
}

static void set_loopback(short flags)
{
    SB_AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq request = {.ifr_name = "lo", .ifr_flags = flags};
    assert_int_equal(ioctl(fd, SIOCSIFFLAGS, &request), 0);
}

static void test_a_host_that_has_vanished_does_not_keep_the_slot(void **state)
{
    (void)state;
    require_root();
    SB_AUTO_CLOSE int own = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    if (own < 0 || unshare(CLONE_NEWNET) < 0) {
        lacking("a network namespace");
        return;
    }
    at_test_end(return_to_namespace, (void *)(intptr_t)sb_take_fd(&own));
    set_loopback(IFF_UP);
    struct mock *mock = lingering_server(AF_INET);
    EXPECT_STEP(sole_holder(mock), step_discard, 0);
    expect_wait_for(mock, SLOW_SERVER);
    set_loopback(0);
    EXPECT_LOG("pool p: cannot connect to");
}

static void restart_beside_idle_connection(int family, int signal, bool member_stays)
{
    struct mock *mock = lingering_server(family);
    struct child member = sole_holder(mock);
    EXPECT_STEP(member, step_return, 0);
    if (!member_stays)
        EXPECT_STEP(member, step_close, 0);
    end_daemon(signal);
    launch_daemon(NULL);
    struct child next = waiter("p", 1);
    expect_wait_for(mock, "a slot is out of use");
    expect_replacement(mock, next);
}

static void test_a_stopped_daemons_successor_waits_for_the_server(void **family)
{
    restart_beside_idle_connection(*(int *)*family, SIGTERM, true);
}

static void test_the_successor_waits_though_no_copy_is_left(void **family)
{
    restart_beside_idle_connection(*(int *)*family, SIGKILL, false);
}

static void test_a_connection_held_across_a_restart_is_replaced_once_it_is_closed(void **family)
{
    struct mock *mock = lingering_server(*(int *)*family);
    struct child member = sole_holder(mock);
    lose_socket_store();
    end_daemon(SIGTERM);
    launch_daemon(forbid_copying);
    struct child next = waiter("p", 1);
    EXPECT_STEP(member, step_return, 0);
    expect_wait_for(mock, OLD_CONNECTION);
    expect_replacement(mock, next);
}

static void test_an_idle_members_copy_keeps_no_slot_from_the_next_daemon(void **family)
{
    struct mock *mock = lingering_server(*(int *)*family);
    struct child member = sole_holder(mock);
    EXPECT_STEP(member, step_return, 0);
    end_daemon(SIGKILL);
    launch_daemon(forbid_copying);
    struct child next = waiter("p", 1);
    EVENTUALLY(mock->lingering == 1);
    expect_replacement(mock, next);
}

static void test_a_dead_holders_connection_is_ended_several_daemons_later(void **state)
{
    (void)state;
    struct mock *mock = lingering_server(AF_INET);
    EXPECT_STEP(sole_holder(mock), step_return, 0);
    struct child member = holder("p", 1);
    static const int signals[] = {SIGTERM, SIGKILL, SIGKILL};
    for (size_t i = 0; i < SB_LENGTH(signals); i++) {
        end_daemon(signals[i]);
        launch_daemon(forbid_copying);
    }
    assert_int_equal(mock->lingering, 0);
    kill_process(member.pid);
    expect_replacement(mock, waiter("p", 1));
}

/* The test is a subreaper, so the store is its child. */
static pid_t socket_store(void)
{
    pid_t child = 0;
    for (int nth = 0; (child = child_of(getpid(), nth)); nth++)
        if (!strcmp(read_file(format("/proc/%d/comm", child)), "slotbag-sockets\n") &&
            !has_exited(child))
            break;
    return child;
}

static void test_without_a_daemon_nothing_outlasts_the_last_member(void **state)
{
    (void)state;
    struct mock *mock = lingering_server(AF_INET);
    struct child member = sole_holder(mock);
    pid_t store = socket_store();
    assert_true(store);
    end_daemon(SIGKILL);
    kill_process(member.pid);
    EVENTUALLY(mock->lingering == 1 && has_exited(store));
}

static void test_a_socket_store_keeps_nothing_closed_and_is_replaced_if_killed(void **state)
{
    (void)state;
    struct mock *mock = lingering_server(AF_INET);
    mock->lingers = false;
    sole_holder(mock);
    const char *descriptors = format("/proc/%d/fd/*", socket_store());
    EVENTUALLY(count_paths(descriptors) == 4);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    EVENTUALLY(count_paths(descriptors) == 3);

    kill_process(socket_store());
    CREATE("p", "slots=1", address.setting, HASTY);
    EXPECT_STEP(holder("p", 1), step_return, 0);
    end_daemon(SIGKILL);
    launch_daemon(forbid_copying);
    holder("p", 1);
}

/* Gives the member, whose copy keeps the connection open where the new daemon cannot reach it. */
static struct child kill_daemon_beside_idle_member(struct mock *mock)
{
    mock->lingers = false;
    struct child member = sole_holder(mock);
    EXPECT_STEP(member, step_return, 0);
    lose_socket_store();
    end_daemon(SIGKILL);
    launch_daemon(forbid_copying);
    expect_wait_for(mock, OLD_CONNECTION);
    return member;
}

static void test_without_the_store_a_members_copy_keeps_its_slot_until_it_leaves(void **family)
{
    struct mock *mock = lingering_server(*(int *)*family);
    struct child member = kill_daemon_beside_idle_member(mock);
    struct child next = waiter("p", 1);
    EXPECT_STEP(member, step_close, 0);
    expect_replacement(mock, next);
}

static void test_a_member_does_not_wait_for_its_own_copy(void **family)
{
    struct mock *mock = lingering_server(*(int *)*family);
    struct child member = kill_daemon_beside_idle_member(mock);
    child_begin(member, step_borrow, -1);
    expect_replacement(mock, member);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_ON_BOTH(test_a_slot_is_out_of_use_until_the_server_closes),
        TEST_ON_BOTH(test_a_holders_shutdown_is_not_taken_for_the_servers_close),
        TEST(test_a_failed_handshake_is_not_tried_again_until_the_server_closes),
        TEST(test_an_abandoned_connection_is_drained_once_its_holder_is_done),
        TEST(test_close_timeout_ends_the_wait_for_a_server_that_never_closes),
        TEST(test_destroy_ends_though_the_server_never_closes),
        TEST(test_a_host_that_has_vanished_does_not_keep_the_slot),
        TEST_ON_BOTH(test_a_stopped_daemons_successor_waits_for_the_server),
        TEST_ON_BOTH(test_the_successor_waits_though_no_copy_is_left),
        TEST_ON_BOTH(test_a_connection_held_across_a_restart_is_replaced_once_it_is_closed),
        TEST_ON_BOTH(test_an_idle_members_copy_keeps_no_slot_from_the_next_daemon),
        TEST(test_a_dead_holders_connection_is_ended_several_daemons_later),
        TEST(test_without_a_daemon_nothing_outlasts_the_last_member),
        TEST(test_a_socket_store_keeps_nothing_closed_and_is_replaced_if_killed),
        TEST_ON_BOTH(test_without_the_store_a_members_copy_keeps_its_slot_until_it_leaves),
        TEST_ON_BOTH(test_a_member_does_not_wait_for_its_own_copy),
    };
    return RUN_ONCE(tests);
}
