/* The lifecycle of buffers and of given tokens, as members and the command line see it. */
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"

#define MIB ((long long)1 << 20)

static void test_an_evicted_buffer_gives_its_memory_back_until_it_is_wanted(void **state)
{
    (void)state;
    static const long long sizes[] = {MIB, 9 * MIB}; /* in the daemon's loop, and in a thread */
    for (size_t i = 0; i < SB_LENGTH(sizes); i++) {
        const char *name = format("p%zu", i);
        CREATE(name, "slots=2", format("size=%lld", sizes[i]), "idle_timeout=50ms");
        struct slotbag *pool = open_pool(name);
        struct slotbag_lease lease = borrowed(pool);
        memset(lease.data, 'x', lease.size);
        ASSERT_OK(slotbag_return(pool, &lease));
        EVENTUALLY(reserved_bytes(name) == 0);

        lease = borrowed(pool);
        assert_true(reserved_bytes(name) >= sizes[i]);
        assert_int_equal(lease.flags, SLOTBAG_FRESH);
        assert_true(is_all(&lease, 0));
    }
}

static void test_eviction_spares_min_idle_and_what_is_held(void **state)
{
    (void)state;
    CREATE("p", "slots=6", "size=1M", "min_idle=2");
    struct child user = holder("p", 1);
    EXPECT_STEP(user, step_fill, 'h');
    succeeded(SLOTBAG("set", "p", "--idle-timeout", "20ms"));
    EVENTUALLY(pool_number("p", "unmade") == 3);
    assert_int_equal(reserved_bytes("p"), 3 * MIB);
    EXPECT_STEP(user, step_is_filled, 'h');
    expect_whole_after(user, "p", 6);
}

static void test_idle_buffers_beyond_max_idle_go(void **state)
{
    (void)state;
    CREATE("p", "slots=4", "size=1M", "max_idle=1");
    EVENTUALLY(reserved_bytes("p") == MIB);
    assert_whole("p", 4);
}

static void test_a_borrower_who_will_not_wait_still_has_a_slot_made(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K", "idle_timeout=20ms");
    EVENTUALLY(pool_number("p", "unmade") == 2);
    succeeded(SLOTBAG("set", "p", "--idle-timeout", "1h"));
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[2];
    EVENTUALLY(slotbag_borrow_many(pool, 2, 0, leases) == 0);
}

static void test_a_full_file_system_is_the_borrowers_error_and_no_crash(void **state)
{
    (void)state;
    private_mounts();
    assert_int_equal(mkdir(bag_path(""), 0700), 0);
    mount_tmpfs(bag_path(""), "size=12M,mode=700");
    CREATE("p", "slots=1", "size=6M", "idle_timeout=20ms");
    EVENTUALLY(reserved_bytes("p") == 0);
    CREATE("hog", "slots=1", "size=8M");
    struct child next = child_start("p");

    struct step_result refusal = child_do(next, step_borrow, -1);
    assert_int_equal(refusal.rc, -ENOSPC);
    ASSERT_CONTAINS(refusal.errmsg, "no room for a buffer");

    succeeded(SLOTBAG("destroy", "hog"));
    EXPECT_STEP(next, step_borrow, -1);
    EXPECT_STEP(next, step_fill, 'x');
}

static void test_an_old_buffer_is_renewed_but_never_under_its_holder(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K", "max_lifetime=40ms");
    struct child user = holder("p", 1);
    EXPECT_STEP(user, step_fill, 'h');
    long long before = pool_number("p", "destroyed");
    EVENTUALLY(pool_number("p", "destroyed") >= before + 3); /* the other one, over and over */
    EXPECT_STEP(user, step_is_filled, 'h');
    EXPECT_STEP(user, step_return, 0);

    struct slotbag *pool = open_pool("p");
    for (int slot = 0; slot < 2; slot++) {
        struct slotbag_lease lease = borrowed(pool);
        assert_true(lease.flags == SLOTBAG_FRESH && is_all(&lease, 0));
    }
}

