/* A create that brings another password than the pool's: the server is the judge of it. */
#include <signal.h>
#include <string.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/postgres.h"

#define TRY_CREATE(...) slotbag_create("p", (const char *const[]){__VA_ARGS__, NULL})
#define CHECKED "check_login=yes", PATIENT

static char *redis_with(const char *password)
{
    return format("connect=redis://:%s@127.0.0.1:%u", password, pool_server.port);
}

static pid_t redis_wanting(const char *password)
{
    pool_server = reserve_address(AF_INET);
    return start_redis(&pool_server, format("requirepass %s\n", password));
}

static char *ask(int fd, const char *command)
{
    char reply[256] = "";
    assert_true(send_text(fd, format("%s\r\n", command)));
    assert_true(recv(fd, reply, sizeof(reply) - 1, 0) > 0);
    return format("%s", reply);
}

static char *ask_pool(struct slotbag *pool, const char *command)
{
    struct slotbag_lease lease = borrowed(pool);
    char *reply = ask(lease.fd, command);
    ASSERT_OK(slotbag_return(pool, &lease));
    return reply;
}

static void test_a_wrong_or_missing_password_gets_the_servers_error(void **state)
{
    (void)state;
    redis_wanting("right-1");
    CREATE("p", "slots=1", redis_with("right-1"), "fail_fast=yes", PATIENT);
    struct slotbag *pool = open_pool("p");
    assert_string_equal(ask_pool(pool, "PING"), "+PONG\r\n");

    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("zzzz")), -EHOSTDOWN, "WRONGPASS");
    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("")), -EHOSTDOWN, "NOAUTH");
    EXPECT_REFUSED(SLOTBAG("run", "p", "--slots=1", format("--%s", redis_with("zzzz")), "true"),
                   "WRONGPASS");

    assert_null(json_object_get(pool_json("p"), "failing"));
    assert_string_equal(ask_pool(pool, "PING"), "+PONG\r\n");
}

static void test_a_password_that_has_just_worked_costs_no_dial(void **state)
{
    (void)state;
    pid_t server = redis_wanting("right-1");
    CREATE("p", "slots=1", redis_with("right-1"), CHECKED);
    assert_int_equal(pool_number("p", "free"), 1);
    stop_process(server);
    CREATE("p", "slots=1", redis_with("right-1"), CHECKED);
    continue_process(server);

    succeeded(SLOTBAG("set", "p", "--password", "zzzz"));
    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("zzzz"), CHECKED), -EHOSTDOWN, "WRONGPASS");
}

static void test_a_new_password_is_kept_for_later_dials(void **state)
{
    (void)state;
    redis_wanting("right-1");
    CREATE("p", "slots=1", redis_with("right-1"), CHECKED);
    struct slotbag *pool = open_pool("p");
    assert_string_equal(ask_pool(pool, "CONFIG SET requirepass other-2"), "+OK\r\n");

    CREATE("p", "slots=1", redis_with("other-2"));
    restart_daemon();
    succeeded(SLOTBAG("refresh", "p"));
    assert_string_equal(ask_pool(pool, "PING"), "+PONG\r\n");
    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("right-1")), -EHOSTDOWN, "WRONGPASS");

    assert_string_equal(ask_pool(pool, "CONFIG SET requirepass \"\""), "+OK\r\n");
    CREATE("p", "slots=1", redis_with(""));
    succeeded(SLOTBAG("refresh", "p"));
    assert_string_equal(ask_pool(pool, "PING"), "+PONG\r\n");
}

static void test_a_first_client_with_a_wrong_password_spoils_nothing(void **state)
{
    (void)state;
    redis_wanting("right-1");
    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("zzzz"), "fail_fast=yes", CHECKED), -EHOSTDOWN,
                 "WRONGPASS");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    EXPECT_ERROR(slotbag_borrow(pool, 60000, &lease), -EHOSTDOWN, "WRONGPASS");

    CREATE("p", "slots=1", redis_with("right-1"));
    assert_string_equal(ask_pool(pool, "PING"), "+PONG\r\n");
    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("zzzz"), CHECKED), -EHOSTDOWN, "WRONGPASS");
}

static struct program start_create(const char *password)
{
    return START(built("bin/slotbag"), "create", "p", "slots=1", pool_server.setting,
                 "handshake_send={password}", "handshake_expect=ok",
                 format("password=%s", password));
}

static struct mock *pool_on_mock(void)
{
    struct mock *mock = mock_server("", "ok");
    succeeded(program_finish(start_create("first")));
    succeeded(SLOTBAG("set", "p", PATIENT));
    return mock;
}

static void test_a_trial_waits_for_a_slot_and_for_the_servers_close(void **state)
{
    (void)state;
    struct mock *mock = pool_on_mock();
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    succeeded(SLOTBAG("set", "p", "connect_timeout=50ms"));
    EXPECT_REFUSED(program_finish(start_create("second")), "no slot came free");
    succeeded(SLOTBAG("set", "p", PATIENT));

    mock->lingers = true;
    struct program clients[] = {start_create("second"), start_create("second")};
    ASSERT_OK(slotbag_return(pool, &lease));
    EVENTUALLY(mock->lingering == 1);
    mock->lingers = false;
    for (size_t i = 0; i < SB_LENGTH(clients); i++)
        succeeded(program_finish(clients[i]));
    assert_string_equal(mock->heard, "second");
    assert_int_equal(mock->accepted, 2);
    assert_int_equal(mock->most_live, 1);
}

