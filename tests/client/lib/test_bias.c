/* How a bias is earned, and that nobody can tell a biased slot from another. */
#include <signal.h>
#include <sys/wait.h>

#include "tests/support/biases.h"
#include "tests/support/daemon.h"
#include "tests/support/metrics.h"
#include "tests/support/seccomp.h"
#include "tests/support/tracer.h"

#define SLOTS 2

static struct sb_bag bag;
static size_t allocations;

#ifndef __SANITIZE_ADDRESS__
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);

__attribute__((visibility("default"))) void *malloc(size_t size)
{
    allocations++;
    return __libc_malloc(size);
}

__attribute__((visibility("default"))) void *calloc(size_t count, size_t size)
{
    allocations++;
    return __libc_calloc(count, size);
}
#endif

#define CREATE_P(...) (CREATE("p", __VA_ARGS__), bag = map_segment("p"))

static int step_cycle(struct child_state *state, long rounds)
{
    int rc = 0;
    while (rc == 0 && rounds-- > 0 && (rc = step_borrow(state, 0)) == 0)
        rc = step_return(state, 0);
    return rc;
}

static int step_earn_without_the_kernel(struct child_state *state, long unused)
{
    (void)unused;
    ASSERT_OK(step_cycle(state, 1)); /* maps the slot */
    size_t before = allocations;
    assert_true(forbid_system_calls());
    bool worked = earn_bias(state->pool, &bag, 1) > 0 && step_cycle(state, 100000) == 0;
    return (int)syscall(SYS_exit_group, !worked               ? 1
                                        : !count_biased(&bag) ? 2
                                                              : 3 * (allocations != before));
}

static void test_a_bias_is_earned_and_used_with_no_system_call_or_allocation(void **state)
{
    (void)state;
    static const char *const kinds[] = {"slots=1", "size=4K", "values=a,b"};
    for (size_t i = 0; i < SB_LENGTH(kinds); i++) {
        const char *name = format("p%zu", i);
        CREATE(name, kinds[i], i == 1 ? "slots=2" : NULL);
        bag = map_segment(name);
        struct child child = child_start(name);
        child_begin(child, step_earn_without_the_kernel, 0);
        assert_int_equal(await_exit(child.pid), 0);
    }
}

static void test_a_bias_must_be_earned_and_more_slowly_after_each_revocation(void **state)
{
    (void)state;
    CREATE_P("slots=1");
    struct slotbag *owner = open_pool("p");
    struct child other = child_start("p");
    int first = earn_bias(owner, &bag, 1);
    int last = first;
    assert_true(first > 100);
    for (int revocations = 0; revocations < 4; revocations++) {
        EXPECT_STEP(other, step_cycle, 1);
        assert_int_equal(count_biased(&bag), 0);
        last = earn_bias(owner, &bag, 1);
    }
    assert_true(last > 4 * first);
}

static int step_take_singly(struct child_state *state, long count)
{
    int rc = 0;
    while (rc == 0 && count-- > 0)
        rc = step_borrow(state, 0);
    for (size_t i = 0; i < state->held; i++)
        assert_int_equal(state->leases[i].flags, 0);
    return rc;
}

static void borrows_at_once(void)
{
    struct child other = child_start("p");
    EXPECT_STEP(other, step_take_singly, SLOTS);
    assert_int_equal(child_do(other, step_borrow, 0).rc, -EAGAIN);
    EXPECT_STEP(other, step_close, 0);
}

static void borrows_with_a_timeout(void)
{
    struct child other = holder("p", SLOTS);
    EXPECT_STEP(other, step_close, 0);
}

static void take_both(int (*take)(struct slotbag *pool, struct slotbag_lease leases[]))
{
    struct slotbag *pool = NULL;
    struct slotbag_lease leases[SLOTS] = {0};
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    ASSERT_OK(take(pool, leases));
    assert_int_equal(leases[0].flags | leases[1].flags, 0);
    slotbag_close(pool);
}

static int by_borrow_many(struct slotbag *pool, struct slotbag_lease leases[])
{
    return slotbag_borrow_many(pool, SLOTS, -1, leases);
}

static int by_requests(struct slotbag *pool, struct slotbag_lease leases[])
{
    int rc = 0;
    for (size_t i = 0; rc == 0 && i < SLOTS; i++) {
        struct slotbag_request *request = NULL;
        ASSERT_OK(slotbag_request_borrow(pool, 1, &request));
        rc = slotbag_request_finish(request, &leases[i]);
        slotbag_request_close(request);
    }
    return rc;
}

static void borrows_many(void)
{
    take_both(by_borrow_many);
}

