/* Borrowing particular values, and pools with shares, through the library. */
#include "tests/support/expect.h"

#define VALUES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Each character is a value. The first says how many. */
static int step_pick(struct child_state *state, long argument)
{
    const char *wanted = (const char *)argument;
    char values[8][2] = {{0}};
    const char *list[9] = {NULL};
    for (size_t i = 0; wanted[i + 1]; i++) {
        *values[i] = wanted[i + 1];
        list[i] = values[i];
    }
    size_t n = (size_t)(*wanted - '0');
    int rc = slotbag_borrow_values(state->pool, list, n, -1, &state->leases[state->held]);
    state->held += rc == 0 ? n : 0;
    return rc;
}

static struct child picker(const char *wanted)
{
    return child_in_line("p", step_pick, (long)wanted);
}

static struct slotbag_lease picked(struct slotbag *pool, const char *value)
{
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_borrow_values(pool, VALUES(value), 1, DEADLINE_MS, &lease));
    assert_string_equal(lease.value, value);
    return lease;
}

static void expect_served(struct child child, const char *value)
{
    assert_string_equal(EXPECT_DONE(child).value, value);
    assert_int_equal(pool_number("p", "rescues"), 0);
}

static void test_the_least_used_value_is_lent(void **state)
{
    (void)state;
    CREATE("p", "values=a,a,a,b,b,b");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease first = borrowed(pool);
    struct slotbag_lease second = borrowed(pool);
    assert_string_not_equal(first.value, second.value);
    struct slotbag_lease third = borrowed(pool);
    ASSERT_OK(slotbag_return(pool, &third));
    ASSERT_OK(slotbag_return(pool, &second));
    assert_string_equal(borrowed(pool).value, "b");
}

static void test_a_borrow_of_several_waits_for_distinct_values(void **state)
{
    (void)state;
    CREATE("p", "values=a,a,a,b");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[3];
    ASSERT_OK(slotbag_borrow_many(pool, 3, 0, leases)); /* more than can be distinct */
    assert_string_equal(leases[2].value, "b");
    for (size_t i = 0; i < SB_LENGTH(leases); i++)
        ASSERT_OK(slotbag_return(pool, &leases[i]));
    struct slotbag_lease b = picked(pool, "b");
    assert_int_equal(slotbag_borrow_many(pool, 2, 0, leases), -EAGAIN);
    struct child both = waiter("p", 2);
    assert_string_equal(borrowed(pool).value, "a");
    ASSERT_OK(slotbag_return(pool, &b));
    expect_served(both, "b");
}

static void test_a_picker_is_not_starved_by_a_thread_that_comes_straight_back(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    struct slotbag *pool = open_pool("p");
    for (int i = 0; i < 20000; i++) { /* until it is biased */
        struct slotbag_lease lease = borrowed(pool);
        ASSERT_OK(slotbag_return(pool, &lease));
    }
    struct slotbag_lease a = borrowed(pool);
    struct child wants_a = picker("1a");
    ASSERT_OK(slotbag_return(pool, &a));
    assert_string_equal(borrowed(pool).value, "b");
    expect_served(wants_a, "a");
}

static void test_overlapping_picks_of_several_do_not_deadlock(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c,d");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease held[] = {picked(pool, "c"), picked(pool, "a"), picked(pool, "b")};
    struct child pickers[] = {picker("2ab"), picker("2bc"), picker("2ca")};
    for (size_t i = 0; i < SB_LENGTH(held); i++)
        ASSERT_OK(slotbag_return(pool, &held[i]));
    assert_string_equal(borrowed(pool).value, "d");
    for (size_t i = 0; i < SB_LENGTH(pickers); i++) {
        EXPECT_DONE(pickers[i]);
        EXPECT_STEP(pickers[i], step_return_all, 0);
    }
}

static void test_a_stopped_or_killed_picker_loses_its_offer(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease a = picked(pool, "a");
    struct child stopped = picker("1a");
    struct child killed = picker("1a");
    struct child last = picker("1a");
    stop_process(stopped.pid);
    kill_process(killed.pid);
    ASSERT_OK(slotbag_return(pool, &a));
    expect_served(last, "a");
    continue_process(stopped.pid);
    EXPECT_STEP(last, step_return, 0);
    expect_served(stopped, "a");
}

static void test_a_stopped_picker_is_found_among_many_that_gather(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c,d,e,f,g,h,i,j,z");
    picked(open_pool("p"), "z");
    static const char *const wants[] = {"2az", "2bz", "2cz", "2dz", "2ez",
                                        "2fz", "2gz", "2hz", "2iz"};
    for (size_t i = 0; i < SB_LENGTH(wants); i++)
        picker(wants[i]);
    struct child stopped = picker("2jz");
    struct child last = picker("1j");
    stop_process(stopped.pid);
    expect_served(last, "j");
}

