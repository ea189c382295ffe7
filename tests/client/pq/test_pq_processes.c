/* libslotbag-pq through forks, threads, mistakes and deaths, within the server's limit. */
#include <fcntl.h>
#include <signal.h>

#include "tests/client/pq/queries.h"
#include "tests/support/threads.h"

#define WORKERS 6

static struct slotbag_pq *inherited;
static struct slotbag_pq_lease parents_lease;

static int step_use_and_close(struct child_state *state, long backend)
{
    (void)state;
    assert_int_equal(slotbag_pq_return(inherited, &parents_lease), -ESTALE);
    assert_int_equal(slotbag_pq_discard(inherited, &parents_lease), -ESTALE);
    struct slotbag_pq_lease lease = borrowed_pq(inherited);
    assert_int_equal(lease.flags, 0);
    EXPECT_ANSWER(lease.conn, "select pg_backend_pid()", format("%ld", backend));
    EXPECT_ANSWER(lease.conn, "show work_mem", "4MB");
    ASSERT_PQ(slotbag_pq_return(inherited, &lease));
    slotbag_pq_close(inherited);
    return 0;
}

static int step_only_close(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    slotbag_pq_close(inherited);
    return 0;
}

/* As a daemon does. Half of the numbers then go to files, which must stay open. */
static pid_t start_child_that_closes_everything(int backend)
{
    pid_t pid = fork_child();
    if (pid != 0)
        return pid;
    closefrom(3);
    for (int fd = 3; fd < 64; fd += 2)
        dup2(STDERR_FILENO, fd);
    step_use_and_close(NULL, backend);
    for (int fd = 3; fd < 64; fd += 2)
        assert_true(fcntl(fd, F_GETFD) == 0);
    _exit(0);
}

static void test_a_forked_child_neither_meets_nor_ends_its_parents_sessions(void **state)
{
    (void)state;
    serve_pool(2);
    inherited = open_pq();
    parents_lease = borrowed_pq(inherited);
    EXPECT_ANSWER(parents_lease.conn, "begin", DONE);
    struct slotbag_pq_lease idle = borrowed_pq(inherited);
    int backend = PQbackendPID(idle.conn);
    EXPECT_ANSWER(idle.conn, "set work_mem = '77kB'", DONE);
    ASSERT_PQ(slotbag_pq_return(inherited, &idle));

    EXPECT_STEP(child_start(NULL), step_only_close, 0);
    EXPECT_STEP(child_start(NULL), step_use_and_close, backend);
    assert_int_equal(await_exit(start_child_that_closes_everything(backend)), 0);
    assert_int_equal(backend_of(inherited), backend);
    EXPECT_ANSWER(parents_lease.conn, "savepoint still_in_a_transaction", DONE);
}

static void test_mistakes_are_errors(void **state)
{
    (void)state;
    serve_pool(1);
    struct slotbag_pq *pool = open_pq();
    struct slotbag_pq_lease first = borrowed_pq(pool);
    assert_int_equal(slotbag_pq_borrow(pool, 0, &first), -EAGAIN);
    assert_int_equal(slotbag_pq_return(open_pq(), &first), -ESTALE);
    ASSERT_PQ(slotbag_pq_return(pool, &first));
    struct slotbag_pq_lease second = borrowed_pq(pool);
    EXPECT_ANSWER(second.conn, "begin", DONE);
    assert_int_equal(slotbag_pq_return(pool, &first), -ESTALE);
    assert_int_equal(PQtransactionStatus(second.conn), PQTRANS_INTRANS);
    assert_int_equal(slotbag_pq_return(pool, NULL), -EINVAL);
    assert_int_equal(slotbag_pq_borrow(NULL, 0, &first), -EINVAL);
    assert_int_equal(slotbag_pq_borrow(pool, -2, &first), -EINVAL);
    assert_int_equal(slotbag_pq_open("absent", NULL, &pool), -ENOENT);
    assert_int_equal(slotbag_pq_open("p", &(struct slotbag_opts){0}, &pool), -EINVAL);

    struct mock *mock = echo_server();
    CREATE("echo", "slots=1", pool_server.setting, PATIENT);
    CREATE("count", "slots=1");
    static const char *const cases[][2] = {{"echo", "not a PostgreSQL pool"},
                                           {"count", "not a pool of connections"}};
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        ASSERT_PQ(slotbag_pq_open(cases[i][0], NULL, &pool));
        assert_int_equal(slotbag_pq_borrow(pool, DEADLINE_MS, &first), -EINVAL);
        ASSERT_CONTAINS(slotbag_pq_errmsg(), cases[i][1]);
        assert_whole(cases[i][0], 1);
        slotbag_pq_close(pool);
    }
    assert_int_equal(mock->requests, 0);
}

