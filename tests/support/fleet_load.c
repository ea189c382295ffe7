#include "tests/support/fleet_load.h"

#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "tests/support/fleet_checker.h"
#include "tests/support/pools.h"

#define MOST_SLOTS 6
#define LONGEST_THOUGHT_MS 1200
#define BURST 300 /* enough borrows in a row to use a bias */

#define CREATE_TOKEN "create=echo $SLOTBAG_INDEX"

const struct fleet_pool fleet_pools[FLEET_POOLS] = {
    {"tokens", {"values=a,b,c,d,e,f"}, 6, FLEET_TOKENS, false},
    {"count", {"slots=6"}, 6, FLEET_COUNT, false},
    {"made", {"slots=3", CREATE_TOKEN, "destroy=true"}, 3, FLEET_MADE_TOKENS, false},
    {"connections", {"slots=4"}, 4, FLEET_CONNECTIONS, false},
    {"timed-tokens", {"values=a,a,b,c,d,e", "fair=users"}, 5, FLEET_TOKENS, true},
    {"timed-count", {"slots=3"}, 3, FLEET_COUNT, true},
    {"timed-made", {"slots=3", CREATE_TOKEN}, 3, FLEET_MADE_TOKENS, true},
    {"timed-connections", {"slots=4"}, 4, FLEET_CONNECTIONS, true},
};

enum manner {
    PLAINLY,
    BY_POLLING,
    BY_TICKET,       /* the lease is exported, and used after its import */
    AS_THREAD_LOCAL, /* one slot, whatever the count */
    MANNERS,
};

struct order {
    size_t pool;
    unsigned count;
    bool picks; /* b or c */
    unsigned hold_ms;
    int timeout_ms;
    _Atomic bool *is_held;
    enum manner manner;
};

/* A count has one limit, and a pool of tokens one for each value. */
static unsigned limit_of(size_t pool, const char *value)
{
    return (unsigned)pool * MOST_SLOTS +
           (fleet_pools[pool].kind == FLEET_TOKENS ? (unsigned)(*value - 'a') : 0);
}

void fleet_set_limits(void)
{
    for (size_t pool = 0; pool < FLEET_POOLS; pool++) {
        const char *values = strchr(fleet_pools[pool].settings[0], '=');
        for (const char *value = "abcdef"; *value; value++)
            checker_set_limit(limit_of(pool, value),
                              fleet_pools[pool].kind == FLEET_TOKENS
                                  ? (unsigned)count_of(values, format("%c", *value))
                                  : fleet_pools[pool].slots);
    }
}

static void sleep_ms(unsigned ms)
{
    if (ms)
        usleep(ms * 1000);
}

static void hold_values(const struct order *order, const char *const values[])
{
    const struct fleet_pool *pool = &fleet_pools[order->pool];
    for (unsigned i = 0; i < order->count; i++) {
        char what[64];
        snprintf(what, sizeof(what), "%s %.1s", pool->name,
                 pool->kind == FLEET_TOKENS ? values[i] : "");
        if (order->picks && *values[i] != 'b' && *values[i] != 'c')
            checker_report("got %s, which it did not pick", what);
        checker_acquire(limit_of(order->pool, values[i]), what);
    }
    if (order->is_held)
        *order->is_held = true;
    sleep_ms(order->hold_ms);
    for (unsigned i = 0; i < order->count; i++)
        checker_release(limit_of(order->pool, values[i]));
}

static bool all_answer(const struct slotbag_lease leases[], unsigned count)
{
    char byte = 0;
    for (unsigned i = 0; i < count; i++)
        if (send(leases[i].fd, "?", 1, MSG_NOSIGNAL) != 1 ||
            TEMP_FAILURE_RETRY(recv(leases[i].fd, &byte, 1, 0)) != 1)
            return false;
    return true;
}

/* The server counts connections, and the checker the times at which they still worked. */
static bool hold_connections(const struct order *order, const struct slotbag_lease leases[])
{
    int64_t from_ns = sb_now_ns();
    int64_t until_ns = from_ns;
    bool works = true;
    if (order->is_held)
        *order->is_held = true;
    for (int64_t now = from_ns; (works = all_answer(leases, order->count)); now = sb_now_ns()) {
        until_ns = now;
        if (now - from_ns >= order->hold_ms * SB_MS)
            break;
        sleep_ms(order->hold_ms < 100 ? order->hold_ms : 100);
    }
    if (!fleet_pools[order->pool].has_timeout && !works)
        checker_report("a connection broke during its lease");
    for (unsigned i = 0; fleet_pools[order->pool].has_timeout && i < order->count; i++)
        if (until_ns > from_ns)
            checker_note_use(from_ns, until_ns);
    return works;
}

static const char *const picks[] = {"b", "c", NULL};

