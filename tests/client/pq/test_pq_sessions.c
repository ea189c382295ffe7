/* A lent PGconn does all that any other does, and has nothing of another member's session. */
#include <poll.h>
#include <signal.h>

#include "tests/client/pq/queries.h"

static void copy_in_and_out(PGconn *conn)
{
    EXPECT_ANSWER(conn, "copy t from stdin", "PGRES_COPY_IN");
    for (int row = 0; row < 50000; row++) /* more than the socket holds */
        assert_int_equal(PQputCopyData(conn, "00000007\n", 9), 1);
    assert_int_equal(PQputCopyEnd(conn, NULL), 1);
    assert_string_equal(outcome(PQgetResult(conn)), DONE);
    EXPECT_ANSWER(conn, "copy t to stdout", "PGRES_COPY_OUT");
    int rows = 0;
    for (char *row = NULL; PQgetCopyData(conn, &row, false) > 0; rows++)
        PQfreemem(row);
    assert_int_equal(rows, 50000);
}

static void run_a_pipeline(PGconn *conn)
{
    assert_true(PQenterPipelineMode(conn));
    for (int i = 0; i < 3; i++)
        assert_true(PQsendQueryPrepared(conn, "twice", 1, (const char *[]){format("%d", i)}, NULL,
                                        NULL, 0));
    assert_true(PQpipelineSync(conn));
    for (int i = 0; i < 3; i++) {
        assert_string_equal(outcome(PQgetResult(conn)), format("%d", 2 * i));
        assert_null(PQgetResult(conn));
    }
    assert_string_equal(outcome(PQgetResult(conn)), "PGRES_PIPELINE_SYNC");
    assert_true(PQexitPipelineMode(conn));
}

static void count_notice(void *count, const char *text)
{
    *(int *)count += strstr(text, "hello") != NULL;
}

static void use_everything(const struct postgres *server, struct slotbag_pq *pool)
{
    struct slotbag_pq_lease lease = borrowed_pq(pool);
    PGconn *conn = lease.conn;
    assert_string_equal(PQuser(conn), "app");
    assert_string_equal(PQdb(conn), "shop");
    EXPECT_ANSWER(conn, "show server_version_num", format("%d", PQserverVersion(conn)));
    EXPECT_ANSWER(conn, "begin; create temporary table t (n int); commit", DONE);
    copy_in_and_out(conn);
    EXPECT_ANSWER(conn, "begin; declare c cursor for select n from t; fetch c", "7");
    EXPECT_ANSWER(conn, "select 1 / 0", "22012");
    EXPECT_ANSWER(conn, "rollback", DONE);
    assert_string_equal(outcome(PQprepare(conn, "twice", "select 2 * $1::int", 0, NULL)), DONE);
    run_a_pipeline(conn);
    int notices = 0;
    PQsetNoticeProcessor(conn, count_notice, &notices);
    EXPECT_ANSWER(conn, "do $$ begin raise notice 'hello'; end $$", DONE);
    assert_int_equal(notices, 1);
    assert_int_equal(PQsetnonblocking(conn, true), 0);
    ASSERT_PQ(slotbag_pq_return(pool, &lease));

    lease = borrowed_pq(pool);
    assert_int_equal(lease.flags, SLOTBAG_SAME_HOLDER);
    assert_false(PQisnonblocking(conn));
    assert_ptr_not_equal(PQsetNoticeProcessor(conn, NULL, NULL), count_notice);
    assert_true(PQsendQuery(conn, "select pg_sleep(1000)"));
    await_sleeping_query(server);
    char error[256] = "";
    PGcancel *cancel = PQgetCancel(conn);
    assert_true(PQcancel(cancel, error, sizeof(error)));
    PQfreeCancel(cancel);
    assert_string_equal(outcome(PQgetResult(conn)), "57014");
    EXPECT_ANSWER(conn, "select count(*) from t", "50000");
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
}

static void test_all_of_libpq_works_with_and_without_tls(void **state)
{
    (void)state;
    struct postgres *server =
        start_postgres((struct postgres_options){.connection_limit = 2, .tls = true});
    static const char *const modes[] = {"disable", "require"};
    for (size_t i = 0; i < SB_LENGTH(modes); i++) {
        CREATE(modes[i], "slots=1", format("%s?sslmode=%s", server->setting, modes[i]), PATIENT);
        struct slotbag_pq *pools[2] = {NULL};
        ASSERT_PQ(slotbag_pq_open(modes[i], NULL, &pools[0]));
        ASSERT_PQ(slotbag_pq_open(modes[i], NULL, &pools[1]));
        backend_of(pools[0]);
        use_everything(server, pools[1]);
        slotbag_pq_close(pools[0]);
        slotbag_pq_close(pools[1]);
    }
    expect_within_limit(server);
}

