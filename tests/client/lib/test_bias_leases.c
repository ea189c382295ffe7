/* A lease of a biased slot is a lease like any other: every way to end it, and every mistake. */
#include "tests/support/biases.h"
#include "tests/support/messages.h"
#include "tests/support/random.h"

static struct sb_bag bag;

static struct slotbag *open_forced(const char *const settings[])
{
    ASSERT_OK(slotbag_create("p", settings));
    bag = map_segment("p");
    force_bias();
    return open_pool("p");
}

#define OPEN_FORCED(...) open_forced((const char *const[]){__VA_ARGS__, NULL})

static struct slotbag_lease borrowed_now(struct slotbag *pool)
{
    struct slotbag_lease lease = {0};
    ASSERT_OK(borrow_either_way(pool, 0, &lease));
    return lease;
}

static void expect_stale(struct slotbag *pool, struct slotbag_lease lease)
{
    assert_int_equal(slotbag_check(pool, &lease), -ESTALE);
    assert_int_equal(return_either_way(pool, &lease), -ESTALE);
    assert_int_equal(slotbag_discard(pool, &lease), -ESTALE);
}

static void test_a_biased_lease_has_all_that_another_has(void **state)
{
    (void)state;
    static const char *const kinds[][3] = {{"slots=2"}, {"slots=2", "size=100"}, {"values=a,b"}};
    force_bias();
    for (size_t i = 0; i < SB_LENGTH(kinds); i++) {
        const char *name = format("p%zu", i);
        ASSERT_OK(slotbag_create(name, kinds[i]));
        bag = map_segment(name);
        struct slotbag *pool = open_pool(name);
        holder(name, 1);
        struct slotbag_lease first = borrowed_now(pool);
        ASSERT_OK(return_either_way(pool, &first));
        ASSERT_OK(earn_bias(pool, &bag, 1));

        struct slotbag_lease lease;
        memset(&lease, 0xff, sizeof(lease));
        ASSERT_OK(borrow_either_way(pool, 0, &lease));
        assert_true(is_biased(&bag, lease.index));
        first.flags = 0;
        assert_memory_equal(&lease, &first, offsetof(struct slotbag_lease, private_words));
        ASSERT_OK(slotbag_check(pool, &lease));
    }
}

