/* SPDX-License-Identifier: MIT */
/*
 * From kill -9 of a holder until a waiter has its slot.
 *
 * A fresh victim borrows the only slot, in slotbag's case a buffer of 64 KiB, which the waiter has
 * to give new pages. A large victim then writes to every page of 2 GiB of private anonymous memory,
 * under the host's own huge page policy. A fresh waiter borrows and goes to sleep. The time runs
 * from just before kill(2) until the waiter's borrow returns, and the victim is reaped only after
 * that.
 */
#include <err.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench.h"
#include "chart.h"
#include "child.h"
#include "daemon.h"
#include "os.h"
#include "peers.h"
#include "target.h"

#define POOL_NAME "kill"
#define LARGE_VICTIM_BYTES ((size_t)2 << 30)

/* Long enough for a waiter to be done with any spinning, and well short of slotbag's recheck. */
#define SETTLE_NS (5 * SB_MS)

enum {
    PROBES,
    NO_PROBES,
    MUTEX,
    SYSV,
    FLOCK,
    PEER_COUNT
};

static void create_pool(void *unused)
{
    (void)unused;
    child_ready();
    must(slotbag_create(POOL_NAME, (const char *[]){"slots=1", "size=64K", NULL}));
}

static struct daemon *add_pool(struct daemon *daemon)
{
    if (daemon) {
        daemon_select(daemon);
        child_finish(child_start(create_pool, NULL));
    }
    return daemon;
}

static void *create_with_probes(const struct workload *workload)
{
    (void)workload;
    return add_pool(daemon_start(PROBES_REQUIRED));
}

static void *create_without_probes(const struct workload *workload)
{
    (void)workload;
    return add_pool(daemon_start(PROBES_OFF));
}

static void destroy(void *daemon)
{
    daemon_stop(daemon);
}

static struct slotbag *own_pool; /* in a victim or a waiter */

static void join(void *daemon, unsigned worker)
{
    (void)worker;
    own_pool = daemon_open_pool(daemon, POOL_NAME);
}

static void borrow(void *daemon, struct held_slot *held)
{
    (void)daemon;
    must(slotbag_borrow(own_pool, -1, &held->lease));
}

static void give_back(void *daemon, struct held_slot *held)
{
    (void)daemon;
    must(slotbag_return(own_pool, &held->lease));
}

/* The usual peer's buffers share a page, and so never come back early. */
#define BUFFER_PEER(peer_name, create_with)                                                        \
    {                                                                                              \
        .name = (peer_name), .why_absent = PROBES_ABSENT, .create = (create_with),                 \
        .destroy = destroy, .join = join, .borrow = borrow, .give_back = give_back                 \
    }

static const struct peer with_probes = BUFFER_PEER("slotbag with probes", create_with_probes);
static const struct peer without_probes =
    BUFFER_PEER("slotbag without probes", create_without_probes);

static const struct peer *const peers[PEER_COUNT] = {
    [PROBES] = &with_probes, [NO_PROBES] = &without_probes, [MUTEX] = &peer_mutex,
    [SYSV] = &peer_sysv,     [FLOCK] = &peer_flock,
};

struct trial {
    const struct peer *peer;
    void *pool;
    size_t victim_bytes;
    int64_t *granted_ns; /* shared with the waiter */
};

static void touch_memory(size_t bytes)
{
    size_t page_bytes = (size_t)sysconf(_SC_PAGESIZE);
    volatile char *memory =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (memory == MAP_FAILED)
        err(EXIT_FAILURE, "the victim's memory");
    for (size_t offset = 0; offset < bytes; offset += page_bytes)
        memory[offset] = 1;
}

static void be_victim(void *argument)
{
    const struct trial *trial = argument;
    struct held_slot held = {0};

    peer_join(trial->peer, trial->pool, 0);
    trial->peer->borrow(trial->pool, &held);
    if (held.lease.data)
        memset(held.lease.data, 1, held.lease.size);
    if (trial->victim_bytes)
        touch_memory(trial->victim_bytes);
    child_ready();
    pause();
}

static void be_waiter(void *argument)
{
    const struct trial *trial = argument;
    struct held_slot held = {0};

    peer_join(trial->peer, trial->pool, 1);
    child_ready();
    trial->peer->borrow(trial->pool, &held);
    *trial->granted_ns = sb_now_ns();
    trial->peer->give_back(trial->pool, &held);
}

static void await_sleep(pid_t waiter)
{
    for (char state = 'R'; state != 'S'; state = *process_status(waiter, "State:")) {
        if (state == 'Z')
            errx(EXIT_FAILURE, "the waiter ended before the holder was killed");
        sleep_ns(SETTLE_NS);
    }
}

static void measure(void *subject, const void *conditions, double figures[])
{
    const struct peer_pool *peer_pool = subject;
    struct trial trial = {
        .peer = peer_pool->peer,
        .pool = peer_pool->pool,
        .victim_bytes = *(const size_t *)conditions,
        .granted_ns = shared_alloc(sizeof(int64_t)),
    };
    pid_t victim = child_start(be_victim, &trial);
    pid_t waiter = child_start(be_waiter, &trial);

    await_sleep(waiter);

    int64_t killed_ns = sb_now_ns();
    kill(victim, SIGKILL);
    child_finish(waiter);
    child_kill(victim);
    figures[0] = (double)(*trial.granted_ns - killed_ns) / SB_MS;
    shared_free(trial.granted_ns);
}

static double ratio(const struct candidate results[], int peer, int other)
{
    return results[peer].median[0] / results[other].median[0];
}

static void compare(const char *title, unsigned rounds, size_t victim_bytes,
                    struct candidate results[])
{
    static const struct workload one_slot = {.workers = 2, .slots = 1};
    const struct comparison comparison = {
        .title = title,
        .figures = {"ms"},
        .rounds = rounds,
        .measure = measure,
        .conditions = &victim_bytes,
    };

    compare_peers(&comparison, &one_slot, peers, results, PEER_COUNT);
    target_at_most("time without probes / flock's", ratio(results, NO_PROBES, FLOCK), 2);
}

void bench_kill_small(void)
{
    struct candidate results[PEER_COUNT];

    compare("kill -9 of a small holder until a waiter has the slot", 101, 0, results);
    target_at_most("time with probes / flock's", ratio(results, PROBES, FLOCK), 1);
}

void bench_kill_large(void)
{
    struct candidate results[PEER_COUNT];

    compare("kill -9 of a 2 GiB holder until a waiter has the slot", 5, LARGE_VICTIM_BYTES,
            results);
    chart_add("From kill -9 of a 2 GiB holder until a waiter has its slot, ms", results, PEER_COUNT,
              0);
    target_at_least("flock's time / time with probes", ratio(results, FLOCK, PROBES), 100);
    target_at_least("SysV's time / time with probes", ratio(results, SYSV, PROBES), 100);
}
