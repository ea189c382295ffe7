/* Live connections, against a real Redis and against a mock that misbehaves on request. */
#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/rlimits.h"
#include "tests/support/seccomp.h"
#include "tests/support/servers.h"
#include "tests/support/threads.h"

#define SECRET "Zq7-hunter2 *\\r{x}"
#define PATIENT "connect_timeout=1m" /* so that a starved server is not taken for a dead one */
#define WORKERS 8

static struct server_address address;

static struct mock *mock_server(const char *greeting, const char *reply)
{
    address = reserve_address(AF_INET);
    return start_mock(&address, greeting, reply);
}

static struct mock *echo_server(void)
{
    struct mock *mock = mock_server("", "");
    mock->echoes = true;
    return mock;
}

static pid_t redis_server(const char *configuration)
{
    address = reserve_address(AF_INET);
    return start_redis(&address, configuration);
}

static bool sees(int fd, short event)
{
    struct pollfd watched = {.fd = fd, .events = event};
    return poll(&watched, 1, DEADLINE_MS) == 1;
}

static bool say(int fd, const char *words)
{
    return send(fd, words, strlen(words), MSG_NOSIGNAL) == (ssize_t)strlen(words);
}

static bool echoes(int fd)
{
    char reply[8];
    return say(fd, "echo") && sees(fd, POLLIN) && recv(fd, reply, sizeof(reply), 0) == 4 &&
           !memcmp(reply, "echo", 4);
}

static int newest_fd(const struct child_state *state)
{
    return state->leases[state->held - 1].fd;
}

static int step_echo(struct child_state *state, long unused)
{
    (void)unused;
    return echoes(newest_fd(state)) ? 0 : -EPIPE;
}

static int step_say(struct child_state *state, long words)
{
    return say(newest_fd(state), (const char *)words) ? 0 : -EPIPE;
}

/* A new child that has a copy of each connection, and holds none. */
static struct child member_with_copies(size_t slots)
{
    struct child child = holder("p", slots);
    EXPECT_STEP(child, step_return_all, 0);
    return child;
}

/* False if no reply came. */
static bool ask_redis(int fd, const char *command, char *answer, size_t size)
{
    redisContext *redis = redisConnectFd(fd);
    redisReply *reply = redisCommand(redis, command);
    bool answered = reply;
    snprintf(answer, size, "%s", reply && reply->str ? reply->str : "");
    freeReplyObject(reply);
    redisFreeKeepFd(redis);
    return answered;
}

static char *redis_says(struct slotbag *pool, const char *command)
{
    struct slotbag_lease lease = borrowed(pool);
    char answer[4096];
    assert_true(ask_redis(lease.fd, command, answer, sizeof(answer)));
    ASSERT_OK(slotbag_return(pool, &lease));
    return format("%s", answer);
}

static void test_members_share_one_connection_to_redis(void **state)
{
    (void)state;
    redis_server("");
    CREATE("p", "slots=1", address.setting, "protocol=redis", PATIENT);
    struct slotbag *first = open_pool("p");
    struct slotbag_lease lease = borrowed(first);
    assert_int_equal(lease.flags, SLOTBAG_FRESH);
    assert_true(fcntl(lease.fd, F_GETFD) & FD_CLOEXEC);
    assert_true(!lease.data && !lease.value);
    ASSERT_OK(slotbag_return(first, &lease));
    redis_says(first, "CLIENT SETNAME shared");
    assert_string_equal(redis_says(open_pool("p"), "CLIENT GETNAME"), "shared");
}

static void test_the_example_counts_every_visit_on_four_connections(void **state)
{
    (void)state;
    redis_server("maxclients 4");
    succeeded(RUN(built("examples/redis_workers"), strchr(address.setting, '=') + 1));
    struct slotbag *pool = open_pool("redis");
    assert_string_equal(redis_says(pool, "GET slotbag:visits"), "1600");
    ASSERT_CONTAINS(redis_says(pool, "INFO stats"), "rejected_connections:0\r");
}

static struct load {
    _Atomic bool over;
    _Atomic long answers[WORKERS];
    struct child workers[WORKERS];
} * load;

/* Gives -EBADMSG for a reply that was meant for another. */
static int step_load(struct child_state *state, long worker)
{
    signal(SIGPIPE, SIG_IGN);
    for (long round = 0; !load->over; round++) {
        int rc = step_borrow(state, -1);
        if (rc < 0)
            return rc;
        char command[64];
        char answer[64];
        snprintf(command, sizeof(command), "ECHO %d-%ld", getpid(), round);
        bool answered = ask_redis(newest_fd(state), command, answer, sizeof(answer));
        if (answered && strcmp(answer, command + strlen("ECHO ")) != 0)
            return -EBADMSG;
        load->answers[worker] += answered;
        if ((rc = answered ? step_return(state, 0) : step_discard(state, 0)) < 0)
            return rc;
    }
    return 0;
}

