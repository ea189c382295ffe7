/* Pools, and the tokens that they made, are not forgotten: at a reboot, or when a command fails. */
#include <string.h>
#include <sys/stat.h>

#include "common/run_dir.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/tools.h"

/* Tokens are files named db.*, and neither command works while there is a file named "down". */
static const char *create_setting(void)
{
    return format("create=test ! -e %s && mktemp %s", sandbox_path("down"),
                  sandbox_path("db.XXXXXX"));
}

static const char *destroy_setting(void)
{
    return format("destroy=test ! -e %s && rm -f $SLOTBAG_VALUE", sandbox_path("down"));
}

static const char *token_of(const char *pool)
{
    return succeeded(SLOTBAG("run", pool, "--", "sh", "-c", "printf %s $SLOTBAG_VALUE")).out;
}

static size_t tokens(void)
{
    return count_paths(sandbox_path("db.*"));
}

static void check_reboot(bool system)
{
    const char *whose = system ? "--system" : "--slots=1";
    succeeded(SLOTBAG("create", "dbs", whose, "slots=1", create_setting(), destroy_setting()));
    succeeded(SLOTBAG("create", "gone", whose, "slots=1"));
    succeeded(SLOTBAG("destroy", "gone"));
    succeeded(SLOTBAG("set", "dbs", "--slots", "2"));
    const char *old = token_of("dbs");

    reboot_host();
    if (system)
        launch_daemon(NULL);

    assert_string_not_equal(token_of("dbs"), old);
    assert_int_equal(count_paths(old), 0);
    assert_int_equal(pool_number("dbs", "slots"), 2);
    EXPECT_REFUSED(SLOTBAG("status", "gone"), "no pool");
    succeeded(SLOTBAG("destroy", "dbs"));
    assert_int_equal(tokens(), 0);
}

static void test_a_users_pools_last_through_a_reboot(void **state)
{
    (void)state;
    private_host();
    check_reboot(false);
}

static void test_the_systems_pools_last_through_a_reboot(void **state)
{
    (void)state;
    private_host();
    launch_daemon(NULL);
    check_reboot(true);
}

static void test_a_daemon_with_a_private_tmp_leaves_the_backup_alone(void **state)
{
    (void)state;
    private_host();
    require_tool("unshare");
    succeeded(SLOTBAG("create", "gpus", "--values", "7"));
    reboot_host();

    /* In a PID namespace, so that PID 1 has the same /tmp as the user's shell. */
    const char *script =
        "unshare -m sh -c \"mount -t tmpfs none /tmp && $0 create other --slots 1\" && "
        "$0 run gpus -- printenv SLOTBAG_VALUE && $0 shutdown";
    struct result result = succeeded(
        RUN("unshare", "-pf", "--mount-proc", "sh", "-c", script, "/run/build/bin/slotbag"));

    assert_string_equal(result.out, "7\n");
    ASSERT_CONTAINS(result.err, "will not last through a reboot");
}

static void test_a_named_directory_lasts_if_it_is_given_a_backup(void **state)
{
    (void)state;
    setenv("SLOTBAG_BACKUP_DIR", sandbox_path("backup"), true);
    CREATE("dbs", "slots=1", create_setting(), destroy_setting());
    unsetenv("SLOTBAG_BACKUP_DIR");
    restart_daemon(); /* by a client that was not told */
    const char *old = token_of("dbs");
    end_descendants();
    succeeded(RUN("rm", "-rf", bag_path("")));

    setenv("SLOTBAG_BACKUP_DIR", sandbox_path("backup"), true);
    const char *new = token_of("dbs");
    unsetenv("SLOTBAG_BACKUP_DIR");

    assert_int_equal(count_paths(old), 0);
    assert_int_equal(count_paths(new), 1);
}

static void test_a_token_is_destroyed_when_its_server_comes_up_late(void **state)
{
    (void)state;
    private_host();
    CREATE("dbs", "slots=1", create_setting(), destroy_setting());
    const char *old = token_of("dbs");
    reboot_host();
    write_file(sandbox_path("down"), "");
    EVENTUALLY(!json_object_get(pool_json("dbs"), "shut") && !pool_number("dbs", "preparing"));

    assert_int_equal(unlink(sandbox_path("down")), 0);

    assert_string_not_equal(token_of("dbs"), old);
    assert_int_equal(tokens(), 1);
}

static void start_configured(const char *text)
{
    write_file(sandbox_path("conf"), text);
    succeeded(RUN(built("bin/slotbagd"), "--system", "--detach", "--config", sandbox_path("conf")));
}

static void test_after_a_reboot_the_configuration_file_decides(void **state)
{
    (void)state;
    private_host();
    const char *dbs = format("[dbs]\n%s\n%s\n", create_setting(), destroy_setting());
    start_configured(format("[same]\nvalues=0,1\n[other]\nslots=1\nsize=1K\n[dropped]\nslots=1\n"
                            "%sslots=1\n",
                            dbs));
    succeeded(SLOTBAG("set", "same", "--values", "1"));
    token_of("dbs");

    reboot_host();
    start_configured(format("[same]\nvalues=0,1\n[other]\nslots=1\nsize=2K\n%sslots=3\n", dbs));

    assert_string_equal(token_of("same"), "1");
    assert_int_equal(pool_number("other", "size"), 2048);
    EXPECT_REFUSED(SLOTBAG("status", "dropped"), "no pool");
    token_of("dbs");
    assert_int_equal(pool_number("dbs", "slots"), 3);
    assert_int_equal(tokens(), 1);
}

