/* What a PostgreSQL pool takes from libpq, whose files and name it uses, and how it is pinged. */
#include <signal.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "tests/daemon/kind/postgres_driver.h"
#include "tests/support/daemon.h"
#include "tests/support/host.h"
#include "tests/support/installed.h"

static void expect_failed_login(const char *name, const char *words)
{
    struct slotbag_lease lease;
    EXPECT_ERROR(slotbag_borrow(open_pool(name), DEADLINE_MS, &lease), -EHOSTDOWN, words);
}

static void test_slots_are_logged_in_over_tcp_and_unix_sockets(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){0});
    CREATE("p", "slots=1", format("%s?options=-cTimeZone%%3DAsia/Tokyo", server->setting), PATIENT);
    PGconn *driver = borrowed_driver(open_pool("p"));
    assert_string_equal(query(driver, "select user || ' ' || pg_backend_pid()"),
                        format("app %d", PQbackendPID(driver)));
    assert_string_equal(PQparameterStatus(driver, "TimeZone"), "Asia/Tokyo");
    assert_string_equal(PQparameterStatus(driver, "slotbag.dbname"), "shop");
    assert_string_equal(query(driver, "show server_version_num"),
                        format("%d", PQserverVersion(driver)));
    EVENTUALLY(!child_of(daemon_pid(), 0));
    struct sb_bag bag = map_segment("p");
    assert_int_equal(sb_header(&bag)->patience_ns, 10 * SB_MS);
    succeeded(SLOTBAG("set", "p", "--patience", "1ms"));
    assert_int_equal(sb_header(&bag)->patience_ns, SB_MS);

    CREATE("local", "slots=1", PATIENT, password_file(POSTGRES_PASSWORD "\n"),
           format("connect=host=%s port=%u user=app dbname=shop", server->directory,
                  server->address.port));
    assert_string_equal(query(borrowed_driver(open_pool("local")), "select inet_client_port()"),
                        "");
}

static void test_a_failed_login_gives_the_servers_words_and_not_the_password(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){0});
    CREATE("p", "slots=1", "fail_fast=yes", PATIENT,
           format("connect=postgresql://app:wrong-Zk9@127.0.0.1:%u/shop", server->address.port));
    expect_failed_login("p", "FATAL:  password authentication failed for user \"app\"");
    CREATE("none", "slots=1", "fail_fast=yes", PATIENT, format("%sx", server->setting));
    expect_failed_login("none", "database \"shopx\" does not exist");
    CREATE("down", "slots=1", "fail_fast=yes", PATIENT,
           format("connect=postgresql://127.0.0.1:%u/shop", reserve_address(AF_INET).port));
    expect_failed_login("down", "Connection refused");
    assert_null(strstr(daemon_log(), "wrong-Zk9"));
    assert_null(strstr(SLOTBAG("status", "--json").out, "wrong-Zk9"));
}

static void unset_variables(void *unused)
{
    (void)unused;
    unsetenv("PGSERVICE");
    unsetenv("PGSERVICEFILE");
    unsetenv("PGPASSFILE");
    unsetenv("PGAPPNAME");
}

static void test_libpq_has_the_environment_of_the_pools_maker(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){0});
    at_test_end(unset_variables, NULL);
    setenv("PGAPPNAME", "the daemon's", true);
    launch_daemon(NULL);
    write_file(sandbox_path("services"),
               format("[shop]\nhost=127.0.0.1\nport=%u\nuser=app\n", server->address.port));
    write_file(sandbox_path("passwords"), "*:*:*:app:" POSTGRES_PASSWORD "\n");
    assert_int_equal(chmod(sandbox_path("passwords"), 0600), 0);
    unsetenv("PGAPPNAME");
    setenv("PGSERVICE", "shop", true);
    setenv("PGSERVICEFILE", "services", true);
    setenv("PGPASSFILE", "passwords", true);
    succeeded(RUN("env", "-C", sandbox_root(), built("bin/slotbag"), "create", "p", "--slots", "1",
                  "--connect", "postgresql:///shop"));
    unset_variables(NULL);
    restart_daemon();
    assert_string_equal(query(borrowed_driver(open_pool("p")), "show application_name"), "slotbag");
}

