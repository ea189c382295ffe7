/* Settings from a live pool to a file and back: `show`, `set --unset`, `--check` and `reload`. */

#include "tests/support/expect.h"
#include "tests/support/users.h"

static const char *config_with(const char *text)
{
    write_file(sandbox_path("conf"), text);
    return sandbox_path("conf");
}

static char *shown(const char *pool)
{
    return succeeded(SLOTBAG("show", pool)).out;
}

static struct result check(const char *text)
{
    return RUN(built("bin/slotbagd"), "--check", "--config", config_with(text));
}

static void start_with(const char *text)
{
    succeeded(RUN(built("bin/slotbagd"), "--detach", "--config", config_with(text)));
}

static struct result reload(const char *text)
{
    config_with(text);
    return SLOTBAG("reload");
}

static void test_a_section_is_plain_where_it_can_be(void **state)
{
    (void)state;
    CREATE("p", "values=0-3", "description=GPU #1", "validate=test -e \"$X\" # why", "reset=a\nb");
    assert_string_equal(shown("p"), "[p]\n"
                                    "values = 0-3\n"
                                    "description = \"GPU #1\"\n"
                                    "validate = test -e \"$X\" # why\n"
                                    "reset.escaped = a\\nb\n");
}

/* A create fails, or warns, if a setting differs from the pool's. */
static void test_odd_settings_read_back_the_same(void **state)
{
    (void)state;
    static const char *const texts[] = {
        "a #b",       "a ;b",   "a; b",     "a#",       "#",       "\"a\"", "'a'",
        "\"a\" #'b'", "a\\",    "a \\",     "“a”",      "a=b",     "[a]",   "a\tb",
        "\xff",       "a\r\nb", "\033[2Jx", "a\u00a0b", "\\x41 ;", "é ü",   "\"a\nb\""};
    static const char *const lists[] = {"\"0 1\",",    "\"a #b\",c", "\"a;\",b", "[::1]:80,b",
                                        "it's,b",      "\"1-3\",",   "a,b \\",   "\"a\"\"b\",",
                                        "db=a;user=b", "007-010"};
    start_with("");
    const char *settings[SB_LENGTH(texts)][5];
    for (size_t i = 0; i < SB_LENGTH(texts); i++) {
        const char *these[] = {format("p%zu", i), format("values=%s", lists[i % SB_LENGTH(lists)]),
                               format("description=%s", texts[i]), format("reset=%s", texts[i]),
                               NULL};
        memcpy(settings[i], these, sizeof(these));
        ASSERT_OK(slotbag_create(these[0], these + 1));
    }
    char *before = shown(NULL);
    assert_null(strpbrk(before, "\033\r\t\xff"));
    succeeded(reload(before));
    assert_string_equal(shown(NULL), before);
    for (size_t i = 0; i < SB_LENGTH(texts); i++) {
        const char **each = settings[i];
        assert_string_equal(succeeded(SLOTBAG("create", each[0], each[1], each[2], each[3])).err,
                            "");
    }
    succeeded(reload("[p]\nslots = 1\nRESET.ESCAPED = \"a\\tb #\"\n"));
    ASSERT_CONTAINS(shown("p"), "reset.escaped = a\\x09b #\n");
    EXPECT_REFUSED(check("[p]\nslots = 1\nreset.escaped = a\\q\n"),
                   "conf:3: reset.escaped: a back");
}

static void test_secrets_are_withheld(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "connect=redis://me:hunter2@127.0.0.1:1/0");
    assert_null(strstr(shown("p"), "hunter2"));
    ASSERT_CONTAINS(shown("p"), "# password is set");
}

