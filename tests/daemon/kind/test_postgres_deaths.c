/* Cancelling, and what each kind of death leaves on a PostgreSQL server, with TLS and without. */
#include <signal.h>
#include <sys/un.h>

#include "common/login_socket.h"
#include "tests/daemon/kind/postgres_driver.h"
#include "tests/support/daemon.h"
#include "tests/support/seccomp.h"

#define SLOTS 3
#define WORKERS 5
#define KILLS 16

static struct postgres *server;
static PGconn *admin;

static struct slotbag *pool_at_limit(unsigned slots, bool tls)
{
    server = start_postgres((struct postgres_options){.connection_limit = slots, .tls = tls});
    admin = admin_of(server);
    CREATE("p", format("slots=%u", slots), server->setting, PATIENT);
    return open_pool("p");
}

static void assert_never_over_limit(void)
{
    assert_null(strstr(read_file(server->log), "too many connections"));
}

static void cancel(PGconn *driver)
{
    char error[256];
    PGcancel *request = PQgetCancel(driver);
    assert_true(PQcancel(request, error, sizeof(error)));
    PQfreeCancel(request);
}

static void start_sleeping(PGconn *driver)
{
    assert_true(PQsendQuery(driver, LONG_QUERY));
    EVENTUALLY(backends(admin, SLEEPING));
}

static int step_send(struct child_state *state, long statements)
{
    PGconn *driver = try_driver(state->pool, &state->leases[0]);
    bool sent = driver && PQenterPipelineMode(driver);
    for (const char *const *at = (const char *const *)statements; sent && *at; at++)
        sent =
            PQsendQueryParams(driver, *at, 0, NULL, NULL, NULL, NULL, 0) && PQpipelineSync(driver);
    return sent ? 0 : -EIO;
}

/* One cancel is not enough for it. Its first answer stays unread, so its death is a reset. */
static struct child sleeping_holder(void)
{
    static const char *const statements[] = {"select 1", LONG_QUERY, LONG_QUERY, NULL};
    struct child child = holder("p", 1);
    EXPECT_STEP(child, step_send, statements);
    EVENTUALLY(backends(admin, SLEEPING));
    return child;
}

/* Gives the lease back. */
static void assert_next_holder_has_the_lock(struct slotbag *pool)
{
    struct slotbag_lease lease = borrowed(pool);
    assert_true(lease.flags & SLOTBAG_FRESH);
    PGconn *driver = driver_for(pool, lease);
    assert_string_equal(query(driver, "select pg_try_advisory_lock(7)"), "t");
    assert_int_equal(backends(admin, "true"), 1);
    assert_never_over_limit();
    ASSERT_OK(slotbag_discard(pool, &lease));
}

static void test_a_holder_cancels_its_query_and_that_connection_is_not_lent_again(void **state)
{
    (void)state;
    struct slotbag *pool = pool_at_limit(1, true);
    for (int daemons = 0; daemons < 2; daemons++) {
        struct slotbag_lease lease = borrowed(pool);
        PGconn *driver = driver_for(pool, lease);
        start_sleeping(driver);
        cancel(driver);
        ASSERT_CONTAINS(outcome_of(driver), "canceling statement due to user request");
        start_sleeping(driver);
        restart_daemon();
        cancel(driver);
        ASSERT_CONTAINS(outcome_of(driver), "canceling statement due to user request");
        ASSERT_OK(slotbag_return(pool, &lease));
    }
    struct slotbag_lease lease = borrowed(pool);
    cancel(driver_for(pool, lease));
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_next_holder_has_the_lock(pool);
}

static int step_cancel(struct child_state *state, long driver)
{
    (void)state;
    cancel((PGconn *)driver);
    return 0;
}

static void test_nobody_but_the_holder_can_cancel_or_log_in(void **state)
{
    (void)state;
    struct slotbag *pool = pool_at_limit(1, false);
    struct slotbag_lease lease = borrowed(pool);
    PGconn *driver = driver_for(pool, lease);
    const char *options = login_options(pool, &lease);
    struct child forked = child_start(NULL);
    start_sleeping(driver);
    EXPECT_STEP(forked, step_cancel, driver);
    query(admin, format("select pg_cancel_backend(%d)", PQbackendPID(driver)));
    outcome_of(driver);
    ASSERT_OK(slotbag_return(pool, &lease));

    /* A cancel that was passed on would have had the connection replaced. */
    sleeping_holder();
    assert_int_equal(backends(admin, format("pid = %d", PQbackendPID(driver))), 1);
    cancel(driver);
    struct sb_bag bag = map_segment("p");
    assert_false(sb_read_word(&bag, 0).is_recalled);
    assert_int_equal(count_of(read_file(server->log), "canceling statement"), 1);
    PGconn *late = PQconnectdb(options);
    at_test_end(finish_driver, late);
    ASSERT_CONTAINS(PQerrorMessage(late), "this process does not hold that slot");
}

