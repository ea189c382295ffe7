/* The C interface, with nobody waiting and nobody dying. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "tests/support/expect.h"

static struct slotbag_lease borrowed_at_once(struct slotbag *pool)
{
    struct slotbag_lease lease;
    ASSERT_OK(slotbag_borrow(pool, 0, &lease));
    return lease;
}

static void test_a_pool_lends_all_its_slots_and_no_more(void **state)
{
    (void)state;
    /* On both sides of a word of the bitmap, and of a word of its summary. */
    static const size_t counts[] = {1, 2, 63, 64, 65, 4096, 4097};
    for (size_t i = 0; i < SB_LENGTH(counts); i++) {
        const char *name = format("p%zu", counts[i]);
        CREATE(name, format("slots=%zu", counts[i]));
        assert_whole(name, counts[i]);
        assert_whole(name, counts[i]);
    }
}

static void test_a_lease_has_only_what_its_kind_of_slot_has(void **state)
{
    (void)state;
    CREATE("count", "slots=1");
    CREATE("buffers", "slots=1", "size=100");
    CREATE("tokens", "values=gpu-0");
    struct slotbag_lease count = borrowed_at_once(open_pool("count"));
    struct slotbag_lease buffer = borrowed_at_once(open_pool("buffers"));
    struct slotbag_lease token = borrowed_at_once(open_pool("tokens"));

    assert_true(!count.data && !count.size && !count.value && count.fd == -1);
    assert_true(buffer.data && buffer.size == 100 && !buffer.value && buffer.fd == -1);
    assert_true(!token.data && !token.size && token.fd == -1);
    assert_string_equal(token.value, "gpu-0");
}

static void test_buffers_are_aligned_zeroed_and_apart(void **state)
{
    (void)state;
    size_t page = (size_t)getpagesize();
    const size_t sizes[] = {1, 63, 64, 65, page - 1, page, page + 1, 3 * page + 7};
    for (size_t i = 0; i < SB_LENGTH(sizes); i++) {
        const char *name = format("p%zu", sizes[i]);
        CREATE(name, "slots=5", format("size=%zu", sizes[i]));
        struct slotbag_lease leases[5];
        ASSERT_OK(slotbag_borrow_many(open_pool(name), SB_LENGTH(leases), 0, leases));
        for (int slot = 0; slot < 5; slot++) {
            assert_int_equal(leases[slot].size, sizes[i]);
            assert_int_equal((uintptr_t)leases[slot].data % (sizes[i] < page ? 64 : page), 0);
            assert_true(is_all(&leases[slot], 0));
            memset(leases[slot].data, slot + 1, sizes[i]);
        }
        for (int slot = 0; slot < 5; slot++)
            assert_true(is_all(&leases[slot], slot + 1));
    }
}

static void test_only_a_slots_first_use_is_fresh(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease first = borrowed_at_once(pool);
    assert_int_equal(first.flags, SLOTBAG_FRESH);
    ASSERT_OK(slotbag_return(pool, &first));
    struct slotbag_lease second = borrowed_at_once(pool);
    assert_int_equal(second.flags, 0);
    assert_ptr_equal(second.data, first.data);
}

static void test_a_thread_gets_its_last_slot_again(void **state)
{
    (void)state;
    CREATE("p", "slots=8");
    struct child other = holder("p", 5);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease last = borrowed_at_once(pool);
    ASSERT_OK(slotbag_return(pool, &last));
    EXPECT_STEP(other, step_return_all, 0);
    assert_int_equal(borrowed_at_once(pool).index, last.index);
}

/* A thread remembers its last slot of only so many handles, and new handles reuse those places. */
static void test_a_new_handle_starts_at_the_first_slot(void **state)
{
    (void)state;
    CREATE("p", "values=a,b");
    for (int handles = 0; handles < 100; handles++) {
        struct slotbag *pool = NULL;
        ASSERT_OK(slotbag_open("p", NULL, &pool));
        struct slotbag_lease first = borrowed_at_once(pool);
        struct slotbag_lease second = borrowed_at_once(pool);
        assert_string_equal(first.value, "a");
        ASSERT_OK(slotbag_return(pool, &first));
        ASSERT_OK(slotbag_return(pool, &second));
        slotbag_close(pool);
    }
}

static void test_any_one_free_slot_of_many_is_found(void **state)
{
    (void)state;
    enum {
        SLOTS = 8200
    };
    CREATE("p", format("slots=%d", SLOTS));
    struct slotbag *pool = open_pool("p");
    static struct slotbag_lease leases[SLOTS];
    ASSERT_OK(slotbag_borrow_many(pool, SLOTS, 0, leases));
    struct child other = child_start("p");
    for (size_t round = 0; round < 40; round++) {
        struct slotbag_lease *lease = &leases[(SLOTS - 1 + round * 2731) % SLOTS];
        ASSERT_OK(slotbag_return(pool, lease));
        assert_int_equal(EXPECT_STEP(other, step_borrow, 0).index, lease->index);
    }
}

