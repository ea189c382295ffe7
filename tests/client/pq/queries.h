/* What the suites of libslotbag-pq share. All here, since only they link libpq. */
#ifndef TEST_QUERIES_H
#define TEST_QUERIES_H

#include <slotbag-pq.h>

#include "tests/support/connections.h"
#include "tests/support/expect.h"
#include "tests/support/postgres.h"

#define ASSERT_PQ(call) assert_pq(call, __FILE__, __LINE__)
static inline void assert_pq(int rc, const char *file, int line)
{
    if (rc < 0)
        fail_msg("%s:%d: %s: %s", file, line, strerrorname_np(-rc), slotbag_pq_errmsg());
}

/* The pool "p", for a role that may have no more connections than it has slots. */
static inline struct postgres *serve_pool(unsigned slots)
{
    struct postgres *server = start_postgres((struct postgres_options){.connection_limit = slots});
    CREATE("p", format("slots=%u", slots), server->setting, PATIENT);
    return server;
}

static inline void close_pq(void *pool)
{
    slotbag_pq_close(pool);
}

/* Closed when the test ends. Each handle is a member, as another process would be. */
static inline struct slotbag_pq *open_pq(void)
{
    struct slotbag_pq *pool = NULL;
    ASSERT_PQ(slotbag_pq_open("p", NULL, &pool));
    at_test_end(close_pq, pool);
    return pool;
}

static inline struct slotbag_pq_lease borrowed_pq(struct slotbag_pq *pool)
{
    struct slotbag_pq_lease lease = {0};
    ASSERT_PQ(slotbag_pq_borrow(pool, DEADLINE_MS, &lease));
    return lease;
}

/* Frees the result. Gives its first value, or its SQLSTATE if it failed, or else its status. */
static inline const char *outcome(PGresult *result)
{
    const char *state = PQresultErrorField(result, PG_DIAG_SQLSTATE);
    const char *text = format("%s", PQntuples(result) ? PQgetvalue(result, 0, 0)
                                    : state           ? state
                                                      : PQresStatus(PQresultStatus(result)));
    PQclear(result);
    return text;
}

#define DONE "PGRES_COMMAND_OK"
#define ASK(conn, statement) outcome(PQexec(conn, statement))
#define EXPECT_ANSWER(conn, statement, answer) assert_string_equal(ASK(conn, statement), answer)

/* The back end, as a new lease finds it. */
static inline int backend_of(struct slotbag_pq *pool)
{
    struct slotbag_pq_lease lease = borrowed_pq(pool);
    int pid = PQbackendPID(lease.conn);
    EXPECT_ANSWER(lease.conn, "select pg_backend_pid()", format("%d", pid));
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
    return pid;
}

static inline void await_sleeping_query(const struct postgres *server)
{
    EVENTUALLY(
        *ask_postgres(server, "select 1 from pg_stat_activity where wait_event = 'PgSleep'"));
}

static inline void expect_within_limit(const struct postgres *server)
{
    assert_null(strstr(read_file(server->log), "too many connections"));
}

#endif