static void test_a_setting_can_be_unset(void **state)
{
    (void)state;
    CREATE("p", "values=a", "validate=false", "reset=false", "env=X", "fair=strict");
    succeeded(SLOTBAG("set", "p", "--unset", "validate,reset", "--unset=FAIR", "--env", "Y"));
    assert_string_equal(shown("p"), "[p]\nvalues = a\nenv = Y\n");
    assert_string_equal(borrowed(open_pool("p")).value, "a");

    EXPECT_REFUSED(SLOTBAG("set", "p", "--unset", "colour"), "unknown setting 'colour'");
    EXPECT_REFUSED(SLOTBAG("set", "p", "--unset", "env", "--env", "Z"), "both set and unset");
    EXPECT_REFUSED(SLOTBAG("set", "p", "--unset", "values"), "say how many the pool has");
    EXPECT_REFUSED(SLOTBAG("create", "q", "slots=1", "--unset", "env"), "only to changing");
    assert_string_equal(shown("p"), "[p]\nvalues = a\nenv = Y\n");
}

static void test_check_refuses_what_a_reload_does(void **state)
{
    (void)state;
    ASSERT_CONTAINS(succeeded(check("[p]\nslots = 1\n")).out, "no daemon is running");
    start_with("[p]\nslots = 1\nsize = 1K\nqueues = a\n");
    static const char *const cases[][2] = {
        {"[q]\nslots = 1\n[p]\nslots = 1\n", "conf:3: [p] pool 'p' exists as buffers"},
        {"[p]\nslots = 1\nsize = 1K\nqueues = b\n", "conf:4: [p] queues: cannot change"},
        {"[q]\nslots = 1\nsize = 1K\nqueues = a.dead\n", "dead letters"},
        {"[q]\nslots = 1000\nsize = 10G\n", "conf:1: [q]"},
        {"[q]\nslots = none\n", "conf:2: slots"},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        EXPECT_REFUSED(check(cases[i][0]), cases[i][1]);
        expect_failure(SLOTBAG("reload"), 1, cases[i][1]);
    }
    assert_string_equal(succeeded(check("[q]\nslots = 1\n")).out,
                        "[q] A reload would make this pool.\nThe file is good: 1 pool.\n");
    EXPECT_REFUSED(SLOTBAG("show", "q"), "no pool 'q'");
}

static void test_reload_returns_when_the_pools_are_as_the_file_says(void **state)
{
    (void)state;
    EXPECT_REFUSED(SLOTBAG("reload"), "slotbag: ");
    start_with("[p]\nvalues = a,b\n");
    succeeded(SLOTBAG("drain", "p", "a"));
    succeeded(reload("[p]\nvalues = a,b,c\n[large]\nslots = 16\nsize = 8M\n"));
    assert_int_equal(pool_number("large", "free"), 16);
    assert_string_equal(lendable_values(), "b,c");

    holder("p", 1);
    succeeded(SLOTBAG("destroy", "p", "--force"));
    EXPECT_REFUSED(check("[p]\nvalues = a\n"), "conf:1: [p]");
    EXPECT_REFUSED(SLOTBAG("reload"), "reload the configuration when it has gone");
}

static void test_a_reload_says_what_it_changed_and_what_it_left(void **state)
{
    (void)state;
    start_with("[gpus]\nvalues = 0-3\nmax_per_user = 2\n");
    CREATE("by-hand", "slots=1");
    assert_string_equal(succeeded(reload("[gpus]\nvalues = 0-3\nfair = users\n")).err, "");
    EXPECT_LOG("pool gpus: changed fair from ");
    ASSERT_CONTAINS(succeeded(reload("[gpu]\nvalues = 0-3\n")).err, "no longer in the file: gpus");
    EXPECT_LOG("no longer in the file: gpus");
}

static void test_what_other_users_are_told(void **state)
{
    (void)state;
    static const struct user member = {61003, 61003, 61100};
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--values=a", "--group=61100", "--reset=: hunter2");
    ADMINISTER("create", "private", "--values=a", "--group=61100", "--mode=640");

    const char *advice = "for the group 61100; join that group";
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "run", "p", "true"), advice);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "run", "p", "--system", "--values=a", "true"), advice);
    assert_null(strstr(SLOTBAG_AS(&alice, "run", "private", "true").err, "group"));
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "show", "p"), advice);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "status", "p"), advice);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "show", "private"), "no pool 'private'");
    assert_string_equal(succeeded(SLOTBAG_AS(&alice, "show", "--system")).out, "");

    assert_string_equal(succeeded(SLOTBAG_AS(&member, "show", "p")).out,
                        "[p]\nvalues = a\ngroup = 61100\n# reset is set, and is not shown\n");
    EXPECT_REFUSED(SLOTBAG_AS(&member, "drain", "p", "a"), "only the owner");
    EXPECT_REFUSED(SLOTBAG_AS(&member, "reload", "--system"), "only the owner");
    EXPECT_REFUSED(SLOTBAG_AS(&member, "reload"), "use sudo");
}