static void start_worker(int worker)
{
    load->workers[worker] = child_start("p");
    child_begin(load->workers[worker], step_load, worker);
}

static void await_progress(void)
{
    for (int worker = 0; worker < WORKERS; worker++) {
        long before = load->answers[worker];
        EVENTUALLY(load->answers[worker] > before + 3 || child_is_done(load->workers[worker]));
    }
}

static void start_load(void)
{
    load = shared_memory(sizeof(*load));
    for (int worker = 0; worker < WORKERS; worker++)
        start_worker(worker);
    await_progress();
}

static void end_load(void)
{
    load->over = true;
    for (int worker = 0; worker < WORKERS; worker++)
        EXPECT_DONE(load->workers[worker]);
}

static void test_workers_ride_out_restarts_of_the_server(void **state)
{
    (void)state;
    pid_t redis = redis_server("");
    CREATE("p", "slots=3", address.setting, "protocol=redis", PATIENT);
    start_load();
    for (int restart = 0; restart < 3; restart++) {
        kill_process(redis);
        redis = start_redis(&address, "");
        await_progress();
    }
    end_load();
    assert_whole("p", 3);
}

static void test_workers_ride_out_restarts_of_the_daemon(void **state)
{
    (void)state;
    redis_server("");
    CREATE("p", "slots=3", address.setting, "protocol=redis", PATIENT);
    start_load();
    for (int restart = 0; restart < 3; restart++) {
        restart_daemon();
        await_progress();
    }
    end_load();
    assert_whole("p", 3);
    ASSERT_CONTAINS(redis_says(open_pool("p"), "INFO clients"), "connected_clients:3\r");
}

static void test_killed_workers_cross_no_replies_and_never_exceed_the_limit(void **state)
{
    (void)state;
    redis_server("maxclients 3");
    CREATE("p", "slots=3", address.setting, "protocol=redis", "max_uses=50", PATIENT);
    start_load();
    for (int victim = 0; victim < 2 * WORKERS; victim++) {
        assert_false(child_is_done(load->workers[victim % WORKERS]));
        kill_process(load->workers[victim % WORKERS].pid);
        start_worker(victim % WORKERS);
        await_progress();
    }
    end_load();
    ASSERT_CONTAINS(redis_says(open_pool("p"), "INFO stats"), "rejected_connections:0\r");
}

static void assert_no_secret_anywhere(void)
{
    assert_null(strstr(slotbag_errmsg(), "hunter2"));
    assert_null(strstr(succeeded(SLOTBAG("status")).out, "hunter2"));
    assert_null(strstr(succeeded(SLOTBAG("status", "--json")).out, "hunter2"));
    assert_null(strstr(SLOTBAG("metrics").out, "hunter2"));
    /* The log, the record, the tracker and the segment. */
    assert_int_equal(RUN("grep", "-rq", "hunter2", getenv("SLOTBAG_DIR")).status, 1);
}

static void test_a_password_is_read_afresh_and_a_wrong_one_explained(void **state)
{
    (void)state;
    redis_server("requirepass '" SECRET "'\nuser app on >other-hunter2 +@all");
    CREATE("p", "slots=1", address.setting, "protocol=redis", password_file("not-hunter2"),
           PATIENT);
    struct slotbag *pool = open_pool("p");
    expect_timeout_for(pool, "WRONGPASS");
    password_file("\xef\xbb\xbf" SECRET "\r\nsecond line\n");
    assert_string_equal(redis_says(pool, "ACL WHOAMI"), "default");

    CREATE("q", "slots=1", address.setting, "protocol=redis", "username=app",
           password_file("other-hunter2\n"), PATIENT);
    assert_string_equal(redis_says(open_pool("q"), "ACL WHOAMI"), "app");
    CREATE("none", "slots=1", address.setting, "protocol=redis", PATIENT);
    expect_timeout_for(open_pool("none"), "NOAUTH");
    assert_no_secret_anywhere();
}

static void test_a_password_that_the_server_repeats_is_withheld(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", address.setting, password_file(SECRET),
           "handshake_send=login {password}\\n", "handshake_expect=welcome\\n", PATIENT);
    expect_timeout_for(open_pool("p"), "the handshake got the wrong reply");
    assert_string_equal(mock->heard, "login " SECRET "\n");
    assert_no_secret_anywhere();

    /* A greeting passes for the handshake's reply, and the real one is taken for the ping's. */
    mock_server("welcome\n", "what is " SECRET "?\n")->delay_ms = 20;
    CREATE("late", "slots=1", "min_idle=1", address.setting, password_file(SECRET),
           "handshake_send={password}", "handshake_expect=welcome\\n", "ping_send=ping",
           "ping_expect=pong", PATIENT);
    EXPECT_LOG("pool late: the ");
    assert_no_secret_anywhere();
}

