#include "client/pq/driver.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/stat.h>

#include "client/pq/errmsg.h"
#include "client/pq/no_cancel.h"
#include "common/cleanup.h"
#include "common/clock.h"
#include "common/strerror.h"

#define NO_LOGIN "cannot set up libpq for a connection"

static ino_t socket_inode(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

static bool await(const PGconn *conn, short event, int64_t deadline_ns)
{
    struct pollfd socket = {.fd = PQsocket(conn), .events = event};
    int ready = 0;
    do
        ready = poll(&socket, 1, sb_ms_until(deadline_ns));
    while (ready < 0 && errno == EINTR);
    return ready > 0;
}

/* A user or a database that is NULL is left as the options have it. */
static int log_in(const char *options, const char *user, const char *database, int64_t deadline_ns,
                  PGconn **conn)
{
    *conn = PQconnectStartParams((const char *[]){"dbname", "user", "dbname", NULL},
                                 (const char *[]){options, user, database, NULL}, true);
    if (!*conn)
        return sb_pq_fail(-ENOMEM, NO_LOGIN, "out of memory");
    PostgresPollingStatusType state =
        PQstatus(*conn) == CONNECTION_BAD ? PGRES_POLLING_FAILED : PGRES_POLLING_WRITING;
    while (state == PGRES_POLLING_WRITING || state == PGRES_POLLING_READING) {
        if (!await(*conn, state == PGRES_POLLING_READING ? POLLIN : POLLOUT, deadline_ns))
            return sb_pq_fail(-ETIMEDOUT, NO_LOGIN, "the daemon does not answer");
        state = PQconnectPoll(*conn);
    }
    if (state == PGRES_POLLING_OK)
        return 0;
    if (strstr(PQerrorMessage(*conn), "is not a PostgreSQL pool"))
        return sb_pq_fail(-EINVAL, NO_LOGIN, "this is not a PostgreSQL pool");
    return sb_pq_fail(-ECONNRESET, NO_LOGIN, PQerrorMessage(*conn));
}

/* PQuser() and PQdb() give what libpq was asked for, and only a first login can tell us that. */
static int log_in_by_real_names(const char *options, int timeout_ms, PGconn **conn)
{
    int64_t deadline_ns = sb_now_ns() + timeout_ms * SB_MS;
    PGconn *first = NULL;
    int rc = log_in(options, NULL, NULL, deadline_ns, &first);
    if (rc == 0)
        rc = log_in(options, PQparameterStatus(first, "slotbag.user"),
                    PQparameterStatus(first, "slotbag.dbname"), deadline_ns, conn);
    PQfinish(first);
    return rc;
}

static int attach(const struct sb_pq_driver *driver)
{
    return dup3(driver->lease.fd, PQsocket(driver->conn), O_CLOEXEC) < 0
               ? sb_pq_fail(-ECONNRESET, NO_LOGIN, strerrordesc_np(errno))
               : 0;
}

int sb_pq_driver_new(struct slotbag *pool, const struct slotbag_lease *lease, int timeout_ms,
                     struct sb_pq_driver **driver)
{
    char options[SLOTBAG_POSTGRES_OPTIONS_SIZE];
    int rc = slotbag_postgres_options(pool, lease, PQlibVersion(), options, sizeof(options));
    if (rc < 0)
        return sb_pq_pass_on(rc);
    struct sb_pq_driver *made = malloc(sizeof(*made));
    if (!made)
        return sb_pq_fail(-ENOMEM, NO_LOGIN, "out of memory");
    *made = (struct sb_pq_driver){.inode = socket_inode(lease->fd), .lease = *lease};
    rc = log_in_by_real_names(options, timeout_ms, &made->conn);
    if (rc == 0)
        rc = attach(made);
    if (rc < 0) {
        PQfinish(made->conn);
        free(made);
        return rc;
    }
    made->notice_receiver = PQsetNoticeReceiver(made->conn, NULL, NULL);
    made->notice_processor = PQsetNoticeProcessor(made->conn, NULL, NULL);
    *driver = made;
    return 0;
}

/* libpq has no call that sets a parameter, so it reads a report of it from another socket. */
static int correct(const struct sb_pq_driver *driver, const char *name, size_t length)
{
    SB_AUTO_FREE char *list = calloc(1, length + 1);
    if (!list)
        return sb_pq_fail(-ENOMEM, NO_LOGIN, "out of memory");
    memcpy(list, name, length);
    int rc = slotbag_postgres_tell(PQsocket(driver->conn), list);
    if (rc < 0)
        return sb_pq_pass_on(rc);
    if (!PQconsumeInput(driver->conn) || PQisBusy(driver->conn))
        return sb_pq_fail(-ECONNRESET, NO_LOGIN, PQerrorMessage(driver->conn));
    return attach(driver);
}

int sb_pq_driver_begin_session(struct sb_pq_driver *driver, const char *parameters)
{
    for (PGnotify *queued = NULL; (queued = PQnotifies(driver->conn));)
        PQfreemem(queued);
    int rc = 0;
    for (const char *name = parameters; rc == 0 && *name;) {
        const char *value = name + strlen(name) + 1;
        const char *next = value + strlen(value) + 1;
        const char *believed = PQparameterStatus(driver->conn, name);
        if (believed && strcmp(believed, value) != 0)
            rc = correct(driver, name, (size_t)(next - name));
        name = next;
    }
    return rc;
}

/* PQexec() would wait without limit for a server that has stopped. */
static void roll_back(PGconn *conn, int timeout_ms)
{
    NO_CANCEL;
    int64_t deadline_ns = sb_now_ns() + timeout_ms * SB_MS;
    PGresult *result = NULL;
    if (!PQsendQuery(conn, "ROLLBACK"))
        return;
    do {
        PQclear(result);
        while (PQisBusy(conn))
            if (!await(conn, POLLIN, deadline_ns) || !PQconsumeInput(conn))
                return;
    } while ((result = PQgetResult(conn)));
}

bool sb_pq_driver_make_idle(struct sb_pq_driver *driver, int timeout_ms)
{
    PGconn *conn = driver->conn;
    /* These point into the holder's memory. */
    PQsetNoticeReceiver(conn, driver->notice_receiver, NULL);
    PQsetNoticeProcessor(conn, driver->notice_processor, NULL);
    PQuntrace(conn);
    /* A pipeline that has had no Sync is in a transaction that libpq does not know of. */
    if (PQpipelineStatus(conn) != PQ_PIPELINE_OFF)
        return false;
    if (PQtransactionStatus(conn) == PQTRANS_INTRANS ||
        PQtransactionStatus(conn) == PQTRANS_INERROR)
        roll_back(conn, timeout_ms);
    return PQtransactionStatus(conn) == PQTRANS_IDLE && PQsetnonblocking(conn, false) == 0;
}

/* False if PQfinish() would end the server's session, or close what is no longer ours. */
static bool detach(const struct sb_pq_driver *driver)
{
    int fd = PQsocket(driver->conn);
    if (fd < 0)
        return true;
    if (socket_inode(fd) != driver->inode)
        return false;
    if (slotbag_postgres_tell(fd, "") == 0)
        return true;
    close(fd);
    return false;
}

void sb_pq_driver_free(struct sb_pq_driver *driver)
{
    if (detach(driver))
        PQfinish(driver->conn);
    free(driver);
}

void sb_pq_driver_abandon(struct sb_pq_driver *driver)
{
    detach(driver);
    free(driver);
}
