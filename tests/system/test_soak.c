/*
 * Random kills and stops among busy workers. No slot is lost or doubled, every message is received
 * or counted as dropped, and the daemon does not grow. SOAK_FAULTS in the environment sets how many
 * faults each run injects. One run has bias forced on.
 *
 * In the first half the daemon is killed too. In the second it is only stopped, so that one
 * daemon lives long enough to show a leak.
 */
#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "tests/support/biases.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/messages.h"
#include "tests/support/random.h"
#include "tests/support/tracker.h"

#define DEFAULT_FAULTS 1000
#define FAULTS_PER_ROUND 100
#define ROUND_LIMIT_SECONDS 600
#define WORKERS 6
#define MAX_AT_ONCE 3
#define LONGEST_RUN 64
#define LONGEST_GAP_US 600
#define MEMORY_SLACK_KB 32 /* the heap's top moves with the moment's members and connections */

static const struct {
    const char *name;
    const char *settings[5];
    uint32_t slots;
} pools[] = {
    {"buffers", {"slots=3", "size=16K"}, 3},
    {"tokens", {"values=a,b,c,d", "fair=strict"}, 4},
    {"count", {"slots=5"}, 5},
    {"mail", {"slots=4", "size=64", QUEUES, "redeliver=1"}, 4},
};

#define WITH_QUEUES (SB_LENGTH(pools) - 1)

/* Not NULL under AddressSanitizer, which keeps what is freed, and looks for leaks itself. */
__attribute__((weak, visibility("default"))) void __asan_init(void);

static struct rng rng;
static struct tracker *tracker;
static _Atomic uint64_t *cycles; /* of each worker */
static pid_t workers[WORKERS];
static pid_t daemon_stopped;
static pid_t known_daemon;

static void pause_sometimes(void)
{
    if (rng_below(&rng, 32) == 0)
        usleep(rng_below(&rng, 100));
}

static bool got_no_slot(int rc, int timeout_ms)
{
    if (rc == (timeout_ms ? -ETIMEDOUT : -EAGAIN))
        return true;
    ASSERT_OK(rc);
    return false;
}

/* Gives false if it got no slot. */
static bool use_slots(size_t which, struct slotbag *pool, size_t count, int timeout_ms)
{
    struct slotbag_lease leases[TRACKER_SLOTS];
    int rc = count == 1 ? slotbag_borrow(pool, timeout_ms, leases)
                        : slotbag_borrow_many(pool, count, timeout_ms, leases);
    if (got_no_slot(rc, timeout_ms))
        return false;
    pid_t self = getpid();
    for (size_t i = 0; i < count; i++)
        tracker_note_borrow(tracker, which, &leases[i], self);
    pause_sometimes();
    for (size_t i = 0; i < count; i++) {
        tracker_note_return(tracker, which, &leases[i], self);
        ASSERT_OK((rng_below(&rng, 16) ? slotbag_return : slotbag_discard)(pool, &leases[i]));
    }
    return true;
}

enum {
    NEW_MESSAGE = FIRST - 1
};

/* Takes a new message to the first queue, or one from there to the second, or returns one from
 * there. */
static bool move_message(struct slotbag *pool, int from, int timeout_ms)
{
    struct slotbag_lease lease;
    int rc = from == NEW_MESSAGE ? slotbag_borrow(pool, timeout_ms, &lease)
                                 : slotbag_recv(pool, from, timeout_ms, &lease);
    if (got_no_slot(rc, timeout_ms))
        return false;
    pid_t self = getpid();
    (from == NEW_MESSAGE ? tracker_note_borrow : tracker_note_receive)(tracker, WITH_QUEUES, &lease,
                                                                       self);
    pause_sometimes();
    if (from == SECOND)
        tracker_note_return(tracker, WITH_QUEUES, &lease, self);
    ASSERT_OK(from == SECOND ? slotbag_return(pool, &lease)
                             : tracker_send(tracker, WITH_QUEUES, pool, &lease, from + 1, self));
    return true;
}

/* No wait is without limit, since every worker might be waiting at the same queue. */
static bool move_any_message(struct slotbag *pool)
{
    return move_message(pool, NEW_MESSAGE + (int)rng_below(&rng, 3), rng_below(&rng, 16) == 0);
}