static const struct {
    const char *leave;
    const char *ask;
    const char *if_kept;
    const char *if_cleared;
} leftovers[] = {
    {"select set_config('work_mem', '77kB', false)", "show work_mem", "77kB", "4MB"},
    {"create temporary table mine ()", "select count(*) from mine", "0", "42P01"},
    {"select pg_advisory_lock(1)", "select count(*) from pg_locks where locktype = 'advisory'", "1",
     "0"},
    {"listen news", "select count(*) from pg_listening_channels()", "1", "0"},
    {"declare c cursor with hold for select 5", "fetch c", "5", "34000"},
    {"prepare q as select 6", "execute q", "6", "26000"},
    {"set role pg_monitor", "select current_user", "pg_monitor", "app"},
};

static void expect_leftovers(struct slotbag_pq *pool, bool kept)
{
    struct slotbag_pq_lease lease = borrowed_pq(pool);
    assert_int_equal(lease.flags, kept ? SLOTBAG_SAME_HOLDER : 0);
    PGnotify *notification = PQnotifies(lease.conn);
    assert_int_equal(notification != NULL, kept);
    PQfreemem(notification);
    for (size_t i = SB_LENGTH(leftovers); i-- > 0;) {
        EXPECT_ANSWER(lease.conn, leftovers[i].ask,
                      kept ? leftovers[i].if_kept : leftovers[i].if_cleared);
        EXPECT_ANSWER(lease.conn, "reset role", DONE);
    }
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
}

static void leave_everything(struct slotbag_pq *pool)
{
    struct slotbag_pq_lease lease = borrowed_pq(pool);
    for (size_t i = 0; i < SB_LENGTH(leftovers); i++)
        ASK(lease.conn, leftovers[i].leave);
    EXPECT_ANSWER(lease.conn, "notify news, 'one'; notify news, 'two'", DONE);
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
}

static void test_a_session_lasts_until_another_member_has_the_connection(void **state)
{
    (void)state;
    ask_postgres(serve_pool(1), "grant pg_monitor to app");
    struct slotbag_pq *first = open_pq();
    struct slotbag_pq *second = open_pq();
    int backend = backend_of(first);
    leave_everything(first);
    expect_leftovers(first, true);
    expect_leftovers(second, false);
    expect_leftovers(first, false); /* whose PGconn had a notification queued */
    leave_everything(first);
    expect_leftovers(second, false);

    struct slotbag *plain = open_pool("p");
    leave_everything(first);
    struct slotbag_lease lease = borrowed(plain);
    ASSERT_OK(slotbag_return(plain, &lease));
    expect_leftovers(first, false);
    assert_int_equal(backend_of(first), backend);
}

static const char *const reported[] = {
    "client_encoding",  "standard_conforming_strings",  "TimeZone", "DateStyle", "IntervalStyle",
    "application_name", "default_transaction_read_only"};

static void expect_libpq_to_agree(struct slotbag_pq *pool, const char *escaped)
{
    struct slotbag_pq_lease lease = borrowed_pq(pool);
    char text[8];
    PQescapeStringConn(lease.conn, text, "\\", 1, NULL);
    assert_string_equal(text, escaped);
    assert_string_equal(pg_encoding_to_char(PQclientEncoding(lease.conn)), "UTF8");
    for (size_t i = 0; i < SB_LENGTH(reported); i++) {
        const char *believed = format("%s", PQparameterStatus(lease.conn, reported[i]));
        EXPECT_ANSWER(lease.conn, format("show \"%s\"", reported[i]), believed);
    }
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
}

static void test_libpq_knows_the_servers_parameters_whoever_heard_them_change(void **state)
{
    (void)state;
    struct postgres *server = serve_pool(1);
    struct slotbag_pq *first = open_pq();
    struct slotbag_pq *second = open_pq();
    int backend = backend_of(first);
    for (int round = 0; round < 2; round++) {
        struct slotbag_pq_lease lease = borrowed_pq(first);
        EXPECT_ANSWER(lease.conn,
                      "set client_encoding = 'SJIS'; set standard_conforming_strings = off;"
                      "set timezone = 'Asia/Tokyo'; set datestyle = german; set intervalstyle = "
                      "iso_8601; set application_name = x; set default_transaction_read_only = on",
                      DONE);
        ASSERT_PQ(slotbag_pq_return(first, &lease));
        expect_libpq_to_agree(second, "\\");
        expect_libpq_to_agree(first, "\\");
    }

    struct slotbag_pq_lease lease = borrowed_pq(second);
    ask_postgres(server, "alter system set standard_conforming_strings = off");
    ask_postgres(server, "select pg_reload_conf()");
    EVENTUALLY(strcmp(ASK(lease.conn, "show standard_conforming_strings"), "off") == 0);
    ASSERT_PQ(slotbag_pq_return(second, &lease));
    expect_libpq_to_agree(first, "\\\\");
    assert_int_equal(backend_of(first), backend);
}