static void test_a_pick_follows_its_value_through_set(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    struct slotbag *pool = open_pool("p");
    picked(pool, "a");
    struct child wants_a = picker("1a");
    struct child either = picker("1ac");
    succeeded(SLOTBAG("set", "p", "--values", "a,c"));
    expect_served(either, "c");
    succeeded(SLOTBAG("set", "p", "--values", "c,d"));
    struct step_result refused = child_finish(wants_a);
    assert_int_equal(refused.rc, -EINVAL);
    ASSERT_CONTAINS(refused.errmsg, "none of the values");
}

static void test_a_value_that_is_added_goes_to_the_oldest_waiter(void **state)
{
    (void)state;
    CREATE("p", "values=0", "fair=strict");
    holder("p", 1);
    struct child line[12];
    for (size_t i = 0; i < SB_LENGTH(line); i++)
        line[i] = waiter("p", 1);
    for (size_t i = 0; i < SB_LENGTH(line); i++) {
        succeeded(SLOTBAG("set", "p", "--values", format("0-%zu", i + 1)));
        expect_served(line[i], format("%zu", i + 1));
    }
}

static void test_a_pick_with_a_drained_value_waits_and_sets_nothing_aside(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease b = picked(pool, "b");
    struct child both = picker("2ab");
    struct child single = picker("1a");
    succeeded(SLOTBAG("drain", "p", "b"));
    expect_served(single, "a");
    EXPECT_STEP(single, step_return, 0);
    ASSERT_OK(slotbag_return(pool, &b));
    assert_false(child_is_done(both));
    succeeded(SLOTBAG("undrain", "p", "b"));
    EXPECT_DONE(both);
}

static void test_a_pick_with_a_failing_value_waits_until_that_works(void **state)
{
    (void)state;
    char *sound = sandbox_path("sound");
    CREATE("p", "values=a,b,c", format("validate=[ $SLOTBAG_VALUE != b ] || [ -e %s ]", sound));
    struct child both = picker("2ab");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease a = picked(pool, "a");
    ASSERT_OK(slotbag_return(pool, &a));
    write_file(sound, "");
    EXPECT_DONE(both);
}

static void test_a_token_is_made_for_a_pick(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "create=echo db$SLOTBAG_INDEX");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = picked(pool, "db2");
    EXPECT_ERROR(slotbag_borrow_values(pool, VALUES("db2"), 1, 0, &lease), -EAGAIN,
                 "too few of the values that it picks");
    EXPECT_ERROR(slotbag_borrow_values(pool, VALUES("db7"), 1, DEADLINE_MS, &lease), -EINVAL,
                 "none of the values");
}

static void test_a_request_for_values_can_be_polled(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = picked(pool, "b");
    struct slotbag_request *request = NULL;
    ASSERT_OK(slotbag_request_values(pool, VALUES("b"), 1, &request));
    assert_int_equal(slotbag_request_finish(request, &lease), -EAGAIN);
    ASSERT_OK(slotbag_return(pool, &lease));
    assert_true(becomes_readable(slotbag_request_fd(request)));
    ASSERT_OK(slotbag_request_finish(request, &lease));
    slotbag_request_close(request);
    assert_string_equal(lease.value, "b");
}

static void test_bad_picks_are_refused(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    CREATE("frames", "slots=2", "size=64");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    EXPECT_ERROR(slotbag_borrow_values(pool, NULL, 1, 0, &lease), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_borrow_values(pool, VALUES(NULL), 1, 0, &lease), -EINVAL, "empty");
    EXPECT_ERROR(slotbag_borrow_values(pool, VALUES("2", "01", "x"), 1, -1, &lease), -EINVAL,
                 "none");
    EXPECT_ERROR(slotbag_borrow_values(open_pool("frames"), VALUES("0"), 1, 0, &lease), -EINVAL,
                 "no values to pick");
    ASSERT_OK(slotbag_borrow_values(pool, VALUES("1"), 1, 0, &lease));
    assert_int_equal(lease.index, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_least_used_value_is_lent),
        TEST(test_a_borrow_of_several_waits_for_distinct_values),
        TEST(test_a_picker_is_not_starved_by_a_thread_that_comes_straight_back),
        TEST(test_overlapping_picks_of_several_do_not_deadlock),
        TEST(test_a_stopped_or_killed_picker_loses_its_offer),
        TEST(test_a_stopped_picker_is_found_among_many_that_gather),
        TEST(test_a_pick_follows_its_value_through_set),
        TEST(test_a_value_that_is_added_goes_to_the_oldest_waiter),
        TEST(test_a_pick_with_a_drained_value_waits_and_sets_nothing_aside),
        TEST(test_a_pick_with_a_failing_value_waits_until_that_works),
        TEST(test_a_token_is_made_for_a_pick),
        TEST(test_a_request_for_values_can_be_polled),
        TEST(test_bad_picks_are_refused),
    };
    return RUN_ONCE(tests);
}