static int step_borrow_with_variables(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    static const char *const variables[][2] = {
        {"PGHOSTADDR", "no address"},        {"PGSSLMODE", "verify-full"},
        {"PGSSLROOTCERT", "system"},         {"PGCHANNELBINDING", "require"},
        {"PGREQUIREAUTH", "scram-sha-256"},  {"PGSSLNEGOTIATION", "direct"},
        {"PGSSLCERTMODE", "require"},        {"PGGSSENCMODE", "require"},
        {"PGTARGETSESSIONATTRS", "standby"}, {"PGOPTIONS", "-c work_mem=77kB"},
        {"PGREQUIREPEER", "postgres"},       {"PGMINPROTOCOLVERSION", "3.2"}};
    for (size_t i = 0; i < SB_LENGTH(variables); i++)
        setenv(variables[i][0], variables[i][1], true);
    backend_of(open_pq());

    setenv("PGSERVICE", "absent", true);
    assert_int_equal(slotbag_pq_borrow(open_pq(), -1, &parents_lease), -ECONNREFUSED);
    ASSERT_CONTAINS(slotbag_pq_errmsg(), "absent");
    return 0;
}

static void test_the_members_variables_and_an_odd_directory_do_not_stop_it(void **state)
{
    (void)state;
    setenv("SLOTBAG_DIR", sandbox_path(format("it's, a %0100d", 0)), true);
    serve_pool(1);
    EXPECT_STEP(child_start(NULL), step_borrow_with_variables, 0);
}

static void test_a_revoked_lease_keeps_its_pgconn_until_it_is_returned(void **state)
{
    (void)state;
    struct postgres *server = serve_pool(1);
    struct slotbag_pq *pool = open_pq();
    struct slotbag_pq_lease revoked = borrowed_pq(pool);
    succeeded(SLOTBAG("set", "p", "--abandon-after", "20ms"));
    EVENTUALLY(pool_number("p", "held") == 0);
    succeeded(SLOTBAG("set", "p", "--abandon-after", "1h"));
    struct slotbag_pq_lease lease = borrowed_pq(pool);
    int number = PQsocket(revoked.conn);
    assert_false(send_text(number, "X"));
    assert_int_equal(slotbag_pq_return(pool, &revoked), -ESTALE);
    EXPECT_ANSWER(lease.conn, "select 2", "2");
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
    assert_int_equal(borrowed_pq(pool).flags, SLOTBAG_SAME_HOLDER);
    assert_int_equal(fcntl(number, F_GETFD), -1);
    expect_within_limit(server);
}

static int step_lock_and_sleep(struct child_state *state, long then_exec)
{
    PGconn *conn = borrowed_pq(inherited).conn;
    EXPECT_ANSWER(conn, "select pg_try_advisory_lock(1)", "t");
    assert_true(PQsendQuery(conn, "select pg_sleep(1000)"));
    return then_exec ? step_exec_sleep(state, 0) : 0;
}

static void test_a_dead_holders_query_is_cancelled_and_its_locks_go(void **state)
{
    (void)state;
    struct postgres *server = serve_pool(1);
    inherited = open_pq();
    backend_of(inherited); /* whose copies of the socket must not keep it open */
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_lock_and_sleep, false);
    await_sleeping_query(server);
    kill_process(child.pid);
    int backend = backend_of(inherited);

    child_begin(child_start(NULL), step_lock_and_sleep, true);
    EVENTUALLY(backend_of(inherited) != backend);
    EXPECT_ANSWER(borrowed_pq(inherited).conn, "select pg_try_advisory_lock(1)", "t");
    expect_within_limit(server);
}

static void *work_with_a_cancel_pending(void *lease)
{
    pthread_cancel(pthread_self());
    ASSERT_PQ(slotbag_pq_borrow(inherited, 0, lease));
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, NULL);
    EXPECT_ANSWER(((struct slotbag_pq_lease *)lease)->conn, "begin", DONE);
    pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, NULL);
    ASSERT_PQ(slotbag_pq_return(inherited, lease));
    ASSERT_PQ(slotbag_pq_borrow(inherited, 0, lease));
    ASSERT_PQ(slotbag_pq_discard(inherited, lease));
    return NULL;
}