static struct program client_in_trial(struct mock *mock, const char *password)
{
    int heard = mock->requests;
    *mock->reply = '\0';
    struct program client = start_create(password);
    EVENTUALLY(mock->requests > heard);
    strcpy(mock->reply, "ok");
    return client;
}

static void test_a_trial_outlives_its_daemon_its_pool_and_its_client(void **state)
{
    (void)state;
    struct mock *mock = pool_on_mock();
    struct program client = client_in_trial(mock, "second");
    restart_daemon();
    succeeded(program_finish(client));

    succeeded(SLOTBAG("set", "p", "connect_timeout=500ms"));
    client = client_in_trial(mock, "third");
    succeeded(SLOTBAG("destroy", "p", "--force"));
    assert_true(program_finish(client).status <= 1);

    succeeded(program_finish(start_create("first")));
    succeeded(SLOTBAG("set", "p", "connect_timeout=500ms"));
    kill_process(client_in_trial(mock, "fourth").pid);
    borrowed(open_pool("p"));
}

static void test_a_password_file_is_not_replaced_by_a_client(void **state)
{
    (void)state;
    redis_wanting("right-1");
    CREATE("p", "slots=1", redis_with(""), password_file("right-1\n"), CHECKED);
    CREATE("p", "slots=1", redis_with(""));
    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("zzzz")), -EEXIST, "password_file");
}

static void test_postgres_judges_a_password_within_the_roles_limit(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){.connection_limit = 1});
    char *address =
        format("connect=host=127.0.0.1 port=%u user=app dbname=shop", server->address.port);
    EXPECT_ERROR(TRY_CREATE("slots=1", address, CHECKED), -EHOSTDOWN, "no password supplied");
    setenv("PGPASSWORD", POSTGRES_PASSWORD, true);
    CREATE("p", "slots=1", address);
    setenv("PGPASSWORD", "zzzz", true);
    EXPECT_ERROR(TRY_CREATE("slots=1", address), -EHOSTDOWN, "password authentication failed");
    unsetenv("PGPASSWORD");
    EXPECT_ERROR(TRY_CREATE("slots=1", address), -EHOSTDOWN, "no password supplied");

    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    ASSERT_OK(slotbag_return(pool, &lease));
    ask_postgres(server, "alter role app password 'other-2'");
    CREATE("p", "slots=1", format("%s password=other-2", address));
    succeeded(SLOTBAG("refresh", "p"));
    borrowed(pool);
    assert_null(strstr(read_file(server->log), "too many connections"));

    /* A pool that is larger than the role's limit still lends what it has. */
    succeeded(SLOTBAG("set", "p", "slots=2", "min_idle=1"));
    EVENTUALLY(json_object_get(pool_json("p"), "failing"));
    CREATE("p", "slots=2", address, "password=other-2", CHECKED);
    EXPECT_ERROR(TRY_CREATE("slots=2", address, "password=zzzz", CHECKED), -EHOSTDOWN,
                 "password authentication failed");
    EXPECT_ERROR(slotbag_create("empty", (const char *const[]){"slots=1", address,
                                                               "password=other-2", CHECKED, NULL}),
                 -EHOSTDOWN, "too many connections");
}

/* The three pools share one wait for their passwords to be doubted. */
static void test_a_password_is_soon_tried_again_unless_every_slot_is_held(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "ok");
    const char *const settings[] = {"slots=1",
                                    format("%s", pool_server.setting),
                                    "handshake_send={password}",
                                    "handshake_expect=ok",
                                    "password=first",
                                    CHECKED,
                                    NULL};
    ASSERT_OK(slotbag_create("idle", settings));
    ASSERT_OK(slotbag_create("held", settings));
    borrowed(open_pool("held"));

    redis_wanting("right-1");
    CREATE("p", "slots=1", redis_with("right-1"), CHECKED);
    assert_string_equal(ask_pool(open_pool("p"), "CONFIG SET requirepass other-2"), "+OK\r\n");
    EVENTUALLY(TRY_CREATE("slots=1", redis_with("right-1"), CHECKED) < 0);
    EXPECT_ERROR(TRY_CREATE("slots=1", redis_with("right-1"), CHECKED), -EHOSTDOWN, "WRONGPASS");
    CREATE("p", "slots=1", redis_with("other-2"), CHECKED);

    ASSERT_OK(slotbag_create("held", settings));
    assert_int_equal(mock->accepted, 2);
    for (int i = 0; i < 8; i++)
        ASSERT_OK(slotbag_create("idle", settings));
    assert_int_equal(mock->accepted, 3);
    assert_int_equal(mock->most_live, 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_wrong_or_missing_password_gets_the_servers_error),
        TEST(test_a_password_that_has_just_worked_costs_no_dial),
        TEST(test_a_new_password_is_kept_for_later_dials),
        TEST(test_a_first_client_with_a_wrong_password_spoils_nothing),
        TEST(test_a_trial_waits_for_a_slot_and_for_the_servers_close),
        TEST(test_a_trial_outlives_its_daemon_its_pool_and_its_client),
        TEST(test_a_password_file_is_not_replaced_by_a_client),
        TEST(test_postgres_judges_a_password_within_the_roles_limit),
        TEST(test_a_password_is_soon_tried_again_unless_every_slot_is_held),
    };
    return RUN_ONCE(tests);
}
