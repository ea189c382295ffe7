/* The public calls, and each handle's table of drivers. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "client/pq/driver.h"
#include "client/pq/errmsg.h"
#include "client/pq/no_cancel.h"
#include "common/cleanup.h"
#include "common/clock.h"

/* For one exchange with the server or the daemon. A borrow that does not wait allows the least. */
#define LEAST_EXCHANGE_MS 1000
#define MOST_EXCHANGE_MS 5000
#define MOST_FRESH_FAILURES 3
#define MOST_OPTS_SIZE 4096u

struct slotbag_pq {
    struct slotbag *slots;
    /* The rest is under the lock. A slot has a second driver while a revoked lease has the first.
     */
    struct sb_pq_driver **drivers; /* a list for each slot */
    uint32_t driver_lists;
    _Atomic uint64_t forks; /* before the drivers were made */
};

/* fork() waits for the lock, so that a child inherits whole tables. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint64_t forks;
static uint64_t last_ticket;

static void lock_tables(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_tables(void)
{
    pthread_mutex_unlock(&lock);
}

static void count_fork(void)
{
    forks++;
    unlock_tables();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_tables, unlock_tables, count_fork);
}

/* A PGconn that was in use at a fork may be half changed, and the child may still point to it. */
static void drop_drivers(struct slotbag_pq *pool)
{
    for (uint32_t index = 0; index < pool->driver_lists; index++)
        for (struct sb_pq_driver *driver = NULL; (driver = pool->drivers[index]);) {
            pool->drivers[index] = driver->next;
            if (driver->is_in_use && pool->forks != forks)
                sb_pq_driver_abandon(driver);
            else
                sb_pq_driver_free(driver);
        }
    pool->forks = forks;
}

/* First of all in a child, which may have closed their descriptors and be about to reuse those. */
static void drop_inherited_drivers(struct slotbag_pq *pool)
{
    if (pool->forks == forks)
        return;
    NO_CANCEL;
    lock_tables();
    if (pool->forks != forks)
        drop_drivers(pool);
    unlock_tables();
}

static struct sb_pq_driver *drivers_of(const struct slotbag_pq *pool, uint32_t index)
{
    return index < pool->driver_lists ? pool->drivers[index] : NULL;
}

static bool add_driver(struct slotbag_pq *pool, struct sb_pq_driver *driver)
{
    uint32_t index = driver->lease.index;
    lock_tables();
    struct sb_pq_driver **lists = pool->drivers;
    if (index >= pool->driver_lists)
        lists = reallocarray(lists, index + 1, sizeof(struct sb_pq_driver *));
    if (lists) {
        while (pool->driver_lists <= index)
            lists[pool->driver_lists++] = NULL;
        pool->drivers = lists;
        driver->is_in_use = true;
        driver->ticket = ++last_ticket;
        driver->next = lists[index];
        lists[index] = driver;
    }
    unlock_tables();
    return lists;
}

static void remove_driver(struct slotbag_pq *pool, struct sb_pq_driver *driver)
{
    NO_CANCEL;
    lock_tables();
    struct sb_pq_driver **link = &pool->drivers[driver->lease.index];
    while (*link != driver)
        link = &(*link)->next;
    *link = driver->next;
    unlock_tables();
    sb_pq_driver_free(driver);
}

static struct sb_pq_driver *take_oldest_idle_driver(struct slotbag_pq *pool, uint32_t index)
{
    struct sb_pq_driver *oldest = NULL;
    lock_tables();
    for (struct sb_pq_driver *driver = drivers_of(pool, index); driver; driver = driver->next)
        if (!driver->is_in_use)
            oldest = driver;
    if (oldest) {
        /* Relaxed: the lock publishes it. */
        atomic_store_explicit(&oldest->is_in_use, true, memory_order_relaxed);
        oldest->ticket = ++last_ticket;
    }
    unlock_tables();
    return oldest;
}

/* Removes those of the slot's earlier connections. NULL if there is none for the lease's. */
static struct sb_pq_driver *take_driver(struct slotbag_pq *pool, const struct slotbag_lease *lease)
{
    struct sb_pq_driver *driver = NULL;
    while ((driver = take_oldest_idle_driver(pool, lease->index)) &&
           driver->lease.serial != lease->serial)
        remove_driver(pool, driver);
    if (driver)
        driver->lease = *lease;
    return driver;
}

static int lend(const struct sb_pq_driver *driver, uint32_t flags, struct slotbag_pq_lease *lease)
{
    *lease = (struct slotbag_pq_lease){.conn = driver->conn,
                                       .index = driver->lease.index,
                                       .flags = flags,
                                       .private_words = {driver->ticket}};
    return 0;
}

/* Ends the slot's lease if it fails, and gives -ECONNRESET if another connection may do. */
static int prepare_and_lend(struct slotbag_pq *pool, struct slotbag_lease *slot,
                            struct sb_pq_driver *driver, int timeout_ms,
                            struct slotbag_pq_lease *lease)
{
    NO_CANCEL;
    int exchange_ms = timeout_ms < 0 || timeout_ms > MOST_EXCHANGE_MS ? MOST_EXCHANGE_MS
                      : timeout_ms < LEAST_EXCHANGE_MS                ? LEAST_EXCHANGE_MS
                                                                      : timeout_ms;
    bool is_new = !driver;
    int rc = is_new ? sb_pq_driver_new(pool->slots, slot, exchange_ms, &driver) : 0;
    if (rc == 0 && is_new && !add_driver(pool, driver)) {
        sb_pq_driver_free(driver);
        rc = sb_pq_fail(-ENOMEM, "no memory for a connection", NULL);
    }
    if (rc < 0) {
        (rc == -ECONNRESET ? slotbag_discard : slotbag_return)(pool->slots, slot);
        return rc == -ESTALE || (rc == -ETIMEDOUT && timeout_ms < 0) ? -ECONNRESET : rc;
    }
    const char *parameters = NULL;
    rc = sb_pq_pass_on(slotbag_postgres_reset(pool->slots, slot, exchange_ms, &parameters));
    if (rc == 0 && parameters)
        rc = sb_pq_driver_begin_session(driver, parameters);
    if (rc < 0) {
        remove_driver(pool, driver);
        slotbag_discard(pool->slots, slot);
        return rc == -EINTR ? rc : -ECONNRESET;
    }
    return lend(driver, is_new || parameters ? 0 : SLOTBAG_SAME_HOLDER, lease);
}

