/* SPDX-License-Identifier: MIT */
/*
 * Redis GET through hiredis, one request at a time, all over loopback TCP. Workers each have a
 * connection of their own to Redis, or one to twemproxy, or borrow one from slotbag for each GET.
 * twemproxy and slotbag get the same number of connections to Redis. requests.h defines the
 * figures.
 */
#include <err.h>
#include <hiredis/hiredis.h>
#include <stdlib.h>
#include <string.h>

#include "bench.h"
#include "child.h"
#include "comparison.h"
#include "daemon.h"
#include "os.h"
#include "port.h"
#include "requests.h"
#include "target.h"

#define HOST "127.0.0.1"
#define VALUE "0123456789abcdef"
#define START_LIMIT_NS (10 * SB_SECOND)
#define REDIS "/usr/bin/redis-server"
#define TWEMPROXY "/usr/sbin/nutcracker"

enum {
    SLOTBAG,
    PRIVATE,
    PROXY,
    PATH_COUNT
};

struct access_path {
    const struct daemon *daemon; /* or NULL, to dial the port */
    int port;
    struct slotbag *pool; /* this worker's */
    redisContext *redis;  /* likewise */
};

static void expect_reply(redisContext *redis, const char *command, const char *expected)
{
    redisReply *reply = redisCommand(redis, command);

    if (!reply || !reply->str || strcmp(reply->str, expected) != 0)
        errx(EXIT_FAILURE, "%s: %s", command, reply ? "the wrong reply" : redis->errstr);
    freeReplyObject(reply);
}

/* Waits for the server to come up. */
static redisContext *dial(int port)
{
    for (int64_t began_ns = sb_now_ns();; sleep_ns(10 * SB_MS)) {
        redisContext *redis = redisConnect(HOST, port);

        if (redis && !redis->err)
            return redis;
        if (!redis || sb_now_ns() - began_ns > START_LIMIT_NS)
            errx(EXIT_FAILURE, "no server came up on port %d", port);
        redisFree(redis);
    }
}

static void store_value(int port)
{
    redisContext *redis = dial(port);

    expect_reply(redis, "SET key " VALUE, "OK");
    redisFree(redis);
}

static struct command start_redis(const char *directory, int port)
{
    SB_AUTO_FREE char *number = format("%d", port);
    struct command redis =
        command_start((const char *[]){REDIS, "--bind", HOST, "--port", number, "--save", "",
                                       "--dir", directory, "--logfile", "/dev/null", NULL});

    store_value(port);
    return redis;
}

static struct command start_proxy(const char *directory, int port, int stats_port, int redis_port,
                                  unsigned connections)
{
    SB_AUTO_FREE char *path = format("%s/twemproxy.yml", directory);
    SB_AUTO_FREE char *stats = format("%d", stats_port);
    FILE *file = fopen(path, "we");

    if (!file)
        err(EXIT_FAILURE, "%s", path);
    fprintf(file,
            "bench:\n  listen: " HOST ":%d\n  redis: true\n  preconnect: true\n"
            "  server_connections: %u\n  servers:\n   - " HOST ":%d:1\n",
            port, connections, redis_port);
    fclose(file);

    struct command proxy = command_start(
        (const char *[]){TWEMPROXY, "-c", path, "-a", HOST, "-s", stats, "-o", "/dev/null", NULL});
    store_value(port);
    return proxy;
}

static void join(void *subject)
{
    struct access_path *access_path = subject;

    if (access_path->daemon)
        access_path->pool = daemon_open_pool(access_path->daemon, "redis");
    access_path->redis = access_path->daemon ? redisConnectFd(-1) : dial(access_path->port);
}

/* One context serves every lease: between requests it has nothing but the descriptor. */
static void get_on_lease(void *subject)
{
    const struct access_path *access_path = subject;
    struct slotbag_lease lease;

    must(slotbag_borrow(access_path->pool, -1, &lease));
    access_path->redis->fd = lease.fd;
    expect_reply(access_path->redis, "GET key", VALUE);
    must(slotbag_return(access_path->pool, &lease));
}

static void get_on_own_connection(void *subject)
{
    const struct access_path *access_path = subject;

    expect_reply(access_path->redis, "GET key", VALUE);
}

static void create_pool(const struct daemon *daemon, int port, unsigned connections)
{
    SB_AUTO_FREE char *address = format("connect=tcp://" HOST ":%d", port);
    SB_AUTO_FREE char *slots = format("slots=%u", connections);
    SB_AUTO_FREE char *min_idle = format("min_idle=%u", connections);

    daemon_select(daemon);
    must(slotbag_create("redis",
                        (const char *[]){address, slots, min_idle, "protocol=redis", NULL}));
}

