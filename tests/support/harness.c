#include "tests/support/harness.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/syscall.h>

#include "daemon/store/member_table.h"
#include "shm/scan.h"
#include "shm/seat.h"
#include "tests/support/expect.h"
#include "tests/support/harness_messages.h"
#include "tests/support/idle.h"

#define MAX_WORKERS 8
#define POOLS_PER_SANDBOX 100 /* each leaves descriptors and a mapping until the sandbox ends */
#define TICK_NS (11 * SB_US)
#define DAY_NS (86400 * SB_SECOND)

struct harness harness;

static struct worker workers[MAX_WORKERS];
static size_t worker_count;
static struct worker *idle_member;
static unsigned pools_in_sandbox;
static _Atomic int64_t *clock_ns;

bool harness_clock(struct timespec *now)
{
    /* In a pool with queues a waiter first spins on the clock, which must let it finish. */
    static int64_t ticks_ns;
    if (harness.self && harness.expected.has_queues)
        ticks_ns += TICK_NS;
    if (harness.self)
        *now = sb_timespec(atomic_load(clock_ns) + ticks_ns);
    return harness.self;
}

static int step_become_worker(struct child_state *state, long join)
{
    harness.self = getpid();
    return join ? tracked_join(state, 0) : 0;
}

int tracked_join(struct child_state *state, long unused)
{
    (void)unused;
    return step_open(state, (long)harness.pool);
}

int tracked_leave(struct child_state *state, long unused)
{
    for (size_t i = 0; i < state->held; i++)
        tracker_note_return(harness.tracker, 0, &state->leases[i], harness.self);
    return step_close(state, unused);
}

static int tracked(child_step *borrow, struct child_state *state, long argument)
{
    size_t had = state->held;
    int rc = borrow(state, argument);
    for (size_t i = had; i < state->held; i++) {
        if (harness.expected.is_clean && !harness.expected.is_clean(&state->leases[i]))
            fail_msg("slot %u was lent as its last holder left it", state->leases[i].index);
        tracker_note_borrow(harness.tracker, 0, &state->leases[i], harness.self);
    }
    return rc;
}

int tracked_borrow(struct child_state *state, long timeout_ms)
{
    return tracked(step_borrow, state, timeout_ms);
}

int tracked_borrow_many(struct child_state *state, long count)
{
    return tracked(step_borrow_many, state, count);
}

int tracked_return(struct child_state *state, long unused)
{
    tracker_note_return(harness.tracker, 0, &state->leases[state->held - 1], harness.self);
    return step_return(state, unused);
}

int tracked_discard(struct child_state *state, long unused)
{
    (void)unused;
    tracker_note_return(harness.tracker, 0, &state->leases[--state->held], harness.self);
    return slotbag_discard(state->pool, &state->leases[state->held]);
}

int tracked_borrow_all(struct child_state *state, long unused)
{
    (void)unused;
    int rc = 0;
    while (rc == 0)
        rc = tracked_borrow(state, 0);
    return rc == -EAGAIN ? 0 : rc;
}

static int step_check_pool(struct child_state *state, long packed)
{
    if (!state->pool)
        return 0;
    int rc = tracked_borrow_all(state, 0);
    uint32_t values = 0;
    for (size_t i = 0; i < state->held; i++)
        values |= state->leases[i].value ? 1U << (*state->leases[i].value - '0') : 0;
    if (state->held != (uint32_t)packed || values != packed >> 32)
        fail_msg("the pool is not whole: it lent %zu slots, with values %#x", state->held, values);
    while (rc == 0 && state->held)
        rc = tracked_return(state, 0);
    return rc;
}

void harness_reset(void)
{
    pools_in_sandbox = 0;
}

void harness_open(const char *const settings[], struct expected_pool expected)
{
    if (pools_in_sandbox == POOLS_PER_SANDBOX) {
        assert_int_equal(sandbox_leave(NULL), 0);
        assert_int_equal(sandbox_enter(NULL), 0);
        harness_reset();
    }
    if (pools_in_sandbox++ == 0) {
        clock_ns = shared_memory(sizeof(*clock_ns));
        harness = (struct harness){.daemon = daemon_pid(), .tracker = tracker_open()};
    }
    atomic_store(clock_ns, (sb_now_ns() + DAY_NS) / SB_SECOND * SB_SECOND);
    snprintf(harness.pool, sizeof(harness.pool), "p%03u", pools_in_sandbox);
    ASSERT_OK(slotbag_create(harness.pool, settings));
    harness.bag = (expected.has_queues ? map_four_queues : map_segment)(harness.pool);
    harness.expected = expected;
    worker_count = 0;
    harness.someone_died = false;
    harness_open_messages(pools_in_sandbox == 1);
    idle_member = harness_holder(0);
    if (expected.is_clean)
        harness_await_idle(); /* while the slots are made */
}