static void test_a_password_file_that_will_not_do_is_the_borrowers_error(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("empty", "slots=1", address.setting, "protocol=redis", password_file("\n"));
    expect_timeout_for(open_pool("empty"), "on its first line");
    CREATE("missing", "slots=1", address.setting, "protocol=redis",
           format("password_file=%s/none", sandbox_root()));
    expect_timeout_for(open_pool("missing"), "No such file");
    assert_int_equal(mock->accepted, 0);
}

static void assert_dials(const char *setting, struct mock *mock)
{
    mock->echoes = true;
    CREATE("p", "slots=1", setting, PATIENT);
    assert_true(echoes(borrowed(open_pool("p")).fd));
}

static void test_a_server_is_dialled_by_ipv6(void **state)
{
    (void)state;
    address = reserve_address(AF_INET6);
    assert_dials(address.setting, start_mock(&address, "", ""));
}

static void test_a_server_is_dialled_by_its_path(void **state)
{
    (void)state;
    address = reserve_address(AF_UNIX);
    CREATE("early", "slots=1", address.setting);
    expect_timeout_for(open_pool("early"), "server.socket: No such file");
    assert_dials(address.setting, start_mock(&address, "", ""));
}

static void test_a_server_is_dialled_by_name(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    assert_dials(format("connect=tcp://localhost:%u", address.port), mock);
}

static void test_a_server_is_dialled_without_io_uring(void **state)
{
    (void)state;
    launch_daemon(refuse_io_uring);
    struct mock *mock = echo_server();
    assert_dials(address.setting, mock);
}

static void test_a_reply_may_come_a_byte_at_a_time(void **state)
{
    (void)state;
    struct mock *mock = mock_server("220 any name\r\n", "VERSION 1.6.18\r\n");
    mock->dribbles = true;
    mock->delay_ms = 1;
    CREATE("p", "slots=1", address.setting, "handshake_expect=220 *", "protocol=memcached",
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
        CREATE(name, "slots=1", address.setting, "protocol=redis", PATIENT);
        expect_timeout_for(open_pool(name), cases[i][1]);
        assert_null(strpbrk(slotbag_errmsg(), "\033\r\n"));
        ASSERT_CONTAINS(text_field(pool_json(name), "failing"), cases[i][1]);
    }
}

static void test_a_silent_server_times_out_and_other_pools_do_not_notice(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "");
    CREATE("stuck", "slots=1", "min_idle=1", address.setting, "protocol=redis",
           "connect_timeout=1h");
    EVENTUALLY(mock->requests);
    struct slotbag_lease lease;
    assert_int_equal(slotbag_borrow(open_pool("stuck"), 20, &lease), -ETIMEDOUT);
    CREATE("other", "slots=1");
    assert_reclaims("other");

    CREATE("p", "slots=1", address.setting, "protocol=redis", "connect_timeout=50ms");
    expect_timeout_for(open_pool("p"), "did not answer within 50");
}

static void test_a_server_that_hangs_up_is_the_borrowers_error(void **state)
{
    (void)state;
    mock_server("", "")->hangs_up = true;
    CREATE("p", "slots=1", address.setting, "handshake_expect=hello", PATIENT);
    expect_timeout_for(open_pool("p"), "the handshake failed: the server closed the connection");
}

static void test_a_waiter_is_served_when_the_server_comes_back(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", address.setting, PATIENT);
    struct child first = holder("p", 1);
    struct child next = waiter("p", 1);
    kill_process(mock->pid);

    EXPECT_STEP(first, step_discard, 0);

    expect_timeout_for(open_pool("p"), "Connection refused");
    start_mock(&address, "", "")->echoes = true;
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_FRESH);
    EXPECT_STEP(next, step_echo, 0);
    EXPECT_LOG("pool p: making slots works again");
    assert_null(json_object_get(pool_json("p"), "failing"));
}