static void test_the_pool_and_its_data_outlive_their_users(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=8K");
    struct child writer = holder("p", 1);
    EXPECT_STEP(writer, step_fill, 'w');
    EXPECT_STEP(writer, step_return, 0);
    child_begin(writer, step_exit, 0);
    await_exit(writer.pid);
    EVENTUALLY(pool_number("p", "members") == 0);

    struct slotbag_lease lease = borrowed_at_once(open_pool("p"));
    assert_int_equal(lease.flags, 0);
    assert_true(is_all(&lease, 'w'));
}

static void test_a_discarded_buffer_comes_back_as_new(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=5000");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease broken = borrowed_at_once(pool);
    memset(broken.data, 'x', broken.size);
    ASSERT_OK(slotbag_discard(pool, &broken));
    assert_int_equal(slotbag_return(pool, &broken), -ESTALE);

    struct slotbag_lease replacement;
    ASSERT_OK(slotbag_borrow(pool, DEADLINE_MS, &replacement));
    assert_int_equal(replacement.flags, SLOTBAG_FRESH);
    assert_true(is_all(&replacement, 0));
}

static void test_close_discards_its_own_leases_only(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    struct slotbag *staying = open_pool("p");
    struct slotbag_lease kept = borrowed_at_once(staying);
    struct slotbag *closing = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &closing));
    memset(kept.data, 'k', kept.size);
    memset(borrowed_at_once(closing).data, 'x', kept.size);

    slotbag_close(closing);

    struct slotbag_lease next;
    ASSERT_OK(slotbag_borrow(staying, DEADLINE_MS, &next));
    assert_int_equal(next.flags, SLOTBAG_FRESH);
    assert_true(is_all(&next, 0) && is_all(&kept, 'k'));
    EVENTUALLY(pool_number("p", "members") == 1);
    ASSERT_OK(slotbag_return(staying, &kept));
    assert_int_equal(pool_number("p", "reclaimed"), 0);
}

static void test_close_leaves_no_descriptor_or_mapping(void **state)
{
    (void)state;
    CREATE("p", "slots=2", "size=64");
    const char *descriptors = names_in("/proc/self/fd");
    for (int round = 0; round < 50; round++)
        assert_whole("p", 2);
    slotbag_close(NULL);
    assert_string_equal(names_in("/proc/self/fd"), descriptors);
    assert_null(strstr(read_file("/proc/self/maps"), sandbox_root()));
    EVENTUALLY(pool_number("p", "members") == 0);
}

static void test_a_second_return_is_stale_and_harms_nobody(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=64");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed_at_once(pool);
    struct slotbag_lease copy = lease;
    ASSERT_OK(slotbag_return(pool, &copy));
    EXPECT_ERROR(slotbag_return(pool, &lease), -ESTALE, "'p'");

    struct child next = holder("p", 1);
    EXPECT_STEP(next, step_fill, 'n');
    assert_int_equal(slotbag_return(pool, &lease), -ESTALE);
    assert_int_equal(slotbag_discard(pool, &lease), -ESTALE);
    EXPECT_STEP(next, step_is_filled, 'n');
    EXPECT_STEP(next, step_return, 0);

    struct slotbag_lease again = borrowed_at_once(pool);
    assert_int_equal(slotbag_return(pool, &lease), -ESTALE);
    ASSERT_OK(slotbag_return(pool, &again));
    assert_whole("p", 1);
}