static _Noreturn void work(size_t worker)
{
    static const int timeouts_ms[] = {-1, -1, -1, 0, 1};
    /* The test and the daemon should not have to queue behind the workers for a processor. */
    setpriority(PRIO_PROCESS, 0, getpriority(PRIO_PROCESS, 0) + 5);
    struct slotbag *handles[SB_LENGTH(pools)] = {0};
    for (;;) {
        size_t which = rng_below(&rng, SB_LENGTH(pools));
        if (!handles[which])
            ASSERT_OK(slotbag_open(pools[which].name, NULL, &handles[which]));
        size_t count = rng_below(&rng, 4) ? 1 : 1 + rng_below(&rng, MAX_AT_ONCE);
        int timeout_ms = timeouts_ms[rng_below(&rng, SB_LENGTH(timeouts_ms))];
        /* Only a worker that comes straight back uses a bias, or is given a turn. */
        for (uint32_t run = rng_below(&rng, 16) ? 1 : rng_below(&rng, LONGEST_RUN); run > 0; run--)
            cycles[worker] += which == WITH_QUEUES
                                  ? move_any_message(handles[which])
                                  : use_slots(which, handles[which], count, timeout_ms);
        if (rng_below(&rng, 500) == 0) {
            slotbag_close(handles[which]);
            handles[which] = NULL;
        }
    }
}

static void start_worker(size_t worker)
{
    struct rng own = rng_split(&rng);
    workers[worker] = fork_child();
    if (workers[worker] == 0) {
        rng = own;
        work(worker);
    }
}

/* Unlike stop_process() it does not poll, which here would take most of the time. */
static void halt(pid_t pid)
{
    siginfo_t info;
    assert_int_equal(kill(pid, SIGSTOP), 0);
    assert_int_equal(waitid(P_PID, (id_t)pid, &info, WSTOPPED | WEXITED | WNOWAIT), 0);
    assert_int_equal(info.si_code, CLD_STOPPED);
}

static void continue_workers(void)
{
    for (size_t i = 0; i < WORKERS; i++)
        continue_process(workers[i]);
}

static void continue_daemon(void)
{
    if (daemon_stopped)
        continue_process(daemon_stopped);
    daemon_stopped = 0;
}

static bool is_our_child(pid_t pid)
{
    return waitid(P_PID, (id_t)pid, &(siginfo_t){0}, WEXITED | WNOHANG | WNOWAIT) == 0;
}

static pid_t find_daemon(void)
{
    if (!known_daemon)
        known_daemon = daemon_pid();
    /* It may be serving before the process that forked it has exited and left it to us. */
    EVENTUALLY(is_our_child(known_daemon));
    return known_daemon;
}

static void kill_worker(void)
{
    size_t worker = rng_below(&rng, WORKERS);
    tracker_kill(tracker, workers[worker]);
    start_worker(worker);
}

static void stop_worker(void)
{
    halt(workers[rng_below(&rng, WORKERS)]);
}

static void stop_daemon(void)
{
    daemon_stopped = find_daemon();
    halt(daemon_stopped);
}

/* The workers start the next. */
static void kill_daemon(void)
{
    tracker_kill(tracker, find_daemon());
    known_daemon = daemon_stopped = 0;
}

static const struct fault {
    void (*strike)(void);
    unsigned weight;
} faults[] = {
    {kill_worker, 120},
    {stop_worker, 72},
    {stop_daemon, 6},
    {kill_daemon, 2},
};

/* Daemons that lost a race to start exit at once. Anything else that has ended is a failure. */
static void reap_strays(void)
{
    int status = 0;
    for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        if (status != 0)
            fail_msg("process %d ended by itself, with status %#x", pid, status);
}

static bool has_cycled(size_t worker, uint64_t since)
{
    reap_strays();
    return cycles[worker] > since;
}

/* With the workers still busy, each of them is served, and so is a request for every slot. */
static void check_progress(void)
{
    continue_workers();
    continue_daemon();
    uint64_t before[WORKERS];
    for (size_t i = 0; i < WORKERS; i++)
        before[i] = cycles[i];
    for (size_t which = 0; which < SB_LENGTH(pools); which++) {
        struct slotbag *pool = NULL;
        ASSERT_OK(slotbag_open(pools[which].name, NULL, &pool));
        if (!use_slots(which, pool, pools[which].slots, DEADLINE_MS))
            fail_msg("a slot is lost: %s", slotbag_errmsg());
        slotbag_close(pool);
    }
    for (size_t i = 0; i < WORKERS; i++)
        EVENTUALLY(has_cycled(i, before[i]));
}

static void inject_round(bool spare_daemon)
{
    alarm(ROUND_LIMIT_SECONDS);
    for (int injected = 0; injected < FAULTS_PER_ROUND;) {
        const struct fault *fault = RNG_PICK(&rng, faults);
        if (spare_daemon && fault->strike == kill_daemon)
            continue;
        fault->strike();
        injected++;
        usleep(rng_below(&rng, LONGEST_GAP_US));
        if (rng_below(&rng, 3) == 0)
            continue_workers();
        if (rng_below(&rng, 3) == 0)
            continue_daemon();
    }
    check_progress();
}

