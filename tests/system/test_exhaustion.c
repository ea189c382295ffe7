/* Running out of descriptors, memory or space is explained, and loses nothing. */
#include <fcntl.h>
#include <sys/statvfs.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/large_pools.h"
#include "tests/support/rlimits.h"

static void test_client_out_of_descriptors_is_told_and_leaves_no_member(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=4K");
    /* Each step of a join is in turn the one that runs out. */
    for (long spare = 0;; spare++) {
        struct child client = child_start(NULL);
        EXPECT_STEP(client, step_spare_descriptors, spare);
        struct step_result report = child_do(client, step_open, (long)"p");
        if (report.rc == 0 && spare > 0)
            break;
        assert_int_equal(report.rc, -EMFILE);
        ASSERT_CONTAINS(report.errmsg, "Too many open files");
        EVENTUALLY(pool_number("p", "members") == 0);
    }
    assert_whole("p", 2);
}

static void test_member_needs_no_descriptors_to_borrow_wait_or_leave(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=4K");
    struct child client = child_start("p");
    EXPECT_STEP(client, step_spare_descriptors, 0);

    EXPECT_STEP(client, step_borrow, 0);
    assert_int_equal(child_do(client, step_borrow, 150).rc, -ETIMEDOUT);
    succeeded(SLOTBAG("set", "p", "--slots", "2"));
    EXPECT_STEP(client, step_borrow, 0);
    EXPECT_STEP(client, step_return, 0);
    child_do(client, step_close, 0);

    EVENTUALLY(pool_number("p", "members") == 0);
    assert_whole("p", 2);
}

static void test_daemon_out_of_descriptors_refuses_members_and_still_reclaims(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(allow_few_descriptors);
    daemon_pid();
    CREATE("p", format("slots=%d", FEW_DESCRIPTORS));
    struct child victim = holder("p", 1);
    struct child late;
    struct step_result report;
    long long held = 1;
    for (; (report = child_do(late = child_start(NULL), step_open, (long)"p")).rc == 0; held++)
        EXPECT_STEP(late, step_borrow, 0);

    assert_int_equal(report.rc, -EMFILE);
    ASSERT_CONTAINS(report.errmsg, "daemon is out of descriptors");
    assert_int_equal(pool_number("p", "members"), held);

    kill_process(victim.pid);
    EVENTUALLY(pool_number("p", "members") == held - 1);
    EXPECT_STEP(late, step_open, "p");
    assert_int_equal(child_do(late, step_borrow_all, 0).rc, FEW_DESCRIPTORS - (held - 1));
    assert_int_equal(daemon_pid(), daemon);
}

static void test_daemon_out_of_descriptors_refuses_pools_and_leaves_no_files(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(allow_few_descriptors);
    daemon_pid();
    int made = 0;
    int rc = 0;
    while ((rc = try_create(format("p%d", made), "slots=1", "size=64")) == 0)
        made++;

    assert_int_equal(rc, -EMFILE);
    ASSERT_CONTAINS(slotbag_errmsg(), "daemon is out of descriptors");
    assert_int_equal(files_of(format("p%d", made)), 0);

    succeeded(SLOTBAG("destroy", "p0"));
    assert_whole("p1", 1);
    assert_int_equal(daemon_pid(), daemon);
}

static void test_daemon_that_cannot_watch_all_the_members_takes_nothing_from_them(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(NULL);
    CREATE("p", format("slots=%d", FEW_DESCRIPTORS));
    for (int i = 0; i < FEW_DESCRIPTORS; i++)
        holder("p", 1);
    kill_process(daemon);

    const char *const by_hand[] = {built("bin/slotbagd"), NULL};
    struct result result = program_finish(program_start(allow_few_descriptors, by_hand));

    assert_int_equal(result.status, 1);
    ASSERT_CONTAINS(result.err, "out of descriptors");
    assert_int_equal(pool_number("p", "held"), FEW_DESCRIPTORS);
    assert_int_equal(pool_number("p", "members"), FEW_DESCRIPTORS);
}

/* From what it has now, so that it works beside a sanitizer's shadow too. */
static void allow_little_more_memory(pid_t pid)
{
    size_t pages = strtoul(read_file(format("/proc/%d/statm", pid)), NULL, 10);
    set_soft_limit(pid, RLIMIT_AS, pages * (size_t)getpagesize() + 16 * MIB);
}

static void test_client_out_of_memory_is_told_and_leaves_no_member(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=16M");
    struct child client = child_start(NULL);
    allow_little_more_memory(client.pid);

    struct step_result refused = child_do(client, step_open, (long)"p");

    assert_int_equal(refused.rc, -ENOMEM);
    ASSERT_CONTAINS(refused.errmsg, "memory");
    EVENTUALLY(pool_number("p", "members") == 0);
    assert_whole("p", 2);
}

static void test_slot_that_a_member_cannot_map_is_not_lost(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=16M");
    struct child client = holder("p", 1);
    allow_little_more_memory(client.pid);
    succeeded(SLOTBAG("set", "p", "--slots", "2"));

    assert_int_equal(child_do(client, step_borrow, 0).rc, -ENOMEM);

    assert_int_equal(pool_number("p", "held"), 1);
    set_soft_limit(client.pid, RLIMIT_AS, RLIM_INFINITY);
    EXPECT_STEP(client, step_borrow, 0);
}

