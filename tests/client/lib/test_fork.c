/* Leases belong to one process: not to its children, and not to its descriptors. */
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

#include "tests/support/expect.h"
#include "tests/support/threads.h"

static char *const sleeper[] = {"sleep", "600", NULL};

static struct child child_with(struct slotbag *pool)
{
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    return child;
}

static int step_return_this(struct child_state *state, long lease)
{
    return slotbag_return(state->pool, (struct slotbag_lease *)lease);
}

static int step_discard_this(struct child_state *state, long lease)
{
    return slotbag_discard(state->pool, (struct slotbag_lease *)lease);
}

static void test_a_child_cannot_end_its_parents_lease(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_borrow(pool, 0, &lease));
    strcpy(lease.data, "the parent's");

    for (int joined = 0; joined < 2; joined++) {
        struct child child = child_with(pool);
        if (joined)
            EXPECT_STEP(child, step_borrow, 0);
        struct step_result refused = child_do(child, step_return_this, (long)&lease);
        assert_int_equal(refused.rc, -ESTALE);
        ASSERT_CONTAINS(refused.errmsg, "fork");
        assert_int_equal(child_do(child, step_discard_this, (long)&lease).rc, -ESTALE);
        EXPECT_STEP(child, step_close, 0);
        kill_process(child.pid);
        EXPECT_HOLDS("p", getpid(), 1);
    }
    assert_string_equal(lease.data, "the parent's");
    ASSERT_OK(slotbag_return(pool, &lease));
}

static void test_a_child_borrows_in_its_own_name(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease own;
    ASSERT_OK(slotbag_borrow(pool, 0, &own));
    struct child child = child_with(pool);
    assert_int_not_equal(EXPECT_STEP(child, step_borrow, 0).index, own.index);
    EXPECT_STEP(child, step_fill, 'c');

    kill_process(child.pid);

    struct slotbag_lease orphan;
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &orphan));
    assert_int_equal(orphan.flags, SLOTBAG_OWNER_DIED);
    assert_int_equal(*(char *)orphan.data, 'c');
    ASSERT_OK(slotbag_return(pool, &own));
}

static int step_local(struct child_state *state, long timeout_ms)
{
    const struct slotbag_lease *local = NULL;
    int rc = slotbag_local(state->pool, (int)timeout_ms, &local);
    return rc < 0 ? rc : (int)local->index;
}

static void test_a_child_gets_a_local_slot_of_its_own(void **state)
{
    (void)state;
    CREATE("p", "slots=2");
    struct slotbag *pool = open_pool("p");
    const struct slotbag_lease *own = NULL;
    ASSERT_OK(slotbag_local(pool, 0, &own));
    assert_int_not_equal(EXPECT_STEP(child_with(pool), step_local, 0).rc, own->index);
    assert_int_equal(child_do(child_with(pool), step_local, 0).rc, -EAGAIN);
}

static int step_lose_the_way(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    setenv("SLOTBAG_DIR", sandbox_path("elsewhere"), true);
    return chdir("/");
}

static void test_a_handle_remembers_where_its_pool_is(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child child = child_with(open_pool("p"));
    EXPECT_STEP(child, step_lose_the_way, 0);
    EXPECT_STEP(child, step_borrow, 0);
    EXPECT_HOLDS("p", child.pid, 1);
}

static void test_a_child_never_joins_a_namesake_of_a_destroyed_pool(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct child child = child_with(open_pool("p"));
    succeeded(SLOTBAG("destroy", "p", "--force"));
    CREATE("p", "slots=1");
    assert_int_equal(child_do(child, step_borrow, 0).rc, -ESHUTDOWN);
    assert_int_equal(pool_number("p", "members"), 0);
}

/* Each of these gives the PID of a child that lives on. */
static int step_fork(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    pid_t child = fork();
    if (child == 0)
        thread_idles(NULL);
    return child;
}

static int step_fork_behind_libc(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    pid_t child = _Fork();
    if (child == 0)
        thread_idles(NULL);
    return child;
}

static int step_vfork(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    pid_t child = vfork();
    if (child == 0) {
        execvp(sleeper[0], sleeper);
        _exit(127);
    }
    return child;
}

static int step_spawn(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    pid_t child = 0;
    int rc = posix_spawnp(&child, sleeper[0], NULL, NULL, sleeper, environ);
    return rc ? -rc : child;
}

