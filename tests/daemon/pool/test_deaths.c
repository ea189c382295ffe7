/* Whoever dies, its slots come back and nobody behind it is stuck. */
#include <netinet/in.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>

#include "shm/bag_ops.h"
#include "tests/support/expect.h"
#include "tests/support/threads.h"

#define PAGES ((size_t)32 << 20)

static void test_killed_holder_frees_its_slot(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    daemon_pid();
    struct child victim = holder("p", 1);
    EXPECT_STEP(victim, step_fill, 'v');
    struct child next = waiter("p", 1);

    kill_process(victim.pid);

    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
    EXPECT_STEP(next, step_is_filled, 'v');
    EXPECT_STEP(next, step_return, 0);
    assert_int_equal(EXPECT_STEP(next, step_borrow, 0).flags, 0);
    expect_whole_after(next, "p", 1);
}

static void test_an_unreaped_holder_of_three_leaves_four_never_five(void **state)
{
    (void)state;
    CREATE("count", "slots=4");
    CREATE("buffers", "slots=4", "size=100");
    CREATE("tokens", "values=a,b,c,d");
    static const char *const names[] = {"count", "buffers", "tokens"};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        kill_process(holder(names[i], 3).pid);
        struct child next = child_start(names[i]);
        int orphans = 0;
        for (int slot = 0; slot < 4; slot++)
            orphans += EXPECT_STEP(next, step_borrow, -1).flags == SLOTBAG_OWNER_DIED;
        assert_int_equal(orphans, 3);
        assert_int_equal(pool_number(names[i], "reclaimed"), 3);
        expect_whole_after(next, names[i], 4);
    }
}

static void test_a_death_frees_nothing_that_others_hold(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct child victim = holder("p", 2);
    EXPECT_STEP(victim, step_return, 0);
    struct child survivor = holder("p", 1);
    kill_process(victim.pid);
    EVENTUALLY(pool_number("p", "members") == 1);
    EXPECT_HOLDS("p", survivor.pid, 1);
    expect_whole_after(survivor, "p", 2);
}

static int step_borrow_elsewhere(struct child_state *state, long name)
{
    int rc = step_open(state, name);
    return rc < 0 ? rc : step_borrow(state, 0);
}

static void test_a_death_is_reclaimed_in_every_pool_and_handle(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    CREATE("q", "slots=1", "size=1K");
    struct child victim = holder("p", 1);
    EXPECT_STEP(victim, step_borrow_elsewhere, "p");
    EXPECT_STEP(victim, step_borrow_elsewhere, "q");
    kill_process(victim.pid);
    assert_whole("p", 2);
    assert_whole("q", 1);
}

static int step_open_labelled(struct child_state *state, long label)
{
    struct slotbag_opts opts = {.size = sizeof(opts), .label = (const char *)label};
    return slotbag_open("p", &opts, &state->pool);
}

static void test_an_unwatched_death_is_reclaimed_and_logged_once(void **state)
{
    (void)state;
    CREATE("p", "values=left,right");
    daemon_pid();
    struct sb_bag bag = map_segment("p");
    struct child victim = child_start(NULL);
    EXPECT_STEP(victim, step_rename, "victim");
    EXPECT_STEP(victim, step_open_labelled, "encoder");
    EXPECT_STEP(victim, step_borrow_many, 2);

    kill_process(victim.pid);

    /* Neither a borrow nor a request prompts the daemon. */
    EVENTUALLY(sb_count_usage(&bag).held == 0);
    EXPECT_LOG("pool p: victim (pid %d, encoder) was killed by SIGKILL, holding 2 slots (index 0 "
               "= left, 1 = right); reclaimed, seen by ",
               victim.pid);
    EVENTUALLY(pool_number("p", "members") == 0);
    assert_int_equal(count_of(daemon_log(), format("(pid %d", victim.pid)), 1);
}

static void test_the_log_says_how_each_one_ended(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    daemon_pid();
    struct child terminated = holder("p", 1);
    struct child exiting = holder("p", 1);
    struct child queued = waiter("p", 1);

    kill_process(queued.pid);
    EXPECT_LOG("(pid %d) was killed by SIGKILL, while waiting, holding nothing", queued.pid);
    kill(terminated.pid, SIGTERM);
    EXPECT_LOG("(pid %d) was killed by SIGTERM, holding 1 slot", terminated.pid);
    child_begin(exiting, step_exit, 3);
    EXPECT_LOG("(pid %d) exited with status 3, holding 1 slot", exiting.pid);
}

static void test_an_exit_after_close_is_no_death(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child tidy = holder("p", 1);
    EXPECT_STEP(tidy, step_close, 0);
    kill_process(tidy.pid);
    EVENTUALLY(pool_number("p", "members") == 0);
    assert_null(strstr(daemon_log(), format("(pid %d)", tidy.pid)));
    assert_int_equal(pool_number("p", "reclaimed"), 0);
}

static void test_a_killed_waiter_wedges_nobody(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child victim = waiter("p", 1);
    struct child next = waiter("p", 1);

    kill_process(victim.pid);
    EVENTUALLY(pool_number("p", "waiting") == 1);
    EXPECT_STEP(first, step_return, 0);

    assert_int_equal(EXPECT_DONE(next).flags, 0);
    expect_whole_after(next, "p", 1);
}