static bool has_emptied_the_queues(struct slotbag *pool)
{
    while (move_message(pool, FIRST, 0) || move_message(pool, SECOND, 0)) {
    }
    return pool_number("mail", "free") == pools[WITH_QUEUES].slots;
}

static uint64_t dropped_messages(void)
{
    return (uint64_t)(queue_number("mail", FIRST, "dropped") +
                      queue_number("mail", SECOND, "dropped"));
}

/* The tracker misses a message when its slot is next borrowed. */
static void account_for_messages(void)
{
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("mail", NULL, &pool));
    EVENTUALLY(has_emptied_the_queues(pool));
    assert_true(use_slots(WITH_QUEUES, pool, pools[WITH_QUEUES].slots, DEADLINE_MS));
    slotbag_close(pool);
    assert_in_range(tracker_missing_messages(tracker), 0, dropped_messages());
}

/* Ends with every worker dead and every pool whole. */
static void soak(long rounds, bool spare_daemon)
{
    for (size_t i = 0; i < WORKERS; i++)
        start_worker(i);
    for (long round = 0; round < rounds; round++)
        inject_round(spare_daemon);
    for (size_t i = 0; i < WORKERS; i++)
        tracker_kill(tracker, workers[i]);
    account_for_messages();
    for (size_t which = 0; which < SB_LENGTH(pools); which++) {
        assert_whole(pools[which].name, pools[which].slots);
        EVENTUALLY(pool_number(pools[which].name, "waiting") == 0);
    }
}

static long memory_kb(pid_t pid)
{
    static const char key[] = "\nAnonymous:";
    const char *field = strstr(read_file(format("/proc/%d/smaps_rollup", pid)), key);
    assert_non_null(field);
    return strtol(field + strlen(key), NULL, 10);
}

static void soak_and_measure(void)
{
    const char *asked = getenv("SOAK_FAULTS");
    long rounds = (asked ? strtol(asked, NULL, 10) : DEFAULT_FAULTS) / FAULTS_PER_ROUND;
    long warming = rounds / 10 + 1;
    assert_true(rounds / 2 > warming);
    rng = rng_for_test();
    tracker = tracker_open();
    cycles = shared_memory(WORKERS * sizeof(*cycles));
    known_daemon = daemon_stopped = 0;
    for (size_t which = 0; which < SB_LENGTH(pools); which++)
        ASSERT_OK(slotbag_create(pools[which].name, pools[which].settings));

    soak(rounds - rounds / 2, false);

    kill_daemon(); /* the next has no members yet, so its descriptors can be counted */
    pid_t daemon = find_daemon();
    const char *descriptors = format("/proc/%d/fd/*", daemon);
    size_t first_count = count_paths(descriptors);
    assert_true(first_count > 0);
    soak(warming, true);
    long warm_kb = memory_kb(daemon);
    soak(rounds / 2 - warming, true);
    long final_kb = memory_kb(daemon);

    uint64_t total = 0;
    for (size_t i = 0; i < WORKERS; i++)
        total += cycles[i];
    print_message("%ld faults among %llu borrows; the daemon went from %ld to %ld KiB\n",
                  rounds * FAULTS_PER_ROUND, (unsigned long long)total, warm_kb, final_kb);
    print_message("%llu messages, %lld redelivered, %llu dropped\n",
                  (unsigned long long)tracker_messages(tracker),
                  queue_number("mail", FIRST, "redelivered") +
                      queue_number("mail", SECOND, "redelivered"),
                  (unsigned long long)dropped_messages());
    assert_int_equal(daemon_pid(), daemon);
    EVENTUALLY(count_paths(descriptors) <= first_count);
    if (!__asan_init)
        assert_in_range(final_kb, 0, warm_kb + MEMORY_SLACK_KB);
}

static void test_nothing_is_lost_or_doubled_and_the_daemon_stays_flat(void **state)
{
    (void)state;
    soak_and_measure();
}

static void test_the_same_with_bias_forced_on(void **state)
{
    (void)state;
    force_bias();
    soak_and_measure();
    uint64_t biases = 0;
    uint64_t barriers = 0;
    for (size_t which = 0; which < SB_LENGTH(pools); which++) {
        struct sb_bag bag = map_segment(pools[which].name);
        EVENTUALLY(count_seats_taken(&bag) == 0);
        biases += count_biases_begun(&bag);
        barriers += count_barriers(&bag);
    }
    print_message("%llu biases, %llu barriers\n", (unsigned long long)biases,
                  (unsigned long long)barriers);
    assert_true(barriers > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_nothing_is_lost_or_doubled_and_the_daemon_stays_flat),
        TEST(test_the_same_with_bias_forced_on),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