static void assert_children_do_not_count(child_step *start_child)
{
    CREATE("p", "values=gpu");
    daemon_pid();
    struct child parent = holder("p", 1);
    pid_t survivor = EXPECT_STEP(parent, start_child, 0).rc;
    kill_process(EXPECT_STEP(parent, start_child, 0).rc);
    EXPECT_HOLDS("p", parent.pid, 1);
    EXPECT_STEP(parent, step_return, 0);
    EXPECT_STEP(parent, step_borrow, 0);

    kill_process(parent.pid);

    assert_whole("p", 1);
    assert_false(has_exited(survivor));
}

static void test_a_forked_child_neither_ends_nor_prolongs_a_lease(void **state)
{
    (void)state;
    assert_children_do_not_count(step_fork);
}

static void test_nor_does_one_made_without_the_fork_handlers(void **state)
{
    (void)state;
    assert_children_do_not_count(step_fork_behind_libc);
}

static void test_a_vforked_child_neither_ends_nor_prolongs_a_lease(void **state)
{
    (void)state;
    assert_children_do_not_count(step_vfork);
}

static void test_a_spawned_child_neither_ends_nor_prolongs_a_lease(void **state)
{
    (void)state;
    assert_children_do_not_count(step_spawn);
}

static int step_exec(struct child_state *state, long program)
{
    (void)state;
    execvp((const char *)program, sleeper);
    return -errno;
}

static void become_sleeper(struct child child)
{
    child_begin(child, step_exec, (long)sleeper[0]);
    const char *comm = format("/proc/%d/comm", child.pid);
    EVENTUALLY(!strcmp(read_file(comm), "sleep\n"));
}

static void test_an_exec_loses_buffers(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    struct child child = holder("p", 1);
    struct child next = waiter("p", 1);
    become_sleeper(child);
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
    EXPECT_LOG("(pid %d) called exec, holding 1 slot", child.pid);

    kill_process(child.pid);
    EXPECT_HOLDS("p", next.pid, 1);
}

static void test_an_exec_keeps_counts_and_tokens_until_the_exit(void **state)
{
    (void)state;
    CREATE("count", "slots=1");
    CREATE("tokens", "values=gpu");
    static const char *const names[] = {"count", "tokens"};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        struct child child = holder(names[i], 1);
        become_sleeper(child);
        EXPECT_HOLDS(names[i], child.pid, 1);
        kill_process(daemon_pid());
        EXPECT_HOLDS(names[i], child.pid, 1);
        kill_process(child.pid);
        assert_whole(names[i], 1);
    }
}

static void test_a_failed_exec_loses_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    struct child child = holder("p", 1);
    assert_int_equal(child_do(child, step_exec, (long)"/no/such/program").rc, -ENOENT);
    EXPECT_HOLDS("p", child.pid, 1);
    expect_whole_after(child, "p", 1);
}

/* With its channel closed too, it reports by stopping. */
static int step_close_every_descriptor(struct child_state *state, long unused)
{
    closefrom(0);
    if (step_borrow(state, 0) < 0 || step_return(state, unused) < 0 || step_borrow(state, 0) < 0)
        _exit(1);
    return raise(SIGSTOP);
}

static void test_closing_every_descriptor_loses_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    struct child child = holder("p", 1);
    child_begin(child, step_close_every_descriptor, 0);
    siginfo_t change = {0};
    EVENTUALLY(waitid(P_PID, (id_t)child.pid, &change, WSTOPPED | WEXITED | WNOHANG) == 0 &&
               change.si_pid);
    assert_int_equal(change.si_code, CLD_STOPPED);
    EXPECT_HOLDS("p", child.pid, 2);
    kill_process(child.pid);
    assert_whole("p", 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_child_cannot_end_its_parents_lease),
        TEST(test_a_child_borrows_in_its_own_name),
        TEST(test_a_child_gets_a_local_slot_of_its_own),
        TEST(test_a_handle_remembers_where_its_pool_is),
        TEST(test_a_child_never_joins_a_namesake_of_a_destroyed_pool),
        TEST(test_a_forked_child_neither_ends_nor_prolongs_a_lease),
        TEST(test_nor_does_one_made_without_the_fork_handlers),
        TEST(test_a_vforked_child_neither_ends_nor_prolongs_a_lease),
        TEST(test_a_spawned_child_neither_ends_nor_prolongs_a_lease),
        TEST(test_an_exec_loses_buffers),
        TEST(test_an_exec_keeps_counts_and_tokens_until_the_exit),
        TEST(test_a_failed_exec_loses_nothing),
        TEST(test_closing_every_descriptor_loses_nothing),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
