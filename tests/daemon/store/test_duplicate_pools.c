/* While a token is held, no second pool of the same name lends it, whatever became of the first. */
#include <fcntl.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include "common/run_dir.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"

#define OWN_DIR "/tmp/slotbag-0"
#define GPUS "gpus", "--values", "0"

static const struct user alice = {61001, 61001, 0};
static const struct user mallory = {61002, 61002, 0};

static const char *stop_file(void)
{
    return sandbox_path("stop");
}

/* Returns once the job has GPU 0. */
static struct program start_job(void)
{
    const char *fifo = stop_file();
    unlink(fifo);
    assert_int_equal(mkfifo(fifo, 0666), 0);
    struct program job = START(built("bin/slotbag"), "run", GPUS, "--", "sh", "-c",
                               "echo has $SLOTBAG_VALUE; read line < $0", fifo);
    AWAIT_TEXT(job.out_path, "has 0");
    return job;
}

static void end_job(struct program job)
{
    write_file(stop_file(), "\n");
    succeeded(program_finish(job));
}

static struct result second_job(void)
{
    return SLOTBAG("run", GPUS, "-n", "--", "echo", "lent");
}

static void expect_second_job_must_wait(void)
{
    struct result second = second_job();
    assert_string_equal(second.out, "");
    assert_int_equal(second.status, 75);
}

static void expect_lent_after(struct program job)
{
    end_job(job);
    assert_string_equal(succeeded(second_job()).out, "lent\n");
}

/* Shell patterns, in which $0 is the daemon's directory. */
static const char *const removals[] = {"$0",
                                       "$0/*",
                                       "$0/daemon.lock $0/socket",
                                       "$0/pools",
                                       "$0/pools/*",
                                       "$0/pools/*.members",
                                       "$0/pools/*.pool"};

static void remove_files(const char *patterns, const char *directory)
{
    /* A daemon that puts a file back meanwhile keeps its directory from being removed. */
    EVENTUALLY(RUN("sh", "-c", format("rm -rf %s", patterns), directory).status == 0);
}

static void check_living_daemon_puts_back(const char *directory)
{
    for (size_t i = 0; i < SB_LENGTH(removals); i++) {
        struct program job = start_job();
        pid_t daemon = daemon_pid();
        remove_files(removals[i], directory);

        expect_second_job_must_wait();
        assert_int_equal(daemon_pid(), daemon);
        expect_lent_after(job);
        EVENTUALLY(count_paths(format("%s/pools/gpus.pool", directory)) &&
                   count_paths(format("%s/pools/gpus.members", directory)));
    }
}

static void test_a_living_daemon_puts_back_a_named_directory(void **state)
{
    (void)state;
    check_living_daemon_puts_back(getenv(SB_DIR_VARIABLE));
}

static void test_a_living_daemon_puts_back_the_users_directory(void **state)
{
    (void)state;
    private_host();
    check_living_daemon_puts_back(OWN_DIR);
}

static void test_queued_messages_are_put_back_too(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=8K", "queues=q");
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    struct slotbag_lease lease = borrowed(pool);
    strcpy(lease.data, "kept");
    ASSERT_OK(slotbag_send(pool, &lease, 0, 5));
    remove_files("$0", bag_path(""));
    EVENTUALLY(count_paths(bag_path("pools/p.pool")));
    slotbag_close(pool);
    EVENTUALLY(count_paths(bag_path("pools/p.segment")));

    restart_daemon();

    ASSERT_OK(slotbag_recv(open_pool("p"), 0, 0, &lease));
    assert_string_equal(lease.data, "kept");
}

static void test_members_are_put_back_while_they_have_the_pool_open(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=8K", "queues=q");
    struct child member = holder("p", 1);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed(pool);
    ASSERT_OK(slotbag_send(pool, &lease, 0, 1));
    remove_files("$0/pools/p.members", bag_path(""));
    EVENTUALLY(count_paths(bag_path("pools/p.members")));

    restart_daemon();

    EXPECT_HOLDS("p", member.pid, 1);
    ASSERT_OK(slotbag_recv(pool, 0, 0, &lease));
    kill_process(member.pid);
    assert_int_equal(borrowed(pool).flags, SLOTBAG_OWNER_DIED);
}

