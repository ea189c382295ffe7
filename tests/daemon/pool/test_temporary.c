/* Temporary pools: when they go, what keeps them, and what the next run finds. */
#include <signal.h>
#include <sys/mman.h>

#include "tests/support/connections.h"
#include "tests/support/daemon.h"
#include "tests/support/host.h"
#include "tests/support/messages.h"
#include "tests/support/token_commands.h"

#define TEMPORARY "temporary=yes"

static bool is_there(void)
{
    return exists(bag_path("pools/p.pool"));
}

static void await_end(void)
{
    EVENTUALLY(!*names_in(bag_path("pools")));
}

/* A pool that should go does so before the daemon answers a request to join it. */
static void expect_kept(void)
{
    succeeded(SLOTBAG("status", "p"));
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    slotbag_close(pool);
}

static int step_create(struct child_state *state, long settings)
{
    (void)state;
    return slotbag_create("p", (const char *const *)settings);
}

static const char *const frames[] = {TEMPORARY, "slots=4", "size=4K", QUEUES, NULL};

static struct child creator(const char *const settings[])
{
    struct child child = child_start(NULL);
    EXPECT_STEP(child, step_create, settings);
    return child;
}

static struct child first_member(const char *const settings[])
{
    struct child child = creator(settings);
    EXPECT_STEP(child, step_open, "p");
    return child;
}

/* Starts a run in this process, and fails if that finds anything of an earlier one. */
static void expect_new_run(void)
{
    CREATE("p", TEMPORARY, "slots=2", "size=8K", QUEUES);
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    assert_int_equal(receive_number(pool, FIRST, 0), -EAGAIN);
    assert_int_equal(borrowed(pool).size, 8192);
    slotbag_close(pool);
}

static void test_the_log_says_which_messages_went_with_the_pool(void **state)
{
    (void)state;
    static const char *const settings[] = {TEMPORARY, "slots=4",     "size=4K",
                                           QUEUES,    "redeliver=0", NULL};
    struct child last = first_member(settings);
    for (int number = 0; number < 3; number++)
        EXPECT_STEP(last, step_send_number, number);
    EXPECT_STEP(last, step_receive, FIRST);

    kill_process(last.pid);

    EXPECT_LOG("pool p: threw away 2 messages and 1 dead letter of queue first");
    await_end();
    assert_null(strstr(daemon_log(), "queue second"));
}

enum ending {
    BY_CLOSE,
    BY_KILL,
    BY_EXIT,
    BY_EXEC,
    ENDINGS,
};

static void end(struct child child, enum ending ending)
{
    if (ending == BY_CLOSE)
        EXPECT_STEP(child, step_close, 0);
    else if (ending == BY_KILL)
        kill_process(child.pid);
    else
        child_begin(child, ending == BY_EXIT ? step_exit : step_exec_sleep, 0);
}

static void test_every_kind_goes_with_its_last_member_however_that_ends(void **state)
{
    (void)state;
    struct mock *mock = echo_server();
    const char *const kinds[][6] = {
        {TEMPORARY, "slots=2"},
        {TEMPORARY, "slots=2", "size=4K"},
        {TEMPORARY, "slots=2", "size=4K", "wipe=yes"},
        {TEMPORARY, "values=a,b"},
        {TEMPORARY, "slots=2", MAKE, DESTROY},
        {TEMPORARY, "slots=2", pool_server.setting, PATIENT},
    };
    for (size_t kind = 0; kind < SB_LENGTH(kinds); kind++) {
        for (enum ending ending = 0; ending < ENDINGS; ending++) {
            struct child first = first_member(kinds[kind]);
            struct child last = holder("p", 1);
            EXPECT_STEP(first, step_close, 0);
            expect_kept();
            if (ending == BY_EXEC) /* a token would stay held */
                EXPECT_STEP(last, step_return, 0);
            end(last, ending);
            await_end();
            assert_int_equal(tokens_in_existence(), 0);
            EVENTUALLY(mock->live == 0);
        }
    }
}

static void test_a_token_that_is_held_through_an_exec_keeps_the_pool(void **state)
{
    (void)state;
    struct child member = first_member((const char *const[]){TEMPORARY, "values=a", NULL});
    EXPECT_STEP(member, step_borrow, 0);
    end(member, BY_EXEC);
    AWAIT_TEXT(format("/proc/%d/comm", member.pid), "sleep");
    expect_kept();
    EXPECT_HOLDS("p", member.pid, 1);
    kill_process(member.pid);
    await_end();
}

static void test_it_goes_although_the_daemon_was_dead(void **state)
{
    (void)state;
    struct child member = first_member(frames);
    EXPECT_STEP(member, step_send_number, 1);
    restart_daemon();
    expect_kept();
    kill_process(daemon_pid());
    kill_process(member.pid);
    expect_new_run();
    await_end();

    member = first_member(frames);
    kill_process(daemon_pid());
    EXPECT_STEP(member, step_close, 0); /* which starts a daemon */
    await_end();
}

