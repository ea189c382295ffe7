/* Asking for a pool that exists with other settings: an error if that is unsafe, else a warning. */
#include <string.h>

#include "tests/support/expect.h"
#include "tests/support/threads.h"

struct difference {
    const char *shared[3];
    const char *own; /* or NULL */
    const char *asked;
};

static int ask_otherwise(size_t number, const struct difference *difference)
{
    const char *name = format("p%zu", number);
    const char *settings[6] = {"slots=1"};
    size_t count = 1;
    for (size_t i = 0; i < SB_LENGTH(difference->shared) && difference->shared[i]; i++)
        settings[count++] = difference->shared[i];
    settings[count] = difference->own;
    ASSERT_OK(slotbag_create(name, settings));
    assert_null(slotbag_warning());
    settings[count] = difference->asked;
    return slotbag_create(name, settings);
}

static char *key_of(const char *pair)
{
    return format("%.*s", (int)strcspn(pair, "="), pair);
}

static void test_a_difference_that_affects_safety_is_an_error(void **state)
{
    (void)state;
    const char *connect = format("connect=unix:%s/never-dialled", sandbox_root());
    const char *password = format("password_file=%s/never-read", sandbox_root());
    const struct difference cases[] = {
        {{"size=1"}, NULL, "wipe=yes"},
        {{"size=1"}, "wipe=yes", "wipe=no"},
        {{"size=1"}, NULL, "queues=a"},
        {{"size=1"}, "queues=a", "queues=a,b"},
        {{"size=1", "queues=a"}, NULL, "redeliver=0"},
        {{NULL}, "env=A", "env=B"},
        {{NULL}, NULL, "reset=true"},
        {{NULL}, "validate=true", "validate=false"},
        {{"validate=true"}, NULL, "validate_on_return=yes"},
        {{NULL}, "create=echo a", "create=echo b"},
        {{"create=echo a"}, NULL, "destroy=true"},
        {{NULL}, "mode=660", "mode=600"},
        {{NULL}, NULL, "user=61234"},
        {{NULL}, NULL, "group=61234"},
        {{NULL}, "abandon_after=1h", "abandon_after=0"},
        {{NULL}, "abandon_after=1h", "abandon_after=2h"},
        {{NULL}, NULL, "max_uses=1"},
        {{connect}, NULL, "protocol=redis"},
        {{connect}, NULL, "handshake_expect=hello"},
        {{connect}, "close_timeout=1s", "close_timeout=0"},
        {{connect, "protocol=redis"}, NULL, password},
        {{connect, "protocol=redis", password}, "username=a", "username=b"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        EXPECT_ERROR(ask_otherwise(i, &cases[i]), -EEXIST, key_of(cases[i].asked));
        assert_null(slotbag_warning());
    }
}

static void test_any_other_difference_is_a_warning(void **state)
{
    (void)state;
    static const struct difference cases[] = {
        {{NULL}, NULL, "fair=strict"},
        {{NULL}, NULL, "max_idle=0"},
        {{NULL}, NULL, "mode=660"},
        {{NULL}, NULL, "abandon_after=1h"},
        {{NULL}, "abandon_after=2h", "abandon_after=1h"},
        {{NULL}, "max_uses=1", "max_uses=5"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        ASSERT_OK(ask_otherwise(i, &cases[i]));
        assert_non_null(slotbag_warning());
        ASSERT_CONTAINS(slotbag_warning(), key_of(cases[i].asked));
    }
}

static void test_what_is_unsaid_or_spelt_otherwise_is_no_difference(void **state)
{
    (void)state;
    const struct difference cases[] = {
        {{"size=1"}, "wipe=yes", NULL},
        {{"size=1"}, NULL, "wipe=off"},
        {{"size=1"}, "queues=a,b", "queues=b a"},
        {{NULL}, NULL, "mode=0600"},
        {{NULL}, NULL, format("user=%u", geteuid())},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        ASSERT_OK(ask_otherwise(i, &cases[i]));
        assert_null(slotbag_warning());
    }
}

static void test_a_warning_names_all_that_differ_however_many(void **state)
{
    (void)state;
    const char *name = format("%063d", 0);
    const char *const asked[] = {"slots=2",           "fair=strict",        "patience=5ms",
                                 "max_waiters=9",     "order=fifo",         "mode=666",
                                 "min_idle=1",        "max_idle=1",         "idle_timeout=1h",
                                 "max_idle_time=1h",  "max_lifetime=1h",    "leak_after=1h",
                                 "abandon_after=1h",  "fail_fast=yes",      "keepalive=1h",
                                 "validate_after=1h", "command_timeout=1h", NULL};
    CREATE(name, "slots=1");
    ASSERT_OK(slotbag_create(name, asked));
    for (size_t i = 0; asked[i]; i++)
        ASSERT_CONTAINS(slotbag_warning(), key_of(asked[i]));
}

static void *has_warning(void *unused)
{
    (void)unused;
    return (void *)slotbag_warning();
}

static void test_a_warning_is_the_threads_own_and_lasts_until_its_next_create(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    CREATE("p", "slots=2");
    struct slotbag *none = NULL;
    EXPECT_ERROR(slotbag_open("none", NULL, &none), -ENOENT, "none");
    assert_null(thread_result(thread_running(has_warning, NULL)));
    ASSERT_CONTAINS(slotbag_warning(), "slots=1, not 2");
    CREATE("p", "slots=1");
    assert_null(slotbag_warning());
}

static void test_the_command_line_refuses_and_warns_alike(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "reset=true secret");
    struct result refusals[] = {
        SLOTBAG("create", "p", "--slots", "1", "--reset", "true", "--env", "V"),
        SLOTBAG("run", "p", "--slots", "1", "--reset", "true", "--env", "V", "echo", "ran")};
    for (size_t i = 0; i < SB_LENGTH(refusals); i++) {
        assert_int_not_equal(refusals[i].status, 0);
        assert_string_equal(refusals[i].out, "");
        ASSERT_CONTAINS(refusals[i].err, "no env; another reset");
        assert_null(strstr(refusals[i].err, "secret"));
    }
    const char *both = "slots=1, not 2; fair=eventual, not strict";
    ASSERT_CONTAINS(succeeded(SLOTBAG("create", "p", "--slots", "2", "--fair", "strict")).err,
                    both);
    ASSERT_CONTAINS(succeeded(SLOTBAG("run", "p", "--slots", "2", "--fair", "strict", "true")).err,
                    both);
}

static void test_libpqs_variables_must_agree(void **state)
{
    (void)state;
    static const char *const names[] = {"PGUSER",    "PGSSLMODE",     "PGHOST",    "PGDATABASE",
                                        "PGOPTIONS", "PGSSLROOTCERT", "PGSERVICE", "PGREQUIREAUTH"};
    const char *const settings[] = {"slots=1", format("connect=host=%s", sandbox_root()), NULL};
    CREATE("bare", settings[0], settings[1]);
    EXPECT_REFUSED(SLOTBAG("create", "bare", "slots=1", "connect=host=/absent"), "slotbag destroy");
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        setenv(names[i], "hidden-1", true);
        EXPECT_ERROR(slotbag_create("bare", settings), -EEXIST, names[i]);
        ASSERT_OK(slotbag_create(names[i], settings));
        ASSERT_OK(slotbag_create(names[i], settings));
        setenv(names[i], "hidden-2", true);
        EXPECT_ERROR(slotbag_create(names[i], settings), -EEXIST, format("another %s", names[i]));
        assert_null(strstr(slotbag_errmsg(), "hidden"));
        unsetenv(names[i]);
        EXPECT_ERROR(slotbag_create(names[i], settings), -EEXIST, format("%s set", names[i]));
    }
    succeeded(RUN("env", "PGAPPNAME=a", "PGDATA=b", "PGUSER=", built("bin/slotbag"), "create",
                  "bare", settings[0], settings[1]));
}

static void test_a_caller_expects_verification_without_saying_so(void **state)
{
    (void)state;
    const struct difference cases[] = {
        {{"connect=rediss://127.0.0.1:1"}, "tls_verify=no", NULL},
        {{"connect=tls://127.0.0.1:1"}, "tls_check_host=no", NULL},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++)
        EXPECT_ERROR(ask_otherwise(i, &cases[i]), -EEXIST, format("%s, not yes", cases[i].own));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_difference_that_affects_safety_is_an_error),
        TEST(test_any_other_difference_is_a_warning),
        TEST(test_what_is_unsaid_or_spelt_otherwise_is_no_difference),
        TEST(test_a_warning_names_all_that_differ_however_many),
        TEST(test_a_warning_is_the_threads_own_and_lasts_until_its_next_create),
        TEST(test_the_command_line_refuses_and_warns_alike),
        TEST(test_libpqs_variables_must_agree),
        TEST(test_a_caller_expects_verification_without_saying_so),
    };
    return RUN_ONCE(tests);
}
