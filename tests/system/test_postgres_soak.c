/*
 * Workers query a real PostgreSQL while they are killed and stopped, and the daemon is killed,
 * stopped, and shut down as for an upgrade. The server enforces the pool's size as the role's
 * limit, and never has to refuse. No query fails or meets another's session, and no slot is lost.
 */
#include "tests/client/pq/queries.h"
#include "tests/support/soak_workers.h"
#include "tests/support/tracker.h"

#define DEFAULT_FAULTS 40
#define FAULTS_PER_ROUND 20
#define WORKERS 5
#define SLOTS 3
#define LONGEST_GAP_US 15000

static struct rng rng;
static struct tracker *tracker;
static _Atomic uint64_t *queries; /* of each worker */

/* Gives the mark that the session had. */
static long mark_session(PGconn *conn, pid_t mark)
{
    char query[160];
    snprintf(query, sizeof(query),
             "select current_setting('soak.holder', true), set_config('soak.holder', '%d', false)",
             mark);
    PGresult *result = PQexec(conn, query);
    if (PQntuples(result) != 1)
        fail_msg("a query failed: %s", PQerrorMessage(conn));
    long last = strtol(PQgetvalue(result, 0, 0), NULL, 10);
    PQclear(result);
    return last;
}

static void use_connection(struct slotbag_pq *pool)
{
    pid_t self = getpid();
    struct slotbag_pq_lease lease = {0};
    ASSERT_PQ(slotbag_pq_borrow(pool, -1, &lease));
    struct slotbag_lease slot = {.index = lease.index};
    tracker_note_borrow(tracker, 0, &slot, self);
    assert_int_equal(mark_session(lease.conn, self), lease.flags & SLOTBAG_SAME_HOLDER ? self : 0);
    usleep(rng_below(&rng, 500));
    assert_int_equal(mark_session(lease.conn, self), self);
    /* The server counts this session until somebody cancels the query. */
    bool abandons = rng_below(&rng, 64) == 0;
    if (abandons) {
        assert_true(PQsendQuery(lease.conn, "select pg_sleep(600)"));
        usleep(rng_below(&rng, LONGEST_GAP_US));
    }
    tracker_note_return(tracker, 0, &slot, self);
    ASSERT_PQ(slotbag_pq_return(pool, &lease));
}

static _Noreturn void work(size_t worker)
{
    for (struct slotbag_pq *pool = open_pq();; queries[worker]++)
        use_connection(pool);
}

static const struct fault faults[] = {
    {kill_worker, 8}, {stop_worker, 6}, {stop_daemon, 2}, {kill_daemon, 1}, {shut_daemon_down, 1},
};

static void await_progress(void)
{
    continue_workers();
    resume_daemon();
    await_workers(queries);
}

static void expect_every_connection(const struct postgres *server)
{
    struct slotbag_pq *pool = open_pq();
    for (size_t i = 0; i < SLOTS; i++)
        assert_int_equal(mark_session(borrowed_pq(pool).conn, getpid()), 0);
    assert_string_equal(
        ask_postgres(server, "select count(*) from pg_stat_activity where usename = 'app'"),
        format("%d", SLOTS));
}

static void test_the_server_never_counts_more_than_the_pools_slots(void **state)
{
    (void)state;
    long rounds = soak_begin(DEFAULT_FAULTS, daemon_pid) / FAULTS_PER_ROUND;
    rng = rng_for_test();
    tracker = tracker_open();
    queries = shared_memory(WORKERS * sizeof(*queries));
    prepare_workers(WORKERS, &rng, tracker, work);
    struct postgres *server = serve_pool(SLOTS);
    for (size_t i = 0; i < WORKERS; i++)
        start_worker(i);
    await_progress();
    for (long round = 0; round < rounds; round++) {
        soak_begin_round();
        /* Even the shortest soak has both. */
        (round % 2 ? kill_daemon : shut_daemon_down)();
        for (int i = 1; i < FAULTS_PER_ROUND; i++) {
            pause_and_resume(LONGEST_GAP_US);
            RNG_PICK(&rng, faults)->strike();
        }
        await_progress();
        expect_within_limit(server);
    }
    end_workers();
    uint64_t total = 0;
    for (size_t i = 0; i < WORKERS; i++)
        total += queries[i];
    expect_every_connection(server);
    expect_within_limit(server);
    print_message("%ld faults among %llu borrows\n", rounds * FAULTS_PER_ROUND,
                  (unsigned long long)total);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_server_never_counts_more_than_the_pools_slots),
    };
    return RUN_ONCE(tests);
}
