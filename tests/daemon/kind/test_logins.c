/* Logging in: to real servers, and with a password file that is slow or never answers. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/fanotify.h>
#include <sys/stat.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/servers.h"

#define PATIENT "connect_timeout=1m"

static char *ask(int fd, const char *request, const char *terminator)
{
    assert_int_equal(send(fd, request, strlen(request), MSG_NOSIGNAL), strlen(request));
    char reply[8192] = "";
    for (size_t length = 0; !strstr(reply, terminator); length = strlen(reply))
        assert_true(TEMP_FAILURE_RETRY(recv(fd, reply + length, sizeof(reply) - 1 - length, 0)) >
                    0);
    return format("%s", reply);
}

static struct slotbag *memcached_pool(const struct server_address *address, const char *password)
{
    CREATE("p", "slots=1", address->setting, "protocol=memcached", "username=app",
           password_file(password), PATIENT);
    return open_pool("p");
}

static void test_a_memcached_that_wants_no_password_stores_and_loses_nothing(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    start_memcached(&address, NULL);
    SB_AUTO_CLOSE int other = connect_to(&address);
    ask(other, "set auth 0 0 4\r\nmine\r\n", "STORED\r\n");

    borrowed(memcached_pool(&address, "hunter2\n"));

    ASSERT_CONTAINS(ask(other, "get auth\r\n", "END\r\n"), "\r\nmine\r\n");
    ASSERT_CONTAINS(ask(other, "stats\r\n", "END\r\n"), "STAT curr_items 1\r\n");
}

static void test_a_memcached_that_wants_a_password_takes_only_the_right_one(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    const char *accounts = sandbox_path("accounts");
    write_file(accounts, "app:hunter2\n");
    start_memcached(&address, accounts);
    struct slotbag *pool = memcached_pool(&address, "xyzzy\n");
    expect_timeout_for(pool, "CLIENT_ERROR unauthenticated");
    password_file("hunter2\n");
    ASSERT_CONTAINS(ask(borrowed(pool).fd, "stats\r\n", "END\r\n"), "STAT curr_items 0\r\n");
}

static void test_a_redis_that_refuses_a_ping_is_lent(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    start_redis(&address, "user reader on >hunter2 ~* +get");
    CREATE("p", "slots=1", PATIENT,
           format("connect=redis://reader:hunter2@127.0.0.1:%u", address.port));
    assert_string_equal(ask(borrowed(open_pool("p")).fd, "GET none\r\n", "\n"), "$-1\r\n");

    static const char *const replies[] = {"-MISCONF Redis cannot save\r\n", "-LOADING wait\r\n"};
    for (size_t i = 0; i < SB_LENGTH(replies); i++) {
        address = reserve_address(AF_INET);
        struct mock *mock = start_mock(&address, "", replies[i]);
        mock->dribbles = true;
        CREATE(format("p%zu", i), "slots=1", address.setting, "protocol=redis", PATIENT);
        borrowed(open_pool(format("p%zu", i)));
        assert_int_equal(mock->requests, 1);
    }
}

static void test_redis_refusals_are_shown_whatever_the_password(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    start_redis(&address, "requirepass hunter2");
    CREATE("p", "slots=1", address.setting, "protocol=redis", "password=my-password", PATIENT);
    expect_timeout_for(open_pool("p"), "-WRONGPASS invalid username-password pair");
    CREATE("q", "slots=1", format("connect=redis://:hunter2@127.0.0.1:%u/99", address.port));
    expect_timeout_for(open_pool("q"), "-ERR DB index is out of range");
}

static void test_a_refusal_that_resembles_the_password_keeps_its_code(void **state)
{
    (void)state;
    static const char *const replies[][2] = {
        {"-WRONGPASS bad password: my-password\r\n", "reply: -WRONGPASS (the rest is withheld"},
        {"-DENIED protected mode, and no password is set\r\n", "reply: -DENIED (the rest"},
        {"-NOAUTH a password is needed\r\n", "reply: -NOAUTH (the rest"},
        {"-my-password is no command\r\n", "reply: (withheld"}};
    for (size_t i = 0; i < SB_LENGTH(replies); i++) {
        struct server_address address = reserve_address(AF_INET);
        start_mock(&address, "", replies[i][0]);
        CREATE(format("p%zu", i), "slots=1", address.setting, "protocol=redis",
               "password=my-password", PATIENT);
        expect_timeout_for(open_pool(format("p%zu", i)), replies[i][1]);
        assert_null(strstr(slotbag_errmsg(), "password"));
    }

    struct server_address address = reserve_address(AF_INET);
    write_file(sandbox_path("accounts"), "app:hunter2\n");
    start_memcached(&address, sandbox_path("accounts"));
    expect_timeout_for(memcached_pool(&address, "authentic\n"), "CLIENT_ERROR ");
}

static void test_a_password_given_as_a_setting_is_sent_and_not_quoted(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    struct mock *mock = start_mock(&address, "", "");
    mock->echoes = true;
    CREATE("p", "slots=1", address.setting, "password=hunter2", "handshake_send={password}",
           "handshake_expect=ok", PATIENT);
    expect_timeout_for(open_pool("p"), "the handshake got the wrong reply: (withheld");
    assert_string_equal(mock->heard, "hunter2");
}

static char *password_path(void)
{
    return sandbox_path("password");
}

static struct mock *pool_with_password(const char *name, const char *path, const char *timeout)
{
    struct server_address address = reserve_address(AF_INET);
    struct mock *mock = start_mock(&address, "", "ok");
    CREATE(name, "slots=1", "min_idle=1", address.setting, format("password_file=%s", path),
           "handshake_send={password}", "handshake_expect=ok", "ping_send=ping", "ping_expect=ok",
           "keepalive=20ms", timeout);
    return mock;
}

static void test_a_fifo_is_waited_for_until_the_dials_deadline(void **state)
{
    (void)state;
    assert_int_equal(mkfifo(password_path(), 0600), 0);
    pool_with_password("p", password_path(), "connect_timeout=50ms");
    struct slotbag *pool = open_pool("p");
    expect_timeout_for(pool, "password: timed out");
    succeeded(SLOTBAG("set", "p", "--connect-timeout", "1m"));
    START("sh", "-c", "trap '' PIPE; while :; do echo word > \"$0\"; sleep 0.1; done",
          password_path());
    borrowed(pool);
}

/* From now on an open of the password file hangs, as on a file system that does not answer. */
static int hang_opens(void)
{
    require_root();
    SB_AUTO_CLOSE int group = fanotify_init(FAN_CLASS_CONTENT | FAN_CLOEXEC, O_RDONLY);
    if (group < 0 ||
        fanotify_mark(group, FAN_MARK_ADD, FAN_OPEN_PERM, AT_FDCWD, password_path()) < 0)
        lacking("fanotify's permission events");
    return sb_take_fd(&group);
}

