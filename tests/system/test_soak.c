/*
 * Random kills and stops among busy workers. No slot is lost or doubled, every message is received
 * by each of its queues or counted as dropped, and the daemon does not grow. SOAK_FAULTS in the
 * environment sets how many faults each run injects. One run has bias forced on.
 *
 * In the first half the daemon is killed too. In the second it is only stopped, so that one
 * daemon lives long enough to show a leak.
 */
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "tests/support/biases.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/message_load.h"
#include "tests/support/soak_workers.h"

#define DEFAULT_FAULTS 1000
#define FAULTS_PER_ROUND 100
#define WORKERS MESSAGE_LOAD_WORKERS
#define MAX_AT_ONCE 3
#define LONGEST_RUN 64
#define LONGEST_GAP_US 600
#define LONGEST_BUILD_US 40000
#define MEMORY_SLACK_KB 32 /* the heap's top moves with the moment's members and connections */

#define SOON "handoff_timeout=1ms" /* for a ticket that died with its exporter */

enum {
    BUFFERS,
    TOKENS,
    COUNT,  /* builds take from it too */
    SHARES, /* its values are picked, and drained */
    MAIL,   /* this and the next have queues */
    FRAMES,
};

static const struct {
    const char *name;
    const char *settings[9];
    uint32_t slots; /* that can be had at once */
} pools[] = {
    [BUFFERS] = {"buffers", {"slots=3", "size=16K"}, 3},
    [TOKENS] = {"tokens", {"values=a,b,c,d", "fair=strict"}, 4},
    [COUNT] = {"count", {"slots=5"}, 5},
    [SHARES] = {"shares", {"values=a,a,b,b,c,d,e", "fair=users", "max_per_user=4"}, 4},
    [MAIL] = {"mail", {"slots=4", "size=64", FOUR_QUEUES, "dead_letters=drop", SOON}, 4},
    [FRAMES] = {"frames",
                {"slots=4", "size=8K", FOUR_QUEUES, "redeliver=1", "max_depth=third:2",
                 "keep_latest=fourth", "temporary=yes", SOON},
                4},
};

/* Not NULL under AddressSanitizer, which keeps what is freed, and looks for leaks itself. */
__attribute__((weak, visibility("default"))) void __asan_init(void);

static struct rng rng;
static struct tracker *tracker;
static _Atomic uint64_t *cycles; /* of each worker */
static struct deliveries *deliveries[SB_LENGTH(pools)];
static struct message_load_tickets *tickets[SB_LENGTH(pools)];
static pid_t builder;
static bool is_drained;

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
    bool picks = which == SHARES && count <= 2 && rng_below(&rng, 2);
    int rc = picks        ? slotbag_borrow_values(pool, (const char *[]){"b", "c", NULL}, count,
                                                  timeout_ms, leases)
             : count == 1 ? slotbag_borrow(pool, timeout_ms, leases)
                          : slotbag_borrow_many(pool, count, timeout_ms, leases);
    if (got_no_slot(rc, timeout_ms))
        return false;
    pid_t self = getpid();
    for (size_t i = 0; i < count; i++) {
        tracker_note_borrow(tracker, which, &leases[i], self);
        if (picks)
            assert_in_range(*leases[i].value, 'b', 'c');
    }
    pause_sometimes();
    for (size_t i = 0; i < count; i++) {
        tracker_note_return(tracker, which, &leases[i], self);
        ASSERT_OK((rng_below(&rng, 16) ? slotbag_return : slotbag_discard)(pool, &leases[i]));
    }
    return true;
}

static struct message_load load_on(size_t which, struct slotbag *pool, size_t worker)
{
    return (struct message_load){pool, tracker, which, tickets[which], worker, &rng};
}

static bool move_message(size_t which, struct slotbag *pool, size_t worker)
{
    struct message_load load = load_on(which, pool, worker);
    return message_load_step(&load);
}

static _Noreturn void work(size_t worker)
{
    static const int timeouts_ms[] = {-1, -1, -1, 0, 1};
    struct slotbag *handles[SB_LENGTH(pools)] = {0};
    for (;;) {
        size_t which = rng_below(&rng, SB_LENGTH(pools));
        if (!handles[which])
            ASSERT_OK(slotbag_open(pools[which].name, NULL, &handles[which]));
        size_t count = rng_below(&rng, 4) ? 1 : 1 + rng_below(&rng, MAX_AT_ONCE);
        int timeout_ms = timeouts_ms[rng_below(&rng, SB_LENGTH(timeouts_ms))];
        /* Only a worker that comes straight back uses a bias, or is given a turn. */
        for (uint32_t run = rng_below(&rng, 16) ? 1 : rng_below(&rng, LONGEST_RUN); run > 0; run--)
            cycles[worker] += which >= MAIL ? move_message(which, handles[which], worker)
                                            : use_slots(which, handles[which], count, timeout_ms);
        if (rng_below(&rng, 500) == 0) {
            slotbag_close(handles[which]);
            handles[which] = NULL;
        }
    }
}

static void drain_or_undrain(void)
{
    resume_daemon();
    is_drained = !is_drained;
    succeeded(SLOTBAG(is_drained ? "drain" : "undrain", "shares", "d"));
}

static void leave_process_group(void)
{
    setpgid(0, 0);
}