static void test_a_silent_host_holds_up_neither_the_next_host_nor_another_pool(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){0});
    struct mock *silent = mock_server("", "");
    const char *both =
        format("connect=postgresql://app:" POSTGRES_PASSWORD "@127.0.0.1:%u,127.0.0.1:%u/shop",
               pool_server.port, server->address.port);
    CREATE("stuck", "slots=1", "min_idle=1", both, PATIENT);
    EVENTUALLY(silent->requests);
    pid_t connector = child_of(daemon_pid(), 0);
    assert_string_equal(
        RUN("grep", "-c", POSTGRES_PASSWORD, format("/proc/%d/cmdline", connector)).out, "0\n");
    CREATE("p", "slots=1", both, "connect_timeout=1s");
    assert_string_equal(query(borrowed_driver(open_pool("p")), "select 1"), "1");

    /* A pool that has failed may dial again, and destroy waits for that. */
    succeeded(SLOTBAG("set", "stuck", "--min-idle", "0", "--connect-timeout", "1s"));
    assert_false(has_exited(connector));
    kill_process(connector);
    EXPECT_LOG("pool stuck: the connector was killed by signal 9");
    succeeded(SLOTBAG("destroy", "stuck"));
    EVENTUALLY(!child_of(daemon_pid(), 0));
}

static const char *port_of(struct slotbag *pool)
{
    struct slotbag_lease lease = borrowed(pool);
    PGconn *driver = try_driver(pool, &lease);
    const char *port = driver ? query(driver, "show port") : "";
    if (driver)
        drop_driver(driver);
    ASSERT_OK(slotbag_return(pool, &lease));
    return port;
}

static void test_a_ping_finds_a_server_whose_role_has_changed(void **state)
{
    (void)state;
    struct postgres *first = start_postgres((struct postgres_options){0});
    struct postgres *second = start_postgres((struct postgres_options){.standby = true});
    CREATE("p", "slots=1", "keepalive=10ms", PATIENT,
           format("connect=postgresql://app:" POSTGRES_PASSWORD
                  "@127.0.0.1:%u,127.0.0.1:%u/shop?target_session_attrs=read-write",
                  second->address.port, first->address.port));
    struct slotbag *pool = open_pool("p");
    assert_string_equal(port_of(pool), format("%u", first->address.port));
    PGconn *admin = admin_of(first);
    EVENTUALLY(backends(admin, "state = 'idle' and query like '%transaction_read_only%'"));
    assert_string_equal(port_of(pool), format("%u", first->address.port));
    assert_null(strstr(daemon_log(), "ping"));

    query(admin_of(second), "select pg_promote(false)");
    query(admin, "alter system set default_transaction_read_only = on");
    query(admin, "select pg_reload_conf()");
    EXPECT_LOG("the server is no longer what target_session_attrs asks for");
    assert_string_equal(port_of(pool), format("%u", second->address.port));
}

static void test_a_hung_server_is_left_for_another_host(void **state)
{
    (void)state;
    struct postgres *hanging = start_postgres((struct postgres_options){0});
    struct postgres *other = start_postgres((struct postgres_options){0});
    stop_postgres(other, SIGINT);
    CREATE("p", "slots=1", "connect_timeout=100ms",
           format("connect=postgresql://app:" POSTGRES_PASSWORD "@127.0.0.1:%u,127.0.0.1:%u/shop",
                  other->address.port, hanging->address.port));
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    pid_t backend = PQbackendPID(driver_for(pool, lease));
    start_postgres_again(other);
    stop_process(backend);
    stop_process(hanging->pid);
    ASSERT_OK(slotbag_discard(pool, &lease));
    assert_string_equal(port_of(pool), format("%u", other->address.port));
    continue_process(backend);
}

static void test_a_ping_finds_an_open_transaction_and_a_stopped_back_end(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){0});
    CREATE("p", "slots=1", "keepalive=10ms", server->setting, "connect_timeout=200ms");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    query(driver_for(pool, lease), "begin");
    ASSERT_OK(slotbag_return(pool, &lease));
    EXPECT_LOG("a holder left a transaction or a query open");

    lease = borrowed(pool);
    pid_t backend = PQbackendPID(driver_for(pool, lease));
    stop_process(backend);
    ASSERT_OK(slotbag_return(pool, &lease));
    EXPECT_LOG("the ping timed out");
    continue_process(backend);
    assert_int_not_equal(PQbackendPID(borrowed_driver(pool)), backend);
}