static void test_a_lease_from_elsewhere_is_stale(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    CREATE("twin", "slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag *twin = open_pool("twin");
    struct slotbag_lease own = borrowed_at_once(pool);
    struct slotbag_lease foreign = borrowed_at_once(twin);
    struct slotbag_lease zeroes = {0};
    struct slotbag_lease ones;
    memset(&ones, 0xff, sizeof(ones));

    struct slotbag_lease *strangers[] = {&foreign, &zeroes, &ones};
    for (size_t i = 0; i < SB_LENGTH(strangers); i++) {
        EXPECT_ERROR(slotbag_return(pool, strangers[i]), -ESTALE, "another pool");
        assert_int_equal(slotbag_discard(pool, strangers[i]), -ESTALE);
    }
    ASSERT_OK(slotbag_return(pool, &own));
    ASSERT_OK(slotbag_return(twin, &foreign));
}

static void test_a_lease_from_before_a_close_is_stale(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = NULL;
    ASSERT_OK(slotbag_open("p", NULL, &pool));
    struct slotbag_lease old = borrowed_at_once(pool);
    slotbag_close(pool);
    EVENTUALLY(pool_number("p", "members") == 0);

    pool = open_pool("p");
    struct slotbag_lease current = borrowed_at_once(pool);
    assert_int_equal(slotbag_return(pool, &old), -ESTALE);
    ASSERT_OK(slotbag_return(pool, &current));
}

static void test_a_refusal_gives_the_counts_and_writes_no_lease(void **state)
{
    (void)state;
    CREATE("frames", "slots=3");
    holder("frames", 3);
    waiter("frames", 1);
    struct slotbag *pool = open_pool("frames");
    struct slotbag_lease lease;
    memset(&lease, 'u', sizeof(lease));

    EXPECT_ERROR(slotbag_borrow(pool, 0, &lease), -EAGAIN, "3 of 3 slots held, 1 waiting");
    EXPECT_ERROR(slotbag_borrow(pool, 5, &lease), -ETIMEDOUT, "3 of 3 slots held, 1 waiting");
    ASSERT_CONTAINS(slotbag_errmsg(), "'frames': timed out after 5 ms");
    assert_true(is_all(&(struct slotbag_lease){.data = &lease, .size = sizeof(lease)}, 'u'));
}

static void test_several_slots_come_all_or_none(void **state)
{
    (void)state;
    CREATE("p", "slots=3");
    struct child other = holder("p", 1);
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease leases[4];
    assert_int_equal(slotbag_borrow_many(pool, 3, 0, leases), -EAGAIN);
    assert_int_equal(slotbag_borrow_many(pool, 3, 5, leases), -ETIMEDOUT);
    EXPECT_ERROR(slotbag_borrow_many(pool, 4, -1, leases), -EINVAL, "only 3 slots");
    EXPECT_HOLDS("p", other.pid, 1);
    ASSERT_OK(slotbag_borrow_many(pool, 2, 0, leases));
    assert_int_not_equal(leases[0].index, leases[1].index);
}

static void test_bad_arguments_are_errors(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    struct slotbag *pool = open_pool("p");
    struct slotbag_lease lease = borrowed_at_once(pool);
    ASSERT_OK(slotbag_return(pool, &lease)); /* so that the fast path is open */
    const struct slotbag_lease *local = NULL;

    EXPECT_ERROR(slotbag_open("p", NULL, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_borrow(NULL, 0, &lease), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_borrow(pool, 0, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_borrow(pool, -2, &lease), -EINVAL, "timeout_ms");
    EXPECT_ERROR(slotbag_borrow_many(pool, 1, 0, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_borrow_many(pool, 0, 0, &lease), -EINVAL, "0 slots");
    EXPECT_ERROR(slotbag_borrow_many(pool, SIZE_MAX, 0, &lease), -EINVAL, "slots");
    EXPECT_ERROR(slotbag_return(NULL, &lease), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_return(pool, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_discard(NULL, &lease), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_discard(pool, NULL), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_local(NULL, 0, &local), -EINVAL, "NULL");
    EXPECT_ERROR(slotbag_local(pool, 0, NULL), -EINVAL, "NULL");
    assert_whole("p", 1);
}

static void test_opening_an_unknown_pool_leaves_nothing(void **state)
{
    (void)state;
    struct slotbag *pool = NULL;
    EXPECT_ERROR(slotbag_open("absent", NULL, &pool), -ENOENT, "'absent'");
    assert_string_equal(names_in(sandbox_root()), "");
    CREATE("p", "slots=1");
    EXPECT_ERROR(slotbag_open("absent", NULL, &pool), -ENOENT, "'absent'");
    assert_null(pool);
}

static int open_and_close(const void *opts)
{
    struct slotbag *pool = NULL;
    int rc = slotbag_open("p", opts, &pool);
    slotbag_close(pool);
    return rc;
}

static void test_options_may_be_older_or_newer_than_the_library(void **state)
{
    (void)state;
    CREATE("p", "slots=1");
    size_t older = sizeof(older);
    ASSERT_OK(open_and_close(&older));

    struct {
        struct slotbag_opts known;
        uint64_t unknown;
    } newer = {.known.size = sizeof(newer)};
    ASSERT_OK(open_and_close(&newer));
    newer.unknown = 1;
    EXPECT_ERROR(open_and_close(&newer), -E2BIG, "opts");

    struct slotbag_opts opts = {0};
    EXPECT_ERROR(open_and_close(&opts), -EINVAL, "size");
    opts = (struct slotbag_opts){.size = sizeof(opts), .flags = UINT64_C(1) << 63};
    EXPECT_ERROR(open_and_close(&opts), -EINVAL, "flags");
    opts = (struct slotbag_opts){.size = sizeof(opts), .label = format("%01000d", 0)};
    EXPECT_ERROR(open_and_close(&opts), -EINVAL, "label");
}

static void test_many_open_pools_keep_apart(void **state)
{
    (void)state;
    enum {
        POOLS = 40
    }; /* more than a thread has hints for */
    struct slotbag *pools[POOLS];
    for (int i = 0; i < POOLS; i++) {
        CREATE(format("p%d", i), format("values=%d-%d", 100 * i, 100 * i + POOLS - i - 1));
        pools[i] = open_pool(format("p%d", i));
    }
    for (int round = 0; round < POOLS; round++) {
        for (int i = 0; i < POOLS - round; i++) {
            struct slotbag_lease lease = borrowed_at_once(pools[i]);
            assert_string_equal(lease.value, format("%d", 100 * i + (int)lease.index));
        }
    }
}

/* From here on any system call but exit_group kills the process, and on x86 so does the clock. */
static void forbid_system_calls(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {SB_LENGTH(rules), rules};
    assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    prctl(PR_SET_TSC, PR_TSC_SIGSEGV);
    assert_int_equal(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

static int step_cycle_without_the_kernel(struct child_state *state, long others)
{
    const struct slotbag_lease *local = NULL;
    ASSERT_OK(slotbag_local(state->pool, 0, &local));
    forbid_system_calls();
    int rc = 0;
    for (long round = 0; rc == 0 && round < 200; round++) {
        if (round % 2)
            rc = step_borrow_many(state, round % others + 1);
        while (rc == 0 && state->held <= (size_t)(round % others))
            rc = step_borrow(state, round % 4 ? -1 : DEADLINE_MS);
        rc = rc ? rc : step_return_all(state, 0);
        rc = rc ? rc : slotbag_local(state->pool, -1, &local);
    }
    return (int)syscall(SYS_exit_group, -rc);
}

static void test_borrow_and_return_make_no_system_call(void **state)
{
    (void)state;
    CREATE("count", "slots=8");
    CREATE("buffers", "slots=8", "size=4K");
    CREATE("tokens", "values=1-8");
    static const char *const names[] = {"count", "buffers", "tokens"};
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        struct child child = child_start(names[i]);
        child_begin(child, step_cycle_without_the_kernel, 7);
        assert_int_equal(await_exit(child.pid), 0);
    }
}

static void test_the_fast_path_is_back_once_the_waiters_have_gone(void **state)
{
    (void)state;
    CREATE("p", "slots=8");
    struct child child = holder("p", 8);
    struct child gone = waiter("p", 1);
    EXPECT_STEP(child, step_return, 0);
    EXPECT_DONE(gone);
    EXPECT_STEP(gone, step_return, 0);
    EXPECT_STEP(child, step_return_all, 0);

    child_begin(child, step_cycle_without_the_kernel, 7);
    assert_int_equal(await_exit(child.pid), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_pool_lends_all_its_slots_and_no_more),
        TEST(test_a_lease_has_only_what_its_kind_of_slot_has),
        TEST(test_buffers_are_aligned_zeroed_and_apart),
        TEST(test_only_a_slots_first_use_is_fresh),
        TEST(test_a_thread_gets_its_last_slot_again),
        TEST(test_a_new_handle_starts_at_the_first_slot),
        TEST(test_any_one_free_slot_of_many_is_found),
        TEST(test_the_pool_and_its_data_outlive_their_users),
        TEST(test_a_discarded_buffer_comes_back_as_new),
        TEST(test_close_discards_its_own_leases_only),
        TEST(test_close_leaves_no_descriptor_or_mapping),
        TEST(test_a_second_return_is_stale_and_harms_nobody),
        TEST(test_a_lease_from_elsewhere_is_stale),
        TEST(test_a_lease_from_before_a_close_is_stale),
        TEST(test_a_refusal_gives_the_counts_and_writes_no_lease),
        TEST(test_several_slots_come_all_or_none),
        TEST(test_bad_arguments_are_errors),
        TEST(test_opening_an_unknown_pool_leaves_nothing),
        TEST(test_options_may_be_older_or_newer_than_the_library),
        TEST(test_many_open_pools_keep_apart),
        TEST(test_borrow_and_return_make_no_system_call),
        TEST(test_the_fast_path_is_back_once_the_waiters_have_gone),
    };
    return RUN_ONCE(tests);
}