/* It reaps what the build leaves, since to the test a process that fails is a fault. */
static _Noreturn void build_and_kill(uint32_t after_us)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    struct program run = program_start(
        leave_process_group, (const char *[]){built("bin/slotbag"), "run", "count", "--jobserver",
                                              "make", "-f", sandbox_path("Makefile"), NULL});
    usleep(after_us);
    pid_t keeper = child_of(run.pid, 0);
    kill(keeper && after_us % 2 ? keeper : -run.pid, SIGKILL);
    while (wait(NULL) > 0) {
    }
    _exit(EXIT_SUCCESS);
}

static void start_build(void)
{
    if (builder && !has_exited(builder))
        return;
    uint32_t after_us = rng_below(&rng, LONGEST_BUILD_US);
    builder = fork_child();
    if (builder == 0)
        build_and_kill(after_us);
}

static const struct fault faults[] = {
    {kill_worker, 120}, {stop_worker, 72},     {stop_daemon, 6},
    {kill_daemon, 2},   {drain_or_undrain, 3}, {start_build, 3},
};

/* With the workers still busy, each of them is served, and so is a request for every slot. */
static void check_progress(void)
{
    continue_workers();
    continue_daemon();
    for (size_t which = 0; which < SB_LENGTH(pools); which++) {
        struct slotbag *pool = NULL;
        ASSERT_OK(slotbag_open(pools[which].name, NULL, &pool));
        if (!use_slots(which, pool, pools[which].slots, DEADLINE_MS))
            fail_msg("a slot is lost: %s", slotbag_errmsg());
        slotbag_close(pool);
    }
    await_workers(cycles);
}

static void inject_round(bool spare_daemon)
{
    soak_begin_round();
    for (int injected = 0; injected < FAULTS_PER_ROUND;) {
        const struct fault *fault = RNG_PICK(&rng, faults);
        /* A daemon that a build started would not be the test's child. */
        if (fault->strike == (spare_daemon ? kill_daemon : start_build))
            continue;
        fault->strike();
        injected++;
        pause_and_resume(LONGEST_GAP_US);
    }
    check_progress();
}

static bool has_emptied_the_queues(size_t which, struct slotbag *pool)
{
    struct message_load load = load_on(which, pool, 0);
    message_load_drain(&load);
    return pool_number(pools[which].name, "free") == pools[which].slots;
}

static long long sum_over_queues(size_t which, const char *field)
{
    long long sum = 0;
    for (int queue = FIRST; queue <= FOURTH; queue++)
        sum += queue_number(pools[which].name, queue, field);
    return sum;
}

/* The tracker misses a message when its slot is next borrowed. */
static void account_for_messages(size_t which)
{
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open(pools[which].name, NULL, &pool));
    EVENTUALLY(has_emptied_the_queues(which, pool));
    assert_true(use_slots(which, pool, pools[which].slots, DEADLINE_MS));
    slotbag_close(pool);
    assert_in_range(deliveries[which]->missing, 0, sum_over_queues(which, "dropped"));
}

/* Ends with every worker dead and every pool whole. */
static void soak(long rounds, bool spare_daemon)
{
    for (size_t i = 0; i < WORKERS; i++)
        start_worker(i);
    for (long round = 0; round < rounds; round++)
        inject_round(spare_daemon);
    end_workers();
    EVENTUALLY(!builder || has_exited(builder));
    builder = 0;
    for (size_t which = 0; which < SB_LENGTH(pools); which++) {
        if (which >= MAIL)
            account_for_messages(which);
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
    long rounds = soak_begin(DEFAULT_FAULTS, daemon_pid) / FAULTS_PER_ROUND;
    long warming = rounds / 10 + 1;
    assert_true(rounds / 2 > warming);
    rng = rng_for_test();
    tracker = tracker_open();
    cycles = shared_memory(WORKERS * sizeof(*cycles));
    prepare_workers(WORKERS, &rng, tracker, work);
    builder = 0;
    is_drained = false;
    write_file(sandbox_path("Makefile"), "all: 1 2 3 4 5 6 7 8\n1 2 3 4 5 6 7 8:; @sleep 0.005\n");
    for (size_t which = 0; which < SB_LENGTH(pools); which++) {
        ASSERT_OK(slotbag_create(pools[which].name, pools[which].settings));
        if (which < MAIL)
            continue;
        deliveries[which] = tracker_expect_messages(tracker, which, MESSAGE_LOAD_LOSSY);
        tickets[which] = message_load_open_tickets();
    }
    struct slotbag *keeps_frames = NULL;
    ASSERT_OK(slotbag_open("frames", NULL, &keeps_frames));

    soak(rounds - rounds / 2, false);

    kill_daemon(); /* the next has no workers yet, so its descriptors can be counted */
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
    for (size_t which = 0; which < SB_LENGTH(pools); which++)
        if (which >= MAIL)
            print_message("%s: %llu messages, %lld redelivered, %lld dropped\n", pools[which].name,
                          (unsigned long long)deliveries[which]->sent,
                          sum_over_queues(which, "redelivered"), sum_over_queues(which, "dropped"));
    assert_int_equal(daemon_pid(), daemon);
    EVENTUALLY(count_paths(descriptors) <= first_count);
    if (!__asan_init)
        assert_in_range(final_kb, 0, warm_kb + MEMORY_SLACK_KB);

    slotbag_close(keeps_frames);
    EVENTUALLY(count_paths(bag_path("pools/frames.*")) == 0);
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
    for (size_t which = 0; which < FRAMES; which++) {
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
