/* A buffer's pages: a holder's unfinished I/O never reaches the next, who also reserves them. */
#include <fcntl.h>
#include <linux/io_uring.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "shm/spare.h"
#include "tests/support/call_stepper.h"
#include "tests/support/daemon.h"
#include "tests/support/expect.h"
#include "tests/support/host.h"
#include "tests/support/messages.h"
#include "tests/support/seccomp.h"
#include "tests/support/threads.h"

#define MIB ((size_t)1 << 20)
#define RING_ENTRIES 64
#define SIZE "size=132K" /* two chunks and a part */

/* An io_uring that the test shares with its children, so that it outlives them. */
static struct {
    int fd;
    struct io_uring_params params;
    char *queues;
    struct io_uring_sqe *entries;
} ring;

static int source; /* a file that is all 'x' */
static struct iovec *pinned;

static size_t queues_size(void)
{
    return ring.params.sq_off.array + RING_ENTRIES * sizeof(uint32_t);
}

static void close_ring(void *unused)
{
    (void)unused;
    munmap(ring.queues, queues_size());
    munmap(ring.entries, RING_ENTRIES * sizeof(*ring.entries));
    close(ring.fd);
    close(source);
}

static void open_ring(int file, size_t size)
{
    static char text[MIB];
    memset(text, 'x', sizeof(text));
    for (size_t done = 0; done < size; done += MIB)
        assert_int_equal(write(file, text, MIB), MIB);
    source = file;
    ring.params = (struct io_uring_params){0};
    ring.fd = (int)syscall(SYS_io_uring_setup, RING_ENTRIES, &ring.params);
    if (ring.fd < 0)
        lacking("io_uring");
    int access = PROT_READ | PROT_WRITE;
    ring.queues = mmap(NULL, queues_size(), access, MAP_SHARED, ring.fd, IORING_OFF_SQ_RING);
    ring.entries = mmap(NULL, RING_ENTRIES * sizeof(*ring.entries), access, MAP_SHARED, ring.fd,
                        IORING_OFF_SQES);
    assert_true(ring.queues != MAP_FAILED && ring.entries != MAP_FAILED);
    at_test_end(close_ring, NULL);
    pinned = shared_memory(sizeof(*pinned));
}

static void *in_ring(uint32_t offset)
{
    return ring.queues + offset;
}

static uint32_t ring_counter(uint32_t offset)
{
    return atomic_load((_Atomic uint32_t *)in_ring(offset));
}

static void add_read(uint8_t opcode, void *into, size_t length, size_t offset)
{
    uint32_t at = ring_counter(ring.params.sq_off.tail) % RING_ENTRIES;
    ring.entries[at] = (struct io_uring_sqe){.opcode = opcode,
                                             .fd = source,
                                             .off = offset,
                                             .addr = (uintptr_t)into,
                                             .len = (uint32_t)length};
    ((uint32_t *)in_ring(ring.params.sq_off.array))[at] = at;
    atomic_fetch_add((_Atomic uint32_t *)in_ring(ring.params.sq_off.tail), 1);
}

static void submit(uint32_t count)
{
    assert_int_equal(syscall(SYS_io_uring_enter, ring.fd, count, 0, 0, NULL, 0), count);
}

static int step_read_and_die(struct child_state *state, long unused)
{
    (void)unused;
    for (size_t at = 0; at < RING_ENTRIES * MIB; at += MIB)
        add_read(IORING_OP_READ, (char *)state->leases[0].data + at, MIB, at);
    submit(RING_ENTRIES);
    return raise(SIGKILL);
}

/* From the end, where the reads land last. */
static int step_borrow_and_fill(struct child_state *state, long byte)
{
    int rc = step_borrow(state, -1);
    for (size_t end = state->leases[0].size; rc == 0 && end; end -= MIB)
        memset((char *)state->leases[0].data + end - MIB, (int)byte, MIB);
    return rc;
}