static void test_a_waiter_killed_with_an_offer_passes_it_on(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "fair=strict");
    struct child first = holder("p", 1);
    struct child victim = waiter("p", 1);
    struct child next = waiter("p", 1);
    stop_process(victim.pid); /* so that it cannot claim the offer */

    EXPECT_STEP(first, step_return, 0);
    kill_process(victim.pid);

    assert_int_equal(EXPECT_DONE(next).flags, 0);
    expect_whole_after(next, "p", 1);
}

static void test_a_death_at_the_hand_off_passes_the_slot_on(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64", "fair=strict");
    struct child last = holder("p", 1);
    for (useconds_t delay_us = 0; delay_us < 200; delay_us += 10) {
        struct child victim = waiter("p", 1);
        struct child next = waiter("p", 1);
        child_begin(last, step_return, 0);
        if (delay_us)
            usleep(delay_us);
        kill_process(victim.pid);
        EXPECT_DONE(last);
        EXPECT_DONE(next);
        EVENTUALLY(pool_number("p", "waiting") == 0);
        last = next;
    }
    expect_whole_after(last, "p", 1);
}

static void test_a_killed_multi_slot_waiter_frees_its_offers(void **state)
{
    (void)state;
    CREATE("p", "slots=3");
    struct child first = holder("p", 1);
    struct child victim = waiter("p", 3);
    struct child next = waiter("p", 3);
    kill_process(victim.pid);
    EXPECT_STEP(first, step_return, 0);
    EXPECT_DONE(next);
    expect_whole_after(next, "p", 3);
}

static void test_many_die_at_once(void **state)
{
    (void)state;
    CREATE("p", "slots=8", "size=64");
    struct child victims[32];
    for (size_t i = 0; i < SB_LENGTH(victims); i++)
        victims[i] = i < 8 ? holder("p", 1) : waiter("p", 1);
    struct child survivor = waiter("p", 8);
    for (size_t i = 0; i < SB_LENGTH(victims); i++)
        kill(victims[i].pid, SIGKILL);
    EXPECT_DONE(survivor);
    EVENTUALLY(pool_number("p", "members") == 1);
    expect_whole_after(survivor, "p", 8);
}

/* Gives the port, which 0 leaves to the kernel. The socket never listens. */
static int step_bind(struct child_state *state, long port)
{
    (void)state;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
    socklen_t size = sizeof(address);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(fd, (struct sockaddr *)&address, size) < 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) < 0)
        return -errno;
    return ntohs(address.sin_port);
}

static int step_borrow_and_bind(struct child_state *state, long port)
{
    int rc = step_borrow(state, -1);
    return rc < 0 ? rc : step_bind(state, port);
}

/* The kernel frees this before it closes the process's sockets. */
static int step_slow_the_exit(struct child_state *state, long threads)
{
    void *pages = mmap(NULL, PAGES, PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    return pages == MAP_FAILED ? -errno : step_add_threads(state, threads);
}

static void test_a_dead_holders_port_is_free_for_the_next(void **state)
{
    (void)state;
    CREATE("p", "values=port");
    daemon_pid();
    struct sb_bag bag = map_segment("p");
    struct child victim = holder("p", 1);
    int port = EXPECT_STEP(victim, step_bind, 0).rc;
    for (int round = 0; round < 8; round++) {
        EXPECT_STEP(victim, step_slow_the_exit, round % 2 * 4);
        struct child next = child_start("p");
        child_begin(next, step_borrow_and_bind, port);
        EVENTUALLY(waiters_in(&bag));
        kill_process(victim.pid);
        assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
        victim = next;
    }
}

static void test_a_token_waits_for_the_lock_as_well_as_the_exit(void **state)
{
    (void)state;
    CREATE("p", "values=gpu");
    daemon_pid();
    struct child victim = holder("p", 1);
    struct child dead_waiter = waiter("p", 1);
    struct child next = waiter("p", 1);
    int locks = prolong_member_locks("p");

    kill_process(victim.pid);
    kill_process(dead_waiter.pid);

    /* A cell need not wait, and once it is clear the daemon has heard of both deaths. */
    EVENTUALLY(pool_number("p", "waiting") == 1);
    EXPECT_HOLDS("p", victim.pid, 1);
    release_member_locks(locks);
    assert_string_equal(EXPECT_DONE(next).value, "gpu");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_killed_holder_frees_its_slot),
        TEST(test_an_unreaped_holder_of_three_leaves_four_never_five),
        TEST(test_a_death_frees_nothing_that_others_hold),
        TEST(test_a_death_is_reclaimed_in_every_pool_and_handle),
        TEST(test_an_unwatched_death_is_reclaimed_and_logged_once),
        TEST(test_the_log_says_how_each_one_ended),
        TEST(test_an_exit_after_close_is_no_death),
        TEST(test_a_killed_waiter_wedges_nobody),
        TEST(test_a_waiter_killed_with_an_offer_passes_it_on),
        TEST(test_a_death_at_the_hand_off_passes_the_slot_on),
        TEST(test_a_killed_multi_slot_waiter_frees_its_offers),
        TEST(test_many_die_at_once),
        TEST(test_a_dead_holders_port_is_free_for_the_next),
        TEST(test_a_token_waits_for_the_lock_as_well_as_the_exit),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
