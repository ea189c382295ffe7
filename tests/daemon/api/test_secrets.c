/* A password is searched for wherever somebody other than the daemon's user could read it. */
#include <ftw.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"

// NOLINTBEGIN(bugprone-suspicious-missing-comma): the marker is spliced into the arguments
#define MARKER "Zq9marker"

static void assert_clean(const char *where, const char *text)
{
    if (strstr(text, MARKER))
        fail_msg("the password is in %s: %s", where, text);
}

static struct result clean(struct result result)
{
    assert_clean("the output", result.out);
    assert_clean("an error", result.err);
    return result;
}

static bool file_has_marker(const char *path)
{
    return RUN("grep", "-qa", MARKER, path).status == 0;
}

static size_t records_with_marker;

static int check_file(const char *path, const struct stat *status, int type)
{
    if (type != FTW_F || !S_ISREG(status->st_mode) || !file_has_marker(path))
        return 0;
    if (strcmp(strrchr(path, '.'), ".pool") != 0 || status->st_mode & 077)
        fail_msg("the password is in %s, of mode %o", path, status->st_mode & 0777);
    records_with_marker++;
    return 0;
}

static void assert_nowhere_but_in_records(size_t pools)
{
    ASSERT_CONTAINS(clean(succeeded(SLOTBAG("status"))).out, "to ");
    clean(succeeded(SLOTBAG("status", "--json")));
    clean(succeeded(SLOTBAG("metrics")));
    clean(SLOTBAG("doctor"));
    records_with_marker = 0;
    assert_int_equal(ftw(bag_path(""), check_file, 4), 0); /* with the log and the segments */
    assert_int_equal(records_with_marker, pools);
}

static void test_no_form_of_password_is_shown_while_logins_fail(void **state)
{
    (void)state;
    struct mock *mock = echo_server(); /* it repeats whatever it is sent */
    unsigned port = pool_server.port;
    const char *const addresses[] = {
        format("redis://app:" MARKER "@127.0.0.1:%u/1", port),
        format("redis://127.0.0.1:%u?password=%%20" MARKER, port),
        format("rediss://:" MARKER "@127.0.0.1:%u", port),
        format("postgresql://app:" MARKER "%%40@127.0.0.1:%u/shop?sslmode=disable", port),
        format("postgres://127.0.0.1:%u?password=" MARKER "&nonsense=1", port),
        format("host=127.0.0.1 port=%u sslmode=disable password='a " MARKER "' sslpassword=" MARKER,
               port),
    };
    for (size_t i = 0; i < SB_LENGTH(addresses); i++) {
        char *name = format("p%zu", i);
        mock->hangs_up = i >= 2; /* libpq and OpenSSL would wait for the rest of an echo */
        clean(succeeded(SLOTBAG("create", name, "--slots=1", "--connect", addresses[i],
                                "--fail-fast", "--connect-timeout=200ms")));
        struct slotbag_lease lease;
        assert_int_equal(slotbag_borrow(open_pool(name), 60000, &lease), -EHOSTDOWN);
        assert_clean("a borrower's error", slotbag_errmsg());
        EXPECT_REFUSED(clean(SLOTBAG("create", name, "--slots=2", "--connect",
                                     "redis://:" MARKER "@127.0.0.1:1")),
                       "exists with connect=");
    }
    mock->hangs_up = false;
    EXPECT_REFUSED(clean(SLOTBAG("create", "p0", "--slots=1", "--connect",
                                 format("redis://app:" MARKER "2@127.0.0.1:%u/1", port))),
                   "withheld");
    assert_nowhere_but_in_records(SB_LENGTH(addresses));
}

static void test_the_secrets_in_a_clients_environment_are_not_kept(void **state)
{
    (void)state;
    daemon_pid();
    setenv("SECRET_KEY", format(MARKER "%070000d", 0), true); /* and more than a pool can keep */
    setenv("PGAPPNAME", "kept-for-libpq", true);
    CREATE("p", "slots=1",
           format("connect=postgresql://app@127.0.0.1:%u/shop", reserve_address(AF_INET).port));
    unsetenv("SECRET_KEY");
    unsetenv("PGAPPNAME");
    assert_nowhere_but_in_records(0);
    succeeded(RUN("grep", "-qa", "kept-for-libpq", bag_path("pools/p.pool")));
}