static void finish(struct worker *worker)
{
    struct step_result report = child_finish(worker->child);
    worker->busy = false;
    worker->gave = report.rc;
    if (report.rc != 0 && report.rc != worker->may_give)
        fail_msg("worker %d got %d: %s", worker->child.pid, report.rc, report.errmsg);
}

void harness_begin(struct worker *worker, child_step *step, long argument)
{
    child_begin(worker->child, step, argument);
    worker->busy = true;
}

/* For a step that cannot block. */
static void run_to_completion(struct worker *worker, child_step *step, long argument)
{
    harness_begin(worker, step, argument);
    finish(worker);
}

static bool is_running(const struct worker *worker)
{
    return !worker->dead && !worker->stopped;
}

static bool is_in_line(const struct worker *worker)
{
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&harness.bag); cell++)
        if (sb_cell_read_owner(&harness.bag, cell, &who) && who.tid == (uint32_t)worker->child.pid)
            return true;
    return false;
}

bool harness_nobody_is_stopped(void)
{
    bool all_running = !harness.daemon_stopped;
    for (struct worker *worker = workers; worker < workers + worker_count; worker++)
        all_running &= !worker->stopped;
    return all_running;
}

/* A daemon that is asleep may yet have a command running, or be about to start the next. */
static bool daemon_has_slot_ops(void)
{
    if (!harness.expected.is_clean || harness.daemon_stopped)
        return false;
    if (harness_nobody_is_stopped())
        return harness_count_words(SB_PARKED);
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/task/%d/children", harness.daemon, harness.daemon);
    SB_AUTO_CLOSE int children = open(path, O_RDONLY | O_CLOEXEC);
    return read(children, path, 1) == 1;
}

static void await_all_idle(bool surely)
{
    int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS;
    for (bool idle = false; !idle;) {
        pid_t pids[MAX_WORKERS + 1];
        size_t count = 0;
        for (struct worker *worker = workers; worker < workers + worker_count; worker++)
            if (is_running(worker) && worker->busy)
                pids[count++] = worker->child.pid;
        if (!harness.daemon_stopped)
            pids[count++] = harness.daemon;
        idle = !daemon_has_slot_ops();
        await_idle(pids, count, surely);
        idle &= !daemon_has_slot_ops();
        for (struct worker *worker = workers; worker < workers + worker_count; worker++) {
            if (!is_running(worker) || !worker->busy)
                continue;
            if (child_is_done(worker->child))
                finish(worker);
            else if (!is_in_line(worker))
                idle = false;
        }
        if (!idle)
            pause_briefly(give_up_ns, "a parked slot, or a worker that sleeps outside the line");
    }
}

void harness_await_idle(void)
{
    await_all_idle(false);
}

void harness_run(struct worker *worker, child_step *step, long argument)
{
    harness_begin(worker, step, argument);
    harness_await_idle();
}

static struct worker *add_worker(bool join)
{
    assert_in_range(worker_count, 0, MAX_WORKERS - 1);
    struct worker *worker = &workers[worker_count];
    *worker = (struct worker){.child = child_start(NULL)};
    worker_count++;
    run_to_completion(worker, step_become_worker, join);
    return worker;
}

struct worker *harness_non_member(void)
{
    return add_worker(false);
}

struct worker *harness_holder(long slots)
{
    struct worker *worker = add_worker(true);
    for (long i = 0; i < slots; i++)
        run_to_completion(worker, tracked_borrow, 0);
    return worker;
}

struct worker *harness_idle_member(void)
{
    struct worker *worker = idle_member ? idle_member : harness_holder(0);
    idle_member = NULL;
    return worker;
}

struct worker *harness_waiter(long slots)
{
    struct worker *worker = add_worker(true);
    harness_run(worker, tracked_borrow_many, slots);
    assert_true(worker->busy);
    return worker;
}

void harness_kill(struct worker *worker)
{
    tracker_kill(harness.tracker, worker->child.pid);
    *worker = (struct worker){.child = worker->child, .dead = true};
    harness.someone_died = true;
}

void harness_kill_daemon(void)
{
    tracker_kill(harness.tracker, harness.daemon);
    harness.daemon_stopped = false;
    harness.daemon = daemon_pid();
}