static void requests(void)
{
    take_both(by_requests);
}

static void runs_a_job(void)
{
    succeeded(SLOTBAG("run", "p", "-n", "--", "true"));
}

static void reads_status_and_metrics(void)
{
    json_t *pool = pool_json("p");
    assert_int_equal(number_field(pool, "free"), SLOTS);
    assert_int_equal(number_field(pool, "held"), 0);
    assert_int_equal(json_array_size(json_object_get(pool, "holders")), 0);
    const char *text = metrics();
    ASSERT_SAMPLE(text, "slots", "state=\"free\"", SLOTS);
    ASSERT_SAMPLE(text, "slots", "state=\"held\"", 0);
    assert_int_equal(count_barriers(&bag), 0); /* a reader revokes nothing */
}

static void pauses(void)
{
    succeeded(SLOTBAG("pause", "p"));
    for (uint32_t index = 0; index < SLOTS; index++)
        assert_int_equal(sb_read_word(&bag, index).state, SB_PARKED);
}

static void shrinks(void)
{
    succeeded(SLOTBAG("set", "p", "--slots", "1"));
    assert_int_equal(reserved_bytes("p"), 64 << 10);
    assert_whole("p", 1);
}

static void evicts(void)
{
    succeeded(SLOTBAG("set", "p", "--idle-timeout", "1ms"));
    EVENTUALLY(reserved_bytes("p") == 0);
}

static void asks_to_destroy(void)
{
    if (pool_number("p", "members"))
        EXPECT_REFUSED(SLOTBAG("destroy", "p"), " 0 held");
}

static void check_free_slots_beside(void (*befall)(pid_t owner))
{
    static void (*const uses[])(void) = {borrows_at_once, borrows_with_a_timeout,
                                         borrows_many,    requests,
                                         runs_a_job,      pauses,
                                         shrinks,         evicts,
                                         asks_to_destroy, reads_status_and_metrics};
    for (size_t i = 0; i < SB_LENGTH(uses); i++) {
        CREATE_P("slots=2", "size=64K", uses[i] == evicts ? "idle_timeout=1h" : NULL);
        struct child owner = bias_owner("p", SLOTS, 0);
        assert_int_equal(count_biased(&bag), SLOTS);
        uint64_t waits = atomic_load(&sb_header(&bag)->counters.waits);
        if (befall)
            befall(owner.pid);

        uses[i]();

        waits += uses[i] == requests ? SLOTS : 0; /* a request always takes a place in line */
        assert_int_equal(atomic_load(&sb_header(&bag)->counters.waits), waits);
        assert_int_equal(pool_number("p", "reclaimed"), 0);
        succeeded(SLOTBAG("destroy", "p", "--force"));
        assert_int_equal(count_biased(&bag), 0);
        if (!befall)
            assert_int_equal(child_do(owner, step_borrow, 0).rc, -ESHUTDOWN);
        if (befall != kill_process)
            kill_process(owner.pid);
    }
}

static void test_free_slots_of_an_idle_owner_are_free_to_all(void **state)
{
    (void)state;
    check_free_slots_beside(NULL);
}

static void test_free_slots_of_a_stopped_owner_are_free_to_all(void **state)
{
    (void)state;
    check_free_slots_beside(stop_process);
}

static void test_free_slots_of_a_dead_owner_are_free_to_all(void **state)
{
    (void)state;
    check_free_slots_beside(kill_process);
}

static void test_free_slots_of_a_dead_owner_need_no_daemon(void **state)
{
    (void)state;
    CREATE_P("slots=2", "size=64");
    struct child owner = bias_owner("p", SLOTS, 0);
    struct child other = child_start("p");
    stop_process(daemon_pid());
    kill_process(owner.pid);
    assert_int_equal(count_biased(&bag), SLOTS);
    EXPECT_STEP(other, step_take_singly, SLOTS);
}

static void test_borrows_are_counted_exactly(void **state)
{
    (void)state;
    CREATE_P("slots=1");
    struct slotbag *pool = open_pool("p");
    int borrows = earn_bias(pool, &bag, 1);
    ASSERT_SAMPLE(metrics(), "borrows_total", "", borrows);
    ASSERT_OK(step_cycle(&(struct child_state){.pool = pool}, 5000));
    struct slotbag_lease lease = borrowed(pool);
    assert_true(is_biased(&bag, 0));
    ASSERT_SAMPLE(metrics(), "borrows_total", "", borrows + 5001);
    ASSERT_OK(slotbag_return(pool, &lease));

    holder("p", 1);
    assert_int_equal(slotbag_borrow(pool, 0, &lease), -EAGAIN); /* after a store to its seat */
    ASSERT_SAMPLE(metrics(), "borrows_total", "", borrows + 5002);
}