static void test_a_mistaken_command_line_is_not_repeated(void **state)
{
    (void)state;
    const char *uri = "postgresql://app:" MARKER "@db/shop";
    EXPECT_REFUSED(clean(SLOTBAG("create", uri)), "pool name");
    EXPECT_REFUSED(clean(SLOTBAG("create", "p", uri)), "unexpected argument");
    EXPECT_REFUSED(clean(SLOTBAG("create", "p", format("%s?sslmode=require", uri))), "unknown");
    EXPECT_REFUSED(clean(SLOTBAG("create", "p", "--pasword=" MARKER)), "'--pasword'");
    EXPECT_REFUSED(clean(SLOTBAG("status", "p", "password=" MARKER)), "unexpected argument");
    EXPECT_REFUSED(clean(SLOTBAG("create", "p", "--connect", uri, "--password", MARKER "2")),
                   "twice");
}

static void assert_arguments_clean(pid_t pid)
{
    char *path = format("/proc/%d/cmdline", pid);
    assert_true(*read_file(path));
    assert_false(file_has_marker(path));
}

static void test_the_command_wipes_its_arguments(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "");
    char *address = format("redis://:" MARKER "@127.0.0.1:%u", pool_server.port);
    struct program job = START(built("bin/slotbag"), "run", "p", "--slots=1", "--connect", address,
                               "--check-login", "--connect-timeout=1m", "true");
    EVENTUALLY(mock->requests == 1);
    assert_arguments_clean(job.pid);
    assert_arguments_clean(child_of(job.pid, 0));

    struct program create =
        START(built("bin/slotbag"), "create", "q", "slots=1", PATIENT, pool_server.setting,
              "protocol=redis", "password=" MARKER, "check_login=yes");
    EVENTUALLY(mock->requests == 2);
    assert_arguments_clean(create.pid);
    assert_arguments_clean(daemon_pid());
    kill_process(job.pid);
    kill_process(create.pid);
}

static void test_a_configuration_file_keeps_its_passwords(void **state)
{
    (void)state;
    struct mock *mock = mock_server("", "ok");
    char *path = sandbox_path("slotbag.conf");
    const char *const mistakes[] = {
        "[p]\npassword " MARKER "\n",
        "[p]\npassword " MARKER "=x\n",
        "[p]\npassword = '" MARKER "\n",
        "[p]\npassword = " MARKER "\npassword = " MARKER "\n",
        "[p]\nconnect = host=db password='" MARKER " #1'\n",
        "[p]\nconnect =\n  redis://:" MARKER "@cache\n",
    };
    for (size_t i = 0; i < SB_LENGTH(mistakes); i++) {
        write_file(path, mistakes[i]);
        EXPECT_REFUSED(clean(RUN(built("bin/slotbagd"), "--config", path, "--detach")), ".conf:");
    }
    write_file(path, format("[p]\nslots = 1\nmin_idle = 1\n%s\nhandshake_send = <{password}>\n"
                            "handshake_expect = ok\npassword = \" " MARKER "\u00a0#1\"\n",
                            pool_server.setting));
    assert_int_equal(chmod(path, 0640), 0);
    assert_string_equal(succeeded(RUN(built("bin/slotbagd"), "--config", path, "--check")).err, "");
    assert_int_equal(chmod(path, 0644), 0);
    ASSERT_CONTAINS(clean(RUN(built("bin/slotbagd"), "--config", path, "--check")).err,
                    "every user can read its password");
    succeeded(RUN(built("bin/slotbagd"), "--config", path, "--detach"));
    EVENTUALLY(!strcmp(mock->heard, "< " MARKER " #1>"));
    EXPECT_LOG("every user can read its password");
    assert_nowhere_but_in_records(1);
}

// NOLINTEND(bugprone-suspicious-missing-comma)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_no_form_of_password_is_shown_while_logins_fail),
        TEST(test_the_secrets_in_a_clients_environment_are_not_kept),
        TEST(test_a_mistaken_command_line_is_not_repeated),
        TEST(test_the_command_wipes_its_arguments),
        TEST(test_a_configuration_file_keeps_its_passwords),
    };
    return RUN_ONCE(tests);
}