void harness_stop_daemon(void)
{
    harness_await_idle();
    stop_process(harness.daemon);
    harness.daemon_stopped = true;
}

void harness_continue_daemon(void)
{
    continue_process(harness.daemon);
    harness.daemon_stopped = false;
}

static void pass_time(int64_t ns, bool ends_every_sleep)
{
    int64_t now = atomic_fetch_add(clock_ns, ns) + ns;
    /* To a waiter, a wake-up that has not changed its signal is the end of a bounded sleep. */
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&harness.bag); cell++)
        if (sb_cell_read_owner(&harness.bag, cell, &who) &&
            (ends_every_sleep || (who.tid && futex_deadline_ns((pid_t)who.tid) <= now)))
            syscall(SYS_futex, &sb_cell_at(&harness.bag, cell)->signal, FUTEX_WAKE, 1, NULL, NULL,
                    0);
    harness_await_idle();
}

void harness_recheck(void)
{
    pass_time(SB_RECHECK_NS, true);
}

void harness_pass_time(int64_t ns)
{
    await_all_idle(true); /* only one that is asleep shows its deadline */
    pass_time(ns, false);
}

bool harness_return_one(void)
{
    for (struct worker *worker = workers; worker < workers + worker_count; worker++) {
        if (is_running(worker) && !worker->busy &&
            tracker_count_held(harness.tracker, 0, worker->child.pid)) {
            run_to_completion(worker, tracked_return, 0);
            harness_await_idle();
            return true;
        }
    }
    return false;
}

static bool table_lists_the_dead(int table)
{
    struct member_entry entry;
    for (size_t i = 0; pread(table, &entry, sizeof(entry), (off_t)(i * sizeof(entry))) > 0; i++)
        for (struct worker *worker = workers; worker < workers + worker_count; worker++)
            if (worker->dead && entry.incarnation && entry.process.pid == worker->child.pid)
                return true;
    return false;
}

static void check_seats(int table)
{
    for (uint32_t seat = 0; seat < sb_seat_high_water(&harness.bag); seat++) {
        struct member_entry entry = {0};
        uint32_t member = sb_seat_member(&harness.bag, seat);
        if (member != SB_NONE &&
            (pread(table, &entry, sizeof(entry), (off_t)(member * sizeof(entry))) <= 0 ||
             !entry.incarnation))
            fail_msg("a seat was left behind");
    }
}

void harness_await_reclaims(void)
{
    SB_AUTO_CLOSE int table = open(
        format("%s/pools/%s.members", getenv("SLOTBAG_DIR"), harness.pool), O_RDONLY | O_CLOEXEC);
    assert_true(table >= 0);
    for (int64_t give_up_ns = sb_now_ns() + DEADLINE_MS * SB_MS; table_lists_the_dead(table);)
        pause_briefly(give_up_ns, "the daemon to reclaim from the dead");
    harness_await_idle();
    check_seats(table);
}

static enum sb_state state_of_slot(uint32_t index)
{
    return sb_read_word(&harness.bag, index).state;
}

uint32_t harness_count_words(enum sb_state state)
{
    uint32_t count = 0;
    for (uint32_t index = 0; index < sb_slot_count(&harness.bag); index++)
        count += state_of_slot(index) == state;
    return count;
}

bool harness_anyone_waits(void)
{
    for (struct worker *worker = workers; worker < workers + worker_count; worker++)
        if (is_running(worker) && worker->busy)
            return true;
    return false;
}

static const struct worker *worker_with(uint32_t tid)
{
    for (struct worker *worker = workers; worker < workers + worker_count; worker++)
        if ((uint32_t)worker->child.pid == tid)
            return worker;
    return NULL;
}

bool harness_is_stopped(pid_t pid)
{
    return worker_with((uint32_t)pid)->stopped;
}

static const char *fault_in_line(void)
{
    uint32_t oldest = SB_NONE;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&harness.bag); cell++) {
        struct sb_cell_owner who;
        if (!sb_cell_read_owner(&harness.bag, cell, &who))
            continue;
        const struct worker *worker = worker_with(who.tid);
        if (!worker || (!worker->busy && !harness.daemon_stopped))
            return "a cell was left behind";
        if (!is_running(worker))
            continue;
        uint32_t queue = sb_cell_queue(&harness.bag, cell);
        const char *fault = queue == SB_NONE ? NULL : harness_fault_in_message_line(queue);
        if (fault)
            return fault;
        if (queue == SB_NONE && (oldest == SB_NONE || sb_cell_ticket(&harness.bag, cell) <
                                                          sb_cell_ticket(&harness.bag, oldest)))
            oldest = cell;
    }
    uint32_t spare = harness_count_words(SB_FREE) + harness_count_words(SB_OFFERED);
    if (oldest != SB_NONE && spare >= atomic_load(&sb_cell_at(&harness.bag, oldest)->need))
        return "a waiter sleeps beside a slot";
    return NULL;
}