static void await_hung_open(int group)
{
    assert_int_equal(poll(&(struct pollfd){.fd = group, .events = POLLIN}, 1, DEADLINE_MS), 1);
}

/* The leak check at exit waits to stop every thread, and cannot stop one that hangs. */
static void skip_leak_check(void)
{
    setenv("LSAN_OPTIONS", "detect_leaks=0", 1);
}

static void test_a_hung_password_file_holds_up_no_other_pool_nor_exit_nor_start(void **state)
{
    (void)state;
    password_file("word\n");
    pid_t old = launch_daemon(skip_leak_check);
    SB_AUTO_CLOSE int group = hang_opens();
    pool_with_password("p", password_path(), "connect_timeout=50ms");
    await_hung_open(group);
    expect_timeout_for(open_pool("p"), "still hang");

    const char *sound = sandbox_path("sound");
    write_file(sound, "word\n");
    pool_with_password("other", sound, PATIENT);
    borrowed(open_pool("other"));

    kill(old, SIGTERM);
    EVENTUALLY(has_exited(old));
    assert_int_not_equal(daemon_pid(), old);
}

static void test_a_wrong_reply_is_withheld_while_the_password_file_hangs(void **state)
{
    (void)state;
    password_file("word\n");
    struct mock *mock = pool_with_password("p", password_path(), PATIENT);
    EVENTUALLY(mock->requests > 1);
    SB_AUTO_CLOSE int group = hang_opens();
    succeeded(SLOTBAG("set", "p", "--connect-timeout", "1s"));
    mock->echoes = true;
    await_hung_open(group);
    EXPECT_LOG("the ping got the wrong reply: (withheld");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_memcached_that_wants_no_password_stores_and_loses_nothing),
        TEST(test_a_memcached_that_wants_a_password_takes_only_the_right_one),
        TEST(test_a_redis_that_refuses_a_ping_is_lent),
        TEST(test_redis_refusals_are_shown_whatever_the_password),
        TEST(test_a_refusal_that_resembles_the_password_keeps_its_code),
        TEST(test_a_password_given_as_a_setting_is_sent_and_not_quoted),
        TEST(test_a_fifo_is_waited_for_until_the_dials_deadline),
        TEST(test_a_hung_password_file_holds_up_no_other_pool_nor_exit_nor_start),
        TEST(test_a_wrong_reply_is_withheld_while_the_password_file_hangs),
    };
    return RUN_ONCE(tests);
}