static void test_a_dead_holders_direct_reads_miss_the_next_holder(void **state)
{
    (void)state;
    int file = open("/var/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (file < 0)
        lacking("a disk at /var/tmp");
    open_ring(file, RING_ENTRIES * MIB);
    if (fsync(file) < 0 || fcntl(file, F_SETFL, O_DIRECT) < 0)
        lacking("O_DIRECT in /var/tmp");
    CREATE("p", "slots=1", "size=64M");
    daemon_pid();
    struct child victim = holder("p", 1);
    for (uint32_t round = 1; round <= 3; round++) {
        struct child next = child_in_line("p", step_borrow_and_fill, 'n');
        child_begin(victim, step_read_and_die, 0);
        assert_int_equal(EXPECT_DONE(next).flags, SLOTBAG_OWNER_DIED);
        EVENTUALLY(ring_counter(ring.params.cq_off.tail) == round * RING_ENTRIES);
        atomic_store((_Atomic uint32_t *)in_ring(ring.params.cq_off.head), round * RING_ENTRIES);
        EXPECT_STEP(next, step_is_filled, 'n');
        victim = next;
    }
}

/* A registered buffer is I/O that the test can finish whenever it likes. */
static int pin(const struct slotbag_lease *lease)
{
    *pinned = (struct iovec){lease->data, lease->size};
    memset(lease->data, 'v', lease->size);
    return syscall(SYS_io_uring_register, ring.fd, IORING_REGISTER_BUFFERS, pinned, 1) < 0 ? -errno
                                                                                           : 0;
}

static int step_pin(struct child_state *state, long unused)
{
    (void)unused;
    return pin(&state->leases[state->held - 1]);
}

static int step_write_to_pinned_pages(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    uint32_t done = ring_counter(ring.params.cq_off.tail);
    add_read(IORING_OP_READ_FIXED, pinned->iov_base, pinned->iov_len, 0);
    submit(1);
    EVENTUALLY(ring_counter(ring.params.cq_off.tail) > done);
    const struct io_uring_cqe *results = in_ring(ring.params.cq_off.cqes);
    return results[done].res;
}

/* By a child: the threads that io_uring starts would keep the test from leaving its mounts. */
static void write_to_pinned_pages(void)
{
    assert_int_equal(EXPECT_STEP(child_start(NULL), step_write_to_pinned_pages, 0).rc,
                     pinned->iov_len);
}

static void prepare_pins(void)
{
    open_ring(memfd_create("source", MFD_CLOEXEC), MIB);
}

static struct child pinning_holder(void)
{
    prepare_pins();
    struct child child = holder("p", 1);
    EXPECT_STEP(child, step_pin, 0);
    return child;
}

static void expect_out_of_reach(struct child next, uint32_t flags, char byte)
{
    assert_int_equal(EXPECT_STEP(next, step_borrow, -1).flags, flags);
    write_to_pinned_pages();
    EXPECT_STEP(next, step_is_filled, byte);
}

/* One whose next borrow tries the fast path. */
static struct child former_holder(void)
{
    struct child child = holder("p", 1);
    EXPECT_STEP(child, step_return, 0);
    return child;
}

static void test_a_returned_buffer_keeps_its_pages(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE);
    EXPECT_STEP(pinning_holder(), step_return, 0);
    struct child next = holder("p", 1);
    write_to_pinned_pages();
    EXPECT_STEP(next, step_is_filled, 'x');
}

static void test_a_death_gives_new_pages_with_the_same_bytes(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE);
    struct child next = former_holder();
    kill_process(pinning_holder().pid);
    EVENTUALLY(pool_number("p", "held") == 0);
    expect_out_of_reach(next, SLOTBAG_OWNER_DIED, 'v');
}

static void test_they_stay_due_through_a_pause_a_lifecycle_and_a_restart(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE, "idle_timeout=1h");
    struct child next = former_holder();
    struct child victim = pinning_holder();
    succeeded(SLOTBAG("pause", "p"));
    kill_process(victim.pid);
    EVENTUALLY(pool_number("p", "held") == 0);
    restart_daemon();
    succeeded(SLOTBAG("resume", "p"));
    expect_out_of_reach(next, SLOTBAG_OWNER_DIED, 'v');
}

static void assert_zeroed_after(child_step *end)
{
    CREATE("p", "slots=1", SIZE);
    struct child next = former_holder();
    EXPECT_STEP(pinning_holder(), end, 0);
    write_to_pinned_pages();
    expect_out_of_reach(next, SLOTBAG_FRESH, 0);
}