static void test_a_check_says_what_a_reload_would_change(void **state)
{
    (void)state;
    const char *same = "[same]\nslots=1\n";
    start_with(format("%s[p]\nslots=3\n", same));
    succeeded(SLOTBAG("set", "p", "--slots", "6"));
    EXPECT_LOG("pool p: changed slots from 3 to 6");
    assert_string_equal(succeeded(check(format("%s[p]\nslots=3\n[q]\nslots=1\n", same))).out,
                        "[p] A reload would change slots from 6 to 3.\n"
                        "[q] A reload would make this pool.\n"
                        "The file is good: 3 pools.\n");
    CREATE("v", "values=a,b");
    ASSERT_CONTAINS(check("[v]\nvalues=a,b,c\n").out, "would change values from a,b to a,b,c.");
    ASSERT_CONTAINS(check("[db]\nslots=1\nconnect=redis://127.0.0.1:1\npassword=${SECRET}\n").err,
                    "cannot use variables");
}

static void test_doctor_tells_of_a_refused_file_until_it_is_mended(void **state)
{
    (void)state;
    start_with("[p]\nslots=1\n");
    EXPECT_REFUSED(reload("[p]\nslots=1\nsize=1K\n"), "destroy it first");
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "refused its configuration file");
    succeeded(reload("[p]\nslots=2\n"));
    assert_null(strstr(SLOTBAG("doctor").out, "refused"));
}

static void test_a_configured_daemon_replaces_one_that_a_waiter_started(void **state)
{
    (void)state;
    start_with("[p]\nslots=1\n");
    struct child first = holder("p", 1);
    struct child next = waiter("p", 1);
    for (int slots = 1; slots <= 2; slots++) {
        succeeded(SLOTBAG("shutdown"));
        EVENTUALLY(strstr(SLOTBAG("reload").err, "without --config"));
        start_with(format("[p]\nslots=%d\n", slots));
        succeeded(SLOTBAG("reload"));
    }
    EXPECT_DONE(next);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_REFUSED(RUN(built("bin/slotbagd"), "--detach", "--metrics", "0"), "already running");
}

static void test_the_log_says_who_changed_a_pool(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    const char *const commands[][3] = {{"pause", "pause"},
                                       {"resume", "resume"},
                                       {"change", "set", "slots=2"},
                                       {"destroy", "destroy"}};
    for (size_t i = 0; i < SB_LENGTH(commands); i++) {
        struct program command = START(built("bin/slotbag"), commands[i][1], "p", commands[i][2]);
        succeeded(program_finish(command));
        EXPECT_LOG("(pid %d) asked to %s it", command.pid, commands[i][0]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_check_says_what_a_reload_would_change),
        TEST(test_doctor_tells_of_a_refused_file_until_it_is_mended),
        TEST(test_a_configured_daemon_replaces_one_that_a_waiter_started),
        TEST(test_the_log_says_who_changed_a_pool),
        TEST(test_a_section_is_plain_where_it_can_be),
        TEST(test_odd_settings_read_back_the_same),
        TEST(test_secrets_are_withheld),
        TEST(test_a_setting_can_be_unset),
        TEST(test_check_refuses_what_a_reload_does),
        TEST(test_reload_returns_when_the_pools_are_as_the_file_says),
        TEST(test_a_reload_says_what_it_changed_and_what_it_left),
        TEST(test_what_other_users_are_told),
    };
    return RUN_ONCE(tests);
}
