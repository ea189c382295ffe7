/* What a borrow of a connection costs, and what it tells of and keeps from the last holder. */
#include <fcntl.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "tests/support/connections.h"
#include "tests/support/expect.h"
#include "tests/support/threads.h"

#define SETTLED 1100     /* borrows, after which few are inspected */
#define LONGEST_GAP 1021 /* between inspections, as the manual says */

static void create_echo_pool(const char *slots)
{
    echo_server();
    CREATE("p", slots, pool_server.setting, PATIENT);
}

static struct slotbag *open_with(uint64_t flags)
{
    struct slotbag *pool = NULL;
    struct slotbag_opts opts = {.size = sizeof(opts), .flags = flags};
    ASSERT_OK(slotbag_open("p", &opts, &pool));
    return pool;
}

static int step_open_with(struct child_state *state, long flags)
{
    state->pool = open_with((uint64_t)flags);
    return 0;
}

static struct child child_with(uint64_t flags)
{
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_open_with, flags);
    return child;
}

static int step_cycle(struct child_state *state, long count)
{
    int rc = 0;
    for (long i = 0; rc == 0 && i < count; i++)
        if ((rc = step_borrow(state, DEADLINE_MS)) == 0)
            rc = step_return(state, 0);
    return rc;
}

static uint32_t flags_of_a_cycle(struct child child)
{
    uint32_t flags = EXPECT_STEP(child, step_borrow, DEADLINE_MS).flags;
    EXPECT_STEP(child, step_return, 0);
    return flags;
}

static void test_same_holder_is_set_only_if_nobody_else_has_had_the_connection(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    struct child first = child_start("p");
    struct child second = child_start("p");
    assert_int_equal(flags_of_a_cycle(first), SLOTBAG_FRESH);
    assert_int_equal(flags_of_a_cycle(first), SLOTBAG_SAME_HOLDER);
    assert_int_equal(flags_of_a_cycle(second), 0);
    assert_int_equal(flags_of_a_cycle(first), 0);
    assert_int_equal(flags_of_a_cycle(first), SLOTBAG_SAME_HOLDER);

    kill_process(first.pid);
    EVENTUALLY(pool_number("p", "members") == 1);
    assert_int_equal(flags_of_a_cycle(child_start("p")), 0); /* with the dead one's number */
}

static void test_a_forked_child_is_never_the_same_holder(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    ASSERT_OK(slotbag_return(pool, &lease));
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    assert_int_equal(flags_of_a_cycle(child), 0);
    assert_int_equal(borrowed(pool).flags, 0);
}

static void test_the_serial_changes_with_the_connection(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    struct slotbag *pools[] = {open_pool("p"), open_pool("p")};
    struct slotbag_lease first = borrowed(pools[0]);
    assert_int_not_equal(first.serial, 0);
    ASSERT_OK(slotbag_check(pools[0], &first));
    assert_int_equal(slotbag_check(pools[1], &first), -ESTALE);
    ASSERT_OK(slotbag_return(pools[0], &first));
    EXPECT_ERROR(slotbag_check(pools[0], &first), -ESTALE, "has ended");

    struct slotbag_lease lease = borrowed(pools[1]);
    assert_int_equal(lease.serial, first.serial);
    ASSERT_OK(slotbag_discard(pools[1], &lease));
    lease = borrowed(pools[1]);
    assert_int_equal(lease.flags, SLOTBAG_FRESH);
    assert_int_not_equal(lease.serial, first.serial);
}

/* The second connection cannot be fetched, so the first is put back unseen. */
static int step_fail_to_borrow_both(struct child_state *state, long daemon)
{
    stop_process((pid_t)daemon);
    int rc = slotbag_borrow_many(state->pool, 2, 1, state->leases);
    continue_process((pid_t)daemon);
    return rc == -ETIMEDOUT ? 0 : -EINVAL;
}

static void test_a_borrow_that_failed_does_not_make_its_caller_the_last_holder(void **state)
{
    (void)state;
    create_echo_pool("slots=2");
    struct child child = member_with_copies(1);
    struct child other = member_with_copies(2);
    EXPECT_STEP(child, step_fail_to_borrow_both, daemon_pid());
    struct step_result lease = EXPECT_STEP(child, step_borrow, DEADLINE_MS);
    assert_int_equal(lease.index, 0);
    assert_int_equal(lease.flags, 0);
    EXPECT_STEP(child, step_return, 0);

    EXPECT_STEP(child, step_fail_to_borrow_both, daemon_pid());
    assert_int_equal(flags_of_a_cycle(child), SLOTBAG_SAME_HOLDER);
    EXPECT_STEP(other, step_borrow_many, 2);
}

/* getppid() marks where the counting begins and ends. */
static int step_cycle_between_marks(struct child_state *state, long count)
{
    syscall(SYS_getppid);
    int rc = step_cycle(state, count);
    syscall(SYS_getppid);
    return rc;
}

