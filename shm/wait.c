#include "shm/wait.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/cancellable.h"
#include "common/clock.h"

void sb_wait_take_ticket(struct sb_wait *wait)
{
    /* Relaxed: it only decides order. */
    wait->early_ticket = 1 + atomic_fetch_add_explicit(&sb_header(wait->scanner.bag)->next_ticket,
                                                       1, memory_order_relaxed);
    wait->began_ns = sb_now_ns();
}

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
    /* Relaxed: arming publishes it (W). */
    atomic_store_explicit(&sb_cell_at(scanner->bag, scanner->cell)->loop, wait->loop,
                          memory_order_relaxed);
    if (wait->early_ticket)
        sb_cell_backdate(scanner->bag, scanner->cell, wait->early_ticket - 1);
    uint32_t max_waiters = atomic_load_explicit(&header->max_waiters, memory_order_relaxed);
    if (max_waiters && sb_cell_has_ahead(scanner->bag, scanner->cell, max_waiters)) {
        sb_cell_vacate(scanner->bag, scanner->cell); /* never armed, so it has nothing to pass on */
        scanner->cell = SB_NONE;
        return -EBUSY;
    }
    int64_t began_ns = wait->began_ns = wait->early_ticket ? wait->began_ns : sb_now_ns();
    wait->deadline_ns = timeout_ms < 0 ? SB_NEVER : began_ns + timeout_ms * SB_MS;
    wait->overdue_ns = overdue ? SB_NEVER : began_ns + (wait->expects_long ? 0 : patience_ns);
    wait->recheck_ns = (wait->early_ticket ? sb_now_ns() : began_ns) + SB_RECHECK_NS;
    wait->watch_ns = SB_NEVER;
    wait->unanswered.count = 0;
    wait->awaits_answer = wait->slept_long = wait->timed_out = wait->is_relied_on = false;
    if (scanner->queue == SB_NONE)
        sb_count(&header->counters.waits);
    wait->facts = sb_wait_facts(scanner->bag, scanner->cell, who);
    SB_PROBE(wait_begin, wait->pool_name, &wait->facts);
    return 0;
}

static bool is_listed(const struct sb_unanswered *unanswered, uint32_t cell)
{
    for (uint32_t i = 0; i < unanswered->count; i++)
        if (unanswered->list[i].cell == cell)
            return true;
    return false;
}

/*
 * Multi-slot waiters may have offers for hours. One that is listed twice running has answered in
 * between, or it would have been stalled, so it need not keep the whole line awake.
 */
static int recheck(struct sb_wait *wait)
{
    struct sb_unanswered before = wait->slept_long ? (struct sb_unanswered){0} : wait->unanswered;
    int rc = sb_scan(&wait->scanner, &wait->unanswered);
    wait->awaits_answer = false;
    for (uint32_t i = 0; i < wait->unanswered.count; i++)
        wait->awaits_answer |= !is_listed(&before, wait->unanswered.list[i].cell);
    return rc;
}

/* True if a recheck is due. The next is then due after `every_ns`. */
static bool run_timers(struct sb_wait *wait, int64_t now, int64_t every_ns)
{
    if (now >= wait->overdue_ns) {
        sb_cell_set_overdue(wait->scanner.bag, wait->scanner.cell);
        wait->overdue_ns = SB_NEVER;
    }
    if (now < wait->recheck_ns)
        return false;
    wait->recheck_ns = now + every_ns;
    SB_PROBE(wait_recheck, wait->pool_name, &wait->facts, now - wait->began_ns);
    return true;
}

static int64_t first_timer(const struct sb_wait *wait, int64_t recheck_ns)
{
    return MIN(MIN(recheck_ns, wait->watch_ns), MIN(wait->overdue_ns, wait->deadline_ns));
}

int64_t sb_wait_next_timer(const struct sb_wait *wait)
{
    return first_timer(wait, wait->recheck_ns);
}

/* Its rechecks are only for tracers, so they are seldom, and rounded up to come together. */
int64_t sb_wait_follow(struct sb_wait *wait, int64_t now)
{
    run_timers(wait, now, (int64_t)SB_FRONT_WAITERS * SB_RECHECK_NS);
    return first_timer(wait, (wait->recheck_ns / SB_RECHECK_NS + 1) * SB_RECHECK_NS);
}

