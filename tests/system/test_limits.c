/* The stated limits work, and one more is refused in words. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>

#include "shm/bag_ops.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/large_pools.h"

/* Each handle is a member. Thousands of processes with a shadow each would take minutes. */
#define HANDLES_EACH (SHADOWED ? 16 : 1)

static void require_descriptors(rlim_t count)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max < count)
        lacking(format("a hard limit of %ju descriptors", (uintmax_t)count));
}

static void test_a_million_slots_are_lent_and_reclaimed(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(cap_daemon);
    CREATE("p", format("slots=%d", MOST_SLOTS));
    struct child victim = child_start("p");
    assert_int_equal(child_do(victim, step_borrow_all, 0).rc, MOST_SLOTS);

    kill_process(victim.pid);

    assert_whole("p", MOST_SLOTS);
    assert_int_equal(pool_number("p", "reclaimed"), MOST_SLOTS);
    assert_int_equal(daemon_pid(), daemon);
}

static void test_one_slot_too_many_is_refused(void **state)
{
    (void)state;
    launch_daemon(cap_daemon);
    CREATE("p", "slots=2");
    const char *limit = format("%d", MOST_SLOTS);
    const char *settings[] = {format("slots=%d", MOST_SLOTS + 1), "slots=4294967297",
                              "slots=99999999999999999999999", format("values=0-%d", MOST_SLOTS),
                              "values=0-999999999999999999"};
    for (size_t i = 0; i < SB_LENGTH(settings); i++) {
        assert_int_equal(try_create("more", settings[i], NULL), -EINVAL);
        ASSERT_CONTAINS(slotbag_errmsg(), limit);
    }
    struct result grown = SLOTBAG("set", "p", "--slots", format("%d", MOST_SLOTS + 1));
    assert_int_not_equal(grown.status, 0);
    ASSERT_CONTAINS(grown.err, limit);

    assert_int_equal(files_of("more"), 0);
    assert_whole("p", 2);
}

static int step_hold_through_new_handles(struct child_state *unused, long count)
{
    (void)unused;
    int rc = 0;
    for (long i = 0; rc == 0 && i < count; i++) {
        struct child_state state = {0};
        rc = step_open(&state, (long)"p");
        rc = rc < 0 ? rc : step_borrow(&state, DEADLINE_MS);
    }
    return rc;
}

/* Adds this many members of "p" that hold a slot each, in a process group with the child. */
static int step_fork_holders(struct child_state *state, long count)
{
    assert_int_equal(setpgid(0, 0), 0);
    int ends[2];
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    int rc = 0;
    for (; rc == 0 && count > 0; count -= HANDLES_EACH) {
        if (fork_child() == 0) {
            rc = step_hold_through_new_handles(state, count < HANDLES_EACH ? count : HANDLES_EACH);
            if (write(ends[1], &rc, sizeof(rc)) > 0)
                pause();
            _exit(1);
        }
        assert_int_equal(read(ends[0], &rc, sizeof(rc)), sizeof(rc));
    }
    return rc;
}

static void test_full_table_of_members_works_and_one_more_is_refused(void **state)
{
    (void)state;
    enum {
        FAMILY = 256
    }; /* so that no step is long, however busy the machine */
    require_descriptors(MOST_MEMBERS + 1024);
    pid_t daemon = launch_daemon(cap_daemon);
    CREATE("p", format("slots=%d", MOST_MEMBERS));
    struct child parents[MOST_MEMBERS / FAMILY];
    for (size_t i = 0; i < SB_LENGTH(parents); i++) {
        parents[i] = holder("p", 1);
        EXPECT_STEP(parents[i], step_fork_holders, FAMILY - 1);
    }
    assert_int_equal(pool_number("p", "held"), MOST_MEMBERS);

    struct child late = child_start(NULL);
    struct step_result refused = child_do(late, step_open, (long)"p");
    assert_true(refused.rc < 0);
    ASSERT_CONTAINS(refused.errmsg, format("is open %d times", MOST_MEMBERS));

    child_do(parents[0], step_close, 0);
    EXPECT_STEP(late, step_open, "p");

    for (size_t i = 0; i < SB_LENGTH(parents); i++)
        assert_int_equal(killpg(parents[i].pid, SIGKILL), 0);
    EVENTUALLY(pool_number("p", "members") == 1);
    assert_whole("p", MOST_MEMBERS);
    assert_int_equal(daemon_pid(), daemon);
}