static void test_a_discard_gives_new_pages_of_zeroes(void **state)
{
    (void)state;
    assert_zeroed_after(step_discard);
}

static void test_so_does_a_close(void **state)
{
    (void)state;
    assert_zeroed_after(step_close);
}

static void *pins_its_local(void *pool)
{
    const struct slotbag_lease *lease = NULL;
    int rc = slotbag_local(pool, -1, &lease);
    return (void *)(intptr_t)(rc < 0 ? rc : pin(lease));
}

static int step_pin_in_a_thread(struct child_state *state, long unused)
{
    (void)unused;
    return (int)(intptr_t)thread_result(thread_running(pins_its_local, state->pool));
}

static void test_a_threads_end_gives_new_pages(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE);
    prepare_pins();
    struct child next = former_holder();
    EXPECT_STEP(child_start("p"), step_pin_in_a_thread, 0);
    succeeded(SLOTBAG("pause", "p"));
    succeeded(SLOTBAG("resume", "p"));
    expect_out_of_reach(next, 0, 'v');
}

static void test_io_that_lands_after_a_wipe_is_wiped_too(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE, "wipe=yes");
    prepare_pins();
    EXPECT_STEP(child_start("p"), step_pin_in_a_thread, 0);
    write_to_pinned_pages();
    expect_out_of_reach(child_start("p"), 0, 0);
}

static int step_lock_buffer(struct child_state *state, long unused)
{
    (void)unused;
    return (int)syscall(SYS_mlock, state->leases[0].data, state->leases[0].size);
}

static void test_a_holder_that_locks_its_memory_gets_new_pages(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE);
    struct child next = holder("p", 1);
    if (child_do(next, step_lock_buffer, 0).rc < 0)
        lacking("locked memory");
    EXPECT_STEP(next, step_return, 0);
    kill_process(pinning_holder().pid);
    expect_out_of_reach(next, SLOTBAG_OWNER_DIED, 'v');
}

static void take_spares(const struct sb_bag *bag, uint32_t count)
{
    while (count--)
        assert_int_not_equal(sb_spare_claim(bag, SB_MAX_SLOTS - 1), SB_NONE);
}

static void test_with_every_spare_taken_it_still_gets_them(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE);
    struct sb_bag bag = map_segment("p");
    take_spares(&bag, SB_SPARES);
    kill_process(pinning_holder().pid);
    expect_out_of_reach(child_start("p"), SLOTBAG_OWNER_DIED, 'v');
}

static int step_take_message(struct child_state *state, long timeout_ms)
{
    int rc = slotbag_recv(state->pool, FIRST, (int)timeout_ms, &state->leases[state->held]);
    state->held += rc == 0;
    return rc;
}

static void kill_a_pinning_receiver(void)
{
    struct child victim = pinning_holder();
    EXPECT_STEP(victim, step_send, FIRST);
    EXPECT_STEP(victim, step_take_message, 0);
    kill_process(victim.pid);
    EVENTUALLY(pool_number("p", "held") == 0);
}

static void expect_redelivery(struct child next)
{
    assert_int_equal(EXPECT_STEP(next, step_take_message, 0).flags, SLOTBAG_REDELIVERED);
    write_to_pinned_pages();
    EXPECT_STEP(next, step_is_filled, 'v');
}

static void test_a_redelivered_message_has_new_pages_even_under_wipe(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE, QUEUES, "redeliver=1", "wipe=yes");
    kill_a_pinning_receiver();
    expect_redelivery(child_start("p"));
}

static void test_a_dropped_messages_buffer_has_new_pages(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE, QUEUES, "redeliver=0", "dead_letters=drop");
    struct child next = former_holder();
    kill_a_pinning_receiver();
    expect_out_of_reach(next, SLOTBAG_OWNER_DIED, 'v');
}

static void use_small_file_system(void)
{
    private_mounts();
    assert_int_equal(mkdir(bag_path(""), 0700), 0);
    mount_tmpfs(bag_path(""), "size=4M,mode=700");
}