/* Returns four slots in this order, and gives the order in which they are lent again. */
static char *order_of_reuse(const char *name, const char *returned)
{
    struct slotbag *pool = open_pool(name);
    struct slotbag_lease leases[4];
    for (int slot = 0; slot < 4; slot++) {
        struct slotbag_lease lease = borrowed(pool);
        leases[lease.index] = lease;
    }
    for (const char *digit = returned; *digit; digit++)
        ASSERT_OK(slotbag_return(pool, &leases[*digit - '0']));
    char *order = format("%s", "");
    for (int slot = 0; slot < 4; slot++)
        order = format("%s%u", order, borrowed(pool).index);
    return order;
}

static void test_lifo_reuses_the_last_returned_and_fifo_the_first(void **state)
{
    (void)state;
    CREATE("stack", "slots=4", "order=lifo");
    CREATE("line", "slots=4", "order=fifo");
    CREATE("timed", "slots=4", "order=fifo", "size=1K", "idle_timeout=1h");
    assert_string_equal(order_of_reuse("stack", "2031"), "1302");
    assert_string_equal(order_of_reuse("line", "2031"), "2031");
    assert_string_equal(order_of_reuse("timed", "2031"), "2031");
}

static void test_a_slot_is_replaced_after_exactly_max_uses(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", "max_uses=3");
    struct slotbag *pool = open_pool("p");
    for (int use = 0; use < 10; use++) {
        struct slotbag_lease lease = borrowed(pool);
        assert_int_equal(lease.flags, use % 3 ? 0 : SLOTBAG_FRESH);
        assert_int_equal((*(char *)lease.data)++, use % 3);
        ASSERT_OK(slotbag_return(pool, &lease));
        assert_int_equal(slotbag_return(pool, &lease), -ESTALE); /* and is no use */
    }
}

static void test_wipe_leaves_nothing_however_a_lease_ends(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=10000", "wipe=yes");
    child_step *endings[] = {step_return, step_discard, step_close, step_exit};
    for (size_t i = 0; i < SB_LENGTH(endings); i++) {
        struct child user = holder("p", 1);
        EXPECT_STEP(user, step_fill, 's');
        struct child next = waiter("p", 1);
        child_begin(user, endings[i], 0);
        EXPECT_DONE(next);
        EXPECT_STEP(next, step_is_filled, 0);
        EXPECT_STEP(next, step_return, 0);
    }
}

static void test_a_second_return_wipes_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", "wipe=yes");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease old = borrowed(pool);
    ASSERT_OK(slotbag_return(pool, &old));
    struct child next = holder("p", 1);
    EXPECT_STEP(next, step_fill, 'n');
    assert_int_equal(slotbag_return(pool, &old), -ESTALE);
    assert_int_equal(slotbag_discard(pool, &old), -ESTALE);
    EXPECT_STEP(next, step_is_filled, 'n');
}

static void test_without_wipe_a_dead_holders_buffer_is_passed_on_as_it_is(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", "idle_timeout=1h");
    struct child victim = holder("p", 1);
    EXPECT_STEP(victim, step_fill, 'v');
    struct child next = waiter("p", 1);
    kill_process(victim.pid);
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
    EXPECT_STEP(next, step_is_filled, 'v');
}

static void test_max_waiters_bounds_the_line(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "max_waiters=2", "fair=strict");
    struct child first = holder("p", 1);
    struct child second = waiter("p", 1);
    struct child third = waiter("p", 1);
    struct slotbag_lease lease;
    EXPECT_ERROR(slotbag_borrow(open_pool("p"), DEADLINE_MS, &lease), -EBUSY, "2 waiters");

    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(second);
    struct child fourth = waiter("p", 1);
    EXPECT_STEP(second, step_return, 0);
    EXPECT_DONE(third);
    EXPECT_STEP(third, step_return, 0);
    EXPECT_DONE(fourth);
}

