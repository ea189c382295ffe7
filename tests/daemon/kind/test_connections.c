/* Connections to a real Redis: sharing them, restarts of either side, and passwords. */
#include <fcntl.h>
#include <hiredis/hiredis.h>
#include <signal.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/servers.h"

#define SECRET "Zq7-hunter2 *\\r{x}"
#define WORKERS 8

static pid_t redis_server(const char *configuration)
{
    pool_server = reserve_address(AF_INET);
    return start_redis(&pool_server, configuration);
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
    CREATE("p", "slots=1", pool_server.setting, "protocol=redis", PATIENT);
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
    succeeded(RUN(built("examples/redis_workers"), strchr(pool_server.setting, '=') + 1));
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
    CREATE("p", "slots=3", pool_server.setting, "protocol=redis", PATIENT);
    start_load();
    for (int restart = 0; restart < 3; restart++) {
        kill_process(redis);
        redis = start_redis(&pool_server, "");
        await_progress();
    }
    end_load();
    assert_whole("p", 3);
}

static void test_workers_ride_out_restarts_of_the_daemon(void **state)
{
    (void)state;
    redis_server("");
    CREATE("p", "slots=3", pool_server.setting, "protocol=redis", PATIENT);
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
    CREATE("p", "slots=3", pool_server.setting, "protocol=redis", "max_uses=50", PATIENT);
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
    /* The log, the record, the slot journal and the segment. */
    assert_int_equal(RUN("grep", "-rq", "hunter2", getenv("SLOTBAG_DIR")).status, 1);
}

static void test_a_password_is_read_afresh_and_a_wrong_one_explained(void **state)
{
    (void)state;
    redis_server("requirepass '" SECRET "'\nuser app on >other-hunter2 +@all");
    CREATE("p", "slots=1", pool_server.setting, "protocol=redis", password_file("not-hunter2"),
           PATIENT);
    struct slotbag *pool = open_pool("p");
    expect_timeout_for(pool, "WRONGPASS");
    password_file("\xef\xbb\xbf" SECRET "\r\nsecond line\n");
    assert_string_equal(redis_says(pool, "ACL WHOAMI"), "default");

    CREATE("q", "slots=1", pool_server.setting, "protocol=redis", "username=app",
           password_file("other-hunter2\n"), PATIENT);
    assert_string_equal(redis_says(open_pool("q"), "ACL WHOAMI"), "app");
    CREATE("none", "slots=1", pool_server.setting, "protocol=redis", PATIENT);
    expect_timeout_for(open_pool("none"), "NOAUTH");
    assert_no_secret_anywhere();
}

static void test_a_password_that_the_server_repeats_is_withheld(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=1", pool_server.setting, password_file(SECRET),
           "handshake_send=login {password}\\n", "handshake_expect=welcome\\n", PATIENT);
    expect_timeout_for(open_pool("p"), "the handshake got the wrong reply");
    assert_string_equal(mock->heard, "login " SECRET "\n");
    assert_no_secret_anywhere();

    /* A greeting passes for the handshake's reply, and the real one is taken for the ping's. */
    mock_server("welcome\n", "what is " SECRET "?\n")->delay_ms = 20;
    CREATE("late", "slots=1", "min_idle=1", pool_server.setting, password_file(SECRET),
           "handshake_send={password}", "handshake_expect=welcome\\n", "ping_send=ping",
           "ping_expect=pong", PATIENT);
    EXPECT_LOG("pool late: the ");
    assert_no_secret_anywhere();
}

static void test_a_password_file_that_will_not_do_is_the_borrowers_error(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("empty", "slots=1", pool_server.setting, "protocol=redis", password_file("\n"));
    expect_timeout_for(open_pool("empty"), "on its first line");
    CREATE("missing", "slots=1", pool_server.setting, "protocol=redis",
           format("password_file=%s/none", sandbox_root()));
    expect_timeout_for(open_pool("missing"), "No such file");
    assert_int_equal(mock->accepted, 0);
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
    };
    return RUN_ONCE(tests);
}
