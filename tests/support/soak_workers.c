#include "tests/support/soak_workers.h"

#define MOST_WORKERS 64

static struct {
    size_t count;
    struct rng *rng;
    struct tracker *tracker;
    void (*work)(size_t worker);
    pid_t pids[MOST_WORKERS];
} workers;

void prepare_workers(size_t count, struct rng *rng, struct tracker *tracker,
                     void (*work)(size_t worker))
{
    assert_true(count <= MOST_WORKERS);
    workers = (typeof(workers)){.count = count, .rng = rng, .tracker = tracker, .work = work};
}

void start_worker(size_t worker)
{
    struct rng own = rng_split(workers.rng);
    workers.pids[worker] = fork_child();
    if (workers.pids[worker])
        return;
    *workers.rng = own;
    yield_to_the_test();
    workers.work(worker);
}

void end_worker(size_t worker)
{
    tracker_kill(workers.tracker, workers.pids[worker]);
}

void end_workers(void)
{
    for (size_t i = 0; i < workers.count; i++)
        end_worker(i);
}

void continue_workers(void)
{
    for (size_t i = 0; i < workers.count; i++)
        continue_process(workers.pids[i]);
}

void kill_worker(void)
{
    size_t worker = rng_below(workers.rng, workers.count);
    end_worker(worker);
    start_worker(worker);
}

void stop_worker(void)
{
    halt(workers.pids[rng_below(workers.rng, workers.count)]);
}

void pause_and_resume(uint32_t longest_us)
{
    usleep(rng_below(workers.rng, longest_us));
    if (rng_below(workers.rng, 3) == 0)
        continue_workers();
    if (rng_below(workers.rng, 3) == 0)
        continue_daemon();
}

void await_workers(const _Atomic uint64_t counts[])
{
    for (size_t i = 0; i < workers.count; i++)
        await_increase(&counts[i]);
}