static long system_calls_of_cycles(struct child child, long cycles)
{
    int status = 0;
    if (ptrace(PTRACE_SEIZE, child.pid, 0, PTRACE_O_TRACESYSGOOD) < 0)
        lacking("ptrace");
    assert_int_equal(ptrace(PTRACE_INTERRUPT, child.pid, 0, 0), 0);
    assert_int_equal(waitpid(child.pid, &status, 0), child.pid);
    child_begin(child, step_cycle_between_marks, cycles);
    long calls = 0;
    for (int marks = 0; marks < 2;) {
        struct __ptrace_syscall_info call = {0};
        assert_int_equal(ptrace(PTRACE_SYSCALL, child.pid, 0, 0), 0);
        assert_int_equal(waitpid(child.pid, &status, 0), child.pid);
        assert_true(ptrace(PTRACE_GET_SYSCALL_INFO, child.pid, sizeof(call), &call) > 0);
        if (call.op == PTRACE_SYSCALL_INFO_ENTRY && call.entry.nr == SYS_getppid)
            marks++;
        else if (call.op == PTRACE_SYSCALL_INFO_ENTRY)
            calls += marks;
    }
    assert_int_equal(ptrace(PTRACE_DETACH, child.pid, 0, 0), 0);
    EXPECT_DONE(child);
    return calls;
}

static void test_a_borrow_makes_one_system_call_and_a_return_none(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    static const struct {
        uint64_t flags;
        long calls;
    } cases[] = {{0, 1}, {SLOTBAG_NONBLOCKING, 1}, {SLOTBAG_RESET_MODES, 5}};
    for (size_t i = 0; i < SB_LENGTH(cases); i++) {
        struct child child = child_with(cases[i].flags);
        EXPECT_STEP(child, step_cycle, SETTLED);
        assert_int_equal(system_calls_of_cycles(child, 100), 100 * cases[i].calls);
    }
}

enum mode {
    NO_MODE,
    NONBLOCKING,
    RECEIVE_TIMEOUT,
    SEND_TIMEOUT,
    MODES
};

static int step_change_mode(struct child_state *state, long mode)
{
    static const struct timeval limit = {.tv_sec = 1};
    int fd = newest_fd(state);
    if (mode == NONBLOCKING)
        return fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) ^ O_NONBLOCK);
    return setsockopt(fd, SOL_SOCKET, mode == RECEIVE_TIMEOUT ? SO_RCVTIMEO : SO_SNDTIMEO, &limit,
                      sizeof(limit));
}

static bool has_timeout(int fd, int option)
{
    struct timeval limit = {1, 1};
    getsockopt(fd, SOL_SOCKET, option, &limit, &(socklen_t){sizeof(limit)});
    return limit.tv_sec || limit.tv_usec;
}

/* Gives a mode that a new lease has. */
static int step_find_mode(struct child_state *state, long unused)
{
    (void)unused;
    ASSERT_OK(step_borrow(state, DEADLINE_MS));
    int fd = newest_fd(state);
    enum mode found = has_timeout(fd, SO_RCVTIMEO)      ? RECEIVE_TIMEOUT
                      : has_timeout(fd, SO_SNDTIMEO)    ? SEND_TIMEOUT
                      : fcntl(fd, F_GETFL) & O_NONBLOCK ? NONBLOCKING
                                                        : NO_MODE;
    ASSERT_OK(step_return(state, 0));
    return (int)found;
}

static int step_leave_mode(struct child_state *state, long mode)
{
    return step_borrow(state, DEADLINE_MS) || step_change_mode(state, mode) || step_return(state, 0)
               ? -EINVAL
               : 0;
}

static void test_no_mode_reaches_another_process(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    struct child blocking = child_with(0);
    struct child nonblocking = child_with(SLOTBAG_NONBLOCKING);
    EXPECT_STEP(blocking, step_cycle, SETTLED);
    EXPECT_STEP(nonblocking, step_cycle, SETTLED);
    assert_int_equal(EXPECT_STEP(blocking, step_find_mode, 0).rc, NO_MODE);
    for (long mode = NONBLOCKING; mode < MODES; mode++) {
        EXPECT_STEP(blocking, step_leave_mode, mode);
        assert_int_equal(EXPECT_STEP(nonblocking, step_find_mode, 0).rc, NONBLOCKING);
        EXPECT_STEP(nonblocking, step_leave_mode, mode);
        assert_int_equal(EXPECT_STEP(blocking, step_find_mode, 0).rc, NO_MODE);
    }
}

static void *leave_mode(void *state)
{
    ASSERT_OK(step_leave_mode(state, NONBLOCKING));
    return NULL;
}