static void test_a_return_rolls_back_or_discards_what_is_unfinished(void **state)
{
    (void)state;
    struct postgres *server = serve_pool(1);
    ask_postgres(server, "create table t (n int); grant all on t to app");
    struct slotbag_pq *pool = open_pq();
    enum {
        WAIT,
        SEND,
        PIPELINE
    };
    static const struct {
        const char *statement;
        int how;
        bool is_kept;
    } cases[] = {
        {"begin; insert into t values (1)", WAIT, true},
        {"begin; insert into t values (1); select 1 / 0", WAIT, true},
        {"copy t from stdin", WAIT, false},
        {"copy (select generate_series(1, 1000000)) to stdout", WAIT, false},
        {"select pg_terminate_backend(pg_backend_pid())", WAIT, false},
        {"begin; insert into t values (1); select pg_sleep(1000)", SEND, false},
        {"insert into t values (1)", PIPELINE, false},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct slotbag_pq_lease lease = borrowed_pq(pool);
        PGconn *conn = lease.conn;
        int backend = PQbackendPID(conn);
        if (cases[i].how == WAIT) {
            ASK(conn, cases[i].statement);
        } else if (cases[i].how == SEND) {
            assert_true(PQsendQuery(conn, cases[i].statement));
            await_sleeping_query(server);
        } else {
            assert_true(PQenterPipelineMode(conn) &&
                        PQsendQueryParams(conn, cases[i].statement, 0, NULL, NULL, NULL, NULL, 0) &&
                        PQsendFlushRequest(conn));
            assert_string_equal(outcome(PQgetResult(conn)), DONE);
            assert_null(PQgetResult(conn));
        }
        ASSERT_PQ(slotbag_pq_return(pool, &lease));
        assert_int_equal(backend_of(pool) == backend, cases[i].is_kept);
        lease = borrowed_pq(pool);
        assert_int_equal(PQtransactionStatus(lease.conn), PQTRANS_IDLE);
        EXPECT_ANSWER(lease.conn, "select count(*) from t", "0");
        ASSERT_PQ(slotbag_pq_return(pool, &lease));
    }
    expect_within_limit(server);
}

static void send_message(int fd, char type, const char *body, size_t length)
{
    char header[] = {type, 0, 0, 0, (char)(length + 4)};
    assert_int_equal(send(fd, header, sizeof(header), MSG_MORE), sizeof(header));
    assert_int_equal(send(fd, body, length, 0), length);
}

/* Reads until a byte of this type has come. */
static void read_until(int fd, char type)
{
    char reply[4096];
    ssize_t got = 0;
    do {
        assert_true(await_poll_event(fd, POLLIN));
        assert_true((got = recv(fd, reply, sizeof(reply), 0)) > 0);
    } while (!memmem(reply, (size_t)got, (char[]){type, 0, 0, 0}, 4));
}

static void send_unsynced(int fd, const char *statement)
{
    char parse[100] = "";
    snprintf(parse + 1, sizeof(parse) - 3, "%s", statement);
    send_message(fd, 'P', parse, strlen(statement) + 4);
    send_message(fd, 'B', (char[8]){0}, 8);
    send_message(fd, 'E', (char[5]){0}, 5);
    send_message(fd, 'H', "", 0);
}

