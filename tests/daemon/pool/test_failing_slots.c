/* Slots that cannot be made or fail their check: whom they hold up, and how the pool recovers. */
#include <string.h>

#include "tests/support/expect.h"
#include "tests/support/mock_command.h"
#include "tests/support/servers.h"

#define SLOTS 3
#define SET(...) succeeded(SLOTBAG("set", "p", __VA_ARGS__))

/* A command that fails for a slot while there is a file named after its index. */
static char *command(const char *setting, const char *then)
{
    return format("%s=if [ -e %s/$SLOTBAG_INDEX ]; then echo out of order >&2; exit 1; fi; %s",
                  setting, sandbox_root(), then);
}

static void break_slot(int index)
{
    write_file(sandbox_path(format("%d", index)), "");
}

static void repair_slot(int index)
{
    assert_int_equal(unlink(sandbox_path(format("%d", index))), 0);
}

static bool is_failing(void)
{
    return json_object_get(pool_json("p"), "failing");
}

static int step_hog(struct child_state *state, long unused)
{
    (void)unused;
    int rc = 0;
    while (rc == 0 && (rc = step_borrow(state, -1)) == 0) {
        usleep(100);
        rc = step_return(state, 0);
    }
    return rc;
}

/* One slot of the pool does not work. Gives a request for all, which others have got past. */
static struct child passed_request_for_all(const char *cause)
{
    struct child greedy = waiter("p", SLOTS);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[SLOTS];
    EVENTUALLY(slotbag_borrow_many(pool, SLOTS, 20, leases) == -ETIMEDOUT &&
               strstr(slotbag_errmsg(), cause));
    for (size_t count = 1; count < SLOTS; count++) {
        ASSERT_OK(slotbag_borrow_many(pool, count, DEADLINE_MS, leases));
        for (size_t i = 0; i < count; i++)
            ASSERT_OK(slotbag_return(pool, &leases[i]));
    }
    assert_false(child_is_done(greedy));
    for (int i = 0; i < SLOTS + 1; i++)
        child_begin(child_start("p"), step_hog, 0);
    return greedy;
}

static void assert_passed_until_mended(void)
{
    struct child greedy = passed_request_for_all("out of order");
    repair_slot(1);
    EXPECT_DONE(greedy);
    EXPECT_HOLDS("p", greedy.pid, SLOTS);
    assert_false(is_failing());
    assert_int_equal(pool_number("p", "rescues"), 0);
}

static void test_a_request_that_needs_a_failing_token_holds_up_nobody(void **state)
{
    (void)state;
    break_slot(1);
    CREATE("p", "values=a,b,c", command("validate", ""));
    assert_passed_until_mended();
}

static void test_nor_does_it_in_a_strict_pool(void **state)
{
    (void)state;
    break_slot(1);
    CREATE("p", "values=a,b,c", "fair=strict", command("validate", ""));
    assert_passed_until_mended();
}

static void test_nor_does_one_that_needs_a_token_that_cannot_be_made(void **state)
{
    (void)state;
    break_slot(1);
    CREATE("p", "slots=3", command("create", "echo t$SLOTBAG_INDEX"));
    assert_passed_until_mended();
}

static void test_nor_does_one_that_needs_a_connection_that_the_server_refuses(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_UNIX);
    struct mock *mock = start_mock(&address, "hello\n", "");
    CREATE("p", "slots=3", address.setting, "handshake_expect=hello\\n");
    EXPECT_STEP(holder("p", 2), step_return_all, 0);
    strcpy(mock->greeting, "full\n");
    struct child greedy = passed_request_for_all("full");
    strcpy(mock->greeting, "hello\n");
    EXPECT_DONE(greedy);
}

static void test_what_it_had_gathered_goes_to_others_and_it_keeps_its_place(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c", "validate_on_return=yes", command("validate", ""));
    struct child first = child_start("p");
    int index = (int)EXPECT_STEP(first, step_borrow, -1).index;
    struct child greedy = waiter("p", SLOTS);
    struct child later = waiter("p", SLOTS);
    struct child single = waiter("p", 1);
    break_slot(index);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(single);

    repair_slot(index);
    EVENTUALLY(!is_failing());
    EXPECT_STEP(single, step_return, 0);
    EXPECT_DONE(greedy);
    EXPECT_STEP(greedy, step_return_all, 0);
    EXPECT_DONE(later);
}

static void test_a_request_for_all_that_work_is_not_starved(void **state)
{
    (void)state;
    break_slot(1);
    CREATE("p", "values=a,b,c", "max_uses=20", command("validate", ""));
    passed_request_for_all("out of order");
    holder("p", SLOTS - 1);
}

static void test_jobs_run_beside_one_that_needs_a_failing_token(void **state)
{
    (void)state;
    break_slot(1);
    CREATE("p", "values=a,b,c", command("validate", ""));
    struct program greedy = START_RUN("p", "--take", "3", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1 && is_failing());
    succeeded(RUN_JOB("p", "true"));
    succeeded(RUN_JOB("p", "--take", "2", "true"));
    struct result brief = RUN_JOB("p", "--take", "3", "-w", "0.1", "true");
    assert_int_equal(brief.status, 75);
    ASSERT_CONTAINS(brief.err, "out of order");
    repair_slot(1);
    succeeded(program_finish(greedy));
}

