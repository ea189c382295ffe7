/* The history of jobs on disk: reboots, damage, a full disk, its bound, and who may read it. */

#include <fcntl.h>
#include <sys/mount.h>
#include <sys/stat.h>

#include "tests/support/history.h"
#include "tests/support/users.h"

#define HISTORY_AS(user, ...) history_in(SLOTBAG_AS(user, "history", "--json", __VA_ARGS__))
#define MIB (1 << 20)

static void run_job(const char *label)
{
    succeeded(SLOTBAG("run", "p", "--label", label, "--", "true"));
}

static const char *labels_in(const json_t *history)
{
    const char *labels = "";
    for (size_t i = 0; i < count_jobs(history); i++)
        labels = format("%s%s ", labels, text_field(job_in(history, i), "label"));
    return labels;
}

static void test_a_torn_or_damaged_record_spoils_no_other(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    const char *file = bag_path(format("history/p.%u.0", getuid()));
    run_job("first");
    await_job(0, "exited");
    run_job("torn");
    await_job(1, "exited");
    succeeded(RUN("truncate", "--size=-21", file));
    run_job("damaged");
    assert_string_equal(text_field(job_in(HISTORY("p"), count_jobs(HISTORY("p")) - 1), "state"),
                        "exited");
    succeeded(RUN("sed", "-i", "s/damaged/damagex/g", file));
    run_job("last");
    const json_t *history = HISTORY("p");
    assert_string_equal(text_field(job_in(history, 0), "state"), "exited");
    assert_string_equal(text_field(job_in(history, count_jobs(history) - 1), "state"), "exited");
    /* Its start is still there, unless it ended before that was written. */
    assert_string_equal(labels_in(history),
                        count_jobs(history) == 3 ? "first torn last " : "first last ");
}

static void test_jobs_run_on_a_full_disk_and_are_written_when_it_has_room(void **state)
{
    (void)state;
    private_mounts();
    CREATE("p", "slots=1");
    assert_int_equal(mkdir(bag_path("history"), 0700), 0);
    mount_tmpfs(bag_path("history"), "size=8M");
    RUN("dd", "if=/dev/zero", format("of=%s", bag_path("history/filler")), "bs=1M");
    run_job("one");
    run_job("two");
    struct result result = SLOTBAG("history", "--json");
    ASSERT_CONTAINS(result.err, "No space left on device");
    assert_string_equal(labels_in(history_in(result)), "one two ");
    ASSERT_CONTAINS(SLOTBAG("doctor").out, "cannot write the history");
    unlink(bag_path("history/filler"));
    EXPECT_LOG("can write the history again");
    restart_daemon();
    assert_string_equal(labels_in(HISTORY("p")), "one two ");
}