static void test_a_thread_is_not_cancelled_while_it_has_a_slot_and_no_lease(void **state)
{
    (void)state;
    serve_pool(1);
    inherited = open_pq();
    backend_of(open_pq());
    struct slotbag_pq_lease lease;
    assert_null(thread_result(thread_running(work_with_a_cancel_pending, &lease)));
    backend_of(inherited);
}

static struct load {
    _Atomic bool is_over;
    _Atomic long answers;
    _Atomic long failures;
} * load;

static void ignore_notice(void *unused, const char *text)
{
    (void)unused, (void)text;
}

/* Each process marks its sessions, and must find no other's mark, nor get another's reply. */
static void *keep_asking(void *unused)
{
    char query[160];
    char mine[16];
    snprintf(mine, sizeof(mine), "%d", getpid());
    snprintf(query, sizeof(query),
             "select current_setting('application_name'), set_config('application_name', '%s', "
             "false), pg_sleep(0.0002)",
             mine);
    while (!load->is_over) {
        struct slotbag_pq_lease lease = borrowed_pq(inherited);
        PQsetNoticeProcessor(lease.conn, ignore_notice, NULL);
        PGresult *result = PQexec(lease.conn, query);
        if (PQntuples(result)) {
            assert_string_equal(PQgetvalue(result, 0, 0), lease.flags ? mine : "");
            assert_string_equal(PQgetvalue(result, 0, 1), mine);
        }
        ++*(PQntuples(result) ? &load->answers : &load->failures);
        PQclear(result);
        ASSERT_PQ(slotbag_pq_return(inherited, &lease));
    }
    return unused;
}

static pid_t start_worker(void)
{
    pid_t pid = fork_child();
    if (pid != 0)
        return pid;
    pthread_t second = thread_running(keep_asking, NULL);
    keep_asking(NULL);
    thread_result(second);
    _exit(0);
}

static void await_progress(void)
{
    long before = load->answers;
    EVENTUALLY(load->answers > before + 30);
}

static void test_workers_go_on_while_workers_the_daemon_and_the_server_are_killed(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){.connection_limit = 3});
    CREATE("p", "slots=3", format("%s?application_name=", server->setting), PATIENT);
    inherited = open_pq();
    load = shared_memory(sizeof(*load));
    pid_t workers[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        workers[i] = start_worker();
    for (int round = 0; round < 2 * WORKERS; round++) {
        await_progress();
        assert_false(has_exited(workers[round % WORKERS]));
        kill_process(workers[round % WORKERS]);
        workers[round % WORKERS] = start_worker();
    }
    EVENTUALLY(pool_number("p", "members") == 1 + WORKERS);
    await_progress();
    assert_int_equal(load->failures, 0);
    expect_within_limit(server);

    kill_process(daemon_pid());
    await_progress();
    daemon_pid();
    await_progress();
    stop_postgres(server, SIGQUIT);
    start_postgres_again(server);
    await_progress();
    load->is_over = true;
    for (int i = 0; i < WORKERS; i++)
        assert_int_equal(await_exit(workers[i]), 0);
    assert_in_range(load->failures, 0, 3);
}

static void test_the_example_counts_every_visit_on_four_connections(void **state)
{
    (void)state;
    struct postgres *server = start_postgres((struct postgres_options){.connection_limit = 4});
    succeeded(RUN(built("examples/postgres_workers"), server->uri));
    assert_string_equal(
        ask_postgres(server, "select count(*), count(distinct pid) from slotbag_visits"),
        "1600|16");
    assert_in_range(pool_number("postgres", "made"), 1, 4);
    expect_within_limit(server);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_forked_child_neither_meets_nor_ends_its_parents_sessions),
        TEST(test_mistakes_are_errors),
        TEST(test_the_members_variables_and_an_odd_directory_do_not_stop_it),
        TEST(test_a_revoked_lease_keeps_its_pgconn_until_it_is_returned),
        TEST(test_a_dead_holders_query_is_cancelled_and_its_locks_go),
        TEST(test_a_thread_is_not_cancelled_while_it_has_a_slot_and_no_lease),
        TEST(test_workers_go_on_while_workers_the_daemon_and_the_server_are_killed),
        TEST(test_the_example_counts_every_visit_on_four_connections),
    };
    return RUN_ONCE(tests);
}