static int borrow_by_polling(struct slotbag *handle, const struct order *order,
                             struct slotbag_lease leases[])
{
    struct slotbag_request *request = NULL;
    int rc = order->picks ? slotbag_request_values(handle, picks, order->count, &request)
                          : slotbag_request_borrow(handle, order->count, &request);
    if (rc < 0)
        return rc;
    struct pollfd ready = {.fd = slotbag_request_fd(request), .events = POLLIN};
    int64_t end_ns = sb_now_ns() + order->timeout_ms * SB_MS;
    while ((rc = slotbag_request_finish(request, leases)) == -EAGAIN && sb_ms_until(end_ns))
        poll(&ready, 1, sb_ms_until(end_ns));
    slotbag_request_close(request);
    return rc == -EAGAIN && order->timeout_ms ? -ETIMEDOUT : rc;
}

static int borrow(struct slotbag *handle, const struct order *order, struct slotbag_lease leases[])
{
    if (order->manner == BY_POLLING)
        return borrow_by_polling(handle, order, leases);
    if (order->manner == AS_THREAD_LOCAL) {
        const struct slotbag_lease *own = NULL;
        int rc = slotbag_local(handle, order->timeout_ms, &own);
        if (rc == 0)
            leases[0] = *own;
        return rc;
    }
    return order->picks
               ? slotbag_borrow_values(handle, picks, order->count, order->timeout_ms, leases)
           : order->count == 1
               ? slotbag_borrow(handle, order->timeout_ms, leases)
               : slotbag_borrow_many(handle, order->count, order->timeout_ms, leases);
}

/* A ticket is no holder, so a deadline takes it back and leaves this process alive. */
static bool pass_by_ticket(struct slotbag *handle, const struct order *order,
                           struct slotbag_lease *lease)
{
    struct slotbag_ticket ticket;
    int rc = slotbag_export(handle, lease, &ticket);
    sleep_ms(order->hold_ms);
    while ((rc == 0 || rc == -EHOSTDOWN) &&
           (rc = slotbag_import(handle, &ticket, lease)) == -EHOSTDOWN)
        sleep_ms(100);
    if (rc < 0 && !(rc == -ESTALE && fleet_pools[order->pool].has_timeout))
        checker_report("a ticket of %s gave %d: %s", fleet_pools[order->pool].name, rc,
                       slotbag_errmsg());
    return rc == 0;
}

/* Gives false if it got no slots. */
static bool borrow_and_hold(struct slotbag *handle, const struct order *order)
{
    const struct fleet_pool *pool = &fleet_pools[order->pool];
    struct slotbag_lease leases[MOST_SLOTS];
    int rc = borrow(handle, order, leases);
    /* A host that was cut off may not have heard yet that the pool has all its slots again. */
    for (; rc == -EINVAL && order->count == pool->slots && order->timeout_ms < 0; sleep_ms(20))
        rc = borrow(handle, order, leases);
    /* A member's first use of a connection needs the daemon. */
    bool lacks_daemon =
        pool->kind == FLEET_CONNECTIONS && (rc == -ETIMEDOUT || rc == -ECONNREFUSED);
    if (rc < 0 && rc != (order->timeout_ms ? -ETIMEDOUT : -EAGAIN) && !lacks_daemon)
        checker_report("a borrow from %s gave %d: %s", pool->name, rc, slotbag_errmsg());
    if (rc < 0 || (order->manner == BY_TICKET && !pass_by_ticket(handle, order, leases)))
        return false;

    const char *values[MOST_SLOTS];
    for (unsigned i = 0; i < order->count; i++)
        values[i] = leases[i].value;
    bool works = true;
    if (pool->kind == FLEET_CONNECTIONS)
        works = hold_connections(order, leases);
    else
        hold_values(order, values);
    for (unsigned i = 0; order->manner != AS_THREAD_LOCAL && i < order->count; i++) {
        rc = (works ? slotbag_return : slotbag_discard)(handle, &leases[i]);
        if (rc < 0 && !(rc == -ESTALE && pool->has_timeout))
            checker_report("a return to %s gave %d: %s", pool->name, rc, slotbag_errmsg());
    }
    return true;
}

struct thread_work {
    struct slotbag *handle;
    const struct order *order;
    bool got_slots;
};

static void *run_in_thread(void *argument)
{
    struct thread_work *thread_work = argument;
    thread_work->got_slots = borrow_and_hold(thread_work->handle, thread_work->order);
    return NULL;
}

/* The thread's end returns its own slot. */
static bool borrow_in_new_thread(struct slotbag *handle, const struct order *order)
{
    struct thread_work thread_work = {handle, order, false};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, run_in_thread, &thread_work), 0);
    pthread_join(thread, NULL);
    return thread_work.got_slots;
}

/* The daemon may be dead or stopped. */
static struct slotbag *open_when_possible(size_t pool)
{
    struct slotbag *handle = NULL;
    while (slotbag_open(fleet_pools[pool].name, NULL, &handle) < 0)
        sleep_ms(100);
    return handle;
}

