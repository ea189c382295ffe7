/* Which daemon a user finds, and which directories are refused: real users on a private host. */
#include <sys/stat.h>

#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/users.h"

static void test_users_pools_are_theirs_alone(void **state)
{
    (void)state;
    private_host();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "hers"));

    assert_int_equal(try_pool(&bob, "p").rc, -ENOENT);
    EXPECT_REFUSED(SLOTBAG_IN(ALICES_DIR, &bob, "status"), "Permission denied");
    assert_cannot_open(&bob, ALICES_DIR "/pools/*");
    assert_cannot_open(&bob, ALICES_SEGMENTS);

    succeeded(SLOTBAG_AS(&bob, "create", "p", "--values", "his"));
    assert_gets(&alice, "p", "hers");
    assert_gets(&bob, "p", "his");
}

static void test_cron_job_and_login_shell_find_the_same_pool(void **state)
{
    (void)state;
    private_host();
    setenv("XDG_RUNTIME_DIR", "/run/user/" ALICE, true);
    setenv("TMPDIR", "/dev/shm", true);
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    holder_as(&alice, "p");
    unsetenv("XDG_RUNTIME_DIR");
    unsetenv("TMPDIR");

    succeeded(SLOTBAG_AS(&alice, "create", "p", "--values", "gpu0"));
    assert_int_equal(try_pool(&alice, "p").rc, -EAGAIN);
}

static void test_name_is_looked_up_with_the_users_daemon_then_the_systems(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    succeeded(SLOTBAG_AS(&alice, "create", "own", "--values", "hers"));
    succeeded(SLOTBAG_AS(&alice, "create", "both", "--values", "hers"));
    ADMINISTER("create", "both", "--values", "shared", "--mode", "666");
    ADMINISTER("create", "common", "--values", "shared", "--mode", "666");

    assert_gets(&alice, "own", "hers");
    assert_gets(&alice, "common", "shared");
    assert_gets(&bob, "both", "shared");
    assert_int_equal(try_pool(&alice, "both").rc, -EEXIST);
    assert_int_equal(try_pool(&alice, "neither").rc, -ENOENT);

    kill_process(alices_daemon());
    assert_gets(&alice, "own", "hers");
}

static void test_named_directory_is_the_only_one(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "common", "--slots", "1", "--mode", "666");

    succeeded(SLOTBAG_IN("/tmp/named", &alice, "create", "p", "--slots", "1", "--size", "4K"));

    EXPECT_REFUSED(SLOTBAG_IN("/tmp/named", &alice, "status", "common"), "no pool 'common'");
    assert_int_equal(count_paths(ALICES_DIR) + count_paths(ALICES_SEGMENTS), 0);
}

static void test_system_pool_cannot_be_hidden(void **state)
{
    (void)state;
    private_host();
    pid_t daemon = system_daemon();
    ADMINISTER("create", "gpus", "--values", "0,1", "--mode", "666");

    EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "gpus", "--values", "0-3"), "hide");
    kill_process(daemon);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "gpus", "--values", "0-3"), "hide");

    assert_int_equal(count_paths(ALICES_DIR "/pools/*"), 0);
}

static void make_directory(const char *path, const struct user *owner, mode_t mode)
{
    assert_int_equal(mkdir(path, 0), 0);
    assert_int_equal(chown(path, owner->uid, owner->gid), 0);
    assert_int_equal(chmod(path, mode), 0);
}

static void become_alice(void)
{
    become_user(&alice);
}

static void assert_alices_directory_is_refused(void)
{
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "create", "p", "--slots", "1"), ALICES_DIR);
    EXPECT_REFUSED(SLOTBAG_AS(&alice, "status"), ALICES_DIR);
    assert_int_equal(try_pool(&alice, "p").rc, -EACCES);
    const char *const by_hand[] = {getenv("SLOTBAGD"), NULL};
    EXPECT_REFUSED(program_finish(program_start(become_alice, by_hand)), ALICES_DIR);
    assert_int_equal(count_paths(ALICES_DIR "/*"), 0);
    assert_int_equal(remove(ALICES_DIR), 0);
}

static void test_user_directory_that_is_a_symlink_is_refused(void **state)
{
    (void)state;
    private_host();
    make_directory("/tmp/elsewhere", &alice, 0700);
    assert_int_equal(symlink("/tmp/elsewhere", ALICES_DIR), 0);
    assert_int_equal(lchown(ALICES_DIR, alice.uid, alice.gid), 0);

    assert_alices_directory_is_refused();
}

static void test_user_directory_that_is_not_private_is_refused(void **state)
{
    (void)state;
    private_host();
    static const struct {
        const struct user *owner;
        mode_t mode;
    } directories[] = {{&alice, 0770}, {&alice, 0701}, {&bob, 0777}, {&bob, 0700}};
    for (size_t i = 0; i < SB_LENGTH(directories); i++) {
        make_directory(ALICES_DIR, directories[i].owner, directories[i].mode);
        assert_alices_directory_is_refused();
    }
}

static void test_a_holder_keeps_its_slot_where_tmp_is_an_overlay(void **state)
{
    (void)state;
    private_host();
    mount_overlay_on_tmp();
    succeeded(SLOTBAG_AS(&alice, "create", "p", "--slots", "1", "--size", "4K"));
    struct child first = child_as(&alice);
    EXPECT_STEP(first, step_open, "p");
    EXPECT_STEP(first, step_borrow, 0);

    assert_int_equal(child_do(first, step_borrow, 600).rc, -ETIMEDOUT); /* three sweeps */
    EXPECT_STEP(first, step_return, 0);
}

static void test_a_directory_on_an_overlay_is_refused(void **state)
{
    (void)state;
    private_host();
    mount_overlay_on_tmp();
    struct result result =
        slotbag_in("/tmp/bag", &alice, (const char *const[]){"create", "p", "--slots", "1", NULL});
    ASSERT_CONTAINS(result.err, "overlayfs");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_users_pools_are_theirs_alone),
        TEST(test_cron_job_and_login_shell_find_the_same_pool),
        TEST(test_name_is_looked_up_with_the_users_daemon_then_the_systems),
        TEST(test_named_directory_is_the_only_one),
        TEST(test_system_pool_cannot_be_hidden),
        TEST(test_user_directory_that_is_a_symlink_is_refused),
        TEST(test_user_directory_that_is_not_private_is_refused),
        TEST(test_a_holder_keeps_its_slot_where_tmp_is_an_overlay),
        TEST(test_a_directory_on_an_overlay_is_refused),
    };
    return RUN_ONCE(tests);
}
