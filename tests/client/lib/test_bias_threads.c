/* Biased slots among threads that race, end, vanish, and outnumber the seats. */
#include <sched.h>
#include <semaphore.h>

#include "tests/support/biases.h"
#include "tests/support/caller.h"
#include "tests/support/expect.h"
#include "tests/support/metrics.h"

#define RACE_NS (300 * SB_MS) /* a race goes on for this long, and until it has met its case */
#define UNORDERED memory_order_relaxed /* so that the only orderings are the library's */

#ifdef __SANITIZE_THREAD__
#define CROWD 150 /* more than a small pool has seats */
#else
#define CROWD 300 /* and more than a process numbers */
#endif

static struct sb_bag bag;

static void create_forced(const char *slots)
{
    CREATE("p", slots, "size=64");
    bag = map_segment("p");
    force_bias();
}

static void *returns(void *argument)
{
    struct caller *caller = argument;
    caller->rc = return_either_way(caller->pool, &caller->lease);
    return NULL;
}

static int return_in_a_thread(struct slotbag *pool, struct slotbag_lease lease)
{
    return caller_run(&(struct caller){.pool = pool, .lease = lease}, returns);
}

static void test_either_thread_may_return_a_lease_but_not_both(void **state)
{
    (void)state;
    create_forced("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = biased_lease(pool, &bag);
    assert_int_equal(return_in_a_thread(pool, lease), 0);
    struct child next = holder("p", 1);
    assert_int_equal(return_either_way(pool, &lease), -ESTALE);
    EXPECT_HOLDS("p", next.pid, 1);
    EXPECT_STEP(next, step_close, 0);

    lease = biased_lease(pool, &bag);
    ASSERT_OK(return_either_way(pool, &lease));
    assert_int_equal(return_in_a_thread(pool, lease), -ESTALE);
    struct slotbag_lease later = biased_lease(pool, &bag);
    assert_int_equal(return_in_a_thread(pool, lease), -ESTALE);
    EXPECT_HOLDS("p", getpid(), 1);
    ASSERT_OK(return_either_way(pool, &later));
}

/* Spreads threads over the processors that they may use. */
static void pin_to(size_t nth)
{
    cpu_set_t allowed;
    sched_getaffinity(0, sizeof(allowed), &allowed);
    nth %= (size_t)CPU_COUNT(&allowed);
    for (size_t cpu = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && nth-- != 0)
            CPU_CLR(cpu, &allowed);
    sched_setaffinity(0, sizeof(allowed), &allowed);
}

static _Atomic int race_round; /* odd while the rival is to return the lease; -1 at the end */

static int await_round_after(int round)
{
    for (int spins = 0; race_round == round; spins++)
        if (spins > 1000)
            sched_yield();
    return race_round;
}

static void *races_to_return(void *caller)
{
    pin_to(1);
    for (int round = 0; await_round_after(round) > 0; round += 2) {
        returns(caller);
        race_round = round + 2;
    }
    return NULL;
}

static void *races_as_the_owner(void *argument)
{
    struct caller *rival = argument;
    pin_to(0);
    int wins[2] = {0};
    int64_t until_ns = sb_now_ns() + RACE_NS;
    bool one_won = true;
    for (int round = 1; one_won && (sb_now_ns() < until_ns || !wins[0] || !wins[1]); round += 2) {
        struct slotbag_lease lease = rival->lease = biased_lease(rival->pool, &bag);
        race_round = round;
        for (int spins = round * 7 % 4096; spins > 0 && race_round == round;)
            spins--;
        if (round % 64 == 3)
            await_round_after(round); /* so that the rival wins too, even with one processor */
        int rc = return_either_way(rival->pool, &lease);
        await_round_after(round);
        one_won = rc + rival->rc == -ESTALE;
        wins[rc == 0]++;
    }
    race_round = -1;
    return one_won ? rival : NULL;
}

static void test_of_two_racing_returns_exactly_one_succeeds(void **state)
{
    (void)state;
    create_forced("slots=1");
    struct caller rival = {.pool = open_pool("p")};
    race_round = 0;
    caller_start(&rival, races_to_return);
    assert_non_null(thread_result(thread_running(races_as_the_owner, &rival)));
    caller_finish(&rival);
    assert_whole("p", 1);
}

static void *keeps_one_of_two(void *argument)
{
    struct caller *caller = argument;
    caller->rc = earn_bias(caller->pool, &bag, 2);
    if (caller->rc > 0)
        caller->rc = borrow_either_way(caller->pool, 0, &caller->lease);
    return NULL;
}

static void test_a_threads_end_frees_its_seats_and_not_its_lease(void **state)
{
    (void)state;
    create_forced("slots=2");
    struct caller owner = {.pool = open_pool("p")};
    assert_int_equal(caller_run(&owner, keeps_one_of_two), 0);

    assert_int_equal(count_seats_taken(&bag), 0);
    assert_int_equal(count_barriers(&bag), 0);
    EXPECT_HOLDS("p", getpid(), 1);
    ASSERT_OK(return_either_way(owner.pool, &owner.lease));
    assert_whole("p", 2);
}

static void *takes_a_biased_local(void *argument)
{
    struct caller *caller = argument;
    ASSERT_OK(earn_bias(caller->pool, &bag, 1));
    takes_local(caller);
    assert_true(is_biased(&bag, caller->lease.index));
    return NULL;
}

static void test_a_threads_end_returns_its_biased_local_slot(void **state)
{
    (void)state;
    create_forced("slots=1");
    assert_int_equal(caller_run(&(struct caller){.pool = open_pool("p")}, takes_a_biased_local), 0);
    assert_int_equal(count_seats_taken(&bag), 0);
    assert_int_equal(pool_number("p", "free"), 1);
    assert_int_equal(pool_number("p", "reclaimed"), 0);
}

static void *owns_one_and_vanishes(void *argument)
{
    struct caller *caller = argument;
    ASSERT_OK(earn_bias(caller->pool, &bag, 1));
    caller->holding = true;
    vanish(0);
    return NULL;
}

static void *holds_two_and_vanishes(void *argument)
{
    struct caller *caller = argument;
    struct slotbag_lease kept;
    ASSERT_OK(earn_bias(caller->pool, &bag, 2));
    ASSERT_OK(borrow_either_way(caller->pool, 0, &kept));
    takes_local(caller);
    assert_int_equal(count_biased(&bag), 3);
    vanish(0);
    return NULL;
}

static int step_lose_two_owners(struct child_state *state, long unused)
{
    (void)unused;
    static struct caller owners[2];
    owners[0].pool = owners[1].pool = state->pool;
    caller_start(&owners[0], owns_one_and_vanishes);
    EVENTUALLY(owners[0].holding);
    caller_start(&owners[1], holds_two_and_vanishes);
    return 0;
}

static void test_a_vanished_thread_keeps_only_its_ordinary_lease(void **state)
{
    (void)state;
    create_forced("slots=3");
    daemon_pid();
    struct child process = child_start("p");
    EXPECT_STEP(process, step_lose_two_owners, 0);
    EXPECT_LOG("(pid %d) died holding 1 slot", process.pid);
    EXPECT_HOLDS("p", process.pid, 1);

    struct child other = child_start("p");
    uint32_t flags = EXPECT_STEP(other, step_borrow, 0).flags;
    assert_int_equal(flags + EXPECT_STEP(other, step_borrow, 0).flags, SLOTBAG_OWNER_DIED);
    assert_int_equal(child_do(other, step_borrow, 0).rc, -EAGAIN);
    kill_process(process.pid);
    EXPECT_STEP(other, step_borrow, DEADLINE_MS);
    EVENTUALLY(count_seats_taken(&bag) == 0);
}

static void *owns_across_a_reopening(void *argument)
{
    struct caller *caller = argument;
    keeps_one_of_two(caller);
    await_start(caller);
    await_start(caller);
    assert_int_equal(return_either_way(caller->pool, &caller->lease), -ESTALE);
    return keeps_one_of_two(caller);
}

static void *owns_until_after_a_close(void *argument)
{
    keeps_one_of_two(argument);
    await_start(argument);
    await_start(argument);
    return NULL;
}

static void test_a_close_ends_the_biases_of_other_threads(void **state)
{
    (void)state;
    create_forced("slots=4");
    pthread_barrier_t together[2];
    struct caller owners[2];
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    for (size_t i = 0; i < 2; i++) {
        pthread_barrier_init(&together[i], NULL, 2);
        owners[i] = (struct caller){.pool = pool, .together = &together[i]};
        caller_start(&owners[i], i ? owns_until_after_a_close : owns_across_a_reopening);
        await_start(&owners[i]);
    }
    assert_int_equal(count_biased(&bag), 4);

    slotbag_close(pool);
    assert_int_equal(count_seats_taken(&bag), 0);
    assert_int_equal(pool_number("p", "free"), 4);

    owners[0].pool = open_pool("p");
    struct slotbag_lease own = biased_lease(owners[0].pool, &bag);
    for (size_t i = 0; i < 2; i++) {
        await_start(&owners[i]);
        assert_int_equal(caller_finish(&owners[i]), 0);
    }
    assert_true(is_biased(&bag, own.index));
    EXPECT_HOLDS("p", getpid(), 2);
}

static sem_t has_cycled;
static pthread_barrier_t crowd_may_end;

static void *cycles_and_stays(void *pool)
{
    struct slotbag_lease lease;
    int rc = 0;
    for (int round = 0; rc == 0 && round < 4; round++)
        if ((rc = borrow_either_way(pool, 0, &lease)) == 0)
            rc = return_either_way(pool, &lease);
    sem_post(&has_cycled);
    pthread_barrier_wait(&crowd_may_end);
    return rc == 0 ? pool : NULL;
}

/* A seat stays its thread's after a revocation, until that thread next comes to the pool. */
static void test_threads_that_find_no_seat_go_on_without(void **state)
{
    (void)state;
    create_forced("slots=1");
    struct slotbag *pool = open_pool("p");
    sem_init(&has_cycled, false, 0);
    pthread_barrier_init(&crowd_may_end, NULL, CROWD + 1);
    pthread_t crowd[CROWD];
    for (size_t i = 0; i < CROWD; i++) {
        crowd[i] = thread_running(cycles_and_stays, pool);
        sem_wait(&has_cycled);
    }
    uint32_t seats_taken = count_seats_taken(&bag);
    uint32_t biased = count_biased(&bag);
    pthread_barrier_wait(&crowd_may_end);
    for (size_t i = 0; i < CROWD; i++)
        assert_non_null(thread_result(crowd[i]));

    assert_int_equal(seats_taken, sb_seats_for(1));
    assert_int_equal(biased, 0);
    assert_int_equal(count_seats_taken(&bag), 0);
    assert_int_equal(caller_run(&(struct caller){.pool = pool}, takes_a_biased_local), 0);
}

#define STRESSERS 4
#define LEAST_BIASES 200

static struct stress {
    _Atomic bool over;
    _Atomic uint32_t started;
    _Atomic uint64_t borrows;
} * stress;

struct stamped {
    volatile uint32_t holder;
    volatile uint64_t borrows;
};

/* Between a borrow and its return there is no atomic instruction, which would be a fence. */
static void *stamps_until_over(void *pool)
{
    uint32_t self = 1 + atomic_fetch_add_explicit(&stress->started, 1, UNORDERED);
    unsigned seed = self;
    uint64_t borrows = 0;
    pin_to(self);
    bool was_alone = true;
    while (was_alone && !atomic_load_explicit(&stress->over, UNORDERED)) {
        struct slotbag_lease lease;
        for (int run = rand_r(&seed) % 512; run > 0 && borrow_either_way(pool, 0, &lease) == 0;
             run--) {
            struct stamped *stamped = lease.data;
            was_alone &= stamped->holder == 0;
            stamped->holder = self;
            stamped->borrows++;
            was_alone &= stamped->holder == self;
            stamped->holder = 0;
            was_alone &= return_either_way(pool, &lease) == 0;
            borrows++;
        }
        for (volatile int pause = rand_r(&seed) % 4096; pause > 0;)
            pause--;
    }
    atomic_fetch_add_explicit(&stress->borrows, borrows, UNORDERED);
    return was_alone ? pool : NULL;
}

static int step_stamp(struct child_state *state, long unused)
{
    (void)unused;
    return stamps_until_over(state->pool) ? 0 : -EALREADY;
}

/* ThreadSanitizer cannot follow a slot through another process. */
static void stress_one_slot(bool in_threads)
{
    create_forced("slots=1");
    stress = shared_memory(sizeof(*stress));
    struct slotbag *pool = open_pool("p");
    pthread_t threads[STRESSERS];
    struct child children[STRESSERS];
    for (size_t i = 0; i < STRESSERS; i++) {
        if (in_threads)
            threads[i] = thread_running(stamps_until_over, pool);
        else
            child_begin(children[i] = child_start("p"), step_stamp, 0);
    }
    int64_t until_ns = sb_now_ns() + RACE_NS;
    EVENTUALLY(sb_now_ns() > until_ns && count_biases_begun(&bag) > LEAST_BIASES &&
               count_barriers(&bag));
    stress->over = true;
    for (size_t i = 0; i < STRESSERS; i++)
        assert_true(in_threads ? thread_result(threads[i]) != NULL
                               : child_finish(children[i]).rc == 0);

    print_message("%llu borrows, %llu biases, %llu barriers\n", (unsigned long long)stress->borrows,
                  (unsigned long long)count_biases_begun(&bag),
                  (unsigned long long)count_barriers(&bag));
    ASSERT_SAMPLE(metrics(), "borrows_total", "", stress->borrows);
    assert_int_equal(((struct stamped *)borrowed(pool).data)->borrows, stress->borrows);
}

static void test_threads_that_revoke_each_other_never_share_a_slot(void **state)
{
    (void)state;
    stress_one_slot(true);
}

static void test_processes_that_revoke_each_other_never_share_a_slot(void **state)
{
    (void)state;
    stress_one_slot(false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_either_thread_may_return_a_lease_but_not_both),
        TEST(test_of_two_racing_returns_exactly_one_succeeds),
        TEST(test_a_threads_end_frees_its_seats_and_not_its_lease),
        TEST(test_a_threads_end_returns_its_biased_local_slot),
        TEST(test_a_vanished_thread_keeps_only_its_ordinary_lease),
        TEST(test_a_close_ends_the_biases_of_other_threads),
        TEST(test_threads_that_find_no_seat_go_on_without),
        TEST(test_threads_that_revoke_each_other_never_share_a_slot),
        TEST(test_processes_that_revoke_each_other_never_share_a_slot),
    };
    return RUN_INLINE_AND_BY_CALLS(tests);
}