/* Each failure replaces a connection, so there is an end to them unless new ones fail too. */
SB_PQ_EXPORT int slotbag_pq_borrow(struct slotbag_pq *pool, int timeout_ms,
                                   struct slotbag_pq_lease *lease)
{
    if (!pool || !lease)
        return sb_pq_fail(-EINVAL, "slotbag_pq_borrow", "the pool or the lease is NULL");
    drop_inherited_drivers(pool);
    int64_t deadline_ns = timeout_ms > 0 ? sb_now_ns() + timeout_ms * SB_MS : 0;
    for (int fresh_failures = 0; fresh_failures < MOST_FRESH_FAILURES;) {
        struct slotbag_lease slot;
        int rc = sb_pq_pass_on(slotbag_borrow(pool->slots, timeout_ms, &slot));
        if (rc < 0)
            return rc;
        /* A driver outlasts a lease only if that began with our own session. */
        struct sb_pq_driver *driver = take_driver(pool, &slot);
        if (driver && slot.flags & SLOTBAG_SAME_HOLDER)
            return lend(driver, SLOTBAG_SAME_HOLDER, lease);
        rc = prepare_and_lend(pool, &slot, driver, timeout_ms, lease);
        if (rc != -ECONNRESET)
            return rc;
        if (deadline_ns && (timeout_ms = sb_ms_until(deadline_ns)) == 0)
            return -ETIMEDOUT;
        fresh_failures += (slot.flags & SLOTBAG_FRESH) != 0;
    }
    return -ECONNREFUSED;
}

static int end_lease(struct slotbag_pq *pool, const struct slotbag_pq_lease *lease, bool discard)
{
    if (!pool || !lease)
        return sb_pq_fail(-EINVAL, discard ? "slotbag_pq_discard" : "slotbag_pq_return",
                          "the pool or the lease is NULL");
    drop_inherited_drivers(pool);
    lock_tables();
    struct sb_pq_driver *driver = drivers_of(pool, lease->index);
    while (driver && (!driver->ticket || driver->ticket != lease->private_words[0]))
        driver = driver->next;
    if (driver)
        driver->ticket = 0;
    unlock_tables();
    if (!driver)
        return sb_pq_fail(-ESTALE,
                          "this lease has ended already, or is from another handle or from before "
                          "a fork",
                          NULL);
    struct slotbag_lease slot = driver->lease;
    if (discard || !sb_pq_driver_make_idle(driver, MOST_EXCHANGE_MS)) {
        remove_driver(pool, driver);
        return sb_pq_pass_on(slotbag_discard(pool->slots, &slot));
    }
    /* Release: pairs with take_driver(), whose thread may have the slot already if ours was
     * revoked. */
    atomic_store_explicit(&driver->is_in_use, false, memory_order_release);
    return sb_pq_pass_on(slotbag_return(pool->slots, &slot));
}

SB_PQ_EXPORT int slotbag_pq_return(struct slotbag_pq *pool, struct slotbag_pq_lease *lease)
{
    return end_lease(pool, lease, false);
}

SB_PQ_EXPORT int slotbag_pq_discard(struct slotbag_pq *pool, struct slotbag_pq_lease *lease)
{
    return end_lease(pool, lease, true);
}

/* The caller's options may be shorter or longer than ours. libslotbag judges them. */
static int open_nonblocking(const char *name, const struct slotbag_opts *given,
                            struct slotbag **slots)
{
    if (given && (given->size < sizeof(given->size) || given->size > MOST_OPTS_SIZE))
        return slotbag_open(name, given, slots);
    union {
        char bytes[MOST_OPTS_SIZE];
        struct slotbag_opts opts;
    } copy = {{0}};
    if (given)
        memcpy(&copy, given, given->size);
    copy.opts.size = sizeof(copy);
    copy.opts.flags |= SLOTBAG_NONBLOCKING;
    return slotbag_open(name, &copy.opts, slots);
}

SB_PQ_EXPORT int slotbag_pq_open(const char *name, const struct slotbag_opts *opts,
                                 struct slotbag_pq **pool)
{
    if (!pool)
        return sb_pq_fail(-EINVAL, "slotbag_pq_open", "pool is NULL");
    struct slotbag_pq *opened = calloc(1, sizeof(*opened));
    if (!opened)
        return sb_pq_fail(-ENOMEM, "slotbag_pq_open", "out of memory");
    int rc = sb_pq_pass_on(open_nonblocking(name, opts, &opened->slots));
    if (rc < 0)
        free(opened);
    else
        *pool = opened;
    return rc;
}

SB_PQ_EXPORT void slotbag_pq_close(struct slotbag_pq *pool)
{
    if (!pool)
        return;
    NO_CANCEL;
    lock_tables();
    drop_drivers(pool);
    unlock_tables();
    slotbag_close(pool->slots);
    free(pool->drivers);
    free(pool);
}