static char *login_socket_says(const void *packet, size_t size)
{
    struct server_address address = {.sockaddr.ss_family = AF_UNIX,
                                     .size = sizeof(struct sockaddr_un)};
    strcpy(((struct sockaddr_un *)&address.sockaddr)->sun_path, bag_path(SB_LOGIN_SOCKET_FILE));
    SB_AUTO_CLOSE int fd = connect_to(&address);
    assert_int_equal(send(fd, packet, size, 0), size);
    shutdown(fd, SHUT_WR);
    char reply[512] = "";
    ssize_t got = recv(fd, reply, sizeof(reply) - 1, MSG_WAITALL);
    for (ssize_t at = 0; at < got; at++)
        reply[at] = (char)(reply[at] ? reply[at] : ' ');
    return format("%s", reply);
}

#define SAYS(packet) login_socket_says(packet, sizeof(packet) - 1)

static void test_the_login_socket_refuses_what_it_does_not_know(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    pid_t daemon = daemon_pid();
    assert_int_equal(unlink(bag_path(SB_LOGIN_SOCKET_FILE)), 0);
    EVENTUALLY(access(bag_path(SB_LOGIN_SOCKET_FILE), F_OK) == 0 && daemon_pid());
    ASSERT_CONTAINS(SAYS("\0\0\0\x17\0\3\0\0options\0p 0 1\0\0"), "is not a PostgreSQL pool");
    ASSERT_CONTAINS(SAYS("\0\0\0\x17\0\3\0\0options\0q 0 1\0\0"), "C08006");
    ASSERT_CONTAINS(SAYS("\0\0\0\x0f\0\3\0\0options"), "this is slotbagd");
    ASSERT_CONTAINS(SAYS("\0\0\0\x08\0\3\0\0"), "this is slotbagd");
    assert_int_equal(*SAYS("\0\0\0\x08\0\3\0\2"), 'v');
    assert_string_equal(SAYS("\0\0\0\x08\x04\xd2\x16\x2f"), "N");
    assert_string_equal(SAYS("\0\0\0\x10\x04\xd2\x16\x2e\0\0\0\1\0\0\0\1"), "");
    assert_string_equal(SAYS("\0\0\0\x00\0\3\0\0"), "");
    assert_string_equal(SAYS("\xff\xff\xff\xff\0\3\0\0"), "");
    assert_string_equal(SAYS("GET / HTTP/1.0\r\n\r\n"), "");
    assert_int_equal(daemon_pid(), daemon);
}

static void end_holders_in_every_way(bool tls)
{
    struct slotbag *pool = pool_at_limit(1, tls);
    kill_process(sleeping_holder().pid);
    assert_next_holder_has_the_lock(pool);
    EXPECT_STEP(sleeping_holder(), step_discard, 0);
    assert_next_holder_has_the_lock(pool);
    child_begin(sleeping_holder(), step_exec_sleep, 0);
    assert_next_holder_has_the_lock(pool);

    struct child outliving = sleeping_holder();
    restart_daemon();
    kill_process(outliving.pid);
    EVENTUALLY(!backends(admin, SLEEPING));
}

static void test_a_lost_holders_query_is_cancelled_before_its_slot_is_dialled(void **state)
{
    (void)state;
    end_holders_in_every_way(false);
}

static void test_a_lost_holders_query_is_cancelled_through_tls(void **state)
{
    (void)state;
    end_holders_in_every_way(true);
}

static void test_the_next_daemon_cancels_for_a_holder_that_died_meanwhile(void **state)
{
    (void)state;
    struct slotbag *pool = pool_at_limit(1, true);
    for (int tls = 1; tls >= 0; tls--) {
        struct child child = sleeping_holder();
        const char *older = format("backend_start < '%s'", query(admin, "select now()"));
        kill_process(daemon_pid());
        kill_process(child.pid);
        launch_daemon(NULL);
        EVENTUALLY(!backends(admin, older));
        query(admin, "alter system set ssl = off");
        query(admin, "select pg_reload_conf()");
        EVENTUALLY(!strcmp(ask_postgres(server, "show ssl"), "off"));
        struct slotbag_lease lease = borrowed(pool);
        ASSERT_OK(slotbag_discard(pool, &lease));
    }
}

static void test_a_killed_connector_loses_no_slot_and_leaves_no_query(void **state)
{
    (void)state;
    struct slotbag *pool = pool_at_limit(1, true);
    struct slotbag_lease lease = borrowed(pool);
    PGconn *driver = driver_for(pool, lease);
    start_sleeping(driver);
    kill_process(child_of(daemon_pid(), 0));
    ASSERT_CONTAINS(outcome_of(driver), "server closed the connection");
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_next_holder_has_the_lock(pool);
    EXPECT_LOG("pool p: the connector was killed by signal 9");
}

static void forbid_copying(void)
{
    assert_true(refuse_system_call(SYS_pidfd_getfd, EPERM));
}