static void test_tls_is_verified_as_sslmode_says(void **state)
{
    (void)state;
    struct postgres *server = start_postgres(
        (struct postgres_options){.tls = true, .access = "hostssl shop admin 127.0.0.1/32 cert"});
    const char *ca = format("tls_ca_file=%s", server->ca.file);
    CREATE("p", "slots=1", server->setting, PATIENT);
    PGconn *driver = borrowed_driver(open_pool("p"));
    assert_string_equal(query(driver, "select ssl from pg_stat_ssl where pid = pg_backend_pid()"),
                        "t");
    assert_int_equal(strlen(query(driver, "select repeat('x', 5000000)")), 5000000);

    CREATE("name", "slots=1", "fail_fast=yes", format("%s?sslmode=verify-full", server->setting),
           ca, PATIENT);
    expect_failed_login("name", "does not match host name");
    CREATE("issuer", "slots=1", "fail_fast=yes", format("%s?sslmode=verify-ca", server->setting),
           format("tls_ca_file=%s", make_certificate("other-ca", NULL).file), PATIENT);
    expect_failed_login("issuer", "certificate verify failed");

    struct certificate client = make_certificate("admin", &server->ca);
    CREATE("certificate", "slots=1", ca, format("tls_cert_file=%s", client.file),
           format("tls_key_file=%s", client.key), PATIENT,
           format("connect=host=localhost hostaddr=127.0.0.1 port=%u user=admin dbname=shop "
                  "sslmode=verify-full",
                  server->address.port));
    assert_string_equal(query(borrowed_driver(open_pool("certificate")), "select user"), "admin");
}

static void test_a_root_daemons_connector_is_the_pools_user(void **state)
{
    (void)state;
    require_root();
    struct postgres *server =
        start_postgres((struct postgres_options){.tls = true, .access = "local all nobody peer"});
    ask_postgres(server, "create role nobody login");
    assert_int_equal(mkdir(bag_path(""), 0755), 0);
    CREATE("peer", "slots=1", "user=nobody", PATIENT,
           format("connect=host=%s port=%u dbname=shop", server->directory, server->address.port));
    assert_string_equal(query(borrowed_driver(open_pool("peer")), "select user"), "nobody");

    const char *roots = sandbox_path("passwords");
    write_file(roots, "*:*:*:app:" POSTGRES_PASSWORD "\n");
    assert_int_equal(chmod(roots, 0600), 0);
    const char *connect = format("connect=host=127.0.0.1 port=%u user=app dbname=shop passfile=%s",
                                 server->address.port, roots);
    CREATE("theirs", "slots=1", "user=nobody", "fail_fast=yes", connect, PATIENT);
    expect_failed_login("theirs", "no password supplied");
    CREATE("p", "slots=1", connect, PATIENT);
    assert_string_equal(query(borrowed_driver(open_pool("p")), "select user"), "app");
}

static void test_a_tls_file_that_cannot_be_read_fails_the_login(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){.tls = true});
    const char *missing = sandbox_path("missing");
    const char *tls = format("%s?sslmode=require", server->setting);
    CREATE("setting", "slots=1", "fail_fast=yes", tls, format("tls_ca_file=%s", missing), PATIENT);
    expect_failed_login("setting", format("cannot read %s: No such file", missing));
    static const char *const options[] = {"sslrootcert", "sslcrl", "sslcrldir", "sslcert",
                                          "sslkey"};
    for (size_t i = 0; i < SB_LENGTH(options); i++) {
        CREATE(options[i], "slots=1", "fail_fast=yes", format("%s&%s=%s", tls, options[i], missing),
               PATIENT);
        expect_failed_login(options[i], format("%s: the connector cannot read", options[i]));
    }
    CREATE("garbled", "slots=1", "fail_fast=yes", format("%s&sslcrl=%s", tls, server->log),
           format("tls_ca_file=%s", server->ca.file), PATIENT);
    expect_failed_login("garbled", "sslcrl: cannot use");
    succeeded(RUN("env", format("PGSSLROOTCERT=%s", missing), built("bin/slotbag"), "create",
                  "variable", "--slots", "1", "--fail-fast", "--connect", server->uri));
    expect_failed_login("variable", "sslrootcert: the connector cannot read");

    CREATE("p", "slots=1", format("%s?sslmode=disable&sslrootcert=%s", server->setting, missing));
    borrowed(open_pool("p"));
    CREATE("local", "slots=1", format("tls_ca_file=%s", missing),
           format("connect=host=%s port=%u user=admin dbname=shop", server->directory,
                  server->address.port));
    borrowed(open_pool("local"));
}