static void test_a_reboot_destroys_its_tokens_and_does_not_make_it_anew(void **state)
{
    (void)state;
    private_host();
    const char *const made[] = {TEMPORARY, "slots=1",
                                format("create=mktemp %s", sandbox_path("db.XXXXXX")),
                                "destroy=rm $SLOTBAG_VALUE", NULL};
    EXPECT_STEP(first_member(made), step_borrow, -1);
    succeeded(SLOTBAG("create", "unopened", "--slots=1", "--temporary"));
    assert_int_equal(count_paths(sandbox_path("db.*")), 1);
    kill_process(daemon_pid());
    reboot_host();
    daemon_pid();
    EVENTUALLY(!count_paths(sandbox_path("db.*")) && !count_paths("/tmp/slotbag-*/pools/*") &&
               !count_paths("/var/tmp/slotbag-*/pools/*"));
    EXPECT_REFUSED(SLOTBAG("status", "p"), "no pool");
}

/* Gives the PID of a child that has the pool mapped, and has not joined. It is slow to die. */
static int step_fork_idle(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    size_t size = (size_t)32 << 20;
    if (mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1,
             0) == MAP_FAILED)
        return -errno;
    pid_t pid = fork();
    if (pid == 0)
        _exit(pause());
    return pid;
}

static void test_a_run_that_starts_as_the_last_is_killed_finds_a_new_pool(void **state)
{
    (void)state;
    for (int round = 0; round < 12; round++) {
        struct child member = first_member(frames);
        EXPECT_STEP(member, step_send_number, round);
        pid_t forked = round % 3 ? child_do(member, step_fork_idle, 0).rc : member.pid;
        assert_true(forked > 0);
        if (round % 3 == 2)
            EXPECT_STEP(member, step_close, 0);
        kill(member.pid, SIGKILL);
        kill(forked, SIGKILL);
        expect_new_run();
    }
}

static void test_a_new_run_waits_for_the_last_ones_tokens_to_be_destroyed(void **state)
{
    (void)state;
    static const char *const made[] = {TEMPORARY, "slots=1", MAKE, DESTROY, NULL};
    struct child old = first_member(made);
    const char *token = format("%s", EXPECT_STEP(old, step_borrow, -1).value);
    create_flag("destroy.shut");
    kill_process(old.pid);
    struct child next = child_start(NULL);
    child_begin(next, step_create, (long)made);
    EVENTUALLY(runs_of("destroy") == 1);
    assert_false(child_is_done(next));
    remove_flag("destroy.shut");
    EXPECT_DONE(next);
    assert_false(exists(token));

    EXPECT_STEP(next, step_open, "p");
    token = format("%s", EXPECT_STEP(next, step_borrow, -1).value);
    EXPECT_STEP(next, step_return, 0);
    create_flag("destroy.fails");
    EXPECT_STEP(next, step_close, 0);
    EXPECT_LOG("so the pool is kept");
    assert_true(is_there());
    first_member(made);
    EXPECT_LOG("you must clean up yourself");
    assert_true(exists(token));
}

static void test_a_forked_child_keeps_it_before_it_has_joined(void **state)
{
    (void)state;
    ASSERT_OK(slotbag_create("p", frames));
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    ASSERT_OK(send_number(pool, FIRST, 7));
    struct child late = child_start(NULL);
    struct child idle = child_start(NULL);
    slotbag_close(pool);
    expect_kept();
    restart_daemon();
    expect_kept();

    EXPECT_STEP(late, step_use_handle, pool);
    assert_int_equal(child_do(late, step_receive, FIRST).rc, 7);
    kill_process(late.pid);
    expect_kept();
    kill_process(idle.pid);
    await_end();
}

static void test_its_creator_keeps_it_until_it_has_a_member(void **state)
{
    (void)state;
    struct child dying = creator(frames);
    restart_daemon();
    succeeded(SLOTBAG("status", "p"));
    kill_process(dying.pid);
    await_end();

    struct child slow = creator(frames);
    struct child quick = child_start("p");
    EXPECT_STEP(quick, step_send_number, 1);
    EXPECT_STEP(quick, step_close, 0);
    await_end();
    EXPECT_STEP(slow, step_open, "p");
    assert_int_equal(pool_number("p", "slots"), 4);
    assert_int_equal(pool_number("p", "queued"), 0);
    EXPECT_STEP(slow, step_close, 0);
    assert_int_equal(child_do(slow, step_open, (long)"p").rc, -ENOENT);
}

static void test_opening_does_not_undo_the_creators_destroy(void **state)
{
    (void)state;
    ASSERT_OK(slotbag_create("p", frames));
    ASSERT_OK(slotbag_create("p", frames));
    ASSERT_OK(slotbag_destroy("p", 0));
    EXPECT_ERROR(slotbag_open("p", NULL, &(struct slotbag *){NULL}), -ENOENT, "no pool");
}