static void add_old_file(const char *pool_and_user, int age, off_t size)
{
    SB_AUTO_CLOSE int file = open(bag_path(format("history/%s.%x", pool_and_user, 1000 - age)),
                                  O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    struct timespec then = {.tv_sec = time(NULL) - 60 * (time_t)age};
    assert_int_equal(ftruncate(file, size), 0);
    assert_int_equal(futimens(file, (struct timespec[]){then, then}), 0);
}

static void test_the_largest_pool_of_the_largest_user_gives_way(void **state)
{
    (void)state;
    private_mounts();
    CREATE("p", "slots=1");
    assert_int_equal(mkdir(bag_path("history"), 0700), 0);
    mount_tmpfs(bag_path("history"), "size=2G");
    add_old_file("busy.61002", 500, MIB);
    add_old_file("quiet.61001", 500, MIB);
    for (int age = 1; age <= 100; age++)
        add_old_file("busy.61001", age, MIB);
    run_job("new");
    EVENTUALLY(count_paths(bag_path("history/*.6100?.*")) <= 62);
    assert_int_equal(count_paths(bag_path("history/busy.61002.*")), 1);
    assert_int_equal(count_paths(bag_path("history/quiet.61001.*")), 1);
    assert_int_equal(count_paths(bag_path("history/busy.61001.3e7")), 1);
    assert_string_equal(labels_in(HISTORY("p")), "new ");
}

/* As when each build has a lock of its own name. */
static void test_many_small_pools_give_way_oldest_first(void **state)
{
    (void)state;
    private_mounts();
    CREATE("p", "slots=1");
    assert_int_equal(mkdir(bag_path("history"), 0700), 0);
    mount_tmpfs(bag_path("history"), "size=64M");
    add_old_file("gpus.61001", 1, 40000);
    for (int age = 2; age <= 300; age++)
        add_old_file(format("lock%d.61001", age), age, 1000);
    run_job("new");
    EVENTUALLY(count_paths(bag_path("history/lock*")) <= 250);
    assert_int_equal(count_paths(bag_path("history/gpus.*")), 1);
    assert_int_equal(count_paths(bag_path("history/lock2.*")), 1);
}

static void test_a_flood_of_jobs_stays_within_a_small_file_system(void **state)
{
    (void)state;
    private_mounts();
    CREATE("p", "slots=1");
    CREATE("busy", "slots=1");
    assert_int_equal(mkdir(bag_path("history"), 0700), 0);
    mount_tmpfs(bag_path("history"), "size=4M");
    run_job("early");
    const char *word = format("%030000d", 0);
    for (int i = 0; i < 24; i++)
        succeeded(SLOTBAG("run", "busy", "--label", format("%d", i), "--", "true", word));
    EVENTUALLY(count_jobs(HISTORY("busy")) <= 12);
    ASSERT_CONTAINS(labels_in(HISTORY("busy")), "22 23 ");
    assert_string_equal(labels_in(HISTORY("p")), "early ");
}

static void test_it_survives_a_reboot_which_ends_the_jobs_that_ran(void **state)
{
    (void)state;
    private_host();
    succeeded(SLOTBAG_AS(&alice, "run", "p", "--values", "0,1", "--label", "done", "--", "true"));
    slotbag_start_as(&alice, (const char *const[]){"run", "p", "--pick", "1", "--label", "cut",
                                                   "--", "sleep", "1000", NULL});
    EVENTUALLY(count_jobs(HISTORY_AS(&alice, "--value", "1", "--since", "now")) == 1);
    HISTORY_AS(&alice, "p"); /* by when its start has been written */
    kill_process(alices_daemon());
    reboot_host();
    const json_t *history = HISTORY_AS(&alice, "p");
    assert_string_equal(labels_in(history), "done cut ");
    assert_string_equal(text_field(job_in(history, 1), "state"), "rebooted");
    assert_string_equal(words_in(job_in(history, 1), "values"), "1");
    assert_int_equal(count_jobs(HISTORY_AS(&alice, "--since", "now")), 0);
}

static void test_a_job_whose_end_is_lost_counts_until_it_was_last_seen(void **state)
{
    (void)state;
    private_host();
    slotbag_start_as(
        &alice, (const char *const[]){"run", "p", "--slots", "1", "--", "sleep", "1000", NULL});
    EVENTUALLY(count_paths("/var/tmp/slotbag-*/history/.alive.*") == 1);
    HISTORY_AS(&alice, "p"); /* by when the mark has its time */
    kill_process(alices_daemon());
    end_descendants();
    double ended_by = (double)sb_wall_ns() / SB_SECOND;
    succeeded(RUN("sh", "-c", "rm -rf /tmp/slotbag-[0-9]* /dev/shm/slotbag-[0-9]*"));
    const json_t *job = job_in(HISTORY_AS(&alice, "p"), 0);
    assert_string_equal(text_field(job, "state"), "unknown");
    assert_true(time_in(job, "ended") - time_in(job, "asked") > 0.9);
    assert_true(time_in(job, "ended") <= ended_by);
}

static void test_nobody_sees_the_jobs_of_a_pool_that_they_may_not_see(void **state)
{
    (void)state;
    private_host();
    system_daemon();
    ADMINISTER("create", "p", "--slots", "1", "--user", ALICE, "--mode", "600");
    succeeded(SLOTBAG_AS(&alice, "run", "p", "--label", "private", "--", "true"));
    assert_int_equal(count_jobs(HISTORY_AS(&bob, "--since", "1h")), 0);
    EXPECT_REFUSED(SLOTBAG_AS(&bob, "history", "p"), "there is no pool 'p' that you may see");

    ADMINISTER("destroy", "p");
    ADMINISTER("create", "p", "--slots", "1", "--mode", "666");
    succeeded(SLOTBAG_AS(&alice, "run", "p", "--label", "public", "--", "true"));
    succeeded(SLOTBAG_AS(&bob, "run", "p", "--label", "bobs", "--", "true"));
    assert_string_equal(labels_in(HISTORY_AS(&alice, "p")), "private public bobs ");
    const json_t *history = HISTORY_AS(&bob, "p");
    assert_string_equal(labels_in(history), "public bobs ");
    assert_int_equal(number_field(job_in(history, 0), "uid"), alice.uid);
    assert_int_equal(json_array_size(json_object_get(history, "users")), 2);

    ADMINISTER("set", "p", "--user", ALICE, "--mode", "600");
    assert_int_equal(count_jobs(HISTORY_AS(&bob, "--since", "1h")), 0);
    ADMINISTER("destroy", "p");
    assert_string_equal(labels_in(HISTORY_AS(&bob, "p")), "bobs ");
    assert_int_equal(count_jobs(history_in(ADMINISTER("history", "--json"))), 3);
}

/* Opening a FIFO blocks until it has a writer, as a directory server that hangs would. */
static void test_a_look_up_of_a_name_that_hangs_stalls_nothing(void **state)
{
    (void)state;
    private_mounts();
    const char *fifo = sandbox_path("passwd");
    assert_int_equal(mkfifo(fifo, 0644), 0);
    assert_int_equal(mount(fifo, "/etc/passwd", NULL, MS_BIND, NULL), 0);
    CREATE("p", "slots=1");
    run_job("one");
    assert_reclaims("p");
    assert_string_equal(text_field(await_job(0, "exited"), "user"), "0");

    assert_int_equal(umount2("/etc/passwd", MNT_DETACH), 0);
    restart_daemon();
    assert_string_equal(text_field(await_job(0, "exited"), "user"), "root");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_torn_or_damaged_record_spoils_no_other),
        TEST(test_jobs_run_on_a_full_disk_and_are_written_when_it_has_room),
        TEST(test_the_largest_pool_of_the_largest_user_gives_way),
        TEST(test_many_small_pools_give_way_oldest_first),
        TEST(test_a_flood_of_jobs_stays_within_a_small_file_system),
        TEST(test_it_survives_a_reboot_which_ends_the_jobs_that_ran),
        TEST(test_a_job_whose_end_is_lost_counts_until_it_was_last_seen),
        TEST(test_nobody_sees_the_jobs_of_a_pool_that_they_may_not_see),
        TEST(test_a_look_up_of_a_name_that_hangs_stalls_nothing),
    };
    return RUN_ONCE(tests);
}