static void test_a_login_that_timed_out_keeps_its_slot_until_the_server_closes(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){.tls = true});
    PGconn *admin = admin_of(server);
    query(admin, "begin; lock pg_db_role_setting");
    static const char *const modes[] = {"disable", "require"};
    for (size_t i = 0; i < SB_LENGTH(modes); i++)
        CREATE(modes[i], "slots=1", "min_idle=1", "connect_timeout=100ms",
               format("%s?sslmode=%s", server->setting, modes[i]));
    const char *excess = "select count(*) > 2 from pg_locks where not granted";
    EVENTUALLY(count_of(daemon_log(), "until the server closes its old connection") >= 2 ||
               *query(admin, excess) == 't');
    assert_string_equal(query(admin, excess), "f");
    query(admin, "commit");
    for (size_t i = 0; i < SB_LENGTH(modes); i++)
        assert_string_equal(query(borrowed_driver(open_pool(modes[i])), "select 1"), "1");
}

static void test_libpq_reads_nothing_from_the_home_of_the_pools_user(void **state)
{
    (void)state;
    private_mounts();
    struct postgres *server = start_postgres((struct postgres_options){.tls = true});
    write_file(sandbox_path("passwd"), format("root:x:0:0::/root:/bin/sh\n"
                                              "web:x:61001:61001::%s:/bin/sh\n",
                                              sandbox_root()));
    assert_int_equal(mount(sandbox_path("passwd"), "/etc/passwd", NULL, MS_BIND, NULL), 0);
    const char *service = format("[shop]\nhost=127.0.0.1\nport=%u\nuser=app\ndbname=shop\n"
                                 "sslmode=require\n",
                                 server->address.port);
    write_file(sandbox_path("pg_service.conf"), service);
    write_file(sandbox_path(".pg_service.conf"), format("%sapplication_name=web\n", service));
    SHELL("cd '%s' && mkdir -m 755 .postgresql bag && echo junk > .postgresql/root.crt && "
          "chmod 644 passwd *.conf .*.conf",
          sandbox_root());
    /* As after `su` or `sudo -E`. */
    succeeded(RUN("env", format("PGSYSCONFDIR=%s", sandbox_root()),
                  format("HOME=%s", sandbox_root()), built("bin/slotbag"), "create", "p", "slots=1",
                  "user=web", "fail_fast=yes", "connect=service=shop",
                  password_file(POSTGRES_PASSWORD "\n")));
    assert_string_equal(query(borrowed_driver(open_pool("p")), "show application_name"), "slotbag");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_slots_are_logged_in_over_tcp_and_unix_sockets),
        TEST(test_a_failed_login_gives_the_servers_words_and_not_the_password),
        TEST(test_libpq_has_the_environment_of_the_pools_maker),
        TEST(test_a_silent_host_holds_up_neither_the_next_host_nor_another_pool),
        TEST(test_a_ping_finds_a_server_whose_role_has_changed),
        TEST(test_a_hung_server_is_left_for_another_host),
        TEST(test_a_ping_finds_an_open_transaction_and_a_stopped_back_end),
        TEST(test_tls_is_verified_as_sslmode_says),
        TEST(test_a_tls_file_that_cannot_be_read_fails_the_login),
        TEST(test_a_login_that_timed_out_keeps_its_slot_until_the_server_closes),
        TEST(test_libpq_reads_nothing_from_the_home_of_the_pools_user),
        TEST(test_a_root_daemons_connector_is_the_pools_user),
    };
    return RUN_ONCE(tests);
}
