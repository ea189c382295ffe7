/* tests/promises.txt is up to date, and the claims of docs/promises.md that have no suite hold. */
#include <fcntl.h>
#include <signal.h>

#include "shm/deadline.h"
#include "shm/scan.h"
#include "tests/support/biases.h"
#include "tests/support/cluster.h"
#include "tests/support/installed.h"
#include "tests/support/large_pools.h"
#include "tests/support/seccomp.h"

#define TRY_CREATE(name, ...) slotbag_create(name, (const char *const[]){__VA_ARGS__, NULL})

/* What is wrong with the map, once this sed script has changed it. */
static char *faults_in_map(const char *change)
{
    require_source_tree();
    return SHELL("sed '%s' tests/promises.txt | tests/check-promises || true", change);
}

static void test_the_map_has_every_section_and_names_only_what_exists(void **state)
{
    (void)state;
    assert_string_equal(faults_in_map(""), "");
    ASSERT_CONTAINS(faults_in_map("$a\\    api/no_such_test"), "no_such_test");
    ASSERT_CONTAINS(faults_in_map("$a\\    no_such_suite"), "no_such_suite");
    ASSERT_CONTAINS(faults_in_map("$a\\No such claim"), "does not say: No such claim");
    ASSERT_CONTAINS(faults_in_map("$a\\slotbag refuses at once"), "no evidence");
    ASSERT_CONTAINS(faults_in_map("/^## Trust/d"), "Trust");
}

_Static_assert(2 * SB_RECHECK_NS < 100 * SB_MS, "promise 3: an offer lasts for two rechecks");

static int step_borrow_without_the_kernel(struct child_state *state, long unused)
{
    (void)unused;
    assert_true(forbid_system_calls());
    int rc = 0;
    for (int round = 0; rc == 0 && round < 100000; round++)
        rc = step_return(state, 0) ?: step_borrow(state, 0);
    return (int)syscall(SYS_exit_group, -rc);
}

static void test_a_slot_that_the_host_has_is_borrowed_with_no_system_call(void **state)
{
    (void)state;
    JOIN_CLUSTER("a", start_etcd((struct etcd_server_options){0}), "slots=1");
    struct child child = holder("p", 1);
    EXPECT_STEP(child, step_return, 0); /* it waited for the first lease */
    EXPECT_STEP(child, step_borrow, 0);
    child_begin(child, step_borrow_without_the_kernel, 0);
    assert_int_equal(await_exit(child.pid), 0);
}

static void test_the_stages_of_host_timeout_are_as_far_apart_as_promised(void **state)
{
    (void)state;
    JOIN_CLUSTER("a", start_etcd((struct etcd_server_options){0}), "slots=1", "host_timeout=100s");
    holder("p", 1);
    struct sb_bag bag = map_segment("p");
    stop_process(daemon_pid());

    static const int64_t seconds[] = {[SB_START_DAEMON] = 25,
                                      [SB_STOP_LENDING] = 60,
                                      [SB_DAEMON_ENDS_LEASES] = 70,
                                      [SB_MEMBERS_END_LEASES] = 85};
    int64_t renewed_ns = sb_deadline_due_ns(&bag, 0) - seconds[0] * SB_SECOND;
    assert_true(sb_deadline_find_clock(&bag));
    assert_true(renewed_ns <= sb_deadline_now_ns(&bag));
    for (enum sb_deadline_stage stage = 0; stage < SB_DEADLINE_STAGES; stage++)
        assert_int_equal(sb_deadline_due_ns(&bag, stage) - renewed_ns, seconds[stage] * SB_SECOND);
}

static void test_a_host_whose_pool_is_shut_loses_its_slots(void **state)
{
    (void)state;
    struct etcd_servers *etcd = start_etcd((struct etcd_server_options){0});
    JOIN_CLUSTER("b", etcd, "slots=1", "host_timeout=4s");
    JOIN_CLUSTER("a", etcd, "slots=1", "host_timeout=4s");
    struct child first = holder("p", 1);

    SB_AUTO_CLOSE int segment = open(bag_path("pools/p.segment"), O_WRONLY | O_CLOEXEC);
    assert_int_equal(write(segment, "no magic", 8), 8);
    EXPECT_LOG("its shared memory was overwritten");

    on_host("b");
    holder("p", 1);
    assert_true(has_exited(first.pid));
}

static void test_abandoning_a_token_that_has_no_destroy_kills_its_holder(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "create=echo db$$", "abandon_after=1h");
    struct child hog = holder("p", 1);

    succeeded(SLOTBAG("set", "p", "--abandon-after", "10ms"));

    assert_int_equal(WTERMSIG(await_exit(hog.pid)), SIGKILL);
    succeeded(SLOTBAG("set", "p", "--abandon-after", "1h"));
    assert_int_equal(borrowed(open_pool("p")).flags, SLOTBAG_FRESH);
}

