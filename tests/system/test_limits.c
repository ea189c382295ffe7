/* The stated limits work, one more is refused in words, and running out of anything loses nothing.
 */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/rlimits.h"
#include "tests/support/threads.h"

/* As they are promised, whatever the headers say. */
#define MOST_SLOTS 1048576
#define MOST_MEMBERS 4096
#define MOST_WAITERS 4096
#define MOST_POOLS 1024

#define MIB ((size_t)1 << 20)
#define CPU_SECONDS 60

#ifdef __has_feature
#define HAS_FEATURE(name) __has_feature(name)
#else
#define HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) ||                               \
    HAS_FEATURE(address_sanitizer) || HAS_FEATURE(thread_sanitizer)
#define SHADOWED true /* by terabytes of a sanitizer's memory */
#else
#define SHADOWED false
#endif

/* Each handle is a member. Thousands of processes with a shadow each would take minutes. */
#define HANDLES_EACH (SHADOWED ? 16 : 1)

static void cap_daemon(void)
{
    set_soft_limit(0, RLIMIT_CPU, CPU_SECONDS);
    if (!SHADOWED)
        set_soft_limit(0, RLIMIT_DATA, 128 * MIB);
}

static void require_descriptors(rlim_t count)
{
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    if (limit.rlim_max < count)
        lacking(format("a hard limit of %ju descriptors", (uintmax_t)count));
}

static int try_create(const char *name, const char *setting, const char *another)
{
    return slotbag_create(name, (const char *const[]){setting, another, NULL});
}

static size_t files_of(const char *pool)
{
    return count_paths(bag_path(format("pools/%s.*", pool)));
}

static int step_borrow_all(struct child_state *state, long unused)
{
    (void)unused;
    int count = 0;
    for (struct slotbag_lease lease; slotbag_borrow(state->pool, 0, &lease) == 0;)
        count++;
    return count;
}

static void test_a_million_slots_are_lent_and_reclaimed(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(cap_daemon);
    CREATE("p", format("slots=%d", MOST_SLOTS));
    struct child victim = child_start("p");
    assert_int_equal(child_do(victim, step_borrow_all, 0).rc, MOST_SLOTS);

    kill_process(victim.pid);

    assert_whole("p", MOST_SLOTS);
    assert_int_equal(pool_number("p", "reclaimed"), MOST_SLOTS);
    assert_int_equal(daemon_pid(), daemon);
}

static void test_one_slot_too_many_is_refused(void **state)
{
    (void)state;
    launch_daemon(cap_daemon);
    CREATE("p", "slots=2");
    const char *limit = format("%d", MOST_SLOTS);
    const char *settings[] = {format("slots=%d", MOST_SLOTS + 1), "slots=4294967297",
                              "slots=99999999999999999999999", format("values=0-%d", MOST_SLOTS),
                              "values=0-999999999999999999"};
    for (size_t i = 0; i < SB_LENGTH(settings); i++) {
        assert_int_equal(try_create("more", settings[i], NULL), -EINVAL);
        ASSERT_CONTAINS(slotbag_errmsg(), limit);
    }
    struct result grown = SLOTBAG("set", "p", "--slots", format("%d", MOST_SLOTS + 1));
    assert_int_not_equal(grown.status, 0);
    ASSERT_CONTAINS(grown.err, limit);

    assert_int_equal(files_of("more"), 0);
    assert_whole("p", 2);
}

static int step_hold_through_new_handles(struct child_state *unused, long count)
{
    (void)unused;
    int rc = 0;
    for (long i = 0; rc == 0 && i < count; i++) {
        struct child_state state = {0};
        rc = step_open(&state, (long)"p");
        rc = rc < 0 ? rc : step_borrow(&state, DEADLINE_MS);
    }
    return rc;
}

