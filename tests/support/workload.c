#include "tests/support/workload.h"

#include "tests/support/expect.h"

/* So that ThreadSanitizer learns of no ordering but the library's. */
#define UNORDERED memory_order_relaxed

struct workload *workload_prepare(const char *fairness)
{
    CREATE("busy", format("slots=%d", WORKLOAD_SLOTS), "size=8", format("fair=%s", fairness));
    return shared_memory(sizeof(struct workload));
}

static int use(struct workload *workload, struct slotbag *pool, struct slotbag_lease leases[],
               size_t count, unsigned *seed)
{
    for (size_t i = 0; i < count; i++) {
        if (atomic_exchange_explicit(&workload->taken[leases[i].index], true, UNORDERED))
            return -EALREADY;
        ++*(uint64_t *)leases[i].data;
    }
    if (rand_r(seed) % 4 == 0)
        usleep(50);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++) {
        atomic_store_explicit(&workload->taken[leases[i].index], false, UNORDERED);
        rc = slotbag_return(pool, &leases[i]);
    }
    return rc;
}

int workload_run(struct workload *workload, struct slotbag *pool)
{
    static const int timeouts_ms[] = {-1, -1, DEADLINE_MS, 1, 0};
    uint32_t worker = atomic_fetch_add_explicit(&workload->workers, 1, UNORDERED);
    unsigned seed = worker;
    while (!atomic_load_explicit(&workload->over, UNORDERED)) {
        struct slotbag_lease leases[2];
        int timeout_ms = timeouts_ms[(size_t)rand_r(&seed) % SB_LENGTH(timeouts_ms)];
        size_t count = rand_r(&seed) % 8 ? 1 : 2;
        int rc = count == 1 ? slotbag_borrow(pool, timeout_ms, leases)
                            : slotbag_borrow_many(pool, count, timeout_ms, leases);
        if ((timeout_ms == 0 && rc == -EAGAIN) || (timeout_ms == 1 && rc == -ETIMEDOUT))
            continue;
        if (rc < 0 || (rc = use(workload, pool, leases, count, &seed)) < 0)
            return rc;
        atomic_fetch_add_explicit(&workload->grants[worker], count, UNORDERED);
    }
    return 0;
}

static int step_run_workload(struct child_state *state, long workload)
{
    return workload_run((struct workload *)workload, state->pool);
}

void workload_start_children(struct workload *workload)
{
    for (size_t i = 0; i < WORKLOAD_WORKERS; i++)
        workload->children[i] = child_start("busy");
    for (size_t i = 0; i < WORKLOAD_WORKERS; i++)
        child_begin(workload->children[i], step_run_workload, (long)workload);
}

void workload_stop_children(struct workload *workload)
{
    workload->over = true;
    for (size_t i = 0; i < WORKLOAD_WORKERS; i++)
        EXPECT_DONE(workload->children[i]);
}

void workload_await(struct workload *workload, uint64_t grants)
{
    uint64_t goals[WORKLOAD_WORKERS];
    for (size_t i = 0; i < WORKLOAD_WORKERS; i++)
        goals[i] = workload->grants[i] + grants;
    /* The deadline is for each step of progress, since the machine may be slow. */
    for (size_t i = 0; i < WORKLOAD_WORKERS; i++)
        for (uint64_t seen = 0; (seen = workload->grants[i]) < goals[i];)
            EVENTUALLY(workload->grants[i] > seen);
}

void workload_check(struct workload *workload)
{
    assert_whole("busy", WORKLOAD_SLOTS);
    uint64_t unaccounted = 0;
    for (size_t i = 0; i < WORKLOAD_WORKERS; i++)
        unaccounted += workload->grants[i];
    struct slotbag_lease leases[WORKLOAD_SLOTS];
    ASSERT_OK(slotbag_borrow_many(open_pool("busy"), WORKLOAD_SLOTS, 0, leases));
    for (size_t i = 0; i < WORKLOAD_SLOTS; i++)
        unaccounted -= *(uint64_t *)leases[i].data;
    assert_int_equal(unaccounted, 0);
    assert_int_equal(pool_number("busy", "reclaimed"), 0);
}