static void fill_file_system(void)
{
    static const char block[4096];
    SB_AUTO_CLOSE int fd = open(bag_path("hog"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    while (write(fd, block, sizeof(block)) > 0) {
    }
    assert_int_equal(errno, ENOSPC);
}

static void expect_no_room(struct child child, child_step *step)
{
    struct step_result report = child_do(child, step, 0);
    assert_int_equal(report.rc, -ENOSPC);
    ASSERT_CONTAINS(report.errmsg, "no room for a buffer");
}

/* As a holder leaves it that is killed with its second chunk removed. */
static void leave_half_renewed(const struct sb_bag *bag)
{
    uint32_t spare = sb_spare_claim(bag, 0);
    memset(bag->segment->spares.bytes[spare], 'v', SB_SPARE_SIZE);
    sb_spare_set_chunk(bag, spare, 0, 1);
    SB_AUTO_CLOSE int data = open(bag_path("pools/p.data"), O_RDWR | O_CLOEXEC);
    off_t second = lseek(data, 0, SEEK_END) - (off_t)pinned->iov_len + SB_SPARE_SIZE;
    assert_int_equal(
        fallocate(data, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, second, SB_SPARE_SIZE), 0);
}

static void test_no_room_for_new_pages_is_an_error_that_loses_nothing(void **state)
{
    (void)state;
    use_small_file_system();
    CREATE("p", "slots=1", SIZE);
    struct sb_bag bag = map_segment("p");
    struct child next = former_holder();
    kill_process(pinning_holder().pid);
    EVENTUALLY(pool_number("p", "held") == 0);
    leave_half_renewed(&bag);
    fill_file_system();

    expect_no_room(next, step_borrow);
    expect_no_room(next, step_borrow);

    unlink(bag_path("hog"));
    expect_out_of_reach(next, SLOTBAG_OWNER_DIED, 'v');
    assert_int_equal(sb_spare_find(&bag, 0), SB_NONE);
}

static void test_a_message_without_room_keeps_its_flag_and_its_redeliveries(void **state)
{
    (void)state;
    use_small_file_system();
    CREATE("p", "slots=1", SIZE, QUEUES, "redeliver=2");
    struct sb_bag bag = map_segment("p");
    kill_a_pinning_receiver();
    struct child next = child_start("p");
    take_spares(&bag, 1); /* the one that is always reserved */
    fill_file_system();

    for (int tries = 0; tries < 3; tries++)
        expect_no_room(next, step_take_message);

    unlink(bag_path("hog"));
    expect_redelivery(next);
    kill_process(next.pid);
    EVENTUALLY(pool_number("p", "held") == 0);
    expect_redelivery(child_start("p"));
}

static void test_an_evicted_buffer_gives_up_its_spare(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE);
    struct sb_bag bag = map_segment("p");
    kill_process(pinning_holder().pid);
    EVENTUALLY(pool_number("p", "held") == 0);
    leave_half_renewed(&bag);

    succeeded(SLOTBAG("set", "p", "--idle-timeout", "10ms"));

    EVENTUALLY(sb_spare_find(&bag, 0) == SB_NONE);
    expect_out_of_reach(child_start("p"), SLOTBAG_FRESH, 0);
}

static void test_a_buffer_that_is_evicted_before_its_creator_reserves_it_is_freed(void **state)
{
    (void)state;
    daemon_pid();
    struct call_stepper creator = call_stepper_exec((const char *[]){
        built("bin/slotbag"), "create", "p", "slots=1", "size=1M", "idle_timeout=10ms", NULL});
    while (access(bag_path("pools/p.pool"), F_OK) < 0)
        assert_int_not_equal(call_stepper_step(&creator), CALL_STEP_ENDED);
    EVENTUALLY(pool_number("p", "unmade") == 1);
    EVENTUALLY(call_stepper_step(&creator) == CALL_STEP_ENDED);
    succeeded(program_finish(creator.program));
    EVENTUALLY(reserved_bytes("p") == 0);
}

static void test_the_daemon_does_not_reserve_a_buffer_that_it_makes_again(void **state)
{
    (void)state;
    CREATE("p", "slots=1", "size=1M", "idle_timeout=10ms");
    EVENTUALLY(reserved_bytes("p") == 0);
    succeeded(SLOTBAG("set", "p", "--min-idle", "1"));
    EVENTUALLY(pool_number("p", "free") == 1);
    assert_int_equal(reserved_bytes("p"), 0);
    holder("p", 1);
    assert_int_equal(reserved_bytes("p"), MIB);
}

/* As a creator leaves it that dies before it has reserved anything. */
static void unreserve(const struct sb_bag *bag)
{
    atomic_store(&sb_header(bag)->reserved_slots, 0);
    SB_AUTO_CLOSE int data = open(bag_path("pools/p.data"), O_RDWR | O_CLOEXEC);
    assert_int_equal(fallocate(data, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 4 * MIB), 0);
}

static void test_a_buffer_that_was_never_reserved_is_reserved_by_its_first_holder(void **state)
{
    (void)state;
    use_small_file_system();
    static const char *const sizes[] = {"size=1M", "size=3000"};
    for (size_t i = 0; i < SB_LENGTH(sizes); i++) {
        CREATE("p", "slots=2", sizes[i]);
        struct sb_bag bag = map_segment("p");
        struct child user = child_start("p");
        unreserve(&bag);
        fill_file_system();
        expect_no_room(user, step_borrow);
        unlink(bag_path("hog"));

        for (int slot = 0; slot < 2; slot++)
            assert_int_equal(EXPECT_STEP(user, step_borrow, 0).flags, SLOTBAG_FRESH);
        fill_file_system();
        for (int slot = 0; slot < 2; slot++) {
            EXPECT_STEP(user, step_fill, 'u');
            EXPECT_STEP(user, step_return, 0);
        }
        unlink(bag_path("hog"));
        EXPECT_STEP(user, step_close, 0);
        succeeded(SLOTBAG("destroy", "p", "--force"));
    }
}

static int step_refuse_madvise(struct child_state *state, long unused)
{
    (void)state, (void)unused;
    return refuse_system_call(SYS_madvise, EPERM) ? 0 : -errno;
}

static void test_a_reserved_buffer_needs_nothing_of_its_holder(void **state)
{
    (void)state;
    CREATE("p", "slots=1", SIZE);
    struct child user = child_start("p");
    EXPECT_STEP(user, step_refuse_madvise, 0);
    assert_int_equal(EXPECT_STEP(user, step_borrow, 0).flags, SLOTBAG_FRESH);
    EXPECT_STEP(user, step_return, 0);

    kill_process(holder("p", 1).pid);
    assert_int_equal(child_do(user, step_borrow, DEADLINE_MS).rc, -EPERM);
    EXPECT_STEP(holder("p", 1), step_close, 0);
    EXPECT_STEP(holder("p", 1), step_return, 0);
    EXPECT_STEP(user, step_borrow, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(test_a_dead_holders_direct_reads_miss_the_next_holder),
        TEST(test_a_returned_buffer_keeps_its_pages),
        TEST(test_a_death_gives_new_pages_with_the_same_bytes),
        TEST(test_they_stay_due_through_a_pause_a_lifecycle_and_a_restart),
        TEST(test_a_discard_gives_new_pages_of_zeroes),
        TEST(test_so_does_a_close),
        TEST(test_a_threads_end_gives_new_pages),
        TEST(test_io_that_lands_after_a_wipe_is_wiped_too),
        TEST(test_a_holder_that_locks_its_memory_gets_new_pages),
        TEST(test_with_every_spare_taken_it_still_gets_them),
        TEST(test_a_redelivered_message_has_new_pages_even_under_wipe),
        TEST(test_a_dropped_messages_buffer_has_new_pages),
        TEST(test_no_room_for_new_pages_is_an_error_that_loses_nothing),
        TEST(test_a_message_without_room_keeps_its_flag_and_its_redeliveries),
        TEST(test_an_evicted_buffer_gives_up_its_spare),
        TEST(test_a_buffer_that_is_evicted_before_its_creator_reserves_it_is_freed),
        TEST(test_the_daemon_does_not_reserve_a_buffer_that_it_makes_again),
        TEST(test_a_buffer_that_was_never_reserved_is_reserved_by_its_first_holder),
        TEST(test_a_reserved_buffer_needs_nothing_of_its_holder),
    };
    return RUN_WITH_AND_WITHOUT_PROBES(tests);
}