static void check_removal_with_no_daemon(const char *directory)
{
    static const size_t fatal[] = {0, 4, 5, 6};
    for (size_t i = 0; i < SB_LENGTH(fatal); i++) {
        struct program job = start_job();
        kill_process(daemon_pid());
        remove_files(removals[fatal[i]], directory);

        struct result second = second_job();
        assert_string_equal(second.out, "");
        if (second.status != 75)
            EXPECT_REFUSED(second, "is still in use");
        kill_process(daemon_pid()); /* its successor must not forget */
        assert_string_equal(second_job().out, "");
        expect_lent_after(job);
    }
}

static void test_a_holder_outlives_a_named_directory_and_its_daemon(void **state)
{
    (void)state;
    check_removal_with_no_daemon(getenv(SB_DIR_VARIABLE));
}

static void test_a_holder_outlives_the_users_directory_and_its_daemon(void **state)
{
    (void)state;
    private_host();
    check_removal_with_no_daemon(OWN_DIR);
}

static void test_a_made_token_is_not_destroyed_under_a_holder_that_was_forgotten(void **state)
{
    (void)state;
    const char *token = sandbox_path("token");
    CREATE("p", "slots=1", format("create=touch %s && echo %s", token, token),
           "destroy=rm $SLOTBAG_VALUE");
    struct child old = holder("p", 1);
    kill_process(daemon_pid());
    remove_files("$0/pools/p.members", bag_path(""));

    struct slotbag *pool = NULL;
    EXPECT_ERROR(slotbag_open("p", NULL, &pool), -EADDRINUSE, "is still in use");
    EXPECT_REFUSED(SLOTBAG("destroy", "p"), "is still in use");
    assert_int_equal(count_paths(token), 1);
    kill_process(old.pid);
    assert_whole("p", 1);
}

static void hide_tmp(void)
{
    assert_int_equal(unshare(CLONE_NEWNS), 0);
    mount_tmpfs("/tmp", "mode=1777");
}

static struct result job_with_private_tmp(const char *pool)
{
    return program_finish(program_start(
        hide_tmp, (const char *const[]){"/run/build/bin/slotbag", "run", pool, "--values", "0",
                                        "-n", "--", "echo", "lent", NULL}));
}

static void test_a_private_tmp_makes_no_second_pool(void **state)
{
    (void)state;
    private_host();
    struct program job = start_job();

    EXPECT_REFUSED(job_with_private_tmp("gpus"), "private /tmp");
    assert_string_equal(succeeded(job_with_private_tmp("others")).out, "lent\n");
    kill_process(daemon_pid());
    EXPECT_REFUSED(job_with_private_tmp("gpus"), "private /tmp");

    expect_lent_after(job);
    assert_string_equal(succeeded(job_with_private_tmp("gpus")).out, "lent\n");
}

/* As in a container, where the user's directory is then in /dev/shm. */
static void test_nor_does_one_where_the_shared_tmp_is_an_overlay(void **state)
{
    (void)state;
    private_host();
    mount_overlay_on_tmp();
    struct program job = start_job();

    EXPECT_REFUSED(job_with_private_tmp("gpus"), "private /tmp");
    end_job(job);
}

static void test_a_forced_destroy_keeps_the_name_until_the_holders_are_done(void **state)
{
    (void)state;
    CREATE("gpus", "values=0");
    child_start("gpus"); /* holds nothing, and so stands in nobody's way */
    struct child old = holder("gpus", 1);
    succeeded(SLOTBAG("destroy", "gpus", "--force"));

    EXPECT_REFUSED(second_job(), format("pid %d", old.pid));
    restart_daemon();
    EXPECT_REFUSED(SLOTBAG("create", GPUS), format("pid %d", old.pid));

    EXPECT_STEP(old, step_return, 0);
    assert_string_equal(succeeded(second_job()).out, "lent\n");
}