static void test_bad_arguments_are_refused_as_ever(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=1");
    struct slotbag_lease lease;
    ASSERT_OK(earn_bias(pool, &bag, 1));
    EXPECT_ERROR(borrow_either_way(pool, -2, &lease), -EINVAL, "timeout_ms");
    ASSERT_OK(earn_bias(pool, &bag, 1));
    EXPECT_ERROR(borrow_either_way(pool, 0, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(borrow_either_way(NULL, 0, &lease), -EINVAL, "NULL");
    EXPECT_ERROR(return_either_way(pool, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(return_either_way(NULL, &lease), -EINVAL, "NULL");
    expect_stale(pool, (struct slotbag_lease){0});
    assert_whole("p", 1);
}

static void test_a_second_return_harms_nobody(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=1");
    struct slotbag_lease old = biased_lease(pool, &bag);
    ASSERT_OK(return_either_way(pool, &old));
    expect_stale(pool, old);

    struct slotbag_lease later = biased_lease(pool, &bag);
    expect_stale(pool, old);
    EXPECT_HOLDS("p", getpid(), 1);
    ASSERT_OK(return_either_way(pool, &later));

    struct child other = holder("p", 1);
    expect_stale(pool, later);
    EXPECT_HOLDS("p", other.pid, 1);
}

static void test_a_lease_of_another_pool_or_handle_is_refused(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=1");
    CREATE("twin", "slots=1");
    struct sb_bag twins_bag = map_segment("twin");
    struct slotbag *twin = open_pool("twin");
    struct slotbag_lease lease = biased_lease(pool, &bag);
    struct slotbag_lease twins = biased_lease(twin, &twins_bag);
    assert_int_equal(sb_load_word(&bag, 0), sb_load_word(&twins_bag, 0));

    expect_stale(pool, twins);
    expect_stale(twin, lease);
    expect_stale(open_pool("p"), lease);

    ASSERT_OK(return_either_way(pool, &lease));
    ASSERT_OK(return_either_way(twin, &twins));
}

static int step_expect_stale(struct child_state *state, long lease)
{
    expect_stale(state->pool, *(struct slotbag_lease *)lease);
    return 0;
}

static int step_borrow_biased(struct child_state *state, long unused)
{
    (void)unused;
    state->leases[state->held++] = biased_lease(state->pool, &bag);
    return 0;
}

static void test_a_forked_child_has_none_of_its_parents_biases(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=2");
    ASSERT_OK(earn_bias(pool, &bag, 2));
    struct slotbag_lease lease = borrowed_now(pool);
    struct child closing = child_start(NULL);
    struct child child = child_start(NULL);
    EXPECT_STEP(closing, step_use_handle, pool);
    EXPECT_STEP(closing, step_close, 0);
    EXPECT_STEP(child, step_use_handle, pool);
    EXPECT_STEP(child, step_expect_stale, &lease);
    assert_int_equal(count_biased(&bag), 2);

    assert_int_not_equal(EXPECT_STEP(child, step_borrow_biased, 0).index, lease.index);
    EXPECT_STEP(child, step_expect_stale, &lease);
    assert_true(is_biased(&bag, lease.index));
    assert_int_equal(borrow_either_way(pool, 0, &(struct slotbag_lease){0}), -EAGAIN);
    ASSERT_OK(return_either_way(pool, &lease));
    EXPECT_HOLDS("p", child.pid, 1);
}

static void test_an_exec_ends_the_held_one_and_frees_the_idle_one(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=2", "size=64");
    struct child owner = bias_owner("p", 1, 1);
    uint32_t held = EXPECT_STEP(owner, step_fill, 'h').index;

    child_begin(owner, step_exec_sleep, 0);

    EVENTUALLY(pool_number("p", "reclaimed") == 1);
    assert_int_equal(count_seats_taken(&bag), 0);
    for (int i = 0; i < 2; i++) {
        struct slotbag_lease lease = borrowed_now(pool);
        assert_int_equal(lease.flags, lease.index == held ? SLOTBAG_OWNER_DIED : 0);
    }
}

static void test_a_discard_makes_it_fresh(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=1", "size=64");
    struct slotbag_lease lease = biased_lease(pool, &bag);
    memset(lease.data, 'x', lease.size);
    ASSERT_OK(slotbag_discard(pool, &lease));
    expect_stale(pool, lease);
    assert_int_equal(count_barriers(&bag), 0);

    lease = borrowed_now(pool);
    assert_int_equal(lease.flags, SLOTBAG_FRESH);
    assert_true(is_all(&lease, 0));
}

static void test_a_sent_one_is_no_longer_its_owners(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=1", "size=64", QUEUES);
    struct slotbag_lease lease = biased_lease(pool, &bag);
    *(int *)lease.data = 7;
    ASSERT_OK(slotbag_send(pool, &lease, FIRST, sizeof(int)));

    expect_stale(pool, lease);
    assert_int_equal(borrow_either_way(pool, 0, &lease), -EAGAIN);
    expect_only_numbers(pool, 7, 7);
    assert_int_equal(biased_lease(pool, &bag).size, 64);
}

static void test_a_local_slot_may_be_a_biased_one(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=2");
    ASSERT_OK(earn_bias(pool, &bag, 1));
    const struct slotbag_lease *local = NULL;
    ASSERT_OK(slotbag_local(pool, 0, &local));
    struct slotbag_lease copy = *local;
    assert_true(is_biased(&bag, copy.index));
    ASSERT_OK(slotbag_local(pool, 0, &local));
    EXPECT_HOLDS("p", getpid(), 1);

    ASSERT_OK(return_either_way(pool, &copy));
    ASSERT_OK(slotbag_local(pool, 0, &local));
    ASSERT_OK(slotbag_check(pool, local));
    expect_stale(pool, copy);
    EXPECT_HOLDS("p", getpid(), 1);
}

static void test_a_wipe_that_is_set_later_reaches_biased_slots(void **state)
{
    (void)state;
    struct slotbag *pool = OPEN_FORCED("slots=2", "size=64");
    ASSERT_OK(earn_bias(pool, &bag, 2));
    struct slotbag_lease leases[2] = {borrowed_now(pool), borrowed_now(pool)};
    memset(leases[0].data, 'x', 64);
    memset(leases[1].data, 'x', 64);
    ASSERT_OK(return_either_way(pool, &leases[1]));
    assert_int_equal(count_biased(&bag), 2);

    succeeded(SLOTBAG("set", "p", "--wipe", "yes"));

    assert_true(is_all(&leases[0], 'x'));
    ASSERT_OK(return_either_way(pool, &leases[0]));
    for (int round = 0; round < 4; round++) {
        for (size_t i = 0; i < 2; i++) {
            ASSERT_OK(borrow_either_way(pool, DEADLINE_MS, &leases[i]));
            assert_true(is_all(&leases[i], 0));
            memset(leases[i].data, 'x', 64);
        }
        ASSERT_OK(return_either_way(pool, &leases[0]));
        ASSERT_OK(return_either_way(pool, &leases[1]));
    }
    assert_int_equal(count_biased(&bag), 0);
}

/* The last `depth` that it returned come back in the reverse order. */
static void expect_lifo_order(size_t slots, size_t depth)
{
    struct slotbag *pool = OPEN_FORCED(format("slots=%zu", slots));
    struct rng rng = rng_for_test();
    ASSERT_OK(earn_bias(pool, &bag, 2));
    struct slotbag_lease held[slots];
    for (size_t i = 0; i < slots; i++)
        held[i] = borrowed_now(pool);
    for (int round = 0; round < 2000; round++) {
        size_t count = 1 + rng_below(&rng, slots);
        for (size_t i = 0; i < count; i++) {
            size_t pick = i + rng_below(&rng, slots - i);
            struct slotbag_lease picked = held[pick];
            held[pick] = held[i];
            held[i] = picked;
            ASSERT_OK(return_either_way(pool, &picked));
        }
        for (size_t taken = 0; count-- > 0; taken++) {
            uint32_t expected = held[count].index;
            held[count] = borrowed_now(pool);
            if (taken < depth)
                assert_int_equal(held[count].index, expected);
        }
    }
    assert_int_equal(count_barriers(&bag), 0);
}

static void test_a_thread_gets_back_what_it_returned_last(void **state)
{
    (void)state;
    expect_lifo_order(2, 2);
    assert_int_equal(count_biased(&bag), 2);
    assert_int_equal(count_biases_begun(&bag), 2);
}

static void test_the_order_holds_while_biases_come_and_go(void **state)
{
    (void)state;
    expect_lifo_order(5, 1);
    assert_true(count_biases_begun(&bag) > 100);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_biased_lease_has_all_that_another_has),
        TEST(test_bad_arguments_are_refused_as_ever),
        TEST(test_a_second_return_harms_nobody),
        TEST(test_a_lease_of_another_pool_or_handle_is_refused),
        TEST(test_a_forked_child_has_none_of_its_parents_biases),
        TEST(test_an_exec_ends_the_held_one_and_frees_the_idle_one),
        TEST(test_a_discard_makes_it_fresh),
        TEST(test_a_sent_one_is_no_longer_its_owners),
        TEST(test_a_local_slot_may_be_a_biased_one),
        TEST(test_a_wipe_that_is_set_later_reaches_biased_slots),
        TEST(test_a_thread_gets_back_what_it_returned_last),
        TEST(test_the_order_holds_while_biases_come_and_go),
    };
    return RUN_INLINE_AND_BY_CALLS(tests);
}