/* Adds this many members of "p" that hold a slot each, in a process group with the child. */
static int step_fork_holders(struct child_state *state, long count)
{
    assert_int_equal(setpgid(0, 0), 0);
    int ends[2];
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    int rc = 0;
    for (; rc == 0 && count > 0; count -= HANDLES_EACH) {
        if (fork_child() == 0) {
            rc = step_hold_through_new_handles(state, count < HANDLES_EACH ? count : HANDLES_EACH);
            if (write(ends[1], &rc, sizeof(rc)) > 0)
                pause();
            _exit(1);
        }
        assert_int_equal(read(ends[0], &rc, sizeof(rc)), sizeof(rc));
    }
    return rc;
}

static void test_full_roll_of_members_works_and_one_more_is_refused(void **state)
{
    (void)state;
    enum {
        FAMILY = 256
    }; /* so that no step is long, however busy the machine */
    require_descriptors(MOST_MEMBERS + 1024);
    pid_t daemon = launch_daemon(cap_daemon);
    CREATE("p", format("slots=%d", MOST_MEMBERS));
    struct child parents[MOST_MEMBERS / FAMILY];
    for (size_t i = 0; i < SB_LENGTH(parents); i++) {
        parents[i] = holder("p", 1);
        EXPECT_STEP(parents[i], step_fork_holders, FAMILY - 1);
    }
    assert_int_equal(pool_number("p", "held"), MOST_MEMBERS);

    struct child late = child_start(NULL);
    struct step_result refused = child_do(late, step_open, (long)"p");
    assert_true(refused.rc < 0);
    ASSERT_CONTAINS(refused.errmsg, format("%d members", MOST_MEMBERS));

    child_do(parents[0], step_close, 0);
    EXPECT_STEP(late, step_open, "p");

    for (size_t i = 0; i < SB_LENGTH(parents); i++)
        assert_int_equal(killpg(parents[i].pid, SIGKILL), 0);
    EVENTUALLY(pool_number("p", "members") == 1);
    assert_whole("p", MOST_MEMBERS);
    assert_int_equal(daemon_pid(), daemon);
}

/* With so many to judge, the process often finishes exiting while the daemon is at it. */
static void test_death_ends_all_of_its_many_memberships(void **state)
{
    (void)state;
    enum {
        HANDLES = 128,
        ROUNDS = 100
    };
    launch_daemon(cap_daemon);
    daemon_pid();
    CREATE("p", format("slots=%d", HANDLES));
    struct sb_bag bag = map_segment("p");
    for (int round = 0; round < ROUNDS; round++) {
        struct child victim = child_start(NULL);
        EXPECT_STEP(victim, step_hold_through_new_handles, HANDLES);

        kill_process(victim.pid);

        EVENTUALLY(sb_count_usage(&bag).held == 0);
    }
}

static pthread_t threads[MOST_WAITERS];
static size_t thread_count;

static void *borrow_and_return(void *pool)
{
    struct slotbag_lease lease;
    int rc = slotbag_borrow(pool, -1, &lease);
    return (void *)(intptr_t)(rc < 0 ? rc : slotbag_return(pool, &lease));
}

static int step_start_waiters(struct child_state *state, long count)
{
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, MIB / 4);
    int rc = 0;
    for (long i = 0; rc == 0 && i < count; i++)
        rc = pthread_create(&threads[thread_count++], &small, borrow_and_return, state->pool);
    pthread_attr_destroy(&small);
    return -rc;
}

/* Gives how many were served. */
static int step_join_waiters(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    int served = 0;
    for (size_t i = 0; i < thread_count; i++) {
        void *failure = NULL;
        served += pthread_join(threads[i], &failure) == 0 && !failure;
    }
    return served;
}

static struct child crowd_of_waiters(const char *pool, uint32_t count)
{
    struct sb_bag bag = map_segment(pool);
    struct child crowd = child_start(pool);
    EXPECT_STEP(crowd, step_start_waiters, count);
    EVENTUALLY(waiters_in(&bag) == count);
    return crowd;
}