static void test_an_idle_member_keeps_no_slot_from_a_daemon_that_may_not_trace_it(void **state)
{
    (void)state;
    struct slotbag *pool = pool_at_limit(1, true);
    EXPECT_STEP(holder("p", 1), step_return, 0);
    kill_process(daemon_pid());
    launch_daemon(forbid_copying);
    assert_next_holder_has_the_lock(pool);
}

struct load {
    _Atomic long done;
    _Atomic long failed;
    _Atomic long mixed_up;
};

/* Its driver objects last for one lease, so that the login socket is under load too. */
static _Noreturn void work(struct load *load)
{
    struct slotbag *pool = open_pool("p");
    for (long round = 0;; round++) {
        struct slotbag_lease lease;
        if (slotbag_borrow(pool, -1, &lease) < 0)
            _exit(1);
        PGconn *driver = try_driver(pool, &lease);
        const char *own = format("%d-%ld", getpid(), round);
        const char *got = driver ? query(driver, format("select '%s', pg_sleep(0.002)", own)) : "";
        bool worked = !strcmp(got, own);
        load->done += worked;
        load->failed += driver && !worked;
        load->mixed_up += driver && !worked && !strstr(got, "connection");
        if (driver)
            drop_driver(driver);
        (worked ? slotbag_return : slotbag_discard)(pool, &lease);
    }
}

static pid_t start_worker(struct load *load)
{
    pid_t pid = fork_child();
    if (pid == 0)
        work(load);
    return pid;
}

static void await_progress(struct load *load)
{
    long goal = load->done + 2L * SLOTS;
    EVENTUALLY(load->done >= goal);
}

static void survive_kills_under_load(bool tls)
{
    pool_at_limit(SLOTS, tls);
    struct load *load = shared_memory(sizeof(*load));
    pid_t workers[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        workers[i] = start_worker(load);
    for (int kills = 0; kills < KILLS; kills++) {
        await_progress(load);
        kill_process(workers[kills % WORKERS]);
        workers[kills % WORKERS] = start_worker(load);
    }
    assert_never_over_limit();

    kill_process(daemon_pid());
    EVENTUALLY(backends(admin, "true") == SLOTS && pool_number("p", "made") >= SLOTS);
    succeeded(SLOTBAG("shutdown"));
    EVENTUALLY(pool_number("p", "made") >= SLOTS);
    await_progress(load);
    assert_int_equal(load->failed, 0);

    if (tls) {
        kill_process(child_of(daemon_pid(), 0));
        await_progress(load);
    }
    stop_postgres(server, tls ? SIGINT : SIGQUIT);
    start_postgres_again(server);
    await_progress(load);
    assert_in_range(load->failed, 0, 4 * SLOTS); /* a borrow can race each end, too */
    assert_int_equal(load->mixed_up, 0);
    for (int i = 0; i < WORKERS; i++)
        kill_process(workers[i]);
    struct slotbag *pool = open_pool("p");
    for (int i = 0; i < SLOTS; i++)
        assert_string_equal(query(borrowed_driver(pool), "select 1"), "1");
}

static void test_kills_and_restarts_under_load_cost_only_what_was_in_flight(void **state)
{
    (void)state;
    survive_kills_under_load(false);
}

static void test_kills_and_restarts_under_load_with_tls(void **state)
{
    (void)state;
    survive_kills_under_load(true);
}

static void lose_the_daemon(void)
{
    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
    dup2(ends[0], STDIN_FILENO);
}

static void test_a_connector_whose_daemon_died_before_asking_blames_no_upgrade(void **state)
{
    (void)state;
    const char *connector[] = {built("libexec/slotbag/slotbag-connector"), NULL};
    assert_string_equal(succeeded(program_finish(program_start(lose_the_daemon, connector))).err,
                        "");
    EXPECT_REFUSED(RUN(connector[0]), "only a slotbagd of the same release");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_holder_cancels_its_query_and_that_connection_is_not_lent_again),
        TEST(test_nobody_but_the_holder_can_cancel_or_log_in),
        TEST(test_the_login_socket_refuses_what_it_does_not_know),
        TEST(test_a_lost_holders_query_is_cancelled_before_its_slot_is_dialled),
        TEST(test_a_lost_holders_query_is_cancelled_through_tls),
        TEST(test_the_next_daemon_cancels_for_a_holder_that_died_meanwhile),
        TEST(test_a_killed_connector_loses_no_slot_and_leaves_no_query),
        TEST(test_an_idle_member_keeps_no_slot_from_a_daemon_that_may_not_trace_it),
        TEST(test_kills_and_restarts_under_load_cost_only_what_was_in_flight),
        TEST(test_kills_and_restarts_under_load_with_tls),
        TEST(test_a_connector_whose_daemon_died_before_asking_blames_no_upgrade),
    };
    return RUN_ONCE(tests);
}
