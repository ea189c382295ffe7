/*
 * Sixteen forked workers share four connections to PostgreSQL.
 *
 *     cc postgres_workers.c $(pkg-config --cflags --libs slotbag-pq) -o postgres_workers
 *     ./postgres_workers postgresql://app@db.example/shop
 */
#include <slotbag-pq.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORKERS 16
#define ROUNDS 100

static bool complain(const char *cause)
{
    fprintf(stderr, "postgres_workers: %s\n", cause);
    return false;
}

static bool succeeded(PGresult *result)
{
    bool ok = PQresultStatus(result) == PGRES_COMMAND_OK || complain(PQresultErrorMessage(result));
    PQclear(result);
    return ok;
}

static bool make_table(struct slotbag_pq *pool)
{
    struct slotbag_pq_lease lease;
    if (slotbag_pq_borrow(pool, 10000, &lease) < 0)
        return complain(slotbag_pq_errmsg());
    bool made =
        succeeded(PQexec(lease.conn, "set client_min_messages = warning;"
                                     "create table if not exists slotbag_visits (pid int)"));
    slotbag_pq_return(pool, &lease);
    return made;
}

static bool count_visit(struct slotbag_pq *pool, const char *pid)
{
    struct slotbag_pq_lease lease;
    if (slotbag_pq_borrow(pool, 10000, &lease) < 0)
        return complain(slotbag_pq_errmsg());

    /* The statement lasts until another process has had the connection. */
    PGconn *conn = lease.conn;
    bool prepared =
        lease.flags & SLOTBAG_SAME_HOLDER ||
        succeeded(PQprepare(conn, "visit", "insert into slotbag_visits values ($1)", 0, NULL));
    bool counted = prepared && succeeded(PQexecPrepared(conn, "visit", 1, &pid, NULL, NULL, 0));

    /* This is right after a failure too: it rolls back, or discards what is broken. */
    slotbag_pq_return(pool, &lease);
    return counted;
}

static int work(struct slotbag_pq *pool)
{
    char pid[16];
    snprintf(pid, sizeof(pid), "%d", getpid());
    int round = 0;
    while (round < ROUNDS && count_visit(pool, pid))
        round++;
    slotbag_pq_close(pool);
    return round < ROUNDS;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return !complain("give the server's address, as postgresql://USER@HOST/DATABASE");

    char address[1024];
    snprintf(address, sizeof(address), "connect=%s", argv[1]);
    if (slotbag_create("postgres", (const char *[]){address, "slots=4", NULL}) < 0)
        return !complain(slotbag_errmsg());
    if (slotbag_warning())
        complain(slotbag_warning());
    struct slotbag_pq *pool = NULL;
    if (slotbag_pq_open("postgres", NULL, &pool) < 0)
        return !complain(slotbag_pq_errmsg());

    /* The handle goes on working in each child. */
    int workers = make_table(pool) ? WORKERS : 0;
    for (int worker = 0; worker < workers; worker++)
        if (fork() == 0)
            _exit(work(pool));
    int finished = 0;
    for (int status = 0; wait(&status) > 0;)
        finished += status == 0;

    slotbag_pq_close(pool);
    printf("%d of %d workers counted %d visits each\n", finished, WORKERS, ROUNDS);
    return finished != WORKERS;
}
