/* `slotbag refresh`: idle slots are replaced now, and held ones as they come back. */
#include <stdlib.h>
#include <string.h>

#include "tests/support/certificates.h"
#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/postgres.h"
#include "tests/support/token_commands.h"

static void test_connections_are_replaced_within_the_limit(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    CREATE("p", "slots=2", pool_server.setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease held = borrowed(pool);
    struct slotbag_lease idle = borrowed(pool);
    ASSERT_OK(slotbag_return(pool, &idle));

    succeeded(SLOTBAG("refresh", "p"));
    EVENTUALLY(mock->accepted == 3);
    assert_true(echoes(held.fd));
    ASSERT_OK(slotbag_return(pool, &held));
    EVENTUALLY(mock->accepted == 4);

    for (int i = 0; i < 2; i++)
        assert_true(borrowed(pool).flags & SLOTBAG_FRESH);
    assert_int_equal(mock->accepted, 4);
    assert_int_equal(mock->most_live, 2);
    ASSERT_CONTAINS(succeeded(SLOTBAG("metrics")).out, "reason=\"refreshed\"} 2\n");
}

static void test_a_token_that_is_being_made_is_never_lent(void **state)
{
    (void)state;
    create_flag("create.shut");
    CREATE("p", "slots=1", "min_idle=1", MAKE, DESTROY);
    EVENTUALLY(runs_of("create") == 1);
    succeeded(SLOTBAG("refresh", "p"));
    remove_flag("create.shut");
    use_once(open_pool("p"));
    assert_int_equal(runs_of("create"), 2);
    assert_int_equal(runs_of("destroy"), 1);
}

static void test_the_next_daemon_finishes_a_refresh_and_does_no_more(void **state)
{
    (void)state;
    CREATE("p", "slots=1", MAKE, RESET, DESTROY);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    char *old = format("%s", lease.value);
    succeeded(SLOTBAG("refresh", "p"));
    restart_daemon();
    assert_true(exists(old));
    ASSERT_OK(slotbag_return(pool, &lease));

    lease = borrowed(pool);
    char *new = format("%s", lease.value);
    assert_false(exists(old));
    assert_int_equal(runs_of("reset"), 0);
    restart_daemon();
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_string_equal(use_once(pool), new);
}

#define RECIPE(name)                                                                               \
    "create=echo " name "$SLOTBAG_INDEX",                                                          \
        "destroy=echo " name " $SLOTBAG_VALUE $WHO >> \"$WORK/gone\""

static void test_each_token_is_destroyed_by_the_command_that_went_with_its_create(void **state)
{
    (void)state;
    const char *gone = format("%s/gone", getenv("WORK"));
    setenv("WHO", "first", true);
    CREATE("p", "slots=3", RECIPE("a"));
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease a = borrowed(pool);
    setenv("WHO", "second", true);
    succeeded(SLOTBAG("set", "p", RECIPE("b")));
    struct slotbag_lease b = borrowed(pool);
    unsetenv("WHO");
    succeeded(SLOTBAG("set", "p", RECIPE("c")));
    restart_daemon();
    assert_string_equal(use_once(pool), "c2");

    ASSERT_OK(slotbag_return(pool, &b));
    AWAIT_TEXT(gone, "\n");
    ASSERT_OK(slotbag_return(pool, &a));
    assert_lends("c0,c1,c2");
    assert_string_equal(read_file(gone), "b b1 second\na a0 first\n");
}

static void test_a_token_that_the_old_create_is_making_gets_the_old_destroy(void **state)
{
    (void)state;
    create_flag("create.shut");
    CREATE("p", "slots=1", "min_idle=1", MAKE, DESTROY);
    EVENTUALLY(runs_of("create") == 1);
    succeeded(SLOTBAG("set", "p", "create=echo b", "--unset", "destroy"));
    succeeded(SLOTBAG("set", "p", "create=echo c"));
    remove_flag("create.shut");
    assert_string_equal(use_once(open_pool("p")), "c");
    assert_int_equal(runs_of("destroy"), 1);
    assert_int_equal(tokens_in_existence(), 0);
}

static void test_a_pool_that_makes_nothing_is_refused(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    EXPECT_REFUSED(SLOTBAG("refresh", "p"), "has nothing to refresh");
    EXPECT_REFUSED(SLOTBAG("refresh", "q"), "there is no pool 'q'");
}

static bool lends_a_new_connection(struct slotbag *pool)
{
    struct slotbag_lease lease = borrowed(pool);
    bool is_new = lease.flags & SLOTBAG_FRESH;
    ASSERT_OK(slotbag_return(pool, &lease));
    return is_new;
}

static void test_connections_do_not_outlast_the_terms_of_their_login(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){.connection_limit = 1});
    CREATE("p", "slots=1", server->setting, PATIENT);
    struct slotbag *pool = open_pool("p");
    assert_true(lends_a_new_connection(pool));
    succeeded(SLOTBAG("set", "p", server->setting, "description=the same login"));
    assert_false(lends_a_new_connection(pool));

    succeeded(RUN("env", "PGSSLMODE=allow", built("bin/slotbag"), "set", "p", server->setting));
    assert_true(lends_a_new_connection(pool));

    struct slotbag_lease held = borrowed(pool);
    succeeded(SLOTBAG("set", "p", format("tls_ca_file=%s", make_certificate("ca", NULL).file)));
    ASSERT_OK(slotbag_return(pool, &held));
    assert_true(lends_a_new_connection(pool));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_connections_are_replaced_within_the_limit),
        TOKEN_TEST(test_a_token_that_is_being_made_is_never_lent),
        TOKEN_TEST(test_the_next_daemon_finishes_a_refresh_and_does_no_more),
        TOKEN_TEST(test_each_token_is_destroyed_by_the_command_that_went_with_its_create),
        TOKEN_TEST(test_a_token_that_the_old_create_is_making_gets_the_old_destroy),
        TEST(test_a_pool_that_makes_nothing_is_refused),
        TEST(test_connections_do_not_outlast_the_terms_of_their_login),
    };
    return RUN_ONCE(tests);
}