static void *change_mode_and_return(void *state)
{
    ASSERT_OK(step_change_mode(state, NONBLOCKING) || step_return(state, 0) ? -EINVAL : 0);
    return NULL;
}

static int step_meet_other_threads(struct child_state *state, long unused)
{
    thread_result(thread_running(leave_mode, state));
    assert_int_equal(step_find_mode(state, unused), NO_MODE);
    ASSERT_OK(step_borrow(state, DEADLINE_MS));
    thread_result(thread_running(change_mode_and_return, state));
    return -step_find_mode(state, unused);
}

static void test_no_mode_reaches_another_thread(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    struct child child = child_with(0);
    EXPECT_STEP(child, step_cycle, SETTLED);
    EXPECT_STEP(child, step_meet_other_threads, 0);
}

/* Gives how many borrows found the mode still there. */
static int step_keep_leaving_mode(struct child_state *state, long mode)
{
    int found = 0;
    for (int round = 0; round < 3 * LONGEST_GAP; round++) {
        ASSERT_OK(step_leave_mode(state, mode));
        found += step_find_mode(state, 0) != NO_MODE;
    }
    return found;
}

static void test_a_thread_that_changes_a_mode_from_the_start_never_finds_it_again(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    for (long mode = NONBLOCKING; mode < MODES; mode++)
        assert_int_equal(EXPECT_STEP(child_with(0), step_keep_leaving_mode, mode).rc, 0);
}

static void test_a_thread_that_begins_to_change_a_mode_later_is_noticed_for_good(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    struct child child = child_with(0);
    EXPECT_STEP(child, step_cycle, SETTLED);
    assert_in_range(EXPECT_STEP(child, step_keep_leaving_mode, SEND_TIMEOUT).rc, 0,
                    LONGEST_GAP / 2);
    assert_int_equal(EXPECT_STEP(child, step_keep_leaving_mode, NONBLOCKING).rc, 0);
}

static int step_lose_the_descriptor(struct child_state *state, long to_a_file)
{
    ASSERT_OK(step_borrow(state, DEADLINE_MS));
    int fd = newest_fd(state);
    ASSERT_OK(step_return(state, 0));
    assert_true(to_a_file ? dup2(open("/dev/null", O_RDONLY), fd) == fd : close(fd) == 0);
    ASSERT_OK(step_borrow(state, DEADLINE_MS));
    struct stat status;
    assert_true(!to_a_file || (fstat(fd, &status) == 0 && S_ISCHR(status.st_mode)));
    return step_echo(state, 0);
}

static void test_a_closed_descriptor_is_fetched_again_at_any_borrow(void **state)
{
    (void)state;
    create_echo_pool("slots=1");
    for (long to_a_file = 0; to_a_file < 2; to_a_file++) {
        struct child child = child_with(0);
        EXPECT_STEP(child, step_cycle, SETTLED);
        assert_int_equal(EXPECT_STEP(child, step_lose_the_descriptor, to_a_file).flags,
                         SLOTBAG_SAME_HOLDER);
        EXPECT_STEP(child, step_return, 0);
    }
}

static int step_lose_a_number_to_the_next_connection(struct child_state *state, long unused)
{
    (void)unused;
    struct slotbag_lease first;
    struct slotbag_lease second;
    ASSERT_OK(slotbag_borrow(state->pool, DEADLINE_MS, &first));
    close(first.fd);
    ASSERT_OK(slotbag_borrow(state->pool, DEADLINE_MS, &second));
    assert_int_equal(second.fd, first.fd);
    ASSERT_OK(slotbag_return(state->pool, &first));
    ASSERT_OK(slotbag_borrow(state->pool, DEADLINE_MS, &first));
    assert_int_not_equal(first.fd, second.fd);
    return 0;
}

static void test_two_leases_never_have_one_descriptor(void **state)
{
    (void)state;
    create_echo_pool("slots=2");
    struct child child = child_with(0);
    EXPECT_STEP(child, step_cycle, SETTLED);
    EXPECT_STEP(child, step_lose_a_number_to_the_next_connection, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_same_holder_is_set_only_if_nobody_else_has_had_the_connection),
        TEST(test_a_forked_child_is_never_the_same_holder),
        TEST(test_the_serial_changes_with_the_connection),
        TEST(test_a_borrow_that_failed_does_not_make_its_caller_the_last_holder),
        TEST(test_a_borrow_makes_one_system_call_and_a_return_none),
        TEST(test_no_mode_reaches_another_process),
        TEST(test_no_mode_reaches_another_thread),
        TEST(test_a_thread_that_changes_a_mode_from_the_start_never_finds_it_again),
        TEST(test_a_thread_that_begins_to_change_a_mode_later_is_noticed_for_good),
        TEST(test_a_closed_descriptor_is_fetched_again_at_any_borrow),
        TEST(test_two_leases_never_have_one_descriptor),
    };
    return RUN_ONCE(tests);
}