static void compare(const char *title, const struct workload *workload, struct candidate results[])
{
    const char *no_redis = access(REDIS, X_OK) == 0 ? NULL : "needs redis-server";
    const char *no_proxy = access(TWEMPROXY, X_OK) == 0 ? no_redis : "needs nutcracker";
    struct daemon *daemon = daemon_start(PROBES_IF_POSSIBLE);
    struct port redis_port = reserve_port();
    struct port proxy_port = reserve_port();
    struct port stats_port = reserve_port();
    struct command redis = {0};
    struct command proxy = {0};

    if (!no_redis) {
        redis = start_redis(daemon->directory, redis_port.number);
        create_pool(daemon, redis_port.number, workload->slots);
    }
    if (!no_proxy)
        proxy = start_proxy(daemon->directory, proxy_port.number, stats_port.number,
                            redis_port.number, workload->slots);

    struct requester paths[PATH_COUNT] = {
        [SLOTBAG] = {join, get_on_lease, &(struct access_path){.daemon = daemon}},
        [PRIVATE] = {join, get_on_own_connection, &(struct access_path){.port = redis_port.number}},
        [PROXY] = {join, get_on_own_connection, &(struct access_path){.port = proxy_port.number}},
    };
    results[SLOTBAG] =
        (struct candidate){.name = "slotbag", no_redis, &paths[SLOTBAG], .is_slotbag = true};
    results[PRIVATE] = (struct candidate){.name = "a connection each", no_redis, &paths[PRIVATE]};
    results[PROXY] = (struct candidate){.name = "twemproxy", no_proxy, &paths[PROXY]};
    comparison_run(&(struct comparison){.title = title,
                                        .figures = REQUEST_FIGURES,
                                        .rounds = 7,
                                        .measure = measure_requests,
                                        .conditions = workload},
                   results, PATH_COUNT);
    target_report("throughput / baseline's", results[SLOTBAG].over_baseline[REQUESTS_A_SECOND]);

    if (proxy.pid)
        command_kill(&proxy);
    if (redis.pid)
        command_kill(&redis);
    daemon_stop(daemon);
    close(redis_port.fd);
    close(proxy_port.fd);
    close(stats_port.fd);
}

static double slotbag_over(const struct candidate results[], int access_path)
{
    return results[SLOTBAG].median[REQUESTS_A_SECOND] /
           results[access_path].median[REQUESTS_A_SECOND];
}

static void report_percentiles(const struct candidate results[])
{
    target_report("99th percentile, ms", results[SLOTBAG].median[REQUEST_P99_MS]);
    target_report("twemproxy's 99th percentile, ms", results[PROXY].median[REQUEST_P99_MS]);
}

void bench_redis_1(void)
{
    static const struct workload workload = {
        .workers = 1, .slots = 1, .warm_up_ms = 20, .round_ms = 200};
    struct candidate results[PATH_COUNT];

    compare("Redis GET, one worker", &workload, results);
    target_at_least("throughput / a private connection's", slotbag_over(results, PRIVATE), 0.9);
    target_at_least("throughput / twemproxy's", slotbag_over(results, PROXY), 2.5);
}

void bench_redis_16(void)
{
    static const struct workload workload = {
        .workers = 16, .slots = 4, .warm_up_ms = 50, .round_ms = 350};
    struct candidate results[PATH_COUNT];

    compare("Redis GET, 16 workers on 4 connections", &workload, results);
    target_with_aim("throughput / twemproxy's", slotbag_over(results, PROXY), 1.5, 2);
    target_report("fairness", results[SLOTBAG].median[REQUEST_FAIRNESS]);
    report_percentiles(results);
}

/* The warm-up lets every worker fetch every connection from the daemon. */
void bench_redis_64(void)
{
    static const struct workload workload = {
        .workers = 64, .slots = 4, .warm_up_ms = 100, .round_ms = 600};
    struct candidate results[PATH_COUNT];

    compare("Redis GET, 64 workers on 4 connections", &workload, results);
    target_with_aim("throughput / twemproxy's", slotbag_over(results, PROXY), 1.25, 1.6);
    target_at_least("fairness", results[SLOTBAG].median[REQUEST_FAIRNESS], 0.8);
    report_percentiles(results);
}

void bench_redis_think(void)
{
    static const struct workload workload = {
        .workers = 16, .slots = 4, .think_us = 200, .warm_up_ms = 50, .round_ms = 250};
    struct candidate results[PATH_COUNT];

    compare("Redis GET, 16 workers on 4 connections, sleeping 200 us between requests", &workload,
            results);
    target_at_least("throughput / 16 private connections'", slotbag_over(results, PRIVATE), 0.9);
}
