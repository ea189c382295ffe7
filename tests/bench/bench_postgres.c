/* SPDX-License-Identifier: MIT */
/*
 * `select 1` through libpq, one query at a time. Workers each have a connection of their own to the
 * server, or one to PgBouncer, or borrow one from slotbag for each query. PgBouncer and slotbag get
 * four connections to the server. Only slotbag resets a session when it passes to another worker:
 * in transaction mode PgBouncer leaves it as it is. requests.h defines the figures.
 */
#include <err.h>
#include <slotbag-pq.h>
#include <string.h>

#include "bench.h"
#include "bench_postgres_servers.h"
#include "comparison.h"
#include "daemon.h"
#include "os.h"
#include "requests.h"
#include "target.h"

#define CONNECTIONS 4

enum {
    SLOTBAG,
    PRIVATE,
    PROXY,
    PATH_COUNT
};

/* This worker's. */
static struct slotbag_pq *pool;
static PGconn *own_connection;

static void must_pq(int result)
{
    if (result < 0)
        errx(EXIT_FAILURE, "%s", slotbag_pq_errmsg());
}

static void select_one(PGconn *conn)
{
    PGresult *result = PQexec(conn, "select 1");

    if (PQntuples(result) != 1 || strcmp(PQgetvalue(result, 0, 0), "1") != 0)
        errx(EXIT_FAILURE, "select 1: %s", PQerrorMessage(conn));
    PQclear(result);
}

static void join_pool(void *daemon)
{
    daemon_select(daemon);
    must_pq(slotbag_pq_open("postgres", NULL, &pool));
}

static void select_on_lease(void *daemon)
{
    struct slotbag_pq_lease lease;

    (void)daemon;
    must_pq(slotbag_pq_borrow(pool, -1, &lease));
    select_one(lease.conn);
    must_pq(slotbag_pq_return(pool, &lease));
}

static void dial(void *options)
{
    own_connection = PQconnectdb(options);
    select_one(own_connection);
}

static void select_on_own_connection(void *options)
{
    (void)options;
    select_one(own_connection);
}

static void create_pool(const struct daemon *daemon, const char *options)
{
    SB_AUTO_FREE char *address = format("connect=%s", options);
    SB_AUTO_FREE char *slots = format("slots=%u", CONNECTIONS);
    SB_AUTO_FREE char *min_idle = format("min_idle=%u", CONNECTIONS);

    daemon_select(daemon);
    must(slotbag_create("postgres", (const char *[]){address, slots, min_idle, NULL}));
}

static void compare(const char *title, struct workload workload, bool tls,
                    struct candidate results[])
{
    struct postgres_servers servers = postgres_servers_start(CONNECTIONS, tls);
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    struct requester paths[PATH_COUNT] = {
        [SLOTBAG] = {join_pool, select_on_lease, daemon},
        [PRIVATE] = {dial, select_on_own_connection, servers.direct},
        [PROXY] = {dial, select_on_own_connection, servers.through_proxy},
    };

    if (!servers.why_no_server)
        create_pool(daemon, servers.direct);
    workload.slots = CONNECTIONS;
    results[SLOTBAG] =
        (struct candidate){.name = "slotbag", servers.why_no_server, &paths[SLOTBAG]};
    results[PRIVATE] =
        (struct candidate){.name = "a connection each", servers.why_no_server, &paths[PRIVATE]};
    results[PROXY] = (struct candidate){.name = "PgBouncer", servers.why_no_proxy, &paths[PROXY]};
    comparison_run(&(struct comparison){.title = title,
                                        .figures = REQUEST_FIGURES,
                                        .rounds = 5,
                                        .measure = measure_requests,
                                        .conditions = &workload},
                   results, PATH_COUNT);
    daemon_stop(daemon);
    postgres_servers_stop(&servers);
}

static double slotbag_over(const struct candidate results[], int path)
{
    return results[SLOTBAG].median[REQUESTS_A_SECOND] / results[path].median[REQUESTS_A_SECOND];
}

/* The warm-up lets every worker get every connection from the daemon, and earn its turns. */
static const struct workload one = {.workers = 1, .warm_up_ms = 20, .round_ms = 200};
static const struct workload sixteen = {.workers = 16, .warm_up_ms = 150, .round_ms = 300};
static const struct workload sixty_four = {.workers = 64, .warm_up_ms = 500, .round_ms = 400};

void bench_postgres_1(void)
{
    struct candidate results[PATH_COUNT];

    compare("PostgreSQL select 1, one worker", one, false, results);
    target_at_least("throughput / a private connection's", slotbag_over(results, PRIVATE), 0.9);
    target_report("throughput / PgBouncer's", slotbag_over(results, PROXY));
}

void bench_postgres_16(void)
{
    struct candidate results[PATH_COUNT];

    compare("PostgreSQL select 1, 16 workers on 4 connections", sixteen, false, results);
    target_with_aim("throughput / PgBouncer's", slotbag_over(results, PROXY), 2, 2.5);
}

void bench_postgres_64(void)
{
    struct candidate results[PATH_COUNT];

    compare("PostgreSQL select 1, 64 workers on 4 connections", sixty_four, false, results);
    target_with_aim("throughput / PgBouncer's", slotbag_over(results, PROXY), 1.5, 2);
}

/* The worst shape for slotbag: nearly every borrow resets a session. */
void bench_postgres_think(void)
{
    struct workload workload = {.workers = 16, .think_us = 200, .warm_up_ms = 60, .round_ms = 200};
    struct candidate results[PATH_COUNT];

    compare("PostgreSQL select 1, 16 workers on 4 connections, sleeping 200 us between queries",
            workload, false, results);
    target_report("throughput / PgBouncer's", slotbag_over(results, PROXY));
}

void bench_postgres_tls(void)
{
    struct candidate results[PATH_COUNT];

    compare("PostgreSQL select 1 with TLS to the server, one worker", one, true, results);
    target_at_least("1 worker's throughput / PgBouncer's", slotbag_over(results, PROXY), 1);
    compare("PostgreSQL select 1 with TLS to the server, 16 workers on 4 connections", sixteen,
            true, results);
    target_at_least("16 workers' throughput / PgBouncer's", slotbag_over(results, PROXY), 1);
}