/* With so many memberships to check, the process often finishes exiting while the daemon is at it.
 */
static void test_death_ends_all_of_its_many_memberships(void **state)
{
    (void)state;
    enum {
        HANDLES = 128,
        ROUNDS = 100
    };
    launch_daemon(cap_daemon);
    daemon_pid();
    CREATE("p", format("slots=%d", HANDLES));
    struct sb_bag bag = map_segment("p");
    for (int round = 0; round < ROUNDS; round++) {
        struct child victim = child_start(NULL);
        EXPECT_STEP(victim, step_hold_through_new_handles, HANDLES);

        kill_process(victim.pid);

        EVENTUALLY(sb_count_usage(&bag).held == 0);
    }
}

static void test_full_line_of_waiters_is_served_and_one_more_is_refused(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(cap_daemon);
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child crowd = crowd_of_waiters("p", MOST_WAITERS);
    assert_int_equal(pool_number("p", "waiting"), MOST_WAITERS);

    struct step_result refused = child_do(child_start("p"), step_borrow, -1);
    assert_int_equal(refused.rc, -EBUSY);
    ASSERT_CONTAINS(refused.errmsg, format("%d waiters", MOST_WAITERS));

    EXPECT_STEP(first, step_return, 0);
    assert_int_equal(child_do(crowd, step_join_waiters, 0).rc, MOST_WAITERS);
    assert_whole("p", 1);
    assert_int_equal(daemon_pid(), daemon);
}

static void test_all_the_pools_work_and_one_more_is_refused(void **state)
{
    (void)state;
    require_descriptors(5 * MOST_POOLS);
    pid_t daemon = launch_daemon(cap_daemon);
    for (int i = 0; i < MOST_POOLS; i++)
        CREATE(format("p%d", i), "slots=1", "size=64");

    assert_true(try_create("more", "slots=1", NULL) < 0);
    ASSERT_CONTAINS(slotbag_errmsg(), format("%d pools", MOST_POOLS));
    assert_int_equal(files_of("more"), 0);
    CREATE("p0", "slots=1", "size=64");

    kill_process(daemon);
    daemon = launch_daemon(cap_daemon);
    assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), MOST_POOLS);
    for (int i = 0; i < MOST_POOLS; i++)
        assert_whole(format("p%d", i), 1);
    succeeded(SLOTBAG("destroy", "p0"));
    CREATE("more", "slots=1");
    assert_int_equal(daemon_pid(), daemon);
}

/* On tmpfs even a read fills a hole, so this covers all that looks at a pool. */
static void test_unused_capacity_costs_next_to_nothing(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(NULL);
    CREATE("p", "slots=1");
    assert_reclaims("p");
    succeeded(SLOTBAG("set", "p", "--slots", "2"));
    kill_process(daemon);
    assert_whole("p", 2);
    assert_int_equal(pool_number("p", "free"), 2);

    assert_in_range(bytes_used_by("p"), 1, 12 * (size_t)getpagesize());
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_million_slots_are_lent_and_reclaimed),
        TEST(test_one_slot_too_many_is_refused),
        TEST(test_full_table_of_members_works_and_one_more_is_refused),
        TEST(test_death_ends_all_of_its_many_memberships),
        TEST(test_full_line_of_waiters_is_served_and_one_more_is_refused),
        TEST(test_all_the_pools_work_and_one_more_is_refused),
        TEST(test_unused_capacity_costs_next_to_nothing),
    };
    return RUN_ONCE(tests);
}
