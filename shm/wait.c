#include "shm/wait.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/clock.h"

int sb_wait_enter(struct sb_wait *wait, struct sb_cell_owner who, int timeout_ms, bool in_order)
{
    struct sb_scanner *scanner = &wait->scanner;
    struct sb_header *header = sb_header(scanner->bag);
    /* Relaxed: a setting, which orders nothing. */
    int64_t patience_ns = (int64_t)atomic_load_explicit(&header->patience_ns, memory_order_relaxed);
    bool overdue = in_order || scanner->need > 1 || patience_ns == 0;

    int cell =
        sb_cell_enter(scanner->bag, who, scanner->need, scanner->queue, overdue, wait->goes_first);
    if (cell < 0)
        return cell;
    scanner->cell = (uint32_t)cell;
    uint32_t max_waiters = atomic_load_explicit(&header->max_waiters, memory_order_relaxed);
    if (max_waiters && sb_cell_has_ahead(scanner->bag, scanner->cell, max_waiters)) {
        sb_cell_vacate(scanner->bag, scanner->cell); /* never armed, so it has nothing to pass on */
        scanner->cell = SB_NONE;
        return -EBUSY;
    }
    int64_t now = sb_now_ns();
    wait->began_ns = now;
    wait->deadline_ns = timeout_ms < 0 ? SB_NEVER : now + timeout_ms * SB_MS;
    wait->overdue_ns = overdue ? SB_NEVER : now + patience_ns;
    wait->recheck_ns = now + SB_RECHECK_NS;
    wait->watch_ns = SB_NEVER;
    wait->unanswered.count = 0;
    if (scanner->queue == SB_NONE)
        sb_count(&header->counters.waits);
    wait->facts = sb_wait_facts(scanner->bag, scanner->cell, who);
    SB_PROBE(wait_begin, wait->pool_name, &wait->facts);
    return 0;
}

int sb_wait_scan(struct sb_wait *wait)
{
    struct sb_scanner *scanner = &wait->scanner;
    sb_count_lost_wake_up(scanner);
    int64_t now = sb_now_ns();
    if (now >= wait->overdue_ns) {
        sb_cell_set_overdue(scanner->bag, scanner->cell);
        wait->overdue_ns = SB_NEVER;
    }
    wait->rechecked = now >= wait->recheck_ns;
    if (wait->rechecked) {
        wait->recheck_ns = now + SB_RECHECK_NS;
        SB_PROBE(wait_recheck, wait->pool_name, &wait->facts, now - wait->began_ns);
    }

    wait->signal = sb_cell_arm(scanner->bag, scanner->cell);
    /* Before the scan, so that few returns find nobody watching. */
    bool watches = wait->turn_ns && !sb_cells_are_watched(scanner->bag);
    if (watches)
        sb_cell_watch(scanner->bag, scanner->cell, wait->signal);
    wait->watch_ns = watches ? now + wait->turn_ns : SB_NEVER;
    uint64_t last_sum = scanner->sum;
    int rc = sb_scan(scanner, wait->rechecked ? &wait->unanswered : NULL);
    if (watches && scanner->has_scanned && scanner->sum == last_sum)
        wait->turn_ns = 0; /* nobody is taking turns, so this watch is its last */
    scanner->has_scanned = true;
    if (rc == -EAGAIN)
        sb_cell_set_asleep(scanner->bag, scanner->cell, wait->signal);
    return rc == -EAGAIN && now >= wait->deadline_ns ? -ETIMEDOUT : rc;
}

void sb_wait_leave(struct sb_wait *wait, int outcome)
{
    struct sb_header *header = sb_header(wait->scanner.bag);
    uint64_t waited_ns = (uint64_t)(sb_now_ns() - wait->began_ns);
    if (outcome == 0 && wait->scanner.queue == SB_NONE)
        wait->facts.slot = (int32_t)wait->scanner.from - 1; /* claiming stops just past it */
    /* While the cell is still ours: tracers know a wait by it. */
    SB_PROBE(wait_end, wait->pool_name, &wait->facts, waited_ns, outcome);
    if (outcome == -ETIMEDOUT)
        SB_PROBE(timeout, wait->pool_name, &wait->facts, waited_ns);
    sb_leave(&wait->scanner, outcome == 0);
    if (wait->scanner.queue != SB_NONE)
        return; /* a receiver with nothing to do is no sign of a pool that is too small */
    uint32_t bucket = (uint32_t)(63 - __builtin_clzll(2 * (waited_ns / SB_US) + 1));
    sb_count(&header->wait_buckets[sb_min(bucket, SB_WAIT_BUCKETS - 1)]);
    atomic_fetch_add_explicit(&header->waited_ns, waited_ns, memory_order_relaxed);
    if (outcome == -ETIMEDOUT)
        sb_count(&header->counters.timeouts);
}

int sb_wait_sleep(struct sb_wait *wait)
{
    const struct sb_scanner *scanner = &wait->scanner;
    uint32_t signal = wait->signal;
    if (!wait->unanswered.count && wait->watch_ns == SB_NEVER)
        signal = sb_cell_sleep_long(scanner->bag, scanner->cell, signal);
    int64_t recheck_ns = wait->recheck_ns + (signal == wait->signal ? 0 : SB_LONG_SLEEP_NS);
    struct timespec until =
        sb_timespec(MIN(MIN(recheck_ns, wait->watch_ns), MIN(wait->overdue_ns, wait->deadline_ns)));

    /* As libc does for its own waits: nothing but the system call runs while this is set. */
    int cancel_type = 0;
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &cancel_type); // NOLINT(cert-pos47-c)
    long rc = syscall(SYS_futex, &sb_cell_at(scanner->bag, scanner->cell)->signal,
                      FUTEX_WAIT_BITSET, signal, &until, NULL, FUTEX_BITSET_MATCH_ANY);
    pthread_setcanceltype(cancel_type, NULL);
    return rc < 0 && errno == EINTR ? -EINTR : 0;
}