static void test_nothing_that_a_plain_borrower_leaves_is_missed(void **state)
{
    (void)state;
    struct postgres *server = serve_pool(1);
    ask_postgres(server, "create table t (n int); grant all on t to app");
    struct slotbag_pq *pool = open_pq();
    struct slotbag *plain = open_pool("p");
    static const struct {
        const char *statement;
        bool is_unsynced;
        char read_until;
    } cases[] = {
        {"set work_mem = '77kB'", false, 'Z'},
        {"set statement_timeout = 1", false, 'Z'},
        {"begin; insert into t values (1)", false, 'Z'},
        {"begin; select 1 / 0", false, 'Z'},
        {"copy t from stdin", false, 'G'},
        {"set work_mem = '77kB'; select pg_sleep(0.05)", false, 0},
        {"insert into t values (1)", true, 'C'},
    };
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct slotbag_lease raw = borrowed(plain);
        if (cases[i].is_unsynced)
            send_unsynced(raw.fd, cases[i].statement);
        else
            send_message(raw.fd, 'Q', cases[i].statement, strlen(cases[i].statement) + 1);
        if (cases[i].read_until)
            read_until(raw.fd, cases[i].read_until);
        ASSERT_OK(slotbag_return(plain, &raw));
        struct slotbag_pq_lease lease = borrowed_pq(pool);
        EXPECT_ANSWER(lease.conn, "show work_mem", "4MB");
        assert_int_equal(PQtransactionStatus(lease.conn), PQTRANS_IDLE);
        EXPECT_ANSWER(lease.conn, "select count(*) from t", "0");
        ASSERT_PQ(slotbag_pq_return(pool, &lease));
    }

    /* The server never answers a reset that it takes for the rest of this. */
    struct slotbag_lease raw = borrowed(plain);
    assert_int_equal(send(raw.fd, "Q\0\0\x10\0", 5, 0), 5);
    ASSERT_OK(slotbag_return(plain, &raw));
    assert_int_equal(slotbag_pq_borrow(pool, 1, &(struct slotbag_pq_lease){0}), -ETIMEDOUT);
    ASSERT_CONTAINS(slotbag_pq_errmsg(), "cannot clear the last holder's session");
    backend_of(pool);
    expect_within_limit(server);
}

static void test_a_reset_can_be_resumed_but_not_left_to_the_next_holder(void **state)
{
    (void)state;
    serve_pool(1);
    struct slotbag_pq *pool = open_pq();
    struct slotbag *adapter = open_pool("p");
    int backend = backend_of(pool);
    const char *parameters = NULL;

    struct slotbag_lease lease = borrowed(adapter);
    ASSERT_OK(slotbag_return(adapter, &lease)); /* without a reset */
    lease = borrowed(adapter);
    stop_process(backend);
    assert_int_equal(slotbag_postgres_reset(adapter, &lease, 0, &parameters), -EAGAIN);
    assert_int_equal(slotbag_postgres_reset(adapter, &lease, 1, &parameters), -ETIMEDOUT);
    continue_process(backend);
    ASSERT_OK(slotbag_postgres_reset(adapter, &lease, DEADLINE_MS, &parameters));
    assert_memory_equal(parameters, "client_encoding\0UTF8", sizeof("client_encoding\0UTF8"));
    ASSERT_OK(slotbag_postgres_reset(adapter, &lease, 0, &parameters));
    assert_null(parameters);
    ASSERT_OK(slotbag_return(adapter, &lease));
    assert_int_equal(slotbag_postgres_reset(adapter, &lease, 0, &parameters), -ESTALE);
    assert_int_equal(backend_of(pool), backend);

    lease = borrowed(adapter);
    stop_process(backend);
    assert_int_equal(slotbag_postgres_reset(adapter, &lease, 0, &parameters), -EAGAIN);
    ASSERT_OK(slotbag_return(adapter, &lease));
    lease = borrowed(adapter);
    assert_int_equal(slotbag_postgres_reset(adapter, &lease, 0, &parameters), -ECONNRESET);
    ASSERT_OK(slotbag_return(adapter, &lease));
    continue_process(backend);
    assert_int_not_equal(backend_of(pool), backend);
}

static const char *answer_to(struct slotbag_pq *pool, const char *statement)
{
    struct slotbag_pq_lease lease = borrowed_pq(pool);
    const char *answer = ASK(lease.conn, statement);
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
    return answer;
}

static void test_a_random_seed_does_not_reach_another_member(void **state)
{
    (void)state;
    serve_pool(1);
    struct slotbag_pq *first = open_pq();
    struct slotbag_pq *second = open_pq();
    int backend = backend_of(first);
    const char *numbers[2];
    for (size_t i = 0; i < SB_LENGTH(numbers); i++) {
        answer_to(first, "select setseed(0.5)");
        numbers[i] = answer_to(second, "select random()");
    }
    assert_string_not_equal(numbers[0], numbers[1]);
    assert_int_equal(backend_of(second), backend);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_all_of_libpq_works_with_and_without_tls),
        TEST(test_a_session_lasts_until_another_member_has_the_connection),
        TEST(test_libpq_knows_the_servers_parameters_whoever_heard_them_change),
        TEST(test_a_return_rolls_back_or_discards_what_is_unfinished),
        TEST(test_nothing_that_a_plain_borrower_leaves_is_missed),
        TEST(test_a_reset_can_be_resumed_but_not_left_to_the_next_holder),
        TEST(test_a_random_seed_does_not_reach_another_member),
    };
    return RUN_ONCE(tests);
}