static void test_a_destroyed_pool_goes_with_its_last_holder(void **state)
{
    (void)state;
    struct program job = start_job();
    succeeded(SLOTBAG("destroy", "gpus", "--force"));
    EXPECT_REFUSED(second_job(), "destroyed");

    end_job(job);

    EVENTUALLY(!count_paths(bag_path("pools/gpus*")));
}

static void test_a_pool_of_ones_own_is_refused_once_the_system_has_the_name(void **state)
{
    (void)state;
    private_host();
    ASSERT_CONTAINS(succeeded(SLOTBAG("create", GPUS)).err, "--system");
    struct child earlier = child_start("gpus");
    launch_daemon(NULL);
    ASSERT_CONTAINS(succeeded(SLOTBAG("create", GPUS, "--system", "--mode", "666")).err,
                    "every user");
    struct child alices = child_as(&alice);
    EXPECT_STEP(alices, step_open, "gpus");
    EXPECT_STEP(alices, step_borrow, 0);

    EXPECT_REFUSED(second_job(), "slotbag destroy gpus");
    EXPECT_REFUSED(SLOTBAG("run", "gpus", "--", "true"), "slotbag destroy gpus");
    EVENTUALLY(json_is_true(json_object_get(pool_json("gpus"), "paused")));
    assert_int_equal(child_do(earlier, step_borrow, 0).rc, -EAGAIN);

    succeeded(SLOTBAG("destroy", "gpus", "--force"));
    assert_int_equal(SLOTBAG("run", "gpus", "-n", "--", "true").status, 75);
    EXPECT_STEP(alices, step_return, 0);
    succeeded(SLOTBAG("run", "gpus", "--", "true"));
}

static char guard_names[8][108];

static int step_bind_guard_names(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    for (size_t i = 0; *guard_names[i]; i++) {
        struct sockaddr_un address = {.sun_family = AF_UNIX};
        size_t length = strlen(guard_names[i]);
        memcpy(address.sun_path + 1, guard_names[i], length);
        if (bind(socket(AF_UNIX, SOCK_DGRAM, 0), (struct sockaddr *)&address,
                 (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)) < 0)
            return -errno;
    }
    return 0;
}

static void test_another_user_cannot_block_a_pool_with_its_guard(void **state)
{
    (void)state;
    private_host();
    struct program job = start_job();
    size_t count = 0;
    for (const char *at = read_file("/proc/net/unix"); (at = strstr(at, "@slotbag")); count++)
        assert_int_equal(sscanf(++at, "%107s", guard_names[count]), 1);
    assert_in_range(count, 1, SB_LENGTH(guard_names) - 1);
    end_job(job);
    succeeded(SLOTBAG("destroy", "gpus"));
    succeeded(SLOTBAG("shutdown"));
    EXPECT_STEP(child_as(&mallory), step_bind_guard_names, 0);

    job = start_job();

    EXPECT_REFUSED(job_with_private_tmp("gpus"), "is still in use");
    end_job(job);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_living_daemon_puts_back_a_named_directory),
        TEST(test_a_living_daemon_puts_back_the_users_directory),
        TEST(test_queued_messages_are_put_back_too),
        TEST(test_a_holder_outlives_a_named_directory_and_its_daemon),
        TEST(test_a_holder_outlives_the_users_directory_and_its_daemon),
        TEST(test_a_made_token_is_not_destroyed_under_a_holder_that_was_forgotten),
        TEST(test_a_private_tmp_makes_no_second_pool),
        TEST(test_nor_does_one_where_the_shared_tmp_is_an_overlay),
        TEST(test_members_are_put_back_while_they_have_the_pool_open),
        TEST(test_a_forced_destroy_keeps_the_name_until_the_holders_are_done),
        TEST(test_a_destroyed_pool_goes_with_its_last_holder),
        TEST(test_a_pool_of_ones_own_is_refused_once_the_system_has_the_name),
        TEST(test_another_user_cannot_block_a_pool_with_its_guard),
    };
    return RUN_ONCE(tests);
}