static double oldest_lease(void)
{
    return sample_in(metrics(), "oldest_lease_seconds", "");
}

static void test_a_held_one_has_a_holder_and_an_age_and_can_be_a_leak(void **state)
{
    (void)state;
    CREATE_P("values=a,b", "leak_after=100ms");
    struct child idle = bias_owner("p", 1, 0);
    struct child busy = bias_owner("p", 0, 1);
    EXPECT_HOLDS("p", busy.pid, 1);
    ASSERT_SAMPLE(metrics(), "slots", "state=\"held\"", 1);
    EXPECT_LOG("(pid %d) has held slot", busy.pid);
    EVENTUALLY(oldest_lease() >= 0.2);
    size_t logged = count_of(daemon_log(), format("(pid %d) has held slot", idle.pid));

    int64_t borrowed_ns = sb_now_ns();
    EXPECT_STEP(busy, step_return, 0);
    EXPECT_STEP(busy, step_borrow, 0);
    double age = oldest_lease();
    assert_true(age * SB_SECOND <= (double)(sb_now_ns() - borrowed_ns));
    EVENTUALLY(count_of(daemon_log(), format("(pid %d) has held slot", busy.pid)) >= 2);
    assert_int_equal(count_of(daemon_log(), format("(pid %d) has held slot", idle.pid)), logged);
    assert_int_equal(count_biased(&bag), 2);
}

static void test_only_a_held_one_is_abandoned(void **state)
{
    (void)state;
    CREATE_P("slots=2", "abandon_after=1h");
    struct child idle = bias_owner("p", 1, 0);
    struct child busy = bias_owner("p", 0, 1);
    succeeded(SLOTBAG("set", "p", "--abandon-after", "20ms"));

    assert_int_equal(WTERMSIG(await_exit(busy.pid)), SIGKILL);
    EVENTUALLY(pool_number("p", "reclaimed") == 1);
    assert_false(has_exited(idle.pid));
    assert_int_equal(count_biased(&bag), 1);
    assert_int_equal(count_barriers(&bag), 0);
}

static void test_a_held_one_is_not_evicted_and_is_parked_at_its_return(void **state)
{
    (void)state;
    CREATE_P("slots=2", "size=64K", "idle_timeout=1h");
    struct child owner = bias_owner("p", 1, 1);
    EXPECT_STEP(owner, step_fill, 'h');
    succeeded(SLOTBAG("set", "p", "--idle-timeout", "1ms"));
    EVENTUALLY(reserved_bytes("p") == 64 << 10);
    assert_int_equal(count_biased(&bag), 1);
    EXPECT_REFUSED(SLOTBAG("destroy", "p"), " 1 held");

    succeeded(SLOTBAG("pause", "p"));
    EXPECT_STEP(owner, step_is_filled, 'h');
    EXPECT_STEP(owner, step_return, 0);
    assert_int_equal(child_do(owner, step_borrow, 0).rc, -EAGAIN);
}

static void test_trace_blames_the_holder_of_a_biased_slot(void **state)
{
    (void)state;
    CREATE_P("slots=1");
    struct child owner = bias_owner("p", 0, 1);
    struct child hasty = child_start("p");
    struct program tracer = TRACE("--json");
    assert_true(is_biased(&bag, 0));

    struct bounds took = time_out(hasty, 20);

    expect_wait(only_event(stop_for_events(tracer), "wait", hasty.pid), "timed out", owner.pid,
                took);
}

static void refuse_barriers(void)
{
    assert_true(refuse_system_call(SYS_membarrier, EPERM));
}

static int step_refuse_barriers(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    refuse_barriers();
    return 0;
}

static bool bias_is_off(void)
{
    return atomic_load(&sb_header(&bag)->bias_is_off);
}

static void test_a_process_that_is_refused_barriers_gets_every_free_slot(void **state)
{
    (void)state;
    CREATE_P("slots=2");
    for (int opens_first = 0; opens_first <= 1; opens_first++) {
        struct child owner = bias_owner("p", 1, 1);
        stop_process(owner.pid);
        struct child refused = child_start(opens_first ? "p" : NULL);
        EXPECT_STEP(refused, step_refuse_barriers, 0);
        if (!opens_first)
            EXPECT_STEP(refused, step_open, "p");

        EXPECT_STEP(refused, step_take_singly, 1);
        assert_int_equal(child_do(refused, step_borrow, 0).rc, -EAGAIN);

        assert_true(bias_is_off()); /* so it did ask the kernel */
        continue_process(owner.pid);
        EXPECT_STEP(owner, step_return, 0);
        EXPECT_STEP(owner, step_cycle, 10);
        assert_int_equal(count_biased(&bag), 0);
        EXPECT_STEP(owner, step_close, 0);
        EXPECT_STEP(refused, step_close, 0);
        EVENTUALLY(pool_number("p", "members") == 0); /* after which slots are biased again */
    }
}