static void test_one_from_the_shell_waits_for_its_first_member(void **state)
{
    (void)state;
    ASSERT_CONTAINS(succeeded(SLOTBAG("create", "p", "--values=a", "--temporary")).err,
                    "is temporary");
    restart_daemon();
    assert_string_equal(succeeded(SLOTBAG("run", "p", "--", "printenv", "SLOTBAG_VALUE")).out,
                        "a\n");
    await_end();
    EXPECT_REFUSED(SLOTBAG("run", "p", "--", "true"), "no pool");
}

static void test_jobs_share_one_and_what_they_leave_behind_keeps_it(void **state)
{
    (void)state;
    const char *gate = sandbox_path("gate");
    write_file(gate, "");
    succeeded(SLOTBAG("run", "p", "--temporary", "--values=a", "--", "sh", "-c",
                      format("while [ -e %s ]; do sleep 0.01; done >/dev/null 2>&1 &", gate)));
    assert_int_equal(SLOTBAG("run", "p", "--temporary", "--values=a", "-n", "--", "true").status,
                     75);
    unlink(gate);
    await_end();
    for (int i = 0; i < 5; i++) /* other values would be refused, if the pool were still there */
        succeeded(SLOTBAG("run", "p", "--temporary", format("--values=%d", i), "--", "true"));
}

static void test_another_user_keeps_the_systems_pool(void **state)
{
    (void)state;
    static const struct user user = {.uid = 61001, .gid = 61001};
    private_host();
    launch_daemon(NULL);
    succeeded(SLOTBAG("create", "p", "--system", "--slots=1", "--mode=666", "--temporary"));
    struct child member = child_as(&user);
    EXPECT_STEP(member, step_open, "p");
    pid_t forked = child_do(member, step_fork_idle, 0).rc;
    assert_true(forked > 0);
    kill_process(member.pid);
    succeeded(SLOTBAG_AS(&user, "run", "p", "--", "true"));
    kill_process(forked);
    EXPECT_REFUSED(SLOTBAG_AS(&user, "run", "p", "--", "true"), "no pool");
}

static void test_a_damaged_one_is_not_made_anew(void **state)
{
    (void)state;
    struct child member = first_member(frames);
    assert_int_equal(truncate(bag_path("pools/p.segment"), 0), 0);
    EXPECT_LOG("its shared memory was truncated");
    kill_process(member.pid);
    await_end();
}

static void test_the_configuration_file_cannot_have_one(void **state)
{
    (void)state;
    write_file(sandbox_path("conf"), "[p]\nslots = 1\ntemporary = yes\n");
    EXPECT_REFUSED(RUN(built("bin/slotbagd"), "--check", "--config", sandbox_path("conf")),
                   "temporary: a pool in this file");
}

static void test_many_in_turn_leave_nothing_behind(void **state)
{
    (void)state;
    const char *descriptors = format("/proc/%d/fd/*", daemon_pid());
    size_t before = count_paths(descriptors);
    size_t own_before = count_paths("/proc/self/fd/*");
    for (int i = 0; i < 100; i++) {
        const char *name = format("p%d", i);
        CREATE(name, TEMPORARY, "slots=2", i % 2 ? "size=4K" : "values=a,b");
        struct slotbag *pool = NULL;
        ASSERT_OK(slotbag_open(name, NULL, &pool));
        slotbag_close(pool);
    }
    await_end();
    EVENTUALLY(count_paths(descriptors) <= before);
    assert_int_equal(count_paths("/proc/self/fd/*"), own_before);
    assert_null(strstr(read_file(format("/proc/%d/maps", daemon_pid())), ".segment"));
    assert_null(strstr(read_file("/proc/self/maps"), ".segment"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_log_says_which_messages_went_with_the_pool),
        TOKEN_TEST(test_every_kind_goes_with_its_last_member_however_that_ends),
        TEST(test_a_token_that_is_held_through_an_exec_keeps_the_pool),
        TEST(test_it_goes_although_the_daemon_was_dead),
        TEST(test_a_reboot_destroys_its_tokens_and_does_not_make_it_anew),
        TEST(test_a_run_that_starts_as_the_last_is_killed_finds_a_new_pool),
        TOKEN_TEST(test_a_new_run_waits_for_the_last_ones_tokens_to_be_destroyed),
        TEST(test_a_forked_child_keeps_it_before_it_has_joined),
        TEST(test_its_creator_keeps_it_until_it_has_a_member),
        TEST(test_opening_does_not_undo_the_creators_destroy),
        TEST(test_one_from_the_shell_waits_for_its_first_member),
        TEST(test_jobs_share_one_and_what_they_leave_behind_keeps_it),
        TEST(test_another_user_keeps_the_systems_pool),
        TEST(test_a_damaged_one_is_not_made_anew),
        TEST(test_the_configuration_file_cannot_have_one),
        TEST(test_many_in_turn_leave_nothing_behind),
    };
    return RUN_ONCE(tests);
}