/* Each sender that waits for room has a lease, of which the tracker has let go. */
static uint32_t count_unexplained_leases(void)
{
    uint32_t count = -tracker_count_held(harness.tracker, 0, 0);
    for (struct sb_word_walk walk = sb_walk_words(&harness.bag); sb_walk_next(&walk);)
        count += state_of_slot(walk.index) == SB_HELD;
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&harness.bag); cell++)
        count -= sb_cell_read_owner(&harness.bag, cell, &who) &&
                 sb_cell_queue(&harness.bag, cell) - SB_ROOM < SB_MAX_QUEUES;
    return count;
}

static const char *fault_in_words(void)
{
    for (uint32_t index = 0; index < sb_slot_count(&harness.bag); index++)
        if (tracker_holder(harness.tracker, 0, index) && state_of_slot(index) != SB_HELD)
            return "a slot was taken from its holder";
    if (!harness_nobody_is_stopped())
        return NULL;
    if (count_unexplained_leases())
        return "a slot was lost";
    uint32_t held = harness_count_words(SB_HELD);
    uint32_t circulating = sb_slot_count(&harness.bag) - harness_count_words(SB_PARKED);
    if (circulating != (held > harness.expected.slots ? held : harness.expected.slots))
        return "the wrong number of slots is in circulation";
    return harness_fault_in_references();
}

static const char *any_fault(void)
{
    const char *fault = fault_in_words();
    return fault ? fault : fault_in_line();
}

static void show_harness(void)
{
    for (struct sb_word_walk walk = sb_walk_words(&harness.bag); sb_walk_next(&walk);)
        print_error("word %u: %#llx; its slot is held by %d\n", walk.index,
                    (unsigned long long)atomic_load(sb_word_at(&harness.bag, walk.index)),
                    tracker_holder(harness.tracker, 0, sb_buffer_index(&harness.bag, walk.index)));
    struct sb_cell_owner who;
    for (uint32_t cell = 0; cell < sb_cell_high_water(&harness.bag); cell++)
        if (sb_cell_read_owner(&harness.bag, cell, &who))
            print_error("cell %u: signal %#x, member %u, thread %u\n", cell,
                        atomic_load(&sb_cell_at(&harness.bag, cell)->signal), who.member, who.tid);
}

void harness_check(void)
{
    harness_settle_ticket();
    if (!any_fault())
        return;
    await_all_idle(true);
    if (sb_cells_are_watched(&harness.bag))
        harness_pass_time(HARNESS_TURN_NS);
    await_all_idle(true);
    const char *fault = any_fault();
    if (!fault)
        return;
    show_harness();
    fail_msg("%s", fault);
}

struct worker *harness_any_idle_worker(void)
{
    for (struct worker *worker = workers; worker < workers + worker_count; worker++)
        if (is_running(worker) && !worker->busy)
            return worker;
    return harness_holder(0);
}

/* For when nobody is known to hold a slot: one that was served may not have said so yet. */
static bool serves_another(void)
{
    if (!harness_anyone_waits() && !harness_count_words(SB_QUEUED))
        return false;
    await_all_idle(true);
    harness_check();
    if (!harness_return_one() && !harness_move_messages())
        assert_false(harness_anyone_waits());
    return true;
}

void harness_close(void)
{
    do {
        harness_check();
    } while (harness_return_one() || serves_another());
    for (struct worker *worker = workers; worker < workers + worker_count; worker++) {
        if (!worker->dead)
            run_to_completion(worker, step_check_pool,
                              (long)harness.expected.values << 32 | harness.expected.slots);
        if (harness.expected.is_clean)
            await_all_idle(true);
    }
    if (harness_missing_messages() >
        (uint64_t)(harness.expected.may_drop ? queue_number(harness.pool, FIRST, "dropped") : 0))
        fail_msg("a message was lost");
    for (struct worker *worker = workers; worker < workers + worker_count; worker++)
        if (!worker->dead)
            harness_kill(worker);
}