static const char *queues(int count)
{
    const char *setting = "queues=q0";
    for (int i = 1; i < count; i++)
        setting = format("%s,q%d", setting, i);
    return setting;
}

static void test_settings_work_at_their_limits_and_are_refused_beyond(void **state)
{
    (void)state;
    const char *connect = format("connect=unix:%s", sandbox_path("server"));
    CREATE("connections", "slots=4096", connect);
    EXPECT_ERROR(TRY_CREATE("p", "slots=4097", connect), -EINVAL, "4096");
    EXPECT_REFUSED(SLOTBAG("set", "connections", "--slots", "4097"), "4096");

    CREATE("queues", "slots=1", "size=64", queues(32));
    EXPECT_ERROR(TRY_CREATE("p", "slots=1", "size=64", queues(33)), -EINVAL, "32");

    CREATE("value", format("values=v%0254d", 0));
    assert_int_equal(strlen(borrowed(open_pool("value")).value), 255);
    EXPECT_ERROR(TRY_CREATE("p", format("values=v%0255d", 0)), -EINVAL, "255");

    struct slotbag *pool = NULL;
    struct slotbag_opts opts = {.size = sizeof(opts), .label = format("%064d", 0)};
    EXPECT_ERROR(slotbag_open("value", &opts, &pool), -EINVAL, "63");
    opts.label++;
    ASSERT_OK(slotbag_open("value", &opts, &pool));
    slotbag_close(pool);

    EXPECT_ERROR(TRY_CREATE("p", "slots=17", "size=1T"), -EINVAL, "16");

    CREATE("long", "slots=1", format("reset=: %0*d", 127 * 1024, 0));
    EXPECT_ERROR(TRY_CREATE("p", "slots=1", format("reset=: %0*d", 128 * 1024, 0)), -EINVAL, "128");
}

static void test_a_pool_with_queues_grows_as_far_as_promised(void **state)
{
    (void)state;
    CREATE("small", "slots=256", "size=64", queues(1));
    succeeded(SLOTBAG("set", "small", "--slots", "511"));
    EXPECT_REFUSED(SLOTBAG("set", "small", "--slots", "512"), "511");
    CREATE("large", "slots=1024", "size=64", queues(1));
    succeeded(SLOTBAG("set", "large", "--slots", "2047"));
}

static int send_to_two_queues(const char *name, int slots)
{
    CREATE(name, format("slots=%d", slots), "size=1", queues(2));
    struct slotbag *pool = open_pool(name);
    struct slotbag_lease lease = borrowed(pool);
    struct slotbag_message message = {.size = sizeof(message)};
    return slotbag_send_message(pool, &lease, (int[]){0, 1}, 2, &message, 0);
}

static void test_only_the_largest_pools_cannot_send_to_several_queues(void **state)
{
    (void)state;
    ASSERT_OK(send_to_two_queues("within", 131072));
    assert_int_equal(send_to_two_queues("beyond", 131073), -EMLINK);
}

static size_t mebibytes_mapped(const char *name)
{
    open_pool(name);
    size_t total = 0;
    char *maps = read_file("/proc/self/maps");
    for (char *line = NULL; *(line = strsep(&maps, "\n"));) {
        char *rest = NULL;
        size_t start = strtoul(line, &rest, 16);
        if (strstr(line, format("/pools/%s.", name)))
            total += strtoul(rest + 1, NULL, 16) - start;
    }
    return total / MIB;
}

static void test_an_open_pool_takes_the_promised_address_space(void **state)
{
    (void)state;
    CREATE("count", "slots=1");
    CREATE("buffers", "slots=8", "size=4K");
    CREATE("queues", "slots=8192", "size=64", queues(32));
    assert_in_range(mebibytes_mapped("count"), 65, 80);
    assert_in_range(mebibytes_mapped("buffers"), 65, 80);
    assert_in_range(mebibytes_mapped("queues"), 65, 1126);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_the_map_has_every_section_and_names_only_what_exists),
        TEST(test_a_slot_that_the_host_has_is_borrowed_with_no_system_call),
        TEST(test_the_stages_of_host_timeout_are_as_far_apart_as_promised),
        TEST(test_a_host_whose_pool_is_shut_loses_its_slots),
        TEST(test_abandoning_a_token_that_has_no_destroy_kills_its_holder),
        TEST(test_settings_work_at_their_limits_and_are_refused_beyond),
        TEST(test_a_pool_with_queues_grows_as_far_as_promised),
        TEST(test_only_the_largest_pools_cannot_send_to_several_queues),
        TEST(test_an_open_pool_takes_the_promised_address_space),
    };
    return RUN_ONCE(tests);
}