static void test_a_leak_is_logged_once_and_its_holder_left_alone(void **state)
{
    (void)state;
    CREATE("p", "values=a,b", "leak_after=30ms");
    struct child first = holder("p", 1);
    const char *words = format("(pid %d) has held slot", first.pid);
    EXPECT_LOG("%s", words);
    struct child second = holder("p", 1);
    EXPECT_LOG("(pid %d) has held slot", second.pid);
    assert_int_equal(count_of(daemon_log(), words), 1);
    EXPECT_STEP(second, step_return, 0);
    expect_whole_after(first, "p", 2);
}

static void test_an_abandoned_buffer_or_token_comes_back_only_by_its_holders_death(void **state)
{
    (void)state;
    CREATE("buffers", "slots=1", "size=4K");
    CREATE("tokens", "values=gpu");
    static const char *const names[] = {"buffers", "tokens"};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        struct child hog = holder(names[i], 1);
        struct child bystander = child_start(names[i]);
        struct child next = waiter(names[i], 1);
        stop_process(next.pid); /* or it would be the next to be killed */
        succeeded(SLOTBAG("set", names[i], "--abandon-after", "30ms"));

        assert_int_equal(WTERMSIG(await_exit(hog.pid)), SIGKILL);

        EXPECT_LOG("(pid %d) has held slot 0", hog.pid);
        succeeded(SLOTBAG("set", names[i], "--abandon-after", "0s"));
        continue_process(next.pid);
        assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
        EXPECT_STEP(bystander, step_close, 0);
    }
}

static void test_fewer_slots_take_nothing_from_holders_and_more_serve_waiters(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "size=1M", "idle_timeout=1h");
    struct child user = holder("p", 3);
    EXPECT_STEP(user, step_fill, 'h');
    succeeded(SLOTBAG("set", "p", "--slots", "1"));
    EXPECT_STEP(user, step_is_filled, 'h');
    EXPECT_STEP(user, step_return, 0);
    assert_int_equal(child_do(user, step_borrow, 20).rc, -ETIMEDOUT);
    expect_whole_after(user, "p", 1);
    EVENTUALLY(reserved_bytes("p") == MIB);

    EXPECT_STEP(user, step_borrow, -1);
    struct child next = waiter("p", 1);
    succeeded(SLOTBAG("set", "p", "--slots", "5"));
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_FRESH);
    EXPECT_STEP(next, step_return, 0);
    expect_whole_after(user, "p", 5);
}

static void test_new_values_replace_the_old_as_those_come_back(void **state)
{
    (void)state;
    CREATE("p", "values=old", "leak_after=1h");
    struct child user = holder("p", 1);
    struct child next = waiter("p", 1);
    succeeded(SLOTBAG("set", "p", "--values", "new"));
    EXPECT_HOLDS("p", user.pid, 1);
    EXPECT_STEP(user, step_return, 0);
    assert_string_equal(EXPECT_DONE(next).value, "new");
    expect_whole_after(next, "p", 1);
}

static void test_a_paused_pool_lends_nothing_and_keeps_its_buffers(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K", "idle_timeout=1h");
    struct child user = holder("p", 1);
    EXPECT_STEP(user, step_fill, 'k');
    succeeded(SLOTBAG("pause", "p"));
    EXPECT_STEP(user, step_return, 0);
    expect_timeout_for(open_pool("p"), "paused");
    restart_daemon();
    struct child next = waiter("p", 1);
    assert_int_equal(pool_number("p", "held"), 0);

    succeeded(SLOTBAG("resume", "p"));

    assert_int_equal(EXPECT_DONE(next).flags, 0);
    EXPECT_STEP(next, step_is_filled, 'k');
}

