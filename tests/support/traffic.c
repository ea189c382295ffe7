#include "tests/support/traffic.h"

#include "tests/support/expect.h"
#include "tests/support/props.h"

/* So that ThreadSanitizer learns of no ordering but the library's. */
#define UNORDERED memory_order_relaxed

struct traffic *traffic_prepare(const char *fairness)
{
    CREATE("busy", format("slots=%d", TRAFFIC_SLOTS), "size=8", format("fair=%s", fairness));
    return memory_for_actors(sizeof(struct traffic));
}

static int use(struct traffic *traffic, struct slotbag *pool, struct slotbag_lease leases[],
               size_t count, unsigned *seed)
{
    for (size_t i = 0; i < count; i++) {
        if (atomic_exchange_explicit(&traffic->taken[leases[i].index], true, UNORDERED))
            return -EALREADY;
        ++*(uint64_t *)leases[i].data;
    }
    if (rand_r(seed) % 4 == 0)
        usleep(50);
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < count; i++) {
        atomic_store_explicit(&traffic->taken[leases[i].index], false, UNORDERED);
        rc = slotbag_return(pool, &leases[i]);
    }
    return rc;
}

int traffic_drive(struct traffic *traffic, struct slotbag *pool)
{
    static const int timeouts_ms[] = {-1, -1, DEADLINE_MS, 1, 0};
    uint32_t driver = atomic_fetch_add_explicit(&traffic->drivers, 1, UNORDERED);
    unsigned seed = driver;
    while (!atomic_load_explicit(&traffic->over, UNORDERED)) {
        struct slotbag_lease leases[2];
        int timeout_ms = timeouts_ms[(size_t)rand_r(&seed) % SB_LENGTH(timeouts_ms)];
        size_t count = rand_r(&seed) % 8 ? 1 : 2;
        int rc = count == 1 ? slotbag_borrow(pool, timeout_ms, leases)
                            : slotbag_borrow_many(pool, count, timeout_ms, leases);
        if ((timeout_ms == 0 && rc == -EAGAIN) || (timeout_ms == 1 && rc == -ETIMEDOUT))
            continue;
        if (rc < 0 || (rc = use(traffic, pool, leases, count, &seed)) < 0)
            return rc;
        atomic_fetch_add_explicit(&traffic->grants[driver], count, UNORDERED);
    }
    return 0;
}

static int step_drive(struct role *role, long traffic)
{
    return traffic_drive((struct traffic *)traffic, role->pool);
}

void traffic_start_actors(struct traffic *traffic)
{
    for (size_t i = 0; i < TRAFFIC_DRIVERS; i++)
        traffic->actors[i] = actor_start("busy");
    for (size_t i = 0; i < TRAFFIC_DRIVERS; i++)
        actor_begin(traffic->actors[i], step_drive, (long)traffic);
}

void traffic_stop_actors(struct traffic *traffic)
{
    traffic->over = true;
    for (size_t i = 0; i < TRAFFIC_DRIVERS; i++)
        EXPECT_DONE(traffic->actors[i]);
}

void traffic_await(struct traffic *traffic, uint64_t grants)
{
    uint64_t goals[TRAFFIC_DRIVERS];
    for (size_t i = 0; i < TRAFFIC_DRIVERS; i++)
        goals[i] = traffic->grants[i] + grants;
    /* The deadline is for each step of progress, since the machine may be slow. */
    for (size_t i = 0; i < TRAFFIC_DRIVERS; i++)
        for (uint64_t seen = 0; (seen = traffic->grants[i]) < goals[i];)
            EVENTUALLY(traffic->grants[i] > seen);
}

void traffic_audit(struct traffic *traffic)
{
    assert_whole("busy", TRAFFIC_SLOTS);
    uint64_t unaccounted = 0;
    for (size_t i = 0; i < TRAFFIC_DRIVERS; i++)
        unaccounted += traffic->grants[i];
    struct slotbag_lease leases[TRAFFIC_SLOTS];
    ASSERT_OK(slotbag_borrow_many(open_pool("busy"), TRAFFIC_SLOTS, 0, leases));
    for (size_t i = 0; i < TRAFFIC_SLOTS; i++)
        unaccounted -= *(uint64_t *)leases[i].data;
    assert_int_equal(unaccounted, 0);
    assert_int_equal(pool_number("busy", "reclaimed"), 0);
}
