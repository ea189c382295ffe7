/* libpq on a lease of the pool "p", by way of the login socket and nothing else of ours. */
#ifndef TEST_POSTGRES_DRIVER_H
#define TEST_POSTGRES_DRIVER_H

#include <fcntl.h>
#include <libpq-fe.h>

#include "tests/support/connections.h"
#include "tests/support/expect.h"
#include "tests/support/postgres.h"

#define LONG_QUERY "select pg_advisory_lock(7), pg_sleep(600)"

static inline char *login_options(struct slotbag *pool, const struct slotbag_lease *lease)
{
    char options[SLOTBAG_POSTGRES_OPTIONS_SIZE];
    ASSERT_OK(slotbag_postgres_options(pool, lease, PQlibVersion(), options, sizeof(options)));
    return format("%s", options);
}

static inline void ignore_notice(void *unused, const char *text)
{
    (void)unused, (void)text;
}

/* NULL if the daemon refuses. */
static inline PGconn *try_driver(struct slotbag *pool, const struct slotbag_lease *lease)
{
    PGconn *driver = PQconnectdb(login_options(pool, lease));
    PQsetNoticeProcessor(driver, ignore_notice, NULL);
    if (PQstatus(driver) == CONNECTION_OK && dup3(lease->fd, PQsocket(driver), O_CLOEXEC) >= 0 &&
        fcntl(lease->fd, F_SETFL, O_NONBLOCK) == 0)
        return driver;
    PQfinish(driver);
    return NULL;
}

/* Leaves the connection open. */
static inline void drop_driver(void *driver)
{
    SB_AUTO_CLOSE int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    dup2(nothing, PQsocket(driver));
    PQfinish(driver);
}

/* It lasts until the test ends. */
static inline PGconn *driver_for(struct slotbag *pool, struct slotbag_lease lease)
{
    PGconn *driver = try_driver(pool, &lease);
    assert_non_null(driver);
    at_test_end(drop_driver, driver);
    return driver;
}

static inline PGconn *borrowed_driver(struct slotbag *pool)
{
    return driver_for(pool, borrowed(pool));
}

/* The first value, or the error, of the query that was sent. */
static inline char *outcome_of(PGconn *driver)
{
    char *text = NULL;
    for (PGresult *result = NULL; (result = PQgetResult(driver)); PQclear(result))
        text = format("%s",
                      PQntuples(result) ? PQgetvalue(result, 0, 0) : PQresultErrorMessage(result));
    return text ? text : format("%s", PQerrorMessage(driver));
}

static inline char *query(PGconn *driver, const char *statement)
{
    PQsendQuery(driver, statement);
    return outcome_of(driver);
}

static inline void finish_driver(void *driver)
{
    PQfinish(driver);
}

/* The superuser's own connection, until the test ends. */
static inline PGconn *admin_of(const struct postgres *server)
{
    PGconn *admin = PQconnectdb(
        format("host=%s port=%u user=admin dbname=shop", server->directory, server->address.port));
    at_test_end(finish_driver, admin);
    assert_int_equal(PQstatus(admin), CONNECTION_OK);
    return admin;
}

/* How many back ends of "app" meet the condition. */
static inline long backends(PGconn *admin, const char *condition)
{
    return strtol(query(admin, format("select count(*) from pg_stat_activity where usename = "
                                      "'app' and %s",
                                      condition)),
                  NULL, 10);
}

#define SLEEPING "wait_event = 'PgSleep'"

#endif