/* Neither a new pool nor the growth of "p", which has two slots, leaves a trace when it fails. */
static void assert_no_room_for(const char *slots, const char *size, int rc, const char *why)
{
    assert_int_equal(try_create("big", format("slots=%s", slots), size), rc);
    ASSERT_CONTAINS(slotbag_errmsg(), why);
    assert_int_equal(files_of("big"), 0);

    struct result grown = SLOTBAG("set", "p", "--slots", slots);
    assert_int_not_equal(grown.status, 0);
    ASSERT_CONTAINS(grown.err, why);
    assert_whole("p", 2);
}

static void test_daemon_out_of_memory_refuses_and_carries_on(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(NULL);
    daemon_pid();
    CREATE("p", "slots=2");
    size_t before = bytes_used_by("p");
    allow_little_more_memory(daemon);

    assert_no_room_for("1000000", NULL, -ENOMEM, "memory");

    set_soft_limit(daemon, RLIMIT_AS, RLIM_INFINITY);
    assert_int_equal(daemon_pid(), daemon);
    assert_in_range(bytes_used_by("p"), before, before + MIB);
}

static const char *use_small_tmpfs(void)
{
    private_mounts();
    const char *directory = sandbox_path("small");
    mount_tmpfs(directory, "size=8M,mode=711");
    setenv("SLOTBAG_DIR", directory, true);
    return directory;
}

static size_t free_bytes_in(const char *directory)
{
    struct statvfs system;
    assert_int_equal(statvfs(directory, &system), 0);
    return system.f_bavail * system.f_frsize;
}

static void test_pool_that_does_not_fit_is_refused_and_takes_no_room(void **state)
{
    (void)state;
    const char *directory = use_small_tmpfs();
    pid_t daemon = launch_daemon(cap_daemon);
    CREATE("p", "slots=2", "size=64");
    assert_whole("p", 2);
    size_t before = free_bytes_in(directory);

    assert_int_equal(try_create("vast", "slots=1024", "size=8G"), -ENOSPC);
    assert_no_room_for("1000000", "size=64", -ENOSPC, "does not fit");
    /* Here the words fit, and only then do the buffers not. */
    assert_no_room_for("100000", "size=64", -ENOSPC, "does not fit");

    assert_in_range(free_bytes_in(directory), before - MIB / 8, before);
    assert_int_equal(daemon_pid(), daemon);
}

static void fill_up(const char *directory)
{
    SB_AUTO_CLOSE int fd =
        open(format("%s/filler", directory), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(fallocate(fd, 0, 0, (off_t)free_bytes_in(directory)), 0);
    assert_int_equal(free_bytes_in(directory), 0);
}

static void test_full_tmpfs_stops_no_borrow_write_reclaim_or_restart(void **state)
{
    (void)state;
    const char *directory = use_small_tmpfs();
    pid_t daemon = launch_daemon(NULL);
    CREATE("p", "slots=4", "size=1M");
    struct child victim = child_start("p");
    struct child next = child_start("p");
    fill_up(directory);

    EXPECT_STEP(victim, step_borrow_many, 4);
    EXPECT_STEP(victim, step_fill, 7);
    assert_int_equal(try_create("more", "slots=1", NULL), -ENOSPC);
    assert_int_equal(daemon_pid(), daemon);

    kill_process(daemon);
    daemon = launch_daemon(NULL);
    child_begin(next, step_borrow_many, 4);
    kill_process(victim.pid);
    EXPECT_DONE(next);
    assert_int_equal(daemon_pid(), daemon);
}

/* The room for members and waiters is taken as it is needed, so it may not be there. */
static void test_full_tmpfs_refuses_more_members_and_waiters_in_words(void **state)
{
    (void)state;
    const char *directory = use_small_tmpfs();
    pid_t daemon = launch_daemon(NULL);
    CREATE("p", "slots=1");
    CREATE("unused", "slots=1");
    struct child first = holder("p", 1);
    struct child late = child_start("p");
    uint32_t cells_per_page = (uint32_t)getpagesize() / sizeof(struct sb_cell);
    struct child crowd = crowd_of_waiters("p", cells_per_page);
    fill_up(directory);

    struct step_result refused = child_do(late, step_borrow, -1);
    assert_int_equal(refused.rc, -ENOSPC);
    ASSERT_CONTAINS(refused.errmsg, "no room");
    struct child newcomer = child_start(NULL);
    refused = child_do(newcomer, step_open, (long)"unused");
    assert_int_equal(refused.rc, -ENOSPC);
    ASSERT_CONTAINS(refused.errmsg, "No space");

    EXPECT_STEP(first, step_return, 0);
    assert_int_equal(child_do(crowd, step_join_waiters, 0).rc, cells_per_page);
    assert_int_equal(unlink(format("%s/filler", directory)), 0);
    assert_whole("unused", 1);
    assert_int_equal(daemon_pid(), daemon);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_client_out_of_descriptors_is_told_and_leaves_no_member),
        TEST(test_member_needs_no_descriptors_to_borrow_wait_or_leave),
        TEST(test_daemon_out_of_descriptors_refuses_members_and_still_reclaims),
        TEST(test_daemon_out_of_descriptors_refuses_pools_and_leaves_no_files),
        TEST(test_daemon_that_cannot_watch_all_the_members_takes_nothing_from_them),
        TEST(test_client_out_of_memory_is_told_and_leaves_no_member),
        TEST(test_slot_that_a_member_cannot_map_is_not_lost),
        TEST(test_daemon_out_of_memory_refuses_and_carries_on),
        TEST(test_pool_that_does_not_fit_is_refused_and_takes_no_room),
        TEST(test_full_tmpfs_stops_no_borrow_write_reclaim_or_restart),
        TEST(test_full_tmpfs_refuses_more_members_and_waiters_in_words),
    };
    return RUN_ONCE(tests);
}