static void test_fail_fast_refuses_everyone_until_the_server_is_up(void **state)
{
    (void)state;
    address = reserve_address(AF_INET);
    CREATE("p", "slots=2", address.setting, "fail_fast=yes", PATIENT);
    for (int member = 0; member < 2; member++) {
        struct step_result refusal = child_do(child_start("p"), step_borrow, -1);
        assert_int_equal(refusal.rc, -EHOSTDOWN);
        ASSERT_CONTAINS(refusal.errmsg, "Connection refused");
    }
    start_mock(&address, "", "");
    EVENTUALLY(pool_number("p", "free") == 1);
    assert_whole("p", 2);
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
    CREATE("p", "slots=1", address.setting, PATIENT);
    child_step *endings[] = {step_discard, step_close, step_exit, step_die};
    for (int i = 0; i < (int)SB_LENGTH(endings); i++) {
        member_with_copies(1); /* whose copy must not keep it open */
        struct child user = holder("p", 1);
        EXPECT_STEP(user, step_say, "half a requ");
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
    CREATE("p", "slots=1", address.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    static const int shutdowns[] = {-1, SHUT_RDWR, SHUT_RD, SHUT_WR};
    for (size_t i = 0; i < SB_LENGTH(shutdowns); i++) {
        member_with_copies(1);
        struct slotbag_lease lease = borrowed(pool);
        assert_true(shutdowns[i] < 0 ? say(lease.fd, "unread") : !shutdown(lease.fd, shutdowns[i]));
        assert_true(sees(lease.fd, POLLIN));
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
    CREATE("p", "slots=3", address.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[3];
    ASSERT_OK(slotbag_borrow_many(pool, 3, DEADLINE_MS, leases));
    kill_process(mock->pid);
    start_mock(&address, "", "")->echoes = true;
    for (int i = 0; i < 3; i++) {
        assert_true(sees(leases[i].fd, POLLRDHUP));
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
    CREATE("p", "slots=1", "min_idle=1", address.setting, "protocol=redis", "keepalive=20ms",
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
    CREATE("p", "slots=1", address.setting, PATIENT);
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
    CREATE("p", "slots=4", address.setting, PATIENT);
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
    CREATE("p", "slots=1", address.setting, "abandon_after=20ms", PATIENT);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease revoked = borrowed(pool);
    EVENTUALLY(mock->accepted == 2);
    succeeded(SLOTBAG("set", "p", "--abandon-after", "1h"));

    struct slotbag_lease lease = borrowed(pool);
    assert_int_not_equal(lease.fd, revoked.fd);
    assert_false(say(revoked.fd, "too late"));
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
    CREATE("p", "slots=1", address.setting, PATIENT);
    struct slotbag_lease lease = borrowed(open_pool("p"));
    assert_true(say(lease.fd, "mine") && sees(lease.fd, POLLIN));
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
    CREATE("p", "slots=4", address.setting, "protocol=redis", "keepalive=10ms", "max_uses=12",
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
    CREATE("p", "slots=2", address.setting, PATIENT);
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
    CREATE("p", "slots=4", address.setting, "max_uses=2", PATIENT);
    EXPECT_STEP(child_start("p"), step_churn_threads, 0);
    assert_whole("p", 4);
}

static void test_a_known_connection_is_lent_with_no_daemon(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=1", address.setting, PATIENT);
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
    CREATE("p", "slots=2", address.setting, PATIENT);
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
    CREATE("p", "slots=1", "min_idle=1", "fail_fast=yes", address.setting, PATIENT);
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
    CREATE("p", "slots=2", address.setting, PATIENT);
    EXPECT_STEP(member_with_copies(2), step_borrow, 0);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    EVENTUALLY(mock->accepted == 2 && mock->live == 0);
}

static void test_a_borrower_out_of_descriptors_is_told_so_and_loses_no_slot(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", "min_idle=1", address.setting, PATIENT);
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
    CREATE("p", "slots=300", address.setting, PATIENT);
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
    CREATE("p", "slots=100", address.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    succeeded(SLOTBAG("set", "p", "--min-idle", "100"));
    EXPECT_LOG("pool p: the daemon is out of descriptors");
    assert_true(echoes(borrowed(pool).fd));
}

static void test_a_descriptor_that_its_holder_closed_is_not_taken_for_another(void **state)
{
    (void)state;
    echo_server();
    CREATE("p", "slots=2", address.setting, PATIENT);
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
        TEST(test_members_share_one_connection_to_redis),
        TEST(test_the_example_counts_every_visit_on_four_connections),
        TEST(test_workers_ride_out_restarts_of_the_server),
        TEST(test_workers_ride_out_restarts_of_the_daemon),
        TEST(test_killed_workers_cross_no_replies_and_never_exceed_the_limit),
        TEST(test_a_password_is_read_afresh_and_a_wrong_one_explained),
        TEST(test_a_password_that_the_server_repeats_is_withheld),
        TEST(test_a_password_file_that_will_not_do_is_the_borrowers_error),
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