static void test_a_process_that_cannot_register_owns_no_bias(void **state)
{
    (void)state;
    CREATE_P("slots=1");
    force_bias();
    struct child refused = child_start(NULL);
    EXPECT_STEP(refused, step_refuse_barriers, 0);
    EXPECT_STEP(refused, step_open, "p");
    EXPECT_STEP(refused, step_cycle, 10000);
    assert_int_equal(count_seats_taken(&bag), 0);
}

static void die_of_barriers(void)
{
    setenv("SLOTBAG_BIAS", "off", true);
    assert_true(filter_system_call(SYS_membarrier, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW));
}

static void test_with_bias_set_to_off_a_process_asks_for_no_barrier(void **state)
{
    (void)state;
    CREATE_P("slots=1");
    bias_owner("p", 1, 0);
    const char *const job[] = {built("bin/slotbag"), "run", "p", "-n", "--", "true", NULL};
    succeeded(program_finish(program_start(die_of_barriers, job)));
    assert_true(bias_is_off());
}

static void test_a_daemon_started_by_such_a_process_asks_for_none(void **state)
{
    (void)state;
    const char *const create[] = {built("bin/slotbag"), "create", "p", "--slots", "2", NULL};
    succeeded(program_finish(program_start(die_of_barriers, create)));
    pid_t daemon = daemon_pid();
    bag = map_segment("p");
    bias_owner("p", SLOTS, 0);
    succeeded(SLOTBAG("pause", "p"));
    assert_int_equal(daemon_pid(), daemon);
    assert_true(bias_is_off());
}

static void test_a_daemon_that_is_refused_barriers_parks_biased_slots(void **state)
{
    (void)state;
    launch_daemon(refuse_barriers);
    CREATE_P("slots=2");
    bias_owner("p", SLOTS, 0);
    pauses();
    assert_true(bias_is_off());
}

static void test_biases_outlast_the_daemon(void **state)
{
    (void)state;
    CREATE_P("slots=4", "size=64");
    struct child living = bias_owner("p", 1, 1);
    struct child dying = bias_owner("p", 1, 1);
    kill_process(daemon_pid());
    kill_process(dying.pid);
    EXPECT_STEP(living, step_cycle, 100);
    assert_int_equal(count_biased(&bag), 4);

    EVENTUALLY(pool_number("p", "reclaimed") == 1);
    EXPECT_HOLDS("p", living.pid, 1);
    assert_int_equal(count_biased(&bag), 2);
    assert_int_equal(count_seats_taken(&bag), 2);
    kill_process(living.pid);
    EVENTUALLY(pool_number("p", "reclaimed") == 2);
    assert_int_equal(count_seats_taken(&bag), 0);
    assert_whole("p", 4);
}

int main(void)
{
    continue_in_a_copy_of_the_build();
    const struct CMUnitTest tests[] = {
        TEST(test_a_bias_is_earned_and_used_with_no_system_call_or_allocation),
        TEST(test_a_bias_must_be_earned_and_more_slowly_after_each_revocation),
        TEST(test_free_slots_of_an_idle_owner_are_free_to_all),
        TEST(test_free_slots_of_a_stopped_owner_are_free_to_all),
        TEST(test_free_slots_of_a_dead_owner_are_free_to_all),
        TEST(test_free_slots_of_a_dead_owner_need_no_daemon),
        TEST(test_borrows_are_counted_exactly),
        TEST(test_a_held_one_has_a_holder_and_an_age_and_can_be_a_leak),
        TEST(test_only_a_held_one_is_abandoned),
        TEST(test_a_held_one_is_not_evicted_and_is_parked_at_its_return),
        TEST(test_trace_blames_the_holder_of_a_biased_slot),
        TEST(test_a_process_that_is_refused_barriers_gets_every_free_slot),
        TEST(test_a_process_that_cannot_register_owns_no_bias),
        TEST(test_with_bias_set_to_off_a_process_asks_for_no_barrier),
        TEST(test_a_daemon_started_by_such_a_process_asks_for_none),
        TEST(test_a_daemon_that_is_refused_barriers_parks_biased_slots),
        TEST(test_biases_outlast_the_daemon),
    };
    return RUN_ONCE(tests);
}