static void test_a_new_daemon_knows_which_buffers_are_evicted(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "size=1M", "idle_timeout=20ms");
    struct child user = holder("p", 1);
    EXPECT_STEP(user, step_fill, 'h');
    EVENTUALLY(pool_number("p", "unmade") == 2);

    restart_daemon();

    assert_int_equal(pool_number("p", "unmade"), 2);
    EXPECT_STEP(user, step_is_filled, 'h');
    EXPECT_STEP(user, step_borrow_many, 2);
    assert_int_equal(reserved_bytes("p"), 3 * MIB);
    expect_whole_after(user, "p", 3);
}

static void test_timed_policies_do_not_put_the_daemon_on_the_fast_path(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K", "idle_timeout=1h", "max_idle_time=1h", "max_lifetime=1h",
           "leak_after=1h", "abandon_after=1h");
    struct slotbag *pool = open_pool("p");
    pid_t daemon = daemon_pid();
    stop_process(daemon);
    for (int round = 0; round < 1000; round++) {
        struct slotbag_lease lease;
        ASSERT_OK(slotbag_borrow(pool, 0, &lease));
        ASSERT_OK(slotbag_return(pool, &lease));
    }
    continue_process(daemon);
}

/* Gives -EALREADY if a buffer changed under it. */
static int step_churn(struct child_state *state, long mark)
{
    int rc = 0;
    for (int round = 0; rc == 0 && round < 300; round++) {
        if ((rc = step_borrow(state, -1)) < 0)
            break;
        bool sound = step_is_filled(state, 0) == 0;
        step_fill(state, mark);
        usleep(round % 50 ? 0 : 15000);
        sound &= step_is_filled(state, mark) == 0;
        rc = !sound ? -EALREADY : round % 7 ? step_return(state, 0) : step_discard(state, 0);
    }
    return rc;
}

static void test_no_policy_and_no_restart_touches_a_held_buffer(void **state)
{
    (void)state;
    CREATE("p", "slots=3", "size=8K", "wipe=yes", "max_uses=5", "max_lifetime=20ms",
           "idle_timeout=1ms", "order=fifo");
    struct child users[5];
    for (size_t i = 0; i < SB_LENGTH(users); i++) {
        users[i] = child_start("p");
        child_begin(users[i], step_churn, (long)i + 1);
    }
    for (int kills = 0; kills < 3; kills++)
        restart_daemon();
    for (size_t i = 0; i < SB_LENGTH(users); i++)
        EXPECT_DONE(users[i]);
    assert_whole("p", 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_an_evicted_buffer_gives_its_memory_back_until_it_is_wanted),
        TEST(test_eviction_spares_min_idle_and_what_is_held),
        TEST(test_idle_buffers_beyond_max_idle_go),
        TEST(test_a_borrower_who_will_not_wait_still_has_a_slot_made),
        TEST(test_a_full_file_system_is_the_borrowers_error_and_no_crash),
        TEST(test_an_old_buffer_is_renewed_but_never_under_its_holder),
        TEST(test_lifo_reuses_the_last_returned_and_fifo_the_first),
        TEST(test_a_slot_is_replaced_after_exactly_max_uses),
        TEST(test_wipe_leaves_nothing_however_a_lease_ends),
        TEST(test_a_second_return_wipes_nothing),
        TEST(test_without_wipe_a_dead_holders_buffer_is_passed_on_as_it_is),
        TEST(test_max_waiters_bounds_the_line),
        TEST(test_a_leak_is_logged_once_and_its_holder_left_alone),
        TEST(test_an_abandoned_buffer_or_token_comes_back_only_by_its_holders_death),
        TEST(test_fewer_slots_take_nothing_from_holders_and_more_serve_waiters),
        TEST(test_new_values_replace_the_old_as_those_come_back),
        TEST(test_a_paused_pool_lends_nothing_and_keeps_its_buffers),
        TEST(test_a_new_daemon_knows_which_buffers_are_evicted),
        TEST(test_timed_policies_do_not_put_the_daemon_on_the_fast_path),
        TEST(test_no_policy_and_no_restart_touches_a_held_buffer),
    };
    return RUN_ONCE(tests);
}