int sb_wait_scan(struct sb_wait *wait)
{
    struct sb_scanner *scanner = &wait->scanner;
    sb_count_lost_wake_up(scanner);
    int64_t now = sb_now_ns();
    wait->rechecked = run_timers(wait, now, SB_RECHECK_NS);

    wait->signal = sb_cell_arm(scanner->bag, scanner->cell);
    /* Before the scan, so that few returns find nobody watching. */
    bool watches = wait->watch_every_ns && !sb_cells_are_watched(scanner->bag);
    if (watches)
        sb_cell_watch(scanner->bag, scanner->cell, wait->signal);
    wait->watch_ns = watches ? now + wait->watch_every_ns : SB_NEVER;
    uint64_t last_sum = scanner->sum;
    int rc = wait->rechecked ? recheck(wait) : sb_scan(scanner, NULL);
    if (watches && scanner->has_scanned && scanner->sum == last_sum)
        wait->watch_every_ns = 0; /* nobody is taking turns, so this watch is its last */
    scanner->has_scanned = true;
    wait->is_relied_on = watches || (wait->is_relied_on && rc != -EAGAIN);
    if (rc == -EAGAIN)
        sb_cell_set_asleep(scanner->bag, scanner->cell, wait->signal);
    return rc == -EAGAIN && now >= wait->deadline_ns ? -ETIMEDOUT : rc;
}

void sb_wait_end_watch(struct sb_wait *wait)
{
    const struct sb_scanner *scanner = &wait->scanner;
    if (!wait->is_relied_on)
        return;
    wait->is_relied_on = false;
    wait->watch_ns = SB_NEVER;
    sb_cell_unwatch(scanner->bag, scanner->cell, wait->signal);
    sb_scan(&(struct sb_scanner){.bag = scanner->bag, .cell = SB_NONE, .queue = SB_NONE}, NULL);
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

/*
 * For how many rechecks' time to sleep: a power of two. Each halving of the number ahead costs a
 * long sleeper a wake-up. So a newcomer does not sleep long, and in a line that moves there is only
 * one length. Only jobs use them all, since others' rechecks also notice interrupts, and show the
 * daemon that their threads live.
 */
static uint32_t rechecks_to_sleep(const struct sb_wait *wait)
{
    bool is_newcomer = wait->recheck_ns == wait->began_ns + SB_RECHECK_NS;
    if (is_newcomer || wait->awaits_answer || wait->watch_ns != SB_NEVER)
        return 1;
    uint32_t least = SB_FRONT_WAITERS;
    uint32_t most = SB_FRONT_WAITERS;
    if (wait->timed_out && wait->rechecked) {
        least = wait->is_job ? 1 : SB_FRONT_WAITERS;
        most = wait->is_job ? 1u << SB_MAX_AHEAD_LOG2 : 2 * SB_FRONT_WAITERS;
    }
    uint32_t ahead = sb_cell_count_ahead(wait->scanner.bag, wait->scanner.cell, most);
    return ahead < least ? 1 : 1u << (31 - __builtin_clz(ahead));
}

int64_t sb_wait_plan(struct sb_wait *wait)
{
    const struct sb_scanner *scanner = &wait->scanner;
    uint32_t signal = wait->signal;
    uint32_t rechecks = rechecks_to_sleep(wait);
    if (rechecks > 1)
        signal = sb_cell_sleep_long(scanner->bag, scanner->cell, signal, rechecks);
    wait->slept_long = signal != wait->signal;
    wait->signal = signal;
    int64_t recheck_ns = wait->recheck_ns;
    if (wait->slept_long) /* rounded down, since those that wake together find the caches warm */
        recheck_ns = (recheck_ns / SB_RECHECK_NS + rechecks - 1) * SB_RECHECK_NS;
    return first_timer(wait, recheck_ns);
}

int sb_wait_sleep(struct sb_wait *wait)
{
    const struct sb_scanner *scanner = &wait->scanner;
    int64_t until_ns = sb_wait_plan(wait);
    /* Returns rely on the watcher, so its sleep is relative: the program's clock may be a fake. */
    bool watches = wait->watch_ns != SB_NEVER;
    struct timespec until = sb_timespec(watches ? MAX(until_ns - sb_now_ns(), 0) : until_ns);

    int begun = sb_cancellable_begin();
    long rc = syscall(SYS_futex, &sb_cell_at(scanner->bag, scanner->cell)->signal,
                      watches ? FUTEX_WAIT : FUTEX_WAIT_BITSET, wait->signal, &until, NULL,
                      FUTEX_BITSET_MATCH_ANY);
    sb_cancellable_end(begun);
    wait->timed_out = rc < 0 && errno == ETIMEDOUT;
    return rc < 0 && errno == EINTR ? -EINTR : 0;
}