static void test_a_pool_that_cannot_be_destroyed_holds_up_no_other_section(void **state)
{
    (void)state;
    private_host();
    start_configured(format("[dbs]\nslots=1\n%s\n%s\n", create_setting(), destroy_setting()));
    token_of("dbs");
    reboot_host();
    write_file(sandbox_path("down"), "");
    start_configured("[dbs]\nvalues=a\n");
    EVENTUALLY(strstr(SLOTBAG("status").out, "could not be destroyed"));
    succeeded(SLOTBAG("shutdown", "--system"));
    assert_int_equal(unlink(sandbox_path("down")), 0);

    start_configured("[dbs]\nvalues=a\n[other]\nvalues=b\n");

    assert_string_equal(token_of("other"), "b");
    EVENTUALLY(!strcmp(SLOTBAG("run", "dbs", "--", "printenv", "SLOTBAG_VALUE").out, "a\n"));
    assert_int_equal(tokens(), 0);
}

static void test_destroy_fails_and_keeps_the_pool_while_a_token_is_left(void **state)
{
    (void)state;
    CREATE("dbs", "slots=1", create_setting(), destroy_setting());
    const char *token = token_of("dbs");
    write_file(sandbox_path("down"), "");

    EXPECT_REFUSED(SLOTBAG("destroy", "dbs"), token);
    ASSERT_CONTAINS(text_field(pool_json("dbs"), "shut"), token);
    EXPECT_REFUSED(SLOTBAG("create", "dbs", "--slots", "1"), token);

    assert_int_equal(unlink(sandbox_path("down")), 0);
    succeeded(SLOTBAG("destroy", "dbs"));
    assert_int_equal(tokens(), 0);
    assert_string_equal(names_in(bag_path("pools")), "");
}

static void test_a_forced_destroy_names_what_it_leaves_behind(void **state)
{
    (void)state;
    CREATE("dbs", "slots=1", create_setting(), destroy_setting());
    const char *token = token_of("dbs");
    write_file(sandbox_path("down"), "");

    EXPECT_REFUSED(SLOTBAG("destroy", "dbs", "--force"), token);

    assert_string_equal(names_in(bag_path("pools")), "");
}

static void test_two_made_tokens_never_have_one_value(void **state)
{
    (void)state;
    const char *destroyed = sandbox_path("destroyed");
    CREATE("p", "slots=2", "create=echo same", format("destroy=touch %s", destroyed));
    struct slotbag *pool = open_pool("p");
    assert_string_equal(borrowed(pool).value, "same");

    expect_timeout_for(pool, "another slot has");

    assert_int_equal(count_paths(destroyed), 0);
}

static void test_a_removed_directory_leaves_no_token_behind(void **state)
{
    (void)state;
    CREATE("dbs", "slots=1", create_setting(), destroy_setting());
    token_of("dbs");
    pid_t daemon = daemon_pid();
    EVENTUALLY(pool_number("dbs", "members") == 0);

    succeeded(RUN("rm", "-rf", bag_path("")));

    assert_int_equal(await_exit(daemon), 0);
    assert_int_equal(tokens(), 0);
    assert_int_equal(count_paths(bag_path("")), 0);
}

static void test_buffers_whose_records_were_removed_are_given_back(void **state)
{
    (void)state;
    private_host();
    static const char *const removed[] = {"/tmp/slotbag-0", "/tmp/slotbag-0 /var/tmp/slotbag-0"};
    for (size_t i = 0; i < SB_LENGTH(removed); i++) {
        CREATE("p", "slots=4", "size=1M");
        succeeded(SLOTBAG("shutdown"));
        succeeded(RUN("sh", "-c", format("rm -rf %s", removed[i])));

        succeeded(SLOTBAG("status"));

        const char *kib = RUN("sh", "-c", "du -ck /dev/shm/slotbag-0-* | tail -n 1").out;
        assert_in_range(strtol(kib, NULL, 10), 0, 1023);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_users_pools_last_through_a_reboot),
        TEST(test_the_systems_pools_last_through_a_reboot),
        TEST(test_a_daemon_with_a_private_tmp_leaves_the_backup_alone),
        TEST(test_a_named_directory_lasts_if_it_is_given_a_backup),
        TEST(test_a_token_is_destroyed_when_its_server_comes_up_late),
        TEST(test_after_a_reboot_the_configuration_file_decides),
        TEST(test_a_pool_that_cannot_be_destroyed_holds_up_no_other_section),
        TEST(test_destroy_fails_and_keeps_the_pool_while_a_token_is_left),
        TEST(test_a_forced_destroy_names_what_it_leaves_behind),
        TEST(test_two_made_tokens_never_have_one_value),
        TEST(test_a_removed_directory_leaves_no_token_behind),
        TEST(test_buffers_whose_records_were_removed_are_given_back),
    };
    return RUN_ONCE(tests);
}
