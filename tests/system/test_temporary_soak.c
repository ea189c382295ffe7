/*
 * Runs of a pipeline follow each other in one temporary pool, while workers and the daemon are
 * killed and stopped. The pool lasts while any worker of a run does, and every message reaches each
 * of its queues. Then the pool goes, and the next run meets no message or ticket of the last.
 */
#include "tests/support/message_load.h"
#include "tests/support/soak_workers.h"

#define DEFAULT_FAULTS 60
#define FAULTS_PER_RUN 20
#define WORKERS MESSAGE_LOAD_WORKERS
#define SLOTS 4
#define LONGEST_GAP_US 1500

static struct rng rng;
static struct tracker *tracker;
static struct message_load_tickets *tickets; /* those of earlier runs too */
static _Atomic uint64_t *steps;              /* of each worker, which has the pool open if any */

static struct message_load join_run(size_t worker)
{
    CREATE("p", format("slots=%d", SLOTS), "size=8K", FOUR_QUEUES, "temporary=yes", "redeliver=1",
           "handoff_timeout=1ms");
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    return (struct message_load){pool, tracker, 0, tickets, worker, &rng};
}

static _Noreturn void work(size_t worker)
{
    for (struct message_load load = join_run(worker);;)
        steps[worker] += message_load_step(&load);
}

static void start_afresh(size_t worker)
{
    steps[worker] = 0;
    start_worker(worker);
}

/* Unless that might end the run. */
static void replace_worker(size_t worker)
{
    size_t others = 0;
    for (size_t i = 0; i < WORKERS; i++)
        others += i != worker && steps[i];
    if (!others)
        return;
    end_worker(worker);
    start_afresh(worker);
}

static void kill_one(void)
{
    replace_worker(rng_below(&rng, WORKERS));
}

static void kill_all_but_one(void)
{
    for (size_t i = 0; i < WORKERS; i++)
        replace_worker(i);
}

static const struct fault faults[] = {
    {kill_one, 20}, {kill_all_but_one, 4}, {stop_worker, 12}, {stop_daemon, 3}, {kill_daemon, 1},
};

static void await_progress(void)
{
    continue_workers();
    resume_daemon();
    await_workers(steps);
}

static bool has_emptied_the_queues(const struct message_load *load)
{
    message_load_drain(load);
    return pool_number("p", "free") == SLOTS;
}

/* The tracker misses a message when its slot is next borrowed. */
static void finish_run(void)
{
    struct message_load load = join_run(0);
    end_workers();
    EVENTUALLY(has_emptied_the_queues(&load));
    struct slotbag_lease leases[SLOTS];
    ASSERT_OK(slotbag_borrow_many(load.pool, SLOTS, DEADLINE_MS, leases));
    for (size_t i = 0; i < SLOTS; i++) {
        tracker_note_borrow(tracker, 0, &leases[i], getpid());
        tracker_note_return(tracker, 0, &leases[i], getpid());
    }
    slotbag_close(load.pool);
}

/* With messages in the queues, and perhaps with no daemon to see it. */
static void abort_run(void)
{
    static const struct fault first[] = {{resume_daemon, 2}, {stop_daemon, 1}, {kill_daemon, 1}};
    RNG_PICK(&rng, first)->strike();
    end_workers();
}

static void await_removal(void)
{
    resume_daemon();
    EVENTUALLY(count_paths(bag_path("pools/p.*")) == 0);
}

static void test_each_run_has_all_its_own_messages_and_none_of_the_last(void **state)
{
    (void)state;
    long runs = soak_begin(DEFAULT_FAULTS, daemon_pid) / FAULTS_PER_RUN;
    rng = rng_for_test();
    tracker = tracker_open();
    tickets = message_load_open_tickets();
    steps = shared_memory(WORKERS * sizeof(*steps));
    prepare_workers(WORKERS, &rng, tracker, work);
    uint64_t sent = 0;
    for (long run = 0; run < runs; run++) {
        soak_begin_round();
        struct deliveries *deliveries = tracker_expect_messages(tracker, 0, MESSAGE_LOAD_LOSSY);
        for (size_t i = 0; i < WORKERS; i++)
            start_afresh(i);
        await_progress();
        for (int i = 0; i < FAULTS_PER_RUN; i++) {
            RNG_PICK(&rng, faults)->strike();
            pause_and_resume(LONGEST_GAP_US);
        }
        await_progress();
        if (run % 2)
            finish_run();
        else
            abort_run();
        assert_int_equal(deliveries->missing, 0);
        sent += deliveries->sent;
        if (rng_below(&rng, 4) == 0)
            await_removal();
    }
    await_removal();
    print_message("%ld runs, %llu messages\n", runs, (unsigned long long)sent);
    assert_true(sent > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_each_run_has_all_its_own_messages_and_none_of_the_last),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