static void test_full_line_of_waiters_is_served_and_one_more_is_refused(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(cap_daemon);
    CREATE("p", "slots=1");
    struct child first = holder("p", 1);
    struct child crowd = crowd_of_waiters("p", MOST_WAITERS);
    assert_int_equal(pool_number("p", "waiting"), MOST_WAITERS);

    struct step_result refused = child_do(child_start("p"), step_borrow, -1);
    assert_int_equal(refused.rc, -EBUSY);
    ASSERT_CONTAINS(refused.errmsg, format("%d waiters", MOST_WAITERS));

    EXPECT_STEP(first, step_return, 0);
    assert_int_equal(child_do(crowd, step_join_waiters, 0).rc, MOST_WAITERS);
    assert_whole("p", 1);
    assert_int_equal(daemon_pid(), daemon);
}

static void test_all_the_pools_work_and_one_more_is_refused(void **state)
{
    (void)state;
    require_descriptors(5 * MOST_POOLS);
    pid_t daemon = launch_daemon(cap_daemon);
    for (int i = 0; i < MOST_POOLS; i++)
        CREATE(format("p%d", i), "slots=1", "size=64");

    assert_true(try_create("more", "slots=1", NULL) < 0);
    ASSERT_CONTAINS(slotbag_errmsg(), format("%d pools", MOST_POOLS));
    assert_int_equal(files_of("more"), 0);
    CREATE("p0", "slots=1", "size=64");

    kill_process(daemon);
    daemon = launch_daemon(cap_daemon);
    assert_int_equal(json_array_size(json_object_get(status_json(), "pools")), MOST_POOLS);
    for (int i = 0; i < MOST_POOLS; i++)
        assert_whole(format("p%d", i), 1);
    succeeded(SLOTBAG("destroy", "p0"));
    CREATE("more", "slots=1");
    assert_int_equal(daemon_pid(), daemon);
}

static size_t bytes_used_by(const char *pool)
{
    static const char *const suffixes[] = {"segment", "members", "pool"};
    size_t bytes = 0;
    for (size_t i = 0; i < SB_LENGTH(suffixes); i++) {
        struct stat status;
        assert_int_equal(stat(bag_path(format("pools/%s.%s", pool, suffixes[i])), &status), 0);
        bytes += (size_t)status.st_blocks * 512;
    }
    return bytes;
}

/* On tmpfs even a read fills a hole, so this covers all that looks at a pool. */
static void test_unused_capacity_costs_next_to_nothing(void **state)
{
    (void)state;
    pid_t daemon = launch_daemon(NULL);
    CREATE("p", "slots=1");
    assert_reclaims("p");
    succeeded(SLOTBAG("set", "p", "--slots", "2"));
    kill_process(daemon);
    assert_whole("p", 2);
    assert_int_equal(pool_number("p", "free"), 2);

    assert_in_range(bytes_used_by("p"), 1, 8 * (size_t)getpagesize());
}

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
    uint32_t pageful = (uint32_t)getpagesize() / sizeof(struct sb_cell);
    struct child crowd = crowd_of_waiters("p", pageful);
    fill_up(directory);

    struct step_result refused = child_do(late, step_borrow, -1);
    assert_int_equal(refused.rc, -ENOSPC);
    ASSERT_CONTAINS(refused.errmsg, "no room");
    struct child newcomer = child_start(NULL);
    refused = child_do(newcomer, step_open, (long)"unused");
    assert_int_equal(refused.rc, -ENOSPC);
    ASSERT_CONTAINS(refused.errmsg, "No space");

    EXPECT_STEP(first, step_return, 0);
    assert_int_equal(child_do(crowd, step_join_waiters, 0).rc, pageful);
    assert_int_equal(unlink(format("%s/filler", directory)), 0);
    assert_whole("unused", 1);
    assert_int_equal(daemon_pid(), daemon);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_million_slots_are_lent_and_reclaimed),
        TEST(test_one_slot_too_many_is_refused),
        TEST(test_full_roll_of_members_works_and_one_more_is_refused),
        TEST(test_death_ends_all_of_its_many_memberships),
        TEST(test_full_line_of_waiters_is_served_and_one_more_is_refused),
        TEST(test_all_the_pools_work_and_one_more_is_refused),
        TEST(test_unused_capacity_costs_next_to_nothing),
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
