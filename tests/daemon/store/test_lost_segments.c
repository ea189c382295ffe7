/* A user's segments are removed, as logind does at logout, or are from another boot. */
#include <glob.h>
#include <sys/mount.h>

#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/users.h"

/* As logind does at a user's last logout. */
static void remove_alices_segments(void)
{
    glob_t found = {0};
    assert_int_equal(glob(ALICES_SEGMENTS, 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        assert_int_equal(unlink(found.gl_pathv[i]), 0);
    globfree(&found);
}

static struct child holder_of_an_unlinked_pool(void)
{
    private_host();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    struct child job = holder_as(&alice, "p");
    remove_alices_segments();
    return job;
}

static void test_unlinked_segments_go_on_working(void **state)
{
    (void)state;
    struct child job = holder_of_an_unlinked_pool();

    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    assert_int_equal(try_pool(&alice, "p").rc, -EAGAIN);

    kill_process(job.pid);
    EVENTUALLY(try_pool(&alice, "p").rc == 0);
    assert_gets(&alice, "p", "gpu0");
}

static void test_pool_lost_with_its_daemon_stays_shut_until_its_members_are_gone(void **state)
{
    (void)state;
    struct child job = holder_of_an_unlinked_pool();

    /* Twice: the second daemon has only what the first left it, and no segment to go by. */
    for (int deaths = 0; deaths < 2; deaths++) {
        kill_process(alices_daemon());
        EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"), "shut");
        struct step_result refused = try_pool(&alice, "p");
        assert_true(refused.rc < 0);
        ASSERT_CONTAINS(refused.errmsg, "shut");
    }
    ASSERT_CONTAINS(read_file(ALICES_DIR "/" SB_LOG_FILE), "shared memory was removed");

    kill_process(job.pid);
    EVENTUALLY(try_pool(&alice, "p").rc == 0);
    assert_gets(&alice, "p", "gpu0");
}

/* It has the old segment mapped and has yet to join, so the daemon does not wait for it. */
static int step_carry_on_in_a_child(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    if (fork_child() > 0)
        _exit(0);
    return 0;
}

static void test_forked_child_cannot_borrow_from_a_lost_segment(void **state)
{
    (void)state;
    struct child job = holder_of_an_unlinked_pool();
    EXPECT_STEP(job, step_return, 0);
    kill_process(alices_daemon());
    child_do(job, step_carry_on_in_a_child, 0);
    await_exit(job.pid);

    holder_as(&alice, "p");

    assert_true(child_do(job, step_borrow, 0).rc < 0);
}

/* Where /tmp is on a disk, a record outlives the processes that it names. */
static void test_record_from_another_boot_gives_a_fresh_pool(void **state)
{
    (void)state;
    private_host();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    size_t files = count_paths(ALICES_SEGMENTS);
    struct child job = holder_as(&alice, "p");
    kill_process(alices_daemon());
    kill_process(job.pid);

    write_file("/run/boot_id", "00000000-1111-2222-3333-444444444444\n");
    assert_int_equal(mount("/run/boot_id", "/proc/sys/kernel/random/boot_id", NULL, MS_BIND, NULL),
                     0);

    struct step_result report = try_pool(&alice, "p");
    EXPECT_SUCCESS(report);
    assert_string_equal(report.value, "gpu0");
    assert_int_equal(report.flags, SLOTBAG_FRESH);
    assert_int_equal(count_paths(ALICES_SEGMENTS), files);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_unlinked_segments_go_on_working),
        TEST(test_pool_lost_with_its_daemon_stays_shut_until_its_members_are_gone),
        TEST(test_forked_child_cannot_borrow_from_a_lost_segment),
        TEST(test_record_from_another_boot_gives_a_fresh_pool),
    };
    return RUN_ONCE(tests);
}
