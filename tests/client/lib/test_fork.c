/* Leases belong to one process: not to its children, and not to its descriptors. */
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

#include "tests/support/expect.h"
#include "tests/support/props.h"

static char *const sleeper[] = {"sleep", "600", NULL};

static struct actor child_with(struct slotbag *pool)
{
    struct actor child = actor_start(NULL);
    EXPECT_STEP(child, step_use_handle, pool);
    return child;
}

static int step_return_this(struct role *role, long lease)
{
    return slotbag_return(role->pool, (struct slotbag_lease *)lease);
}

static int step_discard_this(struct role *role, long lease)
{
    return slotbag_discard(role->pool, (struct slotbag_lease *)lease);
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
        struct actor child = child_with(pool);
        if (joined)
            EXPECT_STEP(child, step_borrow, 0);
        struct report refused = actor_do(child, step_return_this, (long)&lease);
        assert_int_equal(refused.rc, -ESTALE);
        ASSERT_CONTAINS(refused.errmsg, "fork");
        assert_int_equal(actor_do(child, step_discard_this, (long)&lease).rc, -ESTALE);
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
    struct actor child = child_with(pool);
    assert_int_not_equal(EXPECT_STEP(child, step_borrow, 0).index, own.index);
    EXPECT_STEP(child, step_fill, 'c');

    kill_process(child.pid);

    struct slotbag_lease orphan;
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &orphan));
    assert_int_equal(orphan.flags, SLOTBAG_OWNER_DIED);
    assert_int_equal(*(char *)orphan.data, 'c');
    ASSERT_OK(slotbag_return(pool, &own));
}

static int step_local(struct role *role, long timeout_ms)
{
    const struct slotbag_lease *local = NULL;
    int rc = slotbag_local(role->pool, (int)timeout_ms, &local);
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
    assert_int_equal(actor_do(child_with(pool), step_local, 0).rc, -EAGAIN);
}

static int step_lose_the_way(struct role *role, long unused)
{
    (void)role, (void)unused;
    setenv("SLOTBAG_DIR", format("%s/elsewhere", sandbox_root()), true);
    return chdir("/");
}

static void test_a_handle_remembers_where_its_pool_is(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct actor child = child_with(open_pool("p"));
    EXPECT_STEP(child, step_lose_the_way, 0);
    EXPECT_STEP(child, step_borrow, 0);
    EXPECT_HOLDS("p", child.pid, 1);
}

static void test_a_child_never_joins_a_namesake_of_a_destroyed_pool(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct actor child = child_with(open_pool("p"));
    succeeded(SLOTBAG("destroy", "p", "--force"));
    CREATE("p", "slots=1");
    assert_int_equal(actor_do(child, step_borrow, 0).rc, -ESHUTDOWN);
    assert_int_equal(pool_number("p", "members"), 0);
}

/* Each of these gives the PID of a child that lives on. */
static int step_fork(struct role *role, long unused)
{
    (void)role, (void)unused;
    pid_t child = fork();
    if (child == 0)
        thread_idles(NULL);
    return child;
}

static int step_fork_behind_libc(struct role *role, long unused)
{
    (void)role, (void)unused;
    pid_t child = _Fork();
    if (child == 0)
        thread_idles(NULL);
    return child;
}

static int step_vfork(struct role *role, long unused)
{
    (void)role, (void)unused;
    pid_t child = vfork();
    if (child == 0) {
        execvp(sleeper[0], sleeper);
        _exit(127);
    }
    return child;
}

static int step_spawn(struct role *role, long unused)
{
    (void)role, (void)unused;
    pid_t child = 0;
    int rc = posix_spawnp(&child, sleeper[0], NULL, NULL, sleeper, environ);
    return rc ? -rc : child;
}

static void assert_children_do_not_count(actor_step *beget)
{
    CREATE("p", "values=gpu");
    daemon_pid();
    struct actor parent = holder("p", 1);
    pid_t survivor = EXPECT_STEP(parent, beget, 0).rc;
    kill_process(EXPECT_STEP(parent, beget, 0).rc);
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

static int step_exec(struct role *role, long program)
{
    (void)role;
    execvp((const char *)program, sleeper);
    return -errno;
}

static void become_sleeper(struct actor actor)
{
    actor_begin(actor, step_exec, (long)sleeper[0]);
    const char *comm = format("/proc/%d/comm", actor.pid);
    EVENTUALLY(!strcmp(read_file(comm), "sleep\n"));
}

static void test_an_exec_loses_buffers(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    struct actor actor = holder("p", 1);
    struct actor next = waiter("p", 1);
    become_sleeper(actor);
    assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
    EXPECT_LOG("(pid %d) called exec, holding 1 slot", actor.pid);

    kill_process(actor.pid);
    EXPECT_HOLDS("p", next.pid, 1);
}

static void test_an_exec_keeps_counts_and_tokens_until_the_exit(void **state)
{
    (void)state;
    CREATE("count", "slots=1");
    CREATE("tokens", "values=gpu");
    static const char *const names[] = {"count", "tokens"};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        struct actor actor = holder(names[i], 1);
        become_sleeper(actor);
        EXPECT_HOLDS(names[i], actor.pid, 1);
        kill_process(daemon_pid());
        EXPECT_HOLDS(names[i], actor.pid, 1);
        kill_process(actor.pid);
        assert_whole(names[i], 1);
    }
}

static void test_a_failed_exec_loses_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    struct actor actor = holder("p", 1);
    assert_int_equal(actor_do(actor, step_exec, (long)"/no/such/program").rc, -ENOENT);
    EXPECT_HOLDS("p", actor.pid, 1);
    expect_whole_after(actor, "p", 1);
}

/* With its channel closed too, it reports by stopping. */
static int step_close_every_descriptor(struct role *role, long unused)
{
    closefrom(0);
    if (step_borrow(role, 0) < 0 || step_return(role, unused) < 0 || step_borrow(role, 0) < 0)
        _exit(1);
    return raise(SIGSTOP);
}

static void test_closing_every_descriptor_loses_nothing(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    struct actor actor = holder("p", 1);
    actor_begin(actor, step_close_every_descriptor, 0);
    siginfo_t change = {0};
    EVENTUALLY(waitid(P_PID, (id_t)actor.pid, &change, WSTOPPED | WEXITED | WNOHANG) == 0 &&
               change.si_pid);
    assert_int_equal(change.si_code, CLD_STOPPED);
    EXPECT_HOLDS("p", actor.pid, 2);
    kill_process(actor.pid);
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