static void test_a_slot_that_is_slow_to_destroy_holds_up_nobody_and_says_why(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "create=echo t$SLOTBAG_INDEX", command("destroy", ""), "fail_fast=yes",
           "abandon_after=50ms");
    for (int index = 0; index < SLOTS; index++)
        break_slot(index);
    holder("p", 1); /* a revoked token is destroyed for as long as it takes */
    EXPECT_LOG("past abandon_after");
    SET("--abandon-after", "1h");
    struct child greedy = passed_request_for_all("out of order");
    assert_false(is_failing());
    for (int index = 0; index < SLOTS; index++)
        repair_slot(index);
    EXPECT_DONE(greedy);
    struct slotbag_lease lease;
    struct slotbag *pool = open_pool("p");
    EVENTUALLY(slotbag_borrow(pool, 1, &lease) < 0 && !strstr(slotbag_errmsg(), "out of order"));
}

static void test_an_idle_pool_stops_failing_when_its_server_is_back(void **state)
{
    (void)state;
    struct server_address address = reserve_address(AF_INET);
    CREATE("p", "slots=3", address.setting);
    expect_timeout_for(open_pool("p"), "refused");
    assert_true(is_failing());
    struct mock *mock = start_mock(&address, "", "");
    EVENTUALLY(!is_failing());
    EVENTUALLY(mock->accepted);
    assert_int_equal(pool_number("p", "unmade"), SLOTS - 1);
}

static void test_an_idle_pool_stops_failing_when_its_command_is_put_right(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "create=echo out of order >&2; false");
    expect_timeout_for(open_pool("p"), "out of order");
    SET("--create", "echo t$SLOTBAG_INDEX");
    EVENTUALLY(!is_failing());
    EXPECT_LOG("works again");
}

static void test_a_pool_stops_failing_when_the_token_is_withdrawn(void **state)
{
    (void)state;
    break_slot(2);
    CREATE("p", "values=a,b,c", "validate_after=1ms", command("validate", ""));
    EXPECT_STEP(holder("p", 2), step_return_all, 0);
    EVENTUALLY(is_failing());
    SET("--values", "a,b");
    EVENTUALLY(!is_failing());
}

static void test_a_failure_from_before_a_pause_refuses_nobody(void **state)
{
    (void)state;
    break_slot(0);
    CREATE("p", "slots=1", "fail_fast=yes", command("create", "sleep 0.1; echo t"));
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    assert_int_equal(slotbag_borrow(pool, DEADLINE_MS, &lease), -EHOSTDOWN);
    succeeded(SLOTBAG("pause", "p"));
    EVENTUALLY(pool_number("p", "unmade") == 1);
    repair_slot(0);
    succeeded(SLOTBAG("resume", "p"));
    borrowed(pool);
}

static void test_a_job_that_will_not_wait_still_gets_a_slot_that_works(void **state)
{
    (void)state;
    break_slot(2);
    CREATE("p", "values=a,b,c", command("validate", "sleep 0.1"), "validate_after=1ms");
    EVENTUALLY(is_failing());

    for (int job = 0; job < 3; job++)
        succeeded(SLOTBAG("run", "p", "-n", "--", "true"));
}

static void test_a_job_that_will_not_wait_gives_up_on_a_stopped_daemon(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "create=sleep 600", "command_timeout=1h");
    pid_t daemon = daemon_pid();
    struct program job = START(built("bin/slotbag"), "run", "p", "-n", "--", "true");
    EVENTUALLY(pool_number("p", "waiting") == 1);

    stop_process(daemon);

    assert_int_equal(program_finish(job).status, 75);
    continue_process(daemon);
}

static void test_a_check_that_hangs_holds_up_only_a_request_for_all(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c", "validate=test $SLOTBAG_VALUE != c || sleep 600",
           "command_timeout=1h", "validate_after=1ms");
    waiter("p", SLOTS);

    borrowed(open_pool("p"));
}

static void test_nor_does_it_keep_the_other_slots_from_their_checks(void **state)
{
    (void)state;
    CREATE("p", "values=a,b,c", "validate=test $SLOTBAG_VALUE != c || sleep 600",
           "command_timeout=1h", "validate_after=1ms");
    struct sb_bag bag = map_segment("p");
    EVENTUALLY(atomic_load(&sb_header(&bag)->working_limit) == 2);
    EVENTUALLY(sb_read_word(&bag, 0).state == SB_PARKED &&
               sb_read_word(&bag, 1).state == SB_PARKED);

    borrowed(open_pool("p"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_request_that_needs_a_failing_token_holds_up_nobody),
        TEST(test_nor_does_it_in_a_strict_pool),
        TEST(test_nor_does_one_that_needs_a_token_that_cannot_be_made),
        TEST(test_nor_does_one_that_needs_a_connection_that_the_server_refuses),
        TEST(test_what_it_had_gathered_goes_to_others_and_it_keeps_its_place),
        TEST(test_a_request_for_all_that_work_is_not_starved),
        JOB_TEST(test_jobs_run_beside_one_that_needs_a_failing_token),
        TEST(test_a_slot_that_is_slow_to_destroy_holds_up_nobody_and_says_why),
        TEST(test_an_idle_pool_stops_failing_when_its_server_is_back),
        TEST(test_an_idle_pool_stops_failing_when_its_command_is_put_right),
        TEST(test_a_pool_stops_failing_when_the_token_is_withdrawn),
        TEST(test_a_failure_from_before_a_pause_refuses_nobody),
        TEST(test_a_job_that_will_not_wait_still_gets_a_slot_that_works),
        TEST(test_a_job_that_will_not_wait_gives_up_on_a_stopped_daemon),
        TEST(test_a_check_that_hangs_holds_up_only_a_request_for_all),
        TEST(test_nor_does_it_keep_the_other_slots_from_their_checks),
    };
    return RUN_ONCE(tests);
}
