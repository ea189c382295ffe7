/*
 * Sixteen forked workers share four connections to Redis.
 *
 *     cc redis_workers.c $(pkg-config --cflags --libs slotbag hiredis) -o redis_workers
 *     ./redis_workers tcp://127.0.0.1:6379
 */
#include <hiredis/hiredis.h>
#include <signal.h>
#include <slotbag.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORKERS 16
#define ROUNDS 100

static bool complain(const char *cause)
{
    fprintf(stderr, "redis_workers: %s\n", cause);
    return false;
}

/* Leave no state behind, such as SELECT or MULTI: the next borrower would inherit it. */
static bool count_visit(struct slotbag *pool)
{
    struct slotbag_lease lease;
    if (slotbag_borrow(pool, 10000, &lease) < 0)
        return complain(slotbag_errmsg());

    redisContext *redis = redisConnectFd(lease.fd);
    redisReply *reply = redis ? redisCommand(redis, "INCR slotbag:visits") : NULL;
    bool answered = reply != NULL;
    bool counted = answered && reply->type == REDIS_REPLY_INTEGER;
    if (!counted)
        complain(answered ? reply->str : redis ? redis->errstr : "out of memory");
    freeReplyObject(reply);
    if (redis)
        redisFreeKeepFd(redis); /* the descriptor is the pool's to close */

    /* A reply that has not been read may yet come, and the next borrower would take it for its own.
     */
    if (answered)
        slotbag_return(pool, &lease);
    else
        slotbag_discard(pool, &lease);
    return counted;
}

static int work(struct slotbag *pool)
{
    for (int round = 0; round < ROUNDS; round++)
        if (!count_visit(pool))
            return 1;
    return 0;
}

int main(int argc, char **argv)
{
    if (argc != 2)
        return !complain("give the server's address, as tcp://HOST:PORT or unix:PATH");
    signal(SIGPIPE, SIG_IGN); /* hiredis may write to a connection that the server has closed */

    char address[300];
    snprintf(address, sizeof(address), "connect=%s", argv[1]);
    const char *settings[] = {address, "slots=4", "protocol=redis", NULL};
    struct slotbag *pool = NULL;
    if (slotbag_create("redis", settings) < 0 || slotbag_open("redis", NULL, &pool) < 0)
        return !complain(slotbag_errmsg());
    if (slotbag_warning())
        complain(slotbag_warning());

    /* The handle goes on working in each child. */
    for (int worker = 0; worker < WORKERS; worker++)
        if (fork() == 0)
            _exit(work(pool));
    int finished = 0;
    for (int status = 0; wait(&status) > 0;)
        finished += status == 0;

    slotbag_close(pool);
    printf("%d of %d workers counted %d visits each\n", finished, WORKERS, ROUNDS);
    return finished != WORKERS;
}