void fleet_hold(size_t pool, unsigned count, unsigned hold_ms, _Atomic bool *is_held)
{
    struct order order = {pool, count, false, hold_ms, -1, is_held, PLAINLY};
    _exit(!borrow_and_hold(open_when_possible(pool), &order));
}

void fleet_cycle(size_t pool)
{
    struct slotbag *handle = open_when_possible(pool);
    for (;;)
        borrow_and_hold(handle, &(struct order){.pool = pool, .count = 1, .timeout_ms = -1});
}

int fleet_job_main(char *arguments[])
{
    struct order order = {0};
    char *text = arguments[1];
    order.pool = strtoul(text, &text, 10);
    order.count = (unsigned)strtoul(text, &text, 10);
    order.picks = strtoul(text, &text, 10);
    order.hold_ms = (unsigned)strtoul(text, &text, 10);
    const char *list = getenv("SLOTBAG_VALUE") ?: "";
    bool has_values = fleet_pools[order.pool].kind == FLEET_TOKENS;
    if (has_values && strlen(list) != 2 * order.count - 1) {
        checker_report("a job that took %u got '%s'", order.count, list);
        return EXIT_FAILURE;
    }
    const char *values[MOST_SLOTS];
    for (size_t i = 0; i < order.count; i++)
        values[i] = has_values ? list + 2 * i : "";
    hold_values(&order, values);
    return EXIT_SUCCESS;
}

/* Any other status may come of a fault, and the checker has heard of whatever matters. */
static bool run_job(const struct order *order)
{
    static char slotbag[PATH_MAX];
    static char self[PATH_MAX];
    if (!*self && realpath("/proc/self/exe", self))
        snprintf(slotbag, sizeof(slotbag), "%s", built("bin/slotbag"));
    char take[32];
    char job[64];
    snprintf(take, sizeof(take), "--take=%u", order->count);
    snprintf(job, sizeof(job), "%zu %u %d %u", order->pool, order->count, order->picks,
             order->hold_ms);
    const char *arguments[] = {"slotbag",
                               "run",
                               fleet_pools[order->pool].name,
                               "--quiet",
                               "--wait=2",
                               take,
                               order->picks ? "--pick=b,c" : "--quiet",
                               "--",
                               self,
                               job,
                               NULL};
    pid_t pid = 0;
    int status = 0;
    assert_int_equal(posix_spawn(&pid, slotbag, NULL, NULL, (char **)arguments, environ), 0);
    assert_int_equal(waitpid(pid, &status, 0), pid);
    return status == 0;
}

static struct order random_order(const struct fleet_worker *worker, struct rng *rng)
{
    static const int timeouts_ms[] = {0, 20, 500, 2000, 2000, 2000};
    enum fleet_kind kind = rng_below(rng, worker->runs_jobs ? FLEET_CONNECTIONS : FLEET_KINDS);
    bool is_long = rng_below(rng, 25) == 0 && !worker->is_hurried;
    struct order order = {
        .pool = kind + (worker->has_timeout ? FLEET_KINDS : 0),
        .count = rng_below(rng, 4) ? 1 : 2 + rng_below(rng, 2),
        .hold_ms = rng_below(rng, is_long ? 3 * FLEET_TIMEOUT_MS / 2 : 120),
        .timeout_ms = timeouts_ms[rng_below(rng, SB_LENGTH(timeouts_ms))],
    };
    if (!worker->runs_jobs && rng_below(rng, 2))
        order.manner = rng_below(rng, kind == FLEET_CONNECTIONS ? BY_TICKET : MANNERS);
    if (order.manner >= BY_TICKET)
        order.count = 1;
    order.picks = kind == FLEET_TOKENS && order.count <= 2 && order.manner != AS_THREAD_LOCAL &&
                  rng_below(rng, 3) == 0;
    return order;
}

void fleet_work(struct fleet_worker *worker, struct rng rng)
{
    struct slotbag *handles[FLEET_POOLS] = {0};
    for (;; sleep_ms(rng_below(&rng, LONGEST_THOUGHT_MS))) {
        struct order order = random_order(worker, &rng);
        if (worker->runs_jobs) {
            worker->leases += run_job(&order);
            continue;
        }
        if (!handles[order.pool])
            handles[order.pool] = open_when_possible(order.pool);
        struct order quick = {.pool = order.pool, .count = 1, .timeout_ms = order.timeout_ms};
        bool bursts = fleet_pools[order.pool].kind != FLEET_CONNECTIONS && !rng_below(&rng, 6);
        for (int i = 0; bursts && i < BURST && borrow_and_hold(handles[order.pool], &quick); i++) {
        }
        worker->leases +=
            (order.manner == AS_THREAD_LOCAL ? borrow_in_new_thread
                                             : borrow_and_hold)(handles[order.pool], &order);
    }
}
